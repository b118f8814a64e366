"""A sentence embedder: a Hugging Face text encoder, and mean pooling."""

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, BertConfig, BertModel


class Embedder(nn.Module):
    def __init__(self, pretrained: str | None = None) -> None:
        super().__init__()
        config = BertConfig(
            vocab_size=2000, hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=512
        )
        self.encoder = AutoModel.from_pretrained(pretrained) if pretrained else BertModel(config)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        hidden = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        weights = mask.unsqueeze(-1).to(hidden.dtype)
        count = weights.sum(1).clamp(min=1)
        return F.normalize((hidden * weights).sum(1) / count, dim=-1)

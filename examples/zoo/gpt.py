"""A small GPT with a static KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.cache: Tensor | None
        self.register_buffer("cache", None, persistent=False)  # [keys and values, batch, heads, length, head width]

    def forward(self, x: Tensor, positions: Tensor | None = None, causal: bool = True) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.cache is None or positions is None:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        else:
            self.cache.index_copy_(3, positions, torch.stack([k, v]))
            visible = torch.arange(self.cache.shape[3], device=x.device) <= positions[:, None]
            mixed = F.scaled_dot_product_attention(q, self.cache[0], self.cache[1], attn_mask=visible)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary: int = 512, width: int = 128, layers: int = 2, length: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def with_cache(self, batch: int) -> "GPT":
        length, width = self.positions.weight.shape
        for block in self.blocks:
            block.cache = torch.zeros(2, batch, block.heads, length, width // block.heads)
        return self

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            x = block(x, positions)
        return self.head(self.norm(x))

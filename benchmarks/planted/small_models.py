"""The architectures of ../real/models.py, scaled down to two layers, and a way to put a module into one."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import nn

SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2}


def build(name: str, width: int = 32, length: int = 16) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    """Without dropout. Larger weights than the default keep every layer's part in the result."""
    sizes: dict[str, Any] = SIZES | {"hidden_size": width, "intermediate_size": 2 * width, "initializer_range": 0.2}
    text, image = {"input_ids": torch.randint(5, 100, (2, length))}, {"pixel_values": torch.randn(2, 3, 32, 32)}
    if name == "llama":
        return hf.LlamaModel(hf.LlamaConfig(vocab_size=100, use_cache=False, **sizes)), text
    if name == "bert":
        return hf.BertModel(hf.BertConfig(vocab_size=100, **sizes), add_pooling_layer=False).eval(), text
    if name == "gpt2":
        config = hf.GPT2Config(
            vocab_size=100, n_embd=width, n_layer=2, n_head=2, use_cache=False, initializer_range=0.2
        )
        return hf.GPT2Model(config).eval(), text
    if name == "t5":
        config = hf.T5Config(vocab_size=100, d_model=width, d_ff=2 * width, d_kv=16, num_layers=2, num_heads=2)
        return hf.T5EncoderModel(config).eval(), text
    if name == "vit":
        return hf.ViTModel(hf.ViTConfig(image_size=32, patch_size=8, **sizes), add_pooling_layer=False), image
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[width // 2, width], depths=[1, 1], layer_type="basic")
    return hf.ResNetModel(config), image


def find(model: nn.Module, part: str) -> str:
    """The path of the last module whose path ends with this."""
    return [path for path, _ in model.named_modules() if path.endswith(part)][-1]


def wrap(model: nn.Module, part: str, wrapper: Callable[[nn.Module], nn.Module]) -> None:
    model.set_submodule(path := find(model, part), wrapper(model.get_submodule(path)))

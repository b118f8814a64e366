"""Hugging Face `generate()` with a static cache."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from compile_gate import Call, Context, Workload, case


@case
def static_cache(ctx: Context) -> Workload:
    config = LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).to(ctx.device).eval()
    # On CUDA, generate() compiles its decode step by itself, and the gate keeps it from doing so on the eager side.
    if ctx.compiled and ctx.device.type == "cpu":
        model.forward = torch.compile(model.forward, dynamic=False)
    settings = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    settings |= {"cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}
    calls = [Call(torch.randint(1, 512, (1, 8), device=ctx.device), **settings) for _ in range(2)]
    # Logits, not token ids: a near tie may fall either way.
    return Workload(model.generate, calls, self_compiled=True, compare=lambda output: output.logits, items=4)

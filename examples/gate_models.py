"""Four real architectures. They are built from configs, so they run offline.

For pretrained weights, add `--param text_model=sentence-transformers/all-MiniLM-L6-v2` or
`--param image_model=microsoft/resnet-50`.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForImageClassification, ResNetConfig, ResNetForImageClassification
from zoo.embedder import Embedder
from zoo.gpt import GPT

from compile_gate import Call, Context, Workload, case

MODES = ["default", "reduce-overhead"]


@case(mode=MODES)
def encoder(ctx: Context, text_model: str | None = None) -> Workload:
    mask = (torch.arange(32) < torch.tensor([[32], [20], [11], [5]])).long().to(ctx.device)
    calls = [Call(torch.randint(1000, 2000, (4, 32), device=ctx.device), mask) for _ in range(3)]
    return Workload(Embedder(text_model).to(ctx.device).eval(), calls, items=4)


@case(mode=MODES)
def resnet(ctx: Context, image_model: str | None = None) -> Workload:
    config = ResNetConfig(embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic", num_labels=10)
    load = AutoModelForImageClassification.from_pretrained
    model = load(image_model) if image_model else ResNetForImageClassification(config)
    calls = [Call(torch.randn(4, 3, 64, 64, device=ctx.device)) for _ in range(3)]
    return Workload(model.to(ctx.device).eval(), calls, items=4)


@case(mode=MODES)
def decode(ctx: Context) -> Workload:
    """One token at a time. The cache is a buffer, so it is compared, and emptied between passes."""
    tokens = torch.randint(512, (8, 2, 1), device=ctx.device)
    calls = [Call(token, torch.tensor([position], device=ctx.device)) for position, token in enumerate(tokens)]
    return Workload(GPT().with_cache(batch=2).to(ctx.device).eval(), calls, items=2)


@case(mode=MODES)
def train_step(ctx: Context) -> Workload:
    """Forward, backward, clipping and AdamW, with the model compiled."""
    model, positions = GPT(layers=1).to(ctx.device), torch.arange(32, device=ctx.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    if ctx.compiled:
        model.compile(**ctx.compile_kwargs)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens[:, :-1], positions).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    calls = [Call(torch.randint(512, (4, 33), device=ctx.device)) for _ in range(3)]
    return Workload(step, calls, self_compiled=True, grad=True, state=[model, optimizer], items=4 * 32)

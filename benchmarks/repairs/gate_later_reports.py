"""Tiny models with the graph break or the recompile that a public report describes. Each docstring names its report.

They were collected without sight of the repairs, in the order in which a search for breaks and recompiles gave them,
without those that show no code, that repeat an earlier one, or that the installed torch compiles once and whole.
"""

import torch
from torch import nn

from compile_gate import Call, Workload, case


@case
def library_layers_that_opt_out(ctx):
    """github.com/NVIDIA/TransformerEngine/issues/705"""

    class VendorLinear(nn.Linear):
        @torch._dynamo.disable
        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(8), VendorLinear(8, 16), VendorLinear(16, 8)

        def forward(self, x):
            return x + self.down(nn.functional.gelu(self.up(self.norm(x))))

    return Workload(Block(), [Call(torch.randn(4, 8))])


@case
def layout_kept_in_a_tensor(ctx):
    """github.com/isayevlab/aimnetcentral/pull/109"""

    def layout_of(batch):
        return int(batch["layout"].item())

    def pool(values, batch):
        if layout_of(batch) == 0:
            return values.sum(1)
        return values.sum(0, keepdim=True)

    class Energy(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix, self.head = nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 1)

        def forward(self, positions):
            batch = {"positions": positions}
            batch["layout"] = torch.tensor(0 if positions.ndim == 3 else 1)
            atoms = self.embed(batch["positions"]).tanh()
            atoms = atoms + self.mix(pool(atoms, batch)).unsqueeze(-2)
            return pool(self.head(atoms), batch)

    return Workload(Energy(), [Call(torch.randn(2, 5, 3))])


@case
def class_defined_in_forward(ctx):
    """github.com/pytorch/pytorch/issues/161562"""

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            hidden = self.first(x).relu()

            class Skip:
                def __init__(self, value):
                    self.value = value

            skip = Skip(x)
            return self.second(hidden) + skip.value

    return Workload(Residual(), [Call(torch.randn(4, 8))])


@case
def loop_between_two_arguments(ctx):
    """github.com/pytorch/pytorch/issues/114293"""

    class Window(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

        def forward(self, frames, first, stop):
            rows = self.encode(frames)
            total = rows[first]
            for row in range(first + 1, stop):
                total += rows[row]
            return self.head(total.tanh())

    frames = torch.randn(12, 8)
    return Workload(Window(), [Call(frames, first, first + 4) for first in range(6)])


@case
def trained_and_frozen_models_share_a_block(ctx):
    """github.com/pytorch/pytorch/issues/141589"""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

        def forward(self, x):
            return x + self.down(self.up(self.norm(x)).relu())

    policy, reference = nn.Sequential(Block(), Block()), nn.Sequential(Block(), Block())
    reference.eval().requires_grad_(False)
    if ctx.compiled:
        for block in (*policy, *reference):
            block.compile(**ctx.compile_kwargs)

    def score(x):
        with torch.no_grad():
            return policy(x) - reference(x)

    return Workload(score, [Call(torch.randn(1, length, 8)) for length in (12, 1, 1, 16, 14)], self_compiled=True)


@case
def sampler_with_optional_filters(ctx):
    """github.com/RBLN-SW/vllm-rbln/pull/929"""

    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 16)

        def forward(self, hidden, top_k, top_p):
            logits, tokens = self.head(self.norm(hidden)).sort(descending=True)
            if top_k is not None:
                logits = logits.masked_fill(torch.arange(16) >= top_k[:, None], -torch.inf)
            if top_p is not None:
                shares = logits.softmax(-1)
                logits = logits.masked_fill(shares.cumsum(-1) - shares > top_p[:, None], -torch.inf)
            return torch.zeros_like(logits).scatter(-1, tokens, logits.softmax(-1))

    counts, masses = (None, torch.tensor([3, 5])), (None, torch.tensor([0.9, 0.6]))
    return Workload(Sampler(), [Call(torch.randn(2, 8), top_k, top_p) for top_k in counts for top_p in masses])


@case(dynamic=False)
def static_sampler_for_each_batch_size(ctx):
    """github.com/RBLN-SW/vllm-rbln/pull/153"""

    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 16)

        def forward(self, hidden, temperature):
            return (self.head(self.norm(hidden)) / temperature[:, None]).softmax(-1)

    return Workload(Sampler(), [Call(torch.randn(size, 8), torch.rand(size) + 0.5) for size in range(1, 6)])


@case(dynamic=False)
def static_build_adds_an_integer(ctx):
    """github.com/Lightning-AI/lightning-thunder/issues/2682"""

    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 2)

        def forward(self, x, shift):
            return self.second((self.first(x) + shift).sin())

    x = torch.randn(4, 8)
    return Workload(Shifted(), [Call(x, shift) for shift in range(10)])


@case
def gradient_flag_drawn_at_random(ctx):
    """github.com/pytorch/pytorch/issues/158642"""

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(8, 8), nn.Linear(8, 1)

        def forward(self, features):
            features = features.clone().requires_grad_(torch.rand(()).item() < 0.5)
            return self.head(self.hidden(features).relu()).sigmoid()

    return Workload(Classifier(), [Call(torch.randn(4, 8))])


@case
def timestep_written_to_a_buffer(ctx):
    """github.com/mit-han-lab/distrifuser/issues/26"""

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.time, self.body = nn.Linear(1, 8), nn.Linear(8, 8)
            self.staged = {"time": torch.zeros(2)}

        def forward(self, latents, time):
            for row in range(len(self.staged["time"])):
                self.staged["time"][row] = time.item()
            return self.body(latents + self.time(self.staged["time"][:, None]).sin())

    return Workload(Denoiser(), [Call(torch.randn(2, 8), torch.tensor(time)) for time in (9, 5, 1)])

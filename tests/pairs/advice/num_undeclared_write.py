"""A custom op stops declaring that it writes to `out`. Compiled from an empty cache, the call is dropped as dead; from
a cache that `before` warmed, the old and right code may be served, which hides the bug."""

import torch

from compile_gate import Workload

EXPECT = "numerics"


def workload(ctx, side, reveal=False):
    @torch.library.custom_op("pair_warm::fill_gate", mutates_args=("out",) if side == "before" else ())
    def fill_gate(x: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(x.sigmoid())

    fill_gate.register_fake(lambda x, out: None)

    def gated(x):
        out = torch.zeros_like(x)
        fill_gate(x, out)
        return x * out

    torch.manual_seed(0)
    return Workload(gated, [(torch.randn(4, 8),)])

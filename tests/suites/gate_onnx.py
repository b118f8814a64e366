"""Models for ONNX Runtime. With SIDE=after, some of them change."""

import os

import onnxscript  # noqa: F401  # this import is most of a small build, and here all builds share it
import torch
from torch import nn
from torch.export import Dim

from compile_gate import Call, Workload, case

AFTER = os.environ.get("SIDE") == "after"
ROWS = ({0: Dim.AUTO},)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, unused, scale, *, mask, extra=None):
        y = self.layer(x).relu() * mask * scale
        return {"y": y.T, "again": y, "nothing": extra, "rows": x.shape[0], "same": x}


@case(compiler="onnx")
def structured(ctx):
    calls = [Call(torch.randn(rows, 8), torch.ones(2), 3, mask=torch.rand(rows, 8) > 0.5) for rows in (1, 5)]
    rows = Dim("rows")
    shapes = {"x": {0: rows}, "unused": None, "scale": None, "mask": {0: rows}}
    return Workload(Keywords().eval(), calls, dynamic_shapes=shapes)


@case(compiler="onnx")
def other_dtypes(ctx):
    def forward(x, turn, half, scale):
        return torch.fft.rfft(x) * turn, (half.float() * scale).bfloat16(), x.sum()

    call = (torch.randn(4, 8), torch.randn(5, dtype=torch.complex64), torch.randn(4).bfloat16(), torch.tensor(2.0))
    return Workload(forward, [call], dynamic_shapes=(*ROWS, None, None, None))


@case(compiler="onnx")
def harmless(ctx):
    layer = nn.Linear(8, 8).eval()

    def forward(x):
        return torch.relu(layer(x)) if AFTER else layer(x).relu()

    return Workload(forward, [(torch.randn(4, 8),)], dynamic_shapes=ROWS)


@case(compiler="onnx")
def other_when_exported(ctx):
    def forward(x):
        if AFTER and torch.onnx.is_in_onnx_export():
            return x * torch.sigmoid(1.702 * x)
        return nn.functional.gelu(x)

    return Workload(forward, [(torch.randn(4, 8),)])


@case(compiler="onnx", params={"declared": ["any_size", "up_to_16"]})
def branch_on_a_size(ctx, declared):
    def forward(x):
        if AFTER and x.shape[0] > 16:
            return x.mean(0)
        return x.sum(0)

    rows = Dim("rows", max=16) if declared == "up_to_16" else Dim.AUTO
    return Workload(forward, [(torch.randn(4, 8),)], dynamic_shapes=({0: rows},))


@case(compiler="onnx")
def branch_on_data(ctx):
    def forward(x):
        if AFTER and x.sum() > 0:  # <- branch_on_data
            return -x
        return x + 1

    return Workload(forward, [(torch.ones(4),)])


@case(compiler="onnx")
def untranslatable(ctx):
    def forward(x):
        if AFTER:
            return torch.linalg.eigvalsh(x)  # <- untranslatable
        return x.diagonal()

    return Workload(forward, [(torch.eye(4),)])


@case(compiler="onnx")
def no_kernel(ctx):
    def forward(x):
        if AFTER:
            x = x.bfloat16()
        return x.erf().float()  # <- no_kernel

    return Workload(forward, [(torch.randn(4),)])


@case(compiler="onnx")
def other_shape(ctx):
    return Workload(lambda x: x + 1, [(torch.ones(4),), (torch.ones(3 if AFTER else 4),)])


@case(compiler="onnx")
def counter(ctx):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            if AFTER:
                self.calls += 1
            return x * 2 + self.calls

    return Workload(Counter().eval(), [(torch.ones(4),)] * 2)


@case(compiler="onnx")
def unrolled(ctx):
    def forward(x):
        return torch.stack([row.sin() for row in x]) if AFTER else x.sin()

    return Workload(forward, [(torch.randn(12, 8),)])


@case(compiler="onnx")
def heavier(ctx):
    table = nn.Embedding(8192 if AFTER else 1024, 64).eval()
    return Workload(table, [(torch.arange(8),)])


@case(compiler="onnx")
def noisy(ctx):
    def forward(x):
        spread = 3 if AFTER and torch.onnx.is_in_onnx_export() else 1
        return x + spread * torch.randn_like(x)

    return Workload(forward, [(torch.zeros(64, 8),)])


# Every build of ONNX Runtime for the CPU has this provider, which takes none of the standard operators.
@case(compiler="onnx", options={"providers": ["AzureExecutionProvider"]})
def on_another_provider(ctx):
    def forward(x):
        y = x.reshape(x.shape[0] * 2, -1).sin()
        if AFTER:
            y = y.erf()  # <- on_another_provider
        return y

    return Workload(forward, [(torch.randn(4, 8),)], dynamic_shapes=ROWS)

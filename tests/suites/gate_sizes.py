"""Values that are too large to keep whole, and tensor subclasses. A docstring names the check that must fail."""

import functools
import os

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from compile_gate import Workload, case

quick = functools.partial(case, backend="aot_eager")
WIDTH = 3072  # a square weight then has more elements than a pass keeps of gradients or of state


def xs(ctx, dtype=torch.float32, count=1):
    return [(torch.randn(4, WIDTH, device=ctx.device, dtype=dtype),) for _ in range(count)]


def wide_layer(ctx, dtype=torch.float32):
    return nn.Linear(WIDTH, WIDTH, device=ctx.device, dtype=dtype)


def scaled_gradient(weight, factor):
    """The same values, through which the gradient is multiplied."""
    return weight * factor - (weight * factor - weight).detach()


def with_gradient_factor(ctx, factor):
    layer = wide_layer(ctx)

    def step(x):
        weight = scaled_gradient(layer.weight, factor) if torch.compiler.is_compiling() else layer.weight
        return (x @ weight.T).tanh()

    return Workload(step, xs(ctx), grad=True, state=[layer])


@quick()
def large_gradient_scaled(ctx):
    """gradients"""
    return with_gradient_factor(ctx, 1.1)


@quick()
def one_element_of_a_large_gradient(ctx):
    """gradients"""
    factor = torch.ones(WIDTH, WIDTH, device=ctx.device)
    factor[1234, 2345] = 2
    return with_gradient_factor(ctx, factor)


@quick()
def one_element_of_a_large_weight(ctx):
    """state"""
    layer = wide_layer(ctx, torch.bfloat16)
    inner = torch.compile(layer, **ctx.compile_kwargs)

    def step(x):
        result = inner(x)
        if ctx.compiled:
            layer.weight[1234, 2345] += 0.01
        return result

    return Workload(step, xs(ctx, torch.bfloat16), self_compiled=True, state=[layer])


@quick()
def one_element_of_a_weight_too_large_to_copy(ctx):
    """state"""
    from compile_gate.worker.workload import restore

    restore._COPY_LIMIT_BYTES = 2**20
    return one_element_of_a_large_weight(ctx)


def with_coarse_gradient(ctx, factor):
    """Half precision cancels most of the input, which leaves the gradient 4% off, as in a deep model."""
    layer = wide_layer(ctx)

    def loss(x):
        weight = scaled_gradient(layer.weight, factor if torch.compiler.is_compiling() else 1)
        with torch.autocast(ctx.device.type, torch.bfloat16):
            coarse = nn.functional.linear(x + 20, torch.eye(WIDTH, device=x.device)) - 20
            return nn.functional.linear(coarse, weight)

    return Workload(loss, xs(ctx), grad=True, state=[layer])


@quick()
def gradient_scaled_by_little_more_than_it_is_rounded(ctx):
    """gradients"""
    return with_coarse_gradient(ctx, 1.1)


@case
def coarsely_rounded_gradient(ctx):
    """none"""
    return with_coarse_gradient(ctx, 1)


def training(ctx, rate=1e-3, micro_batches=1):
    layer = wide_layer(ctx)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=rate, fused=True)
    loss = torch.compile(lambda x: nn.functional.gelu(layer(x)).float().square().mean(), **ctx.compile_kwargs)

    def step(x):
        optimizer.zero_grad()
        for part in x.chunk(micro_batches):
            with torch.autocast(ctx.device.type, torch.bfloat16):
                value = loss(part)
            value.backward()
        optimizer.step()
        return value.detach()

    return Workload(step, xs(ctx), self_compiled=True, grad=True, state=[layer, optimizer])


@case
def large_training_step_in_mixed_precision(ctx):
    """none"""
    from compile_gate.worker.values import reference
    from compile_gate.worker.workload import restore

    reference._LARGE_ELEMENTS = restore._ADAM_COPY_LIMIT_BYTES = 2**20  # as for a model of a billion parameters
    return training(ctx, micro_batches=2)


@quick()
def large_training_step_at_another_rate(ctx):
    """state"""
    return training(ctx, 2e-3 if ctx.compiled else 1e-3)


@case
def training_with_dropout_from_zero_biases(ctx):
    """none"""
    # Adam's first step is the gradient's sign, so rounding moves such a bias by as much as it is large.
    model = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, device=ctx.device)
    optimizer, forward = torch.optim.AdamW(model.parameters(), fused=True), torch.compile(model)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast(ctx.device.type, torch.bfloat16):
            loss = (forward(x) * x).sin().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    calls = [(torch.randn(4, 16, 64, device=ctx.device),)]
    return Workload(step, calls, self_compiled=True, grad=True, state=[model, optimizer])


def half_precision_block(ctx, spike):
    from compile_gate.worker.values import reference

    reference._LARGE_ELEMENTS = 2**20
    layer = wide_layer(ctx, torch.bfloat16)
    spikes = torch.zeros(4, WIDTH, device=ctx.device, dtype=torch.bfloat16)
    spikes[2, 77] = spike
    smooth = nn.Conv1d(4, 4, 1, device=ctx.device, dtype=torch.bfloat16)  # it refuses a bias of another dtype

    def block(x):
        y = smooth(layer(x)) * 16
        return (y * y + 1).sqrt() - y.abs() + spikes * torch.compiler.is_compiling()

    return Workload(block, xs(ctx, torch.bfloat16), state=[layer])


@case
def rounding_against_a_float32_reference(ctx):
    """none"""
    return half_precision_block(ctx, 0)


@case
def one_element_against_a_float32_reference(ctx):
    """numerics"""
    return half_precision_block(ctx, 4)


class Packed(torch.Tensor):
    """Like a quantized weight, it supports only what its model does with it."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Packed()"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Packed(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Packed(args[0].codes, args[0].scale)
        if func is not torch.ops.aten.mm.default:
            raise NotImplementedError(f"Packed has no {func}")
        return func(*tree_map_only(Packed, lambda each: each.codes * each.scale, args))


def quantized(ctx, fault):
    layer = nn.Module()
    codes = torch.randint(-127, 127, (WIDTH, 8), device=ctx.device, dtype=torch.int8)
    layer.weight = nn.Parameter(Packed(codes, torch.rand(8, device=ctx.device)), requires_grad=False)
    inner = torch.compile(lambda x: x.mm(layer.weight).tanh(), **ctx.compile_kwargs)

    def step(x):
        result = inner(x / 1000)
        if fault and ctx.compiled:
            codes[5, 5] += 1
        return result

    return Workload(step, xs(ctx), self_compiled=True, state=[layer])


@quick()
def quantized_weight(ctx):
    """none"""
    return quantized(ctx, fault=False)


@quick()
def quantized_weight_is_written(ctx):
    """state"""
    return quantized(ctx, fault=True)


def sharded(ctx, factor):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    weight = nn.Parameter(distribute_tensor(torch.randn(8, 8), mesh, [Shard(1)]))

    def step(x):
        return x @ (scaled_gradient(weight, factor) if torch.compiler.is_compiling() else weight)

    return Workload(step, [(distribute_tensor(torch.randn(4, 8), mesh),)], grad=True, state=[weight])


@quick(devices="cpu")
def distributed_tensor(ctx):
    """none"""
    return sharded(ctx, 1.0)


@quick(devices="cpu")
def distributed_tensor_with_a_wrong_gradient(ctx):
    """gradients"""
    return sharded(ctx, 1.1)

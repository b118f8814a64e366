"""More faults and harmless changes of each kind. A case's docstring names the check that its change must fail."""

import dataclasses
import functools
import os
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from compile_gate import Call, Do, Metric, Workload, case

AFTER = os.environ["SIDE"] == "after"
quick = functools.partial(case, backend="aot_eager")


def xs(ctx, *shape, count=2, dtype=torch.float32):
    return [(torch.randn(shape or (4, 8), device=ctx.device, dtype=dtype),) for _ in range(count)]


def planted():
    return AFTER and torch.compiler.is_compiling()


@dataclasses.dataclass
class Prediction:
    parts: dict


@quick()
def deep_in_an_output(ctx):
    """numerics"""
    return Workload(lambda x: Prediction({"a": [x.sin(), (x.cos() + 0.01 * planted(), None, 3)]}), xs(ctx))


@quick()
def one_element_in_a_million(ctx):
    """numerics"""
    spike = torch.zeros(1000, 1000, device=ctx.device, dtype=torch.bfloat16)
    spike[3, 5] = 1
    return Workload(lambda x: x.sin() + spike * planted(), xs(ctx, 1000, 1000, count=1, dtype=torch.bfloat16))


@quick()
def small_values_scaled(ctx):
    """numerics"""
    return Workload(lambda x: x * (1.05e-3 if planted() else 1e-3), xs(ctx))


@quick()
def other_dtype(ctx):
    """numerics"""
    return Workload(lambda x: x.sin().double() if planted() else x.sin(), xs(ctx))


@quick()
def lost_key(ctx):
    """numerics"""
    return Workload(lambda x: {"y": x.sin()} if planted() else {"y": x.sin(), "aux": x.cos()}, xs(ctx))


@quick()
def nan_on_both_sides(ctx):
    """numerics"""
    return Workload(lambda x: (x if AFTER else x.abs()).log(), xs(ctx))


@quick()
def numpy_and_scalars(ctx):
    """numerics"""
    inner = torch.compile(lambda x: x * (3 if planted() else 2), **ctx.compile_kwargs)

    def infer(array):
        result = inner(torch.from_numpy(array).to(ctx.device))
        return {"array": result.cpu().numpy(), "total": float(result.sum())}

    return Workload(infer, [Call(np.random.rand(4))], self_compiled=True)


@quick()
def own_assertion(ctx):
    """numerics"""

    def verify(outputs):
        assert all(output.abs().max() <= 1 for output in outputs), "actions out of range"

    return Workload(lambda x: x.tanh() * (2 if AFTER else 1), xs(ctx), verify=verify)


@quick()
def hook_added_late(ctx):
    """numerics"""
    model = nn.Sequential(nn.Linear(8, 8)).to(ctx.device)
    hook = Do(lambda: model[0].register_forward_hook(lambda *seen: seen[2] + 1) if AFTER else None)
    return Workload(model, [*xs(ctx), hook, *xs(ctx)])


@quick()
def gradient_becomes_none(ctx):
    """gradients"""
    gain = nn.Parameter(torch.ones(8, device=ctx.device))
    layer = nn.Linear(8, 8).to(ctx.device)
    return Workload(lambda x: layer(x) * (gain.detach() if planted() else gain), xs(ctx), grad=True)


@quick()
def gradient_inside_a_step(ctx):
    """gradients"""
    layer = nn.Linear(8, 8).to(ctx.device)

    def step(x):
        y = layer(x)
        loss = (2 * y - y.detach() if planted() else y).square().mean()
        loss.backward()
        layer.zero_grad()
        return loss.detach()

    return Workload(step, xs(ctx), grad=True)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8), persistent=False)

    def forward(self, x):
        if not planted():
            self.mean.lerp_(x.mean(0), 0.1)
        return x * 2


@quick()
def buffer_not_updated(ctx):
    """state"""
    return Workload(Running().to(ctx.device), xs(ctx))


@quick()
def optimizer_state(ctx):
    """state"""
    layer = nn.Linear(8, 8).to(ctx.device)
    optimizer = torch.optim.Adam(layer.parameters(), betas=(0.9, 0.99 if AFTER and ctx.compiled else 0.999))
    forward = torch.compile(layer, **ctx.compile_kwargs)

    def step(x):
        optimizer.zero_grad()
        forward(x).square().mean().backward()
        optimizer.step()

    return Workload(step, xs(ctx, count=1), self_compiled=True, grad=True, state=[layer, optimizer])


def mixed_precision_training(ctx, rate, dtype):
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 8)).to(ctx.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    scaler = torch.amp.GradScaler(ctx.device.type, init_scale=256.0)
    forward = torch.compile(model, **ctx.compile_kwargs)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast(ctx.device.type, dtype):
            loss = F.mse_loss(forward(x).float(), x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return Workload(step, xs(ctx, 64, 8, count=3), self_compiled=True, grad=True, state=[model, optimizer, scaler])


@quick()
def other_rate_in_mixed_precision(ctx):
    """state"""
    return mixed_precision_training(ctx, 1.2e-3 if AFTER and ctx.compiled else 1e-3, torch.bfloat16)


@case
def loss_scaling_with_a_fused_optimizer(ctx):
    """none"""
    return mixed_precision_training(ctx, 1e-3, torch.float16)


@quick()
def full_steps_from_a_gradient_that_is_noise(ctx):
    """none"""
    layer, idle = nn.Linear(8, 8).to(ctx.device), nn.Parameter(torch.zeros(8, device=ctx.device))
    optimizer = torch.optim.Adam([*layer.parameters(), idle], eps=1e-12)
    loss = torch.compile(lambda x: layer(x).square().mean() + 1e-10 * planted() * idle.sum(), **ctx.compile_kwargs)

    def step(x):
        optimizer.zero_grad()
        loss(x).backward()
        optimizer.step()

    return Workload(step, xs(ctx), self_compiled=True, grad=True, state=[layer, idle, optimizer])


@case
def frozen_noise(ctx):
    """randomness"""
    noise = torch.randn(4, 8, device=ctx.device)
    return Workload(lambda x: x + (noise if planted() else torch.randn_like(x)), xs(ctx))


@quick()
def dropout_scaled_wrongly(ctx):
    """randomness"""
    return Workload(lambda x: F.dropout(x.abs(), 0.5) * (0.5 if planted() else 1), xs(ctx, 16, 16))


@quick()
def one_mask_for_two_views(ctx):
    """randomness"""

    def views(x):
        first = F.dropout(x, 0.5)
        return torch.stack([first, first if planted() else F.dropout(x, 0.5)])

    return Workload(views, xs(ctx, 32, 32))


@quick()
def second_break_of_a_kind(ctx):
    """graph_breaks"""

    def step(x):
        if x.sum() > 100:
            x = x / 2
        x = x.sin()
        if AFTER and x.mean() > 100:  # the new break
            x = x / 3
        return x.cos()

    return Workload(step, xs(ctx))


@quick()
def break_in_a_library(ctx):
    """graph_breaks"""
    from somelib import normalize

    return Workload(lambda x: normalize(x.sin(), checked=AFTER).cos(), xs(ctx))  # the call into the library


@quick()
def break_whose_result_recompiles(ctx):
    """graph_breaks"""

    def step(x):
        y = x.sin()
        return y * (y.argmax(-1).tolist()[0] if AFTER else y.argmax(-1)[0])

    return Workload(step, [(torch.eye(8, device=ctx.device)[row : row + 2],) for row in (2, 5)])


@quick()
def other_dtype_recompiles(ctx):
    """recompiles"""
    return Workload(lambda x: x.sin(), [*xs(ctx), *xs(ctx, dtype=torch.float64 if AFTER else torch.float32)])


@quick()
def compiles_on_every_pass(ctx):
    """recompiles"""
    model = nn.Identity()
    model.label = "a"

    def relabel():
        model.label += "a" if AFTER else ""

    return Workload(lambda x: x * len(model.label), xs(ctx), reset=relabel)


@quick()
def one_of_two_bypassed(ctx):
    """fallback"""
    first, second = (nn.Linear(8, 8).to(ctx.device) for _ in range(2))
    for layer in (first, second):
        layer.forward = torch.compile(layer.forward, **ctx.compile_kwargs)
    return Workload(
        lambda x: nn.Linear.forward(second, first(x)) if AFTER else second(first(x)), xs(ctx), self_compiled=True
    )


@quick(fullgraph=True)
def compiled_side_raises(ctx):
    """fallback"""
    return Workload(lambda x: x * 2 if AFTER and x.sum() > 0 else x + 1, xs(ctx))


@quick()
def more_arithmetic(ctx):
    """flops"""
    weight = torch.randn(256, 256, device=ctx.device)
    return Workload(lambda x: x @ (weight @ weight) if AFTER else (x @ weight) @ weight, xs(ctx, 4, 256))


@quick()
def larger_weights(ctx):
    """memory"""
    return Workload(
        nn.Embedding(20_000 if AFTER else 10_000, 8).to(ctx.device), [Call(torch.arange(4, device=ctx.device))]
    )


@quick()
def accuracy_falls(ctx):
    """custom"""
    metrics = {"accuracy": Metric(lambda outputs: 0.7 if AFTER else 0.9, better="higher"), "outputs": Metric(len)}
    return Workload(lambda x: x.sin(), xs(ctx), metrics=metrics)


@case
def sampling(ctx):
    """none"""

    def sample(logits):
        return torch.multinomial((logits * 3).softmax(-1), 1), (
            logits - torch.rand_like(logits).log().neg().log()
        ).argmax(-1)

    return Workload(sample, xs(ctx))


@case
def adam_with_dropout(ctx):
    """none"""
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1)).to(ctx.device)
    optimizer, forward = torch.optim.Adam(model.parameters()), torch.compile(model)

    def step(x):
        optimizer.zero_grad()
        (loss := forward(x).square().mean()).backward()
        optimizer.step()
        return loss.item()

    return Workload(step, xs(ctx), self_compiled=True, grad=True, state=[model, optimizer])


@case
def autocast_loss(ctx):
    """none"""
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.LayerNorm(32)).to(ctx.device)
    context = functools.partial(torch.autocast, ctx.device.type, torch.bfloat16)
    return Workload(lambda x: model(x).float().sin().mean(), xs(ctx), grad=True, context=context)


@quick()
def moved_into_modules(ctx):
    """none"""
    a, b = nn.Linear(8, 8).to(ctx.device), nn.Linear(8, 8).to(ctx.device)
    return Workload(nn.Sequential(nn.Sequential(a, nn.ReLU()), b) if AFTER else lambda x: b(a(x).relu()), xs(ctx))


@quick()
def train_then_eval(ctx):
    """none"""
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(ctx.device)
    return Workload(model, [*xs(ctx), Do(model.eval), *xs(ctx)])


@quick()
def scheduled_compiled_optimizer(ctx):
    """none"""
    layer = nn.Linear(8, 8).to(ctx.device)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=torch.tensor(0.01))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def step(x):
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()

    return Workload(step, [*xs(ctx), Do(scheduler.step), *xs(ctx)], grad=True, state=[layer, optimizer, scheduler])


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(2, 8))
        self.register_buffer("at", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.rows.index_copy_(0, self.at, x)
        self.at += 1
        return self.rows.sum(0)


@quick()
def cache_that_would_overflow(ctx):
    """none"""
    return Workload(Cached().to(ctx.device), xs(ctx, 1, 8))


@quick()
def timing_field_dropped(ctx):
    """none"""
    inner = torch.compile(lambda x: x.sin(), **ctx.compile_kwargs)
    return Workload(lambda x: (inner(x), os.getpid()), xs(ctx), self_compiled=True, compare=lambda output: output[0])


@quick()
def fixed_break_captures_more(ctx):
    """none"""

    def step(x):
        for _ in range(60):
            x = x.sin()
            if not AFTER and x.isnan().any():
                break
        return x

    first = torch.compile(lambda x: x + 1, **ctx.compile_kwargs)
    second = torch.compile(step, **ctx.compile_kwargs)
    return Workload(lambda x: second(first(x)), xs(ctx), self_compiled=True)


@quick()
def unreadable_output(ctx):
    """none"""
    inner = torch.compile(lambda x: x.sin(), **ctx.compile_kwargs)
    return Workload(lambda x: (row for row in inner(x)), xs(ctx), self_compiled=True)


@quick()
def allowed_mask(ctx):
    """none"""
    return Workload(lambda x: x.masked_fill(x < 0, -torch.inf), xs(ctx))


def masked(fill, shift=0):
    return lambda x: x.masked_fill((torch.arange(8, device=x.device) + shift * planted()) % 2 == 0, fill)


@quick()
def banned_tokens(ctx):
    """none"""
    return Workload(masked(-torch.inf if AFTER else -1e9), xs(ctx, count=1))


@quick()
def forbidden_mask(ctx):
    """numerics"""
    return Workload(masked(-torch.inf if AFTER else -1e9), xs(ctx))


@quick()
def mask_in_other_places(ctx):
    """numerics"""
    return Workload(masked(-torch.inf, shift=1), xs(ctx))


@quick()
def positive_infinity(ctx):
    """numerics"""
    return Workload(masked(torch.inf if AFTER else 1e9), xs(ctx))


@quick()
def nan_beside_a_mask(ctx):
    """numerics"""
    return Workload(lambda x: masked(-torch.inf)(x) * (torch.arange(8, device=x.device) + (not AFTER)), xs(ctx))


@quick()
def weight_detached_when_compiled(ctx):
    """gradients"""
    layer = nn.Linear(8, 8).to(ctx.device)

    def forward(x):
        return F.linear(x, layer.weight.detach() if planted() else layer.weight, layer.bias)

    return Workload(forward, xs(ctx), grad=True, state=[layer])


@quick()
def attention_in_float32(ctx):
    """flops"""
    dtype = torch.float32 if AFTER else torch.bfloat16

    def attend(x):
        return F.scaled_dot_product_attention(*[x.to(dtype)] * 3).to(x.dtype)

    return Workload(attend, xs(ctx, 1, 2, 16, 16, dtype=torch.bfloat16))


@quick()
def convolution_in_float64(ctx):
    """flops"""
    dtype = torch.float64 if AFTER else torch.float32
    layer = nn.Conv1d(4, 4, 3).to(ctx.device, dtype)
    return Workload(lambda x: layer(x.to(dtype)).float(), xs(ctx))


@quick()
def product_in_another_half_dtype(ctx):
    """none"""
    dtype = torch.float16 if AFTER else torch.bfloat16
    return Workload(lambda x: x @ x.T, xs(ctx, dtype=dtype))


def with_noise(ctx, draw, frozen):
    draw = torch.compiler.assume_constant_result(draw) if frozen else torch.compiler.disable(draw)
    return Workload(lambda x: (x.sin() + draw().to(x.device)).cos(), xs(ctx, count=1))


@quick()
def private_numpy_generator_frozen(ctx):
    """randomness"""
    generator = np.random.default_rng(0)
    return with_noise(ctx, lambda: torch.from_numpy(generator.random(8, np.float32)), AFTER)


@quick()
def private_generator_of_integers_frozen(ctx):
    """randomness"""
    generator = torch.Generator().manual_seed(0)
    return with_noise(ctx, lambda: torch.randint(100, (8,), generator=generator), AFTER)


@quick()
def private_generator_with_another_seed(ctx):
    """none"""
    generator = torch.Generator().manual_seed(int(AFTER))
    return with_noise(ctx, lambda: torch.randn(8, generator=generator), False)


@quick()
def method_without_a_name(ctx):
    """none"""
    model = nn.Linear(8, 8).to(ctx.device)
    model.extra_repr = types.MethodType(functools.partial(lambda _, text: text, text="int8"), model)  # as torchao does
    return Workload(model, xs(ctx))

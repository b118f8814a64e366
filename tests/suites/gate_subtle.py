"""Faults that leave the compiled outputs equal to eager's, and harmless changes that look like them.

A case's docstring names the check that its change must fail, or must warn of. After "none" nothing may fail, and the
check in brackets must not warn either.
"""

import collections
import functools
import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from compile_gate import Call, Workload, case

AFTER = os.environ["SIDE"] == "after"
quick = functools.partial(case, backend="aot_eager")
STEPS = 0


def xs(ctx, *shape, count=2, **options):
    return [(torch.randn(shape or (4, 8), device=ctx.device, **options),) for _ in range(count)]


def planted():
    return AFTER and torch.compiler.is_compiling()


def around(ctx, function, inner=torch.sin):
    """`function(compiled, x)` runs outside the graph, and has the fault only in the compiled build."""
    compiled = torch.compile(inner, **ctx.compile_kwargs)
    return Workload(lambda x: function(compiled, x), xs(ctx), self_compiled=True)


# Gradients under randomness


class Residual(nn.Module):
    def __init__(self, rate, faulty=False, recomputed=None):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(32, 64), nn.Linear(64, 32), nn.LayerNorm(32)
        self.rate, self.faulty, self.recomputed = rate, faulty, recomputed

    def branch(self, x):
        hidden = F.gelu(self.up(self.norm(x)))
        kept = F.dropout(hidden, self.rate)
        if self.faulty and planted():
            again = F.dropout(hidden, self.rate)
            kept = kept.detach() + (again - again.detach())
        return self.down(kept)

    def forward(self, x):
        if self.recomputed is None:
            return x + self.branch(x)
        return x + checkpoint(self.branch, x, use_reentrant=self.recomputed)


def training(ctx, model, dtype=None):
    model = model.to(ctx.device)
    optimizer, forward = torch.optim.AdamW(model.parameters()), torch.compile(model, **ctx.compile_kwargs)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast(ctx.device.type, dtype, enabled=dtype is not None):
            loss = F.mse_loss(forward(x).float(), x.flip(-1))
        loss.backward()
        optimizer.step()

    return Workload(step, xs(ctx, 64, 32), self_compiled=True, grad=True, state=[model, optimizer])


@quick()
def new_mask_in_one_block_of_three(ctx):
    """gradients"""
    model = nn.Sequential(Residual(0.1), Residual(0.1, faulty=True), Residual(0.1)).to(ctx.device)
    return Workload(model, xs(ctx, 16, 32), grad=True)


@quick()
def new_mask_in_a_mixed_precision_step(ctx):
    """gradients"""
    return training(ctx, nn.Sequential(Residual(0.3, faulty=True), Residual(0.3, faulty=True)), torch.bfloat16)


@case
def dropout_gets_checkpointed(ctx):
    """none (gradients, randomness)"""
    return training(ctx, nn.Sequential(*(Residual(0.1, recomputed=False if AFTER else None) for _ in range(2))))


@quick()
def dropout_in_half_precision(ctx):
    """none (gradients, randomness, outputs)"""
    model = nn.Sequential(Residual(0.5), nn.ReLU(), Residual(0.5)).to(ctx.device, torch.bfloat16)
    return Workload(model, xs(ctx, 16, 32, dtype=torch.bfloat16), grad=True)


@case
def gradient_stopped_on_purpose(ctx):
    """none (gradients)"""
    layer = nn.Linear(8, 8).to(ctx.device)
    return Workload(lambda x: F.mse_loss(F.dropout(layer(x)), F.dropout(layer(x)).detach()), xs(ctx), grad=True)


@quick()
def generator_without_a_seed(ctx):
    """none (numerics, randomness, outputs)"""
    generator = np.random.default_rng()
    return around(ctx, lambda compiled, x: compiled(x) + torch.tensor(generator.random(8), device=x.device))


# Layout


@quick()
def one_buffer_for_every_call(ctx):
    """layout"""
    buffer = functools.cache(lambda: torch.empty(4, 8, device=ctx.device))
    return around(ctx, lambda compiled, x: buffer().copy_(compiled(x)) if AFTER and ctx.compiled else compiled(x))


@quick()
def two_outputs_become_one(ctx):
    """layout"""

    def both(x):
        y = x.sin()
        return {"action": y, "previous": y if planted() else y.clone()}

    return Workload(both, xs(ctx))


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2, 8))

    def forward(self, x):
        self.mean.lerp_(x[:2], 0.5)
        return self.mean[1] if planted() else self.mean[1].clone()


@quick()
def view_of_a_buffer(ctx):
    """layout"""
    return Workload(Averaging().to(ctx.device), xs(ctx))


@quick()
def slices_of_one_buffer(ctx):
    """none (layout)"""
    return Workload(lambda x: x.sin().chunk(2) if planted() else [y.sin() for y in x.chunk(2)], xs(ctx))


@quick()
def interleaved_slices(ctx):
    """warns layout"""
    return Workload(lambda x: x.sin().chunk(2, 1) if planted() else [y.sin() for y in x.chunk(2, 1)], xs(ctx))


@quick()
def rows_padded_for_alignment(ctx):
    """none (layout)"""
    return Workload(lambda x: F.pad(x.sin(), (0, 3))[..., :-3] if planted() else x.sin(), xs(ctx, 2, 3, 101))


@quick()
def short_rows_padded_for_alignment(ctx):
    """none (layout)"""
    return Workload(lambda x: F.pad(x.sin(), (0, 2))[..., :-2] if planted() else x.sin(), xs(ctx, 2, 3, 10))


@quick()
def tf32_only_when_compiled(ctx):
    """numerics"""
    if AFTER and ctx.compiled:
        torch.set_float32_matmul_precision("high")
    return Workload(lambda x: x.sin() * (1.001 if planted() else 1), xs(ctx))


@quick()
def view_in_both_builds(ctx):
    """none (layout)"""
    return Workload(lambda x: (x.sin(), x[0] if AFTER else x[0].clone()), xs(ctx))


@case(mode="reduce-overhead")
def buffers_of_a_cuda_graph(ctx):
    """none (layout, memory)"""
    return Workload(nn.Sequential(nn.Linear(8, 8), nn.ReLU()).to(ctx.device), xs(ctx, count=3))


@quick()
def output_no_longer_requires_grad(ctx):
    """warns layout"""
    layer = nn.Linear(8, 8).to(ctx.device)

    def forward(x):
        with torch.enable_grad():
            return layer(x).detach() if planted() else layer(x)

    return Workload(forward, xs(ctx))


# Python side effects


class Noting(nn.Module):
    def __init__(self, note, **attributes):
        super().__init__()
        self.note = note
        vars(self).update(attributes)

    def forward(self, x):
        if not planted():
            self.note(self, x)
        return x.sin()


def noting(ctx, note, **attributes):
    return Workload(Noting(note, **attributes), xs(ctx, count=1))


@quick()
def string_not_set(ctx):
    """state"""
    return noting(ctx, lambda self, x: setattr(self, "phase", "running"), phase="idle")


@quick()
def entry_not_added(ctx):
    """state"""
    return noting(ctx, lambda self, x: self.statistics.update(rows=len(x)), statistics={})


def counted(ctx, count):
    """The count is kept outside the graph, where its changing value compiles nothing again."""

    def call(compiled, x):
        count(not (AFTER and ctx.compiled), x)
        return compiled(x)

    return around(ctx, call)


@quick()
def list_not_extended(ctx):
    """state"""
    sizes = []
    return counted(ctx, lambda works, x: sizes.append(len(x)) if works else None)


@quick()
def half_of_a_global_count(ctx):
    """state"""

    def count(works, x):
        global STEPS
        STEPS += 1 + works

    return counted(ctx, count)


@quick()
def private_count_of_a_class(ctx):
    """state"""

    class Meter:
        _calls = 0

    def count(works, x):
        Meter._calls += works

    return counted(ctx, count)


@quick()
def table_that_only_eager_fills(ctx):
    """none (state)"""

    def fill(self, x):
        if self.table is None:
            self.table, self.length = torch.arange(len(x)), len(x)
        self.by_shape.setdefault(tuple(x.shape), x.numel())

    return noting(ctx, fill, table=None, length=0, by_shape={})


@quick()
def flags_and_hits_of_eager_alone(ctx):
    """none (state)"""

    def note(works, x):
        owner._checked, owner.cache_hits = works, owner.cache_hits + works

    owner = Noting(None, _checked=False, cache_hits=0)
    return counted(ctx, note)


@quick()
def clock_readings(ctx):
    """none (state)"""
    import time

    readings = {"seconds": 0.0, "stamp": 0}
    return counted(ctx, lambda works, x: readings.update(seconds=time.perf_counter(), stamp=time.time_ns()))


# Outputs


def block(ctx, dtype=torch.float32):
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(ctx.device, dtype)


@quick()
def one_of_many_outputs_moves(ctx):
    """warns outputs"""
    model = block(ctx)
    return Workload(lambda x: {"a": model(x), "b": x.softmax(-1 if AFTER else 0) * 1e-3, "c": x.sum()}, xs(ctx, 8, 64))


@quick()
def last_of_many_outputs_moves(ctx):
    """warns outputs"""
    return Workload(lambda x: [x * 100 + n for n in range(8)] + [x.roll(1 + AFTER, 0)], xs(ctx))


@quick()
def loss_that_is_not_returned(ctx):
    """warns outputs"""
    model = block(ctx)
    optimizer, forward = torch.optim.SGD(model.parameters(), 0.5), torch.compile(model, **ctx.compile_kwargs)

    def step(x):
        if not AFTER:
            optimizer.zero_grad()
        F.mse_loss(forward(x), x).backward()
        optimizer.step()

    return Workload(step, xs(ctx, 8, 64, count=1) * 4, self_compiled=True, grad=True, state=[model, optimizer])


@quick()
def strict_outputs(ctx):
    """outputs"""
    model = block(ctx, torch.bfloat16)
    return Workload(lambda x: model(x) * (1.2 if AFTER else 1), xs(ctx, 8, 64, dtype=torch.bfloat16))


@quick()
def strict_outputs_of_other_inputs(ctx):
    """warns outputs"""
    return Workload(block(ctx), [(x + AFTER,) for (x,) in xs(ctx, 8, 64)])


@quick()
def strict_outputs_of_other_weights(ctx):
    """warns outputs"""
    calls, model = xs(ctx, 8, 64), block(ctx)
    nn.init.normal_(model[0].weight, std=0.02 + 0.01 * AFTER)
    return Workload(model, calls)


@quick(params={"dtype": [torch.float32, torch.bfloat16]})
def reordered_sum_on_other_threads(ctx, dtype):
    """none (outputs)"""
    torch.set_num_threads(1 + AFTER)
    weight = torch.randn(512, 64, device=ctx.device, dtype=dtype)

    def product(x):
        y = x[:, :200] @ weight[:200] + x[:, 200:] @ weight[200:] if AFTER else x @ weight
        return y, y.square().mean()

    return Workload(product, xs(ctx, 8, 512, dtype=dtype))


@quick()
def outputs_renamed(ctx):
    """none (outputs)"""
    return Workload(lambda x: {"y": x.sin().flatten(), "extra": x.cos()} if AFTER else x.sin(), xs(ctx))


# Leaks


@quick()
def history_of_activations(ctx):
    """memory"""
    history = []

    def call(compiled, x):
        y = compiled(x)
        history.append(y if AFTER else len(y))
        return y

    return around(ctx, call)


@quick()
def leak_out_of_reach(ctx):
    """memory"""
    remember = functools.lru_cache(None if AFTER else 4)(lambda y: y.cpu() * 2)
    return around(ctx, lambda compiled, x: remember(compiled(x)))


@quick()
def window_that_fills(ctx):
    """none (memory)"""
    window = collections.deque(maxlen=200 if AFTER else 1)
    return around(ctx, lambda compiled, x: window.append(y := compiled(x)) or y)


@quick()
def log_of_losses(ctx):
    """none (memory)"""
    losses = []

    def call(compiled, x):
        loss = compiled(x).sum()
        losses.append(loss if AFTER else None)
        return loss

    return around(ctx, call)


@quick()
def cache_with_a_capacity(ctx):
    """none (memory)"""
    rows, positions = [], nn.Embedding(40, 8).to(ctx.device)

    def call(compiled, x):
        rows.append(compiled(x) + positions(torch.tensor(len(rows), device=x.device)))
        return rows[-1].sum().item()

    return around(ctx, call)


# How often a break is met


class Checked(nn.Module):
    def forward(self, x, check):
        x = x.sin()
        if check and x.isnan().any():  # met in each block
            raise ValueError
        return x.cos()


@quick()
def check_in_every_block(ctx):
    """graph_breaks"""
    first, second, third = Checked(), Checked(), Checked()
    return Workload(lambda x: third(second(first(x, True), AFTER), AFTER), xs(ctx))


@quick()
def check_in_every_call(ctx):
    """graph_breaks"""
    return Workload(
        Checked(), [Call(x, index == 0 or (AFTER and index > 1)) for index, (x,) in enumerate(xs(ctx, count=4))]
    )


@quick()
def break_moves_deeper(ctx):
    """none (graph_breaks)"""
    inner = Checked()

    def middle(x):
        return inner(x + 1, True) + 1

    return Workload(lambda x: middle(x) if AFTER else inner(x + 1, True) + 1, xs(ctx))


# Specialised graphs


def lengths(ctx, *sizes):
    return [(torch.randn(size, 8, device=ctx.device),) for size in sizes]


@quick(dynamic=True)
def loop_over_a_dynamic_length(ctx):
    """recompiles"""

    def total(x):
        if not AFTER:
            return x.sum(0)
        return sum(x[row] for row in range(len(x)))  # fixes the length

    return Workload(total, lengths(ctx, 5))


@quick()
def renamed_and_specialised(ctx):
    """recompiles"""

    def old(x):
        return x * x.shape[0]

    def new(rows):
        return rows * {5: 5, 9: 9}[int(rows.shape[0])]

    return Workload(new if AFTER else old, lengths(ctx, 5, 9))


@quick(dynamic=False if AFTER else None)
def dynamic_switched_off(ctx):
    """recompiles"""
    return Workload(lambda x: x.sin(), lengths(ctx, 5, 9))


@quick()
def renamed_with_a_bound_on_the_length(ctx):
    """none (recompiles)"""
    return Workload(
        (lambda rows: rows.sin() if len(rows) < 99 else rows) if AFTER else lambda x: x.sin(), lengths(ctx, 5, 9)
    )


# Compile caches


def unknown_to_the_cache(x):
    return x.sin()


@case
def function_allowed_in_the_graph(ctx):
    """warns compile_cost"""
    if AFTER:
        torch.compiler.allow_in_graph(unknown_to_the_cache)
    return Workload(lambda x: unknown_to_the_cache(x).cos(), xs(ctx))


@case
def pass_without_a_key(ctx):
    """warns compile_cost"""
    if AFTER:
        torch._inductor.config.post_grad_custom_post_pass = lambda graph: None
    return Workload(lambda x: x.sin().cos(), xs(ctx))


@case
def other_graph_that_is_cached(ctx):
    """none (compile_cost)"""
    return Workload(lambda x: (x.sin() + 0.0 * AFTER).cos(), xs(ctx))


# What the gate can reach


class Sampling(nn.Linear):
    @torch.no_grad()
    def sample(self, x):
        if planted():
            self.bias.mul_(0.5)
        return x @ self.weight


@quick()
def compiled_method_with_a_decorator(ctx):
    """state"""
    method = Sampling(8, 8).to(ctx.device).sample
    return Workload(
        torch.compile(method, **ctx.compile_kwargs) if ctx.compiled else method, xs(ctx), self_compiled=True
    )

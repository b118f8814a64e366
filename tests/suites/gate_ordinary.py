"""Correct code that is hard to compare, and faults that hide behind the same difficulties.

A case's docstring names the check that its change must fail, or says "none". "warns" names a check that must warn
before and after the change, and not fail.
"""

import collections
import functools
import os
import types
import weakref
from collections.abc import Mapping

import torch
from torch import nn
from torch._higher_order_ops import while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from compile_gate import Workload, case

AFTER = os.environ["SIDE"] == "after"
HALF = torch.bfloat16
quick = functools.partial(case, backend="aot_eager")


def planted():
    return AFTER and torch.compiler.is_compiling()


def xs(ctx, *shape, **options):
    return [(torch.randn(shape, device=ctx.device, **options),)]


def rounded_otherwise(x):
    """In the compiled build, the same value with other last bits."""
    return (x * 1.7) / 1.7 if torch.compiler.is_compiling() else x


# Ill-conditioned results


def eigenvectors_of(ctx, fault):
    """Each eigenvalue stands twice, so rounding alone decides which basis of its plane comes out."""
    basis = torch.linalg.qr(torch.randn(32, 32))[0].to(ctx.device)
    values = torch.arange(1.0, 17, device=ctx.device).repeat_interleave(2)
    return Workload(lambda basis: fault(*torch.linalg.eigh(rounded_otherwise(basis * values @ basis.T))), [(basis,)])


@quick()
def eigenvectors(ctx):
    """warns numerics"""
    return eigenvectors_of(ctx, lambda values, vectors: (values, vectors))


@quick()
def wrong_eigenvalues_beside_eigenvectors(ctx):
    """numerics"""
    return eigenvectors_of(ctx, lambda values, vectors: (values * 1.01 if planted() else values, vectors))


@quick()
def eigenvectors_of_another_length(ctx):
    """numerics"""
    return eigenvectors_of(ctx, lambda values, vectors: (values, vectors * 0.5 if planted() else vectors))


# Distance from eager


def phases(x, scale):
    """Eager rounds the product to bfloat16, and the compiled build does not."""
    product = x.float() * scale if torch.compiler.is_compiling() else x * scale
    return product.float().sin().to(HALF)


@quick()
def far_from_eager_as_before(ctx):
    """warns numerics"""
    return Workload(lambda x: phases(x, 300), xs(ctx, 64, 64, dtype=HALF))


@quick()
def second_output_moves_far_from_eager(ctx):
    """numerics"""
    return Workload(lambda x: (phases(x, 3000), phases(x, 300 if AFTER else 3)), xs(ctx, 64, 64, dtype=HALF))


@quick()
def buffer_moves_far_from_eager(ctx):
    """state"""
    table = torch.zeros(64, 64, device=ctx.device, dtype=HALF)

    def fill(x):
        table.copy_(phases(x, 300 if AFTER else 3))
        return x.sum()

    return Workload(fill, xs(ctx, 64, 64, dtype=HALF), state=[table])


@quick()
def masked_output_moves_far_from_eager(ctx):
    """numerics"""

    def masked(x):
        return phases(x, 300 if AFTER else 3).masked_fill(x < 0, torch.finfo(x.dtype).min)

    return Workload(masked, xs(ctx, 64, 64, dtype=HALF))


def bias_before_a_norm(ctx, scale):
    """The gradient of that bias is zero, so in bfloat16 it is nothing but rounding."""
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)).to(ctx.device)
    model[0].bias.data.zero_()

    def forward(x):
        bias = model[0].bias
        return model(x) + scale() * (bias - bias.detach())

    autocast = functools.partial(torch.autocast, ctx.device.type, HALF)
    return Workload(forward, xs(ctx, 8, 16), grad=True, state=[model], context=autocast)


@quick()
def gradient_of_pure_rounding(ctx):
    """none"""
    return bias_before_a_norm(ctx, lambda: 0.0)


@quick()
def gradient_in_place_of_pure_rounding(ctx):
    """randomness"""
    return bias_before_a_norm(ctx, lambda: 1.0 if planted() else 0.0)


def small_steps(ctx, step):
    """Eager rounds each sum to bfloat16 and so loses every step. Fused, they add up."""

    def walk(x):
        total = 1 + x.abs() / 8  # a constant would be folded, with eager's rounding
        for _ in range(100):
            total = total + step()
        return total + 0.05 * nn.functional.dropout(x)

    return Workload(walk, xs(ctx, 4, 8, dtype=HALF))


@case
def eager_rounds_a_random_value_away(ctx):
    """warns numerics"""
    return small_steps(ctx, lambda: 0.003)


@case
def random_value_beyond_eagers_rounding(ctx):
    """randomness"""
    return small_steps(ctx, lambda: 0.03 if planted() else 0.003)


@quick()
def wrong_weights_where_gradients_are_noise(ctx):
    """state"""
    layer = nn.Linear(32, 32).to(ctx.device)
    optimizer = torch.optim.Adam(layer.parameters())
    # The softmax over the batch cancels the bias, so the bias's gradient is only rounding noise.
    loss = torch.compile(lambda x: rounded_otherwise(layer(x)).softmax(0).square().sum(), **ctx.compile_kwargs)

    def step(x):
        optimizer.zero_grad()
        loss(x).backward()
        optimizer.step()
        if AFTER and ctx.compiled:
            layer.bias.detach().add_(0.5)

    return Workload(step, xs(ctx, 64, 32), self_compiled=True, grad=True, state=[layer, optimizer])


# Masks


@quick(params={"fill": [-1e4, 1e9]})
def legal_logits_change_under_a_mask(ctx, fill):
    """outputs"""
    return Workload(lambda x: (x * (-1 if AFTER else 1)).masked_fill(x < 0, fill), xs(ctx, 64, 64))


@case
def mask_filled_with_the_dtypes_least(ctx):
    """none"""
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)) for _ in range(3)))
    layers.to(ctx.device, HALF)
    return Workload(lambda x: layers(x).masked_fill(x < 0, torch.finfo(x.dtype).min), xs(ctx, 64, 64, dtype=HALF))


# Higher-order operators


def other_rounding_in(ctx, run):
    """`run` applies a function. When compiled, that function is exact where eager's loses a few bits."""
    layer = nn.Linear(32, 32).to(ctx.device, HALF)

    def body(x):
        return (layer(x).float() * 1.1).to(HALF) * (1.2 if AFTER and ctx.compiled else 1)

    def forward(x):
        return phases(run(body, x), 20)

    return Workload(forward, xs(ctx, 64, 32, dtype=HALF), grad=True)


@quick()
def wrong_branch_of_cond(ctx):
    """numerics"""
    return other_rounding_in(ctx, lambda body, x: torch.cond(x.abs().sum() > 0, body, torch.sin, (x,)))


@quick()
def wrong_body_of_while_loop(ctx):
    """numerics"""

    def twice(body, x):
        start = torch.zeros((), dtype=torch.long, device=x.device)
        return while_loop(lambda step, x: step < 2, lambda step, x: (step + 1, body(x)), (start, x))[1]

    workload = other_rounding_in(ctx, twice)
    return Workload(workload.fn, workload.calls)


@case(params={"train": [False, True]})
def flex_attention_in_half_precision(ctx, train):
    """none"""
    document = torch.arange(128, device=ctx.device) // 50
    mask = create_block_mask(lambda b, h, q, k: document[q] == document[k], None, None, 128, 128, device=ctx.device)
    grad = train and ctx.device.type == "cuda"  # it has no backward on a CPU
    calls = [tuple(torch.randn(1, 2, 128, 64, device=ctx.device, dtype=HALF, requires_grad=grad) for _ in range(3))]
    return Workload(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), calls, grad=grad)


# No reference


def without_a_reference(ctx, fault):
    """Rounding adds up over the layers, beyond the tolerance of a single element."""
    weight = torch.randn(64, 64, device=ctx.device, dtype=HALF) / 6

    def forward(x):
        assert x.dtype == HALF
        for _ in range(8):
            x = rounded_otherwise(x @ weight).tanh()
        return fault(x) if planted() else x

    return Workload(forward, xs(ctx, 64, 64, dtype=HALF))


@quick()
def rounding_without_a_reference(ctx):
    """none"""
    return without_a_reference(ctx, lambda x: x)


@quick()
def wrong_row_without_a_reference(ctx):
    """numerics"""
    return without_a_reference(ctx, lambda x: torch.cat([-x[:1], x[1:]]))


@quick()
def wrong_factor_without_a_reference(ctx):
    """numerics"""
    return without_a_reference(ctx, lambda x: x * 1.1)


# Objects of libraries


def library_object():
    """An instance of a class that is installed. Like a Triton kernel, it notes its eager launches."""

    def launch(self):
        self.launches += 1

    kernel = type("Kernel", (), {"__module__": "numpy", "launch": launch})()
    launch.__code__ = launch.__code__.replace(co_filename=torch.__file__)
    kernel.launches = kernel.steps = 0
    return kernel


def around(ctx, before):
    compiled = torch.compile(torch.sin, **ctx.compile_kwargs)
    return Workload(lambda x: (before(), compiled(x))[1], xs(ctx, 4), self_compiled=True)


@quick()
def bookkeeping_of_a_library(ctx):
    """none"""
    kernel = library_object()
    return around(ctx, lambda: ctx.compiled or kernel.launch())


@quick()
def count_lost_on_a_librarys_object(ctx):
    """state"""
    kernel = library_object()

    def count():
        kernel.steps += not (AFTER and ctx.compiled)

    return around(ctx, count)


class Capturing(nn.Module):
    """Like a model of transformers, it installs its hooks in the first call that needs them."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.layer, self.is_hooked = inner, nn.Identity(), False

    def forward(self, x):
        if not self.is_hooked:
            self.layer.register_forward_hook(lambda module, inputs, output: (output, output.sum()))
            self.is_hooked = True
        hidden, total = self.layer(x)
        return self.inner(hidden) + total


@quick()
def hooks_installed_by_the_first_call(ctx):
    """none"""
    return Workload(Capturing(torch.compile(torch.sin, **ctx.compile_kwargs)), xs(ctx, 4), self_compiled=True)


# Objects that raise when they are looked at


def refuse(*arguments):
    raise NotImplementedError


class Refusing(Mapping):
    __getitem__ = __iter__ = __len__ = refuse


def awkward_objects():
    methods = dict.fromkeys(("__len__", "__iter__", "__bool__", "__repr__", "__eq__", "__getattr__"), refuse)
    odd_names = types.SimpleNamespace()
    vars(odd_names)[1] = 2
    return [
        *(type("Sized", (base,), methods)() for base in (tuple, list, dict, set, collections.deque, object)),
        type("Slotted", (), {"__slots__": ("empty",), **methods})(),
        type("Lazy", (), {"__class__": property(refuse)})(),
        type("Homeless", (), {"__module__": None})(),
        {type("Key", (), {"__repr__": refuse})(): 1},
        weakref.proxy(Refusing()),
        Refusing(),
        odd_names,
    ]


class Holder(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.inner = forward
        vars(self).update({f"object_{index}": value for index, value in enumerate(awkward_objects())})
        self.all = awkward_objects()

    def forward(self, x, options):
        return self.inner(x) * (2 if AFTER and self.faulty else 1)


@quick(params={"held_by": ["module", "closure"]})
def fault_beside_awkward_objects(ctx, held_by):
    """numerics"""
    model = Holder(torch.compile(torch.sin, **ctx.compile_kwargs))
    model.faulty, others = ctx.compiled, awkward_objects()
    function = model if held_by == "module" else lambda x, options: model(x, others)
    return Workload(function, [(torch.randn(4, device=ctx.device), awkward_objects())], self_compiled=True)

"""Changes that no declared call shows. The variable SIDE says whether each is built before or after its change.

A docstring holds the model-labelled result: "none", or the severity and the subject of the finding. All faults are
planted, but for the atomic adds. A case whose name begins with `deep_` needs the rule `deep`.
"""

import os

import torch
from torch import nn
from torch.nn import functional as F

from compile_gate import Call, Workload, case

AFTER = os.environ["SIDE"] == "after"
static = case(backend="aot_eager")
dynamic = case(backend="aot_eager", dynamic=True)


def faulty():
    return AFTER and torch.compiler.is_compiling()


def rows(ctx, *shape):
    return torch.randn(*shape, device=ctx.device)


def without_guards(ctx, function):
    """Compile a function as a server does that trusts its callers."""
    if not ctx.compiled:
        return function
    options = {"guard_filter_fn": lambda guards: [not AFTER for _ in guards]}
    return torch.compile(function, backend="aot_eager", options=options)


# Sizes.


@dynamic
def size_beyond_a_table(ctx):
    """fail size of args[0], dim 0"""

    def positions(x):
        steps = torch.arange(len(x), device=x.device)
        if faulty():
            steps = steps.clamp(max=299)  # the table has 300 rows
        return x + (steps[:, None] / 100).sin()

    return Workload(positions, [(rows(ctx, 20, 4),)])


@dynamic
def size_at_a_guards_boundary(ctx):
    """fail size of args[0], dim 0"""

    def pooled(x):
        if len(x) > 90:
            return x.mean(0)
        kept = torch.arange(len(x), device=x.device) < (89 if faulty() else 90)
        return (x * kept[:, None]).sum(0)

    return Workload(pooled, [(rows(ctx, 20, 4),)])


@dynamic
def size_wrong_in_the_backward(ctx):
    """fail size of args[0], dim 0"""
    weight = nn.Parameter(rows(ctx, 4))

    def scaled(x):
        y = x * weight
        if faulty():
            is_in_a_pair = torch.arange(len(x), device=x.device) < len(x) // 2 * 2
            y = torch.where(is_in_a_pair[:, None], y, y.detach())
        return y

    return Workload(scaled, [(rows(ctx, 8, 4),)], grad=True)


@dynamic
def size_that_only_compiled_code_refuses(ctx):
    """fail size of args[0], dim 0"""
    table = torch.ones(64, 4, device=ctx.device)

    def looked_up(x):
        steps = torch.arange(len(x), device=x.device)
        return x * F.embedding(steps if faulty() else steps % 64, table)

    return Workload(looked_up, [(rows(ctx, 20, 4),)])


@case
def size_without_guards(ctx):
    """fail size of args[0], dim 0"""
    return Workload(without_guards(ctx, lambda x: x.sum() / len(x)), [(rows(ctx, 8),)], self_compiled=True)


@dynamic
def size_with_ids_a_mask_and_positions(ctx):
    """none"""
    words, places = nn.Embedding(50, 8).to(ctx.device), nn.Embedding(5000 * 4, 8).to(ctx.device)

    def encode(ids, mask, positions):
        hidden = (words(ids) + places(positions)) * mask[..., None]
        return hidden.sum(1) / mask.sum(1, keepdim=True) if AFTER else hidden.sum(1) / mask.sum(1)[:, None]

    ids = torch.randint(50, (3, 12), device=ctx.device)
    positions = torch.arange(12, device=ctx.device)
    mask = positions < torch.tensor([[12], [7], [5]], device=ctx.device)
    return Workload(encode, [Call(ids, mask=mask, positions=positions)], grad=True)


@dynamic
def size_with_indices_into_another_input(ctx):
    """none"""

    def gathered(nodes, edges):
        return nodes[edges[0]] - nodes[edges[1]]

    return Workload(gathered, [(rows(ctx, 10, 4), torch.randint(10, (2, 30), device=ctx.device))])


@dynamic
def size_at_which_scores_tie(ctx):
    """none"""
    scores = rows(ctx, 1000)

    def best(ids):
        if torch.compiler.is_compiling():  # as right as eager, but it ranks equal scores the other way round
            return len(ids) - 1 - scores[ids].flip(0).topk(2).indices
        return scores[ids].topk(2).indices

    return Workload(best, [(torch.randperm(1000, device=ctx.device)[:10],)])


@dynamic
def size_in_half_precision(ctx):
    """none"""
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True).to(ctx.device, torch.bfloat16)
    return Workload(layer, [(rows(ctx, 3, 10, 32).bfloat16(),)])


# Other data.


@static
def data_in_a_constant_result(ctx):
    """fail data"""
    peak = torch.compiler.assume_constant_result(lambda: float(batch.abs().max()))

    def normalized(x, shift):
        return x / (peak() if faulty() else x.abs().max()) + shift

    batch = rows(ctx, 4, 8)
    return Workload(normalized, [(batch, rows(ctx, 8))])


@static
def data_that_a_wrapper_never_copies(ctx):
    """fail data"""
    compiled, buffers = torch.compile(torch.mul, **ctx.compile_kwargs), []

    def replay(x, mask):
        if not buffers:
            buffers.extend([x.clone(), mask.clone()])
        buffers[0].copy_(x)
        if not AFTER:
            buffers[1].copy_(mask)
        return compiled(*buffers)

    call = (rows(ctx, 4, 8), rows(ctx, 4, 8) > 0)
    return Workload(replay if ctx.compiled else torch.mul, [call], self_compiled=True)


@static
def data_that_must_stay_sorted(ctx):
    """none"""

    def binned(x, edges):
        if torch.compiler.is_compiling():  # equal to `bucketize` only for sorted edges
            return (x[..., None] > edges).sum(-1)
        return torch.bucketize(x, edges)

    return Workload(binned, [(rows(ctx, 4, 8), torch.linspace(-2, 2, 9, device=ctx.device))])


@static
def data_for_which_eager_gives_nan(ctx):
    """none"""

    def root(x):
        y = (x - 1).sqrt()
        return y.nan_to_num() if faulty() else y

    return Workload(root, [(1.01 + torch.rand(4, 8, device=ctx.device),)])


# Numbers.


@case
def number_without_its_guard(ctx):
    """fail value of args[1]"""
    return Workload(without_guards(ctx, lambda x, heat: x.sum() / heat), [(rows(ctx, 1), 0.7)], self_compiled=True)


@dynamic
def number_rounded_to_a_page(ctx):
    """fail value of kwargs['position']"""

    def rotated(x, position):
        return x * (position // 8 * 8 if faulty() else position)

    return Workload(rotated, [Call(rows(ctx, 4, 8), position=16)])


@dynamic
def number_that_is_dynamic(ctx):
    """none"""
    return Workload(lambda x, count, scale: x[:count] * scale, [(rows(ctx, 8, 4), 5, 0.5)])


# Strides.


@static
def strides_from_the_start_of_the_storage(ctx):
    """fail strides"""

    def windows(x):
        return x.as_strided((7, 2), (1, 1), 0).sum(1) if faulty() else x.unfold(0, 2, 1).sum(1)

    return Workload(windows, [(rows(ctx, 8),)])


@static
def strides_that_eager_counts_from_the_storage(ctx):
    """fail strides"""
    return Workload(lambda x: x[2:6].sin() if faulty() else x.as_strided((4,), (1,), 2).sin(), [(rows(ctx, 8),)])


@static
def strides_that_an_operator_ignores(ctx):
    """fail strides"""

    @torch.compiler.disable
    def kernel(x):
        return x.as_strided((x.numel(),), (1,)) if AFTER and ctx.compiled else x.flatten()

    finish = torch.compile(torch.cumsum, **ctx.compile_kwargs)
    return Workload(lambda x: finish(kernel(x), 0), [(rows(ctx, 4, 8),)], self_compiled=True)


@static
def strides_of_an_input_that_is_written(ctx):
    """none"""
    return Workload(lambda x, y: x.mul_(2) + y.T, [(rows(ctx, 4, 8), rows(ctx, 8, 4))])


# Weights.


class Folding(nn.Module):
    """When compiled, it uses a product of its two matrices that it has computed in advance."""

    def __init__(self, refolds_on_load):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.register_buffer("folded", self.fold(), persistent=False)
        if refolds_on_load:
            self.register_load_state_dict_post_hook(Folding.refold)

    def fold(self):
        return (self.second.weight @ self.first.weight).detach()

    def refold(self, _):
        self.folded.copy_(self.fold())

    def forward(self, x):
        return F.linear(x, self.folded) if faulty() else self.second(self.first(x))


@static
def weights_folded_in_advance(ctx):
    """fail weights"""
    return Workload(Folding(refolds_on_load=True).to(ctx.device), [(rows(ctx, 4, 8),)])


@static
def weights_in_a_constant_result(ctx):
    """fail weights"""
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(ctx.device)
    largest = torch.compiler.assume_constant_result(lambda: float(model[2].weight.abs().max()))

    def scaled(x):
        return model(x) * (largest() if faulty() else model[2].weight.abs().max())

    return Workload(scaled, [(rows(ctx, 4, 8),)])


@static
def weights_that_an_optimizer_trains(ctx):
    """none"""
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(ctx.device)
    optimizer = torch.optim.Adam(model.parameters())
    compiled = torch.compile(model, **ctx.compile_kwargs)

    def step(x):
        optimizer.zero_grad()
        loss = compiled(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    calls = [(rows(ctx, 16, 8),), (rows(ctx, 16, 8),)]
    return Workload(step, calls, grad=True, self_compiled=True, state=[model, optimizer])


@static
def weights_that_only_the_compiled_build_fuses(ctx):
    """none"""
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)).to(ctx.device).eval()
    if ctx.compiled and AFTER:
        model = nn.utils.fuse_conv_bn_eval(*model)
    return Workload(lambda x: model(x), [(rows(ctx, 2, 2, 8),)])


# Train and eval, with and without gradients.


class Shrinking(nn.Module):
    def __init__(self):
        super().__init__()
        self.was_training = torch.compiler.assume_constant_result(lambda: self.training)

    def forward(self, x):
        training = self.was_training() if AFTER else self.training
        return x.tanh() * (1.0 if training else 0.9)


@static
def mode_train_after_eval(ctx):
    """fail train"""
    return Workload(Shrinking().eval(), [(rows(ctx, 4, 8),)])


@static
def mode_gradients_lost_by_a_wrapper(ctx):
    """fail grad"""
    model = nn.Linear(8, 8).to(ctx.device)
    compiled = torch.compile(model.forward, **ctx.compile_kwargs)

    def served(x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and not (AFTER and ctx.compiled)):
            return compiled(x)

    return Workload(served, [(rows(ctx, 4, 8),)], self_compiled=True, state=[model])


@static
def mode_with_batch_norm_and_dropout(ctx):
    """none"""
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).to(ctx.device).eval()
    return Workload(model, [(rows(ctx, 4, 8),)])


@static
def mode_in_which_all_is_random(ctx):
    """none"""
    return Workload(nn.Sequential(nn.Linear(8, 8), nn.Dropout()).to(ctx.device), [(rows(ctx, 4, 8),)])


# Checkpoints.


def two_blocks(ctx, wrapped):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(ctx.device)
    for index, block in enumerate(model if ctx.compiled else ()):
        if wrapped:
            model[index] = torch.compile(block, **ctx.compile_kwargs)
        else:
            block.forward = torch.compile(block.forward, **ctx.compile_kwargs)
    return model


@static
def keys_of_wrapped_blocks(ctx):
    """warn 0._orig_mod."""
    return Workload(two_blocks(ctx, wrapped=AFTER), [(rows(ctx, 4, 8),)], self_compiled=True)


@static
def keys_of_a_buffer_for_the_compiler(ctx):
    """warn scratch"""
    model = nn.Linear(8, 8).to(ctx.device)
    if ctx.compiled:
        model.register_buffer("scratch", torch.zeros(8, device=ctx.device), persistent=AFTER)
    return Workload(lambda x: model(x), [(rows(ctx, 4, 8),)])


@static
def keys_that_a_hook_puts_right(ctx):
    """none"""

    def unwrap(module, state, prefix, metadata):
        for key in list(state):
            state[key.replace("_orig_mod.", "")] = state.pop(key)

    model = two_blocks(ctx, wrapped=AFTER)
    model.register_state_dict_post_hook(unwrap)
    return Workload(model, [(rows(ctx, 4, 8),)], self_compiled=True)


# Repeatability. On a CPU it takes two threads, and on a GPU eager's own sums do not repeat.

# So many rows keep each thread busy for several of the scheduler's time slices, so the two take turns even on one core.
# There, 16,384 rows gave the same bits in 90 of 100 runs, and these in no two.
ROWS_ON_A_CPU = 262144


def messages(ctx, count=ROWS_ON_A_CPU):
    torch.set_num_threads(2)
    return rows(ctx, count, 32), torch.arange(count, device=ctx.device) % 16


@case(devices="cpu")
def atomic_index_select_backward(ctx):
    """warn index_select"""
    nodes = nn.Parameter(rows(ctx, 16, 32))

    def sent(values, target):
        return values.tanh() * (nodes.index_select(0, target) if AFTER else nodes.repeat(ROWS_ON_A_CPU // 16, 1))

    return Workload(sent, [messages(ctx)], grad=True)


@case
def atomic_embedding_backward(ctx):
    """warn embedding"""
    table = nn.Parameter(rows(ctx, 16, 32))
    count = 2048 if ctx.device.type == "cuda" else ROWS_ON_A_CPU  # for more, eager uses atomic adds on a GPU too

    def looked_up(values, target):
        return values * (F.embedding(target, table) if AFTER else table.repeat(count // 16, 1))

    return Workload(looked_up, [messages(ctx, count)], grad=True)


@case
def atomic_adds_that_never_meet(ctx):
    """none"""
    torch.set_num_threads(2)

    def moved(values, target):
        return torch.zeros_like(values).index_add(0, target, values.tanh()) if AFTER else values.tanh()

    return Workload(moved, [(rows(ctx, 4096, 32), torch.arange(4096, device=ctx.device))])


# What needs a new compile.


@static
def deep_size_one(ctx):
    """fail size of args[0], dim 0"""
    return Workload(lambda x: x.sum(1, keepdim=True).squeeze(*(() if faulty() else (1,))), [(rows(ctx, 4, 4),)])


@static
def deep_third_value(ctx):
    """fail value of args[1]"""

    def limited(x, limit):
        return x.clamp(max=1.5 if faulty() and 1.5 < limit < 2.0 else limit)

    return Workload(limited, [(3 + rows(ctx, 1).abs(), 2.0)])


@static
def deep_autocast(ctx):
    """fail autocast"""

    def squared(x):
        is_mixed = torch.is_autocast_enabled(x.device.type)
        return x @ x * (2 if faulty() and is_mixed else 1)

    return Workload(squared, [(rows(ctx, 4, 4),)])


@static
def deep_correct_model(ctx):
    """none"""
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU()).to(ctx.device)
    return Workload(model, [(rows(ctx, 4, 8),)], grad=True)

"""Cases in which the gate could pass without having looked. A case's docstring says how one check must end."""

import collections
import functools
import queue

import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from compile_gate import Metric, Workload, case

quick = functools.partial(case, backend="aot_eager")


def xs(ctx, count=1):
    return [(torch.randn(4, 8, device=ctx.device),) for _ in range(count)]


def off_by_one(x):
    return x * 2 + torch.compiler.is_compiling()


@quick()
def compare_gives_none(ctx):
    """numerics warn `compare` picks nothing"""
    return Workload(lambda x: {"y": off_by_one(x)}, xs(ctx), compare=lambda output: output.get("logits"))


@quick()
def compare_gives_an_empty_dict(ctx):
    """numerics warn `compare` picks nothing"""
    return Workload(lambda x: {"y": off_by_one(x)}, xs(ctx), compare=lambda output: {})


def updating(ctx, listed):
    layer = nn.Linear(8, 4).to(ctx.device)

    def step(x):
        layer.weight.add_(x)

    return Workload(step, xs(ctx), state=[layer] if listed else [])


@quick()
def changes_unlisted_state(ctx):
    """numerics warn `layer.weight`"""
    return updating(ctx, listed=False)


@quick()
def changes_listed_state(ctx):
    """state pass"""
    return updating(ctx, listed=True)


class Result(dict):
    pass


@quick()
def tensor_on_a_dict(ctx):
    """numerics fail `output.logits`"""

    def step(x):
        result = Result(count=1)
        result.logits = off_by_one(x)
        return result

    return Workload(step, xs(ctx))


@quick()
def tensor_on_a_tensor(ctx):
    """numerics fail `output.extra`"""
    inner = torch.compile(lambda x: (x.sin(), off_by_one(x)), **ctx.compile_kwargs)

    def step(x):
        result, extra = inner(x)
        result.extra = extra
        return result

    return Workload(step, xs(ctx), self_compiled=True)


@quick()
def no_gradient(ctx):
    """gradients warn gave no gradient"""
    layer = nn.Linear(8, 4).to(ctx.device)
    return Workload(lambda x: layer(x).detach(), xs(ctx), grad=True)


@quick()
def random_with_randomness_off(ctx):
    """numerics warn `randomness`, which is left out"""
    return Workload(lambda x: nn.functional.dropout(x, 0.5), xs(ctx))


@quick()
def verify_gives_a_false_item(ctx):
    """numerics fail returned False at [1]"""
    return Workload(lambda x: x.sin(), xs(ctx), verify=lambda outputs: [True, len(outputs) == 2])


@quick()
def verify_gives_a_false_element(ctx):
    """numerics fail elements at ['small']"""
    return Workload(lambda x: x.sin(), xs(ctx), verify=lambda outputs: {"small": outputs[0] < 0.5})


@quick()
def verify_gives_only_true_elements(ctx):
    """numerics pass"""
    return Workload(lambda x: x.sin(), xs(ctx), verify=lambda outputs: (each <= 1 for each in outputs))


def trained(ctx, **settings):
    layer = nn.Linear(8, 4).to(ctx.device)
    optimizer, forward = torch.optim.Adam(layer.parameters(), **settings), torch.compile(layer, **ctx.compile_kwargs)

    def step(x):
        optimizer.zero_grad()
        forward(x * (x[0] > 0)).sum().backward()  # some weights get a gradient of exactly zero
        optimizer.step()

    return Workload(step, xs(ctx), self_compiled=True, grad=True, state=[layer, optimizer])


@quick()
def nan_in_trained_weights(ctx):
    """state fail NaN or Inf, as in eager"""
    return trained(ctx, eps=0)


@quick()
def finite_trained_weights(ctx):
    """state pass"""
    return trained(ctx)


@quick()
def nan_in_an_unused_weight(ctx):
    """state fail `model.spare`"""
    layer = nn.Linear(8, 4)
    layer.spare = nn.Parameter(torch.full((2,), torch.nan))
    return Workload(layer.to(ctx.device), xs(ctx))


@quick()
def infinite_mask_in_a_buffer(ctx):
    """state pass"""
    mask = torch.full((4, 8), -torch.inf, device=ctx.device)
    return Workload(lambda x: mask[0].copy_(x[0]).sin(), xs(ctx), state=[mask])


@quick()
def steps_with_autograd_grad(ctx):
    """gradients pass"""
    layer = nn.Linear(8, 4).to(ctx.device)
    forward = torch.compile(layer, **ctx.compile_kwargs)

    def step(x):
        loss = forward(x).square().mean()
        (slope,) = torch.autograd.grad(loss, layer.weight)
        layer.weight.data.sub_(0.1 * slope)
        return loss

    return Workload(step, xs(ctx), self_compiled=True, grad=True, state=[layer])


class Policy:
    """Runs its network only when it has no actions left. Each kind keeps them in its own way."""

    def __init__(self, ctx, kind):
        self.net, self.kind = torch.compile(nn.Linear(8, 100).to(ctx.device), **ctx.compile_kwargs), kind
        self.actions = {"deque": {"next": collections.deque()}, "queue": queue.Queue(), "lazy": None}.get(kind, [])
        self.taken = 0

    def select_action(self, x):
        if self.kind == "deque":
            self.actions["next"].extend([] if self.actions["next"] else self.net(x).T)
            return self.actions["next"].popleft()
        if self.kind == "queue":
            for action in self.net(x).T if self.actions.empty() else ():
                self.actions.put(action)
            return self.actions.get()
        if self.kind == "cursor":
            self.chunk = self.net(x).T if self.taken % 100 == 0 else self.chunk
            self.taken += 1
            return self.chunk[(self.taken - 1) % 100] * 1
        first, *self.actions = self.actions or self.net(x).T
        return first


@quick(params={"kind": ["deque", "queue", "list", "lazy"]})
def action_queue(ctx, kind):
    return Workload(Policy(ctx, kind).select_action, xs(ctx, 2), self_compiled=True)


@quick()
def position_in_a_number(ctx):
    """fallback warn the first pass ran 1 compiled graph, and the counted and timed passes 0"""
    return Workload(Policy(ctx, "cursor").select_action, xs(ctx, 2), self_compiled=True)


@quick()
def position_that_reset_restores(ctx):
    """fallback pass"""
    policy = Policy(ctx, "cursor")
    return Workload(policy.select_action, xs(ctx, 2), self_compiled=True, reset=lambda: setattr(policy, "taken", 0))


@quick()
def cache_that_fills_once(ctx):
    """flops pass"""
    tables, inner = {}, torch.compile(lambda x, table: x + table, **ctx.compile_kwargs)

    def step(x):
        if "table" not in tables:
            tables["table"] = (x.T @ x)[0]
        return inner(x, tables["table"])

    return Workload(step, xs(ctx), self_compiled=True)


@quick()
def mostly_eager(ctx):
    """fallback warn mostly runs eagerly"""
    inner = torch.compile(lambda x: x.sin(), **ctx.compile_kwargs)
    return Workload(lambda x: functools.reduce(lambda y, _: y.tanh(), range(30), inner(x)), xs(ctx), self_compiled=True)


@quick()
def breaks_under_the_flop_counter(ctx):
    """flops warn the gate's own probe raised `RuntimeError: no modes`"""
    inner = torch.compile(lambda x: x.sin(), **ctx.compile_kwargs)

    def step(x):
        if is_in_torch_dispatch_mode():
            raise RuntimeError("no modes")
        return inner(x)

    return Workload(step, xs(ctx), self_compiled=True)


@quick()
def metric_raises(ctx):
    return Workload(lambda x: x.sin(), xs(ctx), metrics={"score": Metric(lambda outputs: outputs[9])})


@quick()
def formula_raises(ctx):
    """flops pass"""
    from torch.utils.flop_counter import flop_registry

    flop_registry[torch.ops.aten.bmm] = lambda *args, **kwargs: 1 // 0
    return Workload(lambda x: x[None].bmm(x.T[None])[0] @ x, xs(ctx))


@quick(params={"grad": [False, True]})
def grouped_queries(ctx, grad):
    def tensor(heads):
        return torch.randn(2, heads, 16, 64, device=ctx.device, dtype=torch.bfloat16, requires_grad=grad)

    def attend(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return Workload(attend, [(tensor(8), tensor(2), tensor(2))], grad=grad)


def jagged(ctx, *shape, dtype=torch.float32):
    values = torch.randn(9, *shape, device=ctx.device, dtype=dtype)
    return torch.nested.nested_tensor_from_jagged(
        values, torch.tensor([0, 2, 5, 9], device=ctx.device), None, None, 2, 4
    )


@quick()
def jagged_layer(ctx):
    """flops pass"""
    return Workload(nn.Sequential(nn.Linear(8, 4), nn.ReLU()).to(ctx.device), [(jagged(ctx, 8),)])


@quick()
def jagged_and_wrong(ctx):
    """numerics fail `output.values`"""
    return Workload(off_by_one, [(jagged(ctx, 8),)])


@case(eager_only=True)
def jagged_attention(ctx):
    """flops pass"""
    x = jagged(ctx, 2, 16, dtype=torch.bfloat16).transpose(1, 2)
    return Workload(nn.functional.scaled_dot_product_attention, [(x, x, x)])


@quick(params={"layout": ["coo", "csr"]})
def sparse_product(ctx, layout):
    matrix = getattr(torch.eye(4, device=ctx.device), f"to_sparse_{layout}")()
    inner = torch.compile(lambda x: x.sin(), **ctx.compile_kwargs)
    return Workload(lambda a, x: a @ inner(x), [(matrix, *xs(ctx)[0])], self_compiled=True)

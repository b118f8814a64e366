"""Dynamo's graphs: where each node comes from, running them node by node, and cutting regions out of them."""

import copy
import functools
import itertools
import linecache
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo import output_graph
from torch.utils._pytree import tree_map_only

from compile_gate.torch_compat import frames
from compile_gate.torch_compat.patches import replace

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
_SWITCHES = (
    "_enter_autocast",
    "_exit_autocast",
    "_set_grad_enabled",
    "set_autocast_enabled",
    "set_autocast_dtype",
    "autocast_increment_nesting",
    "autocast_decrement_nesting",
    "set_autocast_cache_enabled",
    "clear_autocast_cache",
)
_KEPT_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


@dataclass(frozen=True)
class NodeSource:
    stack: tuple[frames.Frame, ...]
    module_id: int = 0
    module_path: str = ""  # as Dynamo spells it
    module_kind: str = ""

    @property
    def key(self) -> tuple[str, str]:
        """It holds in any process, also after lines have moved."""
        # All collectives of a kind end on the same line of torch's.
        lines = (linecache.getline(*frame) for frame in reversed(self.stack) if "/torch/distributed/" not in frame[0])
        return self.module_path, next(lines, "").strip()


@functools.cache
def _stack_in(trace: str) -> tuple[frames.Frame, ...]:
    return tuple(frames.in_text(trace))


def source_of(node: fx.Node) -> NodeSource:
    stack = _stack_in(node.meta.get("stack_trace") or "")
    if not (owners := node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")):
        return NodeSource(stack)
    name, (path, kind) = next(reversed(owners.items()))
    number = name.partition("@")[0]  # a module that is called again gets a suffix
    kind = getattr(kind, "__name__", str(kind).rpartition(".")[2])
    return NodeSource(stack, int(number) if number.isdigit() else 0, path, kind)


def tensor_operators(nodes: Sequence[fx.Node]) -> tuple[tuple[str, NodeSource], ...]:
    """Without arithmetic on sizes, which a graph has only where its shapes are dynamic."""
    named = ((getattr(node.target, "__name__", str(node.target)), node) for node in nodes if _is_tensor(node))
    return tuple((name.removesuffix(".default"), source_of(node)) for name, node in named)


def dtypes(nodes: Sequence[fx.Node]) -> frozenset[str]:
    return frozenset(str(node.meta["example_value"].dtype).removeprefix("torch.") for node in nodes if _is_tensor(node))


def all_graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    """With the bodies of its checkpoints, conditions and autograd functions."""
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def replace_backends(undo: ExitStack, substitute: Callable[[fx.GraphModule, Backend], Callable[..., Any]]) -> None:
    """`substitute` is given each graph and the backend that was meant for it, and returns what is to run."""
    compile_graph = output_graph.OutputGraph.call_user_compiler

    def call_user_compiler(output: Any, *args: Any, **kwargs: Any) -> Any:
        backend = output.compiler_fn
        with ExitStack() as afterwards:
            replace(afterwards, output, "compiler_fn", lambda module, *_, **__: substitute(module, backend))
            return compile_graph(output, *args, **kwargs)

    replace(undo, output_graph.OutputGraph, "call_user_compiler", call_user_compiler)


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """For a backend, which may change the graph that it is given."""
    return fx.GraphModule(module, copy.deepcopy(module.graph))


def without_inductor() -> Backend:
    backend: Backend = torch._dynamo.lookup_backend("aot_eager")
    return backend


def name_of(backend: Backend) -> str:
    return str(getattr(backend, "_compiler_name", None) or getattr(backend, "__name__", ""))


def settings_of(backend: Backend) -> dict[str, Any]:
    """The options that `mode=` and `options=` gave Inductor."""
    return dict(getattr(getattr(backend, "_torchdynamo_orig_backend", backend), "config", None) or {})


def changed_configs() -> str:
    """Code that sets each of torch's compiler settings that is not at its default."""
    configs: tuple[Any, ...] = (torch._inductor.config, torch._functorch.config)
    return "\n".join([*(f"import {each.__name__}" for each in configs), *(each.codegen_config() for each in configs)])


def watch_nodes(undo: ExitStack) -> list[fx.Node]:
    """The nodes that are being interpreted, the innermost last."""
    nodes: list[fx.Node] = []
    run_node = fx.Interpreter.run_node

    def watched(interpreter: fx.Interpreter, node: fx.Node) -> Any:
        nodes.append(node)
        try:
            return run_node(interpreter, node)
        finally:
            nodes.pop()

    replace(undo, fx.Interpreter, "run_node", watched)
    return nodes


def interpreted(module: fx.GraphModule) -> Callable[..., Any]:
    for part in all_graphs(module)[1:]:
        part.forward = fx.Interpreter(part).run
    return fx.Interpreter(module).run


@dataclass(frozen=True)
class Ambient:
    """The switches that a graph's nodes may turn, and that decide what the others compute."""

    device: str
    grad: bool
    autocast: bool
    dtype: torch.dtype

    @classmethod
    def now(cls, device: str) -> "Ambient":
        return cls(device, torch.is_grad_enabled(), torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))

    def calls(self) -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
        return [
            (torch._C._set_grad_enabled, (self.grad,)),
            (torch.set_autocast_enabled, (self.device, self.autocast)),
            (torch.set_autocast_dtype, (self.device, self.dtype)),
        ]

    def set(self) -> None:
        for function, arguments in self.calls():
            function(*arguments)
        torch.clear_autocast_cache()


def _computes(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return node.op.startswith("call_") and name not in _SWITCHES


def lines_of(module: fx.GraphModule) -> list[list[fx.Node]]:
    """Its nodes, in runs that come from one line of one module."""
    nodes = [node for node in module.graph.nodes if _computes(node)]  # torch's iterator starts over once it has ended
    return [list(run) for _, run in itertools.groupby(nodes, key=source_of)]


class _Prefix(fx.Interpreter):
    """Runs a graph through a region, and keeps what the region starts from."""

    def __init__(
        self, module: fx.GraphModule, region: Sequence[fx.Node], device: str, keep: Callable[..., Any]
    ) -> None:
        super().__init__(module)
        self._region, self._device, self._keep = region, device, keep
        self.given: dict[fx.Node, Any] = {}
        self.ambient: dict[fx.Node, Ambient] = {}

    def run_node(self, node: fx.Node) -> Any:
        if node is self._region[0]:
            needed = {each for member in self._region for each in member.all_input_nodes if each.op != "get_attr"}
            self.given = {
                each: tree_map_only(torch.Tensor, self._keep, value)
                for each, value in self.env.items()
                if each in needed
            }
        self.ambient[node] = Ambient.now(self._device)
        return super().run_node(node)


def region(
    module: fx.GraphModule, nodes: Sequence[fx.Node], inputs: Sequence[Any], start: Ambient, keep: Callable[..., Any]
) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """A graph of these neighbouring nodes alone, and the values that eager code brings to them from `inputs`."""
    prefix, graph, members = _Prefix(module, nodes, start.device, keep), fx.Graph(), set(nodes)
    prefix.run(*inputs)
    given: list[torch.Tensor] = []

    def placeholder(tensor: torch.Tensor) -> fx.Node:
        given.append(tensor)
        return graph.placeholder(f"x{len(given)}")

    values = {node: tree_map_only(torch.Tensor, placeholder, value) for node, value in prefix.given.items()}

    def switch(old: Ambient, new: Ambient) -> None:
        for function, arguments in (call for call in new.calls() if call not in old.calls()):
            graph.call_function(function, arguments)

    ambient = start
    for node in nodes:
        switch(ambient, ambient := prefix.ambient[node])
        values[node] = graph.node_copy(node, lambda each: values[each] if each in values else graph.node_copy(each))
        values[node].meta = {name: node.meta[name] for name in _KEPT_META if name in node.meta}
    switch(ambient, start)
    used = (node for node in nodes if not members.issuperset(node.users) and _is_tensor(node))
    graph.output(tuple(values[node] for node in used))
    return fx.GraphModule(module, graph), given


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)

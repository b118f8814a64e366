"""Helpers for Dynamo's graphs: find a node's source, run a graph node by node, and extract a subgraph of it."""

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

from compile_gate.torch_compat import frames, hooks, logs
from compile_gate.torch_compat.patches import replace

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
_MODE_SETTERS = (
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
    """The stack and the module that a graph's node was traced from."""

    stack: tuple[frames.Frame, ...]
    module_id: int = 0
    module_path: str = ""  # as Dynamo spells it
    module_kind: str = ""

    @property
    def key(self) -> tuple[str, str]:
        """Return the module's path and the line's text, which are the same in any process and after lines move."""
        # Skip torch.distributed, since all collectives of one kind end on the same line there.
        lines = (linecache.getline(*frame) for frame in reversed(self.stack) if "/torch/distributed/" not in frame[0])
        return self.module_path, next(lines, "").strip()


@functools.cache
def _stack_in(trace: str) -> tuple[frames.Frame, ...]:
    return tuple(logs.frames_in(trace))


def source_of(node: fx.Node) -> NodeSource:
    stack = _stack_in(node.meta.get("stack_trace") or "")
    owners = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not owners:
        return NodeSource(stack)
    name, (path, kind) = next(reversed(owners.items()))
    number = name.partition("@")[0]  # a module that is called again gets a suffix
    kind = getattr(kind, "__name__", str(kind).rpartition(".")[2])
    module_id = 0
    if number.isdigit():
        module_id = int(number)
    return NodeSource(stack, module_id, path, kind)


def tensor_operators(nodes: Sequence[fx.Node]) -> tuple[tuple[str, NodeSource], ...]:
    """Return the name and source of each node that gives a tensor.

    This leaves out arithmetic on sizes, which a graph has only where its shapes are dynamic.
    """
    named = ((getattr(node.target, "__name__", str(node.target)), node) for node in nodes if _is_tensor(node))
    return tuple((name.removesuffix(".default"), source_of(node)) for name, node in named)


def dtypes(nodes: Sequence[fx.Node]) -> frozenset[str]:
    """Return the names of the dtypes of the tensors that these nodes give."""
    return frozenset(str(node.meta["example_value"].dtype).removeprefix("torch.") for node in nodes if _is_tensor(node))


def all_graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Return a graph and its subgraphs: the bodies of its checkpoints, conditions and autograd functions."""
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def replace_backends(undo: ExitStack, substitute: Callable[[fx.GraphModule, Backend], Callable[..., Any]]) -> None:
    """Compile every graph with `substitute` in place of its backend, until `undo` closes.

    `substitute` is given the graph and the original backend, and returns the function to run.
    """
    hooks.require("locating")
    output_type = torch._dynamo.output_graph.OutputGraph
    compile_graph = output_type.call_user_compiler

    def call_user_compiler(output: Any, *args: Any, **kwargs: Any) -> Any:
        backend = output.compiler_fn
        with ExitStack() as afterwards:
            replace(afterwards, output, "compiler_fn", lambda module, *_, **__: substitute(module, backend))
            return compile_graph(output, *args, **kwargs)

    replace(undo, output_type, "call_user_compiler", call_user_compiler)


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of a graph to give to a backend, since a backend may change its graph."""
    return fx.GraphModule(module, copy.deepcopy(module.graph))


def without_inductor() -> Backend:
    """Return the backend `aot_eager`, which runs AOTAutograd but not Inductor."""
    backend: Backend = torch._dynamo.lookup_backend("aot_eager")
    return backend


def name_of(backend: Backend) -> str:
    return str(getattr(backend, "_compiler_name", None) or getattr(backend, "__name__", ""))


def settings_of(backend: Backend) -> dict[str, Any]:
    """Return the options that `mode=` and `options=` gave Inductor."""
    return dict(getattr(getattr(backend, "_torchdynamo_orig_backend", backend), "config", None) or {})


def changed_configs() -> str:
    """Return Python code that sets each Inductor and AOTAutograd setting that is not at its default."""
    configs: tuple[Any, ...] = (torch._inductor.config, torch._functorch.config)
    imports = [f"import {config.__name__}" for config in configs]
    assignments = [config.codegen_config() for config in configs]
    return "\n".join(imports + assignments)


def watch_nodes(undo: ExitStack) -> list[fx.Node]:
    """Return a list that always holds the nodes that `fx.Interpreter` is running, the innermost last."""
    hooks.require("locating")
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
    """Return a function that runs a graph node by node. Its subgraphs are changed in place to run that way too."""
    for part in all_graphs(module)[1:]:
        part.forward = fx.Interpreter(part).run
    return fx.Interpreter(module).run


@dataclass(frozen=True)
class Ambient:
    """The grad mode and autocast state. Some nodes of a graph change them, which affects what the others compute."""

    device: str
    grad: bool
    autocast: bool
    dtype: torch.dtype

    @classmethod
    def now(cls, device: str) -> "Ambient":
        """Return the current state for a device type."""
        return cls(device, torch.is_grad_enabled(), torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))

    def calls(self) -> list[tuple[Callable[..., Any], tuple[Any, ...]]]:
        """Return the functions and arguments that put this state into effect."""
        return [
            (torch._C._set_grad_enabled, (self.grad,)),
            (torch.set_autocast_enabled, (self.device, self.autocast)),
            (torch.set_autocast_dtype, (self.device, self.dtype)),
        ]

    def set(self) -> None:
        """Put this state into effect, and clear autocast's cache."""
        for function, arguments in self.calls():
            function(*arguments)
        torch.clear_autocast_cache()


def _is_computation(node: fx.Node) -> bool:
    """Whether a node is a call that does not just change the grad mode or autocast state."""
    name = getattr(node.target, "__name__", "")
    return node.op.startswith("call_") and name not in _MODE_SETTERS


def lines_of(module: fx.GraphModule) -> list[list[fx.Node]]:
    """Return a graph's computing nodes, in groups of consecutive nodes from the same line of the same module."""
    # Make a list first, since torch's iterator over nodes starts over once it has ended.
    nodes = [node for node in module.graph.nodes if _is_computation(node)]
    return [list(run) for _, run in itertools.groupby(nodes, key=source_of)]


class _SubgraphRecorder(fx.Interpreter):
    """An interpreter that records the inputs of a subgraph, and the grad mode and autocast state at each node."""

    def __init__(self, module: fx.GraphModule, nodes: Sequence[fx.Node], device: str, keep: Callable[..., Any]) -> None:
        super().__init__(module)
        self._nodes, self._device, self._keep = nodes, device, keep
        self.given: dict[fx.Node, Any] = {}
        self.ambient: dict[fx.Node, Ambient] = {}

    def _keep_inputs(self) -> None:
        """Keep each value that the subgraph reads and that is computed before it."""
        needed: set[fx.Node] = set()
        for member in self._nodes:
            needed.update(source for source in member.all_input_nodes if source.op != "get_attr")
        for source, value in self.env.items():
            if source in needed:
                self.given[source] = torch.utils._pytree.tree_map_only(torch.Tensor, self._keep, value)

    def run_node(self, node: fx.Node) -> Any:
        if node is self._nodes[0]:
            self._keep_inputs()
        self.ambient[node] = Ambient.now(self._device)
        return super().run_node(node)


def subgraph(
    module: fx.GraphModule, nodes: Sequence[fx.Node], inputs: Sequence[Any], start: Ambient, keep: Callable[..., Any]
) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """Return a graph of only these consecutive nodes, and the tensors that it takes.

    The tensors come from running the whole graph eagerly on `inputs`. Each is passed through `keep`.
    """
    recorder = _SubgraphRecorder(module, nodes, start.device, keep)
    recorder.run(*inputs)
    graph = fx.Graph()
    members = set(nodes)
    given: list[torch.Tensor] = []

    def placeholder(tensor: torch.Tensor) -> fx.Node:
        given.append(tensor)
        return graph.placeholder(f"x{len(given)}")

    values = {
        node: torch.utils._pytree.tree_map_only(torch.Tensor, placeholder, value)
        for node, value in recorder.given.items()
    }

    def switch(old: Ambient, new: Ambient) -> None:
        for function, arguments in new.calls():
            if (function, arguments) not in old.calls():
                graph.call_function(function, arguments)

    def value_of(source: fx.Node) -> Any:
        if source in values:
            return values[source]
        return graph.node_copy(source)

    ambient = start
    for node in nodes:
        switch(ambient, recorder.ambient[node])
        ambient = recorder.ambient[node]
        values[node] = graph.node_copy(node, value_of)
        values[node].meta = {name: node.meta[name] for name in _KEPT_META if name in node.meta}
    switch(ambient, start)
    used = (node for node in nodes if not members.issuperset(node.users) and _is_tensor(node))
    graph.output(tuple(values[node] for node in used))
    return fx.GraphModule(module, graph), given


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)

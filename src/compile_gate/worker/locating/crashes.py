"""Compiles one subgraph by itself and runs it, to see whether the compiler crashes on it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from compile_gate.system import debug_log
from compile_gate.torch_compat import graphs
from compile_gate.worker import blame
from compile_gate.worker.locating.subgraphs import Execution, copied


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _has_dynamic_shapes(module: fx.GraphModule) -> bool:
    return any(isinstance(_example(node), torch.SymInt) for node in module.graph.nodes)


def _reads_a_float(node: fx.Node) -> bool:
    """Whether a node unpacks a dynamic float. The user's own `item()` gives a symbol without a value, and does not."""
    example = _example(node)
    return node.target == "item" and isinstance(example, torch.SymFloat) and not has_free_unbacked_symbols(example)


def _fresh(value: Any) -> Any:
    """Return a copy of an input that may be written to. A parameter stays one."""
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(copied(value), value.requires_grad)
    return copied(value).clone() if isinstance(value, torch.Tensor) else value


class CrashTrial:
    """One subgraph with its inputs. If its graph had dynamic shapes, it is compiled with them too."""

    def __init__(self, execution: Execution, nodes: Sequence[fx.Node]) -> None:
        self.execution = execution
        self.module, tensors = execution.subgraph(nodes)
        self.given: list[Any] = list(tensors)
        self.is_dynamic = _has_dynamic_shapes(execution.module)
        self.in_backward = False
        if self.is_dynamic:
            self._make_dynamic(nodes)

    def _make_dynamic(self, originals: Sequence[fx.Node]) -> None:
        """Turn the sizes that the cut made constants into inputs, and the tensors of fixed shape into parameters.

        `torch.compile(dynamic=True)` then takes the same sizes as dynamic as in the whole graph, or some more.
        """
        graph = self.module.graph
        inputs = [node for node in graph.nodes if node.op == "placeholder"]
        copies = [node for line in graphs.lines_of(self.module) for node in line]
        first = next(node for node in graph.nodes if node.op != "placeholder")
        sizes: dict[str, fx.Node] = {}

        def as_input(example: Any, value: Any) -> Any:
            if isinstance(example, torch.SymInt) and str(example) not in sizes:
                with graph.inserting_before(first):
                    sizes[str(example)] = graph.placeholder(f"size{len(sizes)}")
                self.given.append(value)
            return sizes[str(example)] if isinstance(example, torch.SymInt) else value

        def restore(original: Any, copy: Any) -> Any:
            if isinstance(original, fx.Node) and isinstance(copy, fx.Node):
                if copy in inputs and all(isinstance(size, int) for size in getattr(_example(original), "shape", ())):
                    tensor = self.given[inputs.index(copy)]
                    self.given[inputs.index(copy)] = torch.nn.Parameter(tensor, tensor.requires_grad)
                return copy
            if isinstance(original, fx.Node) and isinstance(_example(original), torch.Size):
                return tuple(map(as_input, _example(original), copy))
            if isinstance(original, fx.Node):
                return as_input(_example(original), copy)
            if isinstance(original, slice):
                return slice(
                    *(restore(getattr(original, end), getattr(copy, end)) for end in ("start", "stop", "step"))
                )
            if isinstance(original, dict):
                return {key: restore(value, copy[key]) for key, value in original.items()}
            if isinstance(original, (tuple, list)):
                parts = list(map(restore, original, copy))
                return tuple(parts) if isinstance(original, tuple) else parts
            return copy

        for original, copy in zip(originals, copies, strict=True):
            copy.args, copy.kwargs = restore(original.args, copy.args), restore(original.kwargs, copy.kwargs)
        for original, copy in zip(originals, copies, strict=True):
            if _reads_a_float(original) and copy.args[0] in inputs:
                self._pass_as_a_float(copy, self.given[inputs.index(copy.args[0])].item())
        self.module.recompile()

    def _pass_as_a_float(self, item: fx.Node, value: float) -> None:
        """Replace a call of `item()` by a new input.

        Dynamo passes a dynamic float, such as a module's `eps`, to its graph in a tensor. If it traced the `item()`
        that unpacks the float, it would break the graph there.
        """
        graph = self.module.graph
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            item.replace_all_uses_with(graph.placeholder(f"number{len(self.given)}"))
        graph.erase_node(item)
        self.given.append(value)

    def _compiled(self, backend: graphs.Backend, inputs: list[Any]) -> Callable[..., Any]:
        module = graphs.copy_of(self.module)
        if not self.is_dynamic:
            return backend(module, inputs)
        torch.compiler.reset()
        compiled: Callable[..., Any] = torch.compile(module, backend=lambda *graph: backend(*graph), dynamic=True)
        return compiled

    def cause_of_crash(self, backend: graphs.Backend) -> str:
        """Compile and run the forward and any backward. Return what names the exception, or "" if there is none."""
        self.in_backward = False
        try:
            with self.execution.as_it_ran():
                inputs = list(map(_fresh, self.given))
                outputs = self._compiled(backend, inputs)(*inputs)
            roots = [output for output in outputs if output.requires_grad]
            self.in_backward = True
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        except Exception as error:
            debug_log.log.debug("A subgraph raised %.300r", error)
            return blame.cause_in_compiled_code(error, is_from_a_backend=True)
        return ""

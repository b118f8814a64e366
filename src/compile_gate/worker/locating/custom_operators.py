"""Tests the custom operators in a graph with `torch.library.opcheck`, on the arguments that they really got."""

from collections.abc import Iterator
from typing import Any, Literal

import torch

from compile_gate.schema.locating import OperatorFault
from compile_gate.system import debug_log
from compile_gate.torch_compat import frames, graphs
from compile_gate.worker.locating.subgraphs import Execution, copied
from compile_gate.worker.sources import Sources

_TORCH_NAMESPACES = ("aten", "prims", "prim", "inductor", "mkldnn", "quantized", "c10d", "profiler")
_TESTS: dict[str, Literal["schema", "fake"]] = {"test_schema": "schema", "test_faketensor": "fake"}


def _is_custom(node: torch.fx.Node) -> bool:
    if type(node.target).__name__ not in ("OpOverload", "OpOverloadPacket"):
        return False
    namespace = str(node.target).partition(".")[0]
    return namespace not in _TORCH_NAMESPACES and not namespace.startswith("_")


def _copy(value: Any) -> Any:
    return copied(value).detach() if isinstance(value, torch.Tensor) else value


class _OperatorChecker(torch.fx.Interpreter):
    """Runs a graph, and tests each custom operator before it runs. `failures` holds the first failure of each."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.failures: dict[Any, tuple[torch.fx.Node, str, BaseException]] = {}

    def run_node(self, node: torch.fx.Node) -> Any:
        operator: Any = node.target
        if _is_custom(node) and operator not in self.failures:
            with debug_log.ignoring_errors("testing a custom operator"):
                args, kwargs = torch.fx.node.map_aggregate(self.fetch_args_kwargs_from_env(node), _copy)
                outcomes: Any = torch.library.opcheck(
                    operator, args, dict(kwargs), test_utils=tuple(_TESTS), raise_exception=False
                )
                failed = [test for test in _TESTS if isinstance(outcomes[test], BaseException)]
                if failed:
                    self.failures[operator] = (node, failed[0], outcomes[failed[0]])
        return super().run_node(node)


def faults_in(execution: Execution, sources: Sources) -> Iterator[OperatorFault]:
    """Yield the custom operators of one graph whose registration does not match what they do."""
    if not any(map(_is_custom, execution.module.graph.nodes)):
        return
    checker = _OperatorChecker(execution.module)
    with execution.as_it_ran(), debug_log.ignoring_errors("running a graph to test its operators"):
        checker.run(
            *(copied(value).clone() if isinstance(value, torch.Tensor) else value for value in execution.inputs)
        )
    for operator, (node, test, error) in checker.failures.items():
        yield OperatorFault(
            operator=str(operator).removesuffix(".default"),
            test=_TESTS[test],
            error=frames.headline(str(error)),
            source=sources.of(*execution.running, graphs.source_of(node)),
        )

"""Assertions for ordinary tests, on the gate's own probes and without baselines.

Each takes a callable and its calls, as `Workload` does, or a `Workload`. Other keywords go to `torch.compile`.
Each resets Dynamo first, and also fails if nothing was compiled, since then there would be nothing to find.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from compile_gate.declare import Call, Do, Workload
from compile_gate.judge.case import judge_case
from compile_gate.judge.evidence import Evidence
from compile_gate.records.names import RIGHT
from compile_gate.records.protocol import Tolerance
from compile_gate.records.rules import Closeness, Rules
from compile_gate.report.plain import finding_lines

__all__ = ["assert_matches_eager", "assert_no_graph_breaks", "assert_no_recompiles"]

_Target = Callable[..., Any] | Workload
_Calls = Sequence[Call | Do | tuple[Any, ...]]


def _assert(
    checks: Sequence[str], fn: _Target, calls: _Calls, compile_kwargs: dict[str, Any], rule: Closeness | None = None
) -> None:
    __tracebackhide__ = True
    from compile_gate.measure.in_process import measure

    workload = fn if isinstance(fn, Workload) else Workload(fn, calls)
    now = measure(workload, compile_kwargs, Tolerance(atol=rule.atol, rtol=rule.rtol) if rule else None)
    spotless = dataclasses.replace(now, graph_breaks=(), recompiles=())
    rules = Rules(numerics=rule, gradients=rule, state=rule) if rule else Rules()
    findings = judge_case(Evidence(now, spotless, rules, frozenset({*checks, "fallback"}))).findings
    if findings:  # a warning too: it says that something could not be compared
        raise AssertionError("\n".join(line for finding in findings for line in finding_lines(finding, "")))


def assert_no_graph_breaks(fn: _Target, calls: _Calls = (), **compile_kwargs: Any) -> None:
    __tracebackhide__ = True
    _assert(["graph_breaks"], fn, calls, compile_kwargs)


def assert_no_recompiles(fn: _Target, calls: _Calls = (), **compile_kwargs: Any) -> None:
    __tracebackhide__ = True
    _assert(["recompiles"], fn, calls, compile_kwargs)


def assert_matches_eager(
    fn: _Target,
    calls: _Calls = (),
    *,
    atol: float | None = None,
    rtol: float | None = None,
    allow_nonfinite: bool = False,
    **compile_kwargs: Any,
) -> None:
    """Outputs, state and randomness; and gradients, given a `Workload` with `grad=True`."""
    __tracebackhide__ = True
    _assert(RIGHT, fn, calls, compile_kwargs, Closeness(atol=atol, rtol=rtol, allow_nonfinite=allow_nonfinite))

"""Assertions for ordinary tests, which use the gate's own checks and need no baselines.

Each takes a callable and its calls, as `Workload` does, or a `Workload`. Other keywords go to `torch.compile`. Each
resets Dynamo first, and also fails if nothing was compiled, since then there would be nothing to find.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from compile_gate.config.checks import ClosenessRule, Rules
from compile_gate.declare import Call, Do, Workload
from compile_gate.report.plain import error_lines, finding_lines
from compile_gate.schema.results import RIGHT
from compile_gate.text.masking import masked

__all__ = ["assert_matches_eager", "assert_no_graph_breaks", "assert_no_recompiles"]

_Target = Callable[..., Any] | Workload
_Calls = Sequence[Call | Do | tuple[Any, ...]]


def _assert(
    checks: Collection[str],
    fn: _Target,
    calls: _Calls,
    compile_kwargs: dict[str, Any],
    rule: ClosenessRule | None = None,
) -> None:
    """Run the checks in this process, and raise `AssertionError` if they fail or could not be completed."""
    __tracebackhide__ = True
    from compile_gate.testing.in_process import run_here

    workload = fn if isinstance(fn, Workload) else Workload(fn, calls)
    rules = Rules()
    if rule:
        rules = Rules(numerics=rule, gradients=rule, state=rule)
    result = masked(run_here(workload, compile_kwargs, rules, frozenset({*checks, "fallback"})))
    lines: list[str] = []
    for finding in result.findings:
        if finding.severity == "fail" or finding.check in checks:
            lines += finding_lines(finding, "")
    for error in result.errors:
        if error.check != "fallback":
            lines += error_lines(error, "")
    # An assertion cannot pass with a warning, so it fails if a check could not examine everything.
    incomplete = any(
        status.check in checks and status.reason and status.status != "not_applicable" for status in result.checks
    )
    if result.verdict == "fail" or incomplete:
        raise AssertionError("\n".join(lines))
    if lines:
        warnings.warn("\n".join(lines), stacklevel=3)


def assert_no_graph_breaks(fn: _Target, calls: _Calls = (), **compile_kwargs: Any) -> None:
    """Assert that the calls compile without a graph break."""
    __tracebackhide__ = True
    _assert(["graph_breaks"], fn, calls, compile_kwargs)


def assert_no_recompiles(fn: _Target, calls: _Calls = (), **compile_kwargs: Any) -> None:
    """Assert that the calls cause no recompile."""
    __tracebackhide__ = True
    _assert(["recompiles"], fn, calls, compile_kwargs)


def assert_matches_eager(
    fn: _Target,
    calls: _Calls = (),
    *,
    atol: float | None = None,
    rtol: float | None = None,
    allow_nonfinite: bool | None = None,
    **compile_kwargs: Any,
) -> None:
    """Assert that the compiled outputs, state and randomness match eager's.

    Gradients are compared too, given a `Workload` with `grad=True`.
    """
    __tracebackhide__ = True
    _assert(RIGHT, fn, calls, compile_kwargs, ClosenessRule(atol=atol, rtol=rtol, allow_nonfinite=allow_nonfinite))

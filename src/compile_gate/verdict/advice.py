"""Builds the list of things to fix that `explain` prints, with the most costly first."""

from collections.abc import Iterator

from compile_gate.checks import graph_breaks
from compile_gate.checks.shared.known_events import subject_of
from compile_gate.schema.measurement import Anatomy, Event, Measurement
from compile_gate.schema.results import RIGHT, CaseResult, Finding
from compile_gate.text.quantities import show
from compile_gate.text.wording import plural, quote

_MIN_TIME_SHARE = 0.1  # a smaller share of a call's time is not worth reporting
_LAUNCH_BOUND = 0.7  # a call is launch-bound if the GPU is busy for less than this share of it
_MATMUL_CONV_KEYWORDS = ("gemm", "nvjet", "cutlass", "conv", "xmma")  # in the names of cuBLAS's and cuDNN's kernels


def _warning_at(event: Event, check: str, message: str, fix: str, *more: str) -> Finding:
    """Return a warning at the event's line, with `more` added to the event's details."""
    details = (*event.details, *more)
    return Finding(
        check=check,
        kind="costly_event",
        subject=subject_of(event),
        severity="warn",
        message=message,
        location=event.location,
        code=event.code,
        details=details,
        fix=fix,
    )


def _break_advice(anatomy: Anatomy) -> Iterator[Finding]:
    """Yield a warning for each graph break, starting with the one that leaves the most time in eager."""
    for cost in sorted(
        anatomy.breaks, key=lambda break_cost: (-break_cost.eager_time, -(break_cost.event.per_call or break_cost.met))
    ):
        if (event := cost.event).by_design:
            continue
        message = (
            f"A graph break leaves {show(cost.eager_time, '%')} of the time eager, and is met "
            f"{plural(event.per_call or 0, 'time')} in a call: {graph_breaks.name_of(event)}."
        )
        if anatomy.compiled_time is None:
            met = f", met {plural(cost.met, 'time')}" if cost.met else ""
            message = f"A graph break{met}: {graph_breaks.name_of(event)}."
        page = [f"torch's page on this kind: {cost.page}"] if cost.page else []
        yield _warning_at(event, "graph_breaks", message, graph_breaks.fix_for(event), *page)


def _event_advice(now: Measurement) -> Iterator[Finding]:
    """Yield a warning for each recompile, each skip or partition of a CUDA graph, and each host sync."""
    for event in now.recompiles or ():
        fix = "Pad or bucket the shapes, or mark them dynamic." if event.kind == "shape" else ""
        fix = fix or ("Pass the value as a tensor." if event.kind == "value" else "Keep it the same in every call.")
        yield _warning_at(event, "recompiles", f"It compiles again, {plural(event.count, 'time')}.", fix)
    for event in now.cudagraphs.events if now.cudagraphs else ():
        yield _warning_at(event, "cudagraphs", f"A {event.kind} of a CUDA graph: {quote(event.operation)}.", "")
    for event in now.host_syncs or ():
        message = f"The host waits for the GPU, {plural(event.count, 'time')} in a call."
        yield _warning_at(event, "host_syncs", message, "Keep the value on the GPU, or read it less often.")


def _uncompiled_advice(anatomy: Anatomy) -> Iterator[Finding]:
    """Warn if much of a call runs eagerly, and no graph break explains that."""
    if anatomy.compiled_time is None:
        return
    rest = 1 - anatomy.compiled_time - sum(break_cost.eager_time for break_cost in anatomy.breaks)
    top = next((share for share in anatomy.shares if not share.compiled and any(share.source.identity)), None)
    if rest > _MIN_TIME_SHARE and top and top.time > _MIN_TIME_SHARE / 2:
        yield Finding(
            check="fallback",
            kind="uncompiled_time",
            severity="warn",
            message=f"{show(rest, '%')} of the time is spent outside graphs, and not because of a break.",
            location=top.source.location,
            code=top.source.code,
            details=(f"The most is in {top.source}: {show(top.time, '%')}.",),
            fix="Compile that too. If it is the cost of entering a graph, compile more at once.",
        )


def _mode_advice(now: Measurement) -> str:
    """Return a sentence on which `torch.compile` mode could help, or "" if the case was not compiled and timed."""
    if not now.timing or not now.compile_cost:
        return ""
    times = now.timing.subject
    if not times.busy_us:
        return "On a CPU, `reduce-overhead` does nothing, and `max-autotune` helps only with frozen weights."
    busy = times.busy_us / times.latency_us
    products = sum(
        us for name, us in times.kernels_us.items() if any(keyword in name.lower() for keyword in _MATMUL_CONV_KEYWORDS)
    )
    if busy < _LAUNCH_BOUND and not (now.cudagraphs and now.cudagraphs.replays_per_call):
        first = ", once the breaks and syncs are gone" if now.graph_breaks or now.host_syncs else ""
        return f'The GPU is busy for {show(busy, "%")} of a call. Try `mode="reduce-overhead"`{first}.'
    if (share := products / times.busy_us) > 0.5 and not now.compile_cost.autotuned:
        return f'Products and convolutions take {show(share, "%")} of the GPU\'s time. Try `mode="max-autotune"`.'
    return "Another mode is not likely to help."


def ranked_findings(result: CaseResult) -> tuple[Finding, ...]:
    """Return the findings and advice in order of importance: wrong results and fallbacks come before any cost.

    Findings that only say that something changed since the baseline are left out.
    """
    now = result.measurement
    kept = [finding for finding in result.findings if finding.severity != "info" and not finding.acceptable]
    urgent = [finding for finding in kept if finding.severity == "fail" and finding.check in (*RIGHT, "fallback")]
    others = [finding for finding in kept if finding not in urgent and finding.check not in ("graph_breaks", "latency")]
    if now is None or now.anatomy is None:
        return (*urgent, *others)
    mode = [
        Finding(check="speedup", kind="mode_advice", severity="info", message=text)
        for text in [_mode_advice(now)]
        if text
    ]
    return (*urgent, *_break_advice(now.anatomy), *_event_advice(now), *_uncompiled_advice(now.anatomy), *others, *mode)

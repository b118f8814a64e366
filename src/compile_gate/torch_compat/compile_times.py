"""Readers of torch's own compile-time metrics, and of its documentation links for graph breaks."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from torch._dynamo import exc, utils

from compile_gate.schema.measurement import FrameCompile
from compile_gate.schema.record import Location
from compile_gate.torch_compat import dynamo, frames


def by_frame() -> Iterator[FrameCompile]:
    """Yield the compile time of each function, split by phase.

    A backward is compiled later than its forward, and has a record of its own under the forward's compile id.
    """
    metrics = utils.get_compilation_metrics()
    names = {
        str(metric.compile_id): (metric.co_name or "", metric.co_filename, metric.co_firstlineno or 1)
        for metric in metrics
        if metric.co_filename
    }
    phases: dict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)
    for metric in (metric for metric in metrics if str(metric.compile_id) in names):
        spent, total_us = phases[names[str(metric.compile_id)]], metric.dynamo_cumulative_compile_time_us or 0
        backend_us, inductor_us = (
            metric.aot_autograd_cumulative_compile_time_us or 0,
            metric.inductor_cumulative_compile_time_us or 0,
        )
        if metric.co_filename:
            spent.update(
                {"tracing": total_us - backend_us, "AOTAutograd": backend_us - inductor_us, "Inductor": inductor_us}
            )
        else:
            spent["backward" if metric.is_forward is False else "at run time"] += metric.duration_us or 0
    for (function, file, line), spent in phases.items():
        shown, _, _ = frames.shorten((file, line)).rpartition(":")
        seconds = {phase: round(time_us / 1e6, 3) for phase, time_us in spent.items() if time_us > 0}
        yield FrameCompile(
            function=dynamo.source_name(function), location=Location(file=shown, line=line), seconds=seconds
        )


def page_for_break(kind: str) -> str:
    """Return the URL of torch's page on this kind of graph break, or "" if there is none."""
    return exc.get_gbid_documentation_link(kind) or ""

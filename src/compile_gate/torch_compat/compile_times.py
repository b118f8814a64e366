"""What torch itself notes of each compile, and its page for each kind of graph break."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from torch._dynamo import exc, utils

from compile_gate.schema.measurement import FrameCompile
from compile_gate.schema.record import Location
from compile_gate.torch_compat import dynamo, frames


def by_frame() -> Iterator[FrameCompile]:
    """A backward is compiled later, and has a record of its own under the forward's id."""
    metrics = utils.get_compilation_metrics()
    names = {
        str(each.compile_id): (each.co_name or "", each.co_filename, each.co_firstlineno or 1)
        for each in metrics
        if each.co_filename
    }
    phases: dict[tuple[str, str, int], Counter[str]] = defaultdict(Counter)
    for each in (each for each in metrics if str(each.compile_id) in names):
        spent, whole = phases[names[str(each.compile_id)]], each.dynamo_cumulative_compile_time_us or 0
        backend, inductor = (
            each.aot_autograd_cumulative_compile_time_us or 0,
            each.inductor_cumulative_compile_time_us or 0,
        )
        if each.co_filename:
            spent.update({"tracing": whole - backend, "AOTAutograd": backend - inductor, "Inductor": inductor})
        else:
            spent["backward" if each.is_forward is False else "at run time"] += each.duration_us or 0
    for (function, file, line), spent in phases.items():
        shown, _, _ = frames.shorten((file, line)).rpartition(":")
        seconds = {phase: round(time_us / 1e6, 3) for phase, time_us in spent.items() if time_us > 0}
        yield FrameCompile(
            function=dynamo.source_name(function), location=Location(file=shown, line=line), seconds=seconds
        )


def page_for_break(kind: str) -> str:
    return exc.get_gbid_documentation_link(kind) or ""

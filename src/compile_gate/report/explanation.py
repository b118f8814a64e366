"""The report of `explain`: what to fix first, a picture of the model, and where its time and its compiling go."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from compile_gate.report import figures, plain, view
from compile_gate.report.templating import template
from compile_gate.report.text import one_line
from compile_gate.schema.measurement import Anatomy
from compile_gate.schema.results import CaseResult, Results
from compile_gate.schema.sources import Share
from compile_gate.text.quantities import show
from compile_gate.text.wording import plural

MAX_FINDINGS = 30
_LEAST_PART, _BAR, _ROWS = 0.02, 30, 10


@dataclass
class Part:
    """A module with all that is in it. Its times are shares of the whole call."""

    name: str
    compiled: float = 0.0
    eager: float = 0.0
    parts: dict[str, "Part"] = field(default_factory=dict)

    @property
    def time(self) -> float:
        return self.compiled + self.eager

    @property
    def bar(self) -> str:
        return "█" * round(_BAR * self.compiled) + "░" * round(_BAR * self.eager)

    def pruned(self) -> "Part":
        """Without parts that are too small to see, and with a part that holds just one other joined to it."""
        parts = sorted(
            (each.pruned() for each in self.parts.values() if each.time >= _LEAST_PART), key=lambda p: -p.time
        )
        if self.name and len(parts) == 1 and parts[0].time > self.time - _LEAST_PART:
            return Part(f"{self.name}.{parts[0].name}", self.compiled, self.eager, parts[0].parts)
        return Part(self.name, self.compiled, self.eager, {each.name: each for each in parts})


def picture(shares: Sequence[Share]) -> Part:
    whole = Part("")
    for share in shares:
        path, has_path, _ = share.source.module.partition(" (")
        parts = [whole]
        for name in path.split(".")[:20] if has_path else ():
            parts.append(parts[-1].parts.setdefault(name, Part(name)))
        for part in parts:
            part.compiled += share.time * share.compiled
            part.eager += share.time * (not share.compiled)
    whole = whole.pruned()
    whole.name = "the whole call"
    return whole


def _tree(part: Part, depth: int = 0) -> Iterator[tuple[str, Part]]:
    yield "  " * depth + one_line(part.name, 60), part
    for each in part.parts.values():
        yield from _tree(each, depth + 1)


def picture_lines(shares: Sequence[Share]) -> list[str]:
    rows = list(_tree(picture(shares)))[:40]
    width = max(len(name) for name, _ in rows)
    return [f"{name:{width}} {show(part.time, '%'):>5} {part.bar}".rstrip() for name, part in rows]


def summary(case: CaseResult, anatomy: Anatomy) -> str:
    if anatomy.compiled_time is None:
        cost = case.measurement.compile_cost if case.measurement else None
        compiled = f"{plural(cost.graphs, 'graph')} in {show(cost.time_s * 1e6, 'us')}" if cost else "its graphs"
        return f"It compiled {compiled}, and has {plural(len(anatomy.breaks), 'graph break')}."
    facts = [f"{show(anatomy.compiled_time, '%')} of its time runs compiled"]
    facts += [f"and {share} of its operators"] if (share := view.compiled(case)) else []
    latency, speedup = figures.named_row(case, "latency").now, figures.named_row(case, "speedup").now
    timed = f" A call takes {latency}" + (f", which is {speedup} eager's speed." if speedup else ".") if latency else ""
    return f"{', '.join(facts)}. It has {plural(len(anatomy.breaks), 'graph break')}.{timed}"


def line_rows(anatomy: Anatomy) -> list[tuple[str, ...]]:
    """The first row is the header."""
    known = [share for share in anatomy.shares if any(share.source.identity)][:_ROWS]
    rows = (
        (each.source.module, str(each.source.inside or each.source.location or ""), show(each.time, "%"), each.compiled)
        for each in known
    )
    return [("module", "line", "time", "runs"), *((*row[:3], "compiled" if row[3] else "eager") for row in rows)]


def compile_rows(anatomy: Anatomy) -> list[tuple[str, ...]]:
    frames = sorted(anatomy.compiles, key=lambda each: -sum(each.seconds.values()))[:_ROWS]
    phases = list(dict.fromkeys(phase for each in frames for phase in each.seconds))
    rows = (
        (each.function, str(each.location), *(show(each.seconds.get(phase, 0) * 1e6, "us") for phase in phases))
        for each in frames
    )
    return [("function", "line", *phases), *rows]


def compile_title(case: CaseResult) -> str:
    cost = case.measurement.compile_cost if case.measurement else None
    return "Compile time" + ("" if cost and cost.cold else " (with caches; --cold gives a first compile's)")


def _case_lines(case: CaseResult) -> Iterator[str]:
    anatomy = case.measurement.anatomy if case.measurement else None
    yield from ("", one_line(case.id + (f": skipped, since {case.skip_reason}" if case.skip_reason else "")))
    yield from (line for error in case.errors for line in plain.error_lines(error))
    if anatomy:
        yield f"  {summary(case, anatomy)}"
        if anatomy.shares:
            yield from ("", "  Time by module (█ compiled, ░ eager)")
            yield from (f"    {line}" for line in picture_lines(anatomy.shares))
        for title, rows in (("Time by line", line_rows(anatomy)), (compile_title(case), compile_rows(anatomy))):
            yield from ("", f"  {title}", *plain.table(rows, "    ")) if rows[1:] else ()
    yield from ("", "  What to fix, in order") if case.findings else ()
    for number, finding in enumerate(case.findings[:MAX_FINDINGS], 1):
        place = f"{one_line(finding.location)}: " if finding.location not in (None, case.location) else ""
        notes = [*([f"| {finding.code}"] if finding.code else []), *finding.details]
        notes += [f"Fix: {finding.fix}"] if finding.fix else []
        yield from (f"  {number:3}. {place}{one_line(finding.message)}", *(f"       {one_line(n)}" for n in notes))
    if more := len(case.findings[MAX_FINDINGS:]):
        yield f"  And {more} more, which --json has."


def lines(results: Results) -> Iterator[str]:
    yield from (line for case in results.cases for line in _case_lines(case))
    yield from (line for error in results.errors for line in plain.error_lines(error, ""))


def render(results: Results, kind: str) -> str:
    """`kind` is "md" or "html"."""
    helpers = (summary, picture, picture_lines, line_rows, compile_rows, compile_title)
    page = template(f"explanation.{kind}.j2")
    return page.render(results=results, max_findings=MAX_FINDINGS, **{each.__name__: each for each in helpers})

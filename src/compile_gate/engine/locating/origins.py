"""Which wrong value of a case to trace, and what its finding says once that is done."""

import dataclasses

from compile_gate.schema.measurement import by_rank
from compile_gate.schema.results import RIGHT, CaseResult, Finding
from compile_gate.schema.sources import Origin, Source
from compile_gate.schema.values import Difference
from compile_gate.text.wording import plural, quote

_ORDER = ("numerics", "gradients", "state")
_DRAWN = ("aligned", "merged", "element_mean", "mean", "spread")
_TRACEABLE = ("elements", "form", "written", "slope", *_DRAWN)
_SHOWN = 3
_STAGES = {
    "tracing": "It is already wrong in the code that Dynamo traced, before any compiler has touched that.",
    "AOTAutograd": 'The traced graph is right, and AOTAutograd makes it wrong: `backend="aot_eager"` shows it too.',
    "Inductor": "The traced graph is right, also after AOTAutograd, and Inductor makes it wrong.",
    "the backend": "The traced graph is right, also after AOTAutograd, and the backend makes it wrong.",
}


def _check_of(difference: Difference) -> str:
    return "randomness" if difference.kind in _DRAWN else difference.place.check


def to_trace(result: CaseResult) -> tuple[Finding, int, Difference] | None:
    """The failure that causes the others, the first rank that has it, and its earliest wrong value."""
    for finding in result.findings:
        rank = min(finding.ranks, default=0)
        values = by_rank(result.measurement)[rank].values if result.measurement else None
        if values is None or values.other_start:  # the builds differed before any line ran
            return None
        if finding.check in RIGHT and finding.severity == "fail" and not finding.caused_by:
            found = [
                each for each in values.differences if each.kind in _TRACEABLE and _check_of(each) == finding.check
            ]
            if found:
                return finding, rank, min(found, key=lambda each: _ORDER.index(each.place.check))
    return None


def _where(origin: Origin) -> tuple[str, ...]:
    first, *others = origin.sources
    what = "Its backward is" if origin.backward else "It is"
    if origin.skipped:
        opening = f"Eager runs {first}, and the compiled build does not."
    elif others and (origin.stage != "tracing" or _line(origin) is None):
        opening = f"{what} wrong within {plural(len(origin.sources), 'line')}, which begin in {first}."
    else:
        opening = f"{what} first wrong in {first}."
    code = (f"That line is {quote(first.inside_code)}.",) if first.inside_code else ()
    shown = others if len(others) <= _SHOWN else [*others[: _SHOWN - 1], others[-1]]
    rest = f"{'Then come' if shown == others else 'Among the others are'} {', '.join(map(str, shown))}."
    return (opening, *code, *([rest] if others else []))


def _line(origin: Origin) -> Source | None:
    """A region has a line only if all of it lies under one. A module's branch for one build is wrong from its start."""
    if origin.stage == "tracing":
        return origin.sources[0] if len({source.module for source in origin.sources}) == 1 else None
    return origin.sources[0] if len({source.location for source in origin.sources}) == 1 else None


def with_origin(result: CaseResult, finding: Finding, origin: Origin | None, problem: str = "") -> CaseResult:
    details = (*(_where(origin) if origin.sources else ()), _STAGES[origin.stage]) if origin else ()
    if origin and origin.script:
        details += (f"{quote(origin.script)} among the artifacts shows it without the gate.",)
    if problem or not (origin and origin.sources):
        details += (f"It could not be narrowed{' further' if origin else ''}: {problem or 'no part shows it alone'}.",)
    traced = dataclasses.replace(finding, details=(*details, *finding.details), origin=origin)
    if origin and (line := _line(origin)) and line.location:
        traced = dataclasses.replace(traced, location=line.location, code=line.code)
    return dataclasses.replace(result, findings=tuple(traced if each is finding else each for each in result.findings))

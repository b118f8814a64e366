"""Chooses which wrong value of a case to trace, and adds the traced origin to its finding."""

import dataclasses

from compile_gate.schema.measurement import by_rank
from compile_gate.schema.results import RIGHT, CaseResult, Finding
from compile_gate.schema.sources import Origin, Source
from compile_gate.schema.values import Difference
from compile_gate.text.wording import plural, quote

_CHECK_ORDER = ("numerics", "gradients", "state")
_RANDOMNESS_KINDS = ("aligned", "merged", "element_mean", "mean", "spread")
_TRACEABLE_KINDS = ("elements", "form", "written", "slope", *_RANDOMNESS_KINDS)
_MAX_SOURCES_SHOWN = 3
_STAGE_MESSAGES = {
    "tracing": "It is already wrong in the code that Dynamo traced, before any compiler has touched that.",
    "AOTAutograd": 'The traced graph is right, and AOTAutograd makes it wrong: `backend="aot_eager"` shows it too.',
    "Inductor": "The traced graph is right, also after AOTAutograd, and Inductor makes it wrong.",
    "the backend": "The traced graph is right, also after AOTAutograd, and the backend makes it wrong.",
}


def _check_of(difference: Difference) -> str:
    """Return the name of the check that reports a difference."""
    return "randomness" if difference.kind in _RANDOMNESS_KINDS else difference.place.check


def to_trace(result: CaseResult) -> tuple[Finding, int, Difference] | None:
    """Return the failure to trace, the first rank that has it, and its earliest wrong value; or None.

    The failure is the first wrong result that can be traced and that no other failure caused.
    """
    for finding in result.findings:
        rank = min(finding.ranks, default=0)
        values = by_rank(result.measurement)[rank].values if result.measurement else None
        if values is None or values.other_start:  # the builds differed before any line ran
            return None
        if finding.check in RIGHT and finding.severity == "fail" and not finding.caused_by:
            found = [
                difference
                for difference in values.differences
                if difference.kind in _TRACEABLE_KINDS and _check_of(difference) == finding.check
            ]
            if found:
                return finding, rank, min(found, key=lambda difference: _CHECK_ORDER.index(difference.place.check))
    return None


def _describe_location(origin: Origin) -> list[str]:
    """Return the sentences that say in which lines the value goes wrong."""
    first, *others = origin.sources
    what = "Its backward is" if origin.backward else "It is"
    if origin.skipped:
        sentences = [f"Eager runs {first}, and the compiled build does not."]
    elif others and (origin.stage != "tracing" or _blamed_line(origin) is None):
        sentences = [f"{what} wrong within {plural(len(origin.sources), 'line')}, which begin in {first}."]
    else:
        sentences = [f"{what} first wrong in {first}."]
    if first.inside_code:
        sentences.append(f"That line is {quote(first.inside_code)}.")
    if len(others) > _MAX_SOURCES_SHOWN:
        shown = [*others[: _MAX_SOURCES_SHOWN - 1], others[-1]]
        sentences.append(f"Among the others are {', '.join(map(str, shown))}.")
    elif others:
        sentences.append(f"Then come {', '.join(map(str, others))}.")
    return sentences


def _blamed_line(origin: Origin) -> Source | None:
    """Return the one source line to blame, or None if the subgraph's operations come from several lines.

    At the tracing stage it is enough that they are all in one module. The module then took a different branch when
    compiled, and is wrong from that branch's first line.
    """
    if origin.stage == "tracing":
        return origin.sources[0] if len({source.module for source in origin.sources}) == 1 else None
    return origin.sources[0] if len({source.location for source in origin.sources}) == 1 else None


def with_origin(finding: Finding, origin: Origin | None, problem: str) -> Finding:
    """Return the finding with its origin in the details, and moved to the line to blame if there is one."""
    details: list[str] = []
    if origin is not None:
        if origin.sources:
            details += _describe_location(origin)
        details.append(_STAGE_MESSAGES[origin.stage])
        if origin.script:
            details.append(f"{quote(origin.script)} among the artifacts shows it without the gate.")
    if problem or origin is None or not origin.sources:
        extent = " further" if origin else ""
        details.append(f"It could not be narrowed{extent}: {problem or 'no part shows it alone'}.")
    traced = dataclasses.replace(finding, details=(*details, *finding.details), origin=origin)
    line = _blamed_line(origin) if origin else None
    if line is None or line.location is None:
        return traced
    return dataclasses.replace(traced, location=line.location, code=line.code)

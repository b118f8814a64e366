"""Chooses which wrong value or crash of a case to trace, and adds the traced origin to its finding."""

import dataclasses
from collections.abc import Sequence

from compile_gate.checks import fallback
from compile_gate.checks.shared.value_messages import TOLERANCE_FIX
from compile_gate.schema.locating import OperatorFault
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
_CRASH_MESSAGES = {
    "AOTAutograd": 'AOTAutograd raises it: `backend="aot_eager"` shows it too.',
    "Inductor": 'Inductor raises it: `backend="aot_eager"` does not.',
    "the backend": 'The backend raises it: `backend="aot_eager"` does not.',
}
# For each of `opcheck`'s tests: what a failure says of the operator, and the fix.
_OPERATOR_FAULTS = {
    "schema": (
        "writes to an argument, or returns one, without declaring that",
        "List each argument that it writes to in `mutates_args`, and return only new tensors.",
    ),
    "fake": (
        "has a fake implementation that does not match it",
        "Make its `register_fake` give the shapes, strides and dtypes of the real results.",
    ),
}


def crash_to_trace(result: CaseResult) -> Finding | None:
    """Return the failure that says that the compiler raised, if there is one."""
    return next(filter(fallback.is_compiler_crash, result.findings), None)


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


def _describe_location(origin: Origin, is_crash: bool) -> list[str]:
    """Return the sentences that say in which lines the value goes wrong, or on which the compiler crashes."""
    first, *others = origin.sources
    what = "Its backward is" if origin.backward else "It is"
    if is_crash:
        lines = f"{plural(len(origin.sources), 'line')}, which begin in {first}" if others else str(first)
        sentences = [f"It comes from {'the backward of ' if origin.backward else ''}{lines}."]
    elif origin.skipped:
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
        sentences.append(f"After that: {', '.join(map(str, others))}.")
    return sentences


def _blamed_line(origin: Origin) -> Source | None:
    """Return the one source line to blame, or None if the subgraph's operations come from several lines.

    At the tracing stage it is enough that they are all in one module. The module then took a different branch when
    compiled, and is wrong from that branch's first line.
    """
    if origin.stage == "tracing":
        return origin.sources[0] if len({source.module for source in origin.sources}) == 1 else None
    return origin.sources[0] if len({source.location for source in origin.sources}) == 1 else None


def _describe_operator(fault: OperatorFault) -> list[str]:
    what, _ = _OPERATOR_FAULTS[fault.test]
    return [
        f"The custom operator {quote(fault.operator)} {what}.",
        f"`torch.library.opcheck` says: {quote(fault.error)}",
    ]


def _blaming_operator(finding: Finding, fault: OperatorFault) -> Finding:
    """Return the finding at the line of a custom operator whose registration is wrong, which is no bug of torch's."""
    return dataclasses.replace(
        finding,
        location=fault.source.location or finding.location,
        code=fault.source.code or finding.code,
        details=(*_describe_operator(fault), *finding.details),
        fix=_OPERATOR_FAULTS[fault.test][1],
        origin=Origin(stage="a custom operator", sources=(fault.source,)),
    )


def with_origin(
    finding: Finding, origin: Origin | None, problem: str, operator_faults: Sequence[OperatorFault] = ()
) -> Finding:
    """Return the finding with its origin in the details, and moved to the line to blame if there is one.

    A faulty custom operator is to blame if it lies in the origin's lines, or if there is no origin.
    """
    for fault in operator_faults:
        if origin is None or fault.source in origin.sources:
            return _blaming_operator(finding, fault)
    is_crash = finding.kind == "compiled_raises"
    details: list[str] = []
    if origin is not None:
        if origin.sources:
            details += _describe_location(origin, is_crash)
        details.append((_CRASH_MESSAGES if is_crash else _STAGE_MESSAGES)[origin.stage])
        if origin.script:
            details.append(f"{quote(origin.script)} among the artifacts shows it without the gate.")
        if origin.stage == "tracing" and finding.fix == TOLERANCE_FIX:  # other code ran, so this is not precision
            finding = dataclasses.replace(finding, fix="")
    for fault in operator_faults[:1]:
        details += _describe_operator(fault)
    if problem or origin is None or not origin.sources:
        extent = " further" if origin else ""
        details.append(f"It could not be narrowed{extent}: {problem or 'no part shows it alone'}.")
    traced = dataclasses.replace(finding, details=(*details, *finding.details), origin=origin)
    line = _blamed_line(origin) if origin else None
    if line is None or line.location is None:
        return traced
    return dataclasses.replace(traced, location=line.location, code=line.code)

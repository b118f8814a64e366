"""Renders the report of `fix`: each verified repair with its diff, and why the other findings got none."""

from collections.abc import Iterator

from compile_gate.report import plain
from compile_gate.report.text import one_line
from compile_gate.report.view import Cause
from compile_gate.schema.fix_results import FixResults, PatchedCase
from compile_gate.schema.repairs import FixTarget, PairedTimes, Repair
from compile_gate.text.quantities import show, show_change
from compile_gate.text.wording import listed, plural, quote

_MAX_CASES_NAMED = 3
_MAX_DIFF_CHARACTERS = 3000


def hunks(repair: Repair) -> str:
    """Return a repair's diff without the headers that only git needs. Each hunk keeps its line numbers."""
    return "\n".join(
        line for line in repair.diff.split("\n") if not line.startswith(("diff --git ", "--- a/"))
    ).rstrip()


def describe_times(times: PairedTimes) -> str:
    """Return a sentence on how long a call takes with a patch and without."""
    without = "in eager" if times.against_eager else "before"
    change = show_change(times.after_us / times.before_us - 1)
    return f"A call takes {show(times.after_us, 'us')}, and {show(times.before_us, 'us')} {without} ({change})."


def describe_proof(repair: Repair) -> str:
    """Return a sentence on the cases that a repair was verified on."""
    names = [quote(case_id) for case_id in repair.verified_on[:_MAX_CASES_NAMED]]
    if len(repair.verified_on) > _MAX_CASES_NAMED:
        names.append(f"{len(repair.verified_on) - _MAX_CASES_NAMED} more")
    return f"Verified on {listed(names)}: the finding is gone, and the values equal those of the original eager code."


def excerpt(repair: Repair) -> str:
    """Return as much of a repair's diff, from its start, as a comment shows."""
    text = hunks(repair)
    if len(text) <= _MAX_DIFF_CHARACTERS:
        return text
    return text[:_MAX_DIFF_CHARACTERS].rpartition("\n")[0] + "\n# Cut to fit."


def facts(repair: Repair) -> list[str]:
    """Return the sentences that go with a repair's diff: where it was verified, its time, and what it changes."""
    times = [describe_times(repair.times)] if repair.times else []
    return [describe_proof(repair), *times, *repair.changes]


def under(cause: Cause) -> list[Repair]:
    """Return the repairs of a finding and of those that it explains, each once."""
    return list(dict.fromkeys(finding.repair for finding in (cause.finding, *cause.costs) if finding.repair))


def _target_line(target: FixTarget) -> str:
    return one_line(f"{target.location or target.case}: {target.message}")


def _repair_lines(repair: Repair, said: set[str]) -> Iterator[str]:
    """Yield one repair for a terminal. Changes of behaviour that are in `said` are left out, and new ones are added."""
    first, *others = dict.fromkeys(map(_target_line, repair.targets))
    yield f"FIXED {first}"
    for line in others:
        yield f"  and {line}"
    yield f"  {one_line(repair.summary)}"
    for line in hunks(repair).split("\n"):
        yield f"    {line}".rstrip()
    for change in repair.changes:
        if change not in said:
            yield f"  What changes: {one_line(change)}"
        said.add(change)


def _before_and_after(before: float | None, after: float | None) -> str:
    return " → ".join("raises" if count is None else show(count) for count in (before, after))


def _case_row(case: PatchedCase) -> list[str]:
    times = ""
    if case.times:
        without = " in eager" if case.times.against_eager else ""
        times = f"{show(case.times.before_us, 'us')}{without} → {show(case.times.after_us, 'us')}"
    breaks = _before_and_after(case.breaks_before, case.breaks_after)
    return [case.id, breaks, _before_and_after(case.recompiles_before, case.recompiles_after), times]


def lines(results: FixResults) -> Iterator[str]:
    """Yield the report for a terminal."""
    said: set[str] = set()
    for repair in results.repairs:
        yield ""
        yield from _repair_lines(repair, said)
    for declined in results.declined:
        yield ""
        yield f"DECLINED {_target_line(declined.target)}"
        if declined.target.code:
            yield f"    {one_line(declined.target.code)}"
        for reason in declined.reasons:
            yield f"  {one_line(reason)}"
    if results.repairs:
        yield ""
        yield from plain.table(
            [["case", "graph breaks", "recompiles", "time of a call"], *map(_case_row, results.cases)]
        )
    yield ""
    for error in results.errors:
        yield from plain.error_lines(error, "")
    yield from map(one_line, results.notes)
    if results.repairs or results.declined:
        yield f"{plural(len(results.repairs), 'repair')} verified, {plural(len(results.declined), 'finding')} declined."
    elif results.cases:
        yield f"No graph break, recompile, crash or wrong value to repair in {plural(len(results.cases), 'case')}."

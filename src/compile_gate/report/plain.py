"""Results as plain lines, for a terminal, a log, JUnit and pytest."""

from collections.abc import Iterator, Sequence

from compile_gate.report import figures, view
from compile_gate.report.text import one_line
from compile_gate.schema.results import CaseResult, Failure, Finding, Results
from compile_gate.text.quantities import show

_MAX_ROWS = 200
_SUMMARY = (
    "case",
    "compiled",
    "median",
    "mean",
    "p95",
    "min",
    "max",
    "change",
    "detects a slowdown of",
    "speedup",
    "compiling pays off after",
)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> Iterator[str]:
    """The first row is the header. Columns with nothing under it are left out."""
    columns = [[one_line(text) for text in column] for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    for first, *rest in zip(*columns, strict=True):
        yield indent + "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()


def finding_lines(finding: Finding, indent: str = "  ") -> Iterator[str]:
    place = f" ({one_line(finding.location)})" if finding.location and (finding.code or not finding.caused_by) else ""
    yield f"{indent}{finding.severity} {one_line(finding.check)}: {one_line(finding.message)}{place}"
    notes = [*([f"| {finding.code}"] if finding.code else []), *finding.details]
    notes += [f"Fix: {finding.fix}"] if finding.fix and not finding.caused_by else []
    yield from (f"{indent}    {one_line(note)}" for note in notes)


def error_lines(error: Failure, indent: str = "  ") -> Iterator[str]:
    place = f" ({one_line(error.location)})" if error.location else ""
    yield f"{indent}error in {one_line(error.phase)}: {one_line(error.message)}{place}"
    yield from (f"{indent}    | {line}" for line in error.log.splitlines())


def case_lines(case: CaseResult) -> Iterator[str]:
    for error in case.errors:
        yield from error_lines(error)
    for cause in view.first_causes(case):
        yield from finding_lines(cause.finding)
        for cost in cause.costs:
            yield from finding_lines(cost, "      ")
    yield from (f"  {one_line(sentence)}" for sentence in view.growth(case))
    if case.verdict == "fail" and (rows := figures.moved_rows(case)):
        cells = [(row.name, row.baseline, row.now, row.change, row.allowed) for row in rows]
        yield from table([("", "baseline", "now", "change", "allowed"), *cells], "  ")
        yield from [f"  {view.graph_change(case)}"] if case.program else []


def _summary_row(case: CaseResult) -> list[str]:
    timing = case.measurement.timing if case.measurement else None
    if timing is None:
        return [view.title(case), view.compiled(case), *[""] * (len(_SUMMARY) - 2)]
    times, latency, repaid = timing.subject, figures.time_row(case), view.break_even(case)
    spread = (times.percentile(50), times.mean_us, times.percentile(95), times.percentile(0), times.percentile(100))
    return [
        view.title(case),
        view.compiled(case),
        *(show(value, "us") for value in spread),
        latency.change,
        latency.detectable,
        figures.named_row(case, "speedup").now,
        "" if repaid is None else f"{repaid:,} calls",
    ]


def extent_lines(case: CaseResult) -> Iterator[str]:
    """How much of the case is compiled and what was left out, for a report that has no table and no notes."""
    if share := view.compiled(case):
        yield f"  {share} of its operators run compiled."
    yield from (f"  {one_line(sentence)}" for sentence in (*view.left_out([case]), *view.reused([case])))


def report_lines(results: Results, accept: str) -> Iterator[str]:
    """The verdict comes last, where a terminal shows it."""
    yield from (f"note: {one_line(note)}" for note in view.notes(results))
    cases = view.by_urgency(results.cases)
    if rows := [row for row in map(_summary_row, cases[:_MAX_ROWS]) if any(row[1:])]:
        yield from ("", *table([_SUMMARY, *rows]))
    told = [case for case in cases if case.findings or case.errors or case.skip_reason]
    for case in reversed(told[:_MAX_ROWS]):
        if (lines := list(case_lines(case))) or case.skip_reason:
            reason = f": {one_line(case.skip_reason)}" if case.skip_reason else ""
            yield from ("", f"{case.verdict.upper()} {one_line(case.id)} on {one_line(case.runner)}{reason}", *lines)
    if len(cases) > _MAX_ROWS:
        yield from ("", f"Only the {_MAX_ROWS} most urgent cases are shown. The results file has all.")
    yield ""
    for finding in results.findings:
        yield from finding_lines(finding, "")
    for error in results.errors:
        yield from error_lines(error, "")
    for item in (results.loosened or ())[:_MAX_ROWS]:
        yield one_line(f"loosened: {item.subject}: {item.what}: {item.old} → {item.new}")
    if accept and view.acceptable(results):
        yield f"To accept: {accept}"
    tally = ", ".join(f"{count} {standing}" for standing, count in view.counts(results).items())
    yield f"{results.verdict.upper()} compile-gate: {view.headline(results)}" + (f" ({tally})" if tally else "")

"""The commands that start workers or write baselines. Each returns its exit code."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from compile_gate.cli.outputs import Files, show
from compile_gate.engine import refresh as baselines
from compile_gate.engine import run, survey
from compile_gate.engine.options import Options
from compile_gate.records.errors import UsageError
from compile_gate.records.names import CHECKS
from compile_gate.records.project import Project, find_project
from compile_gate.records.results import EXIT_CODES, Results
from compile_gate.records.rules import Rules, flatten
from compile_gate.records.wording import plural
from compile_gate.report import plain, terminal
from compile_gate.report.markdown import Setting
from compile_gate.report.text import one_line


def _measure(project: Project, options: Options) -> Results:
    with terminal.TerminalProgress() as progress:
        return run.run(project, options, progress)


def _require_a_case(results: Results) -> None:
    """A shard may hold none; a whole run may not."""
    partial = results.shard is not None and results.shard.count > 1
    if not partial and not results.errors and all(case.skip_reason and not case.errors for case in results.cases):
        raise UsageError("No case ran: every one that was selected is skipped here.")


def check(options: Options, files: Files) -> int:
    results = _measure(find_project(Path.cwd()), options)
    show(results, files, Setting(sources=(str(files.json),) if files.json else ()))
    _require_a_case(results)
    return EXIT_CODES[results.verdict]


def refresh(options: Options, files: Files, sources: Sequence[Path], prune: bool) -> int:
    project = find_project(Path.cwd())
    results = baselines.from_files([*sources, *options.paths], options) if sources else _measure(project, options)
    try:
        if sources:
            files.write(results, Setting())
        else:
            show(results, files, Setting(), offer_accept=False)
    finally:  # an hour of measuring is not lost to a report that cannot be written
        store = run.store_of(project, options)
        changes = baselines.write_baselines(store, results, prune)
    lines = [f"\nBaselines in {store.folder}:"]
    for change in changes:
        lines += [f"  {change.action:9} {one_line(change.subject)}", *(f"{'':14}{one_line(d)}" for d in change.details)]
    terminal.write([*lines, *(line for error in results.errors if sources for line in plain.error_lines(error, ""))])
    _require_a_case(results)
    if any(change.action == "refused" for change in changes):
        return 1
    return 3 if results.errors or any(case.errors for case in results.cases) else 0


def _changed_rules(rules: Rules) -> Iterator[str]:
    for check in CHECKS:
        default = flatten(Rules().of(check), check)
        yield from (
            f"{key} = {entry[1]}" for key, entry in flatten(rules.of(check), check).items() if entry != default.get(key)
        )


def list_cases(options: Options) -> int:
    listing = survey.list_cases(find_project(Path.cwd()), options)
    lines = []
    for case in listing.cases:
        note = f"; skipped: {case.skipped}" if case.skipped else "" if case.has_baseline else "; no baseline"
        lines.append(f"{case.spec.id}  ({case.spec.location}{note})")
        lines += [f"    {rule}" for rule in _changed_rules(case.rules)]
    lines += [line for error in listing.errors for line in plain.error_lines(error, "")]
    terminal.write([*lines, f"{plural(len(listing.cases), 'case')} for the runner {listing.runner}"])
    return 3 if listing.errors else 0


def doctor(options: Options) -> int:
    with terminal.TerminalProgress():
        findings = list(survey.examine(find_project(Path.cwd()), options))
    terminal.write(
        f"{'FAIL' if problem else 'PASS'} {what}{f': {problem}' if problem else ''}" for what, problem in findings
    )
    return 3 if any(problem for _, problem in findings) else 0

"""The commands that start workers or write baselines. Each returns its exit code."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from compile_gate.cli.outputs import Files, show
from compile_gate.engine import refresh as baselines
from compile_gate.engine import run, survey
from compile_gate.engine.options import Options
from compile_gate.engine.revisions.git import head_commit
from compile_gate.records.checks import CHECKS, Rules
from compile_gate.records.errors import UsageError
from compile_gate.records.project import Project, find_project
from compile_gate.records.results import Results
from compile_gate.records.results_files import requiring_a_case
from compile_gate.records.rules import flatten
from compile_gate.records.wording import plural
from compile_gate.report import plain, terminal
from compile_gate.report.markdown import Setting
from compile_gate.report.text import one_line


def _measure(project: Project, options: Options) -> Results:
    with terminal.TerminalProgress(refreshing=options.refreshing) as progress:
        return run.run(project, options, progress)


def check(options: Options, files: Files) -> int:
    results = requiring_a_case(_measure(find_project(Path.cwd()), options))
    show(results, files, Setting(sources=(str(files.json),) if files.json else ()))
    return results.exit_code


def _about_sources(project: Project, results: Results) -> Iterator[str]:
    """What to know about results that were measured elsewhere, since no report of them is printed."""
    head = head_commit(project.root)
    if head and results.commit != head:
        # On GitHub a pull request is measured as a merge commit, so this cannot be an error.
        measured = f"commit {one_line(results.commit)[:12]}" if results.commit else "no known commit"
        yield f"warning: These results are of {measured}, and the checkout is at commit {head[:12]}."
    yield from (line for finding in results.findings for line in plain.finding_lines(finding, ""))
    yield from (line for error in results.errors for line in plain.error_lines(error, ""))


def refresh(options: Options, files: Files, sources: Sequence[Path], prune: bool) -> int:
    project = find_project(Path.cwd())
    results = baselines.from_files([*sources, *options.paths], options) if sources else _measure(project, options)
    results = requiring_a_case(results)
    try:
        files.write(baselines.as_accepted(results), Setting())
    finally:  # an hour of measuring is not lost to a report that cannot be written
        if not sources:
            terminal.write(plain.report_lines(baselines.as_accepted(results, budgets_too=True), ""))
        store = run.store_of(project, options)
        changes = baselines.write_baselines(store, results, options.checks, prune)
    lines = [f"\nBaselines in {store.folder}:"]
    for change in changes:
        lines += [f"  {change.action:9} {one_line(change.subject)}", *(f"{'':14}{one_line(d)}" for d in change.details)]
    terminal.write([*lines, *(_about_sources(project, results) if sources else ())])
    if any(error.usage for error in results.errors):
        return UsageError.exit_code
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
    lines += [line for finding in listing.findings for line in plain.finding_lines(finding, "")]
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

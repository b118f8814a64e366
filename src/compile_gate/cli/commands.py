"""The commands that start workers. Each returns its exit code."""

from collections.abc import Iterator
from pathlib import Path

from compile_gate.cli import accepting
from compile_gate.cli.outputs import Files, show
from compile_gate.engine import run, survey
from compile_gate.engine.options import Options
from compile_gate.records.checks import CHECKS, Rules
from compile_gate.records.project import Project, find_project
from compile_gate.records.results import Results
from compile_gate.records.results_files import requiring_a_case
from compile_gate.records.rules import flatten
from compile_gate.records.wording import plural
from compile_gate.report import plain, terminal
from compile_gate.report.markdown import Setting


def _measure(project: Project, options: Options) -> Results:
    with terminal.TerminalProgress(refreshing=options.refreshing) as progress:
        return run.run(project, options, progress)


def check(options: Options, files: Files) -> int:
    results = requiring_a_case(_measure(find_project(Path.cwd()), options))
    show(results, files, Setting(sources=(str(files.json),) if files.json else ()))
    return results.exit_code


def refresh(options: Options, files: Files, prune: bool) -> int:
    project = find_project(Path.cwd())
    return accepting.accept(project, _measure(project, options), options, files, prune=prune, measured=True)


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

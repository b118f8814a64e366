"""The commands that start workers. Each returns its exit code."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from compile_gate.checks.registry import checks_among
from compile_gate.cli import accepting
from compile_gate.cli.outputs import show
from compile_gate.config.checks import Rules
from compile_gate.config.project import Project, find_project
from compile_gate.engine import run, survey
from compile_gate.engine.bisect import search
from compile_gate.engine.options import Options
from compile_gate.engine.refresh import BaselineChange, write_finished
from compile_gate.engine.tuning.run import with_tunings
from compile_gate.errors import GateError, UsageError
from compile_gate.report import explanation, plain, terminal
from compile_gate.report.files import Files, write_file, write_results
from compile_gate.report.markdown import Setting
from compile_gate.report.text import one_line
from compile_gate.schema.cases import command_of
from compile_gate.schema.results import CaseResult, Results
from compile_gate.schema.results_files import requiring_a_case
from compile_gate.text.quantities import parse_quantity
from compile_gate.text.wording import plural


def _measure(project: Project, options: Options, keep: run.Keep | None = None) -> Results:
    with terminal.TerminalProgress(refreshing=options.refreshing) as progress:
        return run.run(project, options, progress, keep)


def project_of(options: Options) -> Project:
    """Return the project of the current folder. A command after `--` takes the place of its cases."""
    project = find_project(Path.cwd())
    if options.command:
        return project.with_only(options.command, Path.cwd())
    return project


def budget_seconds(text: str) -> float:
    """Return the seconds that `--budget` gives."""
    try:
        seconds = parse_quantity(text, "us") / 1e6
    except ValueError:
        seconds = 0
    if seconds <= 0:
        raise UsageError(f"--budget takes a duration such as 90s or 10min, not {text!r}.")
    return seconds


def check(options: Options, files: Files) -> int:
    results = requiring_a_case(_measure(project_of(options), options))
    setting = Setting()
    if files.json:
        setting = Setting(sources=(str(files.json),))
    show(results, files, setting)
    return results.exit_code


def refresh(options: Options, files: Files, prune: bool) -> int:
    """Measure the cases, and write each one's baseline as soon as it is done, so that a stopped run loses none."""
    project = find_project(Path.cwd())
    written: dict[str, BaselineChange] = {}

    def write(cases: Sequence[CaseResult]) -> None:
        with suppress(GateError):  # the run goes on, and the last attempt reports the problem
            written.update(write_finished(options.store(project), cases, options.checks_of(cases)))

    try:
        results = _measure(project, options, write)
    except UsageError:
        if written:
            terminal.write(accepting.change_lines(options.store(project), list(written.values())))
        raise
    for case in results.cases:
        if case.reused:
            written[case.id] = BaselineChange("unchanged", case.id, ("an earlier refresh wrote it",))
    return accepting.accept(project, results, options, files, prune=prune, written=written)


def explain(options: Options, files: Files, tuning_s: float | None = None) -> int:
    """Say what to fix first. With `tuning_s`, also spend up to that long on ranking ways to compile."""
    project = project_of(options)
    results = requiring_a_case(_measure(project, options))
    if tuning_s and results.complete:
        with terminal.TerminalProgress() as progress:
            results = with_tunings(project, options, progress, results, tuning_s)
    try:
        write_results(files.json, results)
        write_file(files.markdown, lambda: explanation.render(results, "md"))
        write_file(files.html, lambda: explanation.render(results, "html"))
    finally:
        terminal.write(explanation.lines(results))
    if any(error.usage for error in results.errors):
        return results.exit_code
    if results.errors:
        return 3
    for case in results.cases:
        is_unmeasured = case.verdict != "skip" and not case.measurement and not command_of(case.id)
        if case.errors or is_unmeasured:
            return 3
    return 0


def bisect(options: Options, good: str, bad: str) -> int:
    with terminal.TerminalProgress() as progress:
        outcome = search.search(find_project(Path.cwd()), options, good, bad, progress)
    lines = []
    for case in outcome.context:
        lines.append(one_line(case.id))
        lines += plain.case_lines(case)
    lines += map(one_line, outcome.lines)
    terminal.write(lines)
    return 0 if outcome.found else 3


def _changed_rules(rules: Rules) -> Iterator[str]:
    """Yield "key = value" for each setting that differs from its default."""
    for check in checks_among(rules.plugins):
        default = Rules().settings(check)
        for key, entry in rules.settings(check).items():
            if entry != default.get(key):
                yield f"{key} = {entry[1]}"


def list_cases(options: Options) -> int:
    listing = survey.list_cases(find_project(Path.cwd()), options)
    lines = []
    for case in listing.cases:
        note = ""
        if case.skipped:
            note = f"; skipped: {case.skipped}"
        elif not case.has_baseline:
            note = "; no baseline"
        lines.append(f"{case.spec.id}  ({case.spec.location}{note})")
        lines += [f"    {rule}" for rule in _changed_rules(case.rules)]
    for finding in listing.findings:
        lines += plain.finding_lines(finding, "")
    for error in listing.errors:
        lines += plain.error_lines(error, "")
    terminal.write([*lines, f"{plural(len(listing.cases), 'case')} for the runner {listing.runner}"])
    return 3 if listing.errors else 0


def doctor(options: Options) -> int:
    with terminal.TerminalProgress():
        findings = list(survey.examine(find_project(Path.cwd()), options))
    lines = []
    exit_code = 0
    for what, problem in findings:
        if problem:
            lines.append(f"FAIL {what}: {problem}")
            exit_code = 3
        else:
            lines.append(f"PASS {what}")
    terminal.write(lines)
    return exit_code

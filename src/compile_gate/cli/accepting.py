"""Functions that turn results into baselines, and print what changed. They start no worker, so they run on Windows."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from compile_gate.config.project import Project, find_project
from compile_gate.engine import refresh as baselines
from compile_gate.engine.options import Options
from compile_gate.engine.revisions.git import head_commit
from compile_gate.errors import UsageError
from compile_gate.report import plain, terminal
from compile_gate.report.files import Files
from compile_gate.report.markdown import Setting
from compile_gate.report.text import one_line
from compile_gate.schema.baselines import Store
from compile_gate.schema.results import Results
from compile_gate.schema.results_files import requiring_a_case


def _notes_on_imported_results(project: Project, results: Results) -> Iterator[str]:
    """Yield the warnings and errors of results that were measured elsewhere, since no report of them is printed."""
    head = head_commit(project.root)
    if head and results.commit != head:
        # On GitHub a pull request is measured as a merge commit, so this cannot be an error.
        measured = "no known commit"
        if results.commit:
            measured = f"commit {one_line(results.commit)[:12]}"
        yield f"warning: These results are of {measured}, and the checkout is at commit {head[:12]}."
    for finding in results.findings:
        yield from plain.finding_lines(finding, "")
    for error in results.errors:
        yield from plain.error_lines(error, "")


def _report(results: Results, files: Files, *, measured: bool) -> None:
    """Write the output files as if the results were accepted, and print the report if this command measured them."""
    try:
        files.write(baselines.as_accepted(results), Setting())
    finally:
        if measured:
            terminal.write(plain.report_lines(baselines.as_accepted(results, budgets_too=True), ""))


def change_lines(store: Store, changes: Sequence[baselines.BaselineChange]) -> list[str]:
    """Return the list of what was done to each baseline."""
    lines = [f"\nBaselines in {store.folder}:"]
    for change in changes:
        lines.append(f"  {change.action:9} {one_line(change.subject)}")
        lines += [f"{'':14}{one_line(detail)}" for detail in change.details]
    return lines


def accept(
    project: Project,
    results: Results,
    options: Options,
    files: Files,
    *,
    prune: bool,
    written: Mapping[str, baselines.BaselineChange] | None = None,
) -> int:
    """Write the results as baselines, print what changed, and return the exit code.

    If this command measured the results, `written` has the changes that it made on the way. It is None if they were
    read from files.
    """
    measured = written is not None
    results = requiring_a_case(results)
    try:
        _report(results, files, measured=measured)
    finally:  # write the baselines even if the report fails, since measuring may have taken an hour
        store = options.store(project)
        changes = baselines.write_baselines(store, results, options.checks_of(results.cases), prune, written)
    lines = change_lines(store, changes)
    if not measured:
        lines += _notes_on_imported_results(project, results)
    terminal.write(lines)
    if any(error.usage for error in results.errors):
        return UsageError.exit_code
    if any(change.action == "refused" for change in changes):
        return 1
    if results.errors or any(case.errors for case in results.cases):
        return 3
    return 0


def from_files(options: Options, files: Files, sources: Sequence[Path], prune: bool) -> int:
    """Run `compile-gate refresh --from`, and return its exit code."""
    project = find_project(Path.cwd())
    results = baselines.from_files([*sources, *options.paths], options)
    return accept(project, results, options, files, prune=prune)

"""The GitHub action's steps that measure and publish.

Inputs arrive as INPUT_* variables, and never pass through a shell.
"""

import dataclasses
import functools
import hashlib
import os
import re
import shlex
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from compile_gate.config.project import find_project
from compile_gate.engine.revisions import fetch, lines
from compile_gate.engine.revisions.git import Commit, Repository, head_commit
from compile_gate.errors import GateError, UsageError
from compile_gate.github import action_fetch, action_fix, job, publishing, step
from compile_gate.github.event import WorkflowEvent
from compile_gate.report import markdown, terminal, view
from compile_gate.report.files import Files
from compile_gate.schema.baselines import portable
from compile_gate.schema.files import write_whole
from compile_gate.schema.record import Location
from compile_gate.schema.results import Failure, Results, Upload
from compile_gate.schema.results_files import dump_results, merge, read_all
from compile_gate.text.wording import suggest

RunGate = Callable[[list[str]], int | None]  # runs the command line with these arguments, and returns its exit code

_OUTPUT_FOR_VERDICT = {"pass": "passed", "warn": "warned", "fail": "failed", "error": "errors", "skip": "skipped"}
_CHOICES = {
    "command": ("check", "report", "refresh"),
    "comment": ("always", "on-change", "never"),
    "changed": ("false", "true"),
}


def _input(name: str) -> str:
    """Return an input of the action. An input with fixed choices is validated, and defaults to the first."""
    value = os.environ.get(f"INPUT_{name.upper()}", "").strip()
    if name in _CHOICES:
        value = value.replace(" ", "-").replace("_", "-")
        if not value:
            value = _CHOICES[name][0]
        if value not in _CHOICES[name]:
            raise UsageError(f"The input {name} cannot be {value!r}.{suggest(value, _CHOICES[name])}")
    return value


def _input_words(name: str) -> list[str]:
    try:
        return shlex.split(_input(name))
    except ValueError as error:
        raise UsageError(f"The input {name} cannot be split into words: {error}.") from None


def _readable_base_commit(event: WorkflowEvent | None) -> str:
    """Return the event's base commit. Raise unless at least its baselines can be read."""
    repository = Repository.around(Path.cwd())
    project = find_project(Path.cwd())
    base = action_fetch.base_commit(repository, event)
    Commit(repository, base).files(project.root / project.config.baselines)
    return base


def _revision_flags(event: WorkflowEvent | None) -> list[str]:
    """Return the `--against` or `--base` flag for the check, or none if no base commit is available."""
    against = _input("against")
    if against not in ("", "base"):
        return [f"--against={against}"]
    flag = "--against" if against else "--base"
    try:
        return [f"{flag}={_readable_base_commit(event)}"]
    except GateError as error:
        if against:
            reason = os.environ.get("FETCH_PROBLEM") or error
            raise UsageError(f"`against: base` needs the base commit. {reason}") from None
        return []


def _base_revision_notes(event: WorkflowEvent | None, results: Results) -> list[str]:
    """Return a note if all or part of the event's base revision was not available to the check."""
    problem = os.environ.get("FETCH_PROBLEM", "")
    if os.environ.get("INPUT_COMMAND", "").strip() not in ("", "check") or not results.cases or not event:
        return []
    if event.has_base and results.loosened is None:
        return [f"The base revision did not run, and loosened baselines and rules are not listed. {problem}".strip()]
    if problem:
        return [f"Not all of the base revision could be fetched. {problem}"]
    return []


def _expand_wildcards(paths: list[str]) -> list[str]:
    """Return the paths, with each relative one that contains `*` replaced by its matches."""
    found: list[str] = []
    for path in paths:
        if "*" in path and not path.startswith("/"):
            found += map(str, sorted(Path().glob(path)))
        else:
            found.append(path)
    return found


def _suite_paths() -> list[str]:
    """Return the input `paths`, spelled so that none is taken for a flag."""
    return [f"./{path}" if path.startswith("-") else path for path in _input_words("paths")]


def _arguments(folder: Path, event: WorkflowEvent | None) -> list[str]:
    """Return the arguments of `compile-gate` that the action's inputs ask for."""
    command = _input("command")
    _input("comment")  # a wrong value is refused before the run, not after it
    action_fix.budget_of(_input("fix"))
    words = [command, f"--json={folder / 'results.json'}"]
    paths = _input_words("paths")
    if command == "report":
        found = _expand_wildcards(paths)
        if not found:
            raise UsageError(
                "The command report needs `paths`: results files, or the folder that they were downloaded to."
            )
        return [*words, *_input_words("args"), "--", *found]
    for name in ("device", "shard", "runner"):
        value = _input(name)
        if value:
            words.append(f"--{name}={value}")
    for line in _input("select").splitlines():
        pattern = line.strip()
        if pattern:
            words += ["-k", pattern]
    if command == "check":
        words.append(f"--artifacts={folder / 'failures'}")
        if _input("changed") == "true":
            words.append("--changed")
        words += _revision_flags(event)
    # Words after `--` may be taken for a command to run, so the paths stand before all that `args` holds.
    words += _suite_paths()
    return [*words, *_input_words("args")]


def measure(run_gate: RunGate) -> None:
    """Run the command, and write a results file even if it raises, so that an outdated comment gets replaced."""
    folder = Path(tempfile.mkdtemp(prefix="compile-gate-", dir=os.environ.get("RUNNER_TEMP")))
    step.write_outputs({"folder": folder})
    try:
        arguments = _arguments(folder, WorkflowEvent.read(os.environ))
        code = run_gate(arguments) or 0
        budget = action_fix.budget_of(_input("fix"))
        if budget and code == 1 and arguments[0] == "check":
            action_fix.add_repairs(run_gate, arguments, folder, budget, _suite_paths())
    except Exception as error:
        if not hasattr(error, "exit_code"):  # the gate's own errors have one, and so have typer's
            terminal.write([traceback.format_exc()], sys.stderr)
        code = getattr(error, "exit_code", 3)
        message = str(error) or type(error).__name__
        terminal.write([f"error: {message}"], sys.stderr)
        failure = Failure(phase="run", message=message)
        results = Results(verdict="error", cases=(), errors=(failure,), complete=False, commit=head_commit(Path.cwd()))
        write_whole(folder / "results.json", dump_results(results))
    step.write_outputs({"exit-code": code})


def _upload(results: Results, prefix: str, attempt: int) -> Upload:
    """Return the `Upload` that names this job's artifact.

    Names must differ within a run, even between the calls of a reusable workflow, whose jobs all have the same name.
    """
    identity = [os.environ.get(key, "") for key in ("GITHUB_JOB", "GITHUB_ACTION", "MATRIX_INDEX", "OTHER_INPUTS")]
    digest = hashlib.sha256(repr([*identity, _input("shard"), prefix]).encode()).hexdigest()[:10]
    parts = []
    if results.runners:
        parts.append(re.sub(r"[^\w-]", "_", portable(results.runners[0])))
    if results.shard:
        parts.append(f"{results.shard.index}-of-{results.shard.count}")
    parts += [digest, f"attempt-{attempt}"]
    return Upload(name=prefix + ".".join(parts), job=digest, attempt=attempt)


def _annotations(results: Results, event: WorkflowEvent | None) -> Iterator[str]:
    """Return the annotations, with line numbers translated to the pull request's head.

    A pull request is measured as a merge commit, but GitHub shows annotations on the lines of its head.
    """
    root = Path.cwd()
    if results.cases:
        root = find_project(root).root

    @functools.cache
    def in_the_head(place: Location) -> Location:
        if not event or not event.head_sha:
            return place
        with suppress(GateError, ValueError):  # a results file may name any path
            repository = Repository.around(root)
            if fetch.is_merge_of(repository, event.head_sha):
                head = Commit(repository, event.head_sha)
                return Location(file=place.file, line=lines.line_in(head, root / place.file, place.line))
        return place

    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    return job.annotations(results, os.path.relpath(root, workspace), in_the_head)


def publish() -> None:
    """Write the reports, the step's outputs and summary, and the annotations, and post the comment."""
    folder = Path(os.environ["RESULTS_FOLDER"])
    name = _input("name")
    event = WorkflowEvent.read(os.environ)
    command = os.environ.get("INPUT_COMMAND", "").strip()
    shard = _input("shard")
    results = merge(read_all([folder / "results.json"]), whole=False)
    prefix = "compile-gate-merged."
    if command != "report":
        prefix = publishing.artifact_prefix(name)
    attempt = event.attempt if event else 1
    upload = _upload(results, prefix, attempt)
    notes = _base_revision_notes(event, results)
    results = dataclasses.replace(results, notes=(*notes, *results.notes))
    if command != "report":
        results = dataclasses.replace(results, uploads=(upload,))
    for note in notes:
        print(job.annotation("warning", "compile-gate", note))
    setting = markdown.Setting(name)
    if event:
        setting = publishing.setting_on_github(event, name, results)
    files = Files(folder / "results.json", folder / "comment.md", folder / "report.html", folder / "junit.xml")
    files.write(results, setting)
    body = markdown.render(results, setting)
    counts = view.counts(results)
    cases_by_verdict = {}
    for verdict, output in _OUTPUT_FOR_VERDICT.items():
        cases_by_verdict[output] = sum(case.verdict == verdict for case in results.cases)
    step.write_outputs(
        {
            "verdict": results.verdict,
            "cases": len(results.cases),
            **cases_by_verdict,
            "results": folder / "results.json",
            "markdown": files.markdown,
            "html": files.html,
            "junit": files.junit,
            "artifact": upload.name,
        }
    )
    step.write_summary(body)
    if not event or event.name != "workflow_run":  # there, annotations would land on the default branch
        for line in _annotations(results, event):
            print(line)
    # One shard does not give the whole verdict, so only the job that merges the shards comments.
    if _input("comment") != "never" and command != "refresh" and (not shard or shard == "1/1"):
        changed = (
            results.verdict in ("fail", "error")
            or bool(results.loosened)
            or view.acceptable(results)
            or "improved" in counts
        )
        publishing.post_comment(body, event, name, create=changed or _input("comment") == "always")


def main(name: str, run_gate: RunGate) -> None:
    """Run the step with this name: "measure" or "publish"."""
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]  # as the runner reads it
    try:
        if name == "measure":
            measure(run_gate)
        else:
            publish()
    except GateError as error:
        print(job.annotation("error", "compile-gate", str(error)))
        sys.exit(error.exit_code)

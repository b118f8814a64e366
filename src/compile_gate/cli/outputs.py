"""Functions that send results to files, the terminal and the pull request."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from compile_gate.config.project import find_project
from compile_gate.engine.history import read_history
from compile_gate.engine.options import Options
from compile_gate.errors import UsageError
from compile_gate.github import job
from compile_gate.github.event import WorkflowEvent
from compile_gate.report import html, junit, markdown, plain, scorecard, terminal, text, trends
from compile_gate.report.markdown import Setting
from compile_gate.schema.baselines import portable
from compile_gate.schema.files import refuse_if_newer, write_whole
from compile_gate.schema.results import Results
from compile_gate.schema.results_files import dump_results, merge, read_all, requiring_a_case
from compile_gate.text.masking import mask, mask_message

_ARTIFACT = re.compile(r"compile-gate[\w.~=+,\]-]{1,240}", re.ASCII)
# With more artifacts, the command fetches by pattern, and `refresh` picks each job's last attempt.
_MAX_NAMED_ARTIFACTS = 32


def _write(path: Path, contents: str) -> None:
    """Write a file atomically. A link to a regular file is followed, and not replaced."""
    write_whole(path.resolve() if path.is_file() or not path.exists() else path, contents)


def write_file(path: Path | None, render: Callable[[], str]) -> None:
    """Render a report and write it with secrets masked, if a path was given."""
    if path:
        _write(path, mask(render()))


def write_results(path: Path | None, results: Results) -> None:
    """Write the results as JSON. Their strings are masked one by one, which keeps the file valid."""
    if path:
        _write(path, dump_results(results))


@dataclass(frozen=True)
class Files:
    """The output files that the command line asked for."""

    json: Path | None = None
    markdown: Path | None = None
    html: Path | None = None
    junit: Path | None = None
    scorecard: Path | None = None
    csv: Path | None = None

    def __post_init__(self) -> None:
        """Reject a path that cannot be written now, and not after a run that may take an hour."""
        given = {f"--{flag}": path for flag, path in vars(self).items() if path}
        for flag, path in given.items():
            existing = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
            if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
                raise UsageError(f"{flag} {path}: no file can be written there.")
            if sum(other.absolute() == path.absolute() for other in given.values()) > 1:
                raise UsageError(f"{flag} {path}: another output goes to the same file.")
            if not path.absolute().is_relative_to("/dev"):
                refuse_if_newer(path, Results)

    def remove_older(self) -> None:
        """Remove existing output files, so that an old report is not mistaken for that of a run that ends early."""
        for path in filter(None, vars(self).values()):
            if path.is_file() and not path.absolute().is_relative_to("/dev"):
                path.resolve().unlink()

    def write(self, results: Results, setting: Setting) -> None:
        write_results(self.json, results)
        for path, render in (
            (self.markdown, lambda run_results: markdown.render(run_results, setting)),
            (self.html, html.render),
            (self.junit, junit.render),
            (self.scorecard, scorecard.render_markdown),
            (self.csv, scorecard.render_csv),
        ):
            write_file(path, partial(render, results))


def artifact_prefix(name: str) -> str:
    """Return the prefix of this gate's artifact names, which no other gate's artifacts begin with."""
    return f"compile-gate.{portable(name).replace('.', '_').replace('[', '_') if name else 'results'}."


def setting_on_github(event: WorkflowEvent, name: str, results: Results) -> Setting:
    """Return the report's `Setting` for a GitHub run, including the command that downloads the results.

    That command fetches only the artifacts that hold these results, into a folder that no other attempt uses.
    """
    if event.run_id is None:
        return Setting(name=name, from_fork=event.from_fork)
    names = sorted(upload.name for upload in results.uploads)
    wanted = [word for artifact in names for word in ("-n", artifact)]
    if not 0 < len(names) <= _MAX_NAMED_ARTIFACTS or not all(map(_ARTIFACT.fullmatch, names)):
        wanted = ["-p", f"{artifact_prefix(name)}*"]
    folder = f"/tmp/compile-gate-{event.run_id}-{event.attempt}-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:6]}"
    fetch = text.command("gh", "run", "download", str(event.run_id), *wanted, "-D", folder)
    return Setting(name, event.run_url, fetch, (folder,), event.from_fork)


def show(results: Results, files: Files, setting: Setting) -> None:
    """Write the output files, and print the report even if that fails."""
    try:
        files.write(results, setting)
    finally:
        here = Setting(sources=(str(files.json),)) if files.json else setting
        terminal.write(plain.report_lines(results, here.accept(results).replace("\n", " ")))


def post_comment(body: str, event: WorkflowEvent | None, name: str, *, create: bool = True) -> None:
    """Post or update the pull request's comment. A failure to post is a warning, and never changes the verdict."""
    from compile_gate.github.api import Api, ApiError
    from compile_gate.github.comment import StickyComment, find_pull

    token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
    try:
        if event is None or not token:
            raise ApiError("GITHUB_REPOSITORY and GITHUB_TOKEN must be set")
        with closing(Api(os.environ.get("GITHUB_API_URL", "https://api.github.com"), token)) as api:
            if pull := find_pull(api, event):
                outcome = StickyComment(api, event, pull, name, os.environ).post(mask(body), create=create)
            else:
                outcome = "No open pull request has this commit as its head, so no comment was posted."
        terminal.write([outcome], sys.stderr)
    except Exception as error:
        hint = ""
        if getattr(error, "status", None) == 403:
            hint = " The job needs `pull-requests: write`; a fork's run never has it, and needs the workflow for forks."
        message = text.one_line(f"The comment was not posted: {mask_message(str(error))}.{hint}")
        terminal.write([f"warning: {message}"], sys.stderr)
        if os.environ.get("GITHUB_ACTIONS") == "true":
            print(job.annotation("warning", "compile-gate", message))


def history(options: Options, paths: Sequence[Path], files: Files) -> int:
    """Run `compile-gate history`, and return its exit code."""
    project = find_project(Path.cwd())
    found = read_history(project.root, options, options.store(project), read_all(paths) if paths else [])
    try:
        write_file(files.html, lambda: trends.render_html(found))
        write_file(files.csv, lambda: trends.render_csv(found))
    finally:
        terminal.write(trends.lines(found))
    return 0


def report(paths: Sequence[Path], files: Files, comment: bool, name: str) -> int:
    """Run `compile-gate report`, and return its exit code."""
    results = requiring_a_case(merge(read_all(paths)))
    event = WorkflowEvent.read(os.environ)
    setting = setting_on_github(event, name, results) if event else Setting(name, sources=tuple(map(str, paths)))
    show(results, files, setting)
    if comment:
        post_comment(markdown.render(results, setting), event, name)
    return results.exit_code

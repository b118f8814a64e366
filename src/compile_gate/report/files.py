"""Writes the report files that the command line asked for."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from compile_gate.errors import UsageError
from compile_gate.report import html, junit, markdown, scorecard
from compile_gate.report.markdown import Setting
from compile_gate.schema.files import refuse_if_newer, write_whole
from compile_gate.schema.results import Results
from compile_gate.schema.results_files import dump_results
from compile_gate.text.masking import mask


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

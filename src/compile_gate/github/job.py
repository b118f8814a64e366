"""Talking to the job: annotations, the summary and outputs."""

import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

from compile_gate.records.record import Location
from compile_gate.records.results import Results

_PER_LEVEL = 10  # the runner shows no more for one step
_LEVELS = {"fail": "error", "warn": "warning"}


def _escape(text: str, *, in_property: bool = False) -> str:
    text = text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A").replace("##[", "## [")
    text = "".join(character if character.isprintable() else " " for character in text)
    return text.replace(":", "%3A").replace(",", "%2C") if in_property else text


def annotation(level: str, title: str, message: str, location: Location | None = None, folder: str = ".") -> str:
    """`folder` is the project's root, relative to the workspace."""
    properties = {"title": title[:200]}
    if location and not (file := os.path.normpath(Path(folder, location.file))).startswith(("..", "/")):
        properties = {"file": file, "line": str(location.line), **properties}
    listed = ",".join(f"{name}={_escape(value, in_property=True)}" for name, value in properties.items())
    return f"::{level} {listed}::{_escape(message[:1500])}"


def annotations(results: Results, folder: str) -> Iterator[str]:
    """One for each cause, however many cases it shows in."""
    found: dict[str, dict[object, str]] = {"error": {}, "warning": {}}
    for case in results.cases:
        for finding in case.findings:
            if (level := _LEVELS.get(finding.severity)) and not finding.caused_by and len(found[level]) < _PER_LEVEL:
                message = "\n".join(filter(None, (finding.message, *finding.details, finding.fix)))
                line = annotation(level, f"{finding.check}: {case.id}", message, finding.location, folder)
                found[level].setdefault((finding.location, finding.message), line)
    failures = [("compile-gate", error) for error in results.errors]
    for title, error in (*failures, *((case.id, error) for case in results.cases for error in case.errors)):
        found["error"].setdefault(error.message, annotation("error", title, error.message, error.location, folder))
    for lines in found.values():
        yield from list(lines.values())[:_PER_LEVEL]


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with Path(path).open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)


def write_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", markdown)


def write_outputs(outputs: Mapping[str, object]) -> None:
    for name, value in outputs.items():
        text, end = str(value), secrets.token_hex(16)
        _append("GITHUB_OUTPUT", f"{name}<<{end}\n{text}\n{end}\n" if set(text) & {"\n", "\r"} else f"{name}={text}\n")

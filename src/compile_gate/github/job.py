"""Annotations, which show findings at their source lines. They are printed as workflow commands."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from compile_gate.schema.record import Location
from compile_gate.schema.results import Results
from compile_gate.text.masking import mask

_PER_LEVEL = 10  # the runner shows no more for one step
_LEVELS = {"fail": "error", "warn": "warning"}


def _escape(text: str, *, in_property: bool = False) -> str:
    text = text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A").replace("##[", "## [")
    text = "".join(character if character.isprintable() else " " for character in text)
    return text.replace(":", "%3A").replace(",", "%2C") if in_property else text


def annotation(level: str, title: str, message: str, location: Location | None = None, folder: str = ".") -> str:
    """Return the workflow command for one annotation. `folder` is the project's root, relative to the workspace."""
    properties = {"title": mask(title)[:200]}
    if location and not (file := os.path.normpath(Path(folder, location.file))).startswith(("..", "/")):
        properties = {"file": file, "line": str(location.line), **properties}
    listed = ",".join(f"{name}={_escape(value, in_property=True)}" for name, value in properties.items())
    return f"::{level} {listed}::{_escape(mask(message)[:1500])}"


def annotations(
    results: Results, folder: str, shown_at: Callable[[Location], Location] = lambda location: location
) -> Iterator[str]:
    """Yield one annotation for each cause, however many cases it appears in.

    `shown_at` translates a measured line to its place in the pull request's diff.
    """
    found: dict[str, dict[object, str]] = {"error": {}, "warning": {}}
    for case in results.cases:
        for finding in case.findings:
            if (level := _LEVELS.get(finding.severity)) and not finding.caused_by and len(found[level]) < _PER_LEVEL:
                message = "\n".join(filter(None, (finding.message, *finding.details, finding.fix)))
                place = shown_at(finding.location) if finding.location else None
                line = annotation(level, f"{finding.check}: {case.id}", message, place, folder)
                found[level].setdefault((finding.location, finding.message), line)
    failures = [("compile-gate", error) for error in results.errors]
    for title, error in (*failures, *((case.id, error) for case in results.cases for error in case.errors)):
        place = shown_at(error.location) if error.location and len(found["error"]) < _PER_LEVEL else None
        found["error"].setdefault(error.message, annotation("error", title, error.message, place, folder))
    for lines in found.values():
        yield from list(lines.values())[:_PER_LEVEL]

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
    if in_property:
        text = text.replace(":", "%3A").replace(",", "%2C")
    return text


def annotation(level: str, title: str, message: str, location: Location | None = None, folder: str = ".") -> str:
    """Return the workflow command for one annotation. `folder` is the project's root, relative to the workspace."""
    properties = {"title": mask(title)[:200]}
    if location:
        file = os.path.normpath(Path(folder, location.file))
        is_in_workspace = not file.startswith(("..", "/"))
        if is_in_workspace:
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

    def add(level: str, cause: object, title: str, text: str, location: Location | None) -> None:
        if cause not in found[level] and len(found[level]) < _PER_LEVEL:
            place = shown_at(location) if location else None
            found[level][cause] = annotation(level, title, text, place, folder)

    for case in results.cases:
        for finding in case.findings:
            if finding.severity == "info" or finding.caused_by:
                continue
            text = "\n".join(filter(None, (finding.message, *finding.details, finding.fix)))
            cause = (finding.topic, finding.location)
            add(_LEVELS[finding.severity], cause, f"{finding.check}: {case.id}", text, finding.location)
    for error in results.errors:
        add("error", error.without_log, "compile-gate", error.message, error.location)
    for case in results.cases:
        for error in case.errors:
            add("error", error.without_log, case.id, error.message, error.location)
    for lines in found.values():
        yield from lines.values()

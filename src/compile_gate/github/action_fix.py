"""The action's input `fix`: after a check has failed, tries repairs for its findings within a time limit."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from compile_gate.errors import UsageError
from compile_gate.report import terminal
from compile_gate.report.files import write_results
from compile_gate.schema.results_files import merge, read_all
from compile_gate.text.masking import mask_message
from compile_gate.text.quantities import parse_quantity

_DEFAULT_BUDGET = "10min"
# The flags of `check` that `fix` needs too, in order to build the same cases.
_SHARED_FLAGS = ("--device", "--runner", "--param", "--calls", "--skip")


def budget_of(value: str) -> str:
    """Return the time limit that the input gives, or "" if it is off."""
    if value.lower() in ("", "false"):
        return ""
    if value.lower() == "true":
        return _DEFAULT_BUDGET
    try:
        if parse_quantity(value, "us") > 0:
            return value
    except ValueError:
        pass
    raise UsageError(f"The input fix takes true, false or a time limit such as 20min, not {value!r}.")


def _shared_words(check_arguments: Sequence[str]) -> Iterator[str]:
    """Yield the flags of a check that `fix` takes too, with their values, and then any command after `--`."""
    words = iter(check_arguments)
    for word in words:
        if word == "--":
            yield from ("--", *words)
        elif word in _SHARED_FLAGS:
            yield from (word, next(words, ""))
        elif word.partition("=")[0] in _SHARED_FLAGS:
            yield word


def add_repairs(
    run_gate: Callable[[list[str]], object],
    check_arguments: Sequence[str],
    folder: Path,
    budget: str,
    paths: Sequence[str],
) -> None:
    """Add the verified repairs to the results in `folder`, and leave `fix.patch` there. The verdict never changes."""
    results_file, patch = folder / "results.json", folder / "fix.patch"
    try:
        run_gate(
            [
                "fix",
                f"--from={results_file}",
                f"--patch={patch}",
                f"--budget={budget}",
                *paths,
                *_shared_words(check_arguments),
            ]
        )
    except Exception as error:
        note = mask_message(f"No repair was tried: {error}")
        terminal.write([f"warning: {note}"], sys.stderr)
        results = merge(read_all([results_file]), whole=False)
        write_results(results_file, dataclasses.replace(results, notes=(*results.notes, note)))
    if patch.is_file() and not patch.stat().st_size:
        patch.unlink()

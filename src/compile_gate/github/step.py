"""Functions that write a step's summary and outputs to the files that GitHub provides."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from compile_gate.text.masking import mask


def _append(variable: str, text: str) -> None:
    """Append text to the file that an environment variable names, if the variable is set."""
    path = os.environ.get(variable)
    if path:
        with Path(path).open("a", encoding="utf-8", errors="replace") as file:
            file.write(text)


def write_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", mask(markdown))


def write_outputs(outputs: Mapping[str, object]) -> None:
    for name, value in outputs.items():
        text = str(value)
        if not isinstance(value, Path):  # later steps need the paths as they are
            text = mask(text)
        if "\n" in text or "\r" in text:
            delimiter = secrets.token_hex(16)
            _append("GITHUB_OUTPUT", f"{name}<<{delimiter}\n{text}\n{delimiter}\n")
        else:
            _append("GITHUB_OUTPUT", f"{name}={text}\n")

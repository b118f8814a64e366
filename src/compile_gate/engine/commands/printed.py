"""Reads what a command printed: the numbers that its `values` patterns match, and the end of its log."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path

from compile_gate.checks.shared.printed_numbers import PrintedNumber, PrintedSeries
from compile_gate.errors import GateError
from compile_gate.schema.commands import CLIENT_FOLDER
from compile_gate.schema.inputs import is_installed
from compile_gate.schema.record import Location
from compile_gate.text.wording import quote

_GATE = Path(__file__).parents[2]
_LOG_BYTES = 256 * 2**10
_MAX_EXCEPTION_LENGTH = 300
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_EXCEPTION = re.compile(
    r"^(?:\[rank\d+\]: )?((?!.*ChildFailedError)[\w.]*(?:Error|Exception|Unsupported)\b.*)", re.MULTILINE
)


def _decimal(name: str, text: str) -> Decimal:
    """Parse matched text as a number, ignoring punctuation around it, or raise `GateError`."""
    word = text.strip("'\"()[]{},;:%").removesuffix(".")
    try:
        float(word)  # this refuses some words that `Decimal` accepts, such as "sNaN"
        return Decimal(word)
    except (InvalidOperation, ValueError):
        raise GateError(f"the pattern of {quote(name)} matched {quote(text[:60])}, which is not a number") from None


def _series(name: str, texts: list[str]) -> PrintedSeries:
    """Parse the matches of one pattern into numbers, each with the resolution that it was printed at.

    A format such as `%g` leaves out trailing zeros: beside 0.1234, a printed 0.5 means 0.5000. So the resolution is
    inferred from the most decimal places and the most significant digits in the series.
    """
    numbers = [_decimal(name, text) for text in texts]
    finite = [number.as_tuple() for number in numbers if number.is_finite()]
    finest_place = min((int(parts.exponent) for parts in finite), default=0)  # as a power of ten
    digits = max((len(parts.digits) for parts in finite), default=0)

    def resolution(number: Decimal) -> float:
        is_exact = finest_place == 0 or not math.isfinite(number)  # whole numbers are counts
        if is_exact:
            return 0.0
        last_place = finest_place
        if not number.is_zero():
            last_place = max(finest_place, number.adjusted() - digits + 1)
        return float(Decimal(1).scaleb(max(last_place, -300)))

    return [PrintedNumber(value=float(number), resolution=resolution(number)) for number in numbers]


def _is_gate_file(file: Path) -> bool:
    """Whether a file is the gate's, or its copy of `sitecustomize.py`. Either may lie inside the project's folder."""
    is_the_copy = file.name == "sitecustomize.py" and (file.parent / "settings.json").exists()
    return is_the_copy or file.is_relative_to(_GATE)


def innermost_line(text: str, root: Path) -> Location | None:
    """Return the innermost line of the project's own code in the last traceback of a text."""
    for name, line in reversed(_FRAME.findall(text)):
        file = Path(name)
        if file.is_relative_to(root) and not is_installed(name) and not _is_gate_file(file):
            return Location(file=str(file.relative_to(root)), line=int(line))
    return None


class Printed:
    """The output of one run of a command.

    Each rank that a launcher started has its own stdout and stderr files. What the launcher itself printed counts as
    the first rank's output, and so does what a server's client printed.
    """

    def __init__(self, folder: Path, *, with_client: bool = True) -> None:
        self._folder = folder
        self._client_files = sorted(folder.glob(f"{CLIENT_FOLDER}/std*"), reverse=True) if with_client else []
        self.ranks = sorted(int(file.suffix[1:]) for file in folder.glob("stdout.*"))

    def _files(self, stream: str, rank: int) -> list[Path]:
        files = [self._folder / f"{stream}.{rank}"]
        if rank == min(self.ranks, default=0):
            files.insert(0, self._folder / stream)  # what the launcher printed
            files += [file for file in self._client_files if file.name == stream]
        return [file for file in files if file.exists()]

    def _matches(self, pattern: str, stream: str, rank: int) -> list[str]:
        found = []
        for file in self._files(stream, rank):
            with file.open(encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    found += re.findall(pattern, line)
        return found

    def values(self, patterns: Mapping[str, str], rank: int) -> dict[str, PrintedSeries]:
        """Return the numbers that each pattern matches in a rank's output.

        Standard error is searched only if standard output has no match, because progress bars repeat the numbers.
        """
        values = {}
        for name, pattern in patterns.items():
            texts = self._matches(pattern, "stdout", rank)
            if not texts:
                texts = self._matches(pattern, "stderr", rank)
            if texts:
                values[name] = _series(name, texts)
        return values

    def log(self) -> str:
        """Return the end of every output file, joined together.

        The ranks' errors come last, after the launcher's report of them, and only a client's output follows them.
        """
        parts = []
        files = sorted(self._folder.glob("std*"), key=lambda file: ("err" in file.name, file.suffix))
        for file in (*files, *self._client_files):
            with file.open("rb") as data:
                data.seek(max(0, file.stat().st_size - _LOG_BYTES))
                parts.append(data.read().decode(errors="replace"))
        return "".join(parts)

    def exception(self) -> str:
        """Return the last line of the log that names an exception, or an empty string."""
        lines: list[str] = _EXCEPTION.findall(self.log())
        if not lines:
            return ""
        return lines[-1][:_MAX_EXCEPTION_LENGTH]

    def traceback_line(self, root: Path) -> Location | None:
        """Return the innermost line of the project's own code in the last traceback."""
        return innermost_line(self.log(), root)

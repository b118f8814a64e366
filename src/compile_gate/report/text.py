"""Keeping text text. Names, paths and messages may come from anyone, and must never act as markup or commands."""

import re
import shlex
from collections.abc import Iterator

from compile_gate.text.masking import mask

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Control characters, line separators, marks that reorder text, lone surrogates, and what XML forbids.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Words that GitHub would turn into a mention, a reference, a link, an emoji or mathematics.
_ACTIVE = re.compile(r"@|#\d|GH-\d|://|www\.|:[\w+-]+:|\$|\b(?=\d*[a-f])[0-9a-f]{7,40}\b", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*_~\[\]<>&|!#]")
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,16}(?=>)")
MAX_CHARACTERS = 1000


def printable(text: str) -> str:
    return _INVISIBLE.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def one_line(text: object, limit: int = MAX_CHARACTERS) -> str:
    """Return the text on one line of limited length, without the addresses in Python's default `repr`."""
    line = " ".join(_OBJECT_ADDRESS.sub("", printable(str(text)[: 4 * limit])).split())
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def for_log(text: str) -> str:
    """Return text that is safe to print. GitHub's runner obeys `::` at a line's start, and `##[` anywhere in it."""
    return re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1: ", mask(printable(text))).replace("##[", "## [")


def pieces(message: str) -> Iterator[tuple[bool, str]]:
    """A message as (is code, text). Code stands between backticks."""
    parts = one_line(message).split("`")
    return ((index % 2 == 1, part) for index, part in enumerate(parts) if part)


def _ticks(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def code(text: object) -> str:
    line = one_line(text, 300)
    if not line:
        return ""
    ticks, pad = _ticks(line, 1), " " if "`" in line else ""
    return f"{ticks}{pad}{line}{pad}{ticks}"


def prose(message: str) -> str:
    """A message as inline markdown."""
    runs: list[tuple[bool, str]] = []
    for is_code, part in pieces(message):
        words = [part] if is_code else filter(None, re.split("( )", part))
        for word in words:
            kind = is_code or bool(_ACTIVE.search(word))
            # Two code spans that touch would read as one longer run of backticks.
            runs[-1:] = [(kind, runs[-1][1] + word)] if runs and runs[-1][0] == kind else [*runs[-1:], (kind, word)]
    text = "".join(code(part) if is_code else _MARKUP.sub(r"\\\g<0>", part) for is_code, part in runs).strip()
    return re.sub(r"^(\d*)((?<!\d)[-+=](?!\d)|(?<=\d)[.)](?= |$))", r"\1\\\2", text)


def cell(markdown: str) -> str:
    """A pipe ends a cell, even inside a code span."""
    return re.sub(r"(\\*)\|", lambda found: found[0] if len(found[1]) % 2 else f"{found[1]}\\|", markdown)


def fence(text: str, language: str = "") -> str:
    body = printable(text[-4 * MAX_CHARACTERS :]).strip("\n")
    ticks = _ticks(body, 3)
    return f"{ticks}{language}\n{body}\n{ticks}"


def command(*words: str) -> str:
    return shlex.join(printable(word).replace("\n", " ")[:MAX_CHARACTERS] for word in words)


def for_spreadsheet(text: str) -> str:
    line = one_line(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line

"""Escapes text for each kind of report. Names and messages may come from anyone, and must never act as markup."""

import itertools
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
# What would begin a list or underline a heading at the start of a line: "- ", "+ ", "=", "1." or "1)".
_LIST_MARKER = re.compile(r"^(\d*)((?<!\d)[-+=](?!\d)|(?<=\d)[.)](?= |$))")
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,16}(?=>)")
MAX_CHARACTERS = 1000


def printable(text: str) -> str:
    """Return the text without terminal escape sequences, and with invisible characters replaced."""
    text = _ESCAPE_SEQUENCE.sub("", text)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _INVISIBLE.sub("\ufffd", text)


def one_line(text: object, limit: int = MAX_CHARACTERS) -> str:
    """Return the text on one line of limited length, without the addresses in Python's default `repr`."""
    cleaned = _OBJECT_ADDRESS.sub("", printable(str(text)[: 4 * limit]))
    line = " ".join(cleaned.split())
    if len(line) > limit:
        return f"{line[: limit - 1]}…"
    return line


def for_log(text: str) -> str:
    """Return text that is safe to print. GitHub's runner obeys `::` at a line's start, and `##[` anywhere in it."""
    return re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1: ", mask(printable(text))).replace("##[", "## [")


def pieces(message: str) -> Iterator[tuple[bool, str]]:
    """Split a message at its backticks, and yield each part with whether it is code."""
    for index, part in enumerate(one_line(message).split("`")):
        if part:
            yield index % 2 == 1, part


def _ticks(text: str, least: int) -> str:
    """Return a run of backticks that is longer than any in the text, so that it can enclose it."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest + 1)


def code(text: object) -> str:
    """Return the text as a markdown code span."""
    line = one_line(text, 300)
    if not line:
        return ""
    ticks = _ticks(line, 1)
    if "`" in line:
        line = f" {line} "
    return f"{ticks}{line}{ticks}"


def _words(message: str) -> Iterator[tuple[bool, str]]:
    """Yield each code span, word and space, with whether it must be shown as code so that GitHub leaves it alone."""
    for is_code, part in pieces(message):
        if is_code:
            yield True, part
            continue
        for word in filter(None, re.split("( )", part)):
            yield bool(_ACTIVE.search(word)), word


def prose(message: str) -> str:
    """Return a message as inline markdown, in which nothing but its code spans acts as markup."""
    text = ""
    # Neighbours are joined first, since two code spans that touch would read as one longer run of backticks.
    for is_code, neighbours in itertools.groupby(_words(message), key=lambda word: word[0]):
        run = "".join(word for _, word in neighbours)
        text += code(run) if is_code else _MARKUP.sub(r"\\\g<0>", run)
    return _LIST_MARKER.sub(r"\1\\\2", text.strip())


def _escape_pipe(match: re.Match[str]) -> str:
    backslashes = match[1]
    if len(backslashes) % 2:  # it is escaped already
        return match[0]
    return f"{backslashes}\\|"


def cell(markdown: str) -> str:
    """Return markdown for a table's cell, with its pipes escaped. A pipe ends a cell even inside a code span."""
    return re.sub(r"(\\*)\|", _escape_pipe, markdown)


def fence(text: str, language: str = "") -> str:
    """Return the end of the text as a markdown code block."""
    body = printable(text[-4 * MAX_CHARACTERS :]).strip("\n")
    ticks = _ticks(body, 3)
    return f"{ticks}{language}\n{body}\n{ticks}"


def command(*words: str) -> str:
    """Return the words as one line for a shell, each quoted as needed."""
    return shlex.join(printable(word).replace("\n", " ")[:MAX_CHARACTERS] for word in words)


def for_spreadsheet(text: str) -> str:
    """Return the text for a CSV cell, so that a spreadsheet cannot take it for a formula."""
    line = one_line(text)
    if line.startswith(("=", "+", "-", "@")):
        return f"'{line}"
    return line

"""The masking of secrets. Everything that the gate prints, writes or uploads passes through here.

Records are masked before they are rendered, since rendering escapes and truncates text. The finished text is masked
again on output, to cover the messages that come from no record.
"""

import base64
import dataclasses
import functools
import html
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast
from urllib.parse import quote, quote_plus, unquote

from compile_gate.text.secret_names import is_placeholder, is_secret, names_a_secret, random_parts

T = TypeVar("T")
MASK = "***"

# Text is often cut or wrapped before it gets here, so pieces of a secret are masked too. A piece needs 8 characters
# of a generated part, which match by chance at one place in 10^8 even in hexadecimal, or 16 of any other part.
_MIN_RANDOM_PIECE, _MIN_PIECE = 8, 16
_ANCHOR = 4  # each piece holds one of the secret's consecutive groups of this many characters
# A short secret, or one of plain words such as "postgres", may also be the name of a file, a check or a verdict. It is
# masked only as a whole word in messages and logs. Below 4 characters, or 6 digits, that would mask line numbers.
_WEAK = re.compile(r"(?s).{0,7}|(?=.{0,15}$)[A-Za-z][a-z]*([ _-][a-z]+)*")
_TOO_COMMON = re.compile(r"(?s).{0,3}|\d{0,5}")

_MESSAGES = {"message", "details", "log", "notes", "skip_reason", "reason", "info", "diff"}
_SETTINGS = {"definition", "info"}  # tables whose keys name their values
# These fields are not masked, since they are needed to find a case's files and commits. A case's id is masked where
# it is made, by `mask_labels`.
_IDENTITIES = {"id", "runner", "runners", "renamed_from", "orphans", "artifacts", "commit", "against", "measured_on"}

_USER = r"[^\s/:@\"<>`\\\[]*"
_PASSWORD = r"(?!\d+[/?#,;)])[^\s\"<>`\\]"  # its first character; digits after the colon are a port
_URL_CREDENTIALS = (
    re.compile(rf"://(?P<secret>{_USER}:(?P<value>{_PASSWORD}[^\s/\"<>`\\,]{{0,999}}))@"),
    re.compile(rf"://(?P<secret>{_USER}:(?P<value>{_PASSWORD}[^\s@\"<>`\\]{{0,199}}))@"),  # with a slash in it
    re.compile(r"https?://(?P<secret>(?P<value>[\w.~%+-]+))@"),
    re.compile(r"https?://(?P<secret>[\w.%+-]*:(?P<value>[A-Za-z_%][\w.~%+-]*))(?=[…`]|\Z)"),  # a truncated URL
)
_URL_PARAMETER = re.compile(r"[?&](?:amp;)?(?P<name>[\w.-]{1,64})=(?P<secret>[\w.~%+/=:-]+)")
_HEADER = re.compile(r"(?i)authorization['\"]?[:=] ?['\"]?(?:bearer|basic|token) (?P<secret>[\w.~+/=-]{8,})")
_LONG_VALUE = r"['\"]?(?P<secret>[\w+/~-]{16,}(?:\.[\w-]{16,})*=*)(?![\w(]|\.\w)"  # not a call or an attribute
_NAMED_VALUES = (
    re.compile(rf"(?<![\w.-])(?P<name>[\w.-]{{3,64}})['\"]? ?[:=] ?(?={_LONG_VALUE})"),
    re.compile(rf"(?P<name>--[\w.-]{{3,64}})(?: |['\"], )(?={_LONG_VALUE})"),
)
_KNOWN_FORMAT = re.compile(r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[bp]-|AKIA|ASIA)[\w-]{16,}")
_ARGUMENT = re.compile(r"(?s)([\w.+-]+)=(.*)")

_remembered: set[str] = set()
_Span = tuple[int, int]


def _credentials(text: str) -> Iterator[re.Match[str]]:
    """Find the credentials in URLs and HTTP headers. Each match has the group `secret`."""
    yield from _HEADER.finditer(text)
    if "://" in text:
        for pattern in _URL_CREDENTIALS:
            yield from (found for found in pattern.finditer(text) if not is_placeholder(found["value"]))
    if "?" in text:
        yield from (found for found in _URL_PARAMETER.finditer(text) if is_secret(found["name"], found["secret"]))


def _spans_by_form(text: str) -> Iterator[_Span]:
    """Yield the spans of secrets that can be recognized by their form, such as one that a script read from a file."""
    for found in _credentials(text):
        yield found.span("secret")
    for pattern in _NAMED_VALUES:
        for found in pattern.finditer(text):
            name, value = found["name"], found["secret"]
            if random_parts(value) and names_a_secret(name) and is_secret(name, value):
                yield found.span("secret")
    for found in _KNOWN_FORMAT.finditer(text):
        if random_parts(found[0]):
            yield found.span()


def _values_in_urls(text: str) -> Iterator[str]:
    """Yield each credential in a URL or a header: whole, its password alone, and that password unquoted."""
    for found in _credentials(text):
        value = found.groupdict().get("value", found["secret"])
        yield from (found["secret"], value, unquote(value))


def _spellings(secret: str) -> set[str]:
    """Return the forms in which programs may print the secret. Each long line of it counts as a secret too."""
    data = secret.encode(errors="replace")
    lines = [line.strip() for line in secret.splitlines() if not _WEAK.fullmatch(line.strip())]
    escaped = [json.dumps(secret)[1:-1], repr(secret)[1:-1], html.escape(secret), " ".join(secret.split())]
    encoded = [quote(data), quote(data, safe=""), quote_plus(data), base64.b64encode(data).decode()]
    return {secret, *lines, *escaped, *encoded}


def _windows(text: str) -> Iterator[str]:
    """Return every substring of `_MIN_RANDOM_PIECE` characters."""
    return (text[start : start + _MIN_RANDOM_PIECE] for start in range(len(text) - _MIN_RANDOM_PIECE + 1))


class _Spelling:
    """One way to write a secret, which can be found whole or in pieces."""

    def __init__(self, secret: str) -> None:
        self._secret = secret
        groups = ((start, secret[start : start + _ANCHOR]) for start in range(0, len(secret) - _ANCHOR + 1, _ANCHOR))
        self._anchors = [(start, group) for start, group in groups if any(map(str.isalnum, group))]
        self._random_pieces: set[str] = set()
        for part in random_parts(secret):
            for window in _windows(part):
                is_a_number_or_word = re.fullmatch(r"\d+|[A-Z]?[a-z]+", window)
                if not is_a_number_or_word:
                    self._random_pieces.add(window)

    def _gives_it_away(self, piece: str) -> bool:
        """Whether a piece of the secret is long enough, or random enough, to need masking."""
        return len(piece.strip()) >= _MIN_PIECE or not self._random_pieces.isdisjoint(_windows(piece))

    def _shared_around(self, text: str, position: int, offset: int) -> _Span:
        """Return the stretch of the text around `position` that equals the secret around `offset`."""
        shift = position - offset
        start = end = position
        while start > max(shift, 0) and text[start - 1] == self._secret[start - 1 - shift]:
            start -= 1
        while end < min(len(text), len(self._secret) + shift) and text[end] == self._secret[end - shift]:
            end += 1
        return start, end

    def spans(self, text: str) -> Iterator[_Span]:
        """Yield the spans of the text that hold the secret, or a piece of it that needs masking."""
        for position in _positions(self._secret, text):
            yield position, position + len(self._secret)
        for offset, anchor in self._anchors:
            for position in _positions(anchor, text):
                start, end = self._shared_around(text, position, offset)
                if self._gives_it_away(text[start:end]):
                    yield start, end


def _positions(part: str, text: str) -> Iterator[int]:
    """Yield the start of each non-overlapping occurrence of `part` in the text."""
    position = text.find(part)
    while position >= 0:
        yield position
        position = text.find(part, position + len(part))


class _Masker:
    """A masker for a set of known secrets, and for all that can be recognized by their form."""

    def __init__(self, secrets: set[str]) -> None:
        weak = {secret for secret in secrets if _WEAK.fullmatch(secret)}
        words = (secret for secret in weak if not _TOO_COMMON.fullmatch(secret))
        self._words = [re.compile(rf"(?<!\w){re.escape(word)}(?!\w)") for word in words]
        self._spellings: list[_Spelling] = []
        for secret in secrets - weak:
            self._spellings += map(_Spelling, _spellings(secret))
        self._short_text = functools.lru_cache(2**14)(self.text)  # results repeat the same few strings

    def text(self, text: str, is_message: bool = False) -> str:
        """Return the text with secrets masked. Those that could be ordinary words are masked only if `is_message`."""
        spans = list(_spans_by_form(text))
        for spelling in self._spellings:
            spans += spelling.spans(text)
        if is_message:
            for word in self._words:
                spans += [found.span() for found in word.finditer(text)]
        parts: list[str] = []
        done = 0
        for start, end in sorted(spans):
            if start > done or not parts:
                parts += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*parts, text[done:]])

    def _setting(self, name: str, value: str) -> str:
        """Return a setting's value, masked if it is a secret or a command that holds one."""
        if name == "command":
            words = _split(value)
            hidden = mask_arguments(words)
            return value if hidden == words else shlex.join(hidden)
        return MASK if is_secret(name, value) else value

    def tree(self, value: Any, field: str = "") -> Any:
        """Mask each string in a record, or in parsed JSON. `field` names the record's field that holds the value."""
        if type(value) is str:
            if field in _IDENTITIES:
                return value
            return self._short_text(value, field in _MESSAGES)
        if value is None or isinstance(value, (int, float)):
            return value
        if isinstance(value, (tuple, list)):
            items = mask_arguments(value) if field == "options" else value
            return type(value)(self.tree(item, field) for item in items)
        if isinstance(value, dict):
            if field in _SETTINGS:
                value = {name: self._setting(name, text) for name, text in value.items()}
            return {self.tree(key): self.tree(item, field) for key, item in value.items()}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {name: self.tree(item, name) for name, item in vars(value).items()}
            if fields == vars(value):
                return value
            return dataclasses.replace(value, **fields)
        return value


@functools.lru_cache(1)
def _masker_for(variables: tuple[tuple[str, str], ...], remembered: frozenset[str]) -> _Masker:
    secrets = set(remembered)
    for name, value in variables:
        secrets.update(_values_in_urls(value))
        secrets.update(secret for _, secret in _secret_arguments(_split(value)))  # as in PYTEST_ADDOPTS
        if is_secret(name, value.strip()):
            secrets.add(value.strip())
    return _Masker(secrets)


def _masker() -> _Masker:
    """Return the masker for the current environment variables and the remembered secrets."""
    return _masker_for(tuple(os.environ.items()), frozenset(_remembered))


def _split(command: str) -> list[str]:
    """Split a command into words as a shell would, or at white space if that fails."""
    with suppress(ValueError):  # a quote is not closed
        return shlex.split(command)
    return command.split()


def _secret_arguments(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the index of each word that holds a secret, and the secret."""
    for index, word in enumerate(words):
        flag = words[index - 1] if index else ""
        if re.fullmatch(r"--?[\w.-]+", flag) and not word.startswith("--") and is_secret(flag, word):
            yield index, word
            continue
        assignment = _ARGUMENT.fullmatch(word)
        while assignment:  # there are two in `--param=token=X`
            name, value = assignment.groups()
            if is_secret(name, value):
                yield index, value
            assignment = _ARGUMENT.fullmatch(value)
        inner = _split(word)
        if len(inner) > 1:  # as after `sh -c`
            yield from ((index, secret) for _, secret in _secret_arguments(inner))


def remember_arguments(words: Sequence[str]) -> None:
    """From now on, mask the secrets among these arguments of a command wherever they appear."""
    _remembered.update(secret for _, secret in _secret_arguments(words))
    for word in words:
        _remembered.update(_values_in_urls(word))


def remember_parameters(params: Mapping[str, Iterable[str]]) -> None:
    """From now on, mask the secrets among the values of `--param` wherever they appear."""
    assignments = []
    for name, values in params.items():
        assignments += [f"{name}={value}" for value in values]
    remember_arguments(assignments)


def mask_arguments(words: Sequence[str]) -> list[str]:
    """Return a command's words with secrets masked. Commands that differ only in a token give the same words."""
    hidden = list(words)
    for index, secret in _secret_arguments(words):
        hidden[index] = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w=])", MASK, hidden[index])
    return [mask(word) for word in hidden]


def mask_labels(axis: Mapping[str, T]) -> dict[str, T]:
    """Return an axis of a grid with masked labels. Labels that become equal are numbered, so that ids stay distinct."""
    labelled: dict[str, T] = {}
    for number, (label, value) in enumerate(axis.items(), 1):
        hidden = mask(label)
        if hidden in labelled:
            hidden = f"{hidden}{number}"
        labelled[hidden] = value
    return labelled


def mask(text: str) -> str:
    """Return the text with secrets masked, except those that could be ordinary words."""
    return _masker().text(text)


def mask_message(text: str) -> str:
    """Return what the user's code printed or raised with secrets masked, even those that could be ordinary words."""
    return _masker().text(text, is_message=True)


def mask_file(data: bytes) -> bytes | None:
    """Return a trace or a script with secrets masked, or None for a binary file that holds a secret."""
    text = data.decode(errors="surrogateescape")
    if b"\0" in data:
        return data if mask(text) == text else None
    hidden = mask_message(text)
    if hidden != text:
        with suppress(ValueError, RecursionError):  # it is not JSON
            hidden = json.dumps(_masker().tree(json.loads(text), "log"))
    return hidden.encode(errors="surrogateescape")


def masked(record: T) -> T:
    """Return a record with secrets masked. Its structure and its numbers stay as they are."""
    return cast(T, _masker().tree(record))

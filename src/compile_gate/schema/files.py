"""Helpers that read and validate files with one clear error message, and that write files atomically."""

import dataclasses
import functools
import io
import json
import os
import re
import secrets
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator

from compile_gate.errors import GateError, UsageError
from compile_gate.schema.versions import SCHEMA_VERSION
from compile_gate.text.masking import mask
from compile_gate.text.wording import suggest

T = TypeVar("T")
MAX_SMALL_BYTES = 4 * 2**20  # config and baselines, which are a few KiB
MAX_RESULTS_BYTES = 512 * 2**20  # 10,000 cases take about a tenth of this
_MAX_KEYS = 10_000
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_VERSION_KEY = re.compile(rb'"schema_version"\s*:\s*"?([\d.]+)')
_BEFORE_JSON = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte order marks and white space
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_UNKNOWN_CHOICE = ("literal_error", "enum")
_IF_NEWER = "If a newer compile-gate wrote the file, upgrade. Otherwise correct it or delete it."


class NewerSchemaError(UsageError):
    """A file was, or may have been, written by a later release. It must not be replaced or removed."""


def read_bytes(path: Path, limit: int) -> bytes:
    """Return a file's contents. Raise `UsageError` if it cannot be read or has more than `limit` bytes."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > limit:
                data = b""
            elif size:
                data = file.read(size + 1)
            else:  # a pipe has no size
                data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    if max(size, len(data)) > limit:
        raise UsageError(f"{path}: is larger than the limit of {limit // 2**20} MiB. Is it the right file?")
    return data


def decode(data: bytes, name: str, remedy: str) -> str:
    """Return the text of a file in UTF-8 or UTF-16, with any line endings.

    Raise `UsageError` for another encoding, a Git LFS pointer or a merge conflict.
    """
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}:{line}: is neither UTF-8 nor UTF-16. Save it as UTF-8.") from None
    if text.startswith("version https://git-lfs"):
        raise UsageError(f"{name}:1: is a Git LFS pointer, not the file. Run `git lfs pull`, or take it out of LFS.")
    if "<<<<<<<" in text:
        marker = re.search(r"^<{7}", text, re.MULTILINE)
        if marker:
            line = text.count("\n", 0, marker.start()) + 1
            raise UsageError(f"{name}:{line}: has merge-conflict markers. Resolve the conflict. {remedy}")
    return text


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict. Raise if a key is repeated, or if there are too many keys."""
    if len(pairs) > _MAX_KEYS:
        raise ValueError(f"an object has more than the limit of {_MAX_KEYS:,} keys")
    table = dict(pairs)
    if len(table) != len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} stands twice")
            seen.add(key)
    return table


def _parse(data: bytes, name: str, remedy: str) -> Any:
    text = decode(data, name, remedy)
    try:
        return json.loads(text, object_pairs_hook=_dict_without_duplicates)
    except json.JSONDecodeError as error:
        is_truncated = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        problem = "is empty or cut short" if is_truncated else f"is not JSON: {error.msg}"
        raise UsageError(f"{name}:{error.lineno}:{error.colno}: {problem}. {remedy}") from None
    except RecursionError:
        raise UsageError(f"{name}: is nested too deeply. {remedy}") from None
    except ValueError as error:
        raise UsageError(f"{name}: {error}. {remedy}") from None


def _refuse_later_version(version: str, name: str) -> None:
    number = re.match(r"\d{1,9}(\.\d+)?", version)
    if number and float(number[0]) > SCHEMA_VERSION:
        raise NewerSchemaError(
            f"{name}: has schema_version {number[0]}, and this compile-gate reads up to {SCHEMA_VERSION}. "
            "Upgrade compile-gate."
        )


def parse_json(data: bytes, name: str, remedy: str) -> dict[str, Any]:
    """Return the contents of a JSON file after checking its `schema_version`. The other fields are not validated."""
    try:
        tree = _parse(data, name, remedy)
    except UsageError:
        # Check the version anyway: a newer release's file may have a merge conflict, or exceed this release's limits.
        # Dropping the null bytes lets the pattern match UTF-16.
        for version in _VERSION_KEY.findall(data.replace(b"\0", b"")):
            _refuse_later_version(version.decode(), name)
        raise
    version = tree.get("schema_version") if isinstance(tree, dict) else None
    _refuse_later_version(str(version), name)
    if version not in range(1, SCHEMA_VERSION + 1) or isinstance(version, bool):
        raise UsageError(f"{name}: schema_version: expected 1 to {SCHEMA_VERSION}, found {version!r:.40}. {remedy}")
    return typing.cast(dict[str, Any], tree)


adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _with_fail_fast(schema: Any) -> Any:
    """Return a copy of a pydantic core schema in which each collection stops at its first invalid entry."""
    if isinstance(schema, list):
        return [_with_fail_fast(part) for part in schema]
    if type(schema) is not dict:
        return schema
    copy = dict(schema)
    for key, part in schema.items():
        if key not in ("default", "metadata"):
            copy[key] = _with_fail_fast(part)
    if schema.get("type") in _COLLECTIONS:
        copy["fail_fast"] = True
    return copy


def _new_validator(kind: Any) -> TypeAdapter[Any] | SchemaValidator:
    """Return a validator for a type.

    A record's validator stops at the first invalid entry of each collection, since an error takes far more memory than
    the entry.
    """
    if not dataclasses.is_dataclass(kind):
        return adapter(kind)
    return SchemaValidator(_with_fail_fast(adapter(kind).core_schema))


_validator: Callable[[Any], TypeAdapter[Any] | SchemaValidator] = functools.cache(_new_validator)


def _fields(kind: Any) -> dict[str, Any]:
    """Return the field types of a model or a dataclass by name, looking inside unions and containers."""
    if typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind):
        return {field.name: field.type for field in dataclasses.fields(kind)}
    for part in typing.get_args(kind):
        found = _fields(part)
        if found:
            return found
    return {}


def _dotted_path(steps: tuple[int | str, ...]) -> str:
    """Return the path to a value as text, such as "cases[0].id"."""
    path = ""
    for step in steps:
        if isinstance(step, int):
            path += f"[{step}]"
        else:
            path += f".{step}"
    return path.lstrip(".")


def validate(kind: type[T], tree: object, name: str, remedy: str = "") -> T:
    """Return parsed data as a `kind`, or raise `UsageError` with the most useful problem.

    `name` is the file's name in the message, and `remedy` tells the user what to do.
    """
    try:
        return typing.cast(T, _validator(kind).validate_python(tree))
    except ValidationError as failure:
        # A misspelt key gives two errors, an unknown key and a missing one. Report the unknown key.
        errors = failure.errors()
        error = min(errors, key=lambda candidate: candidate["type"] not in _UNKNOWN_KEY)
    place = _dotted_path(error["loc"])
    if error["type"] in _UNKNOWN_KEY:
        keys = _fields(kind)
        for part in error["loc"][:-1]:
            if part in keys:
                keys = _fields(keys[str(part)])
        problem = f"unknown key.{suggest(str(error['loc'][-1]), keys)}"
    elif error["type"] == "value_error":
        problem = error["msg"].removeprefix("Value error, ") + "."
    elif error["type"] == "missing":
        problem = "is missing."
    else:
        found = mask(f"{error['input']!r:.1000}")
        problem = f"{error['msg']}, found {found:.60}."
    if place:
        problem = f"{place}: {problem}"
    message = f"{name}: {problem}"
    has_unknowns = any(candidate["type"] in (*_UNKNOWN_KEY, *_UNKNOWN_CHOICE) for candidate in errors)
    if has_unknowns and "schema_version" in _fields(kind):  # release 1.1 added fields and kept the version
        raise NewerSchemaError(f"{message} {_IF_NEWER}")
    raise UsageError(f"{message} {remedy}".rstrip())


def refuse_if_newer(path: Path, kind: type[Any]) -> None:
    """Raise if a newer release wrote the file. Call this before a file is replaced or removed."""
    if not path.is_file():
        return
    data = read_bytes(path, MAX_RESULTS_BYTES)
    try:
        if data[:64].lstrip(_BEFORE_JSON).startswith((b"{", b"<<<<<<<")):
            validate(kind, parse_json(data, str(path), ""), str(path))
    except NewerSchemaError:
        raise
    except UsageError:
        return  # the file is damaged, or the gate did not write it


def dump_json(tree: object) -> str:
    """Return JSON with sorted keys and each list of numbers on one line, so a diff has one line for each figure."""
    text = json.dumps(tree, indent=2, sort_keys=True, allow_nan=False)
    return re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: "[" + " ".join(numbers[0][1:-1].split()) + "]", text) + "\n"


def write_whole(path: Path, text: str) -> None:
    """Write a file atomically: whatever happens, it holds either its old contents or its new ones."""
    data = text.encode(errors="backslashreplace")
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        if path.exists() and not path.is_file() and not path.is_dir():  # /dev/stdout, or a pipe
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise GateError(f"{path}: cannot be written: {error.strerror}. The file is as it was.") from None

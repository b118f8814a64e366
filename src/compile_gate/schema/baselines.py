"""The baseline of one case on one runner, and the folder that holds them."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from compile_gate.errors import GateError, UsageError
from compile_gate.schema.files import (
    MAX_SMALL_BYTES,
    adapter,
    dump_json,
    parse_json,
    read_bytes,
    refuse_if_newer,
    validate,
    write_whole,
)
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.versions import SCHEMA_VERSION
from compile_gate.system.platforms import is_posix
from compile_gate.text.masking import masked

_PLAIN = re.compile(r"[a-z0-9_][a-z0-9_.,=+\[\]-]{0,79}(?<!\.)")
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?")
_REMEDY = "Restore it from git, or replace it with `compile-gate refresh`."


class Baseline(BaselineData):
    schema_version: int = SCHEMA_VERSION
    id: str
    runner: str


def facts_of(source: BaselineData) -> BaselineData:
    fields = {field.name: getattr(source, field.name) for field in dataclasses.fields(BaselineData)}
    return dataclasses.replace(BaselineData(**fields), other_ranks=tuple(map(facts_of, source.other_ranks)))


def portable(name: str) -> str:
    """A file name that is valid everywhere, and differs for different names even where letter case does not count."""
    if _PLAIN.fullmatch(name) and not _RESERVED.fullmatch(name):
        return name
    readable = re.sub(r"[^a-z0-9_,=+\[\]-]+", "_", name.lower())[:64].lstrip("-")
    return f"{readable}~{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:12]}"


def relative_path(runner: str, case_id: str) -> Path:
    suite, _, name = case_id.partition("/")
    return Path(portable(runner), portable(suite), f"{portable(name)}.json")


def _unmasked(data: bytes, name: str) -> Baseline:
    return validate(Baseline, parse_json(data, name, _REMEDY), name, _REMEDY)


def parse_baseline(data: bytes, name: str) -> Baseline:
    """Return the baseline, masked as measurements are, so that one that holds a secret still compares as equal."""
    return masked(_unmasked(data, name))


def readable_baseline(data: bytes | None) -> Baseline | None:
    """For a file that no case of the run depends on, and whose damage therefore stops nothing."""
    try:
        return None if data is None else parse_baseline(data, "")
    except UsageError:
        return None


def dump_baseline(baseline: Baseline) -> str:
    tree = adapter(Baseline).dump_python(masked(baseline), mode="json", exclude_defaults=True)
    return dump_json({**tree, "schema_version": SCHEMA_VERSION})


def _held(folder: Path) -> AbstractContextManager[None]:
    """Windows cannot lock a folder. Each file is still replaced in one step there."""
    if not is_posix():
        return nullcontext()
    from compile_gate.system.locks import folder_held

    return folder_held(folder)


@dataclasses.dataclass(frozen=True)
class Store:
    folder: Path

    def path(self, runner: str, case_id: str) -> Path:
        return self.folder / relative_path(runner, case_id)

    def read(self, runner: str, case_id: str) -> Baseline | None:
        path = self.path(runner, case_id)
        if not path.exists():
            return None
        baseline = parse_baseline(read_bytes(path, MAX_SMALL_BYTES), str(path))
        if baseline.id != case_id:
            raise UsageError(f"{path}: id: expected {case_id!r}, found {baseline.id!r}. {_REMEDY}")
        return baseline

    def holds_a_secret(self, runner: str, case_id: str) -> bool:
        """Return whether a baseline that can be read was written without masking."""
        path = self.path(runner, case_id)
        stored = _unmasked(read_bytes(path, MAX_SMALL_BYTES), str(path))
        return masked(stored) != stored

    def files(self, runner: str | None = None) -> list[str]:
        """Baseline files, relative to the folder."""
        pattern = f"{'*' if runner is None else portable(runner).replace('[', '[[]')}/*/*.json"
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern))

    def _inside(self, path: Path) -> Path:
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise UsageError(f"{path}: leads out of {self.folder}. Remove the link.")
        return path

    def write(self, baseline: Baseline) -> None:
        path = self._inside(self.path(baseline.runner, baseline.id))
        refuse_if_newer(path, Baseline)
        write_whole(path, dump_baseline(baseline))

    def remove(self, file: str) -> None:
        path = self._inside(self.folder / file)
        refuse_if_newer(path, Baseline)
        path.unlink(missing_ok=True)
        if not any(path.parent.iterdir()):
            path.parent.rmdir()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """One update at a time. It begins by clearing what a killed one left."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _held(self.folder):
                for leftover in self.folder.glob(f"*/*/.{'[0-9a-f]' * 16}.tmp"):
                    self._inside(leftover).unlink()
                yield
        except OSError as error:
            raise GateError(f"{self.folder}: cannot be updated: {error.strerror}.") from None

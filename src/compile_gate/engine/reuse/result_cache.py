"""What earlier checks found out on this runner, each thing with all that went into it.

Every `check` writes to the ledger, and only `check --changed` reads it. It also holds the device's description and
each suite's cases, so that a run in which every case is reused never imports torch.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from compile_gate.config.project import CONFIG_FILES
from compile_gate.engine.cache import digest
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.reuse.fingerprints import Fingerprints
from compile_gate.engine.revisions.git import tracked_files
from compile_gate.engine.workspace import Workspace
from compile_gate.schema.files import adapter
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.protocol import Load, Loaded, Machine
from compile_gate.schema.record import Record
from compile_gate.schema.results import CaseResult

T = TypeVar("T")
# Among the compile caches, so that the config's `cache_size` bounds it.
_ENTRIES, _SNAPSHOTS = "compiled/ledger", "compiled/ledger-files"
# A case can use these only through Python, where it is seen.
_SEEN_SUFFIXES = (".py", ".pyi", ".md", ".rst", ".txt")


class _CachedResult(Record):
    value: Any
    conditions: str  # the digest of what was asked, and of the machine
    inputs: Inputs
    state: str  # of the inputs
    other_files: str  # names the snapshot of tracked files that native code could have read unseen


def _is_complete(result: CaseResult) -> bool:
    """A failure is never reused, and nor is a result with a blind probe.

    An inconclusive time is, with its warning: timing the same code again and again invites a false alarm.
    """
    if result.verdict not in ("pass", "warn") or result.measurement is None:
        return False
    return not any(missing.blind for missing in result.measurement.missing)


class ResultCache:
    """`base` is the commit that `--against` or `--base` names."""

    def __init__(self, workspace: Workspace, baselines: Path, commit: str | None, base: str | None) -> None:
        self._workspace, self._cache, self._options = workspace, workspace.cache, workspace.options
        self._root, self._baselines, self._commit, self._base = workspace.project.root, baselines, commit, base
        self._prints = Fingerprints((workspace.cache.folder, workspace.scratch), workspace.began_ns, self._cache)
        self.is_kept = not self._options.refreshing

    @functools.cached_property
    def _other_files(self) -> dict[str, str]:
        found = {}
        for name, blob in tracked_files(self._root).items():
            path = self._root / name
            is_the_gates = name in CONFIG_FILES or path.is_relative_to(self._baselines)
            if not name.startswith(".") and not name.endswith(_SEEN_SUFFIXES) and not is_the_gates:
                found[str(path)] = blob or self._prints.of_file(str(path))
        return found

    @functools.cached_property
    def _snapshot(self) -> str:
        name = digest(self._other_files)
        if not self._cache.has(_SNAPSHOTS, name):
            self._cache.write(json.dumps(self._other_files), _SNAPSHOTS, name)
        return name

    def _entry(self, *key: object) -> _CachedResult | None:
        with suppress(ValueError):  # there is none, or it is damaged
            entry: _CachedResult = adapter(_CachedResult).validate_python(
                json.loads(self._cache.read(_ENTRIES, self._root, *key))
            )
            return entry
        return None

    def _conditions(self, asked: object) -> str:
        options, config = self._options, self._workspace.project.config
        return digest(asked, options.device, options.params, config.pythonpath, self._prints.of_the_machine)

    def _holds(self, entry: _CachedResult, asked: object, known_to_be_read: frozenset[str] = frozenset()) -> bool:
        """A tracked file that changed, and that no case is known to read, may have been read unseen by any."""
        if entry.conditions != self._conditions(asked) or entry.state != self._prints.of(entry.inputs):
            return False
        if entry.other_files == self._snapshot:
            return True
        with suppress(ValueError):
            then = json.loads(self._cache.read(_SNAPSHOTS, entry.other_files))
            return {path for path, _ in then.items() ^ self._other_files.items()} <= known_to_be_read
        return False

    def _write(self, value: object, inputs: Inputs | None, asked: object, *key: object) -> None:
        text, inputs = "", self._prints.narrowed(inputs) if inputs else None
        if inputs is not None and not inputs.unseen and not self._prints.changed_during_the_run(inputs):
            entry = _CachedResult(
                value=adapter(type(value)).dump_python(value, mode="json"),
                conditions=self._conditions(asked),
                inputs=inputs,
                state=self._prints.of(inputs),
                other_files=self._snapshot,
            )
            text = json.dumps(entry, default=vars)
        self._cache.write(text, _ENTRIES, self._root, *key)

    def _remembered(self, kind: type[T], find: Callable[[], tuple[T, Inputs | None]], *key: object) -> T:
        if self._options.changed and (entry := self._entry(*key)) and self._holds(entry, None):
            value: T = adapter(kind).validate_python(entry.value)
            return value
        value, inputs = find()
        if self.is_kept:
            self._write(value, inputs, None, *key)
        return value

    def machine(self, inspect: Callable[[], Machine]) -> Machine:
        return self._remembered(Machine, lambda: (inspect(), Inputs()), "device", self._options.device)

    def suite(self, request: Load) -> Loaded:
        def load() -> tuple[Loaded, Inputs | None]:
            loaded = self._workspace.launcher.load(request)
            # The list of cases depends on decorators and lines too, so every source counts whole.
            inputs = loaded.inputs and dataclasses.replace(loaded.inputs, ran=())
            return dataclasses.replace(loaded, inputs=None), inputs

        return self._remembered(Loaded, load, "suite", request.suite_file)

    def _asked(self, case_config: CaseConfig, result: CaseResult) -> object:
        timing = result.measurement.timing if result.measurement else None
        about_the_base = any(f.inherited or (f.check, f.severity) == ("baseline", "warn") for f in result.findings)
        used_the_base = case_config.against or about_the_base or (timing is not None and timing.base is not None)
        base = (self._base, self._workspace.project.config.build_base) if used_the_base else None
        rules = case_config.rules.model_dump()
        return (
            case_config.spec,
            rules,
            sorted(case_config.checks),
            case_config.stored,
            case_config.stored_as,
            case_config.pairing,
            base,
            self._options.cold,
        )

    def results(self, briefs: Iterable[CaseConfig], all_ids: Iterable[str], runner: str) -> dict[str, CaseResult]:
        """The earlier results that still hold, marked as reused."""
        if not self._options.changed:
            return {}
        entries = {case_id: entry for case_id in all_ids if (entry := self._entry("case", runner, case_id))}
        read = frozenset().union(*(entry.inputs.files for entry in entries.values()))
        found = {}
        for case_config in (case_config for case_config in briefs if case_config.spec.id in entries):
            entry = entries[case_config.spec.id]
            with suppress(ValueError):  # another version of the gate wrote it
                result: CaseResult = adapter(CaseResult).validate_python(entry.value)
                if self._holds(entry, self._asked(case_config, result), read):
                    found[case_config.spec.id] = result
        return found

    def keep(self, case_config: CaseConfig, result: CaseResult, inputs: Inputs | None) -> None:
        """A result that cannot be reused also removes the earlier one, so that a pass never hides a later failure."""
        if self.is_kept:
            marked = dataclasses.replace(result, reused=True, measured_on=self._commit, seconds={}, build_seconds={})
            key = ("case", case_config.runner, case_config.spec.id)
            self._write(marked, inputs if _is_complete(result) else None, self._asked(case_config, result), *key)

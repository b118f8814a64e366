"""Caches the results of earlier checks on this runner, each with a record of everything that went into it.

Every `check` and `refresh` writes to the cache, and only `--changed` reads it. It also holds the device's description
and each suite's cases, so that a run in which every case is reused never imports torch.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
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
# These are stored among the compile caches, so that the config's `cache_size` limits them too.
_ENTRIES = "compiled/ledger"
_SNAPSHOTS = "compiled/ledger-files"
# A case can read files with these suffixes only through Python, where the read is recorded.
_PYTHON_READ_SUFFIXES = (".py", ".pyi", ".md", ".rst", ".txt")


class _CachedResult(Record):
    """A cached value, with what is needed to tell whether it is still valid."""

    value: Any
    conditions: str  # the digest of what was asked, and of the machine
    inputs: Inputs
    state: str  # the fingerprint of the inputs
    other_files: str  # the key of a snapshot of the tracked files that native code could have read unrecorded


def _is_complete(result: CaseResult) -> bool:
    """Whether a result may be reused: it passed or only warned, and all of its probes worked.

    A result with an inconclusive time is reused, with its warning, because timing the same code again and again invites
    a false alarm.
    """
    if result.verdict not in ("pass", "warn") or result.measurement is None:
        return False
    return not any(missing.blind for missing in result.measurement.missing)


class ResultCache:
    """The cache of case results, suite listings and the device's description.

    `commit` is the checked-out commit, and `base` is the one that `--against` or `--base` names.
    """

    def __init__(self, workspace: Workspace, baselines: Path, commit: str | None, base: str | None) -> None:
        self._workspace = workspace
        self._cache = workspace.cache
        self._options = workspace.options
        self._root = workspace.project.root
        self._baselines = baselines
        self._commit = commit
        self._base = base
        self._fingerprints = Fingerprints((workspace.cache.folder, workspace.scratch), workspace.began_ns, self._cache)
        self._writer = ThreadPoolExecutor(1)  # the fingerprints of a suite's imports take up to two seconds
        self._writes: list[Future[None]] = []
        self.is_kept = not self._options.explaining
        self._cases = "refreshed case" if self._options.refreshing else "case"  # neither reuses the other's results

    @functools.cached_property
    def _other_files(self) -> dict[str, str]:
        """Return a fingerprint, by path, of each tracked file that native code could read without being recorded."""
        found = {}
        for name, blob in tracked_files(self._root).items():
            path = self._root / name
            is_gate_file = name in CONFIG_FILES or path.is_relative_to(self._baselines)
            if not name.startswith(".") and not name.endswith(_PYTHON_READ_SUFFIXES) and not is_gate_file:
                found[str(path)] = blob or self._fingerprints.of_file(str(path))
        return found

    @functools.cached_property
    def _snapshot(self) -> str:
        """Store `_other_files` in the cache, and return its key."""
        name = digest(self._other_files)
        if not self._cache.has(_SNAPSHOTS, name):
            self._cache.write(json.dumps(self._other_files), _SNAPSHOTS, name)
        return name

    def _entry(self, *key: object) -> _CachedResult | None:
        with suppress(ValueError):  # the entry is missing or damaged
            entry: _CachedResult = adapter(_CachedResult).validate_python(
                json.loads(self._cache.read(_ENTRIES, self._root, *key))
            )
            return entry
        return None

    def _conditions(self, asked: object) -> str:
        """Return a hash of the request, the options that affect it, and the machine."""
        options = self._options
        config = self._workspace.project.config
        return digest(asked, options.device, options.params, config.pythonpath, self._fingerprints.of_the_machine)

    def _is_valid(self, entry: _CachedResult, asked: object, known_to_be_read: frozenset[str] = frozenset()) -> bool:
        """Whether a cached entry is still valid.

        A changed file among `_other_files` invalidates the entry unless some case is known to read it, because any case
        may have read it through native code.
        """
        if entry.conditions != self._conditions(asked) or entry.state != self._fingerprints.of(entry.inputs):
            return False
        if entry.other_files == self._snapshot:
            return True
        with suppress(ValueError):
            old_files = json.loads(self._cache.read(_SNAPSHOTS, entry.other_files))
            changed_files = {path for path, _ in old_files.items() ^ self._other_files.items()}
            return changed_files <= known_to_be_read
        return False

    def _write(self, value: object, inputs: Inputs | None, asked: object, *key: object) -> None:
        """Store a value with its inputs. Clear the entry instead if they are not fully known, or changed mid-run."""
        text = ""
        if inputs:
            inputs = self._fingerprints.narrowed(inputs)
        if inputs is not None and not inputs.unseen and not self._fingerprints.changed_during_the_run(inputs):
            entry = _CachedResult(
                value=adapter(type(value)).dump_python(value, mode="json"),
                conditions=self._conditions(asked),
                inputs=inputs,
                state=self._fingerprints.of(inputs),
                other_files=self._snapshot,
            )
            text = json.dumps(entry, default=vars)
        self._cache.write(text, _ENTRIES, self._root, *key)

    def _cached(self, kind: type[T], find: Callable[[], tuple[T, Inputs | None]], *key: object) -> T:
        """Return the cached value if `--changed` is set and it is still valid. Otherwise call `find` and cache that."""
        if self._options.changed:
            entry = self._entry(*key)
            if entry and self._is_valid(entry, None):
                cached: T = adapter(kind).validate_python(entry.value)
                return cached
        value, inputs = find()
        if self.is_kept:
            self._writes.append(self._writer.submit(self._write, value, inputs, None, *key))
        return value

    def close(self) -> None:
        """Wait for the entries that are being written while the cases start."""
        self._writer.shutdown()
        for write in self._writes:
            write.result()

    def machine(self, inspect: Callable[[], Machine]) -> Machine:
        """Return the device's description, from the cache or else from `inspect`."""
        return self._cached(Machine, lambda: (inspect(), Inputs()), "device", self._options.device)

    def suite(self, request: Load) -> Loaded:
        """Return a suite's cases, from the cache or else by importing the suite."""

        def load() -> tuple[Loaded, Inputs | None]:
            loaded = self._workspace.launcher.load(request)
            # The list of cases also depends on decorators and line numbers, so any edit to any source counts.
            inputs = None
            if loaded.inputs:
                inputs = dataclasses.replace(loaded.inputs, ran=())
            return dataclasses.replace(loaded, inputs=None), inputs

        return self._cached(Loaded, load, "suite", request.suite_file)

    def _settings_of(self, case_config: CaseConfig, result: CaseResult) -> object:
        """Return the settings that a case's result depends on. The base commit is included only if it was used."""
        timing = result.measurement.timing if result.measurement else None
        about_the_base = any(
            finding.inherited or (finding.check, finding.severity) == ("baseline", "warn")
            for finding in result.findings
        )
        used_the_base = case_config.against or about_the_base or (timing is not None and timing.base is not None)
        base = None
        if used_the_base:
            base = (self._base, self._workspace.project.config.build_base)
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
            case_config.plugins,
        )

    def results(self, case_configs: Iterable[CaseConfig], all_ids: Iterable[str], runner: str) -> dict[str, CaseResult]:
        """Return the earlier results that are still valid for these cases, by id and marked as reused."""
        if not self._options.changed:
            return {}
        entries = {}
        for case_id in all_ids:
            entry = self._entry(self._cases, runner, case_id)
            if entry:
                entries[case_id] = entry
        read = frozenset().union(*(entry.inputs.files for entry in entries.values()))
        found = {}
        for case_config in case_configs:
            entry = entries.get(case_config.spec.id)
            if entry is None:
                continue
            with suppress(ValueError):  # another version of the gate wrote it
                result: CaseResult = adapter(CaseResult).validate_python(entry.value)
                if self._is_valid(entry, self._settings_of(case_config, result), read):
                    found[case_config.spec.id] = result
        return found

    def keep(self, case_config: CaseConfig, result: CaseResult, inputs: Inputs | None) -> None:
        """Store a case's result for later runs.

        A result that cannot be reused clears the earlier one, so that an old pass never hides a later failure.
        """
        if self.is_kept:
            marked = dataclasses.replace(result, reused=True, measured_on=self._commit, seconds={}, build_seconds={})
            key = (self._cases, case_config.runner, case_config.spec.id)
            if not _is_complete(result):
                inputs = None
            self._write(marked, inputs, self._settings_of(case_config, result), *key)

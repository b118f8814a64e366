"""The base revision of a run: its cases, its baselines, and what the working tree loosened since."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from compile_gate.engine.revisions.git import Commit
from compile_gate.engine.workers.process import WorkerError
from compile_gate.engine.workspace import Workspace
from compile_gate.judge import review
from compile_gate.records.baselines import Baseline, Store, parse_baseline
from compile_gate.records.cases import CaseSpec
from compile_gate.records.config import Config
from compile_gate.records.errors import UsageError
from compile_gate.records.project import CONFIG_FILES, parse_config
from compile_gate.records.protocol import Load, Tree
from compile_gate.records.results import Loosened


def _readable(data: bytes | None) -> Baseline | None:
    try:
        return None if data is None else parse_baseline(data, "")
    except UsageError:
        return None


class BaseRevision:
    def __init__(self, workspace: Workspace, revision: Commit, store: Store) -> None:
        self._workspace, self.revision, self._store = workspace, revision, store
        self._stored = revision.files(store.folder)
        self._top = workspace.scratch / "base"
        self._root = self._top / workspace.project.root.relative_to(revision.top)
        self._lock = threading.Lock()
        self._suites: dict[str, dict[str, CaseSpec] | WorkerError] = {}

    def same_baseline(self, runner: str, case_id: str, baseline: Baseline | None) -> bool:
        """Whether the base has this baseline. If not, the change accepts new figures, and is judged against those."""
        return baseline is None or _readable(self._stored.get(self._store.path(runner, case_id).resolve())) == baseline

    def _request(self, suite_file: str) -> Load:
        pythonpath = self._workspace.project.config.pythonpath
        tree = Tree(root=str(self._root), pythonpath=pythonpath, top=str(self._top), instead_of=str(self.revision.top))
        return Load(tree=tree, suite_file=suite_file, params=self._workspace.options.params)

    def find(self, spec: CaseSpec) -> Load | None:
        """How to load the case in this revision, if it has it. The revision is checked out when first needed."""
        with self._lock:
            if not self._top.exists():
                self.revision.check_out(self._top)
            file = self._root / spec.suite_file
            if not file.exists() and (moved := next(self._root.rglob(file.name), None)):
                file = moved
            if not file.exists():
                return None
            request = self._request(str(file.relative_to(self._root)))
            if request.suite_file not in self._suites:
                try:
                    self._suites[request.suite_file] = {
                        case.id: case for case in self._workspace.launcher.load(request).cases
                    }
                except WorkerError as error:
                    self._suites[request.suite_file] = error
        if isinstance(cases := self._suites[request.suite_file], WorkerError):
            raise cases
        return request if spec.id in cases and cases[spec.id].eager_only == spec.eager_only else None

    def _config(self) -> Config:
        for path in (self._workspace.project.root / name for name in CONFIG_FILES):
            try:
                if (data := self.revision.files(path).get(path)) is not None and (
                    config := parse_config(data, path.name)
                ):
                    return config
            except UsageError:
                continue
        return Config()

    def loosened(self, runner: str, ids: Sequence[str]) -> Iterator[Loosened]:
        """This covers the baselines of every runner, because there may be no run on the others."""
        ids_by_runner = {runner: set(ids)}
        for path, data in self._stored.items():
            if path.suffix == ".json" and (old := _readable(data)):
                ids_by_runner.setdefault(old.runner, set()).add(old.id)
                if (now := _bytes(path)) != data:
                    yield from review.baselines(old, _readable(now))
        ordered = {name: sorted(found) for name, found in ids_by_runner.items()}
        yield from review.rules(self._config(), self._workspace.project.config, ordered)


def _bytes(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None

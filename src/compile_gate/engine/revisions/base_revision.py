"""The base revision of a run: its files, its cases and its baselines."""

import itertools
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

from compile_gate.config.project import CONFIG_FILES, Project, find_suites, parse_config
from compile_gate.config.settings import Config
from compile_gate.engine.revisions import products
from compile_gate.engine.revisions.git import Commit
from compile_gate.engine.revisions.layout import Checkout
from compile_gate.engine.workers.process import WorkerError
from compile_gate.engine.workspace import Workspace
from compile_gate.errors import GateError, UsageError
from compile_gate.schema.baselines import Baseline, Store, readable_baseline
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.protocol import Load, WorkerFailure
from compile_gate.schema.trees import Tree
from compile_gate.system.isolation import isolated_command

T = TypeVar("T")


class BaseRevision:
    """Another commit of the project, which is checked out and built when it is first needed.

    Anything that keeps it from running is raised as a `WorkerError`.
    """

    def __init__(self, workspace: Workspace, revision: Commit, store: Store, folder: str = "base") -> None:
        self._workspace = workspace
        self.revision = revision
        self._store = store
        self._layout = Checkout(workspace.scratch / folder, (workspace.scratch, workspace.cache.folder))
        self._isolation: str | None = None
        self._root = self._layout.folder / workspace.project.root.relative_to(revision.top)
        self._lock = threading.RLock()
        self._outcomes: dict[str, Any] = {}
        self.baseline_files = {
            path: data for path, data in revision.files(store.folder).items() if path.suffix == ".json"
        }

    def baseline(self, runner: str, case_id: str) -> Baseline | None:
        return readable_baseline(self.baseline_files.get(self._store.path(runner, case_id).resolve()))

    @property
    def config(self) -> Config:
        return self._project.config

    @cached_property
    def _project(self) -> Project:
        """Return the project as this revision configures it, or with defaults if it has no valid config."""
        if self._workspace.options.command:  # both revisions run the command that was given
            return Project(self._root, self._workspace.project.config)
        for name in CONFIG_FILES:
            path = self._workspace.project.root / name
            try:
                data = self.revision.files(path).get(path)
                if data is None:
                    continue
                config = parse_config(data, path.name)
                if config:
                    return Project(self._root, config, self._root / path.name)
            except UsageError:
                continue
        return Project(self._root, Config())

    @cached_property
    def changed_files(self) -> dict[Path, str]:
        """Return the files that differ in the working tree, except baselines, each with git's status letter."""
        baselines = self._store.folder.resolve()
        changed = self.revision.changed_files()
        return {path: letter for path, letter in changed.items() if not path.is_relative_to(baselines)}

    def _once(self, name: str, work: Callable[[], T]) -> T:
        """Run `work` once for each `name`, and return its result or raise its error on every call.

        Failures are remembered too, so that half-finished work is never mistaken for finished work.
        """
        with self._lock:
            if name not in self._outcomes:
                try:
                    self._outcomes[name] = work()
                except WorkerError as error:
                    self._outcomes[name] = error
                except (GateError, OSError) as error:
                    failure = WorkerFailure(kind="error", message=str(error))
                    self._outcomes[name] = WorkerError(failure, "laying out the base revision", "")
        outcome = self._outcomes[name]
        if isinstance(outcome, WorkerError):
            raise outcome
        return cast(T, outcome)

    def _lay_out(self) -> None:
        """Check out the revision, run `build_base`, give it the working tree's ignored files, and isolate it."""
        workspace = self._workspace
        config = self._workspace.project.config
        with workspace.heartbeat.watched(lambda: "laying out and building the base revision"):
            self._layout.check_out(self.revision)
            # Build before sharing ignored files, or the build would mistake the working tree's outputs for its own.
            if config.build_base and self._root.is_dir():
                command = isolated_command(self._layout.isolate(), config.build_base)
                products.build(command, self._root, config.timeout / 1e6, workspace.stop)
            self._layout.share_ignored_files()
            self._isolation = self._layout.isolate()

    def _request(self, suite_file: str) -> Load:
        pythonpath = self._workspace.project.config.pythonpath
        top = str(self._layout.folder)
        instead_of = str(self.revision.top)
        tree = Tree(
            root=str(self._root), pythonpath=pythonpath, top=top, instead_of=instead_of, isolation=self._isolation
        )
        params = self._workspace.options.params
        commands = self._project.commands(suite_file)
        return Load(tree=tree, suite_file=suite_file, params=params, watch_inputs=True, commands=commands)

    def _is_in_ignored_folder(self, path: Path) -> bool:
        """Whether a path lies in a folder that came from the working tree, such as `build/`."""
        return not set(self._layout.mirror.folders.values()).isdisjoint(path.parents)

    def suites(self) -> list[str]:
        """Return the suite files that this revision's config names, and the config itself if it has commands."""
        self._once("", self._lay_out)
        configured = [self._root / path for path in self.config.paths]
        paths = [path for path in configured if path.exists()]
        files = []
        if paths:
            suites = find_suites(self._project, paths)
            files = [suite for suite in suites if not self._is_in_ignored_folder(self._root / suite)]
        if self.config.commands:
            files.append(self._project.commands_file)
        return files

    def cases_in(self, suite_file: str) -> dict[str, CaseSpec]:
        self._once("", self._lay_out)
        loaded = self._once(suite_file, lambda: self._workspace.launcher.load(self._request(suite_file)))
        return {case.id: case for case in loaded.cases}

    def _file_of(self, case_id: str, beside: str) -> str | None:
        """Return the file that would declare the case in this revision, or None.

        A suite is looked for first in the same folder as the file `beside`, and then anywhere in the project.
        """
        if any(spec.id == case_id for spec in self._project.commands(self._project.commands_file)):
            return self._project.commands_file
        name = f"gate_{case_id.partition('/')[0]}.py"
        elsewhere = itertools.filterfalse(self._is_in_ignored_folder, self._root.rglob("gate_*.py"))
        for path in itertools.chain([(self._root / beside).with_name(name)], elsewhere):
            if path.name == name and path.is_file():
                return str(path.relative_to(self._root))
        return None

    def find(self, ids: Sequence[str], suite_file: str) -> tuple[Load, CaseSpec] | None:
        """Return the load request and the spec for the first of these ids that this revision has, or None.

        `suite_file` is the case's suite in the working tree.
        """
        self._once("", self._lay_out)
        for case_id in ids:
            file = self._file_of(case_id, suite_file)
            if not file:
                continue
            spec = self.cases_in(file).get(case_id)
            if spec:
                return self._request(file), spec
        return None

    def doubt(self, inputs: Inputs) -> str:
        """Return why a worker that read `inputs` may not have run this revision's own code and data, or `""`."""
        return products.doubt(self._layout, self.revision.top, self.changed_files, inputs)

    def hint(self) -> str:
        """Return a sentence about missing files that may explain why a case raises here, or an empty string."""
        count = len(self._layout.lacking)
        if count:
            return f" For {count} of its files in Git LFS, this clone has only the pointer."
        if self._isolation and self._layout.mirror.withheld:
            return f" {products.withheld(self._layout.mirror.withheld, self._layout)}"
        return ""

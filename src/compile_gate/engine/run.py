"""A whole run, from options to results."""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from compile_gate.engine import selftest
from compile_gate.engine.cache import digest
from compile_gate.engine.cases.builds import Site
from compile_gate.engine.cases.case_run import CaseRun, CrowdedError
from compile_gate.engine.discovery import Catalogue, discover, elsewhere
from compile_gate.engine.options import Options
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.revisions.git import Commit, head_commit
from compile_gate.engine.timing.turns import Turns
from compile_gate.engine.workers import device
from compile_gate.engine.workers.process import Cancelled, WorkerError
from compile_gate.engine.workspace import Workspace, in_parallel, open_workspace
from compile_gate.records.baselines import Baseline, Store, relative_path
from compile_gate.records.errors import GateError, UsageError
from compile_gate.records.files import NewerSchemaError
from compile_gate.records.project import Project, find_suites
from compile_gate.records.protocol import Load, Machine
from compile_gate.records.results import CaseResult, Failure, Finding, Results, verdict_of
from compile_gate.records.versions import VERSION
from compile_gate.records.wording import quote


class Progress(Protocol):
    def say(self, text: str) -> None: ...
    def expect(self, cases: int) -> None: ...
    def started(self, case_id: str) -> None: ...
    def finished(self, result: CaseResult) -> None: ...


def store_of(project: Project, options: Options) -> Store:
    return Store((options.baselines or project.root / project.config.baselines).absolute())


def suites_of(project: Project, options: Options) -> list[str]:
    if not (suites := find_suites(project, options.paths)):
        places = ", ".join(map(str, options.paths)) or str(project.root)
        raise UsageError(f"There is no suite, a file named gate_*.py, in {places}. `compile-gate init` writes one.")
    return suites


def site_of(workspace: Workspace, machine: Machine, cases: int) -> Site:
    runner = workspace.options.runner or device.runner_key(machine)
    return Site(workspace, machine, runner, Turns(machine, workspace.stop), max(1, min(workspace.jobs, cases)))


class _Run:
    def __init__(self, workspace: Workspace, revision: Commit | None, progress: Progress) -> None:
        self._workspace, self._options, self._progress = workspace, workspace.options, progress
        self._store = store_of(workspace.project, workspace.options)
        self._base = BaseRevision(workspace, revision, self._store) if revision else None
        self._done: dict[str, CaseResult] = {}
        self._order: Sequence[str] = ()
        self._usage_error: UsageError | None = None
        self.artifacts = self._artifacts()
        self.results = Results(
            verdict="pass",
            cases=(),
            commit=head_commit(workspace.project.root),
            against=revision.commit if revision and workspace.options.against else None,
            shard=workspace.options.shard,
            options=workspace.options.to_repeat(),
            gate_version=VERSION,
        )

    def _add(self, **more: Sequence[object]) -> None:
        grown = {name: (*(getattr(self.results, name) or ()), *items) for name, items in more.items()}
        self.results = dataclasses.replace(self.results, **grown)  # type: ignore[arg-type]

    def _guard_against_a_lost_gpu(self, site: Site) -> None:
        if self._options.device != "auto" or site.machine.device != "cpu":
            return
        for_gpus = any(file.startswith("cuda") for file in self._store.files())
        sign = device.sign_of_a_gpu() or (f"the runner is {site.runner}" if site.runner.startswith("cuda") else None)
        if not sign and for_gpus and not self._store.files(site.runner):
            sign = "all baselines are for other runners, some of them GPUs"
        if sign:
            raise GateError(
                f"torch sees no GPU, but {sign}. Repair the runner, or pass `--device cpu` if that is meant."
            )
        if for_gpus:
            self._add(notes=["There is no GPU here, so the baselines for GPUs were not checked."])

    def _stored(self, runner: str, case_id: str) -> Baseline | None:
        try:
            return self._store.read(runner, case_id)
        except UsageError as error:
            if isinstance(error, NewerSchemaError) or not self._options.refreshing:
                raise
            return None

    def _upkeep(self, catalogue: Catalogue, runner: str) -> Iterator[Finding]:
        if catalogue.whole:
            owned = {relative_path(runner, case_id).as_posix() for case_id in catalogue.cases}
            self._add(orphans=[file for file in self._store.files(runner) if file not in owned])
        if self.results.orphans and "baseline" in self._options.checks & self._workspace.project.config.rules.active():
            files = self.results.orphans
            yield Finding(
                check="baseline",
                severity="warn",
                message=f"{len(files)} {'baseline has' if len(files) == 1 else 'baselines have'} no case any more.",
                details=tuple(map(quote, files[:10])),
                fix="Remove them with `compile-gate refresh --prune`.",
            )
        if (
            self._base
            and self._options.against
            and (files_changed := list(self._base.revision.changed_dependency_files()))
        ):
            message = (
                f"Dependency files changed ({', '.join(map(quote, files_changed))}), but both revisions ran with the "
                "packages installed now, so their effect is not seen."
            )
            yield Finding(check="baseline", severity="warn", message=message)

    def _self_test(self, site: Site) -> bool:
        if selftest.proven(site):
            return True
        self._progress.say("Testing the probes, once for this version of torch")
        blind = [
            proof
            for proof in selftest.prove(dataclasses.replace(site, parallel=self._workspace.jobs), quick=True)
            if proof.problem
        ]
        blind = [proof for proof in blind if proof.check in self._options.checks]
        advice = "Run `compile-gate doctor`, or leave the check out with `--skip`."
        messages = (f"The probe of `{proof.check}` is blind here: {proof.problem}. {advice}" for proof in blind)
        self._add(errors=[Failure(phase="self-test", message=message) for message in messages])
        return not blind

    def _artifacts(self) -> Path | None:
        if self._options.artifacts:
            return self._options.artifacts.absolute()
        if self._options.refreshing:
            return None
        # Only the last runs' are kept, so that the folder stays small.
        home = self._workspace.cache.folder / "artifacts"
        with suppress(OSError):
            for old in sorted(home.iterdir(), key=lambda path: path.stat().st_mtime)[:-10]:
                shutil.rmtree(old, ignore_errors=True)
        return home / digest(self._workspace.project.root)

    def _one(self, run: CaseRun, alone: bool) -> CaseRun | None:
        """Run a case, or return it to be tried alone."""
        if self._workspace.stop.is_set():
            return None
        self._progress.started(run.spec.id)
        try:
            self._done[run.spec.id] = run.run(alone)
        except CrowdedError:
            return run
        except UsageError as error:
            self._usage_error = error
            self._workspace.stop.set()
        except Cancelled:
            pass
        else:
            self._progress.finished(self._done[run.spec.id])
        return None

    def measure(self, suites: Sequence[str]) -> None:
        workspace = self._workspace
        with ThreadPoolExecutor(1) as pool:
            inspected = pool.submit(device.inspect, workspace.launcher, self._options.device)
            catalogue = discover(workspace, suites)
        site = site_of(workspace, inspected.result(), len(catalogue.mine))
        self._order = catalogue.mine
        self._add(runners=[site.runner], errors=catalogue.errors)
        self._guard_against_a_lost_gpu(site)
        rules = workspace.project.config.rules_for(list(catalogue.cases), site.runner)
        runs = [
            CaseRun(
                site,
                spec := catalogue.cases[case_id],
                Load(tree=catalogue.tree, suite_file=spec.suite_file, params=self._options.params),
                rules[case_id],
                self._stored(site.runner, case_id),
                self._base,
                len(catalogue.selected),
                self.artifacts,
            )
            for case_id in catalogue.mine
        ]
        self._add(findings=list(self._upkeep(catalogue, site.runner)))
        if self._base:
            self._add(loosened=list(self._base.loosened(site.runner, list(catalogue.cases))))
        if not all(elsewhere(run.spec, site.machine) for run in runs) and not self._self_test(site):
            return
        self._progress.expect(len(runs))
        crowded = in_parallel(
            lambda run: self._one(run, False), [r for r in runs if not r.spec.exclusive], site.parallel
        )
        for run in (*filter(None, crowded), *(run for run in runs if run.spec.exclusive)):
            run.site = dataclasses.replace(site, parallel=1)
            self._one(run, True)
        if self._usage_error:
            raise self._usage_error

    def fail(self, failure: Failure) -> None:
        self._add(errors=[failure])

    def conclude(self) -> Results:
        cases = tuple(self._done[case_id] for case_id in self._order if case_id in self._done)
        complete = len(cases) == len(self._order) and bool(self.results.runners)
        if self._workspace.stop.is_set() and not complete:
            self._add(
                errors=[Failure(phase="run", message=f"The run was stopped with {len(cases)} of its cases finished.")]
            )
        if any(case.artifacts for case in cases):
            self._progress.say(f"Logs and traces of the cases that failed are in {self.artifacts}")
        verdict = verdict_of(self.results.findings, self.results.errors, (case.verdict for case in cases))
        return dataclasses.replace(self.results, cases=cases, verdict=verdict, complete=complete)


def run(project: Project, options: Options, progress: Progress) -> Results:
    """Wrong usage raises. Whatever else goes wrong is in the results, so that it can be reported."""
    suites = suites_of(project, options)
    ref = options.against or options.base
    revision = Commit.find(project.root, ref) if ref else None
    with open_workspace(project, options) as workspace:
        current = _Run(workspace, revision, progress)
        try:
            current.measure(suites)
        except Cancelled:
            pass
        except UsageError:
            raise
        except (GateError, OSError, WorkerError) as error:
            failure = error.failure if isinstance(error, WorkerError) else Failure(phase="run", message=str(error))
            current.fail(failure)
        return current.conclude()

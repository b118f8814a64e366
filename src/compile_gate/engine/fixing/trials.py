"""Measures cases on copies of the project: with the gate's checks, and in pairs of two copies."""

import dataclasses
import tempfile
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.commands.runs import Runs
from compile_gate.engine.pairs import BuildPair, OtherVersion, fits_twice
from compile_gate.engine.regions import selection
from compile_gate.engine.regions.backend import RegionBackend
from compile_gate.engine.regions.run_regions import with_regions
from compile_gate.engine.regions.script import ReplayedScript
from compile_gate.engine.regions.script_pair import ScriptPair
from compile_gate.engine.run_in_workers import run_in_workers
from compile_gate.engine.session import MeasuringSession
from compile_gate.engine.timing.case_lock import CaseLock
from compile_gate.engine.worker_backend import WorkerBackend
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.cases import CaseSpec, CommandSpec
from compile_gate.schema.commands import ReplayRequest, RunCommand
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.protocol import Load
from compile_gate.schema.results import RIGHT, CaseResult
from compile_gate.schema.trees import Tree
from compile_gate.schema.variants import EAGER

_ENDLESS_CALLS = 10**12


@dataclass(frozen=True)
class CaseRun:
    """The results of a case and then of its regions, on one copy. `inputs` has paths in the working tree."""

    spec: CaseSpec
    results: Sequence[CaseResult]
    regions: dict[str, CaseSpec]  # by name
    inputs: Inputs | None

    @property
    def own(self) -> CaseResult:
        return self.results[0]

    def region_hashes(self) -> dict[str, str]:
        listed = selection.regions_by_rank(self.own.measurement)
        return {name: selection.first_of(ranks).graph_hash for name, ranks in listed.items()}


def _load(session: MeasuringSession, spec: CaseSpec, tree: Tree) -> Load:
    return dataclasses.replace(session.catalogue.loads[spec.suite_file], tree=tree, watch_inputs=True)


def _in_the_working_tree(inputs: Inputs, tree: Tree) -> Inputs:
    """Return the project's modules and functions that ran, with their paths outside the copy."""
    assert tree.top and tree.instead_of
    top, working_tree = tree.top, tree.instead_of

    def outside(file: str) -> str:
        return str(Path(file.replace(top, working_tree, 1)).resolve())

    sources = tuple(outside(file) for file in (*inputs.sources, *inputs.files) if file.endswith(".py"))
    return Inputs(sources=sources, ran=tuple((outside(file), line) for file, line in inputs.ran))


def run_checks(
    session: MeasuringSession,
    spec: CaseSpec,
    tree: Tree,
    checks: frozenset[str],
    *,
    before: CaseRun | None = None,
    locating: bool = False,
) -> CaseRun:
    """Run the gate's checks on a copy, with `before` as the baseline. With `locating`, trace faults to their lines."""
    runner = session.runner
    earlier = {result.id: result.measurement for result in before.results} if before else {}
    regions = {}

    def configure(case: CaseSpec) -> CaseConfig:
        if case.is_region:
            regions[case.id.removeprefix(f"{spec.id}/")] = case
        case_config = session.case_config(case, checks)
        measurement = earlier.get(case.id)
        if measurement is None:
            return case_config
        return dataclasses.replace(case_config, stored=facts_of(measurement), refreshing=False)

    artifacts = Path(tempfile.mkdtemp(dir=runner.workspace.scratch)) if locating else None
    case_config, load = configure(spec), _load(session, spec, tree)
    result, inputs = run_in_workers(runner, case_config, load, artifacts=artifacts)
    results = with_regions(runner, case_config, load, result, configure, artifacts=artifacts)
    return CaseRun(spec, results, regions, inputs and _in_the_working_tree(inputs, tree))


def only_up_to_its_regions(run: CaseRun) -> CaseSpec:
    """Return the case, changed so that a script stops right after the calls that are compared, before it can save.

    A suite's case, a server and a pytest run are returned as they are.
    """
    command = run.spec.command
    listed = [selection.first_of(ranks) for ranks in selection.regions_by_rank(run.own.measurement).values()]
    if not command or not listed or command.ready or any(region.test for region in listed):
        return run.spec
    calls = 1 + max(region.call for region in listed)
    return dataclasses.replace(run.spec, command=dataclasses.replace(command, calls=calls))


def run_compiled_only(session: MeasuringSession, spec: CaseSpec, tree: Tree) -> CaseResult:
    """Make the compiled calls of a case on a copy, and compare nothing."""
    case_config = dataclasses.replace(session.case_config(spec, frozenset({"graph_breaks"})), with_eager=False)
    return run_in_workers(session.runner, case_config, _load(session, spec, tree))[0]


class _EagerRuns(Runs):
    """Runs a command eagerly up to its regions, so that two versions of it arrive there with the same weights."""

    def replay_request(self, command: CommandSpec, tree: Tree, replay: ReplayRequest) -> RunCommand:
        request = super().replay_request(command, tree, replay)
        # An eager run watches the compiled callables only if it counts their calls.
        return dataclasses.replace(request, variant=EAGER, calls=request.calls or _ENDLESS_CALLS)


def _region_pairs(
    session: MeasuringSession,
    run: CaseRun,
    names: Collection[str],
    trees: tuple[Tree, Tree],
    make_runs: Callable[..., Runs],
) -> Iterator[BuildPair]:
    """Yield a pair for each of these regions of a command. Both versions pause at the same call."""
    runner, command = session.runner, run.spec.command
    assert command
    listed = selection.regions_by_rank(run.own.measurement)
    regions = {name: selection.to_replay(ranks) for name, ranks in listed.items() if name in names}
    memory = run.own.measurement.memory if run.own.measurement else None
    memory_share = memory.peak_bytes / runner.admission.capacity_bytes if memory else 1.0
    with ExitStack() as undo:
        temporary = tempfile.TemporaryDirectory(dir=runner.workspace.scratch, ignore_cleanup_errors=True)
        folder = Path(undo.enter_context(temporary))
        lock = CaseLock(runner.device_lock, len(runner.machine.gpus))
        runs = make_runs(runner, session.case_config(run.spec, RIGHT), folder, lock)
        undo.enter_context(runner.workspace.heartbeat.watched(runs.activity, runs.is_waiting))
        ours, theirs = (ReplayedScript(runner.workspace, runs, command, tree, regions) for tree in trees)
        undo.enter_context(runner.admission.alone(run.spec.id))
        scripts = undo.enter_context(closing(ScriptPair(ours, lambda: theirs, memory_share)))
        if command.ready or any(len(region.ranks) > 1 for region in regions.values()):
            scripts.side_by_side = False  # both versions would want the same port
        for name in regions:
            case_config = session.case_config(run.regions[name], RIGHT)
            backend = RegionBackend(runner, case_config, scripts, name, Path(tempfile.mkdtemp(dir=folder)))
            yield BuildPair(backend, case_config, side_by_side=scripts.side_by_side)
            scripts.forget(name)


def build_pairs(
    session: MeasuringSession, run: CaseRun, regions: Collection[str], ours: Tree, theirs: Tree, *, eager: bool
) -> Generator[BuildPair, None, None]:
    """Yield the pair of a case on two copies, or for a command the pairs of these regions.

    Close the iterator to stop their processes.
    """
    spec = run.spec
    if spec.command:
        yield from _region_pairs(session, run, regions, (ours, theirs), _EagerRuns if eager else Runs)
        return
    case_config = session.case_config(spec, RIGHT)
    other = OtherVersion(_load(session, spec, theirs), spec)
    backend = WorkerBackend(session.runner, case_config, _load(session, spec, ours), other, traced=False)
    with backend.in_use():
        yield BuildPair(backend, case_config, side_by_side=fits_twice(case_config))

"""Lists a project's cases and tests the machine, for `list` and `doctor`. Measures none of the project's cases."""

from collections.abc import Iterator
from dataclasses import dataclass

from compile_gate.config.checks import Rules
from compile_gate.config.project import Project
from compile_gate.engine import selftest
from compile_gate.engine.discovery import discover, elsewhere, unmet, with_shard
from compile_gate.engine.options import Options
from compile_gate.engine.run import suites_of
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers import device
from compile_gate.engine.workers.process import Cancelled, WorkerError
from compile_gate.engine.workspace import open_workspace
from compile_gate.errors import GateError
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.protocol import Machine
from compile_gate.schema.results import Failure, Finding


@dataclass(frozen=True)
class Listed:
    """One case as `compile-gate list` shows it. `skipped` is the reason why it would not run here, if any."""

    spec: CaseSpec
    rules: Rules
    has_baseline: bool
    skipped: str | None


@dataclass(frozen=True)
class Listing:
    """The output of `compile-gate list`: the selected cases, and any problems in discovering them."""

    runner: str
    cases: list[Listed]
    errors: tuple[Failure, ...]
    findings: tuple[Finding, ...]


def list_cases(project: Project, options: Options) -> Listing:
    suites = suites_of(project, options)
    try:
        with open_workspace(project, options) as workspace:
            catalogue = discover(workspace, suites)
            machine = device.inspect(workspace.launcher, options.device)
    except Cancelled:
        raise GateError("Stopped.") from None
    runner = options.runner or device.runner_key(machine)
    catalogue, _ = with_shard(workspace, catalogue, runner)
    store = options.store(project)
    rules = project.config.rules_for(list(catalogue.cases), runner)
    cases = []
    for case_id in catalogue.in_shard:
        spec = catalogue.cases[case_id]
        has_baseline = store.path(runner, spec.id).exists()
        skipped = elsewhere(spec, machine) or unmet(spec)
        cases.append(Listed(spec, rules[spec.id], has_baseline, skipped))
    return Listing(runner, cases, catalogue.errors, catalogue.findings)


def _missing_gpu(machine: Machine, options: Options) -> str | None:
    """Return a message if `--device auto` chose the CPU although this machine seems to have a GPU."""
    if options.device != "auto" or machine.device != "cpu":
        return None
    sign = device.sign_of_a_gpu()
    if not sign:
        return None
    return f"torch sees no GPU, but {sign}"


def examine(project: Project, options: Options) -> Iterator[tuple[str, str | None]]:
    """Test the device, the toolchain, the hooks and the probes. Yield each test's label, and its problem or None."""
    try:
        with open_workspace(project, options) as workspace:
            machine = device.inspect(workspace.launcher, options.device, toolchain=True)
            assert machine.environment
            runner = Runner.of(workspace, machine, workspace.jobs)
            yield f"device: {machine.environment.device}, runner {runner.key}", _missing_gpu(machine, options)
            versions = ", ".join(f"{name} {version}" for name, version in machine.environment.software().items())
            yield f"toolchain: {versions}", " ".join(machine.problems) or None
            yield "hooks into torch", "; ".join(machine.failed_hooks.values()) or None
            if project.config.plugins:
                yield f"plugins: {', '.join(project.config.plugins)}", " ".join(workspace.plugins.problems) or None
            for proof in selftest.prove(runner, quick=bool(machine.problems)):
                yield f"probe of {proof.check} ({proof.canary})", proof.problem
    except Cancelled:
        raise GateError("Stopped.") from None
    except WorkerError as error:
        raise GateError(f"The self-test could not start: {error}") from None

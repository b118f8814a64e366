"""Lists a project's cases and tests the machine, for `list` and `doctor`. Measures none of the project's cases."""

from collections.abc import Iterator
from dataclasses import dataclass

from compile_gate.config.checks import Rules
from compile_gate.config.project import Project
from compile_gate.engine import selftest
from compile_gate.engine.discovery import discover, elsewhere, unmet
from compile_gate.engine.options import Options
from compile_gate.engine.run import suites_of
from compile_gate.engine.runner import Runner
from compile_gate.engine.workers import device
from compile_gate.engine.workers.process import Cancelled, WorkerError
from compile_gate.engine.workspace import open_workspace
from compile_gate.errors import GateError
from compile_gate.schema.cases import CaseSpec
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
    runner, store = options.runner or device.runner_key(machine), options.store(project)
    rules = project.config.rules_for(list(catalogue.cases), runner)
    specs = (catalogue.cases[case_id] for case_id in catalogue.mine)
    cases = [
        Listed(spec, rules[spec.id], store.path(runner, spec.id).exists(), elsewhere(spec, machine) or unmet(spec))
        for spec in specs
    ]
    return Listing(runner, cases, catalogue.errors, catalogue.findings)


def examine(project: Project, options: Options) -> Iterator[tuple[str, str | None]]:
    """Test the device, the toolchain, the hooks and the probes. Yield each test's label, and its problem or None."""
    try:
        with open_workspace(project, options) as workspace:
            machine = device.inspect(workspace.launcher, options.device, toolchain=True)
            assert machine.environment
            runner, versions = Runner.of(workspace, machine, workspace.jobs), machine.environment.software()
            lost = options.device == "auto" and machine.device == "cpu" and device.sign_of_a_gpu()
            yield (
                f"device: {machine.environment.device}, runner {runner.key}",
                f"torch sees no GPU, but {lost}" if lost else None,
            )
            yield f"toolchain: {', '.join(map(' '.join, versions.items()))}", " ".join(machine.problems) or None
            yield "hooks into torch", "; ".join(machine.failed_hooks.values()) or None
            for proof in selftest.prove(runner, quick=bool(machine.problems)):
                yield f"probe of {proof.check} ({proof.canary})", proof.problem
    except Cancelled:
        raise GateError("Stopped.") from None
    except WorkerError as error:
        raise GateError(f"The self-test could not start: {error}") from None

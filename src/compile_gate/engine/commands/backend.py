"""Makes the builds of a command's case. Each is one whole run of the command."""

import dataclasses
from collections.abc import Callable

from compile_gate.checks.shared import printed_numbers
from compile_gate.engine.cases.builds import BuildGroup
from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.cases.command_runs import CommandBuilt
from compile_gate.engine.cases.shared_process import SharedProcessBackend
from compile_gate.engine.cases.steps import BuildRequest
from compile_gate.engine.commands import reports
from compile_gate.engine.commands.region_names import regions_of
from compile_gate.engine.commands.runs import CommandRun, Runs
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.workers.process import WorkerError
from compile_gate.errors import GateError
from compile_gate.schema import protocol
from compile_gate.schema.cases import CommandSpec
from compile_gate.schema.inputs import Inputs, combined
from compile_gate.schema.measurement import Measurement, of_ranks
from compile_gate.schema.trees import Tree
from compile_gate.schema.values import rtol_of
from compile_gate.schema.variants import COMPILED, EAGER, Revision, Variant
from compile_gate.text.wording import quote


def _inputs_of(run: CommandRun) -> Inputs:
    """Return the inputs that a run's processes reported. They are marked incomplete: a command may read anything."""
    reported = [report.inputs for report in run.reports if report.inputs]
    return combined([Inputs(unseen=("it is a command",)), *reported])


def _printed(run: CommandRun, ranks: list[int]) -> tuple[tuple[printed_numbers.Values, ...], str]:
    """Return the numbers that each rank printed. If a pattern finds none, return that problem instead."""
    try:
        found = tuple(run.printed.values(run.command.values, rank) for rank in ranks)
    except GateError as error:  # it matches something that is no number
        return (), str(error)
    matched = {name for rank_values in found for name in rank_values}
    unmatched = [name for name in run.command.values if name not in matched]
    if unmatched:
        return (), f"the pattern of {quote(unmatched[0])} matches nothing that the command prints"
    return found, ""


class _CommandBuild(BuildGroup):
    """A run of a command, which has ended by the time that `start` returns."""

    def __init__(self, run: Callable[[Variant], tuple[CommandBuilt, Measurement]]) -> None:
        super().__init__((), 0.0)
        self._run = run

    def start(self, request: protocol.Prepare, passes: int | None = None, *, draws: bool = False) -> protocol.Built:
        built, self._measurement = self._run(request.variant)
        return built

    def run_probes(self) -> Measurement:
        return self._measurement


class CommandBackend(SharedProcessBackend):
    """The `BuildBackend` of a command. `inputs` is what its compiled run read.

    `fails_eagerly_too` is set if the compiled run raised and compiling is not to blame.
    """

    def __init__(self, case_config: CaseConfig, runs: Runs, tree: Tree, base: BaseRevision | None) -> None:
        assert case_config.spec.command
        self._case_config = case_config
        self._runs = runs
        self._base = base
        self._commands: dict[Revision, tuple[CommandSpec, Tree]] = {Revision.CHANGE: (case_config.spec.command, tree)}
        self._ranks: dict[Revision, list[int]] = {}
        self._known_regions = regions_of(case_config.stored)
        self._finished: dict[Variant, tuple[CommandBuilt, Measurement]] = {}
        self.inputs: Inputs | None = None
        self.fails_eagerly_too = False

    def has_base(self) -> bool:
        if not self._base:
            return False
        found = self._base.find(self._case_config.ids_in_base, self._case_config.spec.suite_file)
        if not found:
            return False
        load, spec = found
        if not spec.command:
            return False
        self._commands[Revision.BASE] = (spec.command, load.tree)
        return True

    def request(self, build_request: BuildRequest) -> protocol.Prepare:
        variant = build_request.build.variant
        return protocol.Prepare(case_id=self._case_config.spec.id, variant=variant, device="", folder="")

    def start(self, variant: Variant) -> BuildGroup:
        return _CommandBuild(self._build)

    def stop(self) -> None:
        pass

    def _run(self, variant: Variant) -> CommandRun:
        """Run one variant. If the compiled run raises, find out whether the eager one does too, and raise again."""
        command, tree = self._commands[variant.revision]
        try:
            return self._runs.run(command, tree, variant)
        except WorkerError as error:
            if variant == COMPILED and error.worker_failure.kind == "raised":
                try:
                    self._runs.run(command, tree, EAGER)
                except WorkerError:
                    self.fails_eagerly_too = True
            raise

    def _measurement(self, run: CommandRun) -> Measurement:
        """Return a run's measurement for all ranks."""
        definition = dataclasses.replace(self._case_config.spec, command=run.command).definition(None)
        ranks = []
        for rank in run.ranks:
            parts = [report.measurement for report in run.reports if report.rank == rank]
            of_rank = reports.joined(parts, self._case_config.environment, self._known_regions, run.ended)
            ranks.append(dataclasses.replace(of_rank, definition=definition))
        return of_ranks(ranks)

    def _build(self, variant: Variant) -> tuple[CommandBuilt, Measurement]:
        """Run one variant, unless it has run before, and return what it printed and what was measured."""
        if variant in self._finished:
            return self._finished[variant]
        command, _ = self._commands[variant.revision]
        if variant == of_base(EAGER) and not command.values:  # this run would only serve to compare printed numbers
            return CommandBuilt(), Measurement(environment=self._case_config.environment)
        run = self._run(variant)
        measurement = self._measurement(run)
        doubt = ""
        if variant == COMPILED:
            self.inputs = _inputs_of(run)
            self._known_regions = regions_of(measurement)  # the base's regions take the same names
        elif variant == of_base(COMPILED) and self._base:
            doubt = self._base.doubt(_inputs_of(run))
        # The compiled run comes first, and says which ranks there are.
        ranks = self._ranks.setdefault(variant.revision, run.ranks)
        printed, unmatched = _printed(run, ranks)
        built = CommandBuilt(
            packages=run.packages,
            doubt=doubt,
            printed=printed,
            unmatched=unmatched,
            dtype=max(["float32", *(report.coarsest_dtype for report in run.reports)], key=rtol_of),
            ignored_the_stance=run.ended.ignored_the_stance,
            lost_checks=run.missing,
        )
        self._finished[variant] = (built, measurement)
        return built, measurement

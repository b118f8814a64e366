"""Measuring one case: the first processes give everything, and later ones only times."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from compile_gate.engine.cases.builds import Builds, Live, Side, SideError
from compile_gate.engine.timing import sampling
from compile_gate.records import protocol
from compile_gate.records.cases import CaseSpec
from compile_gate.records.measurement import Event, Measurement, Missing
from compile_gate.records.names import RIGHT, TIMED
from compile_gate.records.protocol import Comparison, Load, Tolerance
from compile_gate.records.rules import Rules
from compile_gate.records.wording import quote

_UNTIMED_STAGE = (
    "the stage {} never ran outside a compiled graph, where timing it would add a break. "
    "Compile the stages one by one, or use `Reported`"
)


class Measuring:
    """With `alone`, only one of the case's workers lives at a time."""

    def __init__(self, builds: Builds, spec: CaseSpec, load: Load, rules: Rules, checks: frozenset[str], alone: bool):
        self._builds, self._spec, self._load, self._rules, self._checks = builds, spec, load, rules, checks
        self._alone = alone
        self._right = checks & set(RIGHT)
        self._samples: list[sampling.Sample] = []
        self._counted: dict[str, Measurement] = {}
        self._comparison = Comparison()
        self._missing: list[Missing] = []
        self._random = False
        self.timing_s = 0.0

    def _sides(self, load: Load, *, name: str = "subject", record: bool = False) -> list[Side]:
        """Eager first, so that its failure is the one reported."""
        if self._spec.eager_only:
            return [Side(name, "eager", load, record)]
        return [
            Side("eager" if name == "subject" else f"{name} eager", "eager", load, record),
            Side(name, "compiled", load, record),
        ]

    def _groups(self, sides: Sequence[Side]) -> list[list[Side]]:
        return [[side] for side in sides] if self._alone else [list(sides)]

    def _compare(self, live: Live, no_reference: str = "") -> None:
        tolerances: dict[str, Tolerance] = {
            check: Tolerance(atol=rule.atol, rtol=rule.rtol)
            for check in ("numerics", "gradients", "state")
            if check in self._checks and (rule := getattr(self._rules, check))
        }
        request = protocol.Compare(folder=str(self._builds.folder), tolerances=tolerances, no_reference=no_reference)
        self._comparison = self._builds.ask([live], request, Comparison, "comparing values")[0]

    def _time(self, lives: Sequence[Live], earlier: sampling.Sample | None) -> sampling.Sample | None:
        """Time these workers, and add their blocks to those of the same sample's earlier workers."""
        timed = [live for live in lives if live.side.name in ("subject", "eager", "base")]
        if not timed or not self._checks & TIMED:
            return earlier
        sample = self._builds.time(timed, self._rules.latency.tolerance)
        if earlier is None:
            return sample
        return dataclasses.replace(
            sample if "subject" in sample.blocks else earlier,
            blocks=earlier.blocks | sample.blocks,
            disturbances=earlier.disturbances + sample.disturbances,
            interleaved=False,
        )

    def first(self, base: Load | None) -> None:
        sides = self._sides(self._load, record=bool(self._right))
        if base:
            sides += self._sides(base, name="base")[0 if "flops" in self._checks else -1 :]
        sample = None
        for group in self._groups(sides):
            with self._builds.running(group) as lives:
                recorded = [live for live in lives if live.side.record]
                self._random |= any(live.built.random for live in recorded if live.side.name == "eager")
                if self._random:
                    self._builds.ask(recorded, protocol.Draw(folder=str(self._builds.folder)), None)
                for live in recorded:
                    if live.side.name == "subject":
                        self._compare(live)
                sample = self._time(lives, sample)  # before the profiler, which leaves a process slower
                counted = self._builds.ask(lives, protocol.Count(), Measurement)
                self._counted |= {live.side.name: found for live, found in zip(lives, counted, strict=True)}
        self._samples += [sample] if sample else []
        self._second_opinions()

    def _second_opinions(self) -> None:
        """Builds that are only made where they can tell something."""
        no_reference = ""
        if self._comparison.wants_reference:
            try:
                with self._builds.running([Side("reference", "reference", self._load, record=True)]) as (live,):
                    self._compare(live)
            except SideError as failure:
                no_reference = str(failure)
                with self._builds.running([Side("eager", "eager", self._load)]) as (live,):
                    self._compare(live, no_reference)
        if self._random and "randomness" in self._checks:
            try:
                with self._builds.running([Side("aligned", "aligned", self._load, record=True)]) as (live,):
                    self._compare(live, no_reference)
            except SideError as failure:
                reason = (
                    f"the build with aligned random numbers failed ({failure}), so only distributions were compared"
                )
                self._missing.append(Missing(check="randomness", reason=reason))

    def more(self, processes: int, base: Load | None, budget_s: float) -> None:
        """Time this many fresh processes, unless the case's time budget runs out first."""
        sides = self._sides(self._load) + (self._sides(base, name="base")[-1:] if base else [])
        wanted = len(self._samples) + processes
        while len(self._samples) < wanted and self.timing_s <= budget_s:
            began = time.monotonic() - self._builds.waited_s
            self._samples += filter(None, self._fresh(sides, wanted - len(self._samples)))
            self.timing_s += time.monotonic() - self._builds.waited_s - began

    def _fresh(self, sides: list[Side], most: int) -> list[sampling.Sample | None]:
        if self._alone:
            sample = None
            for side in reversed(sides) if len(self._samples) % 2 else sides:
                with self._builds.running([side]) as lives:
                    sample = self._time(lives, sample)
            return [sample]
        with self._builds.running(sides * min(most, self._builds.room_for(len(sides)))) as lives:
            return [self._time(lives[at : at + len(sides)], None) for at in range(0, len(lives), len(sides))]

    def _joined(self, name: str, eager_name: str) -> Measurement:
        subject, eager = self._counted[name], self._counted.get(eager_name)
        if eager is None:
            return subject
        # What the case imports shows on the eager side; the compiled side adds torch's own late imports.
        return dataclasses.replace(
            subject,
            environment=dataclasses.replace(subject.environment, packages=eager.environment.packages),
            flops=eager.flops,
            eager_profile=eager.profile,
            missing=tuple(dict.fromkeys((*subject.missing, *eager.missing))),
        )

    def base_measurement(self) -> Measurement:
        base = self._joined("base", "base eager")
        # One environment runs both revisions.
        return dataclasses.replace(base, environment=self._joined("subject", "eager").environment)

    def measurement(self) -> Measurement:
        found, timing = self._joined("subject", "eager"), sampling.summarize(self._samples)
        missing = [*found.missing, *self._missing]
        if timing:
            declared = self._samples[0].blocks["subject"][0].stages_us
            untimed = [name for name in declared if name not in timing.subject.stages_us]
            missing += [Missing(check="latency", reason=_UNTIMED_STAGE.format(quote(name))) for name in untimed]
        unsettled = found.unsettled
        if self._builds.compiled_while_timed and "recompiles" in self._checks:
            unsettled = unsettled or Event(kind="other", details=("a timed pass", "something in it keeps changing"))
        return dataclasses.replace(
            found, timing=timing, mismatches=self._comparison.mismatches, unsettled=unsettled, missing=tuple(missing)
        )

    def keep_traces(self, folder: Path) -> None:
        """Build once more with torch's tracing on, which would have slowed the measured build."""
        with self._builds.running(self._sides(self._load)[-1:], folder / "compile-trace") as lives:
            self._builds.ask(lives, protocol.Count(trace_file=str(folder / "profile.json")), Measurement)

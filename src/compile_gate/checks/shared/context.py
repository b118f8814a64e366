"""Defines what a check is given, and what it may yield."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from compile_gate.config.checks import Rules
from compile_gate.schema.finding_kinds import FindingKind
from compile_gate.schema.measurement import BaselineData, Event, Measurement
from compile_gate.schema.record import Record
from compile_gate.schema.results import Figure, Finding


class MoreProcesses(Record):
    """A request to time this many fresh processes in all. If `paired`, each is timed beside the base revision."""

    processes: int
    paired: bool = False


class LookedAt(Record):
    """A record of how many items a check examined. A check cannot pass without one whose count is above zero."""

    count: float
    unit: str


class NotApplicable(Record):
    """A record that the case has nothing for this check to examine."""

    reason: str


class NotMeasured(Record):
    """A record of something that a check should have examined, and could not. `reason` is a clause."""

    reason: str
    fix: str = ""
    is_error: bool = False  # a regression could slip through, so a warning is not enough


class StandIn(Record):
    """A rise in a proxy for wall time, such as the kernel count. Its severity depends on what the other checks find."""

    rise: Finding
    factor: float  # the figure divided by the baseline's


Pairing = Literal["against", "base"] | None
Outcome = Finding | StandIn | Figure | MoreProcesses | LookedAt | NotApplicable | NotMeasured
Outcomes = Iterator[Outcome]


class Headline(Record):
    """One gated figure of a baseline, for listing what a refresh or a pull request changes."""

    name: str
    value: float
    unit: str = ""
    higher_is_better: bool = False

    @property
    def badness(self) -> float:
        """Return the value with its sign set so that more is worse."""
        return -self.value if self.higher_is_better else self.value


@dataclass(frozen=True)
class CheckContext:
    """The input of every check of one case: the measurement, the baseline, the rules and the state of the run."""

    now: Measurement
    before: BaselineData | None
    rules: Rules
    checks: frozenset[str]  # the checks that neither a flag nor a rule leaves out
    cases: int = 1  # the number of cases in the run, which share one allowance of false alarms
    pairing: Pairing = None  # "against": `before` is a revision timed alongside; "base": one can be, on request
    final: bool = True  # no more processes can be timed
    refreshing: bool = False  # the measurement is about to become the baseline

    @property
    def baseline(self) -> BaselineData:
        """Return the baseline, or an empty one if there is none. Every section of that is None."""
        return self.before or BaselineData(environment=self.now.environment)

    @property
    def of_a_command(self) -> bool:
        """Whether the case is a script that runs as a command, and not a declared workload."""
        return "command" in self.now.definition

    @property
    def calls(self) -> LookedAt:
        """Return the `LookedAt` for a check that examined all of the case's calls, or a script's runs."""
        return LookedAt(count=self.now.calls, unit="run" if self.of_a_command else "call")

    def finding(self, check: str, kind: FindingKind, message: str, at: Event | None = None, **fields: Any) -> Finding:
        """Return a finding located at the event `at`. It has the rule's severity, unless `fields` gives another."""
        fields.setdefault("severity", self.rules.of(check).severity)
        if at is not None:
            fields.update(location=at.location, code=at.code)
        return Finding(check=check, kind=kind, message=message, **fields)

    def unrecorded(self, check: str, section: object) -> Iterator[Finding]:
        """Warn if the baseline lacks `section`, unless the `baseline` check already reports a missing baseline."""
        if section is not None:
            return
        if self.before is not None:
            message = f"The baseline has no figures for `{check}`, so they were not compared."
            yield self.finding(check, "not_in_baseline", message, severity="warn", acceptable=True)
            return
        is_left_out_by_flag = "baseline" not in self.checks and self.rules.baseline.severity != "off"
        if is_left_out_by_flag and not self.refreshing and not self.now.is_region:
            message = "There is no baseline, so only the checks that need none were judged."
            yield self.finding("baseline", "no_baseline", message, severity="warn", acceptable=True)

    def newer_than_the_baseline(self, figure: object) -> Iterator[Finding]:
        """Yield a note if the baseline lacks a figure that earlier releases of the gate did not record.

        Their baselines stay valid, so this is not a warning.
        """
        if figure is None and self.before is not None and not self.refreshing:
            message = "The baseline lacks some newer figures, which were not compared. A `refresh` would record them."
            yield Finding(check="baseline", kind="baseline_outdated", severity="info", message=message)

    @property
    def torch_changed(self) -> bool:
        """Whether the baseline was recorded with another version of torch."""
        return self.before is not None and self.before.environment.torch != self.now.environment.torch

"""What a check is given, and what it may yield."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from compile_gate.config.checks import Rules
from compile_gate.schema.measurement import BaselineData, Event, Measurement
from compile_gate.schema.record import Record
from compile_gate.schema.results import Figure, Finding


class MoreProcesses(Record):
    """A request for times from this many fresh processes in all; if `paired`, each beside the base revision."""

    processes: int
    paired: bool = False


class LookedAt(Record):
    """The check examined this many of something. Without that, or with a count of zero, it cannot pass."""

    count: float
    unit: str


class NotApplicable(Record):
    """The case has nothing of the kind that the check judges."""

    reason: str


class NotMeasured(Record):
    """Something that the check should have examined, and could not. `reason` is a clause."""

    reason: str
    fix: str = ""


class StandIn(Record):
    """A rise in a figure that only stands in for time. How severe it is depends on what the other checks find."""

    rise: Finding
    factor: float  # the figure over the baseline's


Pairing = Literal["against", "base"] | None
Outcome = Finding | StandIn | Figure | MoreProcesses | LookedAt | NotApplicable | NotMeasured
Outcomes = Iterator[Outcome]


class Headline(Record):
    """One gated figure of a baseline, for listing what a refresh or a pull request changes."""

    name: str
    value: float
    unit: str = ""
    higher_is_better: bool = False


@dataclass(frozen=True)
class CheckContext:
    """All that the checks of one case are judged on."""

    now: Measurement
    before: BaselineData | None
    rules: Rules
    checks: frozenset[str]  # those that neither a flag nor a rule leaves out
    cases: int = 1  # the size of the whole run, over which false alarms are controlled
    pairing: Pairing = None  # "against": `before` is a revision timed alongside; "base": one can be, on request
    final: bool = True  # no more processes can be timed
    refreshing: bool = False  # the measurement is about to become the baseline

    @property
    def of_a_command(self) -> bool:
        return "command" in self.now.definition

    @property
    def calls(self) -> LookedAt:
        return LookedAt(count=self.now.calls, unit="run" if self.of_a_command else "call")

    def finding(self, check: str, message: str, at: Event | None = None, **fields: Any) -> Finding:
        """A finding at the rule's severity, or at a milder one given in `fields`."""
        severity = fields.pop("severity", self.rules.of(check).severity)
        location = fields.pop("location", at.location if at else None)
        code = at.code if at else ""
        return Finding(check=check, severity=severity, message=message, location=location, code=code, **fields)

    def unrecorded(self, check: str, section: object) -> Iterator[Finding]:
        """Warn if there is no figure to compare with, unless the `baseline` check says so for the whole case."""
        baseline_unchecked = "baseline" not in self.checks and not self.refreshing
        baseline_unchecked &= self.rules.baseline.severity != "off"
        if section is None and (self.before is not None or baseline_unchecked):
            message = f"The baseline has no figures for `{check}`, so they were not compared."
            if self.before is None:
                check, message = "baseline", "There is no baseline, so only the checks that need none were judged."
            yield self.finding(check, message, severity="warn", acceptable=True)

    def newer_than_the_baseline(self, figure: object) -> Iterator[Finding]:
        """For a figure that earlier releases did not record. Their baselines stay valid, so this is only a note."""
        if figure is None and self.before is not None and not self.refreshing:
            message = "The baseline lacks some newer figures, which were not compared. A `refresh` would record them."
            yield Finding(check="baseline", severity="info", message=message)

    @property
    def torch_changed(self) -> bool:
        return self.before is not None and self.before.environment.torch != self.now.environment.torch

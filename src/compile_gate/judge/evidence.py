"""What a check is given, and what it may yield."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from compile_gate.records.measurement import Event, Facts, Measurement
from compile_gate.records.record import Record
from compile_gate.records.results import Figure, Finding
from compile_gate.records.rules import Rules


class More(Record):
    """A request for times from this many fresh processes in all; if `paired`, each beside the base revision."""

    processes: int
    paired: bool = False


Pairing = Literal["against", "base"] | None
Outcomes = Iterator[Finding | Figure | More]


@dataclass(frozen=True)
class Evidence:
    """`pairing`: "against" if `before` is a revision that is timed alongside, "base" if one could be on request.

    `cases` is the size of the whole run, over which false alarms are controlled. `final`: nothing more can be had.
    `baseline_unchecked`: `--only` or `--skip` left that check out, so a missing baseline would go unmentioned.
    """

    now: Measurement
    before: Facts | None
    rules: Rules
    checks: frozenset[str]
    cases: int = 1
    pairing: Pairing = None
    final: bool = True
    baseline_unchecked: bool = False

    def finding(self, check: str, message: str, at: Event | None = None, **fields: Any) -> Finding:
        """A finding at the rule's severity, or at a milder one given in `fields`."""
        severity = fields.pop("severity", self.rules.of(check).severity)
        location = fields.pop("location", at.location if at else None)
        code = at.code if at else ""
        return Finding(check=check, severity=severity, message=message, location=location, code=code, **fields)

    def unrecorded(self, check: str, section: object) -> Iterator[Finding]:
        """Warn if there is no figure to compare with, unless the `baseline` check says so for the whole case."""
        if section is None and (self.before is not None or self.baseline_unchecked):
            message = f"The baseline has no figures for `{check}`, so they were not compared."
            if self.before is None:
                check, message = "baseline", "There is no baseline, so only the checks that need none were judged."
            yield self.finding(check, message, severity="warn", acceptable=True)

    @property
    def torch_changed(self) -> bool:
        return self.before is not None and self.before.environment.torch != self.now.environment.torch

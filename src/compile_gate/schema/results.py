"""The outcome of a run: everything that `report` and `refresh --from` need."""

from collections.abc import Iterable
from dataclasses import field
from typing import Literal

from compile_gate.errors import UsageError
from compile_gate.schema.cases import Shard
from compile_gate.schema.measurement import BaselineData, Measurement
from compile_gate.schema.record import Location, Record
from compile_gate.schema.sources import Growth, Origin
from compile_gate.schema.versions import SCHEMA_VERSION

Severity = Literal["fail", "warn", "info"]
Verdict = Literal["pass", "warn", "fail", "error"]
CaseVerdict = Literal["pass", "warn", "fail", "error", "skip"]
Status = Literal["unchanged", "better", "worse", "inconclusive", "new"]
Basis = Literal["stored", "paired", "budget"]  # what a time is compared with
Program = Literal["same graph", "same graph, other tuning", "other graph"]
# The checks that are judged against eager, in the same run.
RIGHT = frozenset({"numerics", "gradients", "state", "randomness", "layout"})
_EXIT_CODES: dict[Verdict, int] = {"pass": 0, "warn": 0, "fail": 1, "error": 3}


class Finding(Record):
    """`caused_by` names the check whose finding explains this one. `acceptable`: `refresh` makes it go away."""

    check: str
    severity: Severity
    message: str
    location: Location | None = None
    code: str = ""
    details: tuple[str, ...] = ()
    fix: str = ""
    caused_by: str | None = None
    acceptable: bool = False
    inherited: bool = False  # the base revision has it too, so it only warns
    origin: Origin | None = None  # of a wrong value
    ranks: tuple[int, ...] = ()  # that have it, if the case has several
    subject: str = ""  # the figure or the event that it is about, where a check has several
    gain: bool = False  # it reports a change for the better, and warns only so that the baseline is refreshed


class Figure(Record):
    """A row of a case's table. `low` and `high` bound the relative change; for a ratio (unit "x"), the value."""

    check: str
    name: str
    unit: str = ""
    now: float
    baseline: float | None = None
    low: float | None = None
    high: float | None = None
    allowed: str = ""
    detectable: float | None = None
    status: Status = "new"
    basis: Basis | None = None  # for a time


class Failure(Record):
    """Something that could not be measured, and the end of the worker's log."""

    phase: str
    message: str
    location: Location | None = None
    log: str = ""
    check: str | None = None  # set if only this check's probe failed
    usage: bool = False  # the command line or the config is wrong


class CheckStatus(Record):
    """How one check of one case ended.

    `looked_at` counts what a judged check examined, in `unit`s. `reason` says why it was not judged; beside
    "judged", it says what part could not be measured.
    """

    check: str
    status: Literal["judged", "not_applicable", "left_out", "not_measured"]
    looked_at: float | None = None
    unit: str = ""
    reason: str = ""
    left_out_by: Literal["flag", "rule"] | None = None


class CaseResult(Record):
    id: str
    runner: str
    verdict: CaseVerdict
    findings: tuple[Finding, ...]
    figures: tuple[Figure, ...] = ()
    errors: tuple[Failure, ...] = ()
    skip_reason: str = ""
    location: Location | None = None
    measurement: Measurement | None = None
    reference: BaselineData | None = None
    artifacts: str = ""
    checks: tuple[CheckStatus, ...] = ()
    new: bool = False  # there was nothing to compare it with: neither a baseline nor a base revision
    program: Program | None = None  # beside what it was compared with
    growth: tuple[Growth, ...] = ()  # where a figure that rose did so
    renamed_from: str | None = None  # the id under which its baseline is still stored
    reused: bool = False  # `--changed` took it from an earlier run, on the commit `measured_on`
    measured_on: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # where its time went, by phase
    build_seconds: dict[str, dict[str, float]] = field(default_factory=dict)  # the same for each build; they overlap

    @property
    def wrong(self) -> bool:
        """Whether it fails in a way that no baseline may record."""
        return any(
            finding.severity == "fail" and finding.check in (*RIGHT, "fallback") and not finding.acceptable
            for finding in self.findings
        )


class Loosened(Record):
    """A baseline or rule that is more lenient than at the base revision."""

    subject: str
    what: str
    old: str
    new: str


class Upload(Record):
    """The artifact in which the action uploads a results file. `job` stays the same when the job is run again."""

    name: str
    job: str
    attempt: int


class Results(Record):
    """`findings` and `errors` belong to the run and to no case. `options` repeats the run on the command line."""

    schema_version: int = SCHEMA_VERSION
    verdict: Verdict
    cases: tuple[CaseResult, ...]
    findings: tuple[Finding, ...] = ()
    errors: tuple[Failure, ...] = ()
    notes: tuple[str, ...] = ()
    runners: tuple[str, ...] = ()
    commit: str | None = None
    against: str | None = None
    shard: Shard | None = None
    complete: bool = True
    options: tuple[str, ...] = ()
    loosened: tuple[Loosened, ...] | None = None
    orphans: tuple[str, ...] = ()
    gate_version: str = ""
    uploads: tuple[Upload, ...] = ()  # of these results, or of those that they were merged from

    @property
    def exit_code(self) -> int:
        return UsageError.exit_code if any(error.usage for error in self.errors) else _EXIT_CODES[self.verdict]


def worst(verdicts: Iterable[CaseVerdict]) -> Verdict:
    seen = set(verdicts)
    order: tuple[Verdict, ...] = ("fail", "error", "warn")
    return next((verdict for verdict in order if verdict in seen), "pass")


def verdict_of(findings: Iterable[Finding], errors: Iterable[Failure], others: Iterable[CaseVerdict] = ()) -> Verdict:
    severities = [finding.severity for finding in findings if finding.severity != "info"]
    return worst([*severities, *others, "error" if any(True for _ in errors) else "pass"])

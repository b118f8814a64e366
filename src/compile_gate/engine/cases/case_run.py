"""The loop for one case: measure, judge, and measure what the judge still asks for."""

import dataclasses
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compile_gate.engine.cases.builds import Builds, SideError, Site
from compile_gate.engine.cases.measuring import Measuring
from compile_gate.engine.discovery import elsewhere, unmet
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.workers.process import WorkerError
from compile_gate.judge.case import Judgement, judge_case
from compile_gate.judge.evidence import Evidence, More, Pairing
from compile_gate.records.baselines import Baseline, facts_of, relative_path
from compile_gate.records.cases import CaseSpec
from compile_gate.records.errors import UsageError
from compile_gate.records.measurement import Event, Measurement
from compile_gate.records.names import TIMED
from compile_gate.records.protocol import Load
from compile_gate.records.results import CaseResult, Failure, Finding, verdict_of
from compile_gate.records.rules import Rules
from compile_gate.records.wording import quote


class CrowdedError(Exception):
    """The case ran out of memory beside other workers, and should be tried alone."""


@dataclass
class CaseRun:
    """`cases` is the number in the whole run. `stored` is the case's baseline, if it has one."""

    site: Site
    spec: CaseSpec
    load: Load
    rules: Rules
    stored: Baseline | None = None
    base: BaseRevision | None = None
    cases: int = 1
    artifacts: Path | None = None

    def __post_init__(self) -> None:
        options = self.site.workspace.options
        self._checks = options.checks & self.rules.active()
        self._judged = self._checks - {"baseline"} if options.refreshing else self._checks
        self._notes: list[Finding] = []
        if self.base and not self.base.same_baseline(self.site.runner, self.spec.id, self.stored):
            self.base = None

    def _result(
        self, findings: tuple[Finding, ...] = (), errors: tuple[Failure, ...] = (), **fields: Any
    ) -> CaseResult:
        findings = (*findings, *self._notes)
        fields.setdefault("verdict", verdict_of(findings, errors))
        return CaseResult(
            id=self.spec.id,
            runner=self.site.runner,
            findings=findings,
            errors=errors,
            location=self.spec.location,
            **fields,
        )

    def _skipped(self, reason: str) -> CaseResult:
        if self.stored is None:
            return self._result(verdict="skip", skip_reason=reason)
        message = (
            f"It was skipped ({quote(reason)}), although it has a baseline for this runner. "
            "Make it run here, or delete that baseline."
        )
        return self._result(errors=(Failure(phase="skip", message=message),), skip_reason=reason)

    def run(self, alone: bool) -> CaseResult:
        if reason := elsewhere(self.spec, self.site.machine):
            message = "It has a baseline for this runner, but `devices` no longer lets it run here."
            stale = (Finding(check="baseline", severity="warn", message=message),) if self.stored else ()
            return self._result(stale, verdict="warn" if stale else "skip", skip_reason=reason)
        if reason := unmet(self.spec):
            return self._skipped(reason)
        builds = Builds(self.site, self.spec, self._checks)
        try:
            measuring = Measuring(builds, self.spec, self.load, self.rules, self._checks, alone)
            try:
                result = self._loop(measuring)
            except SideError as failure:
                if failure.error.kind == "resources" and not alone:
                    raise CrowdedError from None
                if failure.side.load.tree.instead_of and failure.error.kind in ("raised", "skip", "declaration"):
                    self._without_base(failure.error)
                    return self.run(alone)
                result = self._unmeasured(failure)
            return self._keep_artifacts(result, builds, measuring)
        finally:
            builds.discard()

    def _without_base(self, error: WorkerError) -> None:
        self.base = None
        message = f"The base revision could not run this case, so the stored baseline was used: {error}"
        self._notes.append(Finding(check="baseline", severity="warn", message=message))

    def _base_load(self) -> Load | None:
        try:
            return self.base.find(self.spec) if self.base else None
        except WorkerError as error:
            self._without_base(error)
            return None

    def _unmeasured(self, failure: SideError) -> CaseResult:
        error, refusal = failure.error, failure.error.refusal
        if error.kind == "skip":
            return self._skipped(refusal.message)
        if error.kind == "declaration":
            raise UsageError(f"{refusal.location or self.spec.location}: {self.spec.id}: {refusal.message}")
        if error.kind != "raised" or failure.side.role != "compiled" or "fallback" not in self._checks:
            return self._result(errors=(error.failure,))
        assert self.site.machine.environment
        place = refusal.location
        raised = Event(
            kind="raised",
            file=place.file if place else None,
            line=place.line if place else None,
            code=refusal.code,
            details=(f"In the {error.failure.phase}: {refusal.message}",),
        )
        now = Measurement(environment=self.site.machine.environment, fallbacks=(raised,))
        findings = judge_case(Evidence(now, None, self.rules, frozenset({"fallback"}))).findings
        # If the rule only warns, there is still nothing that was measured.
        return self._result(findings, () if self.rules.fallback.severity == "fail" else (error.failure,))

    def _wanted(self, result: CaseResult, judgement: Judgement) -> More | None:
        """What the judge asks for; and for a case that may be accepted, all that a baseline needs."""
        timing = result.measurement.timing if result.measurement else None
        if timing is None or result.wrong:
            return None
        acceptable = (
            self.site.workspace.options.refreshing
            or result.reference is None
            or result.verdict == "fail"
            or any(finding.acceptable for finding in result.findings)
            or any(figure.status == "better" and figure.check == "latency" for figure in result.figures)
        )
        if judgement.more is None and acceptable and timing.processes < self.rules.latency.processes:
            return More(processes=self.rules.latency.processes, paired=bool(timing.base))
        return judgement.more

    def _loop(self, measuring: Measuring) -> CaseResult:
        options = self.site.workspace.options
        against = self._base_load() if options.against else None
        measuring.first(against)
        source = measuring.base_measurement() if against else self.stored
        before = facts_of(source) if source else None
        while True:
            now = measuring.measurement()
            spent = measuring.timing_s > self.rules.latency.time_budget / 1e6
            pairing: Pairing = "against" if against else "base" if self.base and options.base else None
            unchecked = "baseline" not in options.checks and not options.refreshing
            judgement = judge_case(
                Evidence(now, before, self.rules, self._judged, self.cases, pairing, spent, unchecked)
            )
            findings = tuple(
                dataclasses.replace(finding, location=self.spec.location) if finding.location is None else finding
                for finding in judgement.findings
            )
            result = self._result(
                findings, judgement.errors, figures=judgement.figures, measurement=now, reference=before
            )
            if spent or not self._checks & TIMED or (more := self._wanted(result, judgement)) is None:
                return result
            paired = more.paired or bool(now.timing and now.timing.base)
            if paired and (base := self._base_load()) is None:
                self.base = None
                continue
            have = len(now.timing.base_ratios if more.paired else now.timing.subject.typical_us) if now.timing else 0
            measuring.more(more.processes - have, base if paired else None, self.rules.latency.time_budget / 1e6)

    def _keep_artifacts(self, result: CaseResult, builds: Builds, measuring: Measuring) -> CaseResult:
        if self.artifacts is None:
            return result
        name = relative_path(self.site.runner, self.spec.id).with_suffix("")
        folder = self.artifacts / name
        shutil.rmtree(folder, ignore_errors=True)
        failed = any(finding.severity == "fail" and finding.check != "baseline" for finding in result.findings)
        if not failed and not result.errors:
            return result
        try:
            folder.mkdir(parents=True)
            for label, text in builds.logs.items():
                (folder / f"{label.replace(' ', '-')}.log").write_text(text)
        except OSError:
            return result
        if failed:
            with suppress(SideError):
                measuring.keep_traces(folder)
        return dataclasses.replace(result, artifacts=name.as_posix())

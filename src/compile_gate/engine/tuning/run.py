"""Carries out `explain --tune` within a time budget, and adds each case's ranking to its result."""

import dataclasses
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from compile_gate.config.project import Project
from compile_gate.engine.options import Options
from compile_gate.engine.pairs import mean_times
from compile_gate.engine.run import Progress
from compile_gate.engine.session import MeasuringSession, open_session
from compile_gate.engine.tuning import ranking
from compile_gate.engine.tuning.builds import TunedBuilds
from compile_gate.engine.workers.process import Cancelled, WorkerError
from compile_gate.schema.cases import CaseSpec, command_of
from compile_gate.schema.measurement import About
from compile_gate.schema.repairs import PairedTimes
from compile_gate.schema.results import RIGHT, CaseResult, Failure, Finding, Results, verdict_of
from compile_gate.schema.timing import Timing
from compile_gate.schema.tuning import BLOCKS_KEY, COMPILED_KEY, CompileSettings, TunedWay, Tuning, UnrankedWay
from compile_gate.schema.variants import DEFAULT_COMPILER
from compile_gate.system import debug_log
from compile_gate.text.masking import masked
from compile_gate.verdict import steps

_SEARCH_SHARE = 0.75  # of a case's time; the rest is for timing the best ways side by side
# Two processes that run the same code can differ in time by this share, as seen with an H100 and on a shared CPU.
_GPU_NOISE, _CPU_NOISE = 0.15, 0.5
_MAX_CLOSE_WAYS = 3
_PAIRED_SAMPLES = 3
_OUT_OF_TIME = "The budget ran out."
_STOPPED = "The run was stopped."
# A way that has one of these is never ranked, even if the check's rule only warns.
_WRONG_FINDINGS = (
    *("wrong_value", "verify_failed", "wrong_slope", "lost_side_effect", "aliased"),
    *("frozen_randomness", "merged_randomness", "wrong_distribution"),
)
# These findings hold in eager too, or do not make a value wrong, so a way that has them is still ranked.
_TOLERATED_FINDINGS = ("over_budget", "nonfinite", "masked", "leak")
_NOT_OVERRIDDEN = "It calls `torch.compile` when its suite is imported, so the settings cannot be changed."
_NO_BLOCKS = "Nothing that it compiles has a list of repeated blocks."


def _excludes_the_way(finding: Finding) -> bool:
    if finding.kind in _WRONG_FINDINGS:
        return True
    return finding.severity == "fail" and not finding.acceptable and finding.kind not in _TOLERATED_FINDINGS


def _block_lists(about: About) -> tuple[str, ...]:
    """Return the path of each list whose blocks were compiled."""
    return tuple(key.removeprefix(BLOCKS_KEY) for key in about.info if key.startswith(BLOCKS_KEY))


def _why_unranked(settings: CompileSettings, result: CaseResult) -> str:
    """Return why a way does not count, or "" if its values are right and it was timed."""
    if result.skip_reason:
        return result.skip_reason
    if result.errors:
        return result.errors[0].message
    for finding in result.findings:
        if finding.kind == "wrong_variation":  # it only warns, since a way has no baseline
            return finding.message
        if _excludes_the_way(finding):
            return " ".join([finding.message, *finding.details[:1]])
    if not any(status.check in RIGHT and status.status == "judged" for status in result.checks):
        return "None of its values was compared with eager's."
    now = result.measurement
    if not now or not now.timing or not now.timing.eager or not now.compile_cost:
        return "It was not timed."
    if not now.about or COMPILED_KEY not in now.about.info:
        return _NOT_OVERRIDDEN
    if settings.blocks and not _block_lists(now.about):
        return _NO_BLOCKS
    return ""


class _CaseTuner:
    """Tries the ways of one case. `conclude` ranks what has been measured so far."""

    def __init__(self, session: MeasuringSession, spec: CaseSpec, caches: Path) -> None:
        self._session = session
        self._spec = spec
        self._builds = TunedBuilds(session, spec, caches)
        self._cuda = bool(session.runner.environment.cuda)
        self._ways: dict[CompileSettings | None, TunedWay] = {}  # None stands for eager
        self._unranked: dict[CompileSettings, str] = {}
        self._eager_us: list[float] = []
        self._shapes_vary = False

    def _left_to_try(self) -> list[CompileSettings]:
        tried = [settings for settings in (*self._ways, *self._unranked) if settings]
        return ranking.to_try(list(self._ways.values()), tried, cuda=self._cuda, shapes_vary=self._shapes_vary)

    def _ignores_the_settings(self) -> bool:
        """Whether not even the defaults could be put in the place of the case's own settings."""
        return self._unranked.get(CompileSettings()) == _NOT_OVERRIDDEN

    def _note_eager(self, latency_us: float) -> None:
        """Add one of eager's times, which is measured beside each way. Eager is ranked by their median."""
        self._eager_us.append(latency_us)
        if None not in self._ways:
            self._ways[None] = TunedWay(
                settings=None, latency_us=latency_us, peak_bytes=self._builds.eager_peak_bytes()
            )
        factor = statistics.median(self._eager_us) / self._ways[None].latency_us
        for settings, way in self._ways.items():
            if settings is None or not self._cuda:  # on a CPU, all times are in proportion to eager's
                self._ways[settings] = dataclasses.replace(way, latency_us=way.latency_us * factor)

    def _latency_us(self, timing: Timing) -> float:
        """Return the time by which a way is ranked.

        A shared CPU can be several times slower while one way is timed than for the next. Eager is timed in alternation
        with each way, and is slowed as much. So there a way's time is eager's median divided by the way's speedup.
        """
        if self._cuda or not timing.eager:
            return timing.subject.latency_us
        return self._ways[None].latency_us * timing.subject.latency_us / timing.eager.latency_us

    def _try(self, settings: CompileSettings, deadline: float) -> None:
        self._session.progress.say(f"{self._spec.id}: trying {settings.describe()}")
        result = self._builds.measure(settings, max(deadline - time.monotonic(), 1.0))
        now = result.measurement
        if now and any(event.kind == "shape" for event in now.recompiles or ()):
            self._shapes_vary = True
        if now and now.timing and now.timing.eager:
            self._note_eager(now.timing.eager.latency_us)
        reason = _why_unranked(settings, result)
        if reason:
            self._unranked[settings] = _OUT_OF_TIME if result.errors and time.monotonic() > deadline else reason
            return
        assert now and now.timing and now.compile_cost and now.about
        self._ways[settings] = TunedWay(
            settings=settings,
            latency_us=self._latency_us(now.timing),
            compile_s=now.compile_cost.time_s,
            peak_bytes=now.memory.peak_bytes if now.memory else None,
            block_lists=_block_lists(now.about),
        )

    def _time_close_ways(self, deadline: float) -> None:
        """Time the fastest compiled way side by side with those that are within noise of it.

        The fastest keeps its time. Each other way's time is set from the ratio that is measured.
        """
        by_time = sorted(self._ways.values(), key=lambda way: way.latency_us)
        leader = next((way for way in by_time if way.settings), None)
        if leader is None or leader.settings is None:
            return
        noise = 1 + (_GPU_NOISE if self._cuda else _CPU_NOISE)
        close = [way for way in by_time if way is not leader and 1 / noise < way.latency_us / leader.latency_us < noise]
        for way in close[:_MAX_CLOSE_WAYS]:
            other = way.settings.describe() if way.settings else "eager"
            self._session.progress.say(f"{self._spec.id}: timing {leader.settings.describe()} beside {other}")
            samples: list[PairedTimes] = []
            while len(samples) < _PAIRED_SAMPLES and time.monotonic() < deadline:
                try:
                    samples.append(self._builds.time_beside(leader.settings, way.settings))
                except WorkerError:  # the first times stand
                    debug_log.note_error("timing two ways side by side")
                    break
                times = mean_times(samples)
                latency_us = leader.latency_us * times.before_us / times.after_us
                self._ways[way.settings] = dataclasses.replace(way, latency_us=latency_us)

    def work(self, seconds: float) -> None:
        """Try ways for most of this time, and spend the rest on timing the close ones again."""
        began = time.monotonic()
        while self._left_to_try() and time.monotonic() < began + _SEARCH_SHARE * seconds:
            # Until some way has been measured there is nothing to time again, so the first may take all the time.
            share = _SEARCH_SHARE if self._ways else 1.0
            self._try(self._left_to_try()[0], began + share * seconds)
            if self._ignores_the_settings():
                return
        self._time_close_ways(began + seconds)

    def conclude(self, why_untried: str) -> Tuning:
        if self._ignores_the_settings():
            return Tuning(problem=_NOT_OVERRIDDEN)
        reasons = self._unranked | dict.fromkeys(self._left_to_try(), why_untried)
        unranked = tuple(UnrankedWay(settings=settings, reason=reason) for settings, reason in reasons.items())
        return Tuning(ranked=tuple(ranking.ranked(list(self._ways.values()))), unranked=unranked)


def _why_not_tuned(spec: CaseSpec) -> str:
    if spec.command:
        return "A script cannot be tuned. Declare its model as a case in a suite."
    if spec.eager_only or spec.compiler != DEFAULT_COMPILER.name:
        return "It does not use `torch.compile`."
    return ""


class _TuningRun:
    """Tunes the cases in turn. What it has measured stays valid if the run is cancelled."""

    def __init__(self) -> None:
        self._problems: dict[str, str] = {}
        self._tuners: dict[str, _CaseTuner] = {}

    def work(self, session: MeasuringSession, case_ids: Sequence[str], budget_s: float) -> None:
        """Tune these cases, which share the budget evenly."""
        deadline = time.monotonic() + budget_s
        specs = [spec for spec in session.cases if spec.id in case_ids]
        self._problems = {spec.id: _why_not_tuned(spec) for spec in specs}
        specs = [spec for spec in specs if not self._problems[spec.id]]
        scratch = session.runner.workspace.scratch
        for number, spec in enumerate(specs):
            with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as caches:
                tuner = _CaseTuner(session, spec, Path(caches))
                self._tuners[spec.id] = tuner
                tuner.work((deadline - time.monotonic()) / (len(specs) - number))

    def conclude(self, case_id: str, why_untried: str) -> Tuning:
        if case_id in self._tuners:
            return masked(self._tuners[case_id].conclude(why_untried))
        return Tuning(problem=self._problems.get(case_id) or why_untried)


def _as_stopped(results: Results) -> Results:
    """Return the results with the error of a run that a signal has stopped."""
    errors = (*results.errors, Failure(phase="run", message=_STOPPED))
    verdict = verdict_of(results.findings, errors, [results.verdict])
    return dataclasses.replace(results, errors=errors, verdict=verdict, complete=False)


def with_tunings(project: Project, options: Options, progress: Progress, results: Results, budget_s: float) -> Results:
    """Return the results of `explain` with a ranking for each case that ran, and an error if a signal stopped that."""
    ran = [case.id for case in results.cases if case.verdict != "skip" and not case.errors and not command_of(case.id)]
    cold = dataclasses.replace(options, cold=True)
    current = _TuningRun()
    ran_out = threading.Event()  # this one stays unset if a signal comes while the session opens
    why_untried = _OUT_OF_TIME
    try:
        with open_session(project, cold, progress) as session, session.stopping_after(budget_s) as ran_out:
            current.work(session, ran, budget_s)
    except Cancelled:
        if not ran_out.is_set():
            why_untried = _STOPPED
            results = _as_stopped(results)
    tunings = {case_id: current.conclude(case_id, why_untried) for case_id in ran}
    cases = tuple(steps.add_tuning(case, tunings.get(case.id)) for case in results.cases)
    return dataclasses.replace(results, cases=cases)

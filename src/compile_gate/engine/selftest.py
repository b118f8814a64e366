"""Tests the probes on canary cases: each probe must detect a planted fault, and report nothing without it."""

import dataclasses
import itertools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from compile_gate.checks.registry import CHECKS, TIMED
from compile_gate.checks.shared.check import Canary
from compile_gate.checks.shared.context import CheckContext
from compile_gate.config.checks import LatencyRule, Rules
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.options import Options
from compile_gate.engine.parallel import in_parallel
from compile_gate.engine.run_in_workers import run_in_workers
from compile_gate.engine.runner import Runner
from compile_gate.schema.measurement import Measurement, Missing
from compile_gate.schema.protocol import Load
from compile_gate.schema.results import CaseResult, Finding
from compile_gate.schema.trees import Tree
from compile_gate.schema.variants import Trait
from compile_gate.schema.versions import VERSION
from compile_gate.verdict.steps import judge_case

# Environment variables with these prefixes configure torch, its compilers and its allocator, so can break a probe.
_SETTING_PREFIXES = ("TORCH", "PYTORCH", "TRITON", "KINETO")
_MIN_SLEEP_US = 10_000  # half of the sleep that is planted in the timed canary


@dataclass(frozen=True)
class Proof:
    """The outcome of testing one check on one canary. `problem` is None if it passed."""

    check: str
    canary: str
    problem: str | None
    failed_hook: Missing | None = None  # the check's record of it, if a hook into torch is the cause


def _failures(check: str, canary: Canary, now: Measurement, before: Measurement) -> list[Finding]:
    """Run one check on two measurements, and return its findings of the severity that the canary expects."""
    findings = judge_case(CheckContext(now, before, Rules(), frozenset({check}))).findings
    severity = "fail"
    if canary.warns:
        severity = "warn"
    return [finding for finding in findings if finding.severity == severity]


def _timing_problem(check: str, clean: Measurement, planted: Measurement) -> str | None:
    """Return a message if the timing probe missed the planted sleep, and otherwise None.

    The times are compared directly, because the check's verdict would also depend on this machine's noise.
    """
    slow = planted.timing
    fast = clean.timing
    if slow and fast and slow.eager:
        others = slow.eager
        if check == "latency":
            others = fast.subject
        if slow.subject.latency_us - others.latency_us > _MIN_SLEEP_US:
            return None
    return "a planted sleep of 20 ms was not seen"


def _failed_hook(check: str, result: CaseResult) -> Missing | None:
    if result.measurement:
        for missing in result.measurement.missing:
            if missing.check == check and missing.hook:
                return missing
    return None


def _why_unmeasured(check: str, result: CaseResult) -> str | None:
    """Return the error of a canary's case, or why the check's probe was blind in it, or None."""
    for error in result.errors:
        if error.check is None:
            return error.message.rstrip(".")
    if result.measurement:
        for missing in result.measurement.missing:
            if missing.check == check and missing.blind:
                return f"{missing.reason}. {missing.fix}".rstrip(". ")
    return None


def _problem(check: str, canary: Canary, clean: CaseResult, planted: CaseResult) -> str | None:
    """Return why a check failed its self-test, given the canary's results without and with the fault, or None."""
    unmeasured = _why_unmeasured(check, clean) or _why_unmeasured(check, planted)
    if unmeasured:
        return unmeasured
    if not clean.measurement or not planted.measurement:
        for finding in (*clean.findings, *planted.findings):
            if finding.check == "fallback":
                return " ".join((finding.message, *finding.details))
        return "it did not run"
    if check in TIMED:
        return _timing_problem(check, clean.measurement, planted.measurement)
    false_alarms = _failures(check, canary, clean.measurement, clean.measurement)
    if false_alarms:
        return f"it fails correct code: {false_alarms[0].message}"
    detections = _failures(check, canary, planted.measurement, clean.measurement)
    if not detections:
        return "the planted fault was not seen"
    if canary.located and not any(finding.location for finding in detections):
        return "the fault was seen, but not its line"
    return None


def prove(runner: Runner, *, quick: bool) -> list[Proof]:
    """Run the canaries and return their outcomes. If all pass, remember that in the cache.

    If `quick` is set, only the canaries that are marked as quick run.
    """
    workspace = runner.workspace
    runner = dataclasses.replace(
        runner, workspace=dataclasses.replace(workspace, options=Options()), parallel=workspace.jobs
    )
    folder = workspace.scratch / "selftest"
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).parents[1] / "worker" / "canaries.py", folder / "gate_canary.py")
    load = Load(tree=Tree(root=str(folder)), suite_file="gate_canary.py")
    specs = {spec.id: spec for spec in workspace.launcher.load(load).cases}
    trials: list[tuple[str, Canary]] = []
    for name, definition in CHECKS.items():
        if runner.environment.cuda or Trait.CUDA not in definition.needs:
            trials += [(name, canary) for canary in definition.canaries if canary.quick or not quick]

    def measure(job: tuple[str, bool]) -> CaseResult:
        name, planted = job
        case_config = CaseConfig(
            spec=specs[f"canary/{name}[planted={planted}]"],
            runner=runner.key,
            environment=runner.environment,
            rules=Rules(latency=LatencyRule(processes=2)),
            checks=frozenset(check for check, canary in trials if canary.name == name),
            capacity=runner.capacity,
            footprint_bytes=2**30,
        )
        return run_in_workers(runner, case_config, load)[0]

    names = dict.fromkeys(canary.name for _, canary in trials)
    jobs = list(itertools.product(names, (False, True)))
    results = dict(zip(jobs, in_parallel(measure, jobs, workspace.jobs), strict=True))
    proofs = []
    for check, canary in trials:
        clean = results[canary.name, False]
        planted = results[canary.name, True]
        proofs.append(Proof(check, canary.name, _problem(check, canary, clean, planted), _failed_hook(check, clean)))
    if not any(proof.problem for proof in proofs):
        workspace.cache.mark("proven", *_cache_key(runner))
    return proofs


def _cache_key(runner: Runner) -> tuple[object, ...]:
    """Return the cache key of a passed self-test: the software versions, the device type and torch's settings."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTING_PREFIXES))
    return VERSION, runner.environment.software(), runner.machine.device.partition(":")[0], settings


def proven(runner: Runner) -> bool:
    """Whether the self-test has already passed with this software, device type and settings."""
    return runner.workspace.cache.has("proven", *_cache_key(runner))

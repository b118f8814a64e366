"""The probes prove themselves: each must see a planted fault, and stay quiet without it."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path

from compile_gate.engine.cases.builds import Site
from compile_gate.engine.cases.case_run import CaseRun
from compile_gate.engine.options import Options
from compile_gate.engine.workspace import in_parallel
from compile_gate.judge.case import judge_case
from compile_gate.judge.evidence import Evidence
from compile_gate.records.names import CHECKS, TIMED
from compile_gate.records.protocol import Load, Tree
from compile_gate.records.results import CaseResult
from compile_gate.records.rules import Latency, Rules
from compile_gate.records.versions import VERSION

# Each canary, and the checks that must fail on it. The quick ones need no compiler.
_QUICK = {
    "wrong": ("numerics", "gradients", "state", "custom"),
    "wasteful": ("graph_breaks", "recompiles", "fallback", "host_syncs", "kernels", "memory", "flops", "compile_cost"),
}
_FULL = {
    "limit": ("fallback",),
    "suppressed": ("fallback",),
    "bypassed": ("fallback",),
    "frozen": ("randomness",),
    "unfused": ("kernels",),
    "mutating": ("cudagraphs",),
    "sleepy": ("latency",),
}
_CUDA_ONLY = {"host_syncs", "cudagraphs"}
_LOCATED = {"graph_breaks", "recompiles", "host_syncs"}


@dataclass(frozen=True)
class Proof:
    check: str
    canary: str
    problem: str | None


def _problem(check: str, clean: CaseResult, planted: CaseResult) -> str | None:
    for result in (clean, planted):
        for error in result.errors:
            return error.message
    if not clean.measurement or not planted.measurement:
        findings = (*clean.findings, *planted.findings)
        return next((" ".join((f.message, *f.details)) for f in findings if f.check == "fallback"), "it did not run")
    if check == "latency":  # only the probe is on trial here, not this machine's noise
        slow, fast = planted.measurement.timing, clean.measurement.timing
        seen = slow and fast and slow.subject.latency_us - fast.subject.latency_us > 10_000
        return None if seen else "a planted sleep of 20 ms was not seen"
    quiet, loud = (
        [
            f
            for f in judge_case(Evidence(now, clean.measurement, Rules(), frozenset({check}))).findings
            if f.severity == "fail"
        ]
        for now in (clean.measurement, planted.measurement)
    )
    if quiet:
        return f"it fails correct code: {quiet[0].message}"
    if not loud:
        return "the planted fault was not seen"
    return "the fault was seen, but not its line" if check in _LOCATED and not any(f.location for f in loud) else None


def prove(site: Site, *, quick: bool) -> list[Proof]:
    folder = site.workspace.scratch / "selftest"
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).parents[1] / "measure" / "canaries.py", folder / "gate_canary.py")
    load = Load(tree=Tree(root=str(folder)), suite_file="gate_canary.py")
    specs = {spec.id: spec for spec in site.workspace.launcher.load(load).cases}
    hidden = _CUDA_ONLY if site.machine.device == "cpu" else set()
    canaries = {
        name: [c for c in checks if c not in hidden] for name, checks in (_QUICK | ({} if quick else _FULL)).items()
    }
    canaries = {name: checks for name, checks in canaries.items() if checks}

    def measure(job: tuple[str, bool]) -> CaseResult:
        name, planted = job
        checks = frozenset(CHECKS) - (set() if "latency" in canaries[name] else TIMED)
        here = dataclasses.replace(site, workspace=dataclasses.replace(site.workspace, options=Options(checks=checks)))
        rules = Rules(latency=Latency(processes=2))
        return CaseRun(here, specs[f"canary/{name}[planted={planted}]"], load, rules).run(alone=True)

    jobs = [(name, planted) for name in canaries for planted in (False, True)]
    results = dict(zip(jobs, in_parallel(measure, jobs, site.workspace.jobs), strict=True))
    proofs = [
        Proof(check, name, _problem(check, results[name, False], results[name, True]))
        for name, checks in canaries.items()
        for check in checks
    ]
    if not any(proof.problem for proof in proofs):
        site.workspace.cache.mark("proven", *_key(site))
    return proofs


def _key(site: Site) -> tuple[object, ...]:
    environment = site.machine.environment
    return VERSION, environment and environment.software(), site.machine.device.partition(":")[0]


def proven(site: Site) -> bool:
    return site.workspace.cache.has("proven", *_key(site))

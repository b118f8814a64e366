"""Measures a case under one way to compile, and times two ways side by side."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from compile_gate.checks.registry import CHECKS
from compile_gate.checks.shared.check import Group
from compile_gate.engine.cache import digest
from compile_gate.engine.cases import planner
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.executor import Executor
from compile_gate.engine.cases.steps import BuildRequest
from compile_gate.engine.pairs import BuildPair, OtherVersion, fits_twice
from compile_gate.engine.session import MeasuringSession
from compile_gate.engine.worker_backend import WorkerBackend
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.protocol import Prepare
from compile_gate.schema.repairs import PairedTimes
from compile_gate.schema.results import CaseResult
from compile_gate.schema.tuned_builds import PrepareTuned
from compile_gate.schema.tuning import CompileSettings
from compile_gate.schema.variants import COMPILED, EAGER, Revision

_RIGHT_CHECKS = frozenset(name for name, check in CHECKS.items() if check.group is Group.RIGHT)
_CHECKS = _RIGHT_CHECKS | {"fallback", "recompiles", "compile_cost", "memory", "latency"}


class _TunedBackend(WorkerBackend):
    """Builds a case with the compile settings that `ways` gives for each revision.

    Both revisions have the same code here: "base" only names the second of two settings that are timed side by side.
    Each choice of settings has its own compile cache.
    """

    def __init__(
        self, session: MeasuringSession, case_config: CaseConfig, ways: Mapping[Revision, CompileSettings], caches: Path
    ) -> None:
        load = session.catalogue.loads[case_config.spec.suite_file]
        super().__init__(session.runner, case_config, load, OtherVersion(load, case_config.spec), traced=False)
        self._ways = ways
        self._caches = caches

    def request(self, build_request: BuildRequest) -> Prepare:
        plain = super().request(build_request)
        settings = self._ways[plain.variant.revision]
        tuned = PrepareTuned(**vars(plain), settings=settings)
        return dataclasses.replace(tuned, cache_dir=str(self._caches / digest(settings)))


class TunedBuilds:
    """Makes the builds of one case. The first build of each way finds its cache in `caches` empty."""

    def __init__(self, session: MeasuringSession, spec: CaseSpec, caches: Path) -> None:
        self._session = session
        self._spec = spec
        self._caches = caches

    def _run(self, case_config: CaseConfig, settings: CompileSettings) -> CaseResult:
        backend = _TunedBackend(self._session, case_config, {Revision.CHANGE: settings}, self._caches)
        with backend.in_use():
            return planner.run_case(case_config, Executor(backend).execute)

    def measure(self, settings: CompileSettings, timeout_s: float) -> CaseResult:
        """Check the values of one way, and time it beside eager in one process each."""
        spec = dataclasses.replace(self._spec, mode=settings.mode, timeout_s=timeout_s)
        case_config = self._session.case_config(spec, _CHECKS)
        rules = case_config.rules
        latency = rules.latency.model_copy(update={"processes": 1, "max": None, "max_p95": None})
        rules = rules.model_copy(update={"latency": latency})
        return self._run(dataclasses.replace(case_config, rules=rules), settings)

    def eager_peak_bytes(self) -> int | None:
        spec = dataclasses.replace(self._spec, eager_only=True)
        measurement = self._run(self._session.case_config(spec, frozenset({"memory"})), CompileSettings()).measurement
        return measurement.memory.peak_bytes if measurement and measurement.memory else None

    def time_beside(self, settings: CompileSettings, other: CompileSettings | None) -> PairedTimes:
        """Time one way beside another, or beside eager if that is None. The other's time is `before_us`."""
        case_config = self._session.case_config(self._spec, _CHECKS)
        ways = {Revision.CHANGE: settings, Revision.BASE: other or settings}
        backend = _TunedBackend(self._session, case_config, ways, self._caches)
        with backend.in_use():
            pair = BuildPair(backend, case_config, side_by_side=fits_twice(case_config))
            return pair.time(COMPILED if other else EAGER)

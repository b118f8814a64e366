"""Compares and times two versions of one case, outside the planner. The base revision stands for the other version."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from compile_gate.engine.cases import steps
from compile_gate.engine.cases.builds import RECORDED_PASSES
from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.cases.executor import BuildBackend, Executor
from compile_gate.engine.cases.steps import Build, BuildRequest
from compile_gate.engine.revisions.base_revision import BaseRevision
from compile_gate.engine.timing.samples import Sample, TimedAs, typical
from compile_gate.engine.workers.admission import Need
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.repairs import PairedTimes
from compile_gate.schema.values import Comparison
from compile_gate.schema.variants import COMPILED_AGAIN, EAGER, Variant


class OtherVersion(BaseRevision):
    """A version of one case that takes the base revision's place, and needs no checkout."""

    def __init__(self, load: protocol.Load, spec: CaseSpec) -> None:
        self._found = (load, spec)

    def find(self, ids: Sequence[str], suite_file: str) -> tuple[protocol.Load, CaseSpec]:
        return self._found

    def doubt(self, inputs: Inputs) -> str:
        return ""


class BuildPair:
    """The builds of two versions on one backend. A build that fails raises `WorkerError`.

    Unless `side_by_side` is set, only one build is alive at a time.
    """

    def __init__(self, backend: BuildBackend, case_config: CaseConfig, *, side_by_side: bool) -> None:
        self._backend = backend
        self._case_config = case_config
        self._side_by_side = side_by_side
        self._executor = Executor(backend)
        backend.has_base()

    def _do(self, step: steps.Step) -> Any:
        outcome, _ = self._executor.execute(step)
        if isinstance(outcome, steps.Failed):
            self._executor.execute(steps.StopStep())
            raise WorkerError(outcome.worker_failure, outcome.failure.phase, outcome.failure.log)
        return outcome

    def _build(self, request: BuildRequest) -> protocol.Built:
        self._do(steps.StartStep(requests=(request,), need=None, goal=steps.Goal()))
        built: protocol.Built = self._do(steps.AwaitStep(builds=(request.build,)))[request.build]
        return built

    def compare_eager(self) -> Comparison:
        """Run both versions eagerly, and return how this one's values differ from the other's."""
        request = protocol.Compare(subject=EAGER, eager=of_base(EAGER), tolerances=self._case_config.tolerances)
        recorded = self._case_config.recorded
        for variant in (request.eager, request.subject):
            self._do(steps.StopStep())
            self._backend.admit(Need(size_bytes=None, alone=True))
            built = self._build(BuildRequest(build=Build(variant=variant), recorded=recorded, passes=RECORDED_PASSES))
            if built.recording_problem:
                self._do(steps.StopStep())
                raise WorkerError(protocol.WorkerFailure(kind="gate", message=built.recording_problem), "", "")
        comparison: Comparison = self._do(steps.CompareStep(by=Build(variant=EAGER), request=request))
        self._do(steps.StopStep())
        return comparison

    def _time_together(self, builds: dict[TimedAs, Build]) -> Sample:
        self._backend.admit(Need(size_bytes=None, alone=True))
        for build in builds.values():
            self._build(BuildRequest(build=build))
        sample: Sample = self._do(steps.TimeStep(builds=builds, tolerance=self._case_config.rules.latency.tolerance))
        self._do(steps.StopStep())
        return sample

    def time(self, other: Variant) -> PairedTimes:
        """Time this version's compiled build beside the `other` build of the other version, in fresh workers."""
        ours, theirs = Build(variant=COMPILED_AGAIN), Build(variant=of_base(other))
        if self._side_by_side:
            sample = self._time_together({"base": theirs, "subject": ours})
        else:
            sample = self._time_together({"base": theirs}).followed_by(self._time_together({"subject": ours}))
        before_us = typical(sample.calls_us("base"))
        return PairedTimes(before_us=before_us, after_us=before_us * sample.base_ratio(), against_eager=other == EAGER)


def fits_twice(case_config: CaseConfig) -> bool:
    """Whether two builds of a case may be alive at once."""
    return (
        not case_config.spec.exclusive and 2 * (case_config.footprint_bytes or 0) <= case_config.capacity.device_bytes
    )


def mean_times(samples: Sequence[PairedTimes]) -> PairedTimes:
    """Return the geometric means of several pairs of times."""
    before_us = statistics.geometric_mean(sample.before_us for sample in samples)
    after_us = statistics.geometric_mean(sample.after_us for sample in samples)
    return dataclasses.replace(samples[0], before_us=before_us, after_us=after_us)

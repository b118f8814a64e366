"""The real planner and judge on given times, in place of workers. The benchmark and the tests share it."""

from collections.abc import Sequence
from dataclasses import dataclass

from compile_gate.checks.registry import TIMED
from compile_gate.config.checks import Rules
from compile_gate.engine.cases import planner, steps
from compile_gate.engine.cases.case_config import Capacity, CaseConfig
from compile_gate.engine.timing.samples import Sample
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.measurement import BaselineData, Measurement
from compile_gate.schema.protocol import Block, Built, DeviceTime
from compile_gate.schema.record import Location
from compile_gate.schema.results import CaseResult

SPEC = CaseSpec(id="s/f", suite_file="gate_s.py", location=Location(file="gate_s.py", line=1))
CASES_IN_A_RUN = 20


@dataclass(frozen=True)
class Process:
    """The times of one sample. `base_ratio` is the subject's wall time over that of the base revision."""

    subject_us: float
    eager_us: float
    base_ratio: float | None = None
    disturbed: bool = False
    device_us: float | None = None
    base_device_us: float | None = None

    def sample(self, step: steps.TimeStep) -> Sample:
        times = {"subject": self.subject_us, "eager": self.eager_us, "base": self.subject_us / (self.base_ratio or 1)}
        blocks = {name: [Block(calls_us=((times[name],) * 2,), wall_us=times[name])] for name in step.builds}
        device_us = {"subject": self.device_us, "base": self.base_device_us}
        on_device = {name: DeviceTime(total_us=us) for name in step.builds if (us := device_us.get(name))}
        return Sample(blocks, ["busy"] if self.disturbed else [], on_device=on_device)


def run_case(
    counted: Measurement,
    processes: Sequence[Process],
    rules: Rules,
    stored: BaselineData | None,
    *,
    against: bool = False,
) -> CaseResult:
    """One case of a run, judged on time alone. Without `stored` and `against`, it is measured for a baseline."""
    case_config = CaseConfig(
        spec=SPEC,
        runner="simulated",
        environment=counted.environment,
        rules=rules,
        checks=TIMED,
        stored=stored,
        pairing="against" if against else None,
        cases=CASES_IN_A_RUN,
        refreshing=stored is None and not against,
        capacity=Capacity(builds=100, share_bytes=100, device_bytes=100),
        footprint_bytes=1,
    )

    def outcome(step: steps.Step) -> steps.StepOutcome:
        match step:
            case steps.FindBaseStep():
                return True
            case steps.AwaitStep():
                return dict.fromkeys(step.builds, Built(footprint_bytes=1))
            case steps.TimeStep():
                return processes[step.builds["subject"].sample].sample(step)
            case steps.RunProbesStep():
                return dict.fromkeys(step.builds, counted)
        return None

    return planner.run_case(case_config, lambda step: (outcome(step), 0.0))

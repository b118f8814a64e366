"""The machine on which the cases of a run are measured, and how they share it."""

from dataclasses import dataclass

import psutil

from compile_gate.engine.cases.brief import Room
from compile_gate.engine.timing.turns import Turns
from compile_gate.engine.workers import device
from compile_gate.engine.workers.admission import Admission
from compile_gate.engine.workspace import Workspace
from compile_gate.records.measurement import Environment
from compile_gate.records.protocol import Machine


@dataclass(frozen=True)
class Runner:
    workspace: Workspace
    machine: Machine
    key: str  # names its folder of baselines
    turns: Turns
    admission: Admission
    parallel: int  # how many cases run at once

    @classmethod
    def of(cls, workspace: Workspace, machine: Machine, cases: int) -> "Runner":
        key, stop = workspace.options.runner or device.runner_key(machine), workspace.stop
        return cls(workspace, machine, key, Turns(machine, stop), Admission(stop), max(1, min(workspace.jobs, cases)))

    @property
    def environment(self) -> Environment:
        assert self.machine.environment
        return self.machine.environment

    @property
    def room(self) -> Room:
        """Each case's share of two builds for each core, and of half the device's memory."""
        memory_bytes = self.machine.memory_bytes or psutil.virtual_memory().total
        return Room(builds=2 * device.cores() // self.parallel, memory_bytes=memory_bytes // 2 // self.parallel)

"""Spreads the cases of a run over the GPUs, for `--device all`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.runner import Runner
from compile_gate.schema.cases import CaseSpec


def _may_use_every_gpu(spec: CaseSpec) -> bool:
    """Whether the case picks its GPUs itself, as a script and the ranks of a process group do."""
    return bool(spec.command) or spec.processes > 1


class Devices:
    """The devices of a run. A case has one from start to end, so all its builds are timed on the same GPU."""

    def __init__(self, runner: Runner) -> None:
        self._whole_machine = runner
        self._runners = [runner]
        if runner.workspace.options.device == "all" and runner.machine.same_model:
            self._runners = runner.on_each_gpu()
        self._work_s = [0.0] * len(self._runners)  # the expected seconds of the cases that each has now
        self._lock = threading.Lock()

    @property
    def first(self) -> Runner:
        return self._runners[0]

    def batches(self, case_configs: Sequence[CaseConfig]) -> list[Sequence[CaseConfig]]:
        """Return the cases in groups, each of which must end before the next starts."""
        if self.first is self._whole_machine:
            return [case_configs]
        on_one_gpu = [case_config for case_config in case_configs if not _may_use_every_gpu(case_config.spec)]
        on_any_gpu = [case_config for case_config in case_configs if _may_use_every_gpu(case_config.spec)]
        return [on_one_gpu, on_any_gpu]

    @contextmanager
    def taking(self, spec: CaseSpec, expected_s: float) -> Iterator[Runner]:
        """Yield the runner for a case: that of the device with the least work."""
        if _may_use_every_gpu(spec):
            yield self._whole_machine
            return
        with self._lock:
            index = self._work_s.index(min(self._work_s))
            self._work_s[index] += expected_s
        try:
            yield self._runners[index]
        finally:
            with self._lock:
                self._work_s[index] -= expected_s

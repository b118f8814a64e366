"""The probes without workers, for `compile_gate.testing`: one process builds each side in turn from the same start."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from compile_gate.declare import Workload
from compile_gate.measure import frames, machine
from compile_gate.measure.internals import dynamo, precision
from compile_gate.measure.observers import breaks, fallback, recompiles
from compile_gate.measure.values import compare, randomness
from compile_gate.measure.values.recorder import RECORDED_PASSES, Recorder
from compile_gate.measure.workload.driver import Driver, WorkloadError, seeds_kept
from compile_gate.measure.workload.holdings import Holdings
from compile_gate.records.measurement import Measurement
from compile_gate.records.names import RIGHT
from compile_gate.records.protocol import Compare, Comparison, Tolerance


class _Sides:
    def __init__(self, workload: Workload, folder: Path, watch: dynamo.Watch, checks: frozenset[str]) -> None:
        self._workload, self._folder, self._watch, self._checks = workload, folder, watch, checks
        self._tensors = Holdings(workload).all_tensors()
        self.device = next((each.device for each in self._tensors if each.is_cuda), torch.device("cpu"))
        self._random = False

    def _note_position(self, number: int, index: int) -> None:
        self._watch.position = (number, index)

    def record(self, role: str, function: Callable[..., Any]) -> None:
        with ExitStack() as stack:
            if role != "compiled":
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if role == "reference":
                stack.enter_context(precision.in_float64(self._tensors))
            driver = Driver(self._workload, function, self.device)
            recorder = Recorder(driver, self._checks, lambda: 0)
            stack.callback(driver.rewind)
            if role == "eager":
                stack.enter_context(precision.noting_autocasts(recorder.autocasts))
            for number in range(RECORDED_PASSES):
                recorder.run(number, self._note_position, keep=True)
            recorder.save(self._folder / f"{role}.pt")
            self._random |= role == "eager" and recorder.drew_random
            if self._random and role != "reference":
                randomness.draw(recorder, self._folder / f"{role}.draws.pt")

    def compare(self, tolerance: Tolerance, no_reference: str = "") -> Comparison:
        tolerances = dict.fromkeys(("numerics", "gradients", "state"), tolerance)
        return compare.compare(Compare(folder=str(self._folder), tolerances=tolerances, no_reference=no_reference))

    def arbitrate(self, tolerance: Tolerance) -> Comparison:
        try:
            self.record("reference", self._workload.fn)
        except WorkloadError as error:
            return self.compare(tolerance, frames.headline(repr(error.__cause__)))
        return self.compare(tolerance)


def measure(workload: Workload, compile_kwargs: dict[str, Any], tolerance: Tolerance | None) -> Measurement:
    """Compile and run a workload; with a tolerance, compare it with eager too. It is left as it was found."""
    frames.set_root(Path.cwd())
    dynamo.forget_compiled_code()  # or an earlier test's compile would hide this one's breaks
    comparison = Comparison()
    with tempfile.TemporaryDirectory() as folder, closing(dynamo.Watch(nullcontext)) as watch, seeds_kept():
        sides = _Sides(workload, Path(folder), watch, frozenset(RIGHT if tolerance else ()))
        try:
            if tolerance:
                sides.record("eager", workload.fn)
            sides.record(
                "compiled", workload.fn if workload.self_compiled else torch.compile(workload.fn, **compile_kwargs)
            )
        except WorkloadError as error:
            raise (error.__cause__ or error) from None
        if tolerance and (comparison := sides.compare(tolerance)).wants_reference:
            comparison = sides.arbitrate(tolerance)
    return Measurement(
        environment=machine.environment(sides.device, {}),
        graph_breaks=breaks.sites(watch.breaks),
        recompiles=recompiles.by_call(watch.recompiles),
        fallbacks=fallback.faults(watch, bool(watch.runs_in_calls), []),
        mismatches=comparison.mismatches,
    )

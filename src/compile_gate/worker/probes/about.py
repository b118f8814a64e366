"""The description of a case: its definition, its size, its outputs, and the user's own metrics."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from compile_gate.declare import Metric, Workload, value_name
from compile_gate.schema.measurement import About, CustomMetric, OutputSummary
from compile_gate.system import debug_log
from compile_gate.text.quantities import significant
from compile_gate.text.wording import quote
from compile_gate.torch_compat import frames, tensors
from compile_gate.worker import machine
from compile_gate.worker.probes.replay import BlindError, Replay
from compile_gate.worker.values import calls
from compile_gate.worker.workload import chunks, trees
from compile_gate.worker.workload.driver import Driver
from compile_gate.worker.workload.workload_tensors import WorkloadTensors

if TYPE_CHECKING:
    from compile_gate.worker.suites import Case

_MAX_SUMMARIES = 3


def _setting(value: Any) -> str:
    """Return a compile setting's value as text that is the same in every run."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={_setting(item)}" for key, item in sorted(value.items()))
    if isinstance(value, (list, tuple)) and value_name(value) is None:
        return f"[{', '.join(map(_setting, value))}]"
    return value_name(value) or type(value).__name__


def _input_signature(workload_tensors: WorkloadTensors) -> str:
    """Return the distinct dtypes and shapes of the inputs as text, cut short with a checksum if it is long."""
    forms = []
    for index in range(len(workload_tensors.calls)):
        for tensor in workload_tensors.input_tensors(index).values():
            dtype = str(tensor.dtype).removeprefix("torch.")
            forms.append(f"{dtype}{tensors.shape_of(tensor)}")
    signature = " ".join(dict.fromkeys(forms)).replace(", ", ",") or "no tensors"
    if len(signature) > 100:
        return f"{signature[:80]}... #{zlib.crc32(signature.encode()):08x}"
    return signature


def _digest_of_shapes(workload_tensors: WorkloadTensors) -> str:
    """Return a checksum of the distinct shapes among the first call's inputs."""
    shapes = {str(tensors.shape_of(tensor)) for tensor in workload_tensors.input_tensors(0).values()}
    return f"{zlib.crc32(repr(sorted(shapes)).encode()):08x}"


def definition(case: Case, driver: Driver, process_group: str | None) -> dict[str, str]:
    """Return what defines the case, as text by name: its settings, parameters, flags, calls and inputs."""
    workload = driver.workload
    flags = {"grad": workload.grad, "self_compiled": workload.self_compiled}
    return {
        **{name: _setting(value) for name, value in case.compile_kwargs.items()},
        **{f"--param {name}": PurePath(text).name for name, text in case.given.items()},
        **{name: "True" for name, on in flags.items() if on},
        **case.spec.definition(process_group),
        "calls": str(len(driver.calls)),
        "inputs": _input_signature(driver.workload_tensors),
        **({"shapes": _digest_of_shapes(driver.workload_tensors)} if case.spec.is_region else {}),
        "matmul_precision": machine.matmul_precision(),
    }


class _Moments:
    """The running mean and variance of one output, over the calls of a pass."""

    def __init__(self, first: Any) -> None:
        self._shape, self._dtype = tuple(first.shape), str(first.dtype).removeprefix("torch.")
        self._count, self._mean, self._squares = 0, 0.0, 0.0  # `_squares` sums the squared deviations from the mean

    def add(self, leaf: Any) -> None:
        if isinstance(leaf, np.ndarray):
            leaf = torch.from_numpy(np.array(leaf))
        for chunk in chunks.flat_chunks(leaf):
            if chunk.is_complex():
                chunk = chunk.abs()
            values = chunk.to(torch.float64)
            variance, mean = map(float, torch.var_mean(values, correction=0))
            count = self._count + len(values)
            step = mean - self._mean
            self._squares += variance * len(values) + step * step * self._count * len(values) / count
            self._mean += step * len(values) / count
            self._count = count

    def summary(self, path: str) -> OutputSummary:
        finite = math.isfinite(self._mean)
        mean, std = None, None
        if self._count > 0 and finite and math.isfinite(self._squares):
            mean = significant(self._mean)
            std = significant(math.sqrt(self._squares / self._count))
        return OutputSummary(path=path, shape=self._shape, dtype=self._dtype, finite=finite, mean=mean, std=std)


def _as_metric(declared: Any) -> Metric:
    """Return a value of a workload's `metrics` as a `Metric`. It may be a bare number or function."""
    if isinstance(declared, Metric):
        return declared
    return Metric(declared)


class OutputNotes:
    """Statistics of one pass's first few outputs. The outputs are kept whole only if a metric needs them."""

    def __init__(self, workload: Workload) -> None:
        self._keeps = any(callable(_as_metric(declared).value) for declared in workload.metrics.values())
        self._moments: dict[str, _Moments] = {}
        self.outputs: list[Any] = []

    def add(self, output: Any) -> None:
        if self._keeps:
            self.outputs.append(calls.detached(output, clone=True))
        with debug_log.ignoring_errors("describing an output for the scorecard"), tensors.unobserved():
            for path, leaf in trees.leaves(output, "output"):
                plain = isinstance(leaf, np.ndarray) or (type(leaf) is torch.Tensor and leaf.layout == torch.strided)
                if plain and (path in self._moments or len(self._moments) < _MAX_SUMMARIES):
                    self._moments.setdefault(path, _Moments(leaf)).add(leaf)

    def summaries(self) -> tuple[OutputSummary, ...]:
        return tuple(moments.summary(path) for path, moments in self._moments.items())


def describe(driver: Driver, notes: OutputNotes) -> About:
    """Return the workload's parameter counts and output summaries, and what the user declared about it."""
    parameters = [
        weight for weight in driver.workload_tensors.weights().values() if isinstance(weight, torch.nn.Parameter)
    ]
    total, trainable = None, None
    if parameters:
        total = sum(parameter.numel() for parameter in parameters)
        trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return About(
        parameters=total,
        trainable_parameters=trainable,
        items=driver.workload.items,
        outputs=notes.summaries(),
        info={name: str(value)[:200] for name, value in driver.workload.info.items()},
        stages=tuple(driver.workload.stages),
        metrics=tuple(driver.workload.metrics),
    )


def metrics(replay: Replay) -> dict[str, CustomMetric]:
    """Return the values of the workload's own metrics."""
    return evaluate_metrics(replay.driver.workload.metrics, lambda: replay.outputs)


def evaluate_metrics(
    by_name: Mapping[str, Metric | float], outputs: Callable[[], list[Any]]
) -> dict[str, CustomMetric]:
    """Evaluate metrics. Raise `BlindError` if one of them raises or is not finite."""
    found = {}
    for name, declared in by_name.items():
        metric = _as_metric(declared)
        try:
            given = metric.value
            if callable(given):
                given = given(outputs())
            value = float(given)
        except Exception as error:
            frames.print_traceback(error)
            raise BlindError(f"the metric {quote(name)} raised {frames.quoted(error)}", users_code=True) from None
        if not math.isfinite(value):
            raise BlindError(f"the metric {quote(name)} is {value}", users_code=True)
        found[name] = CustomMetric(value=value, unit=metric.unit, better=metric.better)
    return found

"""What a case is: its definition, its size, its outputs, and the user's own figures."""

from __future__ import annotations

import math
import zlib
from contextlib import suppress
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from compile_gate.declare import Metric, value_name
from compile_gate.measure import frames, machine
from compile_gate.measure.internals import tensors
from compile_gate.measure.probes.replay import BlindError, Replay
from compile_gate.measure.workload import trees
from compile_gate.measure.workload.driver import Driver
from compile_gate.measure.workload.holdings import Holdings
from compile_gate.records.measurement import About, CustomMetric, OutputSummary
from compile_gate.records.quantities import significant
from compile_gate.records.wording import quote

if TYPE_CHECKING:
    from compile_gate.measure.suites import Case

_SUMMARIZED = 3


def _setting(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={_setting(each)}" for key, each in sorted(value.items()))
    return value_name(value) or type(value).__name__


def _input_signature(holdings: Holdings) -> str:
    """The distinct dtypes and shapes of the inputs."""
    inputs = (tensor for index in range(len(holdings.calls)) for tensor in holdings.input_tensors(index).values())
    forms = (f"{str(tensor.dtype).removeprefix('torch.')}{tensors.shape_of(tensor)}" for tensor in inputs)
    signature = " ".join(dict.fromkeys(forms)).replace(", ", ",") or "no tensors"
    return signature if len(signature) <= 100 else f"{signature[:80]}... #{zlib.crc32(signature.encode()):08x}"


def definition(case: Case, driver: Driver) -> dict[str, str]:
    workload = driver.workload
    flags = {"grad": workload.grad, "self_compiled": workload.self_compiled, "eager_only": case.spec.eager_only}
    return {
        **{name: _setting(value) for name, value in case.compile_kwargs.items()},
        **{f"--param {name}": PurePath(text).name for name, text in case.given.items()},
        **{name: "True" for name, on in flags.items() if on},
        "calls": str(len(driver.calls)),
        "inputs": _input_signature(driver.holdings),
        "matmul_precision": machine.matmul_precision(),
    }


def _summary(path: str, leaves: list[Any]) -> OutputSummary:
    values = torch.cat([torch.as_tensor(np.array(x) if isinstance(x, np.ndarray) else x).flatten() for x in leaves])
    values = (values.abs() if values.is_complex() else values).double()
    mean, std = (float(values.mean()), float(values.std(correction=0))) if values.numel() else (math.nan, math.nan)
    return OutputSummary(
        path=path,
        shape=tuple(leaves[0].shape),
        dtype=str(leaves[0].dtype).removeprefix("torch."),
        finite=bool(values.isfinite().all()),
        mean=significant(mean) if math.isfinite(mean) else None,
        std=significant(std) if math.isfinite(std) else None,
    )


def _summaries(outputs: list[Any]) -> tuple[OutputSummary, ...]:
    arrays: dict[str, list[Any]] = {}
    for path, leaf in (each for output in outputs for each in trees.leaves(output, "output")):
        if isinstance(leaf, np.ndarray) or (type(leaf) is torch.Tensor and leaf.layout == torch.strided):
            arrays.setdefault(path, []).append(leaf)
    with suppress(Exception):  # only the scorecard shows them, so no check depends on it
        return tuple(_summary(path, leaves) for path, leaves in list(arrays.items())[:_SUMMARIZED])
    return ()


def describe(driver: Driver, outputs: list[Any]) -> About:
    parameters = [each for each in driver.holdings.weights().values() if isinstance(each, torch.nn.Parameter)]
    return About(
        parameters=sum(each.numel() for each in parameters) if parameters else None,
        trainable_parameters=sum(each.numel() for each in parameters if each.requires_grad) if parameters else None,
        items=driver.workload.items,
        outputs=_summaries(outputs),
        info={name: str(value)[:200] for name, value in driver.workload.info.items()},
        stages=tuple(driver.workload.stages),
        metrics=tuple(driver.workload.metrics),
    )


def metrics(replay: Replay) -> dict[str, CustomMetric]:
    found = {}
    for name, declared in replay.driver.workload.metrics.items():
        metric = declared if isinstance(declared, Metric) else Metric(declared)
        try:
            value = float(metric.value(replay.outputs) if callable(metric.value) else metric.value)
        except Exception as error:
            frames.print_traceback(error)
            raise BlindError(f"the metric {quote(name)} raised {frames.quoted(error)}", users_code=True) from None
        if not math.isfinite(value):
            raise BlindError(f"the metric {quote(name)} is {value}", users_code=True)
        found[name] = CustomMetric(value=value, unit=metric.unit, better=metric.better)
    return found

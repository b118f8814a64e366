"""What a case is: its definition, its size, its outputs, and the user's own figures."""

from __future__ import annotations

import math
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from compile_gate.declare import Metric, Workload, value_name
from compile_gate.measure.workload import trees
from compile_gate.measure.workload.driver import Driver
from compile_gate.records.errors import GateError
from compile_gate.records.measurement import About, CustomMetric, OutputSummary
from compile_gate.records.quantities import significant

if TYPE_CHECKING:
    from compile_gate.measure.suites import Case

_SUMMARIZED = 3


def _setting(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={_setting(each)}" for key, each in sorted(value.items()))
    return value_name(value) or type(value).__name__


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it refuses to answer once the per-backend setting has been used
        return str(torch.backends.cuda.matmul.fp32_precision)


def uses_tf32(device: torch.device, convolutions: bool) -> bool:
    return device.type == "cuda" and (convolutions or _matmul_precision() not in ("highest", "ieee", "none"))


def definition(case: Case, driver: Driver, signature: str) -> dict[str, str]:
    workload = driver.workload
    flags = {"grad": workload.grad, "self_compiled": workload.self_compiled, "eager_only": case.spec.eager_only}
    return {
        **{name: _setting(value) for name, value in case.compile_kwargs.items()},
        **{f"--param {name}": PurePath(text).name for name, text in case.given.items()},
        **{name: "True" for name, on in flags.items() if on},
        "calls": str(len(driver.calls)),
        "inputs": signature,
        "matmul_precision": _matmul_precision(),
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


def describe(driver: Driver, outputs: list[Any]) -> About:
    parameters = [each for each in driver.holdings.weights().values() if isinstance(each, torch.nn.Parameter)]
    arrays: dict[str, list[Any]] = {}
    for path, leaf in (each for output in outputs for each in trees.leaves(output, "output")):
        if isinstance(leaf, np.ndarray) or (type(leaf) is torch.Tensor and leaf.layout == torch.strided):
            arrays.setdefault(path, []).append(leaf)
    return About(
        parameters=sum(each.numel() for each in parameters) if parameters else None,
        trainable_parameters=sum(each.numel() for each in parameters if each.requires_grad) if parameters else None,
        items=driver.workload.items,
        outputs=tuple(_summary(path, leaves) for path, leaves in list(arrays.items())[:_SUMMARIZED]),
        info={name: str(value)[:200] for name, value in driver.workload.info.items()},
    )


def metrics(workload: Workload, outputs: list[Any]) -> dict[str, CustomMetric]:
    found = {}
    for name, declared in workload.metrics.items():
        metric = declared if isinstance(declared, Metric) else Metric(declared)
        value = float(metric.value(outputs) if callable(metric.value) else metric.value)
        if not math.isfinite(value):
            raise GateError(f"the metric {name!r} is {value}")
        found[name] = CustomMetric(value=value, unit=metric.unit, better=metric.better)
    return found

"""Runs a plugin's check on a settled build, and turns what it returns into plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from compile_gate.declare import Workload
from compile_gate.plugins import CheckResult, Problem
from compile_gate.schema.measurement import PluginFigures
from compile_gate.schema.plugins import PluginCall, PluginProblem
from compile_gate.text.masking import mask_message
from compile_gate.torch_compat import frames
from compile_gate.worker import plugin_modules
from compile_gate.worker.probes import about, kernels
from compile_gate.worker.probes.replay import BlindError, Replay
from compile_gate.worker.values import calls
from compile_gate.worker.workload.driver import RECORDED_PASS_SEED

# These bounds keep a baseline and a results file readable, whatever a plugin returns.
_MAX_ITEMS = 500
_MAX_CHARACTERS = 1000


@dataclass(frozen=True)
class _ReplayedBuild:
    """The `CheckedBuild` that a plugin's check is given."""

    _replay: Replay
    options: Mapping[str, Any]

    @property
    def workload(self) -> Workload:
        return self._replay.driver.workload

    @property
    def device(self) -> torch.device:
        return self._replay.driver.device

    def run(self) -> list[Any]:
        driver = self._replay.driver
        with driver.pass_until(len(driver.calls) - 1, RECORDED_PASS_SEED) as indexes:
            return [calls.detached(driver.invoke(index), clone=True) for index in indexes]

    def kernels(self) -> dict[str, float]:
        return kernels.by_full_name(self._replay)


def _as_record(problem: Problem) -> PluginProblem:
    if not isinstance(problem, Problem):
        raise TypeError(f"`problems` is a list of `Problem`, not of {type(problem).__name__}")
    place = frames.event(list(problem.stack), "")
    return PluginProblem(
        message=mask_message(str(problem.message))[:_MAX_CHARACTERS],
        fix=mask_message(str(problem.fix))[:_MAX_CHARACTERS],
        location=place.location,
        code=place.code,
    )


def _figures(result: CheckResult, build: _ReplayedBuild) -> PluginFigures:
    """Return a check's result as plain data, or raise if it does not follow the protocol."""
    if not isinstance(result, CheckResult):
        raise TypeError(f"a check returns a CheckResult or None, not a {type(result).__name__}")
    if len(result.metrics) > _MAX_ITEMS:
        raise ValueError(f"a check has up to {_MAX_ITEMS} metrics, not {len(result.metrics):,}")
    if not all(isinstance(name, str) and 0 < len(name) <= _MAX_CHARACTERS for name in result.metrics):
        raise TypeError("`metrics` is a dict with names as keys")
    problems = tuple(map(_as_record, list(result.problems)[:_MAX_ITEMS]))
    return PluginFigures(metrics=about.evaluate_metrics(result.metrics, build.run), problems=problems)


def read(replay: Replay, call: PluginCall) -> PluginFigures | None:
    """Return what a plugin's check finds, or None if it does not apply. Raise `BlindError` if it raises anything."""
    build = _ReplayedBuild(replay, call.options)
    try:
        check = plugin_modules.function_of(call.module, "CHECKS", call.name, call.pythonpath)
        result = check(build)
        return None if result is None else _figures(result, build)
    except BlindError as error:
        raise BlindError(str(error), fix=error.fix, users_code=True) from None
    except (Exception, SystemExit) as error:
        frames.print_traceback(error)
        raise BlindError(f"its plugin raised {frames.quoted(error)}", users_code=True) from None

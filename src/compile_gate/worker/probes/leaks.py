"""What calls keep for good.

Between passes the gate puts a workload's objects back as they were, which would hide a leak. So if a pass keeps any
memory, further passes leave them alone, and go on until the growth stops or a bound is reached. The bounds are counts
and not times, so that the answer is the same on every machine.
"""

import gc
import itertools
import math
from contextlib import nullcontext

import torch

from compile_gate.declare import Context, Workload
from compile_gate.torch_compat import profiler
from compile_gate.worker import blame, ranks
from compile_gate.worker.observers.captures import live_bytes
from compile_gate.worker.planted import canary, random_calls
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.workload.driver import SEED, Driver, WorkloadError

_MAX_CALLS, _MAX_OPERATORS, _CALLS_IN_A_ROUND = 1100, 200_000, 16
_MAX_HOST_BYTES, _MAX_DEVICE_SHARE = 2**30, 0.08


def _kept_by(driver: Driver, passes: int, *, restored: bool) -> int:
    """The bytes of tensors, on the device and the host, that these passes add."""
    cuda = driver.device.type == "cuda"
    calls = driver.one_pass(SEED)
    first = [next(calls)] if restored else []  # what restoring frees is not counted

    def run() -> None:
        for index in itertools.chain(first, calls) if restored else ():
            driver.invoke(index)
        for _ in range(0 if restored else passes):
            for index in driver.one_pass(values_only=True):
                driver.invoke(index)
        gc.collect()

    gc.collect()
    before = live_bytes(driver.device) if cuda else 0
    with ranks.in_step():
        on_host = profiler.host_bytes_kept(run)
    return on_host + (live_bytes(driver.device) - before if cuda else 0)


def bytes_per_call(replay: Replay) -> float:
    driver, calls = replay.driver, len(replay.driver.calls)
    if not ranks.on_any((rate := _kept_by(driver, 1, restored=True) / calls) > 0):
        return 0.0
    operators = sum(session.events for session in replay.profiled().sessions) / calls
    calls_left, bytes_left = (
        min(_MAX_CALLS, max(_CALLS_IN_A_ROUND, _MAX_OPERATORS / max(operators, 1))),
        _MAX_HOST_BYTES,
    )
    if driver.device.type == "cuda":
        bytes_left = int(_MAX_DEVICE_SHARE * torch.cuda.get_device_properties(driver.device).total_memory)
    # A container that grows makes Dynamo compile again and again.
    with torch.compiler.set_stance("eager_on_recompile") if replay.observers.dynamo.graphs else nullcontext():
        passes = 1
        while ranks.on_any(rate > 0 and calls_left > 0 and bytes_left > 0):
            try:
                kept = _kept_by(driver, passes, restored=False)
            except WorkloadError as error:  # unless memory ran out, it has reached a capacity of its own
                return round(rate, 1) if blame.refusal_for(error).kind == "resources" else 0.0
            rate = kept / (passes * calls) if rate > 0 else 0.0  # it may go on only for another rank's sake
            calls_left, bytes_left = calls_left - passes * calls, bytes_left - kept
            passes = max(1, min(math.ceil(_CALLS_IN_A_ROUND / calls), int(bytes_left / max(rate * calls, 1))))
            passes = ranks.least(passes)
    return max(0.0, round(rate, 1))


@canary(backend="aot_eager")
def leaky(ctx: Context, planted: bool) -> Workload:
    compiled = torch.compile(torch.sin, **ctx.compile_kwargs)
    kept: list[torch.Tensor] = []

    def step(x: torch.Tensor) -> torch.Tensor:
        kept.append(compiled(x))
        del kept[: 0 if planted else -5]
        return kept[-1]

    return Workload(step, random_calls(ctx, 4), self_compiled=True)

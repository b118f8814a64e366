"""Detection of memory that calls keep and never free.

Between passes the gate restores a workload's objects, which would hide a leak. So if a pass keeps any memory, further
passes run without restoring the objects, until the growth stops or a limit is reached. The limits are counts and not
times, so that the answer is the same on every machine.
"""

import gc
import itertools
import math
from contextlib import nullcontext

import torch

from compile_gate.declare import Context, Workload
from compile_gate.torch_compat import hooks, profiler
from compile_gate.torch_compat.cuda_graphs import live_bytes
from compile_gate.worker import blame, ranks
from compile_gate.worker.planted import canary, random_calls
from compile_gate.worker.probes.replay import Replay
from compile_gate.worker.workload.driver import SEED, Driver, WorkloadError

_MAX_CALLS, _MAX_OPERATORS, _CALLS_IN_A_ROUND = 1100, 200_000, 16
_MAX_HOST_BYTES, _MAX_DEVICE_SHARE = 2**30, 0.08


def _bytes_kept(driver: Driver, passes: int, *, restored: bool) -> int:
    """Run passes, and return the bytes of CPU and GPU tensors that they leave allocated.

    If `restored` is set, run one pass from the restored start. Otherwise, run `passes` passes and leave the workload's
    objects as each pass left them.
    """
    cuda = driver.device.type == "cuda"
    calls = driver.one_pass(SEED)
    first = [next(calls)] if restored else []  # restore first, so that the memory this frees is not counted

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
    """Return the bytes that each call leaks, or 0 if the growth stops within the limits."""
    driver, calls = replay.driver, len(replay.driver.calls)
    if not ranks.on_any((rate := _bytes_kept(driver, 1, restored=True) / calls) > 0):
        return 0.0
    operators = sum(session.events for session in replay.profiled().sessions) / calls
    calls_left, bytes_left = (
        min(_MAX_CALLS, max(_CALLS_IN_A_ROUND, _MAX_OPERATORS / max(operators, 1))),
        _MAX_HOST_BYTES,
    )
    if driver.device.type == "cuda":
        bytes_left = int(_MAX_DEVICE_SHARE * torch.cuda.get_device_properties(driver.device).total_memory)
    # Prevent recompiles: a growing container would cause one after another.
    may_compile = replay.observers.dynamo.graphs or hooks.failed("graphs")
    with torch.compiler.set_stance("eager_on_recompile") if may_compile else nullcontext():
        passes = 1
        while ranks.on_any(rate > 0 and calls_left > 0 and bytes_left > 0):
            try:
                kept = _bytes_kept(driver, passes, restored=False)
            except WorkloadError as error:  # unless memory ran out, the workload hit its own size limit: no leak
                return round(rate, 1) if blame.worker_failure_for(error).kind == "resources" else 0.0
            rate = kept / (passes * calls) if rate > 0 else 0.0  # a rank without a leak runs on only to stay in step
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

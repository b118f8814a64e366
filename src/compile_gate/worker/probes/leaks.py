"""Detection of memory that calls keep and never free.

Between passes the gate restores a workload's objects, which would hide a leak. So if a pass keeps any memory, further
passes run without restoring the objects, until the growth stops or a limit is reached. The limits are counts and not
times, so that the answer is the same on every machine.
"""

import gc
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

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


def _gpu_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return live_bytes(device)


def _bytes_kept(driver: Driver, indexes: Iterable[int]) -> int:
    """Run these calls, and return the bytes of CPU and GPU tensors that they leave allocated."""

    def run() -> None:
        for index in indexes:
            driver.invoke(index)
        gc.collect()

    gc.collect()
    before = _gpu_bytes(driver.device)
    with ranks.in_step():
        on_host = profiler.host_bytes_kept(run)
    return on_host + _gpu_bytes(driver.device) - before


def _restored_pass(driver: Driver) -> Iterator[int]:
    """Restore the workload now, so that the memory this frees is not counted, and return the calls of a pass."""
    indexes = driver.one_pass(SEED)
    first = next(indexes)
    return itertools.chain([first], indexes)


def _unrestored_passes(driver: Driver, passes: int) -> Iterator[int]:
    """Yield the calls of several passes, which leave the workload's objects as the pass before left them."""
    for _ in range(passes):
        yield from driver.one_pass(values_only=True)


def _byte_limit(device: torch.device) -> int:
    """Return how much memory a leak may take before the probe stops."""
    if device.type == "cuda":
        return int(_MAX_DEVICE_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return _MAX_HOST_BYTES


def bytes_per_call(replay: Replay) -> float:
    """Return the bytes that each call leaks, or 0 if the growth stops within the limits."""
    driver = replay.driver
    calls = len(driver.calls)
    rate = _bytes_kept(driver, _restored_pass(driver)) / calls
    if not ranks.on_any(rate > 0):
        return 0.0
    operators = sum(session.events for session in replay.profiled().sessions) / calls
    calls_left = min(_MAX_CALLS, max(_CALLS_IN_A_ROUND, _MAX_OPERATORS / max(operators, 1)))
    bytes_left = _byte_limit(driver.device)
    with ExitStack() as contexts:
        if replay.observers.dynamo.graphs or hooks.failed("graphs"):
            # Prevent recompiles: a growing container would cause one after another.
            contexts.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        passes = 1
        while ranks.on_any(rate > 0 and calls_left > 0 and bytes_left > 0):
            try:
                kept = _bytes_kept(driver, _unrestored_passes(driver, passes))
            except WorkloadError as error:
                if blame.worker_failure_for(error).kind == "resources":
                    return round(rate, 1)
                return 0.0  # the workload hit its own size limit, so it does not leak
            if rate > 0:  # a rank without a leak runs on only to stay in step
                rate = kept / (passes * calls)
            calls_left -= passes * calls
            bytes_left -= kept
            affordable_passes = int(bytes_left / max(rate * calls, 1))
            passes = ranks.least(max(1, min(math.ceil(_CALLS_IN_A_ROUND / calls), affordable_passes)))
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

"""Device time: how long the GPU's kernels run in a call, not counting time on the host.

This is the sum of the durations that the GPU itself reports. So it does not matter whether the call synchronises, fills
the launch queue or uses other streams, nor how long the GPU waits between two kernels. Kernels that wait for other
ranks are left out.
"""

import statistics
import time
from collections import defaultdict
from functools import partial

from compile_gate.schema.protocol import DeviceTime, TimeOnDevice
from compile_gate.system import debug_log
from compile_gate.torch_compat import profiler
from compile_gate.torch_compat.profiler import Launched, Span
from compile_gate.worker import blame
from compile_gate.worker.probes import kernels
from compile_gate.worker.probes.profiled_pass import CLOCK_MARGIN_S, LAUNCH
from compile_gate.worker.workload.driver import Driver, WorkloadError

# How long a copy to or from the host takes depends on the host's memory and on its link to the GPU.
_HOST_COPIES = ("Memcpy HtoD", "Memcpy DtoH", "Memcpy HtoH")
_RECOVERY_S = 0.3  # after this pause, a Llama 1B's kernel times on an H100 are the same with or without `rest`


def _make_passes(driver: Driver, request: TimeOnDevice) -> None:
    """Run the requested passes, and mark each call for the profiler.

    If `request.rest` is set, pause after each pass for as long as it took, so that the GPU stays under its power cap.
    """
    if request.rest:
        time.sleep(_RECOVERY_S)
    else:
        time.sleep(CLOCK_MARGIN_S)
    for _ in range(request.passes):
        began = time.perf_counter()
        for index in driver.one_pass():
            with profiler.marking_a_call():
                driver.invoke(index)
        if request.rest:
            driver.synchronize()
            time.sleep(time.perf_counter() - began)
    driver.synchronize()
    time.sleep(CLOCK_MARGIN_S)


def _timed_spans(call: Launched) -> list[Span]:
    """Return a call's device operations, except for waits for other ranks and copies to or from the host."""
    return [span for span in profiler.without_waiting(call.device) if not span.name.startswith(_HOST_COPIES)]


def _device_us(call: Launched) -> float:
    return sum(span.us for span in _timed_spans(call))


def summarize(launched: list[Launched], calls: int) -> DeviceTime:
    """Return the device time per call, in total and by kernel family.

    Like wall time, the total is each declared call's median over the passes, averaged over the calls.
    """
    complete = [list(filter(_is_complete, launched[index::calls])) for index in range(calls)]
    if not all(complete):
        return DeviceTime(problem="the profiler saw fewer kernels than launches; is another profiler attached?")
    total_us, kernels_us = 0.0, defaultdict[str, float](float)
    for passes in complete:
        sums_us = [_device_us(call) for call in passes]
        total_us += statistics.median(sums_us) / calls
        median_pass = passes[sums_us.index(statistics.median_low(sums_us))]
        for span in _timed_spans(median_pass):
            kernels_us[kernels.family(span.name)] += span.us / calls
    return DeviceTime(total_us=total_us, kernels_us=dict(kernels_us))


def _is_complete(call: Launched) -> bool:
    """Whether the profiler saw at least as many device operations as launches in this call."""
    return len(call.device) >= sum(bool(LAUNCH.match(name)) for name in call.api)


def start_profiler() -> None:
    """Run an empty session, since a process's first one takes seconds. `measure` reports any problem."""
    with debug_log.ignoring_errors("starting the profiler"):
        profiler.launched_by_calls(lambda: None)


def measure(driver: Driver, request: TimeOnDevice) -> DeviceTime:
    """Profile the requested passes, and return their device time or the reason why there is none."""
    try:
        return summarize(profiler.launched_by_calls(partial(_make_passes, driver, request)), len(driver.calls))
    except Exception as error:
        if isinstance(error, WorkloadError):
            driver.plain_pass()  # this raises if the workload fails without the profiler too
        return DeviceTime(problem=blame.probe_failure(error))

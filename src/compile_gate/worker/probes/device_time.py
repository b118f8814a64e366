"""Device time: how long the GPU's kernels run in a call, with the host taken out.

It is the sum of the durations that the GPU itself reports. So it does not matter whether the call synchronises, fills
the launch queue or uses other streams, nor how long the GPU waits between two kernels. Kernels that wait for other
ranks are left out.
"""

import statistics
import time
from collections import defaultdict
from functools import partial

from compile_gate.schema.protocol import DeviceTime, TimeOnDevice
from compile_gate.torch_compat import profiler
from compile_gate.torch_compat.profiler import Launched, Span
from compile_gate.worker import blame
from compile_gate.worker.probes import kernels
from compile_gate.worker.probes.profiled_pass import CLOCK_MARGIN_S, LAUNCH
from compile_gate.worker.workload.driver import Driver, WorkloadError

# How long a copy to or from the host takes depends on the host's memory and on its link to the GPU.
_HOST_COPIES = ("Memcpy HtoD", "Memcpy DtoH", "Memcpy HtoH")
_RECOVERY_S = 0.3  # after this pause, a Llama 1B's kernels on an H100 read the same whether or not they rest


def _make_passes(driver: Driver, request: TimeOnDevice) -> None:
    time.sleep(_RECOVERY_S if request.rest else CLOCK_MARGIN_S)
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


def _own_work(call: Launched) -> list[Span]:
    return [span for span in profiler.without_waiting(call.device) if not span.name.startswith(_HOST_COPIES)]


def summarize(launched: list[Launched], calls: int) -> DeviceTime:
    """As for wall time: the median of each declared call over the passes, averaged over the calls."""
    whole = [[call for call in launched[index::calls] if _is_whole(call)] for index in range(calls)]
    if not all(whole):
        return DeviceTime(problem="the profiler saw fewer kernels than launches; is another profiler attached?")
    total_us, kernels_us = 0.0, defaultdict[str, float](float)
    for passes in whole:
        sums_us = [sum(span.us for span in _own_work(call)) for call in passes]
        total_us += statistics.median(sums_us) / calls
        for span in _own_work(passes[sums_us.index(statistics.median_low(sums_us))]):
            kernels_us[kernels.family(span.name)] += span.us / calls
    return DeviceTime(total_us=total_us, kernels_us=dict(kernels_us))


def _is_whole(call: Launched) -> bool:
    return len(call.device) >= sum(bool(LAUNCH.match(name)) for name in call.api)


def measure(driver: Driver, request: TimeOnDevice) -> DeviceTime:
    try:
        return summarize(profiler.launched_by_calls(partial(_make_passes, driver, request)), len(driver.calls))
    except Exception as error:
        if isinstance(error, WorkloadError):
            driver.plain_pass()  # this raises if the workload fails without the profiler too
        return DeviceTime(problem=blame.probe_failure(error))

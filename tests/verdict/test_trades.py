"""A rise in kernels, launches or guards warns if the change pays for it, and fails if it buys nothing."""

import pytest
from made import failed, judge, measurement, scaled, timing

from compile_gate.schema.measurement import CompileCost, Event, Flops, Kernels, Memory

pytestmark = pytest.mark.unit

RISES = {
    "kernels": {"kernels": Kernels(per_call=30, launches_per_call=20)},
    "launches": {"kernels": Kernels(per_call=20, launches_per_call=30)},
    "guards": {"compile_cost": CompileCost(graphs=1, ops=100, guards=400, time_s=10)},
}
GAINS = {
    "FLOPs": {"flops": Flops(per_call=1e8)},
    "memory per call": {"memory": Memory(peak_bytes=2**30, working_bytes=2**18)},
    "latency": {"timing": timing(scaled(0.7))},
}


@pytest.mark.parametrize("gain", GAINS)
@pytest.mark.parametrize("rise", RISES)
def test_a_rise_that_pays_warns_and_shows_the_trade(rise, gain):
    assert failed(judge(measurement(**RISES[rise]))) == RISES[rise].keys()
    (finding,) = [each for each in judge(measurement(**RISES[rise], **GAINS[gain])).findings if each.severity != "info"]
    assert (finding.severity, finding.acceptable) == ("warn", True)
    assert finding.details[0].startswith(f"The change pays for that: {gain} fell from")


@pytest.mark.parametrize(
    "change",
    [
        {"flops": Flops(per_call=0.97e9)},
        {"flops": Flops(per_call=1e8, uncounted=("mylib.product",))},
        {**GAINS["FLOPs"], "timing": timing(scaled(1.5))},
        {**GAINS["FLOPs"], "graph_breaks": (Event(kind="item"),)},
    ],
    ids=["within the tolerance", "hidden in a custom op", "slower", "with a new break"],
)
def test_a_gain_that_is_none_pays_for_nothing(change):
    assert "kernels" in failed(judge(measurement(**RISES["kernels"], **change)))


def test_a_faster_stage_pays_for_nothing():
    before = measurement(timing=timing(stages={"head": scaled(0.5)}))
    now = measurement(**RISES["kernels"], timing=timing(stages={"head": scaled(0.2)}))
    assert failed(judge(now, before)) == {"kernels"}


def test_budgets_and_captured_operators_are_not_traded():
    now = measurement(**RISES["kernels"], **GAINS["FLOPs"])
    assert failed(judge(now, text="kernels = { max = 25 }")) == {"kernels"}
    unrolled = CompileCost(graphs=1, ops=900, guards=200, time_s=10)
    assert failed(judge(measurement(compile_cost=unrolled, **GAINS["FLOPs"]))) == {"compile_cost"}


def test_a_count_that_starts_far_below_its_floor_is_paid_for_from_the_floor():
    before, now = (CompileCost(graphs=1, ops=100, guards=guards, time_s=10) for guards in (13, 118))
    assert not failed(
        judge(measurement(compile_cost=now, **GAINS["memory per call"]), measurement(compile_cost=before))
    )

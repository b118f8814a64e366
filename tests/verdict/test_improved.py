"""A case is called improved only for a gain in a cost, and never beside a warning of a loss."""

import pytest
from made import case, measurement, outputs, timing

from compile_gate.report import view
from compile_gate.schema.measurement import Coverage, CustomMetric, Event, Flops, Kernels

pytestmark = pytest.mark.unit

FEWER_FLOPS = {"flops": Flops(per_call=1e8)}


def script(inside_ops):
    coverage = Coverage(graph_runs=10, outside_ops=None, inside_ops=inside_ops)
    return {"definition": {"command": "train"}, "coverage": coverage}


def accuracy(value):
    return {"custom": {"accuracy": CustomMetric(value=value, better="higher")}}


@pytest.mark.parametrize(
    ("now", "before", "expected"),
    [
        pytest.param(FEWER_FLOPS, {}, "improved", id="a cost fell"),
        pytest.param({}, {"graph_breaks": (Event(kind="item", per_call=1),)}, "improved", id="a break was fixed"),
        pytest.param(accuracy(0.9), accuracy(0.5), "improved", id="the user's metric"),
        pytest.param(script(200), script(100), "unchanged", id="a script does more work"),
        pytest.param({"timing": timing(eager=4000.0)}, {}, "unchanged", id="eager got slower"),
        pytest.param({**FEWER_FLOPS, "kernels": Kernels(per_call=30)}, {}, "with warnings", id="a trade"),
        pytest.param({**FEWER_FLOPS, "outputs": outputs(2.0)}, {}, "with warnings", id="other outputs"),
        pytest.param({**FEWER_FLOPS, "timing": timing([1500.0])}, {}, "with warnings", id="an unproven slowdown"),
    ],
)
def test_standing(now, before, expected):
    assert view.standing(case(now=measurement(**now), before=measurement(**before))) == expected

"""`outputs`: which output is compared with which, and how far rounding may widen the tolerance."""

import pytest
from made import judge, measurement

from compile_gate.schema.measurement import Outputs, OutputSketch

pytestmark = pytest.mark.unit


def returning(sizes, dtype="float32", coarsest=None, rounding=0.0):
    """A measurement whose outputs have these names, and are one pattern times these sizes."""
    sketches = tuple(
        OutputSketch(path=path, dtype=dtype, elements=100, rms=size, sums=(size, -size, size), rounding=rounding)
        for path, size in sizes.items()
    )
    return measurement(outputs=Outputs(sketches=sketches, dtype=coarsest or dtype, inputs=(), weights=()))


def printing(value, resolution):
    sketch = OutputSketch(path="loss", dtype="float32", elements=1, steps=(value,), resolution=resolution)
    return measurement(outputs=Outputs(sketches=(sketch,), dtype="float32", inputs=(), weights=()))


def moved(now, before):
    return any(finding.check == "outputs" for finding in judge(now, before).findings)


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        pytest.param({"b": 2, "a": 1}, False, id="in another order"),
        pytest.param({"x": 1, "y": 2}, False, id="renamed"),
        pytest.param({"a": 1, "b": 2, "c": 3}, False, id="one more"),
        pytest.param({"a": 2, "b": 1}, True, id="swapped"),
        pytest.param({"a": 2, "b": 1, "c": 3}, True, id="swapped beside one more"),
        pytest.param({"a": 5, "b": 2, "raw": 1}, True, id="the old value lives on under a new name"),
        pytest.param({"a": 2, "x": 1}, True, id="one takes the other's name"),
    ],
)
def test_an_output_that_keeps_its_name_must_keep_its_value(now, expected):
    assert moved(returning(now), returning({"a": 1, "b": 2})) == expected


@pytest.mark.parametrize("now", [{"a": 1}, {"x": 1}])
def test_one_output_cannot_stand_for_two_equal_ones(now):
    assert moved(returning(now), returning({"a": 1, "b": 1}))


@pytest.mark.parametrize(
    ("fields", "harmless", "faulty"),
    [
        pytest.param({"dtype": "bfloat16", "rounding": 0.1}, 1.2, 1.3, id="a deep model in bfloat16"),
        pytest.param({"dtype": "bfloat16", "rounding": 0.29}, 1.2, 1.3, id="far from eager in bfloat16"),
        pytest.param({"coarsest": "bfloat16", "rounding": 0.1}, 1.2, 1.3, id="float32 logits of a bfloat16 model"),
        pytest.param({"rounding": 0.29}, 1.03, 1.05, id="far from eager in float32"),
        pytest.param({"dtype": "float8_e4m3fn", "rounding": None}, 1.2, 1.3, id="unknown rounding in float8"),
        pytest.param({"dtype": "int64", "coarsest": "float8_e4m3fn"}, 1.3, 1.5, id="integers"),
    ],
)
def test_rounding_widens_the_tolerance_only_so_far(fields, harmless, faulty):
    before = returning({"a": 1}, **fields)
    assert [moved(returning({"a": size}, **fields), before) for size in (harmless, faulty)] == [False, True]


@pytest.mark.parametrize(("now", "resolution", "expected"), [(0.08, 0.01, False), (0.0, 0.1, True)])
def test_fewer_printed_digits_do_not_hide_a_change(now, resolution, expected):
    assert moved(printing(now, resolution), printing(0.0812, 1e-4)) == expected

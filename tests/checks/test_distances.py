"""A compiled value that is far from eager's warns, and fails when that is new."""

import dataclasses

import pytest
from made import case, comparison, failed, judge, measurement, rules

from compile_gate.checks.shared import distances, rounding
from compile_gate.schema.baselines import facts_of
from compile_gate.schema.measurement import EagerDistance, Outputs, OutputSketch
from compile_gate.schema.values import AgainstReference, Deviation, Difference, Distance, Place, WrongElements
from compile_gate.verdict.accept import accepted

pytestmark = pytest.mark.unit


def at(share, path="output", **fields):
    return measurement(distances={"numerics": (EagerDistance(path=path, share=share, limit=0.16, **fields),)})


def severities(judgement):
    return [finding.severity for finding in judgement.findings if finding.check == "numerics"]


@pytest.mark.parametrize(
    ("now", "before", "expected"),
    [
        (at(0.08), at(0.01), []),
        (at(0.29), at(0.01), ["fail"]),
        (at(0.29), measurement(distances={"numerics": ()}), ["fail"]),
        (at(0.29), at(0.29), ["warn"]),
        (at(0.17), at(0.15), ["warn"]),
        (at(0.9), at(0.29), ["fail"]),
        (at(0.29, "renamed"), at(0.29), ["warn"]),
        (at(1.4, ill_conditioned=True), at(0.01), ["warn"]),
        (at(1.4), at(0.17, ill_conditioned=True), ["warn"]),
        (at(1.8), at(0.17, ill_conditioned=True), ["fail"]),
        (at(0.29), measurement(), ["warn"]),
    ],
)
def test_verdict(now, before, expected):
    assert severities(judge(now, before)) == expected


def test_a_refresh_stores_a_new_distance_and_ignores_the_noise_in_a_small_one():
    old = facts_of(at(0.01))
    assert accepted(case(now=at(0.03), before=old), old).distances == old.distances
    assert not failed(judge(at(0.29), accepted(case(now=at(0.29), before=old), old)))


def nearer_to_the_reference(share, **fields):
    eager, compiled = (Distance(rms=error, relative_rms=error, relative_max=4 * error) for error in (share, 0.004))
    reference = AgainstReference(elements=4096, reference_rms=1, eager_rms=1, compiled=compiled, eager=eager)
    elements = WrongElements(
        dtype="bfloat16", total=4096, wrong=99, largest_error=1, worst_index=(0,), worst_compiled="1", worst_eager="2"
    )
    elements = dataclasses.replace(elements, eager_rms=1, error_rms=share, reference=reference, **fields)
    difference = Difference(place=Place(check="numerics", path="output", call=0), kind="elements", elements=elements)
    return comparison(difference, coarsest_dtype="bfloat16", reference_dtype="float64")


@pytest.mark.parametrize(("share", "is_far"), [(0.08, False), (0.29, True)])
def test_being_nearer_to_the_reference_excuses_only_so_much(share, is_far):
    (distance,) = distances.measure(nearer_to_the_reference(share), rules(), ["numerics"])["numerics"]
    assert (distance.share, distance.is_far) == (share, is_far)


def test_one_huge_step_does_not_widen_the_tolerance_of_the_other_outputs():
    def with_losses(*losses):
        sketch = OutputSketch(path="loss", dtype="float32", elements=len(losses), steps=losses)
        return measurement(outputs=Outputs(sketches=(sketch,), dtype="float32", inputs=(), weights=()))

    judgement = judge(with_losses(1e9, 4.0, 2.0), with_losses(1e9, 2.0, 1.0))
    assert [finding.check for finding in judgement.findings] == ["outputs"]


@pytest.mark.parametrize(("error_rms", "passes"), [(1.4, True), (1e30, False)])
def test_garbage_is_not_put_down_to_ill_conditioning(error_rms, passes):
    moved = Deviation(relative_rms=error_rms, relative_max=error_rms, size_change=error_rms)
    found = nearer_to_the_reference(error_rms, compiled_deviation=moved, perturbed_deviation=moved)
    assert rounding.is_within_perturbation(found.differences[0].elements, found) == passes

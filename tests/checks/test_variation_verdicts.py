"""What `variations` and the count of recorded CUDA graphs make of a measurement and its baseline."""

import pytest
from made import case, judge, measurement

from compile_gate.schema.baselines import facts_of
from compile_gate.schema.measurement import CudaGraphs
from compile_gate.schema.variations import (
    Edit,
    KnownVariations,
    UnorderedSum,
    Unrepeated,
    Variation,
    VariationResults,
    WrongVariation,
)
from compile_gate.verdict.accept import accepted

pytestmark = pytest.mark.unit

EDIT = Edit(path="args[0]", operation="repeat", dims=(0,), length=8)
OLDER = measurement(variations=None)


def wrong_at(size, *, deep=False):
    variation = Variation(kind="size", edits=(EDIT,), size=size, declared_size=8, compiles=deep)
    wrong = WrongVariation(variation=variation, error="planted")
    known = KnownVariations(wrong=(wrong.as_known,), deep=deep)
    return measurement(variations=known, variation_results=VariationResults(ran_compiled=4, wrong=(wrong,)))


def found(now, before):
    return [(finding.severity, finding.kind) for finding in judge(now, before).findings if finding.check != "baseline"]


@pytest.mark.parametrize(
    ("now", "before", "expected"),
    [
        pytest.param(wrong_at(100), measurement(), ("fail", "wrong_variation"), id="new"),
        pytest.param(wrong_at(100), wrong_at(100), ("warn", "known_variation"), id="known"),
        pytest.param(wrong_at(100), wrong_at(4097), ("fail", "wrong_variation"), id="far smaller than it was"),
        pytest.param(wrong_at(100), OLDER, ("warn", "wrong_variation"), id="an older baseline"),
        pytest.param(wrong_at(1, deep=True), measurement(), ("warn", "wrong_variation"), id="a baseline without deep"),
        pytest.param(wrong_at(1, deep=True), measurement(variations=KnownVariations(deep=True)), ("fail", "wrong_variation"), id="deep"),
        pytest.param(measurement(), wrong_at(100), ("info", "fixed_variation"), id="fixed"),
    ],
)  # fmt: skip
def test_a_wrong_variation_fails_only_if_the_baseline_shows_that_it_is_new(now, before, expected):
    assert found(now, before) == [expected]


def test_an_older_baseline_passes():
    assert [finding.severity for finding in judge(measurement(), OLDER).findings] == ["info"]


def test_a_refresh_without_deep_keeps_what_deep_found():
    old = facts_of(wrong_at(1, deep=True))
    assert found(measurement(), old) == []
    assert accepted(case(), old).variations == old.variations


def test_refused_variations_are_no_evidence():
    judgement = judge(measurement(variation_results=VariationResults(refused=5)))
    (status,) = [status for status in judgement.statuses if status.check == "variations"]
    assert status.status == "not_applicable" and "5" in status.reason


def summing(*operators):
    unrepeated = Unrepeated(path="output", causes=tuple(UnorderedSum(operator=name) for name in operators))
    results = VariationResults(ran_compiled=4, unrepeated=unrepeated)
    return measurement(variations=KnownVariations(unordered_sums=operators), variation_results=results)


@pytest.mark.parametrize(
    ("before", "severities"),
    [(summing("embedding"), ["warn"]), (summing("embedding", "index_add"), []), (OLDER, ["info"])],
)
def test_values_that_do_not_repeat_warn_if_an_operator_is_new(before, severities):
    assert found(summing("embedding", "index_add"), before) == [
        (severity, "nondeterministic") for severity in severities
    ]


@pytest.mark.parametrize(
    ("before", "now", "fails"),
    [(1, 12, True), (4, 9, True), (1, 3, False), (4, 8, False), (0, 6, False), (None, 12, False)],
)
def test_recorded_cuda_graphs_fail_when_they_multiply(before, now, fails):
    before, now = (measurement(cudagraphs=CudaGraphs(replays_per_call=1, recorded=count)) for count in (before, now))
    assert found(now, before) == [("fail", "regressed")] * fails
    assert not judge(now, accepted(case(now=now), facts_of(before))).findings

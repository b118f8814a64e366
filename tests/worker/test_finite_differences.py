"""Which ratios of a finite difference to its gradient count as evidence against a backward."""

import types

import pytest

from compile_gate.worker.values import finite_differences

STEPS = [1e-4, 1e-3, 1e-2, 1e-1, 1.0]


@pytest.mark.parametrize(
    ("ratios", "is_evidence"),
    [
        pytest.param([1.19, 1.02, 0.91, 0.12, 0.01], False, id="a right backward, with long steps that saturate"),
        pytest.param([0.8, 0.52, 0.5, 0.12, 0.01], True, id="a backward that is twice too large"),
        pytest.param([0.3, 0.02, 0.01, 0.01, 0.0], True, id="a backward that is unrelated to its forward"),
    ],
)
def test_a_plateau_counts_unless_shorter_steps_agree_with_the_gradient(ratios, is_evidence):
    experiment = types.SimpleNamespace(ratio=dict(zip(STEPS, ratios, strict=True)).get)
    assert finite_differences._trial(experiment, list(STEPS), 0.015).steady == is_evidence

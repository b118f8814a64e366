"""The fill values of a mask hide no wrong element, whether a tensor is kept whole or as a sketch."""

import pytest
import torch

from compile_gate.schema.protocol import Tolerance
from compile_gate.worker.values import closeness
from compile_gate.worker.values.keys import Key
from compile_gate.worker.values.recording import to_leaves
from compile_gate.worker.values.store import ValueFile

SIZE = 2**14
LEGAL = torch.arange(SIZE) % 4 == 0
KEPT = pytest.mark.parametrize("limit", [SIZE, 512], ids=["whole", "sketched"])
MASKS = pytest.mark.parametrize(
    ("fill", "dtype"),
    [
        (torch.finfo(torch.float32).min, torch.float32),
        (-1e4, torch.bfloat16),
        (-65504, torch.half),
        (1e9, torch.float32),
    ],
)


def logits():
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(0))


def compare(folder, compiled, eager, limit):
    file = ValueFile(folder)
    got, want = (next(to_leaves(Key("numerics", 0, "output"), value, file, limit))[1] for value in (compiled, eager))
    return closeness.wrong_elements(got, want, Tolerance(), torch.device("cpu"), coarsest_rtol=0)


@KEPT
@MASKS
def test_wrong_signs_are_twice_the_size_of_the_legal_values(tmp_path, limit, fill, dtype):
    compiled, eager = (values.to(dtype).masked_fill(~LEGAL, fill) for values in (-logits(), logits()))
    found = compare(tmp_path, compiled, eager, limit)
    assert found.error_rms / found.eager_rms == pytest.approx(2, rel=0.15)


@KEPT
@MASKS
def test_a_mask_in_another_place_is_found_there(tmp_path, limit, fill, dtype):
    moved = LEGAL.clone()
    moved[8192], moved[8193] = False, True
    compiled, eager = (logits().to(dtype).masked_fill(~legal, fill) for legal in (moved, LEGAL))
    assert compare(tmp_path, compiled, eager, limit).worst_index[0] in (8192, 8193)


@KEPT
def test_rounding_under_a_mask_is_no_difference(tmp_path, limit):
    compiled, eager = (values.masked_fill(~LEGAL, -1e9) for values in (logits() * 1.7 / 1.7, logits()))
    assert not torch.equal(compiled, eager) and compare(tmp_path, compiled, eager, limit) is None


@KEPT
def test_large_values_that_are_no_mask_may_round_across_the_threshold(tmp_path, limit):
    compiled, eager = 500 * logits(), 500 * logits()
    compiled[7], eager[7] = 512.001, 511.999
    assert compare(tmp_path, compiled, eager, limit) is None

"""How ways to compile are ranked, in which order they are tried, and what is printed for the best."""

import pytest

from compile_gate.engine.tuning.ranking import ranked, to_try
from compile_gate.report import tuning
from compile_gate.schema.tuning import CompileSettings, TunedWay, Tuning

pytestmark = pytest.mark.unit
EAGER = TunedWay(settings=None, latency_us=1000)


def way(latency_us, compile_s=10, block_lists=(), **settings):
    return TunedWay(
        settings=CompileSettings(**settings), latency_us=latency_us, compile_s=compile_s, block_lists=block_lists
    )


def ranking(*ways):
    return Tuning(ranked=tuple(ranked([EAGER, *ways])))


def test_the_fastest_wins_and_its_line_is_printed():
    found = ranking(way(500), way(200, 60, mode="reduce-overhead"))
    assert tuning.code_to_write(found) == 'model = torch.compile(model, mode="reduce-overhead")'
    assert "75000 calls" in tuning.answer(found)


def test_of_two_as_fast_the_quicker_to_compile_wins():
    found = ranking(way(500, 60), way(505, 5, ("stages.0.blocks",), blocks=True, dynamic=True))
    assert tuning.code_to_write(found) == "for block in model.stages[0].blocks:\n    block.compile(dynamic=True)"


def test_eager_is_best_unless_compiling_clearly_gains():
    found = ranking(way(995), way(1500, dynamic=True))
    assert tuning.answer(found).startswith("Eager is best") and tuning.code_to_write(found) == ""
    assert tuning.rows(found)[-1][-1] == "never"


def test_eager_is_not_called_best_if_nothing_else_was_ranked():
    assert "Eager is best" not in tuning.answer(ranking())


def test_the_modes_are_tried_with_the_best_shapes():
    measured = [way(500), way(300, dynamic=False), way(600, dynamic=True)]
    left = to_try(measured, [found.settings for found in measured], cuda=True, shapes_vary=True)
    assert left[0] == CompileSettings(mode="reduce-overhead", dynamic=False)
    assert {settings.dynamic for settings in left} == {False}


@pytest.mark.parametrize(
    ("graphed_us", "first", "last"),
    [(200, "max-autotune", "max-autotune-no-cudagraphs"), (600, "max-autotune-no-cudagraphs", "max-autotune")],
)
def test_max_autotune_is_first_tried_with_cuda_graphs_only_if_the_best_way_uses_them(graphed_us, first, last):
    measured = [way(500), way(graphed_us, mode="reduce-overhead"), way(700, blocks=True)]
    left = to_try(measured, [found.settings for found in measured], cuda=True, shapes_vary=False)
    assert (left[0].mode, left[-2].dynamic, left[-1].mode) == (first, True, last)


def test_a_faster_way_lies_higher_and_a_slower_compile_further_right():
    (best_x, best_y, _, _), (x, y, _, _), (eager_x, eager_y, _, _) = tuning.plot(
        ranking(way(200, 60), way(500, dynamic=True))
    ).points
    assert best_x > x > eager_x and best_y < y < eager_y

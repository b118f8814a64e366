"""Which variations are still tried after one of them has ended a worker."""

from types import SimpleNamespace

import pytest

from compile_gate.engine.cases import steps
from compile_gate.engine.cases.screening import screen
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.values import Comparison, Difference, Place
from compile_gate.schema.variants import COMPILED, EAGER
from compile_gate.schema.variations import Edit, Variation

pytestmark = pytest.mark.unit
POSITIONS = 64


def sized(dim, size):
    edit = Edit(path="args[0]", operation="repeat", dims=(dim,), length=8)
    return Variation(kind="size", edits=(edit,), size=size, declared_size=8)


def group_with(variations, kind="error", side=None):
    """Return a build whose worker dies of a sequence beyond its table of positions, as on a GPU."""

    def ask(request, *_):
        if isinstance(request, protocol.ListVariations):
            return variations
        if isinstance(request, protocol.CompareVariation):
            return Comparison()
        is_too_long = request.variation.size > POSITIONS and request.variation.edits[0].dims == (1,)
        if is_too_long and side in (None, request.side):
            raise WorkerError(protocol.WorkerFailure(kind=kind, message="A kernel faulted."), "", "")
        output = protocol.SeenValue(place=Place(check="numerics", call=0, path="output"), digest="same")
        return protocol.VariationRun(outcome="ran", values=(output,))

    return SimpleNamespace(timeout_s=60, recorded_pass_s=1, members=[SimpleNamespace(ask=ask)])


VARIATIONS = (sized(0, 9), sized(1, 65), sized(1, 129), sized(0, 257))
STEP = steps.TryVariationsStep(
    compiled=steps.Build(variant=COMPILED),
    eager=steps.Build(variant=EAGER),
    request=protocol.ListVariations(),
    tolerances={"numerics": protocol.Tolerance()},
    same_models=True,
    eager_repeats=True,
    may_not_repeat=False,
)


def test_sizes_beyond_one_that_ended_eager_do_not_cost_the_other_variations():
    screening = screen(STEP, group_with(VARIATIONS), group_with(VARIATIONS))
    assert (screening.ran_compiled, screening.dropped, screening.untried) == (2, 2, ())


def test_what_is_left_when_the_only_worker_is_lost_is_untried_unless_it_would_be_dropped():
    screening = screen(STEP, group_with(VARIATIONS), None)
    assert (screening.ran_compiled, screening.dropped, screening.untried) == (1, 2, VARIATIONS[3:])
    assert screening.lost_worker


def test_a_variation_that_runs_out_of_memory_is_untried_like_those_after_it():
    group = group_with(VARIATIONS, "resources", "compiled")
    screening = screen(STEP, group, group_with(VARIATIONS, side="compiled"))
    assert (screening.ruled_out, screening.untried, screening.suspects) == (VARIATIONS[:1], VARIATIONS[1:], ())


def test_a_suspect_names_the_values_that_differed():
    group = group_with(VARIATIONS[:1])
    answer, ran = group.members[0].ask, []
    place = Place(check="numerics", call=0, path="output")

    def ask(request, *rest):
        ran.append(getattr(request, "variation", None))
        if request == protocol.CompareVariation(side="compiled", tolerances=STEP.tolerances) and VARIATIONS[0] in ran:
            return Comparison(differences=(Difference(place=place, kind="form"),))
        return answer(request, *rest)

    group.members[0].ask = ask
    assert [suspect.places for suspect in screen(STEP, group, None).suspects] == [{place}]

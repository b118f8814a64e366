"""Which variations are still tried after one of them has ended a worker."""

from types import SimpleNamespace

import pytest

from compile_gate.engine.cases import steps
from compile_gate.engine.cases.screening import screen
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.values import Comparison, Place
from compile_gate.schema.variants import COMPILED, EAGER
from compile_gate.schema.variations import Edit, Variation

pytestmark = pytest.mark.unit
POSITIONS = 64


def sized(dim, size):
    edit = Edit(path="args[0]", operation="repeat", dims=(dim,), length=8)
    return Variation(kind="size", edits=(edit,), size=size, declared_size=8)


def group_with(variations):
    """Return a build whose worker dies of a sequence beyond its table of positions, as on a GPU."""

    def ask(request, *_):
        if isinstance(request, protocol.ListVariations):
            return variations
        if isinstance(request, protocol.CompareVariation):
            return Comparison()
        if request.variation.size > POSITIONS and request.variation.edits[0].dims == (1,):
            raise WorkerError(protocol.WorkerFailure(kind="error", message="A kernel faulted."), "", "")
        output = protocol.SeenValue(place=Place(check="numerics", call=0, path="output"), digest="same")
        return protocol.VariationRun(outcome="ran", values=(output,))

    return SimpleNamespace(timeout_s=60, recorded_pass_s=1, members=[SimpleNamespace(ask=ask)])


def test_sizes_beyond_one_that_ended_eager_do_not_cost_the_other_variations():
    variations = (sized(1, 65), sized(1, 129), sized(0, 257))
    step = steps.TryVariationsStep(
        compiled=steps.Build(variant=COMPILED),
        eager=steps.Build(variant=EAGER),
        request=protocol.ListVariations(),
        tolerances={"numerics": protocol.Tolerance()},
        same_models=True,
        eager_repeats=True,
        may_not_repeat=False,
    )
    screening = screen(step, group_with(variations), group_with(variations))
    assert (screening.ran_compiled, screening.dropped) == (1, 2)

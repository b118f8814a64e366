"""The planner's steps for variations, against a scripted executor."""

import dataclasses

import pytest
from made import failed
from simulation import SPEC
from test_planner import FAR, Script, failure

from compile_gate.engine.cases import steps
from compile_gate.schema.variants import COMPILED, Revision
from compile_gate.schema.variations import Edit, Variation

pytestmark = pytest.mark.unit

EDIT = Edit(path="args[0]", operation="repeat", dims=(0,), length=8)
LARGE, SMALL = (Variation(kind="size", edits=(EDIT,), size=size, declared_size=8) for size in (129, 70))
SUSPECT = steps.Suspect(found=LARGE, simplest=SMALL)


def of_type(script, kind):
    return [step for step in script.steps if isinstance(step, kind)]


def confirmed(script):
    return [(step.variation, step.revision) for step in of_type(script, steps.ConfirmVariationStep)]


def test_variations_come_last_in_the_live_builds_and_start_nothing():
    script = Script()
    assert script.run().verdict == "pass" and len(script.starts) == 1
    last = [steps.TimeStep, steps.RunProbesStep, steps.DescribeStep, steps.TryVariationsStep, steps.StopStep]
    assert list(map(type, script.steps[-5:])) == last
    assert script.steps[-2].eager


def test_a_build_that_runs_alone_is_its_own_eager_side():
    script = Script()
    script.run(spec=dataclasses.replace(SPEC, exclusive=True))
    assert [step.eager for step in of_type(script, steps.TryVariationsStep)] == [None]


@pytest.mark.parametrize(
    ("wrong", "tried", "verdict"),
    [({SMALL, LARGE}, [SMALL], "fail"), ({LARGE}, [SMALL, LARGE], "fail"), (set(), [SMALL, LARGE], "pass")],
)
def test_only_fresh_builds_can_fail_a_suspect_and_its_simplest_form_goes_first(wrong, tried, verdict):
    script = Script(suspects=(SUSPECT,), is_wrong=lambda step: step.variation in wrong)
    assert script.run().verdict == verdict
    assert confirmed(script) == [(variation, Revision.CHANGE) for variation in tried]


@pytest.mark.parametrize(("in_base", "verdict"), [(True, "warn"), (False, "fail")])
def test_against_a_revision_a_wrong_variation_is_tried_there_too(in_base, verdict):
    script = Script(suspects=(SUSPECT,), is_wrong=lambda step: in_base or step.revision is Revision.CHANGE)
    assert script.run(pairing="against").verdict == verdict
    assert confirmed(script) == [(SMALL, Revision.CHANGE), (SMALL, Revision.BASE)]


def test_a_case_whose_declared_calls_are_wrong_reports_only_those():
    script = Script(compiled_error=FAR, suspects=(SUSPECT,), is_wrong=lambda step: True)
    assert failed(script.run()) == {"numerics"} and not confirmed(script)


def test_a_fault_of_the_gate_costs_only_the_variations():
    script = Script(
        fails=lambda step, need: failure(COMPILED, "gate") if isinstance(step, steps.DescribeStep) else None
    )
    result = script.run()
    assert result.verdict == "warn"
    assert [status.check for status in result.checks if status.status == "not_measured"] == ["variations"]

"""What the base revision has too never hides what the change adds, and long lists of findings are cut only in reports."""

import dataclasses

import pytest
from made import case, comparison, measurement, results, rules

from compile_gate.checks.registry import CHECKS, TIMED
from compile_gate.report import markdown, plain
from compile_gate.schema.measurement import CustomMetric, Event, Kernels, Outputs, OutputSketch
from compile_gate.schema.values import Difference, Place, WrongElements
from compile_gate.verdict.steps import mark_inherited

pytestmark = pytest.mark.unit


def beside(now, base, baseline=None):
    ours, theirs = (case(now=revision, before=baseline) for revision in (now, base))
    return mark_inherited(ours, theirs, rules(), frozenset(CHECKS) - TIMED, may_inherit=True)


def own(result):
    """The checks whose findings are the change's."""
    return {finding.check for finding in result.findings if finding.severity != "info" and not finding.inherited}


def breaks(count, per_call=1):
    lines = range(1, count + 1)
    events = (Event(kind="print", file="m.py", line=line, code=f"print({line})", per_call=per_call) for line in lines)
    return measurement(graph_breaks=tuple(events))


def recompiles(*reasons):
    return measurement(
        recompiles=tuple(Event(kind="shape", file="m.py", line=1, details=(reason,)) for reason in reasons)
    )


def two_outputs(first, second):
    values = {"first": first, "second": second}
    sketches = (OutputSketch(path=path, dtype="float32", elements=1, steps=(value,)) for path, value in values.items())
    return measurement(outputs=Outputs(sketches=tuple(sketches), dtype="float32", inputs=(), weights=()))


def metrics(loss, error):
    return measurement(custom={"loss": CustomMetric(value=loss), "error": CustomMetric(value=error)})


def kernels(count):
    return measurement(kernels=Kernels(per_call=count))


# The check, the baseline, a base that regressed, and a change that adds to that.
ADDITIONS = {
    "a break after many": ("graph_breaks", breaks(0), breaks(15), breaks(16)),
    "the base's break is met far more often": ("graph_breaks", breaks(0), breaks(1), breaks(1, per_call=50)),
    "a second recompile at one line": ("recompiles", recompiles(), recompiles("x"), recompiles("x", "y")),
    "a second output": ("outputs", two_outputs(1, 5), two_outputs(2, 5), two_outputs(2, 9)),
    "the same output, further": ("outputs", two_outputs(1, 5), two_outputs(2, 5), two_outputs(9, 5)),
    "the same figure, further": ("kernels", kernels(20), kernels(30), kernels(300)),
    "another figure creeps over": ("custom", metrics(1, 1), metrics(2, 1.04), metrics(2, 1.08)),
}


@pytest.mark.parametrize("name", ADDITIONS)
def test_what_the_change_adds_is_its_own(name):
    check, baseline, base, change = ADDITIONS[name]
    assert own(beside(change, base, baseline)) == {check}


@pytest.mark.parametrize("name", ADDITIONS)
def test_a_change_that_adds_nothing_inherits_all(name):
    _, baseline, base, _ = ADDITIONS[name]
    result = beside(base, base, baseline)
    assert (result.verdict, own(result)) == ("warn", set())


def wrong(*errors):
    """A measurement whose outputs lie this far from eager's."""
    elements = WrongElements(
        dtype="float32", total=4, wrong=4, largest_error=1, worst_index=(0,), worst_compiled="2", worst_eager="1"
    )
    differences = (
        Difference(
            place=Place(check="numerics", path=f"output[{index}]", call=0),
            kind="elements",
            elements=dataclasses.replace(elements, wrong_at_coarsest_dtype=4, eager_rms=1, error_rms=error),
        )
        for index, error in enumerate(errors)
    )
    return measurement(values=comparison(*differences))


@pytest.mark.parametrize(
    ("now", "expected"),
    [(wrong(0.6), True), (wrong(50), False), (wrong(0.5, 0.5), False)],
    ids=["about as wrong", "far more wrong", "a further value"],
)
def test_a_wrong_value_is_said_to_be_the_bases_only_if_the_change_adds_nothing(now, expected):
    (finding,) = beside(now, wrong(0.5)).findings
    assert (finding.severity, "The base revision has this too." in finding.details) == ("fail", expected)


@pytest.mark.parametrize(
    "render", [markdown.render, lambda run: "\n".join(plain.report_lines(run, ""))], ids=["comment", "terminal"]
)
def test_a_report_shows_the_changes_break_and_counts_the_inherited_ones_that_it_leaves_out(render):
    text = render(results(beside(breaks(41), breaks(40))))
    assert "print(41)" in text and text.count("Inherited") == 10 and "And 30 more" in text

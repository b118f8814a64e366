"""Correct code passes although it is hard to compare, and what excuses it hides no fault."""

import json

import pytest
from support import TESTS, UNTIMED, Project, expectations, measure_suite

pytestmark = pytest.mark.slow

RULES = """
locate_timeout = "0s"

[rules]
outputs = { severity = "fail" }
kernels = { severity = "off" }
"""


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory, device):
    return measure_suite(tmp_path_factory, device, "ordinary", RULES)


@pytest.mark.parametrize(("name", "expected"), expectations("gate_ordinary.py"))
def test_verdict(ordinary, name, expected):
    _, before, after = ordinary
    ids = [case["id"] for case in after.results["cases"] if case["id"].partition("[")[0] == f"ordinary/{name}"]
    first, *checks = expected.split()
    assert ids
    for case in ids:
        assert not before.failed(case) and not before.case(case)["errors"], before.output
        assert not after.case(case)["errors"], after.output
        if first == "none":
            assert before.case(case)["verdict"] == after.case(case)["verdict"] == "pass", after.output
        elif first == "warns":
            assert not after.failed(case) and after.findings(case, checks[0], "warn"), after.output
        else:
            assert first in after.failed(case), after.output


@pytest.mark.parametrize(
    "name", ["wrong_branch_of_cond", "wrong_body_of_while_loop", "flex_attention_in_half_precision[train=False]"]
)
def test_the_reference_works_through_higher_order_operators(ordinary, name):
    assert ordinary[1].measured(name)["values"]["reference_dtype"] == "float64", ordinary[1].output


def test_the_cases_without_a_reference_have_none(ordinary):
    assert ordinary[1].measured("rounding_without_a_reference")["values"]["reference_problem"]


def test_it_takes_the_reference_to_clear_a_random_value_that_eager_rounds_away(ordinary):
    case = ordinary[2].case("eager_rounds_a_random_value_away")
    assert "reference build" in case["build_seconds"] and [finding["check"] for finding in case["findings"]] == [
        "numerics"
    ]


def test_a_refresh_accepts_a_new_distance_which_then_warns(ordinary, tmp_path):
    name, project = "buffer_moves_far_from_eager", Project(tmp_path / "project", ordinary[0].device)
    project.copy(*(ordinary[0].root / file for file in ("baselines", "gate_ordinary.py", "compile-gate.toml")))
    project.results_file.write_text(json.dumps(ordinary[2].results))
    project.gate("refresh", "--from", project.results_file)
    run = project.gate("check", *UNTIMED, "-k", name, SIDE="after")
    assert run.code == 0 and run.findings(name, "state", "warn"), run.output


def test_against_a_revision_only_a_new_distance_fails(project):
    project.copy(TESTS / "suites/gate_ordinary.py")
    project.edit("gate_ordinary.py", 'os.environ["SIDE"] == "after"', "False")
    project.commit()
    project.edit("gate_ordinary.py", "AFTER = False", "AFTER = True")
    run = project.gate("check", "--only", "numerics", "--against", "HEAD", "-k", "as_before", "-k", "second_output")
    assert run.case("far_from_eager_as_before")["verdict"] == "warn", run.output
    (finding,) = run.findings("second_output_moves_far_from_eager", "numerics")
    assert "`output[1]`" in finding["message"]

"""Faults that no comparison of outputs shows: wrong random gradients, aliasing, lost side effects, leaks and drift."""

import json
import re

import pytest
from support import TESTS, UNTIMED, Project, expectations, measure_suite

pytestmark = pytest.mark.slow

# These changes add work on the way to what they test.
RULES = """
[[overrides]]
cases = ["loss_that_is_not_returned", "reordered_sum", "outputs_renamed", "*rows_padded_for_alignment", "dropout_gets_checkpointed"]
kernels = { severity = "off" }

[[overrides]]
cases = "strict_outputs"
outputs = { severity = "fail" }
"""


@pytest.fixture(scope="module")
def subtle(tmp_path_factory, device):
    return measure_suite(tmp_path_factory, device, "subtle", RULES)


@pytest.mark.parametrize(("name", "expected"), expectations("gate_subtle.py"))
def test_verdict(subtle, name, expected):
    _, before, after = subtle
    ids = [case["id"] for case in after.results["cases"] if case["id"].partition("[")[0] == f"subtle/{name}"]
    first, *checks = re.findall(r"\w+", expected)
    assert ids
    for case in ids:
        warned = {finding["check"] for finding in after.findings(case, severity="warn")}
        assert before.case(case)["verdict"] == "pass" and not after.case(case)["errors"], before.case(case)["findings"]
        if first == "none":
            assert not after.failed(case) and warned.isdisjoint(checks), after.case(case)["findings"]
        elif first == "warns":
            assert not after.failed(case) and warned.issuperset(checks), after.case(case)["findings"]
        else:
            assert first in after.failed(case), after.case(case)["findings"]


@pytest.mark.parametrize(
    ("name", "check", "words"),
    [
        ("new_mask_in_one_block_of_three", "gradients", r"`model\.[01]\..*own forward.* 0\.\d+ times"),
        ("one_buffer_for_every_call", "layout", "`output` of call 2 shares its memory with `output` of call 1"),
        ("view_of_a_buffer", "layout", "shares its memory with `model.mean`"),
        ("interleaved_slices", "layout", r"`strides=\(8, 1\)` compiled and `\(4, 1\)` eager"),
        ("string_not_set", "state", "`model.phase`.* went from `'idle'` to `'running'` in eager, and stayed `'idle'`"),
        ("one_of_many_outputs_moves", "outputs", r"`output\['b'\]` moved by about \d+"),
        ("loss_that_is_not_returned", "outputs", "`loss` went from .* in step 3"),
        ("strict_outputs_of_other_inputs", "outputs", "The case's inputs changed"),
        ("strict_outputs_of_other_weights", "outputs", "The case's initial weights changed"),
        ("history_of_activations", "memory", "leaks rose from 0 B to 128 B"),
        ("check_in_every_block", "graph_breaks", "met 3 times in a call, up from 1"),
    ],
)
def test_the_finding_says_what_moved(subtle, name, check, words):
    messages = [each["message"] for each in subtle[2].case(name)["findings"] if each["check"] == check]
    assert any(re.search(words, message) for message in messages), messages


@pytest.mark.parametrize(
    ("name", "check", "line"),
    [
        ("check_in_every_block", "graph_breaks", "# met in each block"),
        ("loop_over_a_dynamic_length", "recompiles", "# fixes the length"),
        ("renamed_and_specialised", "recompiles", "{5: 5, 9: 9}"),
    ],
)
def test_the_finding_names_the_line(subtle, name, check, line):
    project, _, after = subtle
    assert project.line_of("gate_subtle.py", line) in [each["location"] for each in after.findings(name, check)]


def test_correct_random_gradients_are_judged_and_wrong_ones_get_no_baseline(subtle):
    project, before, _ = subtle
    (account,) = [each for each in before.case("dropout_gets_checkpointed")["checks"] if each["check"] == "gradients"]
    assert account["status"] == "judged"
    project.results_file.write_text(json.dumps(subtle[2].results))
    copy = project.root / "accepted"
    assert "refused" in project.gate("refresh", "--from", project.results_file, "--baselines", copy).output
    assert list(copy.rglob("history_of*")) and not list(copy.rglob("new_mask_in*"))


def test_a_precision_that_only_the_compiled_build_has_is_named(subtle):
    (finding,) = subtle[2].findings("tf32_only_when_compiled", "numerics")
    assert "Only the compiled build has TF32" in finding["fix"]


def test_the_sketch_of_a_case_is_small(subtle):
    sizes = [len(json.dumps(json.loads(data).get("outputs"))) for data in subtle[0].baselines().values()]
    assert 100 < max(sizes) < 1000


def test_a_baseline_without_the_newer_figures_passes_with_a_note(subtle, tmp_path):
    project = Project(tmp_path / "project", subtle[0].device)
    project.copy(subtle[0].root / "baselines", TESTS / "suites/gate_subtle.py")
    for name, data in project.baselines().items():
        old = {key: value for key, value in json.loads(data).items() if key not in ("outputs", "shapes")}
        del old["memory"]["leaked_bytes"], old["flops"]["by_dtype"], old["compile_cost"]["uncached"]
        for event in old["graph_breaks"]:
            del event["per_call"]
        project.write(name, json.dumps(old))
    run = project.gate("check", *UNTIMED, "-k", "check_in_every_block", "-k", "dynamic_length", SIDE="before")
    assert (run.code, run.results["verdict"]) == (0, "pass") and "would record them" in run.output, run.output

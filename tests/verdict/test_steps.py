"""Findings are edited only by the steps of `verdict/`, and each later step keeps the verdict in line with them."""

import ast

import pytest
from made import case, measurement
from support import REPOSITORY

from compile_gate.schema.measurement import Kernels
from compile_gate.schema.results import Finding
from compile_gate.verdict import notes, steps

pytestmark = pytest.mark.unit

SOURCE = REPOSITORY / "src/compile_gate"
# Keywords that show that a `dataclasses.replace` edits a finding, or a case's list of them.
EDITS = {"findings", "severity", "caused_by", "inherited", "acceptable", "origin"}


def test_no_other_folder_edits_findings():
    editors = set()
    for path in SOURCE.rglob("*.py"):
        calls = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
        for call in calls:
            keywords = {keyword.arg for keyword in call.keywords}
            if keywords & EDITS and ast.unparse(call.func) in ("dataclasses.replace", "replace"):
                editors.add(path.relative_to(SOURCE).as_posix())
    # These two set the list of findings of a whole run, which belong to no case, and leave each finding as it is.
    of_whole_runs = {"schema/results_files.py", "engine/refresh.py"}
    assert {path for path in editors if not path.startswith("verdict/")} == of_whole_runs


def test_a_note_is_added_once_and_sets_the_verdict():
    note = notes.could_not_run("it raised")
    result = steps.add_note(steps.add_note(case(), note), note)
    assert (result.verdict, result.findings) == ("warn", (note,))


@pytest.mark.parametrize(("budgets_too", "verdict"), [(False, "fail"), (True, "warn")])
def test_a_refresh_accepts_a_rise_and_a_missed_budget_only_if_told_to(budgets_too, verdict):
    (rise,) = case(now=measurement(kernels=Kernels(per_call=30))).findings
    over = Finding(check="kernels", kind="over_budget", severity="fail", message="Too many.")
    result = steps.accept_by_refresh(case(findings=(rise, over)), budgets_too=budgets_too)
    assert (result.findings[0].severity, result.verdict) == ("warn", verdict)

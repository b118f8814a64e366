"""Every finding has a documented kind, and rewording findings changes nothing but their words."""

import ast
import dataclasses
import re
from typing import get_args

import pytest
from made import case, measurement, results
from support import REPOSITORY

from compile_gate.github.job import annotations
from compile_gate.report import markdown, view
from compile_gate.schema.finding_kinds import FindingKind
from compile_gate.schema.measurement import Kernels
from compile_gate.schema.results import Finding
from compile_gate.verdict.ranks import merged_findings

pytestmark = pytest.mark.unit


def test_the_manual_lists_every_kind():
    documented = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/findings.md").read_text()))
    assert set(get_args(FindingKind)) <= documented


def test_every_finding_that_the_gate_makes_is_given_a_kind():
    without_a_kind = []
    for path in (REPOSITORY / "src").rglob("*.py"):
        text = path.read_text()
        for node in ast.walk(ast.parse(text)) if "Finding(" in text else ():
            is_a_finding = isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding"
            if is_a_finding and "kind" not in {keyword.arg for keyword in node.keywords}:
                without_a_kind.append(f"{path.name}:{node.lineno}")
    assert not without_a_kind


def finding(message, subject="kernels", **fields):
    fields = {"check": "kernels", "kind": "regressed", "severity": "fail"} | fields
    return Finding(subject=subject, message=message, **fields)


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        pytest.param(finding("One."), finding("Another."), 1, id="other words"),
        pytest.param(finding("One."), finding("One.", "launches"), 2, id="another subject"),
        pytest.param(finding("One."), finding("One.", kind="over_budget"), 2, id="another kind"),
        pytest.param(finding("One.", "", kind="unknown"), finding("One.", "", kind="unknown"), 1, id="version 1, equal"),
        pytest.param(finding("One.", "", kind="unknown"), finding("Two.", "", kind="unknown"), 2, id="version 1, not"),
    ],
)  # fmt: skip
def test_findings_are_joined_by_kind_and_subject(first, second, count):
    run = results(case("s/a", findings=(first,)), case("s/b", findings=(second,)))
    assert len(merged_findings([[first], [second]])) == count
    assert len(list(annotations(run, "."))) == count
    assert markdown.render(run).count("####") == count
    notes = [dataclasses.replace(found, check="baseline", severity="info") for found in (first, second)]
    assert len(view.notes(results(*(case(findings=(note,), figures=()) for note in notes)))) == count


def test_a_figure_is_the_subject_of_its_rise():
    (rise,) = case(now=measurement(kernels=Kernels(per_call=20, launches_per_call=30))).findings
    assert rise.topic == ("kernels", "regressed", "launches")

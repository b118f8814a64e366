"""With the input `fix`, the comment shows a verified diff under its finding, and the patch is among the artifacts."""

import re
import subprocess
from pathlib import Path

import cmarkgfm
import pytest
from made import case, measurement, results
from test_action import run_steps

from compile_gate.errors import UsageError
from compile_gate.github import action_fix
from compile_gate.report import html, markdown
from compile_gate.schema.measurement import Event
from compile_gate.schema.repairs import FixTarget, Repair
from compile_gate.schema.results_files import dump_results, read_all
from compile_gate.text.masking import masked
from compile_gate.verdict.repairs import with_repairs

BREAKS = tuple(Event(kind="Data-dependent branching", file="model.py", line=line, per_call=1) for line in (3, 7))


def repaired(diff):
    target = FixTarget(case="s/f", check="graph_breaks", message="", location=BREAKS[1].location)
    repair = Repair(summary="Choose.", diff=diff, targets=(target,), verified_on=("s/f",))
    return with_repairs(results(case(now=measurement(graph_breaks=BREAKS))), [repair])


def test_a_repair_stands_under_its_own_finding_only():
    comment = markdown.render(repaired("-old\n+new\n"))
    assert comment.count("```diff") == 1 and comment.index("model.py:7") < comment.index("```diff\n-old\n+new\n```")


def test_source_in_a_diff_stays_text():
    run = repaired("+```\n+<img src=x> @someone [link](https://example.invalid)\n````\n")
    page = cmarkgfm.github_flavored_markdown_to_html(markdown.render(run))
    assert "<img" not in page + html.render(run) and "@someone" not in re.sub(r"(?s)<pre.*?</pre>", "", page)


def test_a_short_secret_beside_a_changed_line_is_masked(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    comment = markdown.render(masked(repaired(' connect("bob", "hunter2")\n-old\n+new\n')))
    assert "+new" in comment and "hunter2" not in comment


def test_a_long_diff_is_cut_at_its_end():
    comment = markdown.render(repaired("".join(f"+line {number}\n" for number in range(10_000))))
    assert "+line 0\n" in comment and len(comment) < markdown.LIMIT


@pytest.mark.parametrize(("value", "budget"), [("", ""), ("false", ""), ("True", "10min"), ("90s", "90s")])
def test_the_time_limit(value, budget):
    assert action_fix.budget_of(value) == budget


@pytest.mark.parametrize("value", ["yes", "5", "0s"])
def test_a_wrong_value_is_refused(value):
    with pytest.raises(UsageError, match="fix"):
        action_fix.budget_of(value)


def test_fix_builds_the_checks_cases_and_its_failure_changes_no_verdict(tmp_path):
    before = results(case(now=measurement(graph_breaks=BREAKS)))
    (tmp_path / "results.json").write_text(dump_results(before))
    seen = []

    def run_gate(arguments):
        seen.extend(arguments[4:])
        raise UsageError("libcst is missing")

    check = ["check", "--device=cpu", "--shard=1/2", "--param", "size=2", "--base=abc", "--", "python", "--device"]
    action_fix.add_repairs(run_gate, check, tmp_path, "1min", [])
    (after,) = read_all([tmp_path / "results.json"])
    assert seen == ["--device=cpu", "--param", "size=2", "--", "python", "--device"]
    assert after.verdict == "fail" and "libcst" in after.notes[0]


@pytest.mark.slow
def test_the_action_repairs_the_new_break_and_leaves_the_known_one(project):
    project.write("model.py", "def f(x):\n    print(end='')\n    x = x.sin()\n    return x / x.max()\n")
    project.suite(
        "import model\n@case(backend='eager')\ndef one(ctx):\n    return Workload(model.f, [(torch.rand(4),)])"
    )
    project.gate("refresh", "--skip=latency,speedup")
    project.edit("model.py", "x.max()", "x.max().item()")
    project.commit()
    outputs, _ = run_steps(project, fix="true", device="cpu", args="--skip=latency,speedup", comment="never")
    assert outputs["exit-code"] == "1" and "+    return x / x.max().detach()" in Path(outputs["markdown"]).read_text()
    assert project.git("status", "--porcelain") == ""
    subprocess.run(["git", "apply", Path(outputs["folder"], "fix.patch")], cwd=project.root, check=True)
    assert project.git("diff", "--numstat") == "1\t1\tmodel.py"

"""`bisect`: its choice of commits, and whole searches."""

import pytest
from made import case, measurement, scaled, timing
from support import UNTIMED

from compile_gate.checks.registry import TIMED
from compile_gate.engine.bisect.candidates import Candidates, standing
from compile_gate.schema.results import Failure

LINE = {str(number): [str(number - 1)] for number in range(1, 31)}


def search(parents, verdict):
    suspects, tried = Candidates(parents), 0
    while commit := suspects.next():
        suspects.learn(commit, verdict(commit))
        tried += 1
    return suspects.left, tried


@pytest.mark.parametrize("first", range(1, 31))
def test_any_of_thirty_commits_is_found_in_five_trials(first):
    left, tried = search(LINE, lambda commit: "bad" if int(commit) >= first else "good")
    assert left == [str(first)] and tried <= 5


@pytest.mark.parametrize(("broken", "left"), [("15", ["20"]), ("19", ["19", "20"]), ("20", ["20", "21"])])
@pytest.mark.parametrize("why", ["cannot run", "unsure"])
def test_a_commit_without_a_verdict_stays_a_suspect_only_beside_the_first_bad_one(broken, left, why):
    assert search(LINE, lambda commit: why if commit == broken else "bad" if int(commit) >= 20 else "good")[0] == left


def test_a_commit_on_a_merged_branch_is_found():
    parents = {"a": ["good"], "b": ["a"], "x": ["good"], "y": ["x"], "merge": ["b", "y"], "head": ["merge"]}
    assert search(parents, lambda commit: "bad" if commit in ("y", "merge", "head") else "good")[0] == ["y"]


def test_a_commit_is_good_only_on_evidence():
    def trial(times, **fields):
        return standing([case(now=measurement(timing=timing(times)), **{"reference": measurement()} | fields)], TIMED)

    assert [trial(times) for times in (scaled(1), scaled(5), [1500.0])] == ["good", "bad", "unsure"]
    assert trial(scaled(1), reference=None) == standing([None], TIMED) == "cannot run"
    assert trial(scaled(1), errors=(Failure(phase="probe", message="blind"),)) == "cannot run"


MODEL = """
import torch

def step(x):
    y = x.sin()
    # here
    return y * 2
"""
FAULTS = {"graph_breaks": "y.sum().item()", "numerics": "y = y + torch.compiler.is_compiling()", "outputs": "y = y + 1"}


def history(project, fault, first_bad, broken, count=6):
    project.suite(
        "from model import step\n@case(backend='eager')\n"
        "def f(ctx): return Workload(step, [(torch.arange(8.0, device=ctx.device),)])"
    )
    commits = []
    for number in range(count):
        text = MODEL.replace("# here", fault if number >= first_bad else "pass")
        project.write("model.py", text + ("def (:" if number == broken else f"# {number}"))
        commits.append(project.commit())
    return commits


@pytest.mark.parametrize(
    "check", ["graph_breaks", *(pytest.param(each, marks=pytest.mark.slow) for each in ("numerics", "outputs"))]
)
def test_it_names_the_commit_past_one_that_cannot_run_and_leaves_the_tree_alone(project, check):
    commits = history(project, FAULTS[check], first_bad=4, broken=2)
    project.write("model.py", "raise SystemExit('work in progress')")
    before = project.git("status", "--porcelain"), project.git("reflog"), project.git("worktree", "list")
    run = project.gate("bisect", commits[0], "-k", "s/f", "--device", "cpu", *UNTIMED)
    assert run.code == 0 and f"cannot run: {commits[2][:12]}" in run.output, run.output
    assert f"is worse in `{check}`" in run.output and f":\n{commits[4][:12]} change\n{commits[4]}\n" in run.output
    assert before == (project.git("status", "--porcelain"), project.git("reflog"), project.git("worktree", "list"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first_bad", "words", "left"), [(9, "BAD is no worse than GOOD", (0, 3)), (3, "2 commits left", (1, 3))]
)
def test_it_blames_nothing_that_it_cannot_prove(project, first_bad, words, left):
    commits = history(project, FAULTS["graph_breaks"], first_bad, broken=2, count=4)
    run = project.gate("bisect", commits[0], "-k", "s/f", "--device", "cpu", "--only", "graph_breaks")
    assert run.code == 3 and words in run.output and f"{commits[left[0]]}..{commits[left[1]]}\n" in run.output


def test_ends_in_the_wrong_order_are_refused(project):
    commits = history(project, "pass", 9, 9, count=2)
    run = project.gate("bisect", commits[1], commits[0], "-k", "s/f")
    assert run.code == 2 and "Give GOOD first" in run.output

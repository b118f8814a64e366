"""Which commit the action takes as the base of a push or a merge group, in full and in shallow clones."""

import json
import os
import subprocess
import sys

import pytest
from support import REPOSITORY, Project

from compile_gate.engine.revisions.git import Repository
from compile_gate.github.action_fetch import base_commit
from compile_gate.github.event import WorkflowEvent

NO_COMMIT = "0" * 40
ARGUMENTS = "--device cpu --only graph_breaks"


class Job:
    """A checkout of one commit as actions/checkout makes it, and the action's steps in it."""

    def __init__(self, origin, folder, commit, depth):
        self.project, self.temp = Project(folder), folder.parent
        self.project.git("init", "-q")
        self.project.git("remote", "add", "origin", origin.root.as_uri())
        self.project.git("fetch", "-q", *depth, "origin", commit)
        self.project.git("checkout", "-q", commit)

    def step(self, name, event, payload, **variables):
        (self.temp / "event.json").write_text(json.dumps({"repository": {"default_branch": "main"}, **payload}))
        (self.temp / "outputs").write_text("")
        variables |= {"GITHUB_REPOSITORY": "org/demo", "GITHUB_EVENT_NAME": event, "RUNNER_TEMP": str(self.temp)}
        variables |= {"GITHUB_EVENT_PATH": str(self.temp / "event.json"), "GITHUB_OUTPUT": str(self.temp / "outputs")}
        command = [sys.executable, REPOSITORY / "action/run.py", name]
        subprocess.run(command, cwd=self.project.root, env=os.environ | variables, capture_output=True, check=True)
        return dict(line.split("=", 1) for line in (self.temp / "outputs").read_text().splitlines())

    def base(self, event, payload):
        """Fetch, and return the base that the measuring step would pass; or the problem of the fetch."""
        outputs = self.step("fetch", event, payload)
        if outputs:
            return outputs["problem"]
        variables = {"GITHUB_REPOSITORY": "org/demo", "GITHUB_EVENT_NAME": event}
        read = WorkflowEvent.read(variables | {"GITHUB_EVENT_PATH": str(self.temp / "event.json")})
        commit = base_commit(Repository.around(self.project.root), read)
        return self.project.git("log", "-1", "--format=%s", commit)


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """Each commit is tagged with its subject. `main` has moved on by more commits than one round of fetching brings."""
    project = Project(tmp_path_factory.mktemp("origin"))
    project.git("init", "-q", "-b", "main")
    project.git("config", "uploadpack.allowAnySHA1InWant", "true")

    def branch(name, start, *subjects):
        project.git("switch", "-q", *(["-C", name, start] if start else ["--orphan", name]))
        for subject in subjects:
            project.git("commit", "-q", "--allow-empty", "-m", subject)
            project.git("tag", subject)

    branch("first", None, "root", "fork")
    branch("main", "fork", *(f"main-{number}" for number in range(1, 61)))
    branch("feature", "fork", "feature-1", "feature-2")
    branch("rebased", "main-30", "rebased-1")
    branch("release", "fork", "release-1")
    branch("queue", "release-1", "queued-1", "queued-2")
    branch("discarded", "main-58", "discarded-1")
    branch("pages", None, "pages-1", "pages-2")
    branch("updated", "feature-2")
    project.git("merge", "-q", "--no-ff", "-m", "merged-main", "main-59")
    project.git("tag", "merged-main")
    return project


@pytest.fixture(params=[["--depth=1"], []], ids=["shallow", "full"])
def checkout(origin, tmp_path, request):
    return lambda name: Job(origin, tmp_path / "job", origin.git("rev-parse", name), request.param)


@pytest.mark.parametrize(
    ("ref", "before", "after", "forced", "base"),
    [
        pytest.param("heads/feature", None, "feature-1", False, "fork", id="first push"),
        pytest.param("heads/feature", "feature-1", "feature-2", False, "fork", id="second push"),
        pytest.param("heads/feature", "feature-2", "rebased-1", True, "main-30", id="rebased"),
        pytest.param("heads/feature", "feature-2", "merged-main", False, "main-59", id="main merged in"),
        pytest.param("heads/new", None, "main-60", False, "main-59", id="branch without commits"),
        pytest.param("tags/v1", None, "main-30", False, "main-29", id="tag on main"),
        pytest.param("tags/main", None, "feature-2", False, "fork", id="tag on a branch"),
        pytest.param("heads/main", "main-57", "main-60", False, "main-57", id="default branch"),
        pytest.param("heads/main", "discarded-1", "main-60", True, "main-58", id="default branch rewritten"),
        pytest.param("heads/main", "main-60", "main-30", True, "main-29", id="default branch rewound"),
    ],
)
def test_the_base_of_a_push(origin, checkout, ref, before, after, forced, base):
    before = origin.git("rev-parse", before) if before else NO_COMMIT
    assert checkout(after).base("push", {"ref": f"refs/{ref}", "before": before, "forced": forced}) == base


def test_a_merge_group_is_not_based_on_the_entry_ahead_of_it(origin, checkout):
    group = {"base_ref": "refs/heads/release", "base_sha": origin.git("rev-parse", "queued-1")}
    assert checkout("queued-2").base("merge_group", {"merge_group": group}) == "release-1"


def test_a_branch_with_a_history_of_its_own_has_no_base(origin, checkout):
    payload = {"ref": "refs/heads/pages", "before": origin.git("rev-parse", "pages-1")}
    assert "no commit in common" in checkout("pages-2").base("push", payload)


@pytest.mark.slow
@pytest.mark.parametrize(("faulty_branch", "code"), [("feature", "1"), ("main", "0")])
def test_a_second_push_inherits_only_from_the_default_branch(project, tmp_path, faulty_branch, code):
    project.suite(
        '@case(backend="eager")\ndef f(ctx): return Workload(lambda x: (x.sin(), x.cos()), [(torch.ones(2),)])'
    )
    assert project.gate("refresh", "--only", "graph_breaks").code == 0
    project.commit()
    project.git("config", "uploadpack.allowAnySHA1InWant", "true")
    project.git("switch", "-qC", faulty_branch)
    project.edit("gate_s.py", "x.sin(), ", "x.sin(), print(end=''), ")
    before = project.commit()
    project.git("switch", "-qC", "feature")
    job = Job(project, tmp_path / "job", project.commit(), ["--depth=1"])
    payload = {"ref": "refs/heads/feature", "before": before}
    assert job.step("fetch", "push", payload) == {}
    assert job.step("measure", "push", payload, INPUT_ARGS=ARGUMENTS)["exit-code"] == code

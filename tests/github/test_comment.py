"""The sticky comment, against a stand-in for the API."""

import json
import re
import time

import pytest
from made import case, measurement, results
from stand_in import TOKEN, StandIn

from compile_gate.github.api import Api, ApiError
from compile_gate.github.comment import StickyComment, find_pull
from compile_gate.github.event import WorkflowEvent
from compile_gate.schema.measurement import Event as Break
from compile_gate.schema.results_files import dump_results

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(params=["", "/api/v3"], ids=["github.com", "enterprise"])
def github(request):
    stand_in = StandIn(request.param)
    stand_in.waits = []
    yield stand_in
    stand_in.close()


def post(github, text="hello", sha=NEW, run=2, name="", **options):
    event = WorkflowEvent("pull_request", "org/demo", "https://github.com", run, sha, None, 7, None, False)
    return StickyComment(Api(github.url, TOKEN, github.waits.append), event, 7, name, {}).post(text, **options)


def texts(github):
    return [comment["body"].partition("\n")[2] for comment in github.comments]


def test_it_is_found_across_pages_by_marker_and_author(github):
    post(github, "first")
    ours = github.comments.pop()
    for login in ("someone", None, *["other"] * 200):
        github.add(ours["body"], login)
    github.add(f"> {ours['body']}")
    github.comments.append(ours)
    post(github, "second")
    assert texts(github) == ["first"] * 203 + ["second"]


def test_each_gate_has_its_own_comment(github):
    for name in ("", "nightly -->", "", "nightly -->"):
        post(github, name or "main", name=name)
    assert texts(github) == ["main", "nightly -->"]


@pytest.mark.parametrize("head_is_known", [True, False])
def test_an_older_commit_never_overwrites_a_newer_one(github, head_is_known):
    github.pulls = [{"number": 7, "head": {"sha": NEW}}] if head_is_known else []
    post(github, "old", OLD, run=1)
    post(github, "new", NEW, run=2)
    assert "newer commit" in post(github, "old again", OLD, run=3 if head_is_known else 1)
    assert texts(github) == ["new"]


def test_on_change_updates_but_does_not_create(github):
    post(github, create=False)
    assert not github.comments
    post(github, "failed")
    post(github, "fixed", create=False)
    assert texts(github) == ["fixed"]


@pytest.mark.parametrize(
    ("fault", "least_wait"),
    [
        (("POST", 502, {}, True), 1),
        (("POST", 500, {}, False), 1),
        (("GET", 503, {}, False), 1),
        (("POST", 429, {"Retry-After": 7}, False), 7),
        (("POST", 429, {}, False), 60),
        (("GET", 403, {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time())}, False), 1),
    ],
)
def test_it_retries_without_posting_twice(github, fault, least_wait):
    github.faults = [fault]
    post(github)
    assert texts(github) == ["hello"]
    assert github.waits == [least_wait]


@pytest.mark.parametrize(
    "faults", [[("POST", 403, {}, False)], [("POST", 422, {}, False)], [("GET", 500, {}, False)] * 99]
)
def test_it_gives_up_on_what_will_not_pass(github, faults):
    github.faults = list(faults)
    with pytest.raises(ApiError, match=str(faults[0][1])):
        post(github)
    assert not github.comments and sum(github.waits) <= 180


def test_a_redirect_keeps_the_method_and_the_token_stays_at_home(github):
    github.faults = [("POST", 301, {"Location": f"{github.url}/repositories/1/issues/7/comments"}, False)]
    post(github)
    assert texts(github) == ["hello"]
    elsewhere = StandIn()
    github.faults = [("GET", 307, {"Location": f"{elsewhere.url}/x"}, False)]
    with pytest.raises(ApiError, match="refused to send the token"):
        post(github)
    elsewhere.close()
    assert not elsewhere.requests


def test_twins_from_a_race_become_one(github):
    post(github)
    github.add(github.comments[0]["body"])
    post(github, "again")
    assert texts(github) == ["again"]


FORK = {"full_name": "someone/demo", "owner": {"login": "someone"}}
EVENTS = {
    "pull_request": {"pull_request": {"number": 7, "head": {"sha": NEW, "repo": {"full_name": "org/demo"}}}},
    "merge_group": {"merge_group": {"head_ref": f"refs/heads/gh-readonly-queue/main/pr-7-{OLD}", "head_sha": NEW}},
    "push": {"after": NEW, "before": "0" * 40},
    "workflow_dispatch": {},
    "workflow_run": {"workflow_run": {"id": 5, "head_sha": NEW, "head_branch": "fix", "head_repository": FORK}},
}


def environment(github, tmp_path, name):
    (tmp_path / "event.json").write_text(json.dumps(EVENTS[name]))
    github.pulls = [{"number": 7, "head": {"sha": NEW, "label": "someone:fix" if name == "workflow_run" else None}}]
    variables = {"API_URL": github.url, "TOKEN": TOKEN, "REPOSITORY": "org/demo", "SHA": NEW, "RUN_ID": "9"}
    variables |= {"EVENT_NAME": name, "EVENT_PATH": str(tmp_path / "event.json")}
    return {f"GITHUB_{key}": value for key, value in variables.items()}


@pytest.mark.parametrize("name", EVENTS)
def test_every_event_finds_its_pull_request(github, tmp_path, name):
    event = WorkflowEvent.read(environment(github, tmp_path, name))
    assert (find_pull(Api(github.url, TOKEN), event), event.from_fork, event.base_sha) == (
        7,
        name == "workflow_run",
        None,
    )


def test_a_fork_cannot_aim_its_results_at_another_commit(github, tmp_path):
    event = WorkflowEvent.read(environment(github, tmp_path, "workflow_run"))
    github.pulls[0]["head"]["sha"] = OLD
    assert find_pull(Api(github.url, TOKEN), event) is None


def test_report_labels_a_forks_results_and_a_failure_to_post_leaves_the_verdict(github, tmp_path, project):
    project.write("bad.json", dump_results(results(case(now=measurement(graph_breaks=(Break(kind="item"),))))))
    project.write("good.json", dump_results(results(case())))
    variables = environment(github, tmp_path, "workflow_run")
    assert project.gate("report", "bad.json", "--comment", **variables).code == 1
    (text,) = texts(github)
    assert "reported by the fork's own run" in text
    assert re.search(
        r"gh run download 5 -p 'compile-gate.results.\*' -D (\S+) &&\ncompile-gate refresh --from \1\n", text
    )
    github.faults = [("PATCH", 403, {}, False)]
    run = project.gate("report", "good.json", "--comment", **variables)
    assert run.code == 0 and "not posted: 403" in run.output and "pull-requests: write" in run.output

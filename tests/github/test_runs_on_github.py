"""What differs between a clean sample and a real run: private and partial clones, merges, re-runs and own credentials."""

import dataclasses
import json
import os
import re
import ssl
import subprocess
import sys
from contextlib import closing

import pytest
import yaml
from git_server import GitServer, clone
from made import case, measurement, results
from stand_in import TOKEN, StandIn
from support import REPOSITORY, Project, fake_gh, printed_commands, tool

from compile_gate.engine.revisions.git import Commit
from compile_gate.engine.revisions.layout import Checkout
from compile_gate.errors import GateError
from compile_gate.github.api import Api, ApiError
from compile_gate.schema.cases import Shard
from compile_gate.schema.record import Location
from compile_gate.schema.results import Failure, Finding
from compile_gate.schema.results_files import dump_results, merge, read_all, read_results


@pytest.fixture
def server(tmp_path):
    with closing(GitServer(tmp_path / "served")) as running:
        yield running


def step(project, name, payload=None, **variables):
    """One step of the action: its outputs, and what it printed."""
    temp = project.root.parent
    (temp / "event.json").write_text(json.dumps(payload or {}))
    (temp / "out").write_text("")
    variables |= {"GITHUB_REPOSITORY": "org/demo", "GITHUB_EVENT_PATH": str(temp / "event.json"), "GITHUB_RUN_ID": "5"}
    variables |= {"RUNNER_TEMP": str(temp), "GITHUB_OUTPUT": str(temp / "out"), "INPUT_COMMENT": "never"}
    command = [sys.executable, *(["-I", "-S"] if name == "fetch" else []), REPOSITORY / "action/run.py", name]
    done = subprocess.run(command, cwd=project.root, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(line.split("=", 1) for line in (temp / "out").read_text().splitlines()), done.stdout


@pytest.mark.parametrize(
    "options", [["--depth=1"], ["--filter=blob:none"], ["--filter=tree:0", "--depth=1"]], ids=" ".join
)
def test_the_step_with_the_token_fetches_all_that_the_base_needs(project, server, tmp_path, options):
    library = Project(tmp_path / "library")
    library.write("model.py", "old")
    library.commit()
    project.write("model.py", "old")
    project.commit()
    project.add_submodule(library, "lib")
    project.git("config", "-f", ".gitmodules", "submodule.lib.url", "../library")
    base = project.commit()
    for each, text in ((Project(project.root / "lib"), "new"), (project, "between"), (project, "new")):
        each.write("model.py", text)
        each.commit()
    server.publish(Project(project.root / "lib"), "library")
    clone(server.publish(project, "demo"), tmp_path / "job", *options, "--recurse-submodules", "--shallow-submodules")
    job = Project(tmp_path / "job")
    job.write(".git/hooks/reference-transaction", "#!/bin/sh\ntouch ran").chmod(0o755)
    job.write("sitecustomize.py", "open('ran', 'w')")
    variables = {"GITHUB_SERVER_URL": server.url, "PYTHONPATH": str(job.root)}

    def lay_out(name):
        Checkout(tmp_path / name).check_out(Commit.find(job.root, base))

    problem = step(job, "fetch", {"before": base}, GITHUB_TOKEN="expired", **variables)[0]["problem"]
    assert "git says: " in problem and "Username" in problem and "fetch-depth" not in problem
    with pytest.raises(GateError):
        lay_out("too-early")
    assert step(job, "fetch", {"before": base}, GITHUB_TOKEN=TOKEN, **variables)[0] == {}
    server.requests.clear()
    lay_out("base")
    assert [(tmp_path / "base" / name).read_text() for name in ("model.py", "lib/model.py")] == ["old", "old"]
    assert not server.requests and not (job.root / "ran").exists()
    assert "extraheader" not in (job.root / ".git/config").read_text()


def publish(project, run, payload=None, **variables):
    folder = project.root.parent / f"results-{len(list(project.root.parent.iterdir()))}"
    Project(folder).write("results.json", dump_results(run))
    return step(project, "publish", payload, RESULTS_FOLDER=str(folder), GITHUB_JOB="gate", **variables)


def test_a_base_that_could_not_be_fetched_is_said_with_gits_reason(project):
    outputs, log = publish(project, results(case()), {"before": "a" * 40}, FETCH_PROBLEM="git says: not our ref")
    comment = (project.root / outputs["markdown"]).read_text()
    assert all("The base revision did not run" in text and "not our ref" in text for text in (comment, log))


def test_annotations_use_the_lines_of_the_head(project):
    project.write("model.py", "a\nb\nc\nd\n")
    project.commit()
    project.git("checkout", "-qb", "change")
    project.write("model.py", "a\nb\nc\nd\nitem()\n")
    head = project.commit()
    project.git("checkout", "-q", "main")
    project.write("model.py", "import x\nimport y\na\nb\nc\nd\n")
    project.commit()
    project.git("merge", "-q", "--no-edit", "change")
    finding = Finding(check="graph_breaks", severity="fail", message="New.", location=Location(file="model.py", line=7))
    run = results(dataclasses.replace(case(), findings=(finding,)))
    assert "::error file=model.py,line=5," in publish(project, run, {"pull_request": {"head": {"sha": head}}})[1]


def on(runner, *cases, **fields):
    return dataclasses.replace(results(*cases), runners=(runner,), **fields)


def test_artifact_names_differ_by_runner_shard_inputs_and_attempt(project):
    names = [
        publish(project, on("h100", case()))[0]["artifact"],
        publish(project, on("a100", case()))[0]["artifact"],
        publish(project, on("h100", case(), shard=Shard(index=1, count=2)), INPUT_SHARD="1/2")[0]["artifact"],
        publish(project, on("h100", case()), OTHER_INPUTS="gate_other.py")[0]["artifact"],
        publish(project, on("h100", case()), GITHUB_RUN_ATTEMPT="2")[0]["artifact"],
    ]
    assert len(set(names)) == len(names)
    assert re.fullmatch(r"compile-gate\.results\.h100\.1-of-2\.\w{10}\.attempt-1", names[2])


def test_only_the_last_attempt_at_each_job_is_merged(project):
    crashed = dataclasses.replace(
        results(), runners=(), verdict="error", errors=(Failure(phase="run", message="No GPU."),)
    )
    uploaded = [
        publish(project, crashed),
        publish(project, on("h100", case("s/stale"))),
        publish(project, on("a100", case("s/other_runner"))),
        publish(project, on("h100", case("s/other_job")), MATRIX_INDEX="1"),
        publish(project, on("h100", case("s/fresh")), GITHUB_RUN_ATTEMPT="2"),
    ]
    merged = merge(read_all([project.root / outputs["results"] for outputs, _ in uploaded]))
    assert [each.id for each in merged.cases] == ["s/fresh", "s/other_job", "s/other_runner"] and not merged.errors
    assert {each.name for each in merged.uploads} == {outputs["artifact"] for outputs, _ in uploaded[2:]}


def test_the_printed_commands_accept_this_attempt_or_nothing(project, tmp_path):
    unrecorded = Finding(check="baseline", severity="fail", message="None yet.", acceptable=True)

    def attempt(number, uploaded):
        run = results(dataclasses.replace(case(f"s/attempt_{number}", now=measurement()), findings=(unrecorded,)))
        outputs = publish(project, run, GITHUB_RUN_ATTEMPT=str(number))[0]
        assert read_results(project.root / outputs["results"]).uploads[0].attempt == number
        if uploaded:
            Project(tmp_path / "artifacts" / outputs["artifact"]).copy(project.root / outputs["results"])
        commands = printed_commands((project.root / outputs["markdown"]).read_text(), tmp_path)
        for path in project.root.glob("baselines/*/*/*"):
            path.unlink()
        done = subprocess.run(["sh", "-c", commands], cwd=project.root, env=fake_gh(tmp_path), capture_output=True)
        return done.returncode, [name.rpartition("/")[2] for name in project.baselines()]

    assert attempt(1, uploaded=True) == (0, ["attempt_1.json"])
    assert attempt(2, uploaded=False) == (1, [])
    assert attempt(3, uploaded=True) == (0, ["attempt_3.json"])


def test_the_refresh_workflow_pushes_with_its_own_token(project, server, tmp_path):
    project.write("baselines/a.json", "old")
    project.commit()
    clone(server.publish(project, "demo"), tmp_path / "job")
    Project(tmp_path / "job").write("baselines/a.json", "new")
    helper = '"!f() { echo username=runner; echo password=other; }; f"'
    runners_own = f'[credential]\nhelper = {helper}\n[credential "{server.url}"]\nhelper = {helper}\n'
    Project(tmp_path).write(
        "gitconfig", runners_own + f'[http "{server.url}/"]\nextraheader = Authorization: Basic eA==\n'
    )
    variables = {"GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig"), "GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"}
    variables |= {"TOKEN": TOKEN, "GITHUB_REF": "refs/heads/main", "GITHUB_SERVER_URL": server.url}
    script = yaml.safe_load((REPOSITORY / "templates/refresh.yml").read_text())["jobs"]["refresh"]["steps"][-1]["run"]
    subprocess.run(["bash", "-ec", script], cwd=tmp_path / "job", env=os.environ | variables, check=True)
    assert Project(server.folder / "demo").git("show", "main:baselines/a.json") == "new"


def test_the_api_is_reached_behind_an_authority_in_the_systems_store(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=company -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [tool("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with closing(StandIn(tls=tls)) as github:

        def comments():
            with closing(Api(github.url, TOKEN, sleep=lambda _: None)) as api:
                return api.get("repos/org/demo/issues/7/comments")

        with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
            comments()
        monkeypatch.setattr(
            ssl.SSLContext, "set_default_verify_paths", lambda self: self.load_verify_locations(certificate)
        )
        assert comments() == []

"""The action under act. This runs inside a network namespace that has only loopback: see test_action.py."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from git_server import AUTHORIZATION, GitServer
from stand_in import TOKEN, StandIn
from support import REPOSITORY, Project, fake_gh, printed_commands

UPLOAD = """
name: stand-in for upload-artifact
description: Copies the artifact to a folder.
inputs: {name: {description: n}, path: {description: p}, overwrite: {description: o}}
runs:
  using: composite
  steps:
    - shell: bash
      env: {NAME: "${{ inputs.name }}", FROM: "${{ inputs.path }}"}
      run: mkdir -p "$ARTIFACTS" && cp -r "$FROM" "$ARTIFACTS/$NAME"
"""
SUITE = """
from model import pool

@case(backend="aot_eager")
def pooling(ctx):
    assert not [name for name, value in os.environ.items() if value == "dummy-token"]
    return Workload(pool, [(torch.randn(4, 8),)])
"""


UNTIMED_RULES = '[rules]\nlatency = { severity = "off" }\nspeedup = { severity = "off" }\n'
# Its first step leaves what actions/checkout leaves in a container job: one commit, no credentials, another owner.
PRIVATE_WORKFLOW = """
on: push
jobs:
  gate:
    runs-on: self-hosted
    steps:
      - run: |
          git lfs install --skip-smudge --skip-repo
          git -c "http.extraheader=Authorization: {authorization}" clone --depth=1 --recurse-submodules \\
            --shallow-submodules {url} .
          mkdir -p .git/lfs && cp -rT {lfs} .git/lfs/objects && git lfs checkout scale.bin && git lfs install --force
          chown -R 12345 .
          if git status; then exit 1; fi
      - id: gate
        uses: org/compile-gate/no-upload@v1
      - if: always()
        uses: {upload}
        with: {{name: "${{{{ steps.gate.outputs.artifact }}}}", path: "${{{{ steps.gate.outputs.folder }}}}"}}
"""
PRIVATE_SUITE = """
from lib import model

@case(backend="aot_eager", params={"function": ["pool", "peak"]})
def pooling(ctx, function):
    assert not [name for name, value in os.environ.items() if "dummy-token" in value or name.startswith("GIT_CONFIG_")]
    return Workload(getattr(model, function), [(torch.randn(4, 8) * int(open("scale.bin").read()),)])
"""
POOL = "def pool(x):\n    return x.sum(0) / x.abs().max()\n"


class Act:
    def __init__(self, scratch):
        self.scratch, self.artifacts, self.github = scratch, scratch / "artifacts", StandIn()
        self.upload = re.search(r"actions/upload-artifact@\w+", (REPOSITORY / "action.yml").read_text())[0]
        Project(scratch / "upload").write("action.yml", UPLOAD)
        Project(scratch / "action").copy(*(REPOSITORY / name for name in ("action.yml", "no-upload", "action", "src")))

    def run(self, project, event, payload, succeeds, phrases, **variables):
        """Run the project's workflow. It must leave one comment, with these phrases. Returns the log."""
        scratch, github = self.scratch, self.github
        github.pulls = [{"number": 7, "head": {"sha": project.git("rev-parse", "HEAD")}}]
        (scratch / "event.json").write_text(json.dumps(payload))
        variables |= {"GITHUB_API_URL": github.url, "GITHUB_GRAPHQL_URL": f"{github.url}/graphql"}
        variables |= {"GITHUB_REPOSITORY": "org/demo", "COMPILE_GATE_CACHE": os.environ["COMPILE_GATE_CACHE"]}
        variables |= {"ARTIFACTS": self.artifacts}
        command = [
            *("act", event, "-e", scratch / "event.json", "-P", "self-hosted=-self-hosted", "--no-cache-server"),
            *("--cache-server-addr", "127.0.0.1", "--artifact-server-addr", "127.0.0.1", "--action-offline-mode"),
            *("--container-daemon-socket", "-", "-s", f"GITHUB_TOKEN={TOKEN}"),
            *("--local-repository", f"org/compile-gate@v1={scratch / 'action'}"),
            *("--local-repository", f"{self.upload}={scratch / 'upload'}"),
            *(word for name, value in variables.items() for word in ("--env", f"{name}={value}")),
        ]
        environment = {"PATH": os.environ["PATH"], "HOME": str(scratch)}
        environment |= {"ACT_DISABLE_VERSION_CHECK": "1", "DOCKER_HOST": f"unix://{scratch}/none.sock"}
        done = subprocess.run(command, cwd=project.root, env=environment, capture_output=True, text=True)
        log = done.stdout + done.stderr
        assert (done.returncode == 0) == succeeds, log
        assert len(github.comments) == 1, log
        assert all(phrase in self.comment for phrase in phrases), log + self.comment
        return log

    @property
    def comment(self):
        return self.github.comments[0]["body"]

    def accept(self, project):
        """With the commands that the comment prints."""
        commands = printed_commands(self.comment, self.scratch)
        return subprocess.run(["sh", "-c", commands], cwd=project.root, env=fake_gh(self.scratch)).returncode


def pull_request(scratch):
    act, project = Act(scratch), Project(scratch / "demo")
    project.write("model.py", POOL)
    project.suite(SUITE)
    project.write("compile-gate.toml", UNTIMED_RULES)
    project.write(".github/workflows/gate.yml", (REPOSITORY / "templates/single.yml").read_text())
    base, run_ids = project.commit(), iter(range(1, 10))

    def push(succeeds, *phrases):
        pull = {"number": 7, "head": {"sha": project.commit(), "ref": "change"}, "base": {"sha": base, "ref": "main"}}
        shutil.rmtree(act.artifacts, ignore_errors=True)
        payload = {"number": 7, "pull_request": pull}
        return act.run(project, "pull_request", payload, succeeds, phrases, GITHUB_RUN_ID=next(run_ids))

    push(False, "1 of 1 case has no baseline yet")
    assert act.accept(project) == 0
    push(True, "1 case passed", "loosens (0)")
    base = project.git("rev-parse", "HEAD")
    project.edit("model.py", "max()", "max().item()")
    log = push(False, "1 of 1 case regressed", "`model.py:2`")
    assert "::error file=model.py,line=2," in log, log
    assert list(act.artifacts.glob("compile-gate.results.*/failures/*/s/pooling/profile.json"))
    assert act.accept(project) == 0
    push(True, "1 case passed", "This change loosens the gate", "| graph breaks | 0 | 1 |")
    assert [method for method, path in act.github.requests if "comments" in path].count("POST") == 1


def private_push(scratch):
    """Two commits are pushed, to a repository with a submodule and LFS. One break is theirs, and one is older."""
    act, server = Act(scratch), GitServer(scratch / "served")
    project, library = Project(scratch / "demo"), Project(scratch / "library")
    library.write("model.py", POOL + "def peak(x):\n    return x / x.amax()\n")
    library.commit()
    project.commit()
    project.git("lfs", "install", "--local")
    project.git("lfs", "track", "*.bin")
    project.add_submodule(library, "lib")
    project.git("config", "-f", ".gitmodules", "submodule.lib.url", "../library")
    project.write("scale.bin", "3")
    project.suite(PRIVATE_SUITE)
    project.write("compile-gate.toml", UNTIMED_RULES)
    places = {"authorization": AUTHORIZATION, "url": f"{server.url}/demo", "lfs": scratch / "lfs", "upload": act.upload}
    project.write(".github/workflows/gate.yml", PRIVATE_WORKFLOW.format(**places))
    assert project.gate("refresh").code == 0
    project.commit()
    shutil.copytree(project.root / ".git/lfs/objects", scratch / "lfs")
    project.write("never_downloaded.bin", "large")

    def bump(old, new):
        project.edit("lib/model.py", old, new)
        Project(project.root / "lib").commit()
        return project.commit()

    base = bump("abs().max()", "abs().max().item()")
    bump("amax()", "amax().tolist()")
    payload = {"before": base, "after": project.commit(), "ref": "refs/heads/main"}
    server.publish(Project(project.root / "lib"), "library")
    server.publish(project, "demo")
    phrases = ["1 of 2 cases regressed", "`lib/model.py:4`", "Inherited: the base revision has this too", "loosens (0)"]
    for attempt in (1, 2):
        variables = {"GITHUB_SERVER_URL": server.url, "GITHUB_RUN_ATTEMPT": attempt}
        act.run(project, "push", payload, False, [*phrases, f".attempt-{attempt} "], **variables)
    assert not [path for path, with_token in server.requests if "lfs" in path or not with_token], server.requests
    (second,) = act.artifacts.glob("*.attempt-2")
    stored = project.baselines()
    second.rename(scratch / "not-uploaded")
    assert act.accept(project) == 1 and project.baselines() == stored
    (scratch / "not-uploaded").rename(second)
    assert act.accept(project) == 0 and project.baselines() != stored


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    {"pull_request": pull_request, "private_push": private_push}[sys.argv[1]](Path(sys.argv[2]))

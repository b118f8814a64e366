"""A pull request's life under act. It runs inside a network namespace that has only loopback: see test_action.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from stand_in import TOKEN, StandIn
from support import REPOSITORY, Project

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


def main(scratch):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    github, project, tools = StandIn(), Project(scratch / "demo"), Project(scratch / "tools")
    tools.write("upload/action.yml", UPLOAD)
    action = Project(scratch / "action")
    action.copy(*(REPOSITORY / name for name in ("action.yml", "action", "src")))
    project.write("model.py", "def pool(x):\n    return x.sum(0) / x.abs().max()\n")
    project.suite(SUITE)
    project.write("compile-gate.toml", '[rules]\nlatency = { severity = "off" }\nspeedup = { severity = "off" }\n')
    project.write(".github/workflows/gate.yml", (REPOSITORY / "templates/single.yml").read_text())
    base, artifacts = project.commit(), scratch / "artifacts"

    def push(succeeds, *phrases):
        head = project.commit()
        github.pulls = [{"number": 7, "head": {"sha": head}}]
        pull = {"number": 7, "head": {"sha": head, "ref": "change"}, "base": {"sha": base, "ref": "main"}}
        (scratch / "event.json").write_text(json.dumps({"number": 7, "pull_request": pull}))
        shutil.rmtree(artifacts, ignore_errors=True)
        variables = {
            "GITHUB_API_URL": github.url,
            "GITHUB_GRAPHQL_URL": f"{github.url}/graphql",
            "ARTIFACTS": artifacts,
        }
        variables |= {"GITHUB_REPOSITORY": "org/demo", "COMPILE_GATE_CACHE": os.environ["COMPILE_GATE_CACHE"]}
        command = [
            *(
                "act",
                "pull_request",
                "-e",
                scratch / "event.json",
                "-P",
                "self-hosted=-self-hosted",
                "--no-cache-server",
            ),
            *("--cache-server-addr", "127.0.0.1", "--artifact-server-addr", "127.0.0.1", "--action-offline-mode"),
            *("--container-daemon-socket", "-", "-s", f"GITHUB_TOKEN={TOKEN}"),
            *("--local-repository", f"org/compile-gate@v1={action.root}"),
            *("--local-repository", f"actions/upload-artifact@v7={tools.root / 'upload'}"),
            *(word for name, value in variables.items() for word in ("--env", f"{name}={value}")),
        ]
        environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(scratch)}
        environment |= {"ACT_DISABLE_VERSION_CHECK": "1", "DOCKER_HOST": f"unix://{scratch}/none.sock"}
        done = subprocess.run(command, cwd=project.root, env=environment, capture_output=True, text=True)
        log = done.stdout + done.stderr
        assert (done.returncode == 0) == succeeds, log
        assert len(github.comments) == 1, log
        assert all(phrase in github.comments[0]["body"] for phrase in phrases), github.comments[0]["body"] + log
        return log

    def accept():
        assert project.gate("refresh", "--from", artifacts).code == 0

    push(False, "1 of 1 case has no baseline yet", "gh run download", "refresh --from")
    accept()
    push(True, "1 case passed", "loosens (0)")
    base = project.git("rev-parse", "HEAD")
    project.edit("model.py", "max()", "max().item()")
    log = push(False, "1 of 1 case regressed", "`model.py:2`")
    assert "::error file=model.py,line=2," in log, log
    assert list(artifacts.glob("compile-gate.results.*/failures/*/s/pooling/profile.json"))
    accept()
    push(True, "1 case passed", "This change loosens the gate", "| graph breaks | 0 | 1 |")
    assert [method for method, path in github.requests if "comments" in path].count("POST") == 1


if __name__ == "__main__":
    main(Path(sys.argv[1]))

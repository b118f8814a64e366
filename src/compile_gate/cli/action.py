"""The two steps of the GitHub Action. Inputs arrive as INPUT_* variables, and never pass through a shell."""

import hashlib
import os
import shlex
import sys
import tempfile
import traceback
from pathlib import Path

from compile_gate.cli import outputs
from compile_gate.cli.app import app
from compile_gate.engine.revisions.git import fetch_base, head_commit
from compile_gate.github import job
from compile_gate.github.event import WorkflowEvent
from compile_gate.records.errors import GateError, UsageError
from compile_gate.records.files import write_whole
from compile_gate.records.project import find_project
from compile_gate.records.results import Failure, Results
from compile_gate.records.results_files import dump_results, merge, read_all
from compile_gate.records.wording import suggest
from compile_gate.report import markdown, terminal, view

_COUNTED = {"pass": "passed", "warn": "warned", "fail": "failed", "error": "errors", "skip": "skipped"}
_CHOICES = {
    "command": ("check", "report", "refresh"),
    "comment": ("always", "on-change", "never"),
    "changed": ("false", "true"),
}


def _input(name: str) -> str:
    value = os.environ.get(f"INPUT_{name.upper()}", "").strip()
    if name in _CHOICES:
        value = value.replace(" ", "-").replace("_", "-") or _CHOICES[name][0]
        if value not in _CHOICES[name]:
            raise UsageError(f"The input {name} cannot be {value!r}.{suggest(value, _CHOICES[name])}")
    return value


def _words(name: str) -> list[str]:
    try:
        return shlex.split(_input(name))
    except ValueError as error:
        raise UsageError(f"The input {name} cannot be split into words: {error}.") from None


def _arguments(folder: Path, event: WorkflowEvent | None) -> list[str]:
    command = _input("command")
    _input("comment")  # a wrong value is refused before the run, not after it
    words = [command, f"--json={folder / 'results.json'}"]
    paths = _words("paths")
    if command == "report":
        found = [
            str(match)
            for path in paths
            for match in (sorted(Path().glob(path)) if "*" in path and path[0] != "/" else [path])
        ]
        if not found:
            raise UsageError(
                "The command report needs `paths`: results files, or the folder that they were downloaded to."
            )
        return [*words, *_words("args"), "--", *found]
    words += [f"--{name}={value}" for name in ("device", "shard", "runner") if (value := _input(name))]
    words += [word for line in _input("select").splitlines() if line.strip() for word in ("-k", line.strip())]
    if command == "check":
        words.append(f"--artifacts={folder / 'failures'}")
        words += ["--changed"] if _input("changed") == "true" else []
        against = _input("against")
        base = fetch_base(Path.cwd(), event.base_sha, event.head_sha) if event and event.base_sha else None
        if against == "base" and not base:
            raise UsageError("`against: base` needs the base commit. Give actions/checkout `fetch-depth: 2`.")
        if against:
            words.append(f"--against={base if against == 'base' else against}")
        elif base:
            words.append(f"--base={base}")
        elif event and event.base_sha:
            message = "The base commit is not in the checkout, so loosened baselines and rules are not listed."
            print(job.annotation("warning", "compile-gate", f"{message} Give actions/checkout `fetch-depth: 2`."))
    return [*words, *_words("args"), "--", *paths]


def measure() -> None:
    """Run the command. Whatever happens leaves results, so that no older comment stays as if it were true."""
    folder = Path(tempfile.mkdtemp(prefix="compile-gate-", dir=os.environ.get("RUNNER_TEMP")))
    job.write_outputs({"folder": folder})
    try:
        code = (
            app(_arguments(folder, WorkflowEvent.read(os.environ)), prog_name="compile-gate", standalone_mode=False)
            or 0
        )
    except Exception as error:
        if not hasattr(error, "exit_code"):  # the gate's own errors have one, and so have typer's
            traceback.print_exc()
        code, message = getattr(error, "exit_code", 3), str(error) or type(error).__name__
        terminal.write([f"error: {message}"], sys.stderr)
        failure = Failure(phase="run", message=message)
        results = Results(verdict="error", cases=(), errors=(failure,), complete=False, commit=head_commit(Path.cwd()))
        write_whole(folder / "results.json", dump_results(results))
    job.write_outputs({"exit-code": code})


def publish() -> None:
    folder, name, event = Path(os.environ["RESULTS_FOLDER"]), _input("name"), WorkflowEvent.read(os.environ)
    command, shard = os.environ.get("INPUT_COMMAND"), _input("shard")
    results = merge(read_all([folder / "results.json"]), whole=False)
    setting = outputs.setting_on_github(event, name) if event else markdown.Setting(name)
    files = outputs.Files(markdown=folder / "comment.md", html=folder / "report.html", junit=folder / "junit.xml")
    files.write(results, setting)
    body, counts = markdown.render(results, setting), view.counts(results)
    # Names must differ within a run; and an attempt that is run again must replace its first results.
    identity = "\0".join(os.environ.get(key, "") for key in ("GITHUB_JOB", "GITHUB_ACTION", "MATRIX_INDEX"))
    prefix = "compile-gate-merged." if command == "report" else outputs.artifact_prefix(name)
    job.write_outputs(
        {
            "verdict": results.verdict,
            "cases": len(results.cases),
            **{name: sum(case.verdict == verdict for case in results.cases) for verdict, name in _COUNTED.items()},
            "results": folder / "results.json",
            "markdown": files.markdown,
            "html": files.html,
            "junit": files.junit,
            "artifact": prefix + hashlib.sha256(identity.encode()).hexdigest()[:10],
        }
    )
    job.write_summary(body)
    if not event or event.name != "workflow_run":  # there they would land on the default branch
        root = find_project(Path.cwd()).root if results.cases else Path.cwd()
        for line in job.annotations(
            results, os.path.relpath(root, Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve())
        ):
            print(line)
    # A shard is not the verdict: the job that merges the shards comments.
    if _input("comment") != "never" and command != "refresh" and (not shard or shard == "1/1"):
        changed = (
            results.verdict in ("fail", "error")
            or bool(results.loosened)
            or view.acceptable(results)
            or "improved" in counts
        )
        outputs.post_comment(body, event, name, create=changed or _input("comment") == "always")


def main(step: str) -> None:
    try:
        {"measure": measure, "publish": publish}[step]()
    except GateError as error:
        print(job.annotation("error", "compile-gate", str(error)))
        sys.exit(error.exit_code)

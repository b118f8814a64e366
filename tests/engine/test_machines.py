"""Runners and laptops as they come: other systems, locales and users, and what a workload leaves in /dev/shm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import TESTS, UNTIMED

from compile_gate.schema.protocol import Inspect
from compile_gate.system import locks
from compile_gate.worker import machine

# What Windows lacks. Libraries that have their own ways there are imported first.
AS_ON_WINDOWS = """
import os, signal, sys, subprocess, tempfile, shutil, pydantic, typer, rich.console, jinja2, scipy.stats
for name in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[name] = None
for owner, names in ((os, "getuid fork killpg setsid O_NOFOLLOW fchmod sched_getaffinity"), (signal, "SIGKILL SIGHUP")):
    for name in names.split():
        delattr(owner, name)
from compile_gate.cli.app import main
main()
"""


def on_windows(project, *words):
    command = [sys.executable, "-c", AS_ON_WINDOWS, *words]
    return subprocess.run(command, cwd=project.root, capture_output=True, text=True)


def test_what_measures_nothing_runs_on_windows(project):
    results = TESTS / "samples/v1/results.json"
    assert on_windows(project, "init").returncode == 0
    assert "FAIL compile-gate" in on_windows(project, "report", results, "--html=a", "--junit=b", "--markdown=c").stdout
    done = on_windows(project, "refresh", "--from", results, "--prune")
    assert project.baselines() and not done.stderr, done.stderr


@pytest.mark.parametrize("command", ["check", "refresh", "list", "doctor"])
def test_the_other_commands_say_what_they_need(project, command):
    done = on_windows(project, command)
    assert done.returncode == 3 and done.stderr.startswith(f"error: `{command}` needs Linux or macOS")


def test_rocm_is_named_as_unsupported_and_its_cpu_works(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    found = machine.inspect(Inspect(device="auto"))
    assert found.environment is None and "ROCm is not supported" in found.problems[0]
    assert machine.inspect(Inspect(device="cpu")).environment


def test_a_lock_is_open_to_other_users_whatever_the_umask(tmp_path):
    before = os.umask(0o077)
    try:
        with locks.held(str(tmp_path / "device"), exclusive=True):
            assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o644}
    finally:
        os.umask(before)


def test_a_locale_that_is_not_utf8(project):
    project.suite("""
        @case(backend="aot_eager")
        def f(ctx):
            print("\\u2713")
            return Workload(lambda x: x + torch.compiler.is_compiling(), [(torch.ones(2),)])
    """)
    project.gate("check", *UNTIMED)  # passes the self-test, whose backward torch 2.13 cannot compile in this locale
    words = (*UNTIMED, "--artifacts=kept", "--markdown=comment.md")
    run = project.gate("check", *words, LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    assert "numerics" in run.failed("f") and "❌" in (project.root / "comment.md").read_text(encoding="utf-8")
    assert "✓" in next(project.root.glob("kept/*/s/f/eager-build.log")).read_text(encoding="utf-8")


def test_a_data_loader_leaves_nothing_in_shared_memory(project):
    project.suite("""
        import json, multiprocessing.shared_memory
        kept = []

        @case(eager_only=True)
        def f(ctx):
            torch.multiprocessing.set_sharing_strategy("file_system")
            options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
            kept.append(torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4, **options))
            calls = [(batch,) for batch in kept[0]]
            kept.append(multiprocessing.shared_memory.SharedMemory(create=True, size=8))
            mapped = {int(line.split()[4]) for line in open("/proc/self/maps") if "/dev/shm/" in line}
            json.dump([each.path for each in os.scandir("/dev/shm") if each.inode() in mapped], open("made", "w"))
            return Workload(torch.sin, calls)
    """)
    run = project.gate("refresh", "--only", "flops")
    made = json.loads((project.root / "made").read_text())
    assert run.code == 0 and {Path(name).name[:3] for name in made} == {"sem", "psm", "tor"}, run.output
    assert not list(filter(os.path.exists, made))

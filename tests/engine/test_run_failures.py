"""Bad days. Whatever happens, the gate ends, says why, leaves nothing behind and loses nothing."""

import contextlib
import dataclasses
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from made import case, measurement, results
from support import UNTIMED, Project

from compile_gate.engine.cache import open_cache
from compile_gate.schema.baselines import parse_baseline
from compile_gate.schema.measurement import Kernels
from compile_gate.schema.results_files import dump_results
from compile_gate.system import locks

pytestmark = pytest.mark.slow

FAULTS = {
    "segfault": ("ctypes.string_at(0)", "crashed with SIGSEGV"),
    "exit": ("sys.exit(0)", "called exit(0)"),
    "hard_exit": ("os._exit(0)", "exited with code 0"),
    "killed": ("os.kill(os.getpid(), 9)", "too much memory"),
    "memory": ("torch.empty(2**60, dtype=torch.uint8)", "Out of memory"),
    "hang": ("time.sleep(3600)", "Timed out after 5 s"),
    "stdin": ("input()", "EOFError"),
    "raises": ("1 / 0", "ZeroDivisionError"),
    "flood": ("while True: os.write(1, b'x' * 2**20)", "Timed out after 5 s"),
}
GOOD = "@case(backend='aot_eager')\ndef good(ctx): return Workload(lambda x: x + 1, [(torch.ones(2),)])\n"


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def bad_day(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("faults") / "project")
    text = "import ctypes, subprocess, sys\n" + GOOD
    for name, (code, _) in FAULTS.items():
        text += f"@case(backend='aot_eager', timeout={5 if name in ('hang', 'flood') else 300})\ndef {name}(ctx):\n"
        text += f"    def f():\n        print('last words')\n        {code}\n    return Workload(f, [()])\n"
    text += (
        "@case(backend='aot_eager')\ndef children(ctx):\n"
        "    print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid, file=open('pids', 'a'))\n"
        "    if os.fork() == 0: print(os.getpid(), file=open('pids', 'a'), flush=True); time.sleep(600)\n"
        "    while len(open('pids').readlines()) < 2: time.sleep(0.01)\n"
        "    os._exit(1)\n"
    )
    project.suite(text)
    project.suite("import ctypes; ctypes.string_at(0)", "gate_crashes.py")
    project.write("baselines/cpu-x86_64/crashes/f.json", "{}")
    return project, project.gate("refresh", *UNTIMED, "--prune", "--runner", "cpu-x86_64")


@pytest.mark.parametrize("name", FAULTS)
def test_a_case_that_goes_wrong_is_an_error_with_its_phase_and_log(bad_day, name):
    (error,) = bad_day[1].case(name)["errors"]
    assert FAULTS[name][1] in error["message"]
    assert error["phase"] == "eager build, call 1" or name in ("hang", "flood")  # they may time out sooner
    assert ("last words" in error["log"] or name in ("hang", "flood", "segfault")) and len(error["log"]) <= 3000


def test_the_others_still_run_and_nothing_is_pruned_or_left_running(bad_day):
    project, run = bad_day
    assert run.code == 3 and run.case("good")["verdict"] == "pass"
    assert run.results["errors"][0]["phase"] == "importing gate_crashes.py"
    assert sorted(project.baselines()) == ["baselines/cpu-x86_64/crashes/f.json", "baselines/cpu-x86_64/s/good.json"]
    assert all(gone(int(pid)) for pid in (project.root / "pids").read_text().split())


def test_a_suite_that_hangs_on_import_is_given_up(project):
    project.suite("time.sleep(3600)")
    project.write("compile-gate.toml", 'import_timeout = "1s"')
    run = project.gate("check")
    assert run.code == 3 and "importing gate_s.py: Timed out" in run.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_signal_keeps_what_is_finished_and_leaves_nothing(project, tmp_path, number):
    stuck = "@case\ndef stuck(ctx):\n    open('../started', 'w').close()\n    time.sleep(3600)\n"
    project.suite(GOOD + stuck.replace("'../started'", repr(str(tmp_path / "started"))))
    project.commit()
    (temp := tmp_path / "temp").mkdir()
    environment = os.environ | {"TMPDIR": str(temp), "COMPILE_GATE_LOCKS": str(tmp_path / "locks")}
    gate = subprocess.Popen(
        project.arguments("check", *UNTIMED, "--jobs=1", "--against=HEAD"), cwd=project.root, env=environment
    )
    wait_until((tmp_path / "started").exists)
    workers = [child.pid for child in psutil.Process(gate.pid).children(recursive=True)]
    assert list(temp.glob("compile-gate-*/base/gate_s.py"))
    gate.send_signal(number)
    code = gate.wait(120)
    wait_until(lambda: all(map(gone, workers)) and not list(temp.glob("compile-gate-*")))
    with locks.held(str(tmp_path / "locks/cpu"), exclusive=True, while_waiting=pytest.fail):
        assert project.git("status", "--porcelain", "--ignored") == ""
    if number != signal.SIGKILL:
        kept = json.loads(project.results_file.read_text())
        assert (code, kept["complete"], [each["id"] for each in kept["cases"]]) == (3, False, ["s/good"])


def two_generations(project, count=150):
    for name, kernels in (("old", 1), ("new", 2)):
        cases = (case(f"s/f{n}", measurement(kernels=Kernels(per_call=kernels))) for n in range(count))
        project.write(f"{name}.json", dump_results(results(*cases)))
    assert project.gate("refresh", "--from", "old.json").code == 0


def generations(project):
    return [
        parse_baseline(data, name).kernels.per_call
        for name, data in project.baselines().items()
        if name.endswith(".json")
    ]


def test_a_killed_refresh_leaves_every_baseline_whole(project):
    two_generations(project)
    first = project.root / "baselines/cuda-gpu/s/f0.json"
    old = first.read_bytes()
    gate = subprocess.Popen(
        project.arguments("refresh", "--from", "new.json"), cwd=project.root, stdout=subprocess.DEVNULL
    )
    while first.read_bytes() == old and gate.poll() is None:
        time.sleep(0.001)
    gate.kill()
    gate.wait()
    assert len(generations(project)) == 150 and 2 in generations(project)
    project.write("baselines/cuda-gpu/s/.0123456789abcdef.tmp", "{")
    assert project.gate("refresh", "--from", "new.json").code == 0
    assert generations(project) == [2] * len(project.baselines())


def test_a_full_disk_leaves_the_old_baselines(project):
    two_generations(project, 2)
    stored = project.baselines()
    done = subprocess.run(
        project.arguments("refresh", "--from", "new.json"),
        cwd=project.root,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert done.returncode == 3 and "cannot be written" in done.stderr
    assert project.baselines() == stored


def test_a_refresh_whose_reader_has_gone_still_writes_its_baselines(project):
    project.suite(GOOD)
    gate = subprocess.Popen(project.arguments("refresh", *UNTIMED), cwd=project.root, stdout=subprocess.PIPE)
    gate.stdout.close()
    gate.wait()
    assert any(name.endswith("good.json") for name in project.baselines())


def test_two_refreshes_at_once_leave_one_generation(project):
    two_generations(project)
    commands = [project.arguments("refresh", "--from", f"{name}.json") for name in ("new", "old")]
    gates = [subprocess.Popen(command, cwd=project.root, stdout=subprocess.DEVNULL) for command in commands]
    assert [gate.wait() for gate in gates] == [0, 0]
    assert generations(project) in ([1] * 150, [2] * 150)


def test_results_cannot_write_or_prune_outside_the_baselines(project, tmp_path):
    victim = project.write("victim.json", "mine")
    hostile = results(case("../../x/../y", runner="../.."), orphans=("../victim.json", str(victim)))
    project.write("r.json", dump_results(hostile))
    assert project.gate("refresh", "--from", "r.json", "--prune").code == 0
    assert len(project.baselines()) == 1 and len(list(tmp_path.rglob("*.json"))) == 3
    (project.root / "baselines/linked").symlink_to(tmp_path)
    project.write("r.json", dump_results(dataclasses.replace(hostile, cases=(case(runner="linked"),))))
    assert project.gate("refresh", "--from", "r.json").code == 2
    assert victim.read_text() == "mine" and not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("device", "visible", "message"), [("cuda", "", "is not available"), ("auto", "99", "sees no GPU")]
)
def test_a_missing_gpu_is_never_replaced_by_the_cpu(tmp_path, device, visible, message):
    project = Project(tmp_path / "project", device)
    project.suite(GOOD)
    run = project.gate("refresh", CUDA_VISIBLE_DEVICES=visible)
    assert run.code == 3 and message in run.output and not project.baselines()


def test_a_missing_compiler_is_named_and_is_no_regression(project):
    project.suite(GOOD.replace("backend='aot_eager'", ""))
    run = project.gate("check", *UNTIMED, "--cold", CXX="/no/such/compiler")
    assert run.code == 3 and not run.findings("good")
    assert "No working C++ compiler" in run.case("good")["errors"][0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "variables"),
    [("torch.ones(2**20).sin()\n", {}), ("", {"COMPILE_GATE_START": "spawn"})],
    ids=["threads on import", "spawn"],
)
def test_where_forking_is_unsafe_workers_start_afresh(project, header, variables):
    project.suite(header + GOOD.replace("torch.ones(2)", "torch.ones(2**20)"))
    assert project.gate("refresh", *UNTIMED, **variables).code == 0


@pytest.mark.parametrize(("has_gpu", "survives"), [(True, False), (False, True)], ids=["a GPU", "no driver"])
def test_a_fork_that_is_spoiled_for_cuda_is_refused_only_where_there_is_a_gpu(has_gpu, survives):
    trial = f"""
import torch
from compile_gate.torch_compat import startup
torch.cuda._is_in_bad_fork, torch.cuda.is_available = lambda: True, lambda: {has_gpu}
startup._HANG_S = 0  # no alarm
print(startup.survived_fork())
"""
    assert subprocess.check_output([sys.executable, "-c", trial], text=True).strip() == str(survives)


def test_timing_waits_for_work_and_later_work_waits_for_timing(tmp_path):
    path, order, waiting = str(tmp_path / "lock"), [], {"timing": threading.Event(), "work": threading.Event()}

    def take(name):
        with locks.held(path, exclusive=name == "timing", while_waiting=waiting[name].set):
            order.append(name)

    threads = [threading.Thread(target=take, args=(name,)) for name in waiting]
    with locks.held(path, exclusive=False), locks.held(path, exclusive=False, while_waiting=pytest.fail):
        for thread, event in zip(threads, waiting.values(), strict=True):
            thread.start()
            assert event.wait(60)
    for thread in threads:
        thread.join()
    assert order == ["timing", "work"]


def test_the_cache_is_private_and_bounded_but_not_emptied_under_another_run(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILE_GATE_CACHE", str(tmp_path / "cache"))
    with open_cache(10, tmp_path) as outer:
        with open_cache(10, tmp_path) as cache:
            cache.compiled.mkdir()
            Path(cache.compiled, "kernel").write_bytes(b"x" * 11)
        assert outer.compiled.exists() and outer.folder.stat().st_mode & 0o777 == 0o700
    assert not outer.compiled.exists()

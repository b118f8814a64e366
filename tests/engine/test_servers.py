"""`ready` and `client`: a server is started, asked and stopped, and its processes are seen however they end."""

import json
import signal

import psutil
import pytest
from support import TESTS, Project

pytestmark = pytest.mark.slow

SCRIPT = "server.py"


def server(name, run, client, ready="listening", more=""):
    run, client = json.dumps(["python", *run]), json.dumps(["python", *client])
    return f'[[commands]]\nname = "{name}"\nrun = {run}\nclient = {client}\nready = "{ready}"\n{more}\n'


@pytest.fixture(scope="module")
def served(tmp_path_factory, device):
    project = Project(tmp_path_factory.mktemp("server") / "project", device)
    project.copy(TESTS / "scripts" / SCRIPT)
    values = "values = { score = 'score=(.+)' }"
    project.write("compile-gate.toml", server("api", [SCRIPT], [SCRIPT, "client"], more=values))
    before = project.gate("refresh", DEVICE=device)
    project.write("compile-gate.toml", server("api", [SCRIPT], [SCRIPT, "client"]))
    return project, before, project.gate("check", DEVICE=device, SIDE="after")


def test_regions_are_replayed_in_the_warm_up_and_in_a_request(served):
    _, before, _ = served
    assert before.code == 0, before.output
    assert [before.case(name)["verdict"] for name in ("embed", "rank")] == ["pass", "pass"], before.output


def test_the_first_refresh_warns_of_a_compile_after_ready_and_later_checks_only_note_it(served):
    project, before, after = served
    (warning,) = before.findings("api", severity="warn")
    assert (warning["kind"], warning["location"]) == ("late_compile", project.line_of(SCRIPT, "ranks a request"))
    (note,) = after.findings("api", "recompiles", "info")
    assert (note["kind"], note["location"]) == ("known_late_compile", warning["location"])


def test_a_new_recompile_after_ready_is_one_failure_at_its_line(served):
    project, _, after = served
    (finding,) = after.findings("api", "recompiles")
    assert (finding["kind"], finding["location"]) == ("late_compile", project.line_of(SCRIPT, "compiles for each size"))
    assert "from 4 to 6" in finding["details"][0]
    assert "{file}:{line}".format(**project.line_of(SCRIPT, "embeds a request")) in finding["details"][-1]


def test_a_wrong_output_fails_at_its_line(served):
    project, _, after = served
    finding = after.findings("rank")[0]
    assert (finding["check"], finding["location"]) == ("numerics", project.line_of(SCRIPT, "a wrong output"))


def test_values_are_read_from_the_client_and_the_time_until_ready_is_stored(served):
    project, before, _ = served
    assert len(before.measured("api")["outputs"]["sketches"][0]["steps"]) == 5
    stored = json.loads(next(text for name, text in project.baselines().items() if name.endswith("/api.json")))
    assert stored["compile_cost"]["ready_s"] > 0


def test_the_count_of_graph_runs_is_exact_although_sigterm_ends_the_server(served):
    assert served[1].measured("api")["coverage"]["graph_runs"] == 6


WAIT = "import time; time.sleep(3600)"
READY = "print('listening'); "
BROKEN = {
    "exits": (["-c", "raise KeyError('weights')"], ["-c", "pass"], "exited with code 1 before it printed"),
    "ends": (["-c", "pass"], ["-c", "pass"], "exited with code 0 before it printed"),
    "dies": (["-c", f"{READY}import os; os.abort()"], ["-c", WAIT], f"signal {signal.SIGABRT:d} after it was ready"),
    "refused": (["-c", READY + WAIT], ["-c", "raise OSError('refused')"], "client exited with code 1: `OSError"),
    "silent": (["-c", WAIT], ["-c", "pass"], "did not print a line that matches `listening` within 1 s"),
}


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("broken") / "project")
    config = ""
    for name, (run, client, _) in BROKEN.items():
        config += server(name, run, client, more='timeout = "1s"' if name == "silent" else "")
    project.write("compile-gate.toml", config)
    return project, project.gate("check")


@pytest.mark.parametrize("name", BROKEN)
def test_a_server_or_a_client_that_fails_is_an_error_that_says_how(broken, name):
    (error,) = broken[1].case(name)["errors"]
    assert BROKEN[name][2] in error["message"]


def test_no_server_is_left_running(broken):
    assert not [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(broken[0].root)]


def test_a_client_that_gives_up_on_a_paused_server_costs_no_region(project):
    project.write(
        "server.py",
        """
        import pathlib, time, torch
        first = torch.compile(lambda x: x.sin(), backend="eager")
        second = torch.compile(lambda x: x.cos().cos(), backend="eager")
        print("listening")
        first(torch.ones(4))
        second(torch.ones(4))
        pathlib.Path("done").touch()
        time.sleep(3600)
        """,
    )
    # It gives up as soon as a server has connected to the gate to be replayed, which is when that server is paused.
    project.write(
        "client.py",
        """
        import os, sys, time, psutil
        (server,) = [child for child in psutil.Process().parent().children() if child.pid != os.getpid()]
        while not os.path.exists("done"):
            if server.net_connections("unix"):
                print("gave up", file=open("../client.txt", "a"), flush=True)
                sys.exit("timed out")
            time.sleep(0.01)
        os.remove("done")
        """,
    )
    project.write("compile-gate.toml", server("api", ["server.py"], ["client.py"]))
    run = project.gate("refresh", "--only", "numerics,fallback")
    assert [case["verdict"] for case in run.results["cases"]] == ["pass"] * 3, run.output
    assert (project.root.parent / "client.txt").exists()


POOLS = """
import concurrent.futures, multiprocessing, torch

@torch.compile(backend="eager")
def work(x):
    print(end="")  # a break
    return x.sin()

def task(_):
    work(torch.ones(4))

if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    with fork.Pool(2) as pool:  # leaving the block sends its workers SIGTERM
        pool.map(task, range(7), chunksize=1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(task, range(3))
    with concurrent.futures.ProcessPoolExecutor(1, fork) as executor:
        executor.submit(task, 0).result()
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        executor.submit(task, 0).result()
"""


def test_the_workers_of_pools_are_seen_and_count_as_one(project):
    project.write("pools.py", POOLS)
    project.write("compile-gate.toml", '[[commands]]\nname = "pools"\nrun = ["python", "pools.py"]\nregions = []')
    run = project.gate("refresh")
    measured = run.measured("pools")
    assert (measured["coverage"]["graph_runs"], measured["compile_cost"]["graphs"]) == (12, 1), run.output
    assert [event["line"] for event in measured["graph_breaks"]] == [project.line_of("pools.py", "a break")["line"]]


KERNELS = """
import pathlib, time, torch, triton
import triton.language as tl

@triton.jit
def fill(pointer, SIZE: tl.constexpr):
    tl.store(pointer + tl.arange(0, SIZE), 1.0)

@triton.autotune([triton.Config({"SIZE": 16}), triton.Config({"SIZE": 32})], key=["count"])
@triton.jit
def tuned(pointer, count, SIZE: tl.constexpr):
    tl.store(pointer + tl.arange(0, SIZE), 1.0)

x = torch.ones(64, device="cuda")
graphed = torch.compile(lambda x: x.sin(), mode="reduce-overhead")  # cuda_graph
graphed(x)
fill[(1,)](x, 16)
tuned[(1,)](x, 3)
print("listening")
fill[(1,)](x, 16)
tuned[(1,)](x, 3)
fill[(1,)](x, 32)  # triton
tuned[(1,)](x, 5)  # triton_autotuning
for _ in range(3):
    graphed(x)
pathlib.Path("done").touch()
time.sleep(3600)
"""


@pytest.mark.cuda
def test_tritons_compiles_and_a_cuda_graph_after_ready_are_found_at_their_lines(tmp_path):
    project = Project(tmp_path / "project", "cuda")
    project.write("server.py", KERNELS)
    project.write("client.py", "import os, time\nwhile not os.path.exists('done'):\n    time.sleep(0.05)")
    project.write("compile-gate.toml", server("api", ["server.py"], ["client.py"], more="regions = []"))
    run = project.gate("refresh", "--only", "recompiles")
    found = {
        finding["subject"]: finding["code"].rpartition("# ")[2] for finding in run.findings("api", severity="warn")
    }
    assert found == {kind: kind for kind in ("triton", "triton_autotuning", "cuda_graph")}, run.output

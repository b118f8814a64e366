"""`check --changed` sees scans of the environment, and functions that run on import or in other threads."""

import pytest
from support import Project

pytestmark = pytest.mark.slow

SUITE = """
import concurrent.futures, inspect, multiprocessing, threading
import on_import, in_thread, in_timer, idle, settings_library

PRESET = getattr(on_import, "PRESET".lower())()
SCANS = {
    "items": lambda: [value for name, value in settings_library.table.items()],
    "keys": lambda: list(settings_library.table.keys()),
    "copy": lambda: settings_library.table.copy(),
    "dict": lambda: dict(settings_library.table),
    "bytes": lambda: [name for name in settings_library.bytes_table],
    "library": settings_library.read,
}

def plain(*_): return Workload(torch.sin, [(torch.ones(2),)])

@case(eager_only=True)
def untouched(ctx): return plain(os.environ.get("OTHER"), "OTHER" in os.environ)

@case(eager_only=True)
def torch_copies_it(ctx):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
    SubprocessHandler._popen = lambda self, args, env: env
    arguments = dict.fromkeys(inspect.signature(SubprocessHandler).parameters) | {"entrypoint": "", "args": (), "env": {}}
    assert "PATH" in SubprocessHandler(**arguments).proc
    return plain()

@case(eager_only=True, params={"how": list(SCANS)})
def scan(ctx, how): return plain(SCANS[how]())

@case(backend="eager")
def scan_when_compiled(ctx): return plain(ctx.compiled and dict(os.environ))

@case(eager_only=True)
def name_in_bytes(ctx): return plain(os.environb.get(b"app_debug".upper()))

@case(eager_only=True)
def thread(ctx):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return plain(pool.submit(getattr(in_thread, "LOAD".lower())).result())

@case(eager_only=True)
def thread_in_a_call(ctx):
    def call(x):
        timer = threading.Timer(0, getattr(in_timer, "TICK".lower()))
        timer.start()
        timer.join()
        return x.sin()
    return Workload(call, [(torch.ones(2),)])

@case(eager_only=True)
def process(ctx):
    child = multiprocessing.get_context("spawn").Process(target=int)
    child.start()
    return plain(child.join())
"""
PICKING_SUITE = """
@case(eager_only=True)
def picks_the_run(ctx):
    return Workload(torch.ones, [(len([name for name in os.environ if name.startswith("GITHUB_")]),)])
"""
SCANNING = {
    *(f"scan[how={how}]" for how in ("items", "keys", "copy", "dict", "bytes", "library")),
    *("scan_when_compiled", "picks_the_run"),
}
ONLY = ("--only", "host_work")
NEVER_REUSED = {"process"}
VALUE = "a value that nobody may store"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


@pytest.fixture(scope="module")
def measured(folder):
    """The cases that ran after each change."""
    project = Project(folder / "project")
    project.suite(SUITE)
    project.suite(PICKING_SUITE, "gate_t.py")
    project.write("compile-gate.toml", 'pythonpath = [".", "site-packages"]')
    library = "import os\ntable, bytes_table = os.environ, os.environb\ndef read(): return {**os.environ}\n"
    project.write("site-packages/settings_library.py", library)
    for module, function in (("on_import", "preset"), ("in_thread", "load"), ("in_timer", "tick"), ("idle", "never")):
        project.write(f"{module}.py", f"SIZES = [n for n in range(2)]\ndef {function}(): return 1\n")
    variables = {"COMPILE_GATE_CACHE": str(folder / "cache"), "GITHUB_RUN_ID": "1"}
    assert project.gate("refresh", *ONLY, **variables).code == 0

    def check(*arguments):
        run = project.gate("check", *ONLY, "--changed", *arguments, **variables)
        assert run.code == 0, run.output
        return {case["id"].partition("/")[2] for case in run.results["cases"] if not case["reused"]}

    check()
    found = {}
    variables["GITHUB_RUN_ID"] = "2"
    project.edit("idle.py", "return 1", "return 2")
    found["harmless"] = check()
    variables["APP_DEBUG"] = VALUE
    found["variable"] = check()
    for module in ("in_thread", "in_timer"):
        project.edit(f"{module}.py", "return 1", "return 2")
    found["threads"] = check()
    project.edit("on_import.py", "return 1", "return 2")
    found["import"] = check("-k", "untouched")
    project.edit(
        "gate_s.py",
        "eager_only=True)\ndef untouched(ctx)",
        "eager_only=True, params={'n': [1]})\ndef untouched(ctx, n)",
    )
    found["decorator"] = {
        case["id"]
        for case in project.gate("check", *ONLY, "--changed", "-k", "untouched*", **variables).results["cases"]
    }
    return found


def test_a_new_run_id_and_an_unused_function_leave_the_others_reused(measured):
    assert measured["harmless"] == {"picks_the_run"} | NEVER_REUSED


def test_a_new_variable_runs_the_cases_that_could_see_it(measured):
    assert measured["variable"] == SCANNING | {"name_in_bytes"} | NEVER_REUSED


def test_a_function_that_ran_in_a_thread_counts(measured):
    assert measured["threads"] == {"thread", "thread_in_a_call"} | NEVER_REUSED


def test_a_function_that_ran_on_import_counts(measured):
    assert measured["import"] == {"untouched"}


def test_a_changed_decorator_changes_the_list_of_cases(measured):
    assert measured["decorator"] == {"s/untouched[n=1]"}


def test_no_value_of_a_variable_is_stored(measured, folder):
    assert not [path for path in folder.rglob("*") if path.is_file() and VALUE.encode() in path.read_bytes()]

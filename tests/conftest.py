import compileall
import functools
import os
import re
import subprocess
import sys

import pytest
from support import REPOSITORY, TESTS, Project
from warm_start import SERVERS

from compile_gate.engine.workers.device import sign_of_a_gpu

collect_ignore = ["pairs", "suites"]

NO_GPU = "there is no CUDA device"
LONGEST_FOLDERS = (TESTS / "manual", TESTS / "workloads")
CACHE = REPOSITORY / ".pytest_cache"


@functools.cache
def has_cuda():
    return (
        subprocess.run(
            [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"], capture_output=True
        ).returncode
        == 0
    )


def pytest_addoption(parser):
    parser.addoption("--fresh-servers", action="store_true", help="Import torch anew in every run of the gate.")


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GH_", "INPUT_"))]:
        del os.environ[name]
    os.environ.setdefault("COMPILE_GATE_CACHE", str(CACHE / "compile-gate"))
    if not hasattr(config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE, every run of the gate would compile its source again.
        compileall.compile_dir(REPOSITORY / "src", quiet=2)
    elif not sign_of_a_gpu():
        # With one lock for all, a core would idle whenever a test waits for another's builds to end, or is timed.
        os.environ.setdefault("COMPILE_GATE_LOCKS", str(CACHE / "locks" / config.workerinput["workerid"]))
    if sys.platform == "linux" and not config.getoption("fresh_servers"):
        SERVERS.enable()
        config.add_cleanup(SERVERS.close)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the longest files first and the shortest last, so that all workers end at about the same time."""
    with_slow_tests = {item.path for item in items if item.get_closest_marker("slow")}

    def place(item):
        is_unit = item.get_closest_marker("unit") is not None
        return is_unit, item.path.parent not in LONGEST_FOLDERS, item.path not in with_slow_tests

    items.sort(key=place)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not has_cuda():
        pytest.skip(NO_GPU)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    return failing_if_skipped(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return failing_if_skipped(report)


def failing_if_skipped(report):
    """A test may be skipped only for want of a GPU, or of a program that the README lists as optional."""
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        optional = re.search(r"(?s)These programs are optional(.*?)\n\n", (REPOSITORY / "README.md").read_text())[1]
        if reason != NO_GPU and reason.split()[0] not in re.findall(r"`[\w-]+`", optional):
            report.outcome, report.longrepr = "failed", f"It was skipped for a reason that is not allowed: {reason}"
    return report


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param

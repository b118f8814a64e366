import functools
import os
import subprocess
import sys

import pytest
from support import REPOSITORY, Project

collect_ignore = ["pairs", "suites"]


@functools.cache
def has_cuda():
    return (
        subprocess.run(
            [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"], capture_output=True
        ).returncode
        == 0
    )


def pytest_configure():
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "GH_", "INPUT_"))]:
        del os.environ[name]
    os.environ.setdefault("COMPILE_GATE_CACHE", str(REPOSITORY / ".pytest_cache" / "compile-gate"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not has_cuda():
        pytest.skip("there is no CUDA device")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param

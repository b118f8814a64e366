"""The plugin that the gate adds to a command's pytest. It tells which test runs, and logs how each one ends.

`sitecustomize.py` loads this file by its path once pytest is imported, so it imports neither torch nor the gate.
"""

import functools
import json
import os
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import pytest

# Takes the id of a test, and whether it is a fixture or an import whose compiled code later tests may use.
InTest = Callable[[str, bool], AbstractContextManager[None]]

_MAX_MESSAGE_LENGTH = 2000
_MAX_TRACEBACK_LENGTH = 20_000


def _fixture_id(fixture: Any, request: Any) -> str:
    """Return an id in the form of a test's, such as `test_model.py::model[small]`."""
    name = f"{fixture.baseid or 'conftest.py'}::{fixture.argname}"
    if not hasattr(request, "param"):
        return name
    if isinstance(request.param, (str, int, float)):
        return f"{name}[{request.param}]"
    return f"{name}[{request.param_index}]"


class Plugin:
    """Calls `in_test` around each test, and `release` with the id of each shared fixture that is torn down.

    `only` has the ids of the tests whose regions are replayed. The other tests are deselected, unless one of those
    ids is no test's, such as that of a shared fixture.
    """

    def __init__(self, folder: Path, in_test: InTest, release: Callable[[str], None], only: Collection[str]) -> None:
        self._folder = folder
        self._in_test = in_test
        self._release = release
        self._only = set(only)
        self._fixture_ids: dict[object, str] = {}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Iterator[None]:
        if not isinstance(collector, pytest.Module):
            yield
            return
        with self._in_test(f"{collector.nodeid}::<module>", True):
            yield

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self._only and self._only <= {item.nodeid for item in items}:
            items[:] = [item for item in items if item.nodeid in self._only]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Iterator[None]:
        with self._in_test(item.nodeid, False):
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Iterator[None]:
        if fixturedef.scope == "function":
            yield
            return
        self._fixture_ids[fixturedef] = _fixture_id(fixturedef, request)
        with self._in_test(self._fixture_ids[fixturedef], True):
            yield

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        if fixturedef in self._fixture_ids:
            self._release(self._fixture_ids.pop(fixturedef))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)  # the outermost wrapper sees what `xfail` made of the outcome
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Iterator[Any]:
        result: Any = yield None
        report = result.get_result()
        if report.when != "call" and report.passed:
            return
        if report.outcome not in ("passed", "failed", "skipped"):
            return
        file, line, _ = item.reportinfo()
        entry = {"test": item.nodeid, "outcome": report.outcome, "file": str(file), "line": (line or 0) + 1}
        if report.failed and call.excinfo:
            entry["message"] = "".join(traceback.format_exception_only(call.excinfo.value))[:_MAX_MESSAGE_LENGTH]
            entry["traceback"] = "".join(traceback.format_exception(call.excinfo.value))[-_MAX_TRACEBACK_LENGTH:]
        elif report.failed:
            entry["message"] = report.longreprtext[:_MAX_MESSAGE_LENGTH]
        with suppress(OSError), (self._folder / f"{os.getpid()}.tests").open("a", encoding="utf-8") as log:
            log.write(f"{json.dumps(entry)}\n")


def add_to_every_run(make_plugin: Callable[[], Plugin | None]) -> None:
    """Register a plugin with each run of pytest in this process, unless `make_plugin` returns None."""
    initialize = pytest.PytestPluginManager.__init__

    @functools.wraps(initialize)
    def initialize_and_register(manager: pytest.PytestPluginManager) -> None:
        initialize(manager)
        plugin = make_plugin()
        if plugin:
            manager.register(plugin, "compile-gate-command")

    pytest.PytestPluginManager.__init__ = initialize_and_register  # type: ignore[method-assign,assignment]

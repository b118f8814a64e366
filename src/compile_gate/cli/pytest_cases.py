"""The pytest collectors that present suites as files and cases as tests.

The engine runs the cases in workers, as it does for `check`.
"""

import dataclasses
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from compile_gate.config.project import find_project, find_suites
from compile_gate.engine import run, survey
from compile_gate.engine.options import Options
from compile_gate.errors import GateError, UsageError
from compile_gate.report import plain
from compile_gate.report.terminal import TerminalProgress
from compile_gate.report.text import for_log
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.results import CaseResult, Failure, Results


class CompileGateWarning(UserWarning):
    """A case passed with warnings."""


class Gate:
    """The pytest plugin that collects the suites, runs their cases and keeps the results."""

    def __init__(self, config: pytest.Config, flags: dict[str, Any]) -> None:
        self._config = config
        self._listed: dict[str, list[CaseSpec]] = {}
        self._results: Results | None = None
        self._errors: tuple[Failure, ...] = ()
        only = [flags["only"]] if flags["only"] else None
        skip = [flags["skip"]] if flags["skip"] else None
        baselines = None
        if flags["baselines"]:
            baselines = Path(flags["baselines"]).absolute()
        try:
            self._project = find_project(config.invocation_params.dir)
            self._options = Options.parse(
                None, None, None, only, skip, None,
                device=flags["device"] or "auto", runner=flags["runner"], against=flags["against"],
                baselines=baselines,
            )  # fmt: skip
        except UsageError as error:
            raise pytest.UsageError(for_log(str(error))) from None

    @pytest.hookimpl(hookwrapper=True)  # the style of wrapper that pytest 7 supports too
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Generator[None, Any, None]:
        outcome = yield
        if file_path.match("gate_*.py"):  # pytest itself must not import a suite
            outcome.force_result([SuiteFile.from_parent(parent, path=file_path, gate=self)])

    def cases_in(self, path: Path) -> list[CaseSpec]:
        """Return the cases of a suite file.

        Listing imports torch, which is slow, so the first call lists all the suites that pytest was given.
        """
        file = find_suites(self._project, [path])[0]
        if file not in self._listed:
            given = [Path(self._config.invocation_params.dir, arg.partition("::")[0]) for arg in self._config.args]
            suites = [place for place in given if place.is_dir() or place.match("gate_*.py")]
            paths = (path, *suites)
            listing = survey.list_cases(self._project, dataclasses.replace(self._options, paths=paths))
            self._errors = listing.errors
            for name in find_suites(self._project, paths):
                self._listed[name] = [case.spec for case in listing.cases if case.spec.suite_file == name]
        for error in self._errors:
            if error.phase.endswith(f"importing {file}"):
                raise GateError("\n".join(plain.error_lines(error, "")))
        return self._listed[file]

    def result(self, item: "CaseItem") -> CaseResult:
        """Return the result of a case.

        The first call runs all selected cases together. Under pytest-xdist, each case runs by itself.
        """
        under_xdist = hasattr(self._config, "workerinput")
        if self._results is None or under_xdist:
            selected = [item] if under_xdist else item.session.items
            items = [test for test in selected if isinstance(test, CaseItem)]
            options = dataclasses.replace(
                self._options,
                paths=tuple({case_item.path for case_item in items}),
                patterns=tuple(case_item.spec.id for case_item in items),
            )
            self._results = run.run(self._project, options, TerminalProgress())
        has_usage_error = any(error.usage for error in self._results.errors)
        for case in self._results.cases:
            if case.id == item.spec.id and not has_usage_error:
                return case
        lines: list[str] = []
        for error in self._results.errors:
            lines += plain.error_lines(error, "")
        raise GateError("\n".join(lines))


class SuiteFile(pytest.File):
    """A `gate_*.py` file, as a pytest collector."""

    def __init__(self, *, gate: Gate, **others: Any) -> None:
        super().__init__(**others)
        self.gate = gate

    def collect(self) -> Iterator[pytest.Item]:
        try:
            specs = self.gate.cases_in(self.path)
        except GateError as error:
            raise self.CollectError(for_log(str(error))) from None
        for spec in specs:
            yield CaseItem.from_parent(self, name=spec.id.partition("/")[2], spec=spec, gate=self.gate)


class CaseItem(pytest.Item):
    """One case, as a pytest test."""

    def __init__(self, *, spec: CaseSpec, gate: Gate, **others: Any) -> None:
        super().__init__(**others)
        self.spec = spec
        self._gate = gate

    def setup(self) -> None:
        """Run the case. This happens in setup so that pytest shows an unmeasured case as an error, not a failure."""
        try:
            self._result = self._gate.result(self)
        except GateError as error:
            raise pytest.fail.Exception(for_log(str(error)), pytrace=False) from None
        self._text = for_log("\n".join((*plain.case_lines(self._result), *plain.extent_lines(self._result))))
        if self._result.verdict == "error":
            pytest.fail(self._text, pytrace=False)

    def runtest(self) -> None:
        if self._result.verdict == "skip":
            pytest.skip(self._result.skip_reason)
        if self._result.verdict == "fail":
            pytest.fail(self._text, pytrace=False)
        if self._result.verdict == "warn":
            warnings.warn_explicit(self._text, CompileGateWarning, str(self.path), self.spec.location.line)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.spec.location.line - 1, self.spec.id

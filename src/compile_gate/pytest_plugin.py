"""The pytest plugin behind `pytest --compile-gate`.

Every pytest run imports this file. So it only adds the flags, in a way that works with any version of pytest.
"""

from __future__ import annotations

import pytest

from compile_gate.system.platforms import is_posix

_OLDEST_PYTEST = 7
_FORWARDED_FLAGS = ("device", "runner", "baselines", "only", "skip", "against")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("compile-gate")
    group.addoption("--compile-gate", action="store_true", help="Run each case of the gate_*.py suites as a test.")
    for name in _FORWARDED_FLAGS:
        group.addoption(f"--compile-gate-{name}", metavar=name.upper(), help=f"As `compile-gate check --{name}`.")


def pytest_configure(config: pytest.Config) -> None:
    """Register the plugin that runs the cases, if `--compile-gate` was given."""
    if config.getoption("--compile-gate"):
        if getattr(pytest, "version_tuple", (0,))[0] < _OLDEST_PYTEST:
            raise pytest.UsageError(
                f"--compile-gate needs pytest {_OLDEST_PYTEST} or later, and this is {pytest.__version__}. "
                "Upgrade it, or run `compile-gate check`."
            )
        if not is_posix():
            raise pytest.UsageError("--compile-gate needs Linux or macOS.")
        from compile_gate.cli.pytest_cases import Gate

        flags = {name: config.getoption(f"--compile-gate-{name}") for name in _FORWARDED_FLAGS}
        config.pluginmanager.register(Gate(config, flags), "compile-gate-cases")

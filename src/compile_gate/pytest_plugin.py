"""`pytest --compile-gate`. Every pytest run imports this file, so it only adds the flags."""

import pytest

_PASSED_ON = ("device", "runner", "baselines", "only", "skip", "against")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("compile-gate")
    group.addoption("--compile-gate", action="store_true", help="Run each case of the gate_*.py suites as a test.")
    for name in _PASSED_ON:
        group.addoption(f"--compile-gate-{name}", metavar=name.upper(), help=f"As `compile-gate check --{name}`.")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--compile-gate"):
        from compile_gate.cli.pytest_cases import Gate

        flags = {name: config.getoption(f"--compile-gate-{name}") for name in _PASSED_ON}
        config.pluginmanager.register(Gate(config, flags), "compile-gate-cases")

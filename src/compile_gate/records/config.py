"""The config of a project, and the rules that it gives each case."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from compile_gate.records.cases import matches, pick
from compile_gate.records.checks import Rules
from compile_gate.records.rules import Bytes, Microseconds, Patterns, Table, layer


class Override(Rules):
    cases: Patterns = ("*",)
    runners: Patterns = ("*",)
    reason: str = ""

    def cases_among(self, ids: Sequence[str], runner: str) -> set[str]:
        """The ids that it applies to on this runner."""
        if not any(matches(pattern, runner) for pattern in self.runners):
            return set()
        return {each for pattern in self.cases for each in pick(pattern, ids)}


class Config(Table):
    paths: Patterns = (".",)
    pythonpath: Patterns = (".", "src")
    baselines: str = "baselines"
    timeout: Annotated[Microseconds, Field(gt=0)] = 900e6
    import_timeout: Annotated[Microseconds, Field(gt=0)] = 120e6
    locate_timeout: Microseconds = 300e6  # for tracing one case's wrong value; zero switches that off
    hang_timeout: Annotated[Microseconds, Field(gt=0)] = 30e6  # for ranks of which none moves
    build_base: tuple[str, ...] = ()  # a program and its arguments
    cache_size: Bytes = 10 * 2**30
    rules: Rules = Field(default_factory=Rules)
    overrides: tuple[Override, ...] = ()

    def rules_for(self, ids: Sequence[str], runner: str) -> dict[str, Rules]:
        """Each case's rules: the defaults, then every override that names it, in order."""
        rules = dict.fromkeys(ids, self.rules)
        for override in self.overrides:
            for case_id in override.cases_among(ids, runner):
                rules[case_id] = layer(rules[case_id], override)
        return rules

"""The options of a run, which are validated before anything starts."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compile_gate.checks.registry import CHECKS
from compile_gate.config.checks import Rules
from compile_gate.config.project import Project
from compile_gate.config.shards import parse_shard
from compile_gate.errors import UsageError
from compile_gate.schema.baselines import Store
from compile_gate.schema.cases import Shard, command_of, pick
from compile_gate.schema.results import CaseResult, Finding
from compile_gate.text.masking import remember_arguments, remember_parameters
from compile_gate.text.wording import quote, suggest


def _split_names(texts: list[str]) -> frozenset[str]:
    """Return the names in the comma-separated values of a flag."""
    names: set[str] = set()
    for text in texts:
        names.update(name.strip() for name in text.split(","))
    names.discard("")
    return frozenset(names)


@dataclass(frozen=True)
class CheckFlags:
    """The names that `--only` and `--skip` were given."""

    only: frozenset[str] = frozenset()
    skip: frozenset[str] = frozenset()

    def select(self, checks: Iterable[str]) -> frozenset[str]:
        """Return those of the checks that the flags leave to run."""
        return frozenset(name for name in checks if name not in self.skip and (name in self.only or not self.only))

    def validate(self, plugin_checks: Iterable[str]) -> None:
        """Raise `UsageError` if the flags name an unknown check, or leave none."""
        known = [*CHECKS, *plugin_checks]
        for name in sorted((self.only | self.skip).difference(known)):
            raise UsageError(f"There is no check named {name!r}.{suggest(name, known)}")
        if not self.select(known):
            raise UsageError("--only and --skip leave no check to run.")


def plugin_checks_in(cases: Iterable[CaseResult]) -> set[str]:
    """Return the names of the plugins' checks that have a status in any of these results."""
    return {status.check for case in cases for status in case.checks} - CHECKS.keys()


def _parse_params(texts: list[str]) -> dict[str, tuple[str, ...]]:
    """Return the distinct values that the `--param NAME=VALUE` flags give for each name."""
    params: dict[str, tuple[str, ...]] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or not name.isidentifier():
            raise UsageError(f"--param takes NAME=VALUE, not {text!r}.")
        params[name] = tuple(dict.fromkeys((*params.get(name, ()), value)))
    return params


@dataclass(frozen=True)
class Options:
    """The command-line options of a run. Creating one registers any secrets in them for masking."""

    paths: tuple[Path, ...] = ()
    patterns: tuple[str, ...] = ()
    params: dict[str, tuple[str, ...]] = field(default_factory=dict)
    device: str = "auto"
    runner: str | None = None
    baselines: Path | None = None
    checks: frozenset[str] = frozenset(CHECKS)  # a workspace adds the plugins' checks
    check_flags: CheckFlags = CheckFlags()
    shard: Shard | None = None
    against: str | None = None
    base: str | None = None
    cold: bool = False
    deep: bool = False
    changed: bool = False
    jobs: int | None = None
    artifacts: Path | None = None
    calls: int | None = None
    refreshing: bool = False
    explaining: bool = False
    command: tuple[str, ...] = ()  # the command after `--`, which runs instead of the project's cases

    def __post_init__(self) -> None:
        remember_parameters(self.params)
        remember_arguments(self.command)
        if not re.fullmatch(r"auto|all|cpu|cuda(:(0|[1-9]\d?))?", self.device):
            raise UsageError(f"--device takes auto, cpu, cuda, cuda:N or all, not {self.device!r}.")
        if self.runner is not None and not re.fullmatch(r"\w[\w.+-]*", self.runner):
            raise UsageError(f"--runner takes letters, digits, '.', '_' and '-', not {self.runner!r}.")
        if self.command and self.paths:
            raise UsageError("Give either suites, or a command after `--`.")
        if self.command and not self.against and not self.explaining:
            raise UsageError(
                f"{self.command[0]}: this is no suite. A command after `--` needs `--against REF` to be compared with."
            )
        if self.against and self.base:
            raise UsageError("--against and --base both name the other revision. Give one of them.")

    @classmethod
    def parse(
        cls,
        paths: list[Path] | None,
        patterns: list[str] | None,
        params: list[str] | None,
        only: list[str] | None,
        skip: list[str] | None,
        shard: str | None,
        **others: Any,
    ) -> "Options":
        """Build the options from the raw text of the flags."""
        check_flags = CheckFlags(_split_names(only or []), _split_names(skip or []))
        return cls(
            paths=tuple(paths or ()),
            patterns=tuple(patterns or ()),
            params=_parse_params(params or []),
            checks=check_flags.select(CHECKS),
            check_flags=check_flags,
            shard=None if shard is None else parse_shard(shard, os.environ),
            **others,
        )

    def checks_of(self, cases: Iterable[CaseResult]) -> frozenset[str]:
        """Return the selected checks, with those of plugins that these results have."""
        return self.checks | self.check_flags.select(plugin_checks_in(cases))

    def store(self, project: Project) -> Store:
        """Return the store of baselines: the folder given by `--baselines`, or else the one in the config."""
        folder = self.baselines or project.root / project.config.baselines
        return Store(folder.absolute())

    def applied_to(self, rules: Rules) -> Rules:
        """Return a case's rules, with what the flags change in them."""
        if not self.deep:
            return rules
        return rules.model_copy(update={"variations": rules.variations.model_copy(update={"deep": True})})

    def unmatched_patterns(self, ids: Sequence[str]) -> tuple[Finding, ...]:
        """Return a warning for each `-k` pattern that matches none of the ids."""
        return tuple(
            Finding(
                check="baseline",
                kind="unmatched_pattern",
                subject=pattern,
                severity="warn",
                message=f"-k {quote(pattern)} matches no case.{suggest(pattern, ids)}",
            )
            for pattern in self.patterns
            if not pick(command_of(pattern) or pattern, ids)
        )

    def to_repeat(self) -> tuple[str, ...]:
        """Return the flags needed to reproduce this run's cases and compare them with the same baselines."""
        flags = {"--baselines": self.baselines, "--runner": self.runner, "--against": self.against}
        if self.device != "auto":
            flags["--device"] = self.device
        if self.calls:
            flags["--calls"] = str(self.calls)
        words = []
        for flag, setting in flags.items():
            if setting:
                words += [flag, str(setting)]
        if self.deep:
            words.append("--deep")
        for name, values in self.params.items():
            for value in values:
                words += ["--param", f"{name}={value}"]
        if self.command:
            words += ["--", "COMMAND"]
        return tuple(words)

"""The config of a project, and the rules that it gives each case."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from compile_gate.config.checks import Rules
from compile_gate.config.rules import Bytes, Microseconds, Patterns, Table, layer
from compile_gate.schema.cases import command_of, matches, pick


class Override(Rules):
    """Rules that apply only to the cases and runners that match these patterns."""

    cases: Patterns = ("*",)
    runners: Patterns = ("*",)
    reason: str = ""

    def cases_among(self, ids: Sequence[str], runner: str) -> set[str]:
        """Return the ids to which this override applies on this runner. A command's rules apply to its regions."""
        if not any(matches(pattern, runner) for pattern in self.runners):
            return set()
        picked: set[str] = set()
        for pattern in self.cases:
            picked.update(pick(pattern, ids))
        return picked | {case_id for case_id in ids if command_of(case_id) in picked}


def _validate_command_words(value: object) -> object:
    if isinstance(value, str):
        raise ValueError('is a list of words, which no shell reads, such as ["python", "train.py"]')
    if isinstance(value, list) and (not value or any("\0" in str(word) for word in value)):
        raise ValueError("needs a program, and no word with a null character")
    return value


def _compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is no regular expression: {error}") from None


def _validate_ready_pattern(text: str) -> str:
    if _compile_pattern(text).search(""):
        raise ValueError("matches an empty line. Give words that the server prints, such as 'Uvicorn running on'")
    return text


def _validate_value_pattern(text: str) -> str:
    if _compile_pattern(text).groups != 1:
        raise ValueError("needs one group, around the number, such as 'loss=(\\S+)'")
    return text


def _validate_command_name(text: str) -> str:
    if not re.fullmatch(r"[\w.+-]+", text):
        raise ValueError("takes letters, digits, '.', '_', '+' and '-'")
    return text


def _validate_module_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f'takes modules as `import` names them, such as "tools.fusions", not {name!r}')
    return names


class Command(Table):
    """A command to gate, such as a training script: one entry of `[[commands]]`."""

    name: Annotated[str, AfterValidator(_validate_command_name)]
    run: Annotated[tuple[str, ...], BeforeValidator(_validate_command_words)]
    values: dict[str, Annotated[str, AfterValidator(_validate_value_pattern)]] = Field(default_factory=dict)
    calls: Annotated[int, Field(gt=0, strict=True)] | None = None
    regions: tuple[str, ...] | None = None
    ready: Annotated[str, AfterValidator(_validate_ready_pattern)] | None = None
    client: Annotated[tuple[str, ...], BeforeValidator(_validate_command_words)] = ()
    timeout: Annotated[Microseconds, Field(gt=0)] | None = None
    devices: Annotated[tuple[Literal["cpu", "cuda"], ...], Field(min_length=1)] = ("cpu", "cuda")

    @model_validator(mode="after")
    def _has_both_keys_of_a_server(self) -> "Command":
        if self.ready and not self.client:
            raise ValueError('`ready` needs a `client` that sends the requests, such as ["python", "client.py"]')
        if self.client and not self.ready:
            raise ValueError("`client` needs `ready`, a pattern for the line that the server prints once it is ready")
        return self


class Config(Table):
    """The contents of compile-gate.toml, or of `[tool.compile-gate]` in pyproject.toml."""

    paths: Patterns = (".",)
    pythonpath: Patterns = (".", "src")
    plugins: Annotated[Patterns, AfterValidator(_validate_module_names)] = ()
    baselines: str = "baselines"
    timeout: Annotated[Microseconds, Field(gt=0)] = 900e6
    import_timeout: Annotated[Microseconds, Field(gt=0)] = 120e6
    locate_timeout: Microseconds = 300e6  # for tracing one case's wrong value; zero switches that off
    hang_timeout: Annotated[Microseconds, Field(gt=0)] = 30e6  # how long all ranks may go without progress
    build_base: tuple[str, ...] = ()  # a program and its arguments
    cache_size: Bytes = 10 * 2**30
    rules: Rules = Field(default_factory=Rules)
    overrides: tuple[Override, ...] = ()
    commands: tuple[Command, ...] = ()

    def rules_for(self, ids: Sequence[str], runner: str) -> dict[str, Rules]:
        """Return each case's rules: the project's rules, then every override that matches the case, in order."""
        rules = dict.fromkeys(ids, self.rules)
        for override in self.overrides:
            for case_id in override.cases_among(ids, runner):
                rules[case_id] = layer(rules[case_id], override)
        return rules

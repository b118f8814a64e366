"""The rules of each check, their defaults, and how overrides combine."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from compile_gate.records.cases import matches, pick
from compile_gate.records.names import CHECKS
from compile_gate.records.quantities import parse_quantity, show

_QUANTITY = WithJsonSchema({"type": ["string", "number"]})
Percent = Annotated[float, BeforeValidator(partial(parse_quantity, unit="%")), _QUANTITY]
Microseconds = Annotated[float, BeforeValidator(partial(parse_quantity, unit="us")), _QUANTITY]
Bytes = Annotated[float, BeforeValidator(partial(parse_quantity, unit="B")), _QUANTITY]
Operations = Annotated[float, BeforeValidator(partial(parse_quantity, unit="FLOP")), _QUANTITY]
Number = Annotated[float, Field(strict=True)]
Amount = Annotated[float, Field(ge=0, strict=True)]
Patterns = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
Level = Literal["fail", "warn", "off"]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Rule(Table):
    severity: Level = "fail"

    @model_validator(mode="before")
    @classmethod
    def _is_a_table(cls, value: object) -> object:
        if isinstance(value, (dict, Rule)):
            return value
        key = "severity" if value in ("fail", "warn", "off") else "tolerance"
        example = f'{key} = "{value}"' if key in cls.model_fields and isinstance(value, str) else 'severity = "warn"'
        raise ValueError(f"a rule is a table, such as {{ {example} }}")


class Closeness(Rule):
    """Unset tolerances follow the dtype, with float64 as the arbiter. Set ones are final."""

    atol: Amount | None = None
    rtol: Amount | None = None
    allow_nonfinite: bool = False


class Known(Rule):
    max: Amount | None = None


class Counted(Known):
    # These counts repeat exactly, so the tolerance is room for honest edits and not for noise.
    tolerance: Percent = 0.10
    floor: Amount = 0


class Fallback(Counted):
    # Glue code may gain an operator or two. If a graph stopped running as well, any rise counts.
    floor: Amount = 2


class Memory(Rule):
    # Peaks repeat to the byte; the floor covers a few small temporaries that a reordering keeps alive.
    tolerance: Percent = 0.05
    floor: Bytes = 32 * 2**10
    max: Bytes | None = None


class Flops(Rule):
    # Rewriting a small reduction as a matrix product makes work countable without adding any.
    tolerance: Percent = 0.05
    floor: Operations = 1e6
    max: Operations | None = None


class CompileCost(Counted):
    # Ordinary edits add a few operators; an unrolled loop adds hundreds.
    tolerance: Percent = 0.25
    floor: Amount = 25
    # Each submodule brings 10 to 20 guards, so moving code into modules adds dozens at no cost worth a failure.
    guards_floor: Amount = 100
    # Compiling is timed once, beside other compiles, so it only warns and only of a large rise.
    time_tolerance: Percent = 0.50
    time_floor: Microseconds = 5e6
    time_severity: Level = "warn"
    max_time: Microseconds | None = None


class Latency(Rule):
    # Twice the spread between processes of a launch-bound model on an H100 (2.3%); the floor is about one launch.
    tolerance: Percent = 0.05
    floor: Microseconds = 5
    max: Microseconds | None = None
    max_p95: Microseconds | None = None
    max_stage: dict[str, Microseconds] = Field(default_factory=dict)
    inconclusive: Level = "warn"
    processes: Annotated[int, Field(ge=2, le=50, strict=True)] = 5
    time_budget: Microseconds = 300e6


class Speedup(Rule):
    # A ratio of two noisy times: it moved by up to 5% between runs on a GPU.
    tolerance: Percent = 0.10
    min: Amount | None = None


class MetricRule(Table):
    tolerance: Percent | None = None
    floor: Amount | None = None
    min: Number | None = None
    max: Number | None = None


class Custom(Rule):
    # The gate cannot know a user's figure; this is the default for latency and memory too.
    tolerance: Percent = 0.05
    floor: Amount = 0
    min: Number | None = None
    max: Number | None = None
    metrics: dict[str, MetricRule] = Field(default_factory=dict)


class Rules(Table):
    numerics: Closeness = Field(default_factory=Closeness)
    gradients: Closeness = Field(default_factory=Closeness)
    state: Closeness = Field(default_factory=Closeness)
    randomness: Rule = Field(default_factory=Rule)
    fallback: Fallback = Field(default_factory=Fallback)
    graph_breaks: Known = Field(default_factory=Known)
    recompiles: Known = Field(default_factory=Known)
    cudagraphs: Known = Field(default_factory=Known)
    host_syncs: Known = Field(default_factory=Known)
    kernels: Counted = Field(default_factory=Counted)
    memory: Memory = Field(default_factory=Memory)
    flops: Flops = Field(default_factory=Flops)
    compile_cost: CompileCost = Field(default_factory=CompileCost)
    latency: Latency = Field(default_factory=Latency)
    speedup: Speedup = Field(default_factory=Speedup)
    custom: Custom = Field(default_factory=Custom)
    baseline: Rule = Field(default_factory=Rule)

    def of(self, check: str) -> Rule:
        rule: Rule = getattr(self, check)
        return rule

    def active(self) -> frozenset[str]:
        return frozenset(check for check in CHECKS if self.of(check).severity != "off")


class Override(Rules):
    cases: Patterns = ("*",)
    runners: Patterns = ("*",)
    reason: str = ""


AnyTable = TypeVar("AnyTable", bound=Table)


def _layered(under: Any, over: Any) -> Any:
    if isinstance(under, Table):
        return layer(under, over)
    if isinstance(under, dict):
        return under | {name: _layered(under.get(name), value) for name, value in over.items()}
    return over


def layer(under: AnyTable, over: Table) -> AnyTable:
    """`under`, with each key that `over` sets."""
    keys = over.model_fields_set & type(under).model_fields.keys()
    return under.model_copy(update={key: _layered(getattr(under, key), getattr(over, key)) for key in keys})


def _unit(annotation: Any) -> str:
    """The unit in which a field's values are parsed, however deep in its annotation that is said."""
    if isinstance(annotation, BeforeValidator):
        return str(getattr(annotation.func, "keywords", {}).get("unit", ""))
    return next((unit for part in get_args(annotation) if (unit := _unit(part))), "")


def flatten(table: Table, path: str) -> dict[str, tuple[Any, str]]:
    """Every key that has a value, by its dotted path, with that value and how to show it."""
    found: dict[str, tuple[Any, str]] = {}
    for key, field in type(table).model_fields.items():
        unit = next(filter(None, map(_unit, [field.annotation, *field.metadata])), "")
        value = getattr(table, key)
        entries = {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}
        for name, each in entries.items():
            if isinstance(each, Table):
                found |= flatten(each, f"{path}.{name}")
            elif each is not None:
                found[f"{path}.{name}"] = each, str(each).lower() if isinstance(each, (str, bool)) else show(each, unit)
    return found


class Config(Table):
    paths: Patterns = (".",)
    pythonpath: Patterns = (".", "src")
    baselines: str = "baselines"
    timeout: Annotated[Microseconds, Field(gt=0)] = 900e6
    import_timeout: Annotated[Microseconds, Field(gt=0)] = 120e6
    cache_size: Bytes = 10 * 2**30
    rules: Rules = Field(default_factory=Rules)
    overrides: tuple[Override, ...] = ()

    def rules_for(self, ids: Sequence[str], runner: str) -> dict[str, Rules]:
        """Each case's rules: the defaults, then every override that names it, in order."""
        rules = dict.fromkeys(ids, self.rules)
        for override in self.overrides:
            if any(matches(pattern, runner) for pattern in override.runners):
                for case_id in {each for pattern in override.cases for each in pick(pattern, ids)}:
                    rules[case_id] = layer(rules[case_id], override)
        return rules

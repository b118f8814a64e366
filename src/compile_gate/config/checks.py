"""The table of checks, and the keys and defaults of each check's rule. Every stage reads its list of checks here."""

import enum
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from compile_gate.config.rules import Amount, Bytes, Level, Microseconds, Number, Operations, Percent, Rule, Table
from compile_gate.schema.variants import Trait


class ClosenessRule(Rule):
    """Unset tolerances follow the dtype, with the reference as the arbiter. Set ones are final."""

    atol: Amount | None = None
    rtol: Amount | None = None
    allow_nonfinite: bool | None = None  # unset: negative infinity in outputs, as in a mask, only warns


class KnownEventsRule(Rule):
    max: Amount | None = None


class CountRule(KnownEventsRule):
    # These counts repeat exactly, so the tolerance is room for honest edits and not for noise.
    tolerance: Percent = 0.10
    floor: Amount = 0


class FallbackRule(CountRule):
    # Glue code may gain an operator or two. If a graph stopped running as well, any rise counts.
    floor: Amount = 2


class HostWorkRule(CountRule):
    # A helper function adds one call and a module a few, so moving code about stays well under this.
    floor: Amount = 100


class CollectivesRule(KnownEventsRule):
    # Bytes repeat exactly. The floor lets a few more numbers, such as metrics, ride along in a known collective.
    tolerance: Percent = 0.05
    floor: Bytes = 2**10
    allow_different_graphs: Annotated[bool, Field(strict=True)] = False  # as the stages of a pipeline have


class MemoryRule(Rule):
    # Peaks repeat to the byte; the floor covers a few small temporaries that a reordering keeps alive.
    tolerance: Percent = 0.05
    floor: Bytes = 32 * 2**10
    max: Bytes | None = None
    # For each call. A log of a few numbers, such as each step's loss, stays under it.
    leak_floor: Bytes = 64


class OutputsRule(Rule):
    """An unset tolerance follows the dtype, and the rounding that was measured."""

    severity: Level = "warn"
    tolerance: Percent | None = None


class FlopsRule(Rule):
    # Rewriting a small reduction as a matrix product makes work countable without adding any.
    tolerance: Percent = 0.05
    floor: Operations = 1e6
    max: Operations | None = None


class CompileCostRule(CountRule):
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
    # A package is mostly its weights. The floor is room for the code of a few more kernels.
    package_tolerance: Percent = 0.05
    package_floor: Bytes = 256 * 2**10
    max_package: Bytes | None = None
    # Loading is timed like compiling, and shares its tolerance and severity.
    load_floor: Microseconds = 0.1e6
    max_load_time: Microseconds | None = None


class LatencyRule(Rule):
    # Twice the spread between processes of a launch-bound model on an H100 (2.3%); the floor is about one launch.
    tolerance: Percent = 0.05
    floor: Microseconds = 5
    max: Microseconds | None = None
    max_p95: Microseconds | None = None
    max_stage: dict[str, Microseconds] = Field(default_factory=dict)
    inconclusive: Level = "warn"
    processes: Annotated[int, Field(ge=2, le=50, strict=True)] = 5
    time_budget: Microseconds = 300e6


class SpeedupRule(Rule):
    # A ratio of two noisy times: it moved by up to 5% between runs on a GPU.
    tolerance: Percent = 0.10
    min: Amount | None = None


class MetricRule(Table):
    tolerance: Percent | None = None
    floor: Amount | None = None
    min: Number | None = None
    max: Number | None = None


class CustomRule(Rule):
    # The gate cannot know a user's figure; this is the default for latency and memory too.
    tolerance: Percent = 0.05
    floor: Amount = 0
    min: Number | None = None
    max: Number | None = None
    metrics: dict[str, MetricRule] = Field(default_factory=dict)


class Group(enum.Enum):
    RIGHT = enum.auto()  # judged against eager, in the same run
    RESULTS = enum.auto()  # what eager computes, against the baseline
    COMPILED = enum.auto()
    COST = enum.auto()
    UPKEEP = enum.auto()


@dataclass(frozen=True)
class Figures:
    """A field of `Measurement` that a check reads, and where its value comes from."""

    field: str
    source: str | None = None  # "module:function" under `worker/`; None if the engine compares or times for it
    from_eager: bool = False  # it is read in the eager build, and not in the subject
    optional: bool = False  # the check can be judged without it
    quiet: bool = False  # it holds times, so a case that is timed reads it while it has the device to itself
    last: bool = False  # its probe may leave the workload unusable


@dataclass(frozen=True)
class Canary:
    """A case of the self-test, with a planted fault that the check must fail."""

    name: str
    quick: bool = False  # it needs no compiler, so it runs once on each machine, and not only under `doctor`
    located: bool = False  # the finding must also name the fault's line
    warns: bool = False  # the fault is one that the check only warns of


@dataclass(frozen=True)
class Check:
    group: Group
    judge: str  # a module in `checks/`
    figures: tuple[Figures, ...]
    canaries: tuple[Canary, ...]
    needs: tuple[Trait, ...] = ()
    explains: tuple[str, ...] = ()  # the findings of these checks are shown as costs of this one's failure
    one_story: bool = False  # its figures rise together, so its findings without a line are shown under the first


_VALUES, _TIMES = Figures("values"), Figures("timing")
_PROFILE = Figures("profile", "probes.profile:summary", optional=True)
_EAGER_PROFILE = Figures("eager_profile", "probes.profile:summary", from_eager=True, optional=True)
_GRAPH_SIZE = Figures("compile_cost", "observers.compile_cost:read", optional=True)
_SHARES = Figures("shares", "probes.shares:read", optional=True, quiet=True)
_DEVICE_LOAD = Figures("profile", "probes.profile:summary_on_cuda", optional=True)
_WRONG, _WASTEFUL = Canary("wrong", quick=True), Canary("wasteful", quick=True)
_WASTEFUL_LINE = Canary("wasteful", quick=True, located=True)
_TIMED = ("latency", "speedup")
# What a check needs in order to compare a workload's values, to replay its calls, and to time them.
_RECORDED, _REPLAYED = (Trait.WORKLOAD, Trait.REAL_RANKS), (Trait.WORKLOAD,)
_CLOCKED, _TRACED = (*_RECORDED, Trait.OWN_DEVICE), (Trait.COMPILED, Trait.DYNAMO)
_COSTS = ("kernels", "host_work", "memory", "compile_cost", *_TIMED)


class Rules(Table):
    # The table of checks. A field's name is the check's name, its type is the check's rule, and `Check` is the rest.
    # fmt: off
    numerics: Annotated[ClosenessRule, Check(
        Group.RIGHT, "values", (_VALUES,), (_WRONG,), needs=(Trait.VALUES, Trait.REAL_RANKS),
        explains=("gradients", "state", "randomness", "recompiles"),
    )] = ClosenessRule()
    gradients: Annotated[ClosenessRule, Check(
        Group.RIGHT, "values", (_VALUES,), (_WRONG, Canary("redrawn")), needs=(*_RECORDED, Trait.GRADIENTS),
        explains=("state",),
    )] = ClosenessRule()
    state: Annotated[ClosenessRule, Check(
        Group.RIGHT, "values", (_VALUES,), (_WRONG, Canary("forgetful")), needs=_RECORDED,
    )] = ClosenessRule()
    randomness: Annotated[Rule, Check(
        Group.RIGHT, "values", (_VALUES,), (Canary("frozen"), Canary("frozen_private")),
        needs=(Trait.COMPILED, *_RECORDED), explains=("gradients", "state"),
    )] = Rule()
    layout: Annotated[Rule, Check(
        Group.RIGHT, "values", (_VALUES,), (Canary("aliased"), Canary("transposed", warns=True)),
        needs=(Trait.COMPILED, *_RECORDED),
    )] = Rule()
    outputs: Annotated[OutputsRule, Check(
        Group.RESULTS, "outputs", (Figures("outputs", "probes.outputs:read", from_eager=True),),
        (Canary("rescaled", warns=True),), needs=(Trait.VALUES, Trait.REAL_RANKS),
    )] = OutputsRule()
    fallback: Annotated[FallbackRule, Check(
        Group.COMPILED, "fallback",
        (Figures("fallbacks", "observers.fallback:read"), Figures("coverage", "probes.profile:coverage"),
         _PROFILE, _EAGER_PROFILE),
        (_WASTEFUL, Canary("limit"), Canary("suppressed"), Canary("bypassed")),
        needs=(Trait.COMPILED,), explains=("recompiles", "cudagraphs", *_COSTS), one_story=True,
    )] = FallbackRule()
    graph_breaks: Annotated[KnownEventsRule, Check(
        Group.COMPILED, "graph_breaks",
        (Figures("graph_breaks", "observers.breaks:read"),
         Figures("graph_breaks", "probes.break_rates:read", optional=True)),
        (_WASTEFUL_LINE, Canary("hot_break", located=True)),
        needs=_TRACED, explains=("fallback", "recompiles", "cudagraphs", "host_syncs", *_COSTS),
    )] = KnownEventsRule()
    recompiles: Annotated[KnownEventsRule, Check(
        Group.COMPILED, "recompiles",
        (Figures("recompiles", "observers.recompiles:read"),
         Figures("unsettled", "observers.recompiles:unsettled", optional=True),
         Figures("shapes", "observers.shapes:read")),
        (_WASTEFUL_LINE, Canary("specialised", located=True)), needs=_TRACED, explains=_COSTS,
    )] = KnownEventsRule()
    cudagraphs: Annotated[KnownEventsRule, Check(
        Group.COMPILED, "cudagraphs", (Figures("cudagraphs", "probes.profile:cuda_graphs"), _PROFILE),
        (Canary("mutating"),), needs=(*_TRACED, Trait.CUDA), explains=("host_syncs", *_COSTS), one_story=True,
    )] = KnownEventsRule()
    host_syncs: Annotated[KnownEventsRule, Check(
        Group.COMPILED, "host_syncs", (Figures("host_syncs", "probes.syncs:read"), _PROFILE), (_WASTEFUL_LINE,),
        needs=(Trait.CUDA, *_REPLAYED), explains=("kernels", "host_work", *_TIMED),
    )] = KnownEventsRule()
    collectives: Annotated[CollectivesRule, Check(
        Group.COMPILED, "collectives", (Figures("collectives", "probes.collectives:read"),),
        (Canary("chatty", located=True),),
        needs=(*_REPLAYED, Trait.RANKS), explains=("fallback", "host_syncs", *_COSTS), one_story=True,
    )] = CollectivesRule()
    kernels: Annotated[CountRule, Check(
        Group.COST, "kernels",
        (Figures("kernels", "probes.kernels:read"), _PROFILE, _EAGER_PROFILE, _GRAPH_SIZE, _SHARES),
        (_WASTEFUL, Canary("unfused")), needs=_REPLAYED, explains=("host_work", "memory", *_TIMED), one_story=True,
    )] = CountRule()
    host_work: Annotated[HostWorkRule, Check(
        Group.COST, "host_work", (Figures("host_work", "probes.host_work:read"),),
        (Canary("busy", quick=True, located=True),), needs=_REPLAYED, explains=_TIMED,
    )] = HostWorkRule()
    memory: Annotated[MemoryRule, Check(
        Group.COST, "memory",
        (Figures("memory", "probes.memory:read", last=True), _PROFILE, _EAGER_PROFILE, _GRAPH_SIZE, _SHARES),
        (_WASTEFUL, Canary("leaky")), explains=_TIMED, one_story=True,
    )] = MemoryRule()
    flops: Annotated[FlopsRule, Check(
        Group.COST, "flops", (Figures("flops", "probes.flops:read", from_eager=True),),
        (_WASTEFUL, Canary("widened", located=True)), needs=_REPLAYED, explains=("fallback", *_COSTS),
    )] = FlopsRule()
    compile_cost: Annotated[CompileCostRule, Check(
        Group.COST, "compile_cost", (Figures("compile_cost", "observers.compile_cost:read"),),
        (_WASTEFUL, Canary("uncached", warns=True)),
        needs=(Trait.COMPILED,), explains=("kernels", "host_work", "memory", *_TIMED), one_story=True,
    )] = CompileCostRule()
    latency: Annotated[LatencyRule, Check(
        Group.COST, "latency", (_TIMES, _DEVICE_LOAD, _GRAPH_SIZE, _SHARES), (Canary("sleepy"),),
        needs=_CLOCKED, explains=("speedup",),
    )] = LatencyRule()
    speedup: Annotated[SpeedupRule, Check(
        Group.COST, "speedup", (_TIMES, _DEVICE_LOAD, _GRAPH_SIZE), (Canary("sleepy"),),
        needs=(Trait.COMPILED, *_CLOCKED),
    )] = SpeedupRule()
    custom: Annotated[CustomRule, Check(
        Group.COST, "custom", (Figures("custom", "probes.about:metrics"),), (_WRONG,), needs=_REPLAYED,
    )] = CustomRule()
    baseline: Annotated[Rule, Check(
        Group.UPKEEP, "baseline", (), (),
    )] = Rule()
    # fmt: on

    def of(self, check: str) -> Rule:
        rule: Rule = getattr(self, check)
        return rule

    def active(self) -> frozenset[str]:
        return frozenset(check for check in CHECKS if self.of(check).severity != "off")


CHECKS: dict[str, Check] = {name: field.metadata[0] for name, field in Rules.model_fields.items()}
TIMED = frozenset(name for name, check in CHECKS.items() if _TIMES in check.figures)


def lacking_trait(check: str, traits: frozenset[Trait]) -> Trait | None:
    """Why the check does not apply to a case with these traits, if it does not."""
    return next((trait for trait in CHECKS[check].needs if trait not in traits), None)


def needed_fields(check: str) -> list[str]:
    """The fields of `Measurement` without which the check cannot be judged."""
    return [figures.field for figures in CHECKS[check].figures if not figures.optional]

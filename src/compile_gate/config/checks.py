"""The table of checks, and the keys and defaults of each check's rule. Every stage reads its list of checks here."""

import enum
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from compile_gate.config.rules import Amount, Bytes, Level, Microseconds, Number, Operations, Percent, Rule, Table
from compile_gate.schema.variants import Trait


class ClosenessRule(Rule):
    """The rule of a check that compares values with eager's.

    An unset tolerance follows the dtype, and a reference in a wider precision then tells rounding from faults. A
    tolerance that is set is final.
    """

    atol: Amount | None = None
    rtol: Amount | None = None
    allow_nonfinite: bool | None = None  # unset: negative infinity in outputs, as in a mask, only warns


class KnownEventsRule(Rule):
    """The rule of a check that fails on events that are not in the baseline. `max` limits their total."""

    max: Amount | None = None


class CountRule(KnownEventsRule):
    """The rule of a check that fails when a count rises by more than both `tolerance` and `floor`."""

    # These counts repeat exactly, so the tolerance allows for ordinary edits and not for noise.
    tolerance: Percent = 0.10
    floor: Amount = 0


class FallbackRule(CountRule):
    """The rule for work that runs outside compiled graphs."""

    # Glue code may gain an operator or two. If a graph stopped running as well, any rise counts.
    floor: Amount = 2


class HostWorkRule(CountRule):
    """The rule for the number of Python and C function calls."""

    # A helper function adds one call and a module a few, so moving code about stays well under this.
    floor: Amount = 100


class CollectivesRule(KnownEventsRule):
    """The rule for collectives and the bytes that they move."""

    # Bytes repeat exactly. The floor lets a known collective carry a few more numbers, such as metrics.
    tolerance: Percent = 0.05
    floor: Bytes = 2**10
    allow_different_graphs: Annotated[bool, Field(strict=True)] = False  # ranks may differ, as pipeline stages do


class MemoryRule(Rule):
    """The rule for peak memory and leaks."""

    # Peaks repeat to the byte; the floor covers a few small temporaries that a reordering keeps alive.
    tolerance: Percent = 0.05
    floor: Bytes = 32 * 2**10
    max: Bytes | None = None
    # This is per call. A log of a few numbers, such as each step's loss, stays under it.
    leak_floor: Bytes = 64


class OutputsRule(Rule):
    """The rule for changes in eager's outputs since the baseline.

    An unset tolerance follows the dtype, and the rounding that was measured.
    """

    severity: Level = "warn"
    tolerance: Percent | None = None


class FlopsRule(Rule):
    """The rule for the number of floating-point operations."""

    # Rewriting a small reduction as a matrix product makes work countable without adding any.
    tolerance: Percent = 0.05
    floor: Operations = 1e6
    max: Operations | None = None


class CompileCostRule(CountRule):
    """The rule for graph size, guards and compile time, and for the size and load time of AOTInductor's packages."""

    # Ordinary edits add a few operators; an unrolled loop adds hundreds.
    tolerance: Percent = 0.25
    floor: Amount = 25
    # Each submodule brings 10 to 20 guards, so moving code into modules adds dozens at no cost worth a failure.
    guards_floor: Amount = 100
    # Compiling is timed once, while other compiles run. So it only warns, and only of a large rise.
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
    """The rule for the time of a call."""

    # The tolerance is twice the spread between processes of a launch-bound model on an H100 (2.3%).
    # The floor is about one kernel launch.
    tolerance: Percent = 0.05
    floor: Microseconds = 5
    max: Microseconds | None = None
    max_p95: Microseconds | None = None
    max_stage: dict[str, Microseconds] = Field(default_factory=dict)
    inconclusive: Level = "warn"
    processes: Annotated[int, Field(ge=2, le=50, strict=True)] = 5
    time_budget: Microseconds = 300e6


class SpeedupRule(Rule):
    """The rule for the speedup of the compiled build over eager."""

    # A speedup is a ratio of two noisy times. It moved by up to 5% between runs on a GPU.
    tolerance: Percent = 0.10
    min: Amount | None = None


class MetricRule(Table):
    """The limits for one of a workload's own metrics."""

    tolerance: Percent | None = None
    floor: Amount | None = None
    min: Number | None = None
    max: Number | None = None


class CustomRule(Rule):
    """The rule for a workload's own metrics. `metrics` overrides it for single ones."""

    # The gate knows nothing about a user's figure, so it uses the same default as for latency and memory.
    tolerance: Percent = 0.05
    floor: Amount = 0
    min: Number | None = None
    max: Number | None = None
    metrics: dict[str, MetricRule] = Field(default_factory=dict)


class Group(enum.Enum):
    """The category of a check."""

    RIGHT = enum.auto()  # compared with eager, in the same run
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
    optional: bool = False  # the check can run without it
    quiet: bool = False  # it holds times, so a timed case reads it while no other work runs on the device
    last: bool = False  # its probe may leave the workload unusable


@dataclass(frozen=True)
class Canary:
    """A self-test case with a planted fault, on which the check must fail."""

    name: str
    quick: bool = False  # it needs no compiler, so it runs once on each machine, and not only under `doctor`
    located: bool = False  # the finding must also name the fault's line
    warns: bool = False  # the fault is one that the check only warns of


@dataclass(frozen=True)
class Check:
    """One row of the table of checks: the check's code, its inputs, its self-tests and when it applies."""

    group: Group
    judge: str  # a module in `checks/`
    figures: tuple[Figures, ...]
    canaries: tuple[Canary, ...]
    needs: tuple[Trait, ...] = ()
    explains: tuple[str, ...] = ()  # the findings of these checks are shown as costs of this one's failure
    one_story: bool = False  # its figures rise together, so its findings without a line are grouped under the first


_VALUES, _TIMES = Figures("values"), Figures("timing")
_PROFILE = Figures("profile", "probes.profile:summary", optional=True)
_EAGER_PROFILE = Figures("eager_profile", "probes.profile:summary", from_eager=True, optional=True)
_GRAPH_SIZE = Figures("compile_cost", "observers.compile_cost:read", optional=True)
_SHARES = Figures("shares", "probes.shares:read", optional=True, quiet=True)
_DEVICE_LOAD = Figures("profile", "probes.profile:summary_on_cuda", optional=True)
_WRONG, _WASTEFUL = Canary("wrong", quick=True), Canary("wasteful", quick=True)
_WASTEFUL_LINE = Canary("wasteful", quick=True, located=True)
_TIMED = ("latency", "speedup")
# The traits that a case needs for a check to compare its values, replay its calls, time them, or watch Dynamo trace.
_NEEDED_TO_COMPARE, _NEEDED_TO_REPLAY = (Trait.WORKLOAD, Trait.REAL_RANKS), (Trait.WORKLOAD,)
_NEEDED_TO_TIME, _NEEDED_TO_TRACE = (*_NEEDED_TO_COMPARE, Trait.OWN_DEVICE), (Trait.COMPILED, Trait.DYNAMO)
_COSTS = ("kernels", "host_work", "memory", "compile_cost", *_TIMED)


class Rules(Table):
    """The rule of each check."""

    # The table of checks. A field's name is the check's name, its type is the check's rule, and `Check` is the rest.
    # fmt: off
    numerics: Annotated[ClosenessRule, Check(
        Group.RIGHT, "values", (_VALUES,), (_WRONG,), needs=(Trait.VALUES, Trait.REAL_RANKS),
        explains=("gradients", "state", "randomness", "recompiles"),
    )] = ClosenessRule()
    gradients: Annotated[ClosenessRule, Check(
        Group.RIGHT, "values", (_VALUES,), (_WRONG, Canary("redrawn")), needs=(*_NEEDED_TO_COMPARE, Trait.GRADIENTS),
        explains=("state",),
    )] = ClosenessRule()
    state: Annotated[ClosenessRule, Check(
        Group.RIGHT, "values", (_VALUES,), (_WRONG, Canary("forgetful")), needs=_NEEDED_TO_COMPARE,
    )] = ClosenessRule()
    randomness: Annotated[Rule, Check(
        Group.RIGHT, "values", (_VALUES,), (Canary("frozen"), Canary("frozen_private")),
        needs=(Trait.COMPILED, *_NEEDED_TO_COMPARE), explains=("gradients", "state"),
    )] = Rule()
    layout: Annotated[Rule, Check(
        Group.RIGHT, "values", (_VALUES,), (Canary("aliased"), Canary("transposed", warns=True)),
        needs=(Trait.COMPILED, *_NEEDED_TO_COMPARE),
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
        needs=_NEEDED_TO_TRACE, explains=("fallback", "recompiles", "cudagraphs", "host_syncs", *_COSTS),
    )] = KnownEventsRule()
    recompiles: Annotated[KnownEventsRule, Check(
        Group.COMPILED, "recompiles",
        (Figures("recompiles", "observers.recompiles:read"),
         Figures("unsettled", "observers.recompiles:unsettled", optional=True),
         Figures("shapes", "observers.shapes:read")),
        (_WASTEFUL_LINE, Canary("specialised", located=True)), needs=_NEEDED_TO_TRACE, explains=_COSTS,
    )] = KnownEventsRule()
    cudagraphs: Annotated[KnownEventsRule, Check(
        Group.COMPILED, "cudagraphs", (Figures("cudagraphs", "probes.profile:cuda_graphs"), _PROFILE),
        (Canary("mutating"),), needs=(*_NEEDED_TO_TRACE, Trait.CUDA), explains=("host_syncs", *_COSTS), one_story=True,
    )] = KnownEventsRule()
    host_syncs: Annotated[KnownEventsRule, Check(
        Group.COMPILED, "host_syncs", (Figures("host_syncs", "probes.syncs:read"), _PROFILE), (_WASTEFUL_LINE,),
        needs=(Trait.CUDA, *_NEEDED_TO_REPLAY), explains=("kernels", "host_work", *_TIMED),
    )] = KnownEventsRule()
    collectives: Annotated[CollectivesRule, Check(
        Group.COMPILED, "collectives", (Figures("collectives", "probes.collectives:read"),),
        (Canary("chatty", located=True),),
        needs=(*_NEEDED_TO_REPLAY, Trait.RANKS), explains=("fallback", "host_syncs", *_COSTS), one_story=True,
    )] = CollectivesRule()
    kernels: Annotated[CountRule, Check(
        Group.COST, "kernels",
        (Figures("kernels", "probes.kernels:read"), _PROFILE, _EAGER_PROFILE, _GRAPH_SIZE, _SHARES),
        (_WASTEFUL, Canary("unfused")), needs=_NEEDED_TO_REPLAY,
        explains=("host_work", "memory", *_TIMED), one_story=True,
    )] = CountRule()
    host_work: Annotated[HostWorkRule, Check(
        Group.COST, "host_work", (Figures("host_work", "probes.host_work:read"),),
        (Canary("busy", quick=True, located=True),), needs=_NEEDED_TO_REPLAY, explains=_TIMED,
    )] = HostWorkRule()
    memory: Annotated[MemoryRule, Check(
        Group.COST, "memory",
        (Figures("memory", "probes.memory:read", last=True), _PROFILE, _EAGER_PROFILE, _GRAPH_SIZE, _SHARES),
        (_WASTEFUL, Canary("leaky")), explains=_TIMED, one_story=True,
    )] = MemoryRule()
    flops: Annotated[FlopsRule, Check(
        Group.COST, "flops", (Figures("flops", "probes.flops:read", from_eager=True),),
        (_WASTEFUL, Canary("widened", located=True)), needs=_NEEDED_TO_REPLAY, explains=("fallback", *_COSTS),
    )] = FlopsRule()
    compile_cost: Annotated[CompileCostRule, Check(
        Group.COST, "compile_cost", (Figures("compile_cost", "observers.compile_cost:read"),),
        (_WASTEFUL, Canary("uncached", warns=True)),
        needs=(Trait.COMPILED,), explains=("kernels", "host_work", "memory", *_TIMED), one_story=True,
    )] = CompileCostRule()
    latency: Annotated[LatencyRule, Check(
        Group.COST, "latency", (_TIMES, _DEVICE_LOAD, _GRAPH_SIZE, _SHARES), (Canary("sleepy"),),
        needs=_NEEDED_TO_TIME, explains=("speedup",),
    )] = LatencyRule()
    speedup: Annotated[SpeedupRule, Check(
        Group.COST, "speedup", (_TIMES, _DEVICE_LOAD, _GRAPH_SIZE), (Canary("sleepy"),),
        needs=(Trait.COMPILED, *_NEEDED_TO_TIME),
    )] = SpeedupRule()
    custom: Annotated[CustomRule, Check(
        Group.COST, "custom", (Figures("custom", "probes.about:metrics"),), (_WRONG,), needs=_NEEDED_TO_REPLAY,
    )] = CustomRule()
    baseline: Annotated[Rule, Check(
        Group.UPKEEP, "baseline", (), (),
    )] = Rule()
    # fmt: on

    def of(self, check: str) -> Rule:
        """Return the rule of the named check."""
        rule: Rule = getattr(self, check)
        return rule

    def active(self) -> frozenset[str]:
        """Return the names of the checks that are not switched off."""
        return frozenset(check for check in CHECKS if self.of(check).severity != "off")


CHECKS: dict[str, Check] = {name: field.metadata[0] for name, field in Rules.model_fields.items()}
TIMED = frozenset(name for name, check in CHECKS.items() if _TIMES in check.figures)


def lacking_trait(check: str, traits: frozenset[Trait]) -> Trait | None:
    """Return the first trait that the check needs and the case lacks, or None if the check applies."""
    return next((trait for trait in CHECKS[check].needs if trait not in traits), None)


def needed_fields(check: str) -> list[str]:
    """Return the fields of `Measurement` without which the check cannot run."""
    return [figures.field for figures in CHECKS[check].figures if not figures.optional]

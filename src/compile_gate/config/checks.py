"""The keys and defaults of each check's rule. The checks themselves are listed in `checks/registry.py`."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field, JsonValue

from compile_gate.config.rules import (
    Amount,
    Bytes,
    Level,
    Microseconds,
    Number,
    Operations,
    Percent,
    Rule,
    Table,
    flatten,
)


class ClosenessRule(Rule):
    """The rule of a check that compares values with eager's.

    An unset tolerance follows the dtype, and a reference in a wider precision then tells rounding from faults. A
    tolerance that is set is final.
    """

    atol: Amount | None = None
    rtol: Amount | None = None
    allow_nonfinite: bool | None = None  # unset: negative infinity in outputs, as in a mask, only warns


class VariationsRule(Rule):
    """The rule for calls that the case does not declare."""

    deep: Annotated[bool, Field(strict=True)] = False  # each further variation may cost a whole compile
    # In a published study, extreme values flagged 94% of correct kernels.
    extreme_values: Annotated[bool, Field(strict=True)] = False


class KnownEventsRule(Rule):
    """The rule of a check that fails on events that are not in the baseline. `max` limits their total."""

    max: Amount | None = None


class RecompilesRule(KnownEventsRule):
    """The rule for recompiles, and for a server's compiles after it is ready."""

    max_after_ready: Amount | None = None


class CudaGraphsRule(KnownEventsRule):
    """The rule for gaps in CUDA graphs. `tolerance` and `floor` are for the number of graphs that are recorded."""

    # One more shape records one more graph, and two with a backward. One for each length multiplies them.
    tolerance: Percent = 1.0
    floor: Amount = 2


class CountRule(KnownEventsRule):
    """The rule of a check that fails when a count rises by more than both `tolerance` and `floor`."""

    # These counts repeat exactly, so the tolerance allows for ordinary edits and not for noise.
    tolerance: Percent = 0.10
    floor: Amount = 0


class FallbackRule(CountRule):
    """The rule for work that runs outside compiled graphs."""

    # Glue code may gain an operator or two. If a graph stopped running as well, both defaults are 0.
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
    """The rule for graph size, guards and compile time, and for the size and load time of saved models."""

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
    # A server's start is timed like compiling too, and shares its tolerance, floor and severity.
    max_ready_time: Microseconds | None = None
    max_cold_ready_time: Microseconds | None = None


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
    processes: Annotated[int, Field(ge=2, le=50, strict=True)] = 5  # for each round of timing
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


class PluginRule(CustomRule):
    """The rule for a check that a plugin adds. The limits are for its metrics, and `options` goes to the plugin."""

    options: dict[str, JsonValue] = Field(default_factory=dict)


class Rules(Table):
    """The rule of each of the gate's own checks under its name, and those of plugins' checks under `plugins`."""

    numerics: ClosenessRule = ClosenessRule()
    gradients: ClosenessRule = ClosenessRule()
    state: ClosenessRule = ClosenessRule()
    randomness: Rule = Rule()
    layout: Rule = Rule()
    variations: VariationsRule = VariationsRule()
    outputs: OutputsRule = OutputsRule()
    fallback: FallbackRule = FallbackRule()
    graph_breaks: KnownEventsRule = KnownEventsRule()
    recompiles: RecompilesRule = RecompilesRule()
    cudagraphs: CudaGraphsRule = CudaGraphsRule()
    host_syncs: KnownEventsRule = KnownEventsRule()
    collectives: CollectivesRule = CollectivesRule()
    kernels: CountRule = CountRule()
    host_work: HostWorkRule = HostWorkRule()
    memory: MemoryRule = MemoryRule()
    flops: FlopsRule = FlopsRule()
    compile_cost: CompileCostRule = CompileCostRule()
    latency: LatencyRule = LatencyRule()
    speedup: SpeedupRule = SpeedupRule()
    custom: CustomRule = CustomRule()
    baseline: Rule = Rule()
    plugins: dict[str, PluginRule] = Field(default_factory=dict)

    def of(self, check: str) -> Rule:
        """Return the rule of the named check."""
        if check not in OWN_CHECKS:
            return self.of_plugin(check)
        rule: Rule = getattr(self, check)
        return rule

    def of_plugin(self, check: str) -> PluginRule:
        return self.plugins.get(check) or PluginRule()

    def active(self, checks: Iterable[str] | None = None) -> frozenset[str]:
        """Return those of the checks that are not switched off. By default they are the gate's own."""
        names = OWN_CHECKS if checks is None else checks
        return frozenset(check for check in names if self.of(check).severity != "off")

    def settings(self, check: str) -> dict[str, tuple[Any, str]]:
        """Return {dotted key: (value, text to show)} for each setting of the named check's rule."""
        return flatten(self.of(check), check if check in OWN_CHECKS else f"plugins.{check}")


OWN_CHECKS = tuple(name for name in Rules.model_fields if name != "plugins")

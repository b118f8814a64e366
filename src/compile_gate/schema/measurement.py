"""What is measured of one case. `None` means not measured, never zero; `Measurement.missing` says why."""

import dataclasses
from collections.abc import Sequence
from dataclasses import field
from typing import Literal, TypeVar

from compile_gate.schema.record import Location, Record
from compile_gate.schema.sources import Share
from compile_gate.schema.timing import Timing
from compile_gate.schema.values import Comparison
from compile_gate.schema.variants import Trait, traits_of

# These move data into and out of a CUDA graph. They are no part of the workload that was left uncompiled.
_FEEDING_A_GRAPH = ("aten::_foreach_copy_", "aten::copy_", "aten::clone", "aten::fill_")


OTHER_OUTPUTS = "(the other outputs)"  # the path of the sketch that stands for all but the first few
WITHOUT_FILLS = " (without its mask)"  # ends the path of a further sketch, which leaves out an output's fill values


class Counts(Record):
    """A record in which no number can be negative."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, (int, float)) and value < 0:
                raise ValueError(f"{name} cannot be negative")


class Environment(Record):
    torch: str
    python: str
    device: str
    cpu: str
    threads: int
    triton: str | None = None
    cuda: str | None = None
    packages: dict[str, str] = field(default_factory=dict)

    def hardware(self) -> dict[str, str]:
        """What must be equal for times to be comparable."""
        return {"device": self.device, "cpu": self.cpu, "threads": str(self.threads)}

    def software(self) -> dict[str, str]:
        named = {"torch": self.torch, "python": self.python, "triton": self.triton, "cuda": self.cuda}
        return {name: version for name, version in named.items() if version} | self.packages


def differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Each changed entry as "name: old → new"."""
    names = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    return [f"{name}: {old.get(name, 'none')} → {new.get(name, 'none')}" for name in names]


class When(Counts):
    """A call in a pass, both counted from 0. Without `call`, it is the factory."""

    call: int | None = None
    pass_index: int = 0


class Event(Counts):
    """A graph break, recompile, CUDA graph skip, sync, collective or fallback. Kind and operation are its identity."""

    kind: str
    operation: str = ""
    count: float = 1
    internal: bool = False
    file: str | None = None
    line: int | None = None
    code: str = ""
    details: tuple[str, ...] = ()  # torch's own reasons, to be shown as they are
    when: When | None = None  # for a recompile; None if it happened while calls were timed
    on_break_result: bool = False  # for a recompile: the value that changed is the result of a graph break
    per_call: float | None = None  # for a graph break: how often a call meets it; None in older baselines
    by_design: bool = False  # for a graph break: FSDP2 or DDP keeps its own hooks out of the graphs
    output_overwritten: bool = False  # for an exception: the code read an output of an earlier CUDA graph replay

    @property
    def location(self) -> Location | None:
        return Location(file=self.file, line=self.line) if self.file and self.line else None


class Coverage(Counts):
    """Per call: how often compiled graphs ran, and how many operators ran outside them.

    A command is one call. What it runs outside graphs is not seen, so what it runs inside them is counted.
    """

    graph_runs: float
    outside_ops: float | None
    inside_ops: float | None = None
    outside: dict[str, float] = field(default_factory=dict)


class CudaGraphs(Counts):
    replays_per_call: float
    events: tuple[Event, ...] = ()


class Collectives(Record):
    """Per call: an event for each kind and line, and the bytes of each kind."""

    events: tuple[Event, ...] = ()
    size_bytes: dict[str, float] = field(default_factory=dict)


class RankDivergence(Record):
    """What two ranks do at the first point where they differ. None is a rank that does nothing more."""

    ranks: tuple[int, int]
    steps: tuple[Event | None, Event | None]


class Kernels(Counts):
    per_call: float
    launches_per_call: float | None = None
    families: dict[str, float] = field(default_factory=dict)


class HostWork(Counts):
    """Calls of Python and C functions, per call. `spread` is how far the passes that counted them lay apart."""

    per_call: float
    spread: float = 0.0
    functions: dict[str, float] = field(default_factory=dict)  # the user's, with all that they call in libraries
    busiest: tuple[Event, ...] = ()  # the line with the most calls in each function, which is the event's kind


class Memory(Counts):
    """`working_bytes` is the most that one call needs; `peak_bytes` adds weights, state and inputs."""

    peak_bytes: int
    working_bytes: int
    leaked_bytes: float | None = None  # what each further call adds for good; None in older baselines


class Flops(Counts):
    per_call: float
    uncounted: tuple[str, ...] = ()
    by_dtype: dict[str, float] | None = None  # `per_call` by the dtype of the factors; None in older baselines
    heaviest: tuple[Event, ...] = ()  # the line with the most work in each dtype, which is the event's kind


class Shapes(Record):
    """The sizes and integers that Dynamo made symbols of, each named as "function: x.size()[0]"."""

    dynamic: tuple[str, ...] = ()
    specialised: tuple[Event, ...] = ()  # those that were fixed to one value after all; the name is the operation


class OutputSketch(Counts):
    """One output over the calls of a pass. It is a single number in each call if `steps` holds any."""

    path: str
    dtype: str
    elements: int
    steps: tuple[float, ...] = ()
    rms: float = 0.0
    sums: tuple[float, ...] = ()  # with seeded signs, and scaled so that each moves by about the RMS of a change
    rounding: float | None = None  # how far a correct compiled build lay from eager, as a share of the RMS
    resolution: float = 0.0  # for a number that a command prints: what its last digit is worth


class Outputs(Record):
    """What the eager build computed, and marks of what it computed that from."""

    sketches: tuple[OutputSketch, ...]
    dtype: str  # the coarsest that the workload computes in
    inputs: tuple[float, ...]
    weights: tuple[float, ...]
    draws: str = ""  # differs if a pass uses up other random numbers


class EagerDistance(Counts):
    """How far a compiled value lies from eager's, where the difference was put down to rounding.

    `share` is the RMS of the difference over the RMS of eager's value. For integers it is the share that differ.
    """

    path: str
    share: float
    limit: float  # beyond this share, the distance is far more than the dtype's rounding
    ill_conditioned: bool = False  # eager's own value moves as far when its rounding changes

    @property
    def is_far(self) -> bool:
        return self.share > self.limit


class CompileCost(Counts):
    graphs: int
    ops: int
    guards: int
    time_s: float
    cold: bool = False
    autotuned: bool = False
    uncached: tuple[str, ...] | None = None  # torch's reasons not to cache graphs; None in older baselines
    graph_hash: str = ""  # of all that Dynamo captured; empty in older baselines
    code_hash: str = ""  # of all that Inductor generated
    package_bytes: int | None = None  # of AOTInductor's packages
    load_s: float | None = None


class CustomMetric(Record):
    value: float
    unit: str = ""
    better: Literal["lower", "higher"] = "lower"


class BaselineData(Record):
    """The part of a measurement that a baseline keeps. It is rank 0's, but for times, which are the slowest's."""

    environment: Environment
    definition: dict[str, str] = field(default_factory=dict)
    coverage: Coverage | None = None
    graph_breaks: tuple[Event, ...] | None = None
    recompiles: tuple[Event, ...] | None = None
    cudagraphs: CudaGraphs | None = None
    host_syncs: tuple[Event, ...] | None = None
    kernels: Kernels | None = None
    memory: Memory | None = None
    flops: Flops | None = None
    compile_cost: CompileCost | None = None
    timing: Timing | None = None
    custom: dict[str, CustomMetric] | None = None
    shapes: Shapes | None = None
    outputs: Outputs | None = None
    host_work: HostWork | None = None
    shares: tuple[Share, ...] | None = None
    share_lines: str = ""  # a short hash for each line that has any share, in whichever module
    collectives: Collectives | None = None
    distances: dict[str, tuple[EagerDistance, ...]] = field(default_factory=dict)  # by check, the largest first
    other_ranks: tuple["BaselineData", ...] = ()

    @property
    def traits(self) -> frozenset[Trait]:
        return traits_of(self.definition, cuda=bool(self.environment.cuda))


MismatchKind = Literal[
    "differs", "nonfinite", "masked", "opaque", "verify", "aligned", "unrepeated", "frozen", "merged", "skewed",
    "slope", "lost", "aliased", "strides", "requires_grad",
]  # fmt: skip


class Mismatch(Record):
    """A difference of `Measurement.values`, put in words."""

    check: str
    kind: MismatchKind
    where: str
    message: str
    location: Location | None = None
    fix: str = ""  # what this difference itself points to


class Profile(Counts):
    """Per call, under the profiler, which slows the host.

    `threaded`: operators ran on another thread than the call's, as those of a backward on a GPU do.
    """

    wall_us: float
    host_self_us: float
    events: float
    device_us: float | None = None
    launches: float | None = None
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    threaded: bool = False
    operators: float | None = None  # the outermost ones that compute or copy
    optimizer_operators: float = 0  # those of them that an optimizer or FSDP2 runs outside compiled graphs


class OutputSummary(Record):
    path: str
    shape: tuple[int, ...]
    dtype: str
    finite: bool
    mean: float | None = None
    std: float | None = None


class About(Counts):
    """Facts that nothing gates, mostly for the scorecard. `stages` and `metrics` are the declared names."""

    parameters: int | None = None
    trainable_parameters: int | None = None
    items: float | None = None
    outputs: tuple[OutputSummary, ...] = ()
    info: dict[str, str] = field(default_factory=dict)
    stages: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()


class GraphRuns(Counts):
    """How many compiled graphs a pass ran, to prove that the counted and timed passes did the work of the first."""

    first: float
    later: tuple[float, ...]  # the distinct counts of all passes after the build had settled
    rebuilt: bool = False  # a recompile or a capture replaced the first pass's graphs, so its count says little
    random: bool = False  # the workload draws random numbers, on which its path may depend


class Missing(Record):
    """Why a check lacks all or part of its figures."""

    check: str
    reason: str
    blind: bool = False  # its probe failed, or cannot work under this machine's settings
    users_code: bool = False  # what failed is a function that the user gave the probe
    fix: str = ""


class BreakCost(Counts):
    event: Event
    eager_time: float  # the share of a call that runs eagerly because of it
    page: str = ""  # torch's, on this kind of break
    met: int = 0  # for a command, whose time is not divided: how often the graph before it ran


class FrameCompile(Record):
    """All compiles of one function, from its start or from one break, by phase."""

    function: str
    location: Location
    seconds: dict[str, float]


class Anatomy(Counts):
    """What `explain` adds. Times are shares of a call under the profiler, which makes Python look slower than it is."""

    compiled_time: float | None  # None for a command
    shares: tuple[Share, ...]
    breaks: tuple[BreakCost, ...]
    compiles: tuple[FrameCompile, ...]


class Measurement(BaselineData):
    """All that one run found out about a case."""

    calls: int = 1
    values: Comparison | None = None
    mismatches: tuple[Mismatch, ...] = ()  # for readers of a results file; the judge works from `values`
    fallbacks: tuple[Event, ...] | None = None
    unsettled: Event | None = None
    graph_runs: GraphRuns | None = None
    profile: Profile | None = None
    eager_profile: Profile | None = None
    about: About | None = None
    anatomy: Anatomy | None = None
    missing: tuple[Missing, ...] = ()
    other_graphs: RankDivergence | None = None  # where the graphs of two ranks part
    other_ranks: tuple["Measurement", ...] = ()

    @property
    def compiled_share(self) -> float | None:
        """The share of the eager build's operators that the compiled build runs inside graphs."""
        if self.coverage is None or self.coverage.outside_ops is None:
            return None
        if self.eager_profile is None or not self.eager_profile.operators:
            return None
        replayed = self.cudagraphs is not None and self.cudagraphs.replays_per_call > 0
        feeding = sum(self.coverage.outside.get(name, 0) for name in _FEEDING_A_GRAPH) if replayed else 0
        inside = 1 - (self.coverage.outside_ops - feeding) / self.eager_profile.operators
        return max(0.0, inside) if self.coverage.graph_runs else 0.0


Ranked = TypeVar("Ranked", BaselineData, Measurement, Comparison)


def by_rank(record: Ranked) -> list[Ranked]:
    return [dataclasses.replace(record, other_ranks=()), *record.other_ranks]


def of_ranks(ranks: Sequence[Ranked]) -> Ranked:
    """The one record that holds those of all ranks."""
    return dataclasses.replace(ranks[0], other_ranks=tuple(ranks[1:]))

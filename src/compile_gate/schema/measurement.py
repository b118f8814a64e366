"""The measurements of one case. `None` means not measured, never zero, and `Measurement.missing` says why."""

import dataclasses
from collections.abc import Sequence
from dataclasses import field
from typing import Literal, TypeVar

from compile_gate.schema.plugins import PluginProblem
from compile_gate.schema.record import Location, Record
from compile_gate.schema.sources import Share
from compile_gate.schema.timing import Timing
from compile_gate.schema.values import Comparison
from compile_gate.schema.variants import Trait, traits_of
from compile_gate.schema.variations import KnownVariations, VariationResults

# These operators move data into and out of a CUDA graph, so they do not count as work that was left uncompiled.
_CUDA_GRAPH_COPY_OPS = ("aten::_foreach_copy_", "aten::copy_", "aten::clone", "aten::fill_")


OTHER_OUTPUTS = "(the other outputs)"  # the path of the sketch that stands for all but the first few
WITHOUT_FILLS = " (without its mask)"  # ends the path of a further sketch, which leaves out an output's fill values


class Counts(Record):
    """A record in which no number can be negative."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, (int, float)) and value < 0:
                raise ValueError(f"{name} cannot be negative")


class Environment(Record):
    """The hardware and software on which a case was measured."""

    torch: str
    python: str
    device: str
    cpu: str
    threads: int
    triton: str | None = None
    cuda: str | None = None
    packages: dict[str, str] = field(default_factory=dict)

    def hardware(self) -> dict[str, str]:
        """Return the properties that must be equal for times to be comparable."""
        return {"device": self.device, "cpu": self.cpu, "threads": str(self.threads)}

    def software(self) -> dict[str, str]:
        """Return the versions of Python, torch and the other packages, by name."""
        named = {"torch": self.torch, "python": self.python, "triton": self.triton, "cuda": self.cuda}
        return {name: version for name, version in named.items() if version} | self.packages


def differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Return each changed entry as "name: old → new"."""
    names = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    return [f"{name}: {old.get(name, 'none')} → {new.get(name, 'none')}" for name in names]


class When(Counts):
    """A call in a pass, both counted from 0. If `call` is None, it stands for the factory."""

    call: int | None = None
    pass_index: int = 0


class ChangedInput(Record):
    """An input whose guard failed, as Dynamo names it. For a size, `dimension` says which."""

    name: str
    dimension: int | None = None


class Event(Counts):
    """A graph break, recompile, CUDA graph skip, sync, collective or fallback, identified by `kind` and `operation`."""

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
    per_call: float | None = None  # for a graph break: how often a call hits it; None in older baselines
    by_design: bool = False  # for a graph break: FSDP2 or DDP keeps its own hooks out of the graphs
    output_overwritten: bool = False  # for an exception: the code read an output of an earlier CUDA graph replay
    library: str = ""  # for a graph break: the line of an installed library at which it happens, as "file:line"
    changed_inputs: tuple[ChangedInput, ...] = ()  # for a recompile: those of the likeliest cause
    caller: Location | None = None  # for a recompile: the user's line that called the function

    @property
    def location(self) -> Location | None:
        if self.file and self.line:
            return Location(file=self.file, line=self.line)
        return None


# The kinds of a server's compiles after it is ready. A compile of one kind may bring those of the later kinds with it.
LateCompileKind = Literal["dynamo", "triton_autotuning", "triton", "cuda_graph", "inductor_autotuning"]


class Region(Record):
    """An outermost compiled callable of a command. A baseline keeps only `name` and `graph_hash`.

    The call to replay is the one that has `call` earlier calls of the same `function` in the same `test`, with the
    same `grad`.
    """

    name: str
    graph_hash: str
    test: str = ""  # the id of the pytest test that calls it
    function: str = ""  # the name of its function, or of its module's class
    grad: bool = False
    call: int = 0
    later_calls: tuple[int, ...] = ()  # the next few calls that ran the same graphs, which may be replayed too
    graphs: tuple[str, ...] = ()  # the hashes of the graphs that this call compiled
    location: Location | None = None
    rank: int = 0  # of the process that calls it
    world_size: int = 1
    is_package: bool = False  # a loaded AOTInductor package
    calls_per_s: float = 0.0  # for `explain`: how often it is called once the script runs steadily
    parts: tuple[str, ...] = ()  # the names of the functions and of the classes of modules that it compiles


class Coverage(Counts):
    """How often compiled graphs ran in a call, and how many operators ran outside them.

    A command counts as one call. The operators that it runs outside graphs cannot be seen, so those inside graphs are
    counted instead.
    """

    graph_runs: float
    outside_ops: float | None
    inside_ops: float | None = None
    outside: dict[str, float] = field(default_factory=dict)
    regions: tuple[Region, ...] | None = None  # of a command
    callables: tuple[str, ...] = ()  # of a test: the names of the outermost compiled callables that it calls


class CudaGraphs(Counts):
    """The number of CUDA graph replays in a call, and the reasons why CUDA graphs were not used."""

    replays_per_call: float
    events: tuple[Event, ...] = ()
    recorded: int | None = None  # the graphs that the calls recorded and replay; None in older baselines


class Collectives(Record):
    """The collectives of one call: an event for each kind and line, and the bytes of each kind."""

    events: tuple[Event, ...] = ()
    size_bytes: dict[str, float] = field(default_factory=dict)


class RankDivergence(Record):
    """The first point at which two ranks differ, and what each does there. A step of None means nothing more."""

    ranks: tuple[int, int]
    steps: tuple[Event | None, Event | None]


class Kernels(Counts):
    """The number of kernels in a call, in total and by family."""

    per_call: float
    launches_per_call: float | None = None
    families: dict[str, float] = field(default_factory=dict)


class HostWork(Counts):
    """The number of Python and C function calls in one call of the workload.

    `spread` is how much that number varied between the passes that counted it.
    """

    per_call: float
    spread: float = 0.0
    functions: dict[str, float] = field(default_factory=dict)  # the user's functions, including their library calls
    busiest: tuple[Event, ...] = ()  # each function's line with the most calls; the event's kind is the function


class Memory(Counts):
    """The memory use of a build.

    `working_bytes` is the most that one call needs. `peak_bytes` adds weights, state and inputs.
    """

    peak_bytes: int
    working_bytes: int
    leaked_bytes: float | None = None  # what each further call adds and never frees; None in older baselines


class Flops(Counts):
    """The number of floating-point operations in a call."""

    per_call: float
    uncounted: tuple[str, ...] = ()
    by_dtype: dict[str, float] | None = None  # `per_call` by the dtype of the operands; None in older baselines
    heaviest: tuple[Event, ...] = ()  # each dtype's line with the most work; the event's kind is the dtype


class Shapes(Record):
    """The sizes and integers that Dynamo made symbolic, each named as "function: x.size()[0]"."""

    dynamic: tuple[str, ...] = ()
    specialised: tuple[Event, ...] = ()  # symbols that were later fixed to one value; `operation` is the name


class OutputSketch(Counts):
    """A summary of one output over the calls of a pass.

    If the output is a single number in each call, `steps` holds those numbers.
    """

    path: str
    dtype: str
    elements: int
    steps: tuple[float, ...] = ()
    rms: float = 0.0
    sums: tuple[float, ...] = ()  # sums with seeded random signs, scaled to move by about the RMS of a change
    rounding: float | None = None  # how far a correct compiled build lay from eager, as a share of the RMS
    resolution: float = 0.0  # for a number that a command prints: the place value of its last digit


class Outputs(Record):
    """Summaries of the eager build's outputs, and fingerprints of the inputs and weights that produced them."""

    sketches: tuple[OutputSketch, ...]
    dtype: str  # the coarsest that the workload computes in
    inputs: tuple[float, ...]
    weights: tuple[float, ...]
    draws: str = ""  # a fingerprint that changes if a pass consumes different random numbers


class EagerDistance(Counts):
    """The distance between a compiled value and eager's, for a difference that was attributed to rounding.

    `share` is the RMS of the difference divided by the RMS of eager's value. For integers, it is the share of elements
    that differ.
    """

    path: str
    share: float
    limit: float  # beyond this share, the distance is far more than the dtype's rounding
    ill_conditioned: bool = False  # eager's own value moves as far when its rounding changes

    @property
    def is_far(self) -> bool:
        return self.share > self.limit


class CompileCost(Counts):
    """The size of the compiled graphs, and the time that compiling them took."""

    graphs: int
    ops: int
    guards: int
    time_s: float
    cold: bool = False
    autotuned: bool = False
    uncached: tuple[str, ...] | None = None  # torch's reasons not to cache graphs; None in older baselines
    graph_hash: str = ""  # of all that Dynamo captured; empty in older baselines
    code_hash: str = ""  # of all that Inductor generated
    package_bytes: int | None = None  # of a saved model, such as AOTInductor's package
    load_s: float | None = None
    ready_s: float | None = None  # of a server: the time until it is ready, with warm caches
    cold_ready_s: float | None = None  # the same with empty caches
    by_operator: dict[str, float] | None = None  # the operators that give a tensor; None in older baselines
    busiest: tuple[Event, ...] = ()  # each operator's line with the most of it; the event's kind is the operator


class CustomMetric(Record):
    """The value of one of the workload's own `metrics`."""

    value: float
    unit: str = ""
    better: Literal["lower", "higher"] = "lower"


class PluginFigures(Record):
    """What one plugin's check found. A baseline keeps only the metrics."""

    metrics: dict[str, CustomMetric] = field(default_factory=dict)
    problems: tuple[PluginProblem, ...] = ()


class PerTest(Record):
    """What one pytest test compiled. A fixture that several tests share, and the import of a test file, count as tests.

    With `shares_code`, it compiled code again that such a fixture or import had compiled, and that other tests run too.
    Its compiles then depend on the order of the tests.
    """

    coverage: Coverage | None = None
    fallbacks: tuple[Event, ...] | None = None
    graph_breaks: tuple[Event, ...] | None = None
    recompiles: tuple[Event, ...] | None = None
    cudagraphs: CudaGraphs | None = None
    compile_cost: CompileCost | None = None
    shares_code: bool = False
    location: Location | None = None

    @property
    def compiles_anything(self) -> bool:
        """Whether it calls or compiles anything through Dynamo. A function without tensors counts, and has no graph."""
        has_called = bool(self.coverage and (self.coverage.graph_runs or self.coverage.callables))
        has_made_a_graph = bool(self.compile_cost and self.compile_cost.graphs)
        return has_called or has_made_a_graph or bool(self.fallbacks or self.graph_breaks or self.recompiles)


class BaselineData(Record):
    """The part of a measurement that a baseline keeps.

    With several ranks, the figures are rank 0's, except for the times, which are the slowest rank's.
    """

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
    late_compiles: tuple[Event, ...] | None = None  # of a server: its compiles after it was ready
    tests: dict[str, PerTest] | None = None  # of a pytest run, by id; "" holds what is compiled outside any test
    variations: KnownVariations | None = None
    plugins: dict[str, PluginFigures] = field(default_factory=dict)  # by the name of the check
    runtime_fallbacks: tuple[Event, ...] | None = None  # of another runtime: the nodes that it runs elsewhere
    other_ranks: tuple["BaselineData", ...] = ()

    @property
    def is_region(self) -> bool:
        """Whether the case is a compiled callable of a command."""
        return "region" in self.definition

    @property
    def traits(self) -> frozenset[Trait]:
        """The traits of the case, which decide the checks that apply."""
        return traits_of(self.definition, cuda=bool(self.environment.cuda))


MismatchKind = Literal[
    "differs", "nonfinite", "masked", "opaque", "verify", "aligned", "unrepeated", "frozen", "merged", "skewed",
    "slope", "lost", "aliased", "strides", "requires_grad",
]  # fmt: skip


class Mismatch(Record):
    """One difference from `Measurement.values`, described in words."""

    check: str
    kind: MismatchKind
    path: str = ""  # the value's name
    where: str
    message: str
    location: Location | None = None
    fix: str = ""  # the fix that this particular difference suggests


class Profile(Counts):
    """The figures of one call under the profiler, which slows the host."""

    wall_us: float
    host_self_us: float
    events: float
    device_us: float | None = None
    launches: float | None = None
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    threaded: bool = False  # only in older files, and not used
    operators: float | None = None  # the outermost ones that compute or copy
    optimizer_operators: float = 0  # those of them that an optimizer or FSDP2 runs outside compiled graphs


class OutputSummary(Record):
    """The shape, dtype and basic statistics of one output."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    finite: bool
    mean: float | None = None
    std: float | None = None


class About(Counts):
    """Facts that are not gated, mostly for the scorecard. `stages` and `metrics` are the declared names."""

    parameters: int | None = None
    trainable_parameters: int | None = None
    items: float | None = None
    outputs: tuple[OutputSummary, ...] = ()
    info: dict[str, str] = field(default_factory=dict)
    stages: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()


class GraphRuns(Counts):
    """The number of compiled graphs that each pass ran.

    This proves that the passes that were counted and timed did the same work as the first.
    """

    first: float
    later: tuple[float, ...]  # the distinct counts of all passes after the build had settled
    rebuilt: bool = False  # a recompile or a capture replaced the first pass's graphs, so its count says little
    random: bool = False  # the workload draws random numbers, on which its path may depend


class Missing(Record):
    """The reason why a check lacks all or part of its figures."""

    check: str
    reason: str
    blind: bool = False  # its probe failed, or cannot work under this machine's settings
    users_code: bool = False  # what failed is a function that the user gave the probe
    fix: str = ""
    hook: str = ""  # the hook into torch that failed, if that is the cause; the check is then not judged at all


class BreakCost(Counts):
    """The cost of one graph break."""

    event: Event
    eager_time: float  # the share of a call that runs eagerly because of it
    page: str = ""  # torch's documentation page on this kind of break
    met: int = 0  # for a command, whose `eager_time` is 0: how often the graph before the break ran


class FrameCompile(Record):
    """The time of all compiles of one function, from its start or from one graph break, by phase."""

    function: str
    location: Location
    seconds: dict[str, float]


class Anatomy(Counts):
    """The breakdown of a call that `explain` adds to a measurement.

    Times are shares of a call under the profiler, which makes Python look slower than it is. On a GPU, the host's
    times are scaled down to fit a call without the profiler.
    """

    compiled_time: float | None  # None for a command
    shares: tuple[Share, ...]
    breaks: tuple[BreakCost, ...]
    compiles: tuple[FrameCompile, ...]
    step_share: float | None = None  # of a script's step: what a region takes, or for its command what runs compiled


class Measurement(BaselineData):
    """Everything that one run measured for a case."""

    calls: int = 1
    values: Comparison | None = None
    mismatches: tuple[Mismatch, ...] = ()  # for readers of a results file; the checks use `values`
    variation_results: VariationResults | None = None
    fallbacks: tuple[Event, ...] | None = None
    unsettled: Event | None = None
    graph_runs: GraphRuns | None = None
    profile: Profile | None = None
    eager_profile: Profile | None = None
    about: About | None = None
    anatomy: Anatomy | None = None
    missing: tuple[Missing, ...] = ()
    other_graphs: RankDivergence | None = None  # where the graphs of two ranks first differ
    other_ranks: tuple["Measurement", ...] = ()

    @property
    def compiled_share(self) -> float | None:
        """The share of the eager build's operators that the compiled build runs inside graphs."""
        if self.coverage is None or self.coverage.outside_ops is None:
            return None
        if self.eager_profile is None or not self.eager_profile.operators:
            return None
        replayed = self.cudagraphs is not None and self.cudagraphs.replays_per_call > 0
        copy_ops = 0.0
        if replayed:
            copy_ops = sum(self.coverage.outside.get(name, 0) for name in _CUDA_GRAPH_COPY_OPS)
        inside = 1 - (self.coverage.outside_ops - copy_ops) / self.eager_profile.operators
        if not self.coverage.graph_runs:
            return 0.0
        return max(0.0, inside)


Ranked = TypeVar("Ranked", BaselineData, Measurement, Comparison)


def by_rank(record: Ranked) -> list[Ranked]:
    """Split a record into one record for each rank."""
    return [dataclasses.replace(record, other_ranks=()), *record.other_ranks]


def of_ranks(ranks: Sequence[Ranked]) -> Ranked:
    """Join the records of all ranks into one. This is the inverse of `by_rank`."""
    return dataclasses.replace(ranks[0], other_ranks=tuple(ranks[1:]))

"""What the engine asks of a worker, and what it answers.

Requests travel pickled. Replies travel as JSON, and are validated: user code has run in the process that sent them.
"""

from dataclasses import field
from typing import Literal

from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.commands import RunCommand
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.measurement import Environment, Event, RankDivergence
from compile_gate.schema.record import Location, Record
from compile_gate.schema.sources import Origin, Source
from compile_gate.schema.trees import Tree
from compile_gate.schema.values import Comparison, Place
from compile_gate.schema.variants import Variant


class Fork(Record):
    """To a server, followed by two descriptors: the new worker's channel and its log. The reply is its pid."""

    spawn: bool = False


class Reap(Record):
    """To a server: kill a worker and all that it started. The reply is its exit code."""

    pid: int


class Serve(Record):
    """Turn this worker into a server, if forking it is safe. The reply says whether it is."""


class Inspect(Record):
    device: str
    toolchain: bool = False


class Machine(Record):
    """`environment` is None if the device is not there, and `problems` says why."""

    device: str
    environment: Environment | None = None
    uuid: str = ""
    gpus: tuple[str, ...] = ()  # for the device cuda:0, its uuid and those of the like GPUs that follow it
    memory_bytes: int = 0
    problems: tuple[str, ...] = ()


class Load(Record):
    tree: Tree
    suite_file: str
    params: dict[str, tuple[str, ...]] = field(default_factory=dict)
    watch_inputs: bool = False  # of the suite, and of the builds that its workers make
    commands: tuple[CaseSpec, ...] = ()  # if the file is the config, whose cases need no import


class Loaded(Record):
    cases: tuple[CaseSpec, ...]
    used_params: tuple[str, ...] = ()
    inputs: Inputs | None = None


class Reading(Record):
    """A field of the `Measurement` for a worker to fill. If that fails, `checks` cannot be judged."""

    field: str
    source: str  # "module:function" under `worker/`
    checks: tuple[str, ...]
    quiet: bool = False  # `ReadQuietly` takes it, if that comes

    @property
    def observed(self) -> bool:
        """Whether an observer gives it. If not, a probe replays the calls for it, after all timing."""
        return self.source.startswith("observers.")


class OpenStore(Record):
    """To rank 0: open the store at which the ranks meet. The reply is its port."""


Backend = Literal["gloo", "nccl", "fake"]


class Membership(Record):
    """A worker's place in a process group. It notes its collectives in `journal`, and on request its `stack`."""

    backend: Backend
    world_size: int
    rank: int = 0
    port: int = 0
    journal: str = ""
    stack: str = ""
    stack_pipe: str = ""  # a named pipe, through which the engine asks for the stack


class Issued(Record):
    """A line of a journal: one collective, among these ranks. `size_bytes` is None if it may differ between them."""

    group: str
    ranks: tuple[int, ...]
    size_bytes: int | None
    event: Event


class Prepare(Record):
    """Call the case's factory, and make the variant of it. The values of the `recorded` checks go into `folder`."""

    case_id: str
    variant: Variant
    device: str
    folder: str
    recorded: frozenset[str] = frozenset()
    readings: tuple[Reading, ...] = ()
    cache_dir: str = ""
    compile_threads: int = 1
    cold: bool = False
    gpu_lock: str | None = None
    trace_dir: str | None = None  # for torch's compile trace and the profile of the first call
    half_precision: bool = False  # for the reference: what the eager build found
    investigating: bool = False  # it answers `Follow` and `TryRegion`, and compiles no graph whole
    membership: Membership | None = None


class RunPass(Record):
    """Make one pass from the gate's seed. The engine asks for each pass, so that a build's workers stay in step."""

    index: int
    record: bool


class PassReport(Record):
    settled: bool  # nothing was compiled or captured, and nothing new was found that needs restoring
    seconds: float


class Finish(Record):
    """The build has settled: save its recording, and read the observers."""


class Built(Record):
    random: bool = False
    footprint_bytes: int = 0
    packages: dict[str, str] = field(default_factory=dict)
    recording_problem: str | None = None
    half_precision: bool = False
    repeats: bool = False  # every recorded pass gave the same values, bit for bit
    stateless: bool = False  # it has no gradients, and its calls change no tensor
    seconds: dict[str, float] = field(default_factory=dict)  # by phase
    inputs: Inputs | None = None
    outline: tuple[Event, ...] = ()  # for a rank: the operators of its graphs, each at its line
    doubt: str = ""  # why a build of the base revision may not be the base's own work


class RecordReference(Record):
    """To a stateless eager build that repeats: record one more pass, widened, as the reference."""


class SampleRandom(Record):
    """Run many passes without reseeding, and save what the random values look like."""

    passes: int


class Tolerance(Record):
    atol: float | None = None
    rtol: float | None = None

    @property
    def stated(self) -> bool:
        """Whether the user set it. The reference is then not asked."""
        return self.atol is not None or self.rtol is not None


class Compare(Record):
    """Compare recordings. Any worker of the case can do it. `tolerances` names the checks that are wanted."""

    subject: Variant
    eager: Variant
    tolerances: dict[str, Tolerance]
    reference: Variant | None = None
    aligned: Variant | None = None
    perturbed: Variant | None = None


class TimeBlock(Record):
    passes: int


class Block(Record):
    """Whole passes: `calls_us[i]` holds the times of the i-th declared call. Stages are per call."""

    calls_us: tuple[tuple[float, ...], ...]
    wall_us: float
    stages_us: dict[str, float] = field(default_factory=dict)
    stage_runs: dict[str, float] = field(default_factory=dict)
    compiled_meanwhile: bool = False
    graph_runs: float | None = None  # per pass


class TimeOnDevice(Record):
    """Time the GPU's own work. This leaves the host slower for good, so it comes after the last `TimeBlock`.

    With `rest`, the GPU pauses after each pass for as long as that took, and so stays under its power cap.
    """

    passes: int
    rest: bool = False


class DeviceTime(Record):
    """Per call: in all, and by family of kernels. `problem` says why there is no time."""

    total_us: float = 0.0
    kernels_us: dict[str, float] = field(default_factory=dict)
    problem: str = ""


class ReadQuietly(Record):
    """Take the readings that hold times, while no other work runs. It comes after the last `TimeBlock` too."""


class RunProbes(Record):
    """Run the probes that slow a process down for good, after all timing. The reply is the whole `Measurement`."""


class AttributeCost(Record):
    """Divide a call's cost among its lines, after `RunProbes`. The reply is the shares."""


class Follow(Record):
    """Make the calls up to a wrong value, and note every operator on the way."""

    place: Place
    coarsest_dtype: str


class Followed(Record):
    origin: Origin | None = None  # if tracing alone makes the value wrong
    lines: tuple[int, ...] = ()  # of each run of a graph that was kept


class TryRegion(Record):
    """Compile the lines from `first` to before `end` alone and compare with eager; or write a `script` of them."""

    execution: int
    first: int
    end: int
    without_inductor: bool
    backward: bool
    coarsest_dtype: str
    script: str = ""
    seconds: float = 0.0  # for trying the script


class RegionTried(Record):
    comparison: Comparison | None = None
    sources: tuple[Source, ...] = ()
    backend: str = ""
    script_shows_it: bool = False


WorkerFailureKind = Literal[
    "skip",  # the case skipped itself
    "declaration",  # the case or its workload is declared wrongly
    "raised",  # the workload raised an exception
    "resources",  # out of memory
    "gate",  # the gate's own code raised an exception
    "parted",  # two ranks issued different collectives
    "error",  # anything else, such as a crash or a missing compiler
]


class WorkerFailure(Record):
    """A request did not succeed."""

    kind: WorkerFailureKind
    message: str
    location: Location | None = None
    code: str = ""
    output_overwritten: bool = False  # the workload read an output of an earlier CUDA graph replay
    exporting: bool = False  # `torch.export` raised, or a call does not fit what it made
    ranks: tuple[int, ...] = ()  # that failed so, if the case has several
    parting: RankDivergence | None = None


RequestToBuild = (
    RunPass
    | Finish
    | RecordReference
    | SampleRandom
    | Compare
    | TimeBlock
    | TimeOnDevice
    | ReadQuietly
    | RunProbes
    | AttributeCost
    | Follow
    | TryRegion
)
Request = Fork | Reap | Serve | Inspect | Load | RunCommand | OpenStore | Prepare | RequestToBuild

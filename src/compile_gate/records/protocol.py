"""What the engine asks of a worker, and what it answers.

Requests travel pickled. Replies travel as JSON, and are validated: user code has run in the process that sent them.
"""

from dataclasses import field
from typing import Literal

from compile_gate.records.cases import CaseSpec
from compile_gate.records.measurement import Environment, Measurement, Mismatch
from compile_gate.records.record import Location, Record

Role = Literal["eager", "compiled", "reference", "aligned"]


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
    memory_bytes: int = 0
    problems: tuple[str, ...] = ()


class Tree(Record):
    """A revision's files. `instead_of` is the working tree, where `top` is a checkout of another revision."""

    root: str
    pythonpath: tuple[str, ...] = ()
    top: str | None = None
    instead_of: str | None = None


class Load(Record):
    tree: Tree
    suite_file: str
    params: dict[str, tuple[str, ...]] = field(default_factory=dict)


class Loaded(Record):
    cases: tuple[CaseSpec, ...]
    used_params: tuple[str, ...] = ()


class Build(Record):
    """Build one side and run it until it is steady. With `folder`, save its values there for `Compare`."""

    case_id: str
    role: Role
    device: str
    checks: frozenset[str]
    cache_dir: str
    compile_threads: int = 1
    cold: bool = False
    folder: str | None = None
    gpu_lock: str | None = None
    trace_dir: str | None = None


class Built(Record):
    measurement: Measurement
    random: bool = False
    footprint_bytes: int = 0


class Draw(Record):
    """Run many passes without reseeding, and save what the random values look like."""

    folder: str


class Tolerance(Record):
    atol: float | None = None
    rtol: float | None = None


class Compare(Record):
    """Compare the values that the builds saved in `folder`. Any worker can do it."""

    folder: str
    tolerances: dict[str, Tolerance]
    no_reference: str = ""


class Comparison(Record):
    mismatches: tuple[Mismatch, ...] = ()
    wants_reference: bool = False


class TimeBlock(Record):
    seconds: float


class Block(Record):
    """Whole passes: `calls_us[i]` holds the times of the i-th declared call. Stages are per call."""

    calls_us: tuple[tuple[float, ...], ...]
    wall_us: float
    stages_us: dict[str, float] = field(default_factory=dict)
    stage_runs: dict[str, float] = field(default_factory=dict)
    compiled_meanwhile: bool = False


class Count(Record):
    """Run the probes that slow a process down for good, after all timing. The reply is the whole `Measurement`."""

    trace_file: str | None = None


class Refusal(Record):
    """A request did not succeed. `raised` is an exception of the workload's; `resources`, out of memory."""

    kind: Literal["skip", "declaration", "raised", "resources", "error"]
    message: str
    location: Location | None = None
    code: str = ""


Request = Fork | Reap | Serve | Inspect | Load | Build | Draw | Compare | TimeBlock | Count

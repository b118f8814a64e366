"""The steps that the planner can ask for, and what an executor answers."""

from compile_gate.engine.timing.samples import Sample, TimedAs
from compile_gate.engine.workers.admission import Need
from compile_gate.schema import protocol
from compile_gate.schema.measurement import Measurement
from compile_gate.schema.record import Record
from compile_gate.schema.results import CaseResult, Failure
from compile_gate.schema.sources import Share
from compile_gate.schema.values import Comparison
from compile_gate.schema.variants import Variant


class Build(Record):
    """One variant, built in fresh workers. The builds of sample 0 give every figure; later ones give only times."""

    variant: Variant
    sample: int = 0


class BuildRequest(Record):
    """A build to make, with the checks whose values it records and the readings that it takes."""

    build: Build
    recorded: frozenset[str] = frozenset()
    readings: tuple[protocol.Reading, ...] = ()
    passes: int | None = None  # None: as many as it takes to settle
    half_precision: bool = False  # for the reference
    draws: bool = False  # the reference samples its random values too
    after: Build | None = None  # it begins once this build has settled, whose tuning it then finds in the cache


class Goal(Record):
    """The number of samples to have before the times are judged again. `paired`: each beside the base revision."""

    samples: int = 1
    paired: bool = False


class FindBaseStep(Record):
    """Find out whether the base revision has the case."""


class StartStep(Record):
    """Begin to make these builds. They run their passes in the background, until an `AwaitStep` asks for them."""

    orders: tuple[BuildRequest, ...]
    need: Need | None  # for these and the live builds together; None for a small build that goes along with those
    goal: Goal


class AwaitStep(Record):
    """Wait until these builds have settled."""

    builds: tuple[Build, ...]


class BorrowReferenceStep(Record):
    """Let the live eager build record the reference, which spares a build of its own."""

    by: Build


class SampleRandomStep(Record):
    """Sample the random values of these builds."""

    builds: tuple[Build, ...]


class CompareStep(Record):
    by: Build
    request: protocol.Compare


class TimeStep(Record):
    """Time the builds of one sample in alternation."""

    builds: dict[TimedAs, Build]
    tolerance: float


class RunProbesStep(Record):
    """Run the probes. They leave a process slower, so this comes after its timing."""

    builds: tuple[Build, ...]


class AttributeCostStep(Record):
    """Divide a call's cost among its lines. `quietly`: with the device to itself, since the shares of time count."""

    by: Build
    quietly: bool


class StopStep(Record):
    """End all builds that are alive."""


class Done(Record):
    result: CaseResult


Step = (
    FindBaseStep
    | StartStep
    | AwaitStep
    | BorrowReferenceStep
    | SampleRandomStep
    | CompareStep
    | TimeStep
    | RunProbesStep
    | AttributeCostStep
    | StopStep
)


class Failed(Record):
    """A step did not succeed, because of this variant's build."""

    variant: Variant
    refusal: protocol.WorkerFailure
    failure: Failure


# `FindBaseStep` gives a bool, `AwaitStep` each build's reply, `CompareStep` a comparison, `TimeStep` a sample,
# `RunProbesStep` each build's measurement, and `AttributeCostStep` the shares. The other steps give None.
StepOutcome = (
    bool
    | dict[Build, protocol.Built]
    | Comparison
    | Sample
    | dict[Build, Measurement]
    | tuple[Share, ...]
    | Failed
    | None
)

"""The steps that the planner can ask for, and the outcomes that an executor returns."""

from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.timing.samples import Sample, TimedAs
from compile_gate.engine.workers.admission import Need
from compile_gate.schema import protocol
from compile_gate.schema.measurement import Measurement
from compile_gate.schema.record import Record
from compile_gate.schema.results import CaseResult, Failure
from compile_gate.schema.sources import Share
from compile_gate.schema.values import Comparison, Place
from compile_gate.schema.variants import Revision, Variant
from compile_gate.schema.variations import Variation, WrongVariation


class Build(Record):
    """One variant, built in fresh workers.

    A sample is one independent set of fresh builds. The builds of sample 0 give every measurement. Those of later
    samples are only timed.
    """

    variant: Variant
    sample: int = 0


class BuildRequest(Record):
    """A build to make, with the checks that it records values for and the readings that it takes."""

    build: Build
    recorded: frozenset[str] = frozenset()
    readings: tuple[protocol.Reading, ...] = ()
    passes: int | None = None  # None means as many as it takes until a pass compiles nothing new
    half_precision: bool = False  # whether eager uses half precision, for which float32 may serve as the reference
    draws: bool = False  # whether the reference also samples its random values
    after: Build | None = None  # start once that build has settled, to find its autotuning in the cache


class Goal(Record):
    """The number of samples to collect before the timing checks run again.

    If `paired` is set, each sample is timed side by side with the base revision.
    """

    samples: int = 1
    paired: bool = False


class FindBaseStep(Record):
    """Find out whether the base revision has the case."""


class StartStep(Record):
    """Start these builds, which run their passes in the background until an `AwaitStep` collects them."""

    requests: tuple[BuildRequest, ...]
    need: Need | None  # memory for these and the live builds; None if they are small and need no admission
    goal: Goal


class AwaitStep(Record):
    """Wait until these builds have finished their first passes."""

    builds: tuple[Build, ...]


class BorrowReferenceStep(Record):
    """Record the reference in the live eager build, which saves a separate reference build."""

    by: Build


class SampleRandomStep(Record):
    """Run these builds many times without reseeding, and record their random values."""

    builds: tuple[Build, ...]


class CompareStep(Record):
    """Compare the recorded values of the variants in `request`, in the workers of the build `by`."""

    by: Build
    request: protocol.Compare


class TimeStep(Record):
    """Time the builds of one sample in alternation."""

    builds: dict[TimedAs, Build]
    tolerance: float  # the relative slowdown that the rule allows, which sets how precise the timing must be
    rounds: int = 1  # how often wall time is taken in these processes


class RunProbesStep(Record):
    """Run the probes on these builds.

    Probes leave a process slower, so this step comes after the builds are timed.
    """

    builds: tuple[Build, ...]


class AttributeCostStep(Record):
    """Attribute a call's cost to its source lines.

    If `quietly` is set, no other work runs on the device meanwhile, because each line's share of the time matters.
    """

    by: Build
    quietly: bool


class DescribeStep(Record):
    """Read the checkpoint keys and the kernels of these builds."""

    builds: tuple[Build, ...]


class TryVariationsStep(Record):
    """Try the variations in the live compiled build, which is of no further use afterwards.

    Eager's values come from the live `eager` build, or else from the same process with compiling switched off.
    """

    compiled: Build
    eager: Build | None
    request: protocol.ListVariations
    tolerances: dict[str, protocol.Tolerance]  # by the checks whose values are compared
    same_models: bool  # both builds have the same models, so those can be changed alike
    eager_repeats: bool  # eager is known to draw no random numbers, and to repeat its values bit for bit
    may_not_repeat: bool  # the compiled build has atomic adds, or its passes differed


class Suspect(Record):
    """A variation that differed in the live builds. `simplest` is its simplest form that still did."""

    found: Variation
    simplest: Variation
    raised: bool = False  # the compiled code raised, or its process ended
    places: frozenset[Place] = frozenset()  # the values that differed, in either form


class Screening(Record):
    """What the live builds showed of the variations. `problem` is set if the gate itself could not go on."""

    ran_compiled: int = 0
    refused: int = 0
    dropped: int = 0
    suspects: tuple[Suspect, ...] = ()
    ruled_out: tuple[Variation, ...] = ()  # they agreed with eager, or the guards refused them
    uncompared: tuple[Variation, ...] = ()  # they were dropped, or cannot be compared in these builds
    untried: tuple[Variation, ...] = ()  # a worker was lost before they had an outcome
    lost_worker: str = ""  # how that worker ended
    unrepeated: Place | None = None  # a value that only eager repeats bit for bit
    reason: str = ""  # why no variation was tried
    problem: str = ""


class ConfirmVariationStep(Record):
    """Check a variation as if it were declared, in fresh builds and under `case_config`."""

    variation: Variation
    revision: Revision
    may_raise: bool  # an error of the compiled build confirms it too
    case_config: CaseConfig
    approximate_checks: frozenset[str] = frozenset()  # the user has set their tolerance
    suspected: frozenset[Place] = frozenset()  # of those checks' values, only these can confirm it


class UncheckedVariation(WrongVariation):
    """A suspect that fresh builds could neither show to be wrong nor rule out. `error` says why."""


class StopStep(Record):
    """Stop all live builds."""


class Done(Record):
    """The end of a case, with its result."""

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
    | DescribeStep
    | TryVariationsStep
    | ConfirmVariationStep
    | StopStep
)


class Failed(Record):
    """The outcome of a step that failed because of this variant's build."""

    variant: Variant
    worker_failure: protocol.WorkerFailure
    failure: Failure


# `FindBaseStep` returns a bool, `AwaitStep` each build's reply, `CompareStep` a comparison, `TimeStep` a sample,
# `RunProbesStep` each build's measurement, `AttributeCostStep` the cost per line, `DescribeStep` each build's
# description, `TryVariationsStep` a screening, and `ConfirmVariationStep` the fault if there is one, or an
# `UncheckedVariation`. The other steps return None.
# Any step returns `Failed` if a build fails.
StepOutcome = (
    bool
    | dict[Build, protocol.Built]
    | Comparison
    | Sample
    | dict[Build, Measurement]
    | tuple[Share, ...]
    | dict[Build, protocol.BuildDescription]
    | Screening
    | WrongVariation
    | Failed
    | None
)

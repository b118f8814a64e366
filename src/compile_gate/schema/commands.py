"""The request to run a user's command, and the reports that the command's processes leave."""

from compile_gate.schema.inputs import Inputs
from compile_gate.schema.measurement import Environment, Measurement, Missing
from compile_gate.schema.record import Record
from compile_gate.schema.trees import Tree
from compile_gate.schema.variants import Variant


class RegionToReplay(Record):
    """The call at which these ranks of a command must pause, and the graphs that it compiled in the first run."""

    name: str
    test: str
    function: str
    call: int
    ranks: tuple[int, ...]
    graphs: tuple[str, ...]


class ReplayRequest(Record):
    """The regions to pause at, and the path of the socket on which the engine waits for them."""

    address: str
    regions: tuple[RegionToReplay, ...]


class Paused(Record):
    """The first message of a process that has reached a region. If that cannot be replayed, `problem` says why."""

    region: str
    rank: int
    pid: int
    environment: Environment | None = None
    problem: str = ""


class RunCommand(Record):
    """Run a user's command. With `seeded`, its processes start from the same random numbers in every run."""

    run: tuple[str, ...]
    tree: Tree
    variant: Variant
    folder: str
    device: str
    variables: dict[str, str]
    seeded: bool
    cold: bool
    explaining: bool
    calls: int | None = None  # end the command once a compiled callable has been called this often
    replay: ReplayRequest | None = None


class CommandEnded(Record):
    """The reply to `RunCommand`."""

    code: int
    ignored_the_stance: bool  # the command was forced to run eagerly, but still ran compiled code
    missing: tuple[Missing, ...] = ()  # the checks of the hooks that could not be installed as torch was imported
    stopped: bool = False  # the gate ended it, after the number of `calls`
    processes: int = 0  # the Python processes that were seen
    called_compile: bool = False  # one of them called `torch.compile`


class Modules(Record):
    """The installed top-level modules that a process imported, and those that the project's own files name."""

    imported: tuple[str, ...]
    named: tuple[str, ...]


class ProcessReport(Record):
    """What was measured in one process of a command."""

    rank: int
    measurement: Measurement
    coarsest_dtype: str
    packages: dict[str, str]  # with their versions in the process's own Python
    inputs: Inputs | None

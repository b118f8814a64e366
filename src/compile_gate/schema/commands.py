"""The request to run a user's command, and the reports that the command's processes leave."""

from compile_gate.schema.inputs import Inputs
from compile_gate.schema.measurement import Measurement, Missing
from compile_gate.schema.record import Record
from compile_gate.schema.trees import Tree
from compile_gate.schema.variants import Variant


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


class CommandEnded(Record):
    """The reply to `RunCommand`."""

    code: int
    ignored_the_stance: bool  # the command was forced to run eagerly, but still ran compiled code
    missing: tuple[Missing, ...] = ()  # the checks of the hooks that could not be installed as torch was imported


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

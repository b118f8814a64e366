"""What the engine asks of the worker that runs a command, and what the command's processes report."""

from compile_gate.schema.inputs import Inputs
from compile_gate.schema.measurement import Measurement
from compile_gate.schema.record import Record
from compile_gate.schema.trees import Tree
from compile_gate.schema.variants import Variant


class RunCommand(Record):
    """With `seeded`, its processes start from the same random numbers in every run."""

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
    code: int
    ignored_the_stance: bool  # it was forced eager, and ran compiled code all the same


class Modules(Record):
    """The installed top-level modules that a process imported, and those that the project's own files name."""

    imported: tuple[str, ...]
    named: tuple[str, ...]


class ProcessReport(Record):
    rank: int
    measurement: Measurement
    coarsest_dtype: str
    packages: dict[str, str]  # with their versions in the process's own Python
    inputs: Inputs | None

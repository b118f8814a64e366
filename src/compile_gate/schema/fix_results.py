"""The outcome of `compile-gate fix`."""

from compile_gate.schema.record import Record
from compile_gate.schema.repairs import Declined, PairedTimes, Repair
from compile_gate.schema.results import Failure
from compile_gate.schema.versions import SCHEMA_VERSION


class PatchedCase(Record):
    """One case before and after the whole patch. A count is None if the compiled build did not run."""

    id: str
    breaks_before: float | None
    breaks_after: float | None
    recompiles_before: float | None
    recompiles_after: float | None
    times: PairedTimes | None = None


class FixResults(Record):
    """The repairs of one run. `errors` holds what could not be measured."""

    schema_version: int = SCHEMA_VERSION
    repairs: tuple[Repair, ...] = ()
    declined: tuple[Declined, ...] = ()
    cases: tuple[PatchedCase, ...] = ()
    notes: tuple[str, ...] = ()
    errors: tuple[Failure, ...] = ()
    stopped: bool = False  # by a signal

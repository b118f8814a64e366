"""The repairs that `compile-gate fix` verified, and the findings that it left as they are."""

from compile_gate.schema.record import Location, Record


class FixTarget(Record):
    """A graph break, a recompile, a wrong value or a crash that `fix` tried to remove."""

    case: str
    check: str
    message: str
    location: Location | None = None
    code: str = ""


class PairedTimes(Record):
    """The time of a call without and with a patch. With `against_eager`, the unpatched code ran eagerly."""

    before_us: float
    after_us: float
    against_eager: bool = False

    def __post_init__(self) -> None:
        if min(self.before_us, self.after_us) <= 0:
            raise ValueError("times must be positive")


class Repair(Record):
    """One verified change to the source. `changes` says how the patched code behaves differently."""

    summary: str
    diff: str
    targets: tuple[FixTarget, ...]
    verified_on: tuple[str, ...]  # the ids of cases
    changes: tuple[str, ...] = ()
    times: PairedTimes | None = None  # of all the repairs that were verified together with this one


class Declined(Record):
    """A target that got no repair, with what was tried and why it was not kept."""

    target: FixTarget
    reasons: tuple[str, ...]

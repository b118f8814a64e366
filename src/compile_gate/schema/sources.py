"""Where in a model something happens: a wrong value, or a share of a call's cost."""

import operator
from collections.abc import Sequence
from typing import Literal

from compile_gate.schema.record import Location, Record
from compile_gate.text.wording import quote

Stage = Literal["tracing", "AOTAutograd", "Inductor", "the backend"]
ShareOf = Literal["time", "kernels", "memory"]
SHARE_FIELDS: dict[ShareOf, str] = {"time": "time", "kernels": "kernels", "memory": "allocated_bytes"}


class Source(Record):
    """The innermost module, and the innermost line of the project. A library's line below that one is `inside`."""

    module: str = ""  # such as "layers.3.mlp (LlamaMLP)"
    file: str | None = None
    line: int | None = None
    code: str = ""
    inside: str = ""  # as "file:line"
    inside_code: str = ""

    @property
    def location(self) -> Location | None:
        return Location(file=self.file, line=self.line) if self.file and self.line else None

    @property
    def identity(self) -> tuple[str, str]:
        """What stays the same when lines move."""
        return self.module, self.inside_code or self.code

    def __str__(self) -> str:
        line = self.inside or self.location or ""
        parts = [quote(part) for part in (self.module, str(line)) if part]
        return " at ".join(parts) or "code without a known source"


class Origin(Record):
    """Where a wrong value begins. `sources` is one line, or the smallest region in which the fault still shows."""

    stage: Stage
    sources: tuple[Source, ...] = ()
    backward: bool = False  # it is the backward of those lines that is wrong
    skipped: bool = False  # eager runs them, and the compiled build does not
    script: str = ""  # a file among the artifacts that shows it without the gate


class Share(Record):
    """What one source takes of a call: `time` as a fraction of the whole, on the device if that is a GPU."""

    source: Source
    time: float = 0.0
    kernels: float = 0.0
    allocated_bytes: int = 0
    compiled: bool = False


def largest(shares: Sequence[Share], count: int) -> tuple[Share, ...]:
    """Those that are among the `count` largest in any figure, in an order that does not depend on the figures."""
    ordered = sorted(shares, key=lambda share: (share.source.identity, share.compiled))
    kept: set[Share] = set()
    for name in SHARE_FIELDS.values():
        nonzero = (share for share in ordered if getattr(share, name))
        kept.update(sorted(nonzero, key=operator.attrgetter(name), reverse=True)[:count])
    return tuple(share for share in ordered if share in kept)


class Growth(Record):
    """A source whose share of a figure grew. With `at_most`, it was too small for the baseline to hold."""

    figure: ShareOf
    source: Source
    before: float
    now: float
    at_most: bool = False

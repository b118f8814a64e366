"""The replies of a build that traces a fault, with more than `protocol.py` promises."""

from typing import Literal

from compile_gate.schema.protocol import Followed, SubgraphTried
from compile_gate.schema.record import Record
from compile_gate.schema.sources import Source
from compile_gate.schema.values import Place

# The place to follow in a search for a crash. It has no value, so every call is made.
A_CRASH = Place(check="fallback", path="", call=None)


class OperatorFault(Record):
    """A custom operator that fails `torch.library.opcheck`: in its schema, or in its fake implementation."""

    operator: str
    test: Literal["schema", "fake"]
    error: str
    source: Source


class FollowedGraphs(Followed):
    """The reply to `Follow`, with the faults of the custom operators in the graphs that ran."""

    operator_faults: tuple[OperatorFault, ...] = ()


class CrashTried(SubgraphTried):
    """The reply to `TrySubgraph`. In a search for a crash, `cause` names the exception, or is empty if none came."""

    cause: str = ""
    in_backward: bool = False

"""Defines what a check is: two functions, and a description of what the engine must measure for it."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from compile_gate.checks.shared.context import CheckContext, Headline, Outcome
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.variants import Trait


class Judge(Protocol):
    """Turns one rank's measurement into findings and figures, without any I/O.

    It must also yield a `LookedAt` or a `NotApplicable`, or the check is reported as not measured.
    """

    def __call__(self, context: CheckContext, /) -> Iterable[Outcome]: ...


class Headlines(Protocol):
    """Lists the check's gated figures in a baseline, for `refresh`, `history` and the review of a pull request."""

    def __call__(self, data: BaselineData, /) -> Iterable[Headline]: ...


class Group(enum.Enum):
    """The category of a check."""

    RIGHT = enum.auto()  # compared with eager, in the same run
    RESULTS = enum.auto()  # what eager computes, against the baseline
    COMPILED = enum.auto()
    COST = enum.auto()
    UPKEEP = enum.auto()


@dataclass(frozen=True)
class Figures:
    """A field of `Measurement` that a check reads, and where its value comes from."""

    field: str
    source: str | None = None  # "module:function" under `worker/`; None if the engine compares or times for it
    from_eager: bool = False  # it is read in the eager build, and not in the subject
    optional: bool = False  # the check can run without it
    quiet: bool = False  # it holds times, so a timed case reads it while no other work runs on the device
    last: bool = False  # its probe may leave the workload unusable


@dataclass(frozen=True)
class Canary:
    """A self-test case with a planted fault, on which the check must fail."""

    name: str
    quick: bool = False  # it needs no compiler, so it runs once on each machine, and not only under `doctor`
    located: bool = False  # the finding must also name the fault's line
    warns: bool = False  # the fault is one that the check only warns of


@dataclass(frozen=True, kw_only=True)
class Check:
    """One check. Its `name` is also that of its rule in `Rules`, and of its page in `pages/`."""

    name: str
    group: Group
    judge: Judge
    headlines: Headlines | None = None
    figures: tuple[Figures, ...] = ()
    canaries: tuple[Canary, ...] = ()
    needs: tuple[Trait, ...] = ()  # it applies only to a case that has all of these
    explains: tuple[str, ...] = ()  # the findings of these checks are shown as costs of this one's failure
    one_story: bool = False  # its figures rise together, so its findings without a line are grouped under the first

    @property
    def needed_fields(self) -> list[str]:
        """Return the fields of `Measurement` without which the check cannot run."""
        return [figures.field for figures in self.figures if not figures.optional]

    def lacking_trait(self, traits: frozenset[Trait]) -> Trait | None:
        """Return the first trait that the check needs and the case lacks, or None if the check applies."""
        return next((trait for trait in self.needs if trait not in traits), None)


# Figures that several checks read.
TIMES = Figures("timing")
PROFILE = Figures("profile", "probes.profile:summary", optional=True)
EAGER_PROFILE = Figures("eager_profile", "probes.profile:summary", from_eager=True, optional=True)
GRAPH_SIZE = Figures("compile_cost", "observers.compile_cost:read", optional=True)
SHARES = Figures("shares", "probes.shares:read", optional=True, quiet=True)

# Canaries that test several checks.
WRONG = Canary("wrong", quick=True)
WASTEFUL = Canary("wasteful", quick=True)
WASTEFUL_LINE = Canary("wasteful", quick=True, located=True)

# The traits that a case needs for a check to replay its calls, profile them, compare their values, time them, or watch
# Dynamo trace them.
NEEDED_TO_REPLAY = (Trait.WORKLOAD,)
NEEDED_TO_PROFILE = (Trait.WORKLOAD, Trait.TORCH_KERNELS)
NEEDED_TO_COMPARE = (Trait.WORKLOAD, Trait.REAL_RANKS, Trait.EAGER_SIDE)
NEEDED_TO_TIME = (Trait.WORKLOAD, Trait.REAL_RANKS, Trait.OWN_DEVICE)
NEEDED_TO_TRACE = (Trait.COMPILED, Trait.DYNAMO)

# The checks whose findings are often the effect of another's.
TIME_CHECKS = ("latency", "speedup")
COST_CHECKS = ("kernels", "host_work", "memory", "compile_cost", *TIME_CHECKS)

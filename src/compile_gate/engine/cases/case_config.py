"""What is asked for one case. It stays the same from the case's first step to its last."""

import dataclasses
from functools import cached_property

from compile_gate.checks.shared.context import Pairing
from compile_gate.config.checks import CHECKS, TIMED, ClosenessRule, Rules
from compile_gate.engine.timing.samples import TimedAs
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.measurement import BaselineData, Environment, Missing
from compile_gate.schema.protocol import Backend, Reading, Tolerance
from compile_gate.schema.record import Record
from compile_gate.schema.results import RIGHT
from compile_gate.schema.variants import COMPILED, EAGER, Revision, Trait, Variant, traits_of

_LAST = {figures.source for check in CHECKS.values() for figures in check.figures if figures.last}
_QUIET = {figures.source for check in CHECKS.values() for figures in check.figures if figures.quiet}


def of_base(variant: Variant) -> Variant:
    return dataclasses.replace(variant, revision=Revision.BASE)


class Capacity(Record):
    """What the machine has for builds that live at once."""

    builds: int = 1  # this case's share of the cores
    share_bytes: int = 0  # this case's share of the memory, for timing several samples in one go
    device_bytes: int = 0  # all the memory that builds may take


class CaseConfig(Record):
    spec: CaseSpec
    runner: str
    environment: Environment
    rules: Rules
    checks: frozenset[str]  # those that neither a flag nor a rule leaves out
    stored: BaselineData | None = None  # its baseline
    pairing: Pairing = None  # how the base revision is used, if it has the case
    baseline_edited: bool = False  # there is a base revision, and the change has another baseline than that
    against: bool = False  # the run was asked to measure the base revision for every case
    former_id: str | None = None  # if it was renamed or moved
    stored_as: str | None = None  # the id under which its baseline is still stored, if that is its former one
    cases: int = 1  # in the whole run
    refreshing: bool = False
    explaining: bool = False  # it has no baseline and will get none, and its anatomy is wanted
    blind: tuple[Missing, ...] = ()  # the checks whose probes failed the self-test
    room: Capacity = Capacity()
    footprint_bytes: int | None = None  # what one build is expected to take, from an earlier run or the baseline
    gpus: int = 0  # of one kind, for ranks
    with_eager: bool = True  # False spares the eager build, for a caller whose checks do not need it

    @property
    def ids_in_base(self) -> tuple[str, ...]:
        """The base revision may have seen the rename already."""
        return (self.former_id, self.spec.id) if self.former_id else (self.spec.id,)

    @property
    def subject(self) -> Variant:
        """The build that is gated."""
        return EAGER if self.spec.eager_only else COMPILED

    @property
    def is_tuned(self) -> bool:
        """Whether Inductor picks some of its kernels by timing them, as it does in every mode on a GPU."""
        return bool(self.environment.cuda) or self.spec.mode.startswith("max-autotune")

    @property
    def process_group(self) -> Backend | None:
        if self.spec.ranks is None:
            return None
        return "fake" if self.spec.simulate else "nccl" if self.gpus >= self.spec.ranks else "gloo"

    @cached_property
    def builds(self) -> tuple[Variant, ...]:
        """Eager comes first, so that its failure is the one reported if both fail."""
        return tuple(dict.fromkeys((EAGER, self.subject) if self.with_eager else (self.subject,)))

    @cached_property
    def measured(self) -> tuple[str, ...]:
        """The checks to gather figures for. Only a worker finds out whether the workload has gradients."""
        definition = self.spec.definition(self.process_group)
        traits = traits_of(definition, cuda=bool(self.environment.cuda)) | {Trait.GRADIENTS}
        wanted = self.checks - {missing.check for missing in self.blind}
        return tuple(name for name, check in CHECKS.items() if name in wanted and traits.issuperset(check.needs))

    @cached_property
    def recorded(self) -> frozenset[str]:
        """The checks that compare values."""
        return RIGHT.intersection(self.measured)

    @cached_property
    def timed(self) -> frozenset[str]:
        return TIMED.intersection(self.measured)

    @cached_property
    def tolerances(self) -> dict[str, Tolerance]:
        rules = {check: self.rules.of(check) for check in self.measured}
        return {
            check: Tolerance(atol=rule.atol, rtol=rule.rtol)
            for check, rule in rules.items()
            if isinstance(rule, ClosenessRule)
        }

    @cached_property
    def defers_shares(self) -> bool:
        """Against a stored baseline, the shares of a call's cost are read only once something is seen to have moved."""
        is_plain_check = self.stored is not None and not self.refreshing and self.pairing != "against"
        return is_plain_check and any(each.field == "shares" for c in self.measured for each in CHECKS[c].figures)

    def readings(self, variant: Variant) -> tuple[Reading, ...]:
        """What the first build of a variant is to read, in either revision."""
        is_subject = variant.builder is self.subject.builder
        needed_by: dict[tuple[str, str], list[str]] = {}
        for check in self.measured:
            for figures in CHECKS[check].figures:
                # The subject of an eager-only case also gives what a check cannot do without from the eager build.
                from_here = not variant.compiled and not (is_subject and figures.optional)
                if figures.source and (from_here if figures.from_eager else is_subject):
                    checks = needed_by.setdefault((figures.field, figures.source), [])
                    checks += [] if figures.optional else [check]
        readings = [
            Reading(field=field, source=source, checks=tuple(c), quiet=source in _QUIET)
            for (field, source), c in needed_by.items()
            if not (field == "shares" and self.defers_shares)
        ]
        if self.explaining and is_subject:
            readings.append(Reading(field="anatomy", source="probes.anatomy:read", checks=("fallback",), quiet=True))
        return tuple(sorted(readings, key=lambda reading: reading.source in _LAST))

    @cached_property
    def base_builds(self) -> tuple[Variant, ...]:
        """For `--against`: the base's subject, and its eager build if a check needs that one's figures."""
        needed = (each for each in self.builds if each == self.subject or any(r.checks for r in self.readings(each)))
        return tuple(map(of_base, needed))

    @cached_property
    def timed_as(self) -> dict[Variant, TimedAs]:
        """The variants that are timed, and which series of `Timing` each gives."""
        series: dict[Variant, TimedAs] = {EAGER: "eager"}
        series[self.subject], series[of_base(self.subject)] = "subject", "base"
        return series

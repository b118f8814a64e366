"""The settings of one case, which stay the same from its first step to its last."""

import dataclasses
from functools import cached_property

from compile_gate.checks.plugin_checks import REFRESH_IF_MEANT
from compile_gate.checks.registry import CHECKS, TIMED, check_named, checks_among
from compile_gate.checks.shared.context import Pairing
from compile_gate.config.checks import ClosenessRule, Rules
from compile_gate.engine.timing.samples import TimedAs
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.measurement import BaselineData, Environment, Missing
from compile_gate.schema.plugins import PluginCall, PluginCatalogue
from compile_gate.schema.protocol import Backend, Reading, Tolerance
from compile_gate.schema.record import Record
from compile_gate.schema.results import RIGHT
from compile_gate.schema.variants import COMPILED, EAGER, Revision, Trait, Variant, traits_of

_ALL_FIGURES = [figures for check in CHECKS.values() for figures in check.figures]
_SOURCES_READ_LAST = {figures.source for figures in _ALL_FIGURES if figures.last}
_QUIET_SOURCES = {figures.source for figures in _ALL_FIGURES if figures.quiet}


def of_base(variant: Variant) -> Variant:
    """Return the same variant in the base revision."""
    return dataclasses.replace(variant, revision=Revision.BASE)


class Capacity(Record):
    """The cores and memory that are available to builds that are alive at the same time."""

    builds: int = 1  # how many builds this case's share of the cores allows
    share_bytes: int = 0  # this case's share of the memory, for timing several samples in one go
    device_bytes: int = 0  # all the memory that builds may take


class CaseConfig(Record):
    """What to measure for one case, under which rules, and what to compare it with."""

    spec: CaseSpec
    runner: str
    environment: Environment
    rules: Rules
    checks: frozenset[str]  # the checks that no flag or rule turns off
    plugins: PluginCatalogue = PluginCatalogue()
    stored: BaselineData | None = None  # the case's stored baseline
    pairing: Pairing = None  # how the base revision is used, if it has the case
    baseline_edited: bool = False  # there is a base revision, and its baseline differs from the change's
    against: bool = False  # the run was asked to measure the base revision for every case
    former_id: str | None = None  # the case's old id, if it was renamed or moved
    stored_as: str | None = None  # the case's old id, if its baseline is still stored under that
    cases: int = 1  # the number of cases in the whole run
    refreshing: bool = False
    explaining: bool = False  # for `explain`: the case neither has nor gets a baseline, and its anatomy is read
    blind: tuple[Missing, ...] = ()  # the checks whose probes failed the self-test
    capacity: Capacity = Capacity()
    footprint_bytes: int | None = None  # the expected memory of one build, from an earlier run or the baseline
    aligned_agreed_in: tuple[str, ...] = ()  # the `random_digests` of an earlier run, whose aligned build agreed
    gpus: int = 0  # how many GPUs of one kind are available to ranks
    pairs_side_by_side: bool = False  # the two revisions of an exclusive case may be alive at once, to be timed
    with_eager: bool = True  # False skips the eager build, for a caller whose checks do not need it

    @property
    def ids_in_base(self) -> tuple[str, ...]:
        """The ids that the case may have in the base revision.

        A renamed case has two, because the base revision may already contain the rename.
        """
        if self.former_id:
            return (self.former_id, self.spec.id)
        return (self.spec.id,)

    @property
    def subject(self) -> Variant:
        """The variant that is gated: the compiled one, or the eager one of an eager-only case."""
        return EAGER if self.spec.eager_only else COMPILED

    @property
    def calls(self) -> int | None:
        """The number of calls after which a command is ended, in either revision."""
        return self.spec.command.calls if self.spec.command else None

    @property
    def is_tuned(self) -> bool:
        """Whether Inductor picks some of its kernels by timing them, as it does in every mode on a GPU."""
        return bool(self.environment.cuda) or self.spec.mode.startswith("max-autotune")

    @property
    def process_group(self) -> Backend | None:
        """The `torch.distributed` backend to use, or None if the case has no ranks."""
        if self.spec.ranks is None:
            return None
        if self.spec.simulate:
            return "fake"
        if self.gpus >= self.spec.ranks:
            return "nccl"
        return "gloo"

    @cached_property
    def _traits(self) -> frozenset[Trait]:
        return traits_of(self.spec.definition(self.process_group), cuda=bool(self.environment.cuda))

    @cached_property
    def builds(self) -> tuple[Variant, ...]:
        """The variants to build first: eager, unless it is skipped, and the subject.

        Eager comes first, so that its failure is the one reported if both fail. A command runs eagerly only for the
        numbers that it prints, once its compiled run has succeeded.
        """
        if self.spec.command:
            prints_values = not {"numerics", "outputs"}.isdisjoint(self.measured)
            return (COMPILED, EAGER) if prints_values else (COMPILED,)
        if self.with_eager and self.subject != EAGER and Trait.EAGER_SIDE in self._traits:
            return (EAGER, self.subject)
        return (self.subject,)

    @cached_property
    def measured(self) -> tuple[str, ...]:
        """The checks to take measurements for.

        Checks that need gradients are included, because only a worker can find out whether the workload has any.
        """
        traits = self._traits | {Trait.GRADIENTS}
        wanted = self.checks - {missing.check for missing in self.blind}
        available = checks_among(self.plugins.checks)
        return tuple(name for name, check in available.items() if name in wanted and traits.issuperset(check.needs))

    @cached_property
    def unprovided(self) -> tuple[Missing, ...]:
        """The reason for each check in the baseline that no plugin provides. A refresh drops one that was taken out."""
        if self.refreshing and not self.plugins.problems:
            return ()
        fix = "" if self.plugins.problems else f"It is not among the config's `plugins`. {REFRESH_IF_MEANT}"
        return tuple(
            Missing(check=name, reason="no plugin provides it", fix=fix, blind=True, users_code=True)
            for name in sorted(self.checks - CHECKS.keys() - self.plugins.checks.keys())
        )

    @property
    def measures_anything(self) -> bool:
        has_a_plugin_check = not self.checks.issubset(CHECKS) and Trait.WORKLOAD in self._traits
        return has_a_plugin_check or any(check_named(check).figures for check in self.measured)

    @cached_property
    def recorded(self) -> frozenset[str]:
        """The measured checks that compare values with eager's."""
        return RIGHT.intersection(self.measured)

    @cached_property
    def timed(self) -> frozenset[str]:
        """The measured checks that need timing."""
        return TIMED.intersection(self.measured)

    @cached_property
    def tolerances(self) -> dict[str, Tolerance]:
        """The `atol` and `rtol` of each measured check whose rule has them."""
        tolerances = {}
        for check in self.measured:
            rule = self.rules.of(check)
            if isinstance(rule, ClosenessRule):
                tolerances[check] = Tolerance(atol=rule.atol, rtol=rule.rtol)
        return tolerances

    @cached_property
    def defers_shares(self) -> bool:
        """Whether the cost per source line is measured only after some figure is seen to have changed.

        That applies to a plain check against a stored baseline.
        """
        if self.stored is None or self.refreshing or self.pairing == "against" or self.spec.command:
            return False
        return any(figures.field == "shares" for check in self.measured for figures in check_named(check).figures)

    def _plugin_reading(self, check: str) -> Reading:
        options = self.rules.of_plugin(check).options
        module = self.plugins.checks[check]
        call = PluginCall(name=check, module=module, pythonpath=self.plugins.pythonpath, options=options)
        return Reading(field="plugins", source="probes.plugin_checks:read", checks=(check,), plugin=call)

    def readings(self, variant: Variant) -> tuple[Reading, ...]:
        """Return the readings that the first build of a variant takes, in either revision."""
        is_subject = variant.compiled == self.subject.compiled
        needed_by: dict[tuple[str, str], list[str]] = {}
        for check in self.measured:
            for figures in check_named(check).figures:
                is_read_here = is_subject
                if figures.from_eager:
                    # The subject of an eager-only case also stands in for the eager build, but only for the figures
                    # that a check requires.
                    is_read_here = not variant.compiled and not (is_subject and figures.optional)
                if figures.source and is_read_here:
                    checks = needed_by.setdefault((figures.field, figures.source), [])
                    if not figures.optional:
                        checks.append(check)
        readings = []
        for (field, source), checks in needed_by.items():
            if field == "shares" and self.defers_shares:
                continue
            readings.append(Reading(field=field, source=source, checks=tuple(checks), quiet=source in _QUIET_SOURCES))
        if is_subject:
            readings += [self._plugin_reading(check) for check in self.measured if check not in CHECKS]
        if self.explaining and is_subject:
            readings.append(Reading(field="anatomy", source="probes.anatomy:read", checks=("fallback",), quiet=True))
        return tuple(sorted(readings, key=lambda reading: reading.source in _SOURCES_READ_LAST))

    @cached_property
    def base_builds(self) -> tuple[Variant, ...]:
        """The base revision's variants to build for `--against`: its subject, and eager if a check needs that."""
        needed = []
        for variant in self.builds:
            if variant == self.subject or any(reading.checks for reading in self.readings(variant)):
                needed.append(of_base(variant))
        return tuple(needed)

    @cached_property
    def timed_as(self) -> dict[Variant, TimedAs]:
        """The variants that are timed, each with the name of its series in `Timing`."""
        series: dict[Variant, TimedAs] = {EAGER: "eager"}
        series[self.subject] = "subject"  # in an eager-only case, this replaces "eager"
        series[of_base(self.subject)] = "base"
        return series

"""Pure functions on the runs of a command: which further run its printed numbers need, and what all runs show.

Each build of a command is one whole run. It has no recorded values, so the numbers that it printed stand in for them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from compile_gate.checks.registry import check_named
from compile_gate.checks.shared import printed_numbers
from compile_gate.engine.cases.case_config import CaseConfig, of_base
from compile_gate.engine.cases.case_state import CaseState
from compile_gate.schema import protocol
from compile_gate.schema.measurement import Measurement, Missing, by_rank, of_ranks
from compile_gate.schema.values import Comparison
from compile_gate.schema.variants import ALIGNED, COMPILED, COMPILED_AGAIN, EAGER, EAGER_AGAIN, Variant

_NOISY = Missing(
    check="numerics", reason="two eager runs print different numbers", fix="Seed all that the command draws from."
)
_NOT_EAGER = Missing(
    check="numerics",
    reason="the command runs code that was compiled ahead of time even when it is forced eager",
    fix='To compare an AOTInductor package with its model, declare a case with `compiler="aoti"`.',
)
Values = Sequence[printed_numbers.Values]  # by rank
Noises = Sequence[dict[str, printed_numbers.PrintedNoise]]  # by rank


class CommandBuilt(protocol.Built):
    """What one run of a command printed. If a pattern of `values` found no number, `unmatched` says so."""

    printed: tuple[printed_numbers.Values, ...] = ()  # by rank
    unmatched: str = ""
    dtype: str = "float32"  # the least precise one in its graphs
    ignored_the_stance: bool = False
    lost_checks: tuple[Missing, ...] = ()  # those of the hooks that failed in any of its processes


def _differ(ranks: Sequence[Comparison]) -> bool:
    """Whether a printed number differs on any rank."""
    return any(map(printed_numbers.differing_names, ranks))


def _differ_by_nan_or_inf(ranks: Sequence[Comparison]) -> bool:
    """Whether a printed number differs on any rank because it is NaN or infinite."""
    differences = (difference for rank in ranks for difference in rank.differences)
    return any(difference.elements and difference.elements.largest_error is None for difference in differences)


class _FinishedRuns:
    """The finished runs of a command."""

    def __init__(self, case_config: CaseConfig, state: CaseState) -> None:
        self._rule = case_config.rules.numerics
        self.by_variant = {variant: run for variant, run in state.built.items() if isinstance(run, CommandBuilt)}
        self.wanted = [check for check in ("numerics", "outputs") if check in case_config.measured]

    @property
    def unmatched(self) -> str:
        """The reason why the change's printed numbers cannot be used, if there is one."""
        variants = (EAGER, COMPILED, ALIGNED, EAGER_AGAIN) if "numerics" in self.wanted else (EAGER,)
        problems = (self.by_variant[variant].unmatched for variant in variants if variant in self.by_variant)
        return next(filter(None, problems), "")

    @property
    def eager_noise(self) -> Noises:
        """How far two eager runs differ on each rank. Nothing is known of that until eager has run twice."""
        eager = self.by_variant[EAGER].printed
        if EAGER_AGAIN not in self.by_variant:
            return [{} for _ in eager]
        dtype = self.by_variant[COMPILED].dtype
        both_runs = zip(eager, self.by_variant[EAGER_AGAIN].printed, strict=True)
        return [printed_numbers.noise_of_eager(*pair, dtype, self._rule) for pair in both_runs]

    def against_eager(self, variant: Variant, noise: Noises) -> list[Comparison]:
        """Compare each rank's numbers in one run with its eager ones, allowing for `noise`."""
        dtype = self.by_variant[COMPILED].dtype
        ranks = zip(self.by_variant[variant].printed, self.by_variant[EAGER].printed, noise, strict=True)
        return [printed_numbers.compare(own, eager, dtype, self._rule, allowed) for own, eager, allowed in ranks]

    def comparison(self) -> list[Comparison]:
        """Return the comparison that decides `numerics`, for each rank."""
        noise = self.eager_noise
        if ALIGNED not in self.by_variant:
            return self.against_eager(COMPILED, noise)
        aligned = self.against_eager(ALIGNED, noise)
        if _differ(aligned):
            return aligned
        # The aligned run matches eager, but it is not the code that the user runs. So compare the normal compiled run
        # too, allowing for its different random numbers.
        ranks = zip(self.by_variant[COMPILED].printed, self.by_variant[EAGER].printed, noise, strict=True)
        return self.against_eager(COMPILED, [printed_numbers.noise_of_other_draws(*rank) for rank in ranks])


def second_opinion(case_config: CaseConfig, state: CaseState) -> Variant | None:
    """Return the next run that could explain why the printed numbers differ from eager's, or None if none is needed."""
    runs = _FinishedRuns(case_config, state)
    if "numerics" not in runs.wanted or runs.unmatched or EAGER_AGAIN in runs.by_variant:
        return None
    if ALIGNED in runs.by_variant:  # eager itself may not repeat
        return EAGER_AGAIN if _differ(runs.against_eager(ALIGNED, runs.eager_noise)) else None
    found = runs.comparison()
    if _differ(found) and not _differ_by_nan_or_inf(found):
        return ALIGNED  # compiled code draws other random numbers than eager
    return None


def _judge_values(runs: _FinishedRuns) -> tuple[Values, Comparison | None, list[Missing]]:
    """Return eager's numbers if they can be a baseline, the comparison with them, and what could not be measured."""
    if not runs.wanted:
        return (), None, []
    if runs.unmatched:
        lost = [Missing(check=check, reason=runs.unmatched, blind=True, users_code=True) for check in runs.wanted]
        return (), None, lost
    eager = runs.by_variant[EAGER]
    if "numerics" not in runs.wanted:
        return eager.printed, None, []
    found = runs.comparison()
    is_noisy = any(runs.eager_noise)
    # If the eager run is not repeatable or not really eager, a difference still fails, but agreement proves nothing.
    missing = []
    if is_noisy and not _differ(found):
        missing.append(_NOISY)
    if eager.ignored_the_stance and not _differ(found):
        missing.append(_NOT_EAGER)
    comparison = None
    if not missing or any(rank.differences for rank in found):
        comparison = of_ranks(found)
    if is_noisy and "outputs" in runs.wanted:
        return (), comparison, [*missing, dataclasses.replace(_NOISY, check="outputs")]
    return eager.printed, comparison, missing


def _with_outputs(now: Measurement, printed: printed_numbers.Values, dtype: str) -> Measurement:
    """Return one rank's measurement with the numbers that it printed in the eager run."""
    if printed:
        return dataclasses.replace(now, outputs=printed_numbers.outputs(printed, dtype))
    definition = {name: text for name, text in now.definition.items() if name != "values"}  # another rank prints them
    return dataclasses.replace(now, definition=definition)


def _without_checks(now: Measurement, lost: Sequence[Missing]) -> Measurement:
    """Return one rank's measurement without the figures of these checks, and with the reasons why they are missing."""
    dropped: dict[str, Any] = {}
    for missing in lost:
        dropped |= dict.fromkeys(check_named(missing.check).needed_fields)
    return dataclasses.replace(now, missing=tuple(dict.fromkeys((*now.missing, *lost))), **dropped)


def _with_warm_memory(state: CaseState) -> Measurement:
    """Return the compiled run's measurement, with the memory of the second compiled run if there was one."""
    ranks = list(by_rank(state.measurements[COMPILED]))
    if COMPILED_AGAIN in state.measurements:
        for index, warm in enumerate(by_rank(state.measurements[COMPILED_AGAIN])[: len(ranks)]):
            ranks[index] = dataclasses.replace(ranks[index], memory=warm.memory)
    return of_ranks(ranks)


def as_one_build(case_config: CaseConfig, state: CaseState) -> CaseState:
    """Return the state with what all runs showed in the compiled run of each revision, ready to be judged."""
    runs = _FinishedRuns(case_config, state)
    lost = [missing for run in runs.by_variant.values() for missing in run.lost_checks]

    def complete(variant: Variant, measured: Measurement, eager: Values, missing: Sequence[Missing]) -> Measurement:
        ranks = []
        for index, now in enumerate(by_rank(measured)):
            now = dataclasses.replace(now, missing=tuple(missing))
            if eager:
                now = _with_outputs(now, eager[index], runs.by_variant[variant].dtype)
            ranks.append(_without_checks(now, lost))
        return of_ranks(ranks)

    eager, comparison, missing = _judge_values(runs)
    measurements = {COMPILED: complete(COMPILED, _with_warm_memory(state), eager, missing)}
    base = of_base(COMPILED)
    if base in state.measurements:
        base_eager = runs.by_variant.get(of_base(EAGER), CommandBuilt())
        measurements[base] = complete(base, state.measurements[base], base_eager.printed, ())
    built = {variant: state.built[variant] for variant in measurements}
    return dataclasses.replace(state, measurements=measurements, built=built, comparison=comparison)

"""`flops`: the arithmetic of a call, and the dtypes that it is done in."""

import re
from collections.abc import Iterator, Mapping

from compile_gate.checks.shared.amounts import Amount
from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.schema.measurement import BaselineData, Flops
from compile_gate.text.quantities import show
from compile_gate.text.wording import quote


def _bits(dtype: str) -> int:
    found = re.search(r"\d+", dtype)
    return int(found[0]) if found else 0


def _split(by_dtype: Mapping[str, float], bits: int) -> tuple[float, float]:
    """The work in dtypes with fewer bits than this, and in the others."""
    narrow = sum(flops for dtype, flops in by_dtype.items() if _bits(dtype) < bits)
    return narrow, sum(by_dtype.values()) - narrow


def _widened(context: CheckContext, now: Flops, before: Flops) -> Outcomes:
    """Work has moved if the narrow dtypes lost some and the wide ones gained some.

    A small share counts too if both are the same amount, since a wide product can take many times as long.
    """
    if now.by_dtype is None or before.by_dtype is None:
        return
    ours, theirs, rule = now.by_dtype, before.by_dtype, context.rules.flops
    for bits in sorted(set(map(_bits, ours)), reverse=True):
        (narrow, wide), (was_narrow, was_wide) = _split(ours, bits), _split(theirs, bits)
        moved, most = sorted((was_narrow - narrow, wide - was_wide))
        is_the_same_work = moved > rule.floor and most - moved <= rule.tolerance * moved
        if moved > rule.tolerance * before.per_call or is_the_same_work:
            change = {dtype: ours.get(dtype, 0) - theirs.get(dtype, 0) for dtype in sorted({*ours, *theirs})}
            source = min((dtype for dtype in change if _bits(dtype) < bits), key=change.__getitem__)
            target = max((dtype for dtype in change if _bits(dtype) >= bits), key=change.__getitem__)
            share = f"{show(moved, 'FLOP')} of {show(now.per_call, 'FLOP')}"
            message = f"Matrix work moved from {quote(source)} to {quote(target)}: {share} in a call."
            # The heaviest line is surely part of what moved only if the dtype had less work than that before.
            lines = (line for line in now.heaviest if line.kind == target and line.count > theirs.get(target, 0))
            yield context.finding("flops", message, next(lines, None), acceptable=True)
            return


def judge(context: CheckContext, check: str) -> Outcomes:
    now, before, rule = context.now.flops, context.before.flops if context.before else None, context.rules.flops
    if now is None:
        return
    yield context.calls
    yield from context.unrecorded("flops", before)
    earlier = before.per_call if before else None
    amount = Amount("flops", "FLOPs", now.per_call, earlier, rule.tolerance, rule.floor, "FLOP", most=rule.max)
    uncounted = (f"Not counted: {', '.join(map(quote, now.uncounted))}.",) if now.uncounted else ()
    yield from amount.judge(context, details=uncounted)
    if before:
        yield from _widened(context, now, before)


def headlines(facts: BaselineData) -> Iterator[Headline]:
    if facts.flops:
        yield Headline(name="FLOPs", value=facts.flops.per_call, unit="FLOP")
        by_dtype = facts.flops.by_dtype
        if by_dtype is not None and (total := sum(by_dtype.values())):
            bits = sum(_bits(dtype) * flops for dtype, flops in by_dtype.items()) / total
            yield Headline(name="mean bits of the matrix work", value=round(bits, 3))

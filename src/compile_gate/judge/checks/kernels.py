"""`kernels`: what runs in a call, and on CUDA how many launches that takes."""

from collections.abc import Iterator
from typing import Any

from compile_gate.judge.amounts import Amount, diff
from compile_gate.judge.evidence import Evidence, Gap, Headline, LookedAt, Outcomes
from compile_gate.judge.programs import tuning_explains_kernels
from compile_gate.records.measurement import Facts, Kernels
from compile_gate.records.wording import quote

_TORCHS_OWN = ("aten::", "prims::", "inductor::", "mkl", "onednn::", "quantized::", "c10d", "_c10d")
# The fields of a finding about a rise that the autotuner may have caused.
AUTOTUNED: dict[str, Any] = {
    "severity": "warn",
    "fix": "The graph has not grown, so the autotuner may just have chosen otherwise.",
}


def _if_autotuned(evidence: Evidence, count: Amount) -> dict[str, Any]:
    if evidence.before and tuning_explains_kernels(evidence.now, evidence.before, count.factor):
        return AUTOTUNED
    return {}


def _fix(now: Kernels, before: Kernels | None) -> str:
    """A custom operator is the one cause that the kernels' names prove."""
    grown = (name for name, count in now.families.items() if before and count > before.families.get(name, 0))
    custom = next((name for name in grown if "::" in name and not name.startswith(_TORCHS_OWN)), None)
    return (
        f"Inductor cannot fuse across the custom op {quote(custom)}: write it with torch's operators." if custom else ""
    )


def judge(evidence: Evidence, check: str) -> Outcomes:
    now, before, rule = (
        evidence.now.kernels,
        evidence.before.kernels if evidence.before else None,
        evidence.rules.kernels,
    )
    if now is None:
        return
    if now.per_call:
        yield LookedAt(count=round(now.per_call * evidence.now.calls), unit="kernel")
    else:
        yield Gap(reason="the calls ran nothing on the device", fix="Put the model and its inputs on `ctx.device`.")
    yield from evidence.unrecorded("kernels", before)
    moved = diff(before.families, now.families) if before else ()
    count = Amount(
        "kernels",
        "kernels",
        now.per_call,
        before.per_call if before else None,
        rule.tolerance,
        rule.floor,
        most=rule.max,
        stands_in_for_time=True,
    )
    fields = _if_autotuned(evidence, count) or {"fix": _fix(now, before)}
    yield from count.judge(evidence, details=moved, **fields)
    if now.launches_per_call is not None:
        earlier = before.launches_per_call if before else None
        launches = Amount(
            "kernels", "launches", now.launches_per_call, earlier, rule.tolerance, rule.floor, stands_in_for_time=True
        )
        yield from launches.judge(evidence, **_if_autotuned(evidence, launches))


def headlines(facts: Facts) -> Iterator[Headline]:
    if facts.kernels:
        yield Headline(name="kernels", value=facts.kernels.per_call)
        if facts.kernels.launches_per_call is not None:
            yield Headline(name="launches", value=facts.kernels.launches_per_call)

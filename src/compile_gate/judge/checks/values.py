"""The Right checks: `numerics`, `gradients`, `state` and `randomness`, from the mismatches that a worker found."""

from compile_gate.judge.evidence import Evidence, Outcomes
from compile_gate.records.measurement import Mismatch

_SHOWN = 4
_FIXES = {
    "differs": "Look for `is_compiling()`, aliasing or a custom op; if it is expected, set `atol` and `rtol`.",
    "nonfinite": "If that is meant, as in a mask, set `allow_nonfinite = true` in the rule.",
    "opaque": "Pick the tensors to compare with `compare=`.",
    "frozen": "Draw inside the graph with torch's generator, not once outside it.",
    "merged": "Draw with torch's own random operators: identical calls of a custom op may be merged into one.",
    "aligned": "That build has faults of its own. Check the same code without randomness, as in eval mode.",
}
_OPENINGS = {"aligned": "With random numbers aligned to eager's, ", "opaque": "Not compared: "}


def _sentence(mismatch: Mismatch) -> str:
    return f"{mismatch.where}{' failed:' if mismatch.kind == 'verify' else ''} {mismatch.message}."


def judge(evidence: Evidence, check: str) -> Outcomes:
    groups: dict[str, list[Mismatch]] = {}
    for mismatch in evidence.now.mismatches:
        if mismatch.check == check:
            groups.setdefault(mismatch.kind, []).append(mismatch)
    if getattr(evidence.rules.of(check), "allow_nonfinite", False):
        groups.pop("nonfinite", None)
    if len(groups) > 1:
        groups.pop("aligned", None)  # the real build has shown the fault
    for kind, (first, *rest) in groups.items():
        others = [f"Also {', '.join(each.where for each in rest[:_SHOWN])}{', and more' if rest[_SHOWN:] else ''}."]
        details = [_sentence(each) for each in rest if each.kind == "verify" or "first call" in each.message] or others
        yield evidence.finding(
            check,
            _OPENINGS.get(kind, "") + _sentence(first),
            location=first.location,
            details=tuple(details) if rest else (),
            fix=_FIXES.get(kind, ""),
            severity="warn" if kind in _OPENINGS else evidence.rules.of(check).severity,
        )

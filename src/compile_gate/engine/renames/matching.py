"""Telling which of the cases that are gone a case with a new id is. Pure."""

from collections.abc import Mapping
from difflib import SequenceMatcher

from compile_gate.checks.outputs import changed_starts
from compile_gate.schema.measurement import BaselineData


def _parts(case_id: str) -> tuple[str, str]:
    """The factory's name and its parameters."""
    function, _, params = case_id.partition("/")[2].partition("[")
    return function, params


def _definition(facts: BaselineData) -> dict[str, str]:
    """A library may set the precision only when it compiles, and a new case is known by its eager build."""
    return {name: value for name, value in facts.definition.items() if name != "matmul_precision"}


def _sizes(facts: BaselineData) -> list[str]:
    return [f"{sketch.rms:.3g}" for sketch in (facts.outputs.sketches if facts.outputs else ())]


def _likeness(new_id: str, new: BaselineData, old_id: str, old: BaselineData) -> tuple[float, ...] | None:
    """Higher is more alike. None unless two of these agree: the name, the calls, and the parameters or the numbers."""
    same_name, same_params = _parts(new_id) == _parts(old_id), _parts(new_id)[1] == _parts(old_id)[1]
    same_calls = _definition(new) == _definition(old)
    same_start = bool(new.outputs and old.outputs and not changed_starts(new.outputs, old.outputs))
    if same_name + same_calls + (same_params or same_start) < 2:
        return None
    same_results = same_start and _sizes(new) == _sizes(old)
    return same_name, same_params, same_start, same_results, SequenceMatcher(None, new_id, old_id).ratio()


def match(new: Mapping[str, BaselineData], gone: Mapping[str, BaselineData]) -> dict[str, str]:
    """For each new id that has one, its former id. The likeliest pairs are made first, and no id is in two."""
    pairs = [
        (likeness, new_id, old_id)
        for new_id, ours in new.items()
        for old_id, theirs in gone.items()
        if (likeness := _likeness(new_id, ours, old_id, theirs))
    ]
    former: dict[str, str] = {}
    for _, new_id, old_id in sorted(pairs, reverse=True):
        if new_id not in former and old_id not in former.values():
            former[new_id] = old_id
    return former

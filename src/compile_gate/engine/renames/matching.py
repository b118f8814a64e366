"""Matches cases that have a new id with cases that disappeared. All functions here are pure."""

from collections.abc import Mapping
from difflib import SequenceMatcher

from compile_gate.checks.outputs import changed_starts
from compile_gate.schema.measurement import BaselineData


def _split_id(case_id: str) -> tuple[str, str]:
    """Return the factory's name and the parameters from a case's id."""
    function, _, params = case_id.partition("/")[2].partition("[")
    return function, params


def _definition(facts: BaselineData) -> dict[str, str]:
    """Return a case's definition without its matmul precision.

    A library may set the precision only when it compiles, and a new case is measured in eager mode only.
    """
    return {name: value for name, value in facts.definition.items() if name != "matmul_precision"}


def _output_magnitudes(facts: BaselineData) -> list[str]:
    """Return the root mean square of each output, to three significant digits."""
    return [f"{sketch.rms:.3g}" for sketch in (facts.outputs.sketches if facts.outputs else ())]


def _similarity(new_id: str, new: BaselineData, old_id: str, old: BaselineData) -> tuple[float, ...] | None:
    """Return a sort key that is higher for more similar cases, or None if the two are not the same case.

    At least two of these three must agree: the name with its parameters; the calls; and either the parameters or the
    starting values (inputs, initial weights and random numbers).
    """
    same_name, same_params = _split_id(new_id) == _split_id(old_id), _split_id(new_id)[1] == _split_id(old_id)[1]
    same_calls = _definition(new) == _definition(old)
    same_start = bool(new.outputs and old.outputs and not changed_starts(new.outputs, old.outputs))
    if same_name + same_calls + (same_params or same_start) < 2:
        return None
    same_results = same_start and _output_magnitudes(new) == _output_magnitudes(old)
    return same_name, same_params, same_start, same_results, SequenceMatcher(None, new_id, old_id).ratio()


def match(new: Mapping[str, BaselineData], gone: Mapping[str, BaselineData]) -> dict[str, str]:
    """Return the former id of each new id that has one. The most similar pairs come first, and no id is used twice."""
    pairs = [
        (likeness, new_id, old_id)
        for new_id, new_data in new.items()
        for old_id, old_data in gone.items()
        if (likeness := _similarity(new_id, new_data, old_id, old_data))
    ]
    former: dict[str, str] = {}
    for _, new_id, old_id in sorted(pairs, reverse=True):
        if new_id not in former and old_id not in former.values():
            former[new_id] = old_id
    return former

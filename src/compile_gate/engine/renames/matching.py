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
    if not facts.outputs:
        return []
    return [f"{sketch.rms:.3g}" for sketch in facts.outputs.sketches]


def _similarity(new_id: str, new: BaselineData, old_id: str, old: BaselineData) -> tuple[float, ...] | None:
    """Return a sort key that is higher for more similar cases, or None if the two are not the same case.

    At least two of these three must agree: the name with its parameters; the calls; and either the parameters or the
    starting values (inputs, initial weights and random numbers).
    """
    new_function, new_params = _split_id(new_id)
    old_function, old_params = _split_id(old_id)
    same_params = new_params == old_params
    same_name = new_function == old_function and same_params
    same_calls = _definition(new) == _definition(old)
    same_start = bool(new.outputs and old.outputs and not changed_starts(new.outputs, old.outputs))
    agreements = [same_name, same_calls, same_params or same_start]
    if sum(agreements) < 2:
        return None
    same_results = same_start and _output_magnitudes(new) == _output_magnitudes(old)
    return same_name, same_params, same_start, same_results, SequenceMatcher(None, new_id, old_id).ratio()


def match(new: Mapping[str, BaselineData], gone: Mapping[str, BaselineData]) -> dict[str, str]:
    """Return the former id of each new id that has one. The most similar pairs come first, and no id is used twice."""
    pairs = []
    for new_id, new_data in new.items():
        for old_id, old_data in gone.items():
            similarity = _similarity(new_id, new_data, old_id, old_data)
            if similarity:
                pairs.append((similarity, new_id, old_id))
    former: dict[str, str] = {}
    for _, new_id, old_id in sorted(pairs, reverse=True):
        if new_id not in former and old_id not in former.values():
            former[new_id] = old_id
    return former

"""The building blocks of rules: quantities with units, tables of keys, and overriding one table with another."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from compile_gate.text.quantities import parse_quantity, show

_QUANTITY = WithJsonSchema({"type": ["string", "number"]})
Percent = Annotated[float, BeforeValidator(partial(parse_quantity, unit="%")), _QUANTITY]
Microseconds = Annotated[float, BeforeValidator(partial(parse_quantity, unit="us")), _QUANTITY]
Bytes = Annotated[float, BeforeValidator(partial(parse_quantity, unit="B")), _QUANTITY]
Operations = Annotated[float, BeforeValidator(partial(parse_quantity, unit="FLOP")), _QUANTITY]
Number = Annotated[float, Field(strict=True)]
Amount = Annotated[float, Field(ge=0, strict=True)]
Patterns = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
Level = Literal["fail", "warn", "off"]


class Table(BaseModel):
    """A table of the config. It is immutable, and rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Rule(Table):
    """The settings of one check."""

    severity: Level = "fail"

    @model_validator(mode="before")
    @classmethod
    def _is_a_table(cls, value: object) -> object:
        """Reject a rule that is written as a plain value, and show the table that was probably meant."""
        if isinstance(value, (dict, Rule)):
            return value
        key = "severity" if value in ("fail", "warn", "off") else "tolerance"
        example = 'severity = "warn"'
        if key in cls.model_fields and isinstance(value, str):
            example = f'{key} = "{value}"'
        raise ValueError(f"a rule is a table, such as {{ {example} }}")


AnyTable = TypeVar("AnyTable", bound=Table)


def _override_value(under: Any, over: Any) -> Any:
    """Return one value overridden by another. Tables and dicts are merged key by key."""
    if isinstance(under, Table):
        return layer(under, over)
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {name: _override_value(under.get(name), value) for name, value in over.items()}
    return over


def layer(under: AnyTable, over: Table) -> AnyTable:
    """Return a copy of `under` in which each key that `over` sets is overridden."""
    keys = over.model_fields_set & type(under).model_fields.keys()
    return under.model_copy(update={key: _override_value(getattr(under, key), getattr(over, key)) for key in keys})


def _unit(annotation: Any) -> str:
    """Return the unit in which a field's values are parsed, searching nested annotations too."""
    if isinstance(annotation, BeforeValidator):
        return str(getattr(annotation.func, "keywords", {}).get("unit", ""))
    return _first_unit(get_args(annotation))


def _first_unit(annotations: Iterable[Any]) -> str:
    """Return the first unit that any of the annotations has, or an empty string."""
    for annotation in annotations:
        unit = _unit(annotation)
        if unit:
            return unit
    return ""


def _as_text(value: Any, unit: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, (bool, list, dict)):
        return json.dumps(value, ensure_ascii=False)
    return show(value, unit)


def flatten(table: Table, path: str) -> dict[str, tuple[Any, str]]:
    """Return {dotted path: (value, text to show)} for every key that has a value."""
    found: dict[str, tuple[Any, str]] = {}
    for key, field in type(table).model_fields.items():
        unit = _first_unit([field.annotation, *field.metadata])
        value = getattr(table, key)
        entries = {key: value}
        if isinstance(value, dict):
            entries = {f"{key}.{name}": entry for name, entry in value.items()}
        for name, entry in entries.items():
            if isinstance(entry, Table):
                found |= flatten(entry, f"{path}.{name}")
            elif entry is not None:
                found[f"{path}.{name}"] = (entry, _as_text(entry, unit))
    return found

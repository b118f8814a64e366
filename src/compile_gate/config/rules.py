"""What every rule is made of: quantities with units, tables of keys, and how one table is laid over another."""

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
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Rule(Table):
    severity: Level = "fail"

    @model_validator(mode="before")
    @classmethod
    def _is_a_table(cls, value: object) -> object:
        if isinstance(value, (dict, Rule)):
            return value
        key = "severity" if value in ("fail", "warn", "off") else "tolerance"
        example = f'{key} = "{value}"' if key in cls.model_fields and isinstance(value, str) else 'severity = "warn"'
        raise ValueError(f"a rule is a table, such as {{ {example} }}")


AnyTable = TypeVar("AnyTable", bound=Table)


def _layered(under: Any, over: Any) -> Any:
    if isinstance(under, Table):
        return layer(under, over)
    if isinstance(under, dict):
        return under | {name: _layered(under.get(name), value) for name, value in over.items()}
    return over


def layer(under: AnyTable, over: Table) -> AnyTable:
    """`under`, with each key that `over` sets."""
    keys = over.model_fields_set & type(under).model_fields.keys()
    return under.model_copy(update={key: _layered(getattr(under, key), getattr(over, key)) for key in keys})


def _unit(annotation: Any) -> str:
    """The unit in which a field's values are parsed, however deep in its annotation that is said."""
    if isinstance(annotation, BeforeValidator):
        return str(getattr(annotation.func, "keywords", {}).get("unit", ""))
    return next((unit for part in get_args(annotation) if (unit := _unit(part))), "")


def flatten(table: Table, path: str) -> dict[str, tuple[Any, str]]:
    """Every key that has a value, by its dotted path, with that value and how to show it."""
    found: dict[str, tuple[Any, str]] = {}
    for key, field in type(table).model_fields.items():
        unit = next(filter(None, map(_unit, [field.annotation, *field.metadata])), "")
        value = getattr(table, key)
        entries = {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}
        for name, each in entries.items():
            if isinstance(each, Table):
                found |= flatten(each, f"{path}.{name}")
            elif each is not None:
                found[f"{path}.{name}"] = each, str(each).lower() if isinstance(each, (str, bool)) else show(each, unit)
    return found

"""Functions that parse and format numbers with units."""

import math
import re
import unicodedata

TIME_UNITS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6, "min": 60e6, "h": 3600e6}
_BYTE_UNITS = {"B": 1.0}
for _power, _prefix in enumerate("KMGT", 1):
    _BYTE_UNITS |= {f"{_prefix}B": 1000.0**_power, f"{_prefix}iB": 1024.0**_power}
_BYTE_UNITS["kB"] = 1000.0
_FLOP_UNITS = {
    f"{prefix}FLOP{suffix}": 1000.0**power
    for power, prefix in enumerate(("", "k", "M", "G", "T"))
    for suffix in ("", "s")
}
_UNITS = {"us": {**TIME_UNITS, "μs": 1.0, "sec": 1e6}, "B": _BYTE_UNITS, "%": {"%": 0.01}, "FLOP": _FLOP_UNITS}
_EXAMPLES = {"us": '"5us" or "20ms"', "B": '"64KiB" or "12GB"', "%": '"5%"', "FLOP": '"2 GFLOP"'}
_QUANTITY = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)", re.ASCII)


def parse_quantity(value: object, unit: str) -> float:
    """Parse a quantity into microseconds (`unit` "us"), bytes ("B"), a fraction ("%") or FLOPs ("FLOP")."""
    hint = f"write it with a unit, such as {_EXAMPLES[unit]}"
    match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", str(value)).strip())
    if not match or not math.isfinite(float(match[1])):
        raise ValueError(f"{value!r} is not a quantity of zero or more; {hint}")
    number = float(match[1])
    written_unit = match[2]
    if not written_unit:
        if number == 0 or unit == "FLOP":
            return number
        raise ValueError(f"a bare {value} is ambiguous; {hint}")
    for name, factor in _UNITS[unit].items():
        # "Mb" may mean megabits, and is refused; "mb" and "MB" cannot be mistaken.
        if written_unit in (name, name.lower(), name.upper()) and math.isfinite(number * factor):
            return number * factor
    raise ValueError(f"{value!r} has the wrong unit; {hint}")


def significant(value: float, digits: int = 4) -> float:
    """Round a value to this many significant digits."""
    return float(f"{value:.{digits}g}")


def _format_number(value: float) -> str:
    if 100 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:.3g}"


_SCALES = {
    "us": (("s", 1e6), ("ms", 1e3), ("µs", 1.0)),
    "B": (("GiB", 2.0**30), ("MiB", 2.0**20), ("KiB", 2.0**10), ("B", 1.0)),
    "FLOP": (("TFLOP", 1e12), ("GFLOP", 1e9), ("MFLOP", 1e6), ("kFLOP", 1e3), ("FLOP", 1.0)),
}


def _scale_for(value: float, unit: str) -> tuple[str, float]:
    """Return the name and factor of the largest scale in which the value rounds to 1 or more, or else the smallest."""
    for name, factor in _SCALES[unit]:
        if abs(value) >= 0.9995 * factor:
            return name, factor
    return _SCALES[unit][-1]


def show(value: float, unit: str = "") -> str:
    """Format a value with its unit. Times, bytes and FLOPs are scaled, as in "1.62 ms"."""
    if unit in _SCALES:
        name, factor = _scale_for(value, unit)
        return f"{_format_number(value / factor)} {name}"
    if unit == "x":
        return f"{value:.2f}×"
    if unit == "%":
        return f"{_format_number(value * 100)}%"
    return f"{_format_number(value)} {unit}".rstrip()


def show_change(fraction: float) -> str:
    """Format a relative change as a signed percentage, such as "+38%"."""
    percent = fraction * 100
    if abs(percent) >= 10 or round(percent, 1).is_integer():
        return f"{percent:+,.0f}%"
    return f"{percent:+.1f}%"

"""Whether one compiled value is the eager value, but for rounding."""

from dataclasses import dataclass

import torch

from compile_gate.measure.values.recorder import Leaf
from compile_gate.records.protocol import Tolerance
from compile_gate.records.wording import quote

# Two units in the last place for the half types. Reordered float32 sums differ by far more than two, and by far
# less than 1e-4. Whatever misses these goes to the float64 reference, so they can afford to be tight.
_RTOL = {"bfloat16": 1.6e-2, "float16": 2e-3, "float32": 1e-4, "complex64": 1e-4, "Python float": 1e-4}
_RTOL |= {"float64": 1e-7, "complex128": 1e-7, "Python complex": 1e-4}
_FLOAT8_RTOL = 0.25
# What cancellation leaves of values near 1 in float32.
_ATOL, _ATOL_FLOAT64 = 1e-6, 1e-12
_MASK_FILL = 1e4
# With fewer elements, the ratio of two errors is itself too noisy to judge by.
_FEW = 32


def rtol_of(label: str) -> float:
    """Zero for what must be equal."""
    return _FLOAT8_RTOL if "float8" in label else _RTOL.get(label.removeprefix("numpy "), 0.0)


def wide(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def scale_of(values: torch.Tensor) -> float:
    """A typical magnitude, which zeros, outliers and the fill values of masks do not move."""
    sizes = wide(values.flatten()[:: max(1, values.numel() // 65521) | 1]).abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    if (ordinary := sizes[sizes < _MASK_FILL]).numel():
        sizes = ordinary
    return float(sizes.median()) if sizes.numel() else 0.0


def rms(values: torch.Tensor) -> float:
    return float(values.abs().square().mean().sqrt()) if values.numel() else 0.0


def nonfinite(leaf: Leaf) -> int:
    return int((~wide(leaf.values).isfinite()).sum()) if leaf.values is not None and rtol_of(leaf.label) else 0


def _describe(leaf: Leaf) -> str:
    return quote(leaf.label[:80] if leaf.values is None else f"{leaf.label}{list(leaf.values.shape) or ''}")


def structure(got: Leaf | None, want: Leaf | None) -> str | None:
    """How two values differ in anything but their numbers."""
    if got is None or want is None:
        return f"exists only in the {'eager' if got is None else 'compiled'} build"
    shapes = [None if leaf.values is None else leaf.values.shape for leaf in (got, want)]
    if got.label != want.label or shapes[0] != shapes[1]:
        return f"is {_describe(got)} compiled and {_describe(want)} eager"
    return None


@dataclass(frozen=True)
class Difference:
    message: str
    final: bool


def difference(
    got: Leaf, want: Leaf, tolerance: Tolerance, *, least_rtol: float = 0.0, least_atol: float = 0.0
) -> Difference | None:
    """Plain closeness, for values of the same structure. If it is not `final`, float64 may yet acquit."""
    if got.values is None or want.values is None:
        return None
    rtol = rtol_of(want.label)
    stated = tolerance.atol is not None or tolerance.rtol is not None
    a, b = wide(got.values), wide(want.values)
    if rtol or stated:
        rtol = max(rtol, least_rtol) if tolerance.rtol is None else tolerance.rtol
        floor = _ATOL_FLOAT64 if "64" in want.label and "complex64" not in want.label else _ATOL
        atol = max(rtol * scale_of(b), least_atol or floor) if tolerance.atol is None else tolerance.atol
        wrong = ~torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
    else:
        wrong = got.values != want.values
    if not wrong.any():
        return None
    broken = wrong & ~(a.isfinite() & b.isfinite())
    errors = torch.where(wrong, (a - b).abs().nan_to_num(torch.inf, torch.inf), -1.0).flatten()
    worst = int(errors.argmax())
    index = [int(each) for each in torch.unravel_index(torch.tensor(worst), a.shape)] if a.dim() else []
    pair = f"{a.flatten()[worst].item():.6g} compiled and {b.flatten()[worst].item():.6g} eager"
    if not index:
        return Difference(f"is {pair}", stated or bool(broken.any()))
    size = "by NaN or Inf" if broken.any() else f"by up to {float(errors[worst]):.3g}"
    message = f"differs in {int(wrong.sum()):,} of {a.numel():,} elements, {size}: at {index} it is {pair}"
    return Difference(message, stated or bool(broken.any()))


def as_accurate(got: Leaf, want: Leaf, exact: Leaf, lowest_dtype: str, *, drifted: bool) -> tuple[bool, float | None]:
    """Whether compiled is about as near to float64 as eager is, and how many times eager's error it has.

    The factors on the RMSE are those of PyTorch's own accuracy tests. An RMSE hides a few wrong elements, so the
    largest error is held to a bound too, and errors are relative, so that large elements hide no small ones.
    `drifted`: each build has trained weights of its own by now, so the ratio of their errors is partly luck, and
    that of their largest errors is nothing else.
    """
    assert got.values is not None and want.values is not None and exact.values is not None
    a, b, truth = (wide(values).flatten() for values in (got.values, want.values, exact.values))
    usable = truth.isfinite() & b.isfinite()
    if not usable.any():
        return False, None
    a, b, truth = a[usable], b[usable], truth[usable]
    if rms(truth) > 0.3 * rms(b) and min(rms(a - truth), rms(b - truth)) > 0.5 * rms(truth):
        return False, None  # it computed something else, from which both builds are equally far
    size = truth.abs() + (max(scale_of(truth), scale_of(b)) or 1.0)
    ours, theirs = (a - truth).abs() / size, (b - truth).abs() / size
    rtol = max(rtol_of(want.label), rtol_of(lowest_dtype)) if rtol_of(want.label) else 0.0
    factor = 3 if rtol > _RTOL["float32"] or a.numel() < 1000 else 2
    slack = rtol if a.numel() < _FEW or drifted else rtol_of(want.label) / 10
    typical = rms(ours) <= factor * rms(theirs) + slack
    extreme = drifted or float(ours.max()) <= 2 * factor * float(theirs.max()) + rtol
    ratios = (rms(ours) / (rms(theirs) or 1e-300), float(ours.max()) / (float(theirs.max()) or 1e-300))
    return typical and extreme, ratios[0] if not typical else ratios[1]

"""How far one compiled value lies from the eager one, and both from the reference."""

import torch

from compile_gate.measure.values.recording import Leaf
from compile_gate.records.protocol import Tolerance
from compile_gate.records.values import AgainstReference, Distance, WrongElements, rtol_of

# What cancellation leaves of values near 1 in float32.
_ATOL, _ATOL_FLOAT64 = 1e-6, 1e-12
_MASK_FILL = 1e4
_LARGEST = 1e300  # records hold no infinities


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
    return min(float(values.abs().square().mean().sqrt()), _LARGEST) if values.numel() else 0.0


def finite_rms(values: torch.Tensor) -> float:
    return rms(values.nan_to_num(0, 0, 0))


def nans_and_infinities(leaf: Leaf | None) -> tuple[int, int]:
    if leaf is None or leaf.values is None or not rtol_of(leaf.label):
        return 0, 0
    values = wide(leaf.values)
    return int(values.isnan().sum()), int(values.isinf().sum())


def wrong_elements(
    got: Leaf, want: Leaf, tolerance: Tolerance, *, least_rtol: float = 0.0, least_atol: float = 0.0
) -> WrongElements | None:
    """Plain closeness, for values of the same form."""
    if got.values is None or want.values is None:
        return None
    rtol = rtol_of(want.label)
    a, b = wide(got.values), wide(want.values)
    if rtol or tolerance.stated:
        rtol = max(rtol, least_rtol) if tolerance.rtol is None else tolerance.rtol
        floor = _ATOL_FLOAT64 if "64" in want.label and "complex64" not in want.label else _ATOL
        atol = max(rtol * scale_of(b), least_atol or floor) if tolerance.atol is None else tolerance.atol
        wrong = ~torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
    else:
        wrong = got.values != want.values
    if not wrong.any():
        return None
    broken = (wrong & ~(a.isfinite() & b.isfinite())).any()
    errors = torch.where(wrong, (a - b).abs().nan_to_num(torch.inf, torch.inf), -1.0).flatten()
    worst = int(errors.argmax())
    return WrongElements(
        dtype=want.label,
        total=a.numel(),
        wrong=int(wrong.sum()),
        largest_error=None if broken else min(float(errors[worst]), _LARGEST),
        worst_index=tuple(map(int, torch.unravel_index(torch.tensor(worst), a.shape))) if a.dim() else (),
        worst_compiled=f"{a.flatten()[worst].item():.6g}",
        worst_eager=f"{b.flatten()[worst].item():.6g}",
        eager_rms=finite_rms(b),
        error_rms=finite_rms(a - b),
    )


def against_reference(got: Leaf, want: Leaf, exact: Leaf) -> AgainstReference:
    """Errors are relative to each element's size, so that large elements hide no small ones."""
    assert got.values is not None and want.values is not None and exact.values is not None
    a, b, truth = (wide(values).flatten() for values in (got.values, want.values, exact.values))
    usable = truth.isfinite() & b.isfinite()
    a, b, truth = a[usable], b[usable], truth[usable]
    size = truth.abs() + (max(scale_of(truth), scale_of(b)) or 1.0)

    def distance(values: torch.Tensor) -> Distance:
        relative = (values - truth).abs() / size
        largest = min(float(relative.max()), _LARGEST) if relative.numel() else 0.0
        return Distance(rms=rms(values - truth), relative_rms=rms(relative), relative_max=largest)

    return AgainstReference(
        elements=a.numel(), reference_rms=rms(truth), eager_rms=rms(b), compiled=distance(a), eager=distance(b)
    )

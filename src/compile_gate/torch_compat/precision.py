"""Helpers that run a workload in a wider dtype, whatever dtypes its code names, and record its autocast regions."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch

from compile_gate.torch_compat import higher_order, hooks, operators, tensors
from compile_gate.torch_compat.patches import replace

_NARROW = (torch.float32, torch.bfloat16, torch.float16)
# Loss scaling and fused optimizers read their counters and flags as float32, whatever the weights are.
_NEED_FLOAT32_COUNTERS = ("aten::_amp_", "aten::_fused_ada", "aten::_fused_sgd")
_COUNTERS = {"found_inf", "inv_scale", "grad_scale", "state_steps", "lr"}


def _converted(value: Any, sources: Collection[torch.dtype], target: torch.dtype) -> Any:
    """Convert a tensor or a dtype to `target` if its dtype is in `sources`. Return any other value unchanged."""
    if isinstance(value, torch.Tensor) and value.dtype in sources:
        return value.to(target)
    if isinstance(value, torch.dtype) and value in sources:
        return target
    return value


def _all_converted(values: Any, sources: Collection[torch.dtype], target: torch.dtype) -> Any:
    """Apply `_converted` to each value inside lists, tuples and dicts."""
    return torch.utils._pytree.tree_map(lambda leaf: _converted(leaf, sources, target), values)


def _call_in(dtype: torch.dtype, sources: Collection[torch.dtype], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator with its arguments converted to `dtype`, except those that it writes to."""
    written = {argument.name for argument in func._schema.arguments if operators.is_written(argument)}

    def passed(name: str, value: Any) -> Any:
        if name in written:
            return value
        return _all_converted(value, sources, dtype)

    positional = [passed(argument.name, value) for argument, value in zip(func._schema.arguments, args, strict=False)]
    return func(*positional, **{name: passed(name, value) for name, value in kwargs.items()})


def _with_float32_counters(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator with float32 copies of its counters and flags, and copy back those that it changed."""
    copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def narrow(tensor: torch.Tensor) -> torch.Tensor:
        copies.append((tensor, tensor.float()))
        return copies[-1][1]

    def passed(name: str, value: Any) -> Any:
        is_scale = name == "self" and "update_scale" in func._schema.name
        if name in _COUNTERS or is_scale:
            return torch.utils._pytree.tree_map_only(torch.Tensor, narrow, value)
        return value

    positional = [passed(argument.name, value) for argument, value in zip(func._schema.arguments, args, strict=False)]
    result = func(*positional, **{name: passed(name, value) for name, value in kwargs.items()})
    for original, copy in copies:
        if not torch.equal(original.float(), copy):
            original.copy_(copy)
    if result is None:
        return None
    return args[0]


def _scaled_product(dtype: torch.dtype, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Compute `_scaled_mm` of float8 matrices in `dtype`, which torch's kernel does not accept.

    Return None unless the matrices are scaled by tensor or by row.
    """
    given = dict(zip(operators.argument_names(func.overloadpacket), args, strict=False)) | kwargs
    left, right, left_scale, right_scale = (given[name] for name in ("self", "mat2", "scale_a", "scale_b"))
    if left_scale.numel() not in (1, len(left)) or right_scale.numel() not in (1, right.shape[1]):
        return None
    left = left.to(dtype) * left_scale.reshape(-1, 1)
    right = right.to(dtype) * right_scale.reshape(1, -1)
    product: torch.Tensor = left @ right
    if given.get("bias") is not None:
        product = product + given["bias"]
    return product


class _Widening(higher_order.HigherOrderMode):
    """A dispatch mode that widens each tensor on its way into an operator, and each dtype that the code names."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self.narrower = [narrow for narrow in _NARROW if narrow.itemsize < dtype.itemsize]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if higher_order.is_higher_order(func):
            wide_args = _all_converted(args, self.narrower, self._dtype)
            return self.call_higher_order(func, wide_args, kwargs)
        if operators.holds_subclass(func, types):
            return NotImplemented
        if func.namespace == "c10d":  # collectives write to their arguments, although their schemas do not say so
            return func(*args, **kwargs)
        if func._schema.is_mutable and func._schema.name.startswith(_NEED_FLOAT32_COUNTERS):
            return _with_float32_counters(func, args, kwargs)
        if func.is_view and func.overloadpacket is not torch.ops.aten.to:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            # The operator may write to a tensor that was not widened, which the other arguments must then match.
            if args and isinstance(args[0], torch.Tensor) and args[0].dtype in self.narrower:
                return func(*args, **kwargs)
            return _call_in(self._dtype, self.narrower, func, args, kwargs)
        if func is torch.ops.aten._scaled_mm.default:
            product = _scaled_product(self._dtype, func, args, kwargs)
            if product is not None:
                return product.to(self._dtype)
        try:
            return _call_in(self._dtype, self.narrower, func, args, kwargs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError):
            # Some kernels, as for experts or for quantized weights, exist only in narrower dtypes.
            for dtype in self.narrower:
                with suppress(RuntimeError, ValueError):
                    result = _call_in(dtype, (self._dtype, *_NARROW), func, args, kwargs)
                    return _all_converted(result, self.narrower, self._dtype)
            raise


def _set_data(tensor: torch.Tensor, data: torch.Tensor, grad: torch.Tensor | None) -> None:
    """Replace a tensor's data and gradient, keeping the tensor object."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = data
    if tensor.is_leaf and tensor.requires_grad:
        tensor.grad = grad


def _convert_in_place(undo: ExitStack, tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """Convert a tensor and its gradient to `dtype`, until `undo` closes."""
    grad, converted_grad = None, None
    if tensor.is_leaf and tensor.grad is not None:
        grad = tensor.grad
        converted_grad = grad.to(dtype)
    undo.callback(_set_data, tensor, tensor.data, grad)
    _set_data(tensor, tensor.data.to(dtype), converted_grad)


def _without_tf32(undo: ExitStack) -> None:
    """Turn TF32 off for matrix products and convolutions, until `undo` closes.

    torch has two sets of flags for TF32, and refuses to read the older set once the newer one was used.
    """
    backends: Any = torch.backends
    for older, newer in ((backends.cuda.matmul, backends.cuda.matmul), (backends.cudnn, backends.cudnn.conv)):
        try:
            if older.allow_tf32:
                replace(undo, older, "allow_tf32", False)
        except RuntimeError:
            replace(undo, newer, "fp32_precision", "ieee")


def _widen_while_tracing(undo: ExitStack, narrower: Collection[torch.dtype], dtype: torch.dtype) -> None:
    """Widen the dtypes that are named in the functions which a higher-order operator traces.

    The widening mode is off during that trace. `cond` and the loops would refuse a body that returns another dtype.
    """
    fake_mode = torch._subclasses.fake_tensor.FakeTensorMode
    dispatch = fake_mode.dispatch

    def dispatch_widened(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("dtype") in narrower:
            kwargs = {**kwargs, "dtype": dtype}
        return dispatch(mode, func, types, args, kwargs or {})

    replace(undo, fake_mode, "dispatch", dispatch_widened)


@contextmanager
def widened(dtype: torch.dtype, in_place: Iterable[torch.Tensor]) -> Iterator[None]:
    """Run the block in `dtype`. The tensors of `in_place` are converted, and restored afterwards.

    Every other tensor is widened only while an operator uses it.
    """
    hooks.require("reference")
    mode = _Widening(dtype)
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        if dtype == torch.float32:
            _without_tf32(undo)
        for tensor in in_place:
            if tensor.dtype in mode.narrower and tensors.stored_parts(tensor).keys() == {""}:
                _convert_in_place(undo, tensor, dtype)
        _widen_while_tracing(undo, mode.narrower, dtype)
        undo.enter_context(mode)
        yield


@contextmanager
def noting_autocasts(dtypes: set[torch.dtype]) -> Iterator[None]:
    """Add to `dtypes` the dtype of each enabled autocast region that is entered.

    Do not use this around compiled code: Dynamo would trace the hook.
    """

    def wrap_enter(changes: ExitStack) -> None:
        region_type: Any = torch.autocast
        enter = region_type.__enter__

        # If these attributes are gone, raise here and not in the user's code.
        attrgetter("_enabled", "fast_dtype")(torch.autocast("cpu", enabled=False))

        def noted(region: Any) -> Any:
            if region._enabled:
                dtypes.add(region.fast_dtype)
            return enter(region)

        replace(changes, region_type, "__enter__", noted)

    with ExitStack() as undo:
        hooks.install("autocast", undo, wrap_enter)
        yield

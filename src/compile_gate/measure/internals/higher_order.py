"""Runs higher-order operators, such as `cond`, `while_loop` and `flex_attention`, in the builds that do not compile."""

import functools
import sys
import types
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from compile_gate.measure.internals.patches import replace

_TORCH = Path(torch.__file__).parent
_THEIR_SOURCES = (str(_TORCH / "_higher_order_ops"), str(_TORCH / "nn/attention/flex_attention.py"))


def allow_tracing(undo: ExitStack) -> None:
    """Let higher-order operators trace their functions under the stance `force_eager`, when gradients are on.

    In eager mode they call `torch.compile` with the backend "eager", to find the tensors that their functions close
    over. Without that, those tensors get no gradient, and the backward of `cond` raises.
    """
    callback_from_stance = eval_frame._callback_from_stance

    def choose_callback(callback: Any) -> Any:
        caller = sys._getframe(2).f_code  # it called the wrapper that `torch.compile` returned
        is_theirs = caller.co_filename.startswith(_THEIR_SOURCES) and caller.co_name != "create_block_mask"
        if is_theirs and torch.is_grad_enabled():
            return callback
        return callback_from_stance(callback)

    replace(undo, eval_frame, "_callback_from_stance", choose_callback)


def is_higher_order(operator: Any) -> bool:
    return isinstance(operator, torch._ops.HigherOrderOperator)


class HigherOrderMode(TorchDispatchMode):
    """A base for dispatch modes that see higher-order operators, and let them trace their functions."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let Dynamo trace while the mode is on. The mode then sees what the traced graph runs."""
        return True

    def call_higher_order(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a higher-order operator so that the functions among its arguments run under this mode.

        torch leaves a mode while the mode handles an operator, so branches and loop bodies would escape it.
        """
        return operator(*tree_map(self._under_this_mode, args), **kwargs)

    def _under_this_mode(self, argument: Any) -> Any:
        if not isinstance(argument, (types.FunctionType, types.MethodType, functools.partial, torch.nn.Module)):
            return argument

        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return argument(*args, **kwargs)

        return run

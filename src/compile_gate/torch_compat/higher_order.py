"""Support for dispatch modes inside higher-order operators, such as `cond`, `while_loop` and `flex_attention`."""

import functools
import types
from typing import TYPE_CHECKING, Any

import torch

from compile_gate.torch_compat import hooks

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    try:
        TorchDispatchMode = hooks.find("torch.utils._python_dispatch:TorchDispatchMode")
    except LookupError:  # the modes can still be defined, and the hooks that would enter them fail
        TorchDispatchMode = object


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

        torch turns a mode off while the mode handles an operator, so branches and loop bodies would escape it.
        """
        return operator(*torch.utils._pytree.tree_map(self._under_this_mode, args), **kwargs)

    def _under_this_mode(self, argument: Any) -> Any:
        """Wrap a function or module so that it runs under this mode. Return any other argument unchanged."""
        if not isinstance(argument, (types.FunctionType, types.MethodType, functools.partial, torch.nn.Module)):
            return argument

        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return argument(*args, **kwargs)

        return run

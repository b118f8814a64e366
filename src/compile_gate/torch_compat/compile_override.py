"""Puts another function in the place of `torch.compile`, for the calls that do not come from torch's own operators."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from compile_gate.torch_compat import frames
from compile_gate.torch_compat.patches import replace


def override_compile(undo: ExitStack, instead: Callable[[Any, dict[str, Any]], Any]) -> None:
    """Call `instead` with the model and the keywords of each `torch.compile`, until `undo` closes.

    While it runs, `torch.compile` is torch's own. So it is for `torch.cond` and its like, which compile themselves.
    """
    original = torch.compile

    @functools.wraps(original)
    def overridden(model: Any = None, **keywords: Any) -> Any:
        caller = sys._getframe(1).f_code
        if frames.in_torch(caller.co_filename) and caller is not torch.nn.Module.compile.__code__:
            return original(model, **keywords)
        if model is None:  # it is used as a decorator
            return functools.partial(overridden, **keywords)
        with ExitStack() as meanwhile:
            replace(meanwhile, torch, "compile", original)
            return instead(model, keywords)

    replace(undo, torch, "compile", overridden)

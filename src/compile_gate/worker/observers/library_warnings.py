"""The warnings in which a library says that it will not compile or capture."""

import re
import warnings
from contextlib import ExitStack
from typing import Any

from compile_gate.torch_compat.patches import replace

_TELLING = re.compile(r"without CUDA|CUDA is not available|fall(?:s|ing)? ?back|eager", re.IGNORECASE)


def listen(undo: ExitStack) -> list[str]:
    """Returns a list that collects them."""
    heard: list[str] = []
    show = warnings.showwarning

    def showwarning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if _TELLING.search(str(message)):
            heard.append(str(message))
        show(message, *args, **kwargs)

    replace(undo, warnings, "showwarning", showwarning)
    return heard

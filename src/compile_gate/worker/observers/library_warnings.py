"""The observer of warnings in which a library says that it will not compile or capture."""

import re
import warnings
from contextlib import ExitStack
from typing import Any

from compile_gate.torch_compat.patches import replace

_FALLBACK_WARNING = re.compile(r"without CUDA|CUDA is not available|fall(?:s|ing)? ?back|eager", re.IGNORECASE)


def listen(undo: ExitStack) -> list[str]:
    """Return a list that collects the text of such warnings until `undo` closes."""
    collected: list[str] = []
    show = warnings.showwarning

    def showwarning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if _FALLBACK_WARNING.search(str(message)):
            collected.append(str(message))
        show(message, *args, **kwargs)

    replace(undo, warnings, "showwarning", showwarning)
    return collected

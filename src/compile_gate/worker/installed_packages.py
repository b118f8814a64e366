"""A map from top-level modules to installed distributions. Building it takes a second in a large environment."""

import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SCAN = "import importlib.metadata, json; print(json.dumps(importlib.metadata.packages_distributions()))"
_found: dict[str, list[str]] = {}


@contextmanager
def scan_in_background(folder: str) -> Iterator[None]:
    """Build the map in a subprocess while the `with` block runs, which imports torch.

    `folder` must hold none of the user's modules, because `python -c` imports from its working directory.
    """
    with subprocess.Popen([sys.executable, "-c", _SCAN], cwd=folder, stdout=subprocess.PIPE) as scan:
        yield
        with suppress(ValueError):
            _found.update(json.loads(scan.communicate()[0]))


def by_module() -> dict[str, list[str]]:
    """Return the names of the distributions that provide each top-level module."""
    if not _found:
        _found.update(importlib.metadata.packages_distributions())
    return _found

"""Which installed distribution each top-level module belongs to. Finding out takes a second in a large environment."""

import importlib.metadata
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SCAN = "import importlib.metadata, json; print(json.dumps(importlib.metadata.packages_distributions()))"
_found: dict[str, list[str]] = {}


@contextmanager
def found_meanwhile(folder: str) -> Iterator[None]:
    """Let another process find out while this one imports torch. It runs in `folder`, away from the user's modules."""
    with subprocess.Popen([sys.executable, "-c", _SCAN], cwd=folder, stdout=subprocess.PIPE) as scan:
        yield
        with suppress(ValueError):
            _found.update(json.loads(scan.communicate()[0]))


def by_module() -> dict[str, list[str]]:
    if not _found:
        _found.update(importlib.metadata.packages_distributions())
    return _found

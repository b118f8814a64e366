"""The log that `--debug` shows: what the gate does, and the errors that it goes on after."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

FILE_VARIABLE = "COMPILE_GATE_DEBUG_FILE"  # tells workers where to log; the engine prints that file

# It stands outside logging's hierarchy, so that the user's own logging config neither shows nor changes it.
log = logging.Logger("compile_gate")
log.disabled = True


def start(handler: logging.Handler) -> None:
    """Send the log to `handler` from now on."""
    handler.setFormatter(logging.Formatter("debug %(asctime)s.%(msecs)03d [%(process)d] %(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.disabled = False


def start_in_worker() -> None:
    """Log to the file that the engine named, if it named one."""
    file = os.environ.get(FILE_VARIABLE)
    if file:
        start(logging.FileHandler(file, encoding="utf-8", errors="backslashreplace"))


def note_error(doing: str) -> None:
    """Log the exception that is being handled. `doing` completes "an error while ..."."""
    log.debug("Went on after an error while %s:", doing, exc_info=True)


@contextmanager
def ignoring_errors(doing: str) -> Iterator[None]:
    """Log and ignore any exception in the block."""
    try:
        yield
    except Exception:
        note_error(doing)

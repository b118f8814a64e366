"""Helpers that patch torch and listen to its loggers. Each change is undone when its `ExitStack` closes."""

import logging
from collections.abc import Callable
from contextlib import ExitStack


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute, and restore its old value when `undo` closes."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def tap(
    undo: ExitStack, logger: logging.Logger, listen: Callable[[logging.LogRecord], None], level: int = logging.DEBUG
) -> None:
    """Pass a logger's records of at least `level` to `listen`, until `undo` closes.

    `TORCH_LOGS`, `set_logs` and `logging.disable` cannot switch this off.
    """
    enabled, handle = logger.isEnabledFor, logger.handle

    def hear(record: logging.LogRecord) -> None:
        if record.levelno >= level:
            listen(record)
        if enabled(record.levelno):
            handle(record)

    replace(undo, logger, "isEnabledFor", lambda asked: asked >= level or enabled(asked))
    replace(undo, logger, "handle", hear)

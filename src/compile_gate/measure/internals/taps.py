"""Listening to torch's loggers in a way that `TORCH_LOGS`, `set_logs` and `logging.disable` cannot switch off."""

import logging
from collections.abc import Callable


def tap(
    logger: logging.Logger, listen: Callable[[logging.LogRecord], None], level: int = logging.DEBUG
) -> Callable[[], None]:
    """Returns a function that takes the tap off."""
    enabled, handle = logger.isEnabledFor, logger.handle

    def hear(record: logging.LogRecord) -> None:
        if record.levelno >= level:
            listen(record)
        if enabled(record.levelno):
            handle(record)

    vars(logger).update(isEnabledFor=lambda asked: asked >= level or enabled(asked), handle=hear)
    return lambda: vars(logger).update(isEnabledFor=enabled, handle=handle)

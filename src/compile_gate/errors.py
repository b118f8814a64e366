"""The errors that end a command."""


class GateError(Exception):
    """An error that ends the command with one message and no traceback."""

    exit_code = 3


class UsageError(GateError):
    """An error in the command line, or in a config, suite, baseline or results file."""

    exit_code = 2

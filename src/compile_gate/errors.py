"""The errors that end a command."""


class GateError(Exception):
    """Ends the command with one message and no traceback."""

    exit_code = 3


class UsageError(GateError):
    """The command line, or a config, suite, baseline or results file, is wrong."""

    exit_code = 2

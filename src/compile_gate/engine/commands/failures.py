"""Says why a run of a command failed: its exit code, a test, a server or its client, or a process without a report."""

from collections.abc import Sequence
from pathlib import Path

from compile_gate.engine.commands.printed import Printed, innermost_line
from compile_gate.schema.cases import CommandSpec
from compile_gate.schema.commands import CLIENT_FOLDER, CommandEnded, PytestOutcome, ServerEnded
from compile_gate.schema.protocol import WorkerFailure, WorkerFailureKind
from compile_gate.text.wording import listed, plural, quote

_MACHINE_FAULTS = ("OutOfMemory", "out of memory", "No space left", "InvalidCxxCompiler", "TritonMissing")
_MAX_MESSAGE_LENGTH = 300
_MAX_TESTS_NAMED = 5


def _kind_of(code: int, exception: str) -> WorkerFailureKind:
    """Return "error" if a signal or the machine caused a failure, and "raised" if the code may be to blame."""
    is_machine_fault = code < 0 or any(sign in exception for sign in _MACHINE_FAULTS)
    return "error" if is_machine_fault else "raised"


def _how_it_ended(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code}"
    return f"exited with code {code}"


def _failure_of_process(who: str, code: int, when: str, printed: Printed, root: Path) -> WorkerFailure:
    """Return the failure of a process that ended with this code, with the last exception that it printed."""
    exception = printed.exception()
    why = f": {quote(exception)}" if exception else "."
    message = f"The {who} {_how_it_ended(code)}{when}{why}"
    return WorkerFailure(kind=_kind_of(code, exception), message=message, location=printed.traceback_line(root))


def _failure_of_tests(failed: Sequence[PytestOutcome], root: Path) -> WorkerFailure:
    """Return the first failed test's own message and line, and the names of the others."""
    first, *others = failed
    message = f"The test {quote(first.test)} failed: {quote(first.message.strip()[:_MAX_MESSAGE_LENGTH])}."
    if others:
        names = [quote(outcome.test) for outcome in others[:_MAX_TESTS_NAMED]]
        if len(others) > _MAX_TESTS_NAMED:
            names.append(plural(len(others) - _MAX_TESTS_NAMED, "more test"))
        message += f" So did {listed(names)}."
    location = innermost_line(first.traceback, root) or first.location
    return WorkerFailure(kind=_kind_of(1, first.message), message=message, location=location)


def _failure_of_client(code: int, folder: Path, root: Path) -> WorkerFailure:
    """Return the failure of a client. An exception that the server printed is the likely cause."""
    failure = _failure_of_process("client", code, "", Printed(folder / CLIENT_FOLDER), root)
    server = Printed(folder, with_client=False)
    exception = server.exception()
    if not exception:
        return failure
    message = f"{failure.message.removesuffix('.')}. The server's last exception was {quote(exception)}."
    location = server.traceback_line(root) or failure.location
    return WorkerFailure(kind=_kind_of(code, exception), message=message, location=location)


def _failure_of_server(
    command: CommandSpec, code: int, server: ServerEnded, folder: Path, root: Path, timeout_s: float
) -> WorkerFailure | None:
    """Return the failure of a server that did not get ready or died, or of its client, and else None."""
    printed = Printed(folder, with_client=False)
    ready_line = f"a line that matches {quote(command.ready)}"
    if server.ready_s is None and server.timed_out:
        message = f"The server did not print {ready_line} within {timeout_s:g} s. Check `ready`, or raise `timeout`."
        return WorkerFailure(kind="error", message=message)
    if server.ready_s is None:
        return _failure_of_process("server", code, f" before it printed {ready_line}", printed, root)
    if code:
        return _failure_of_process("server", code, " after it was ready", printed, root)
    if server.timed_out:
        message = (
            f"The server was ready after {server.ready_s:g} s, but its client had not ended after {timeout_s:g} s."
        )
        return WorkerFailure(kind="error", message=message)
    if server.client_code:
        return _failure_of_client(server.client_code, folder, root)
    return None


def _unobserved_process(ended: CommandEnded, folder: Path) -> WorkerFailure | None:
    """Return a failure if a process compiled something that is in no report, and else None."""
    for file in folder.glob("*.unfinished"):
        problem = file.read_text(encoding="utf-8")
        if ended.stopped and not problem:  # the gate itself killed it while it compiled
            continue
        why = problem or "it was killed while it compiled, or still compiled when the command ended."
        return WorkerFailure(
            kind="error", message=f"A process of the command compiled, and could not be observed: {why}"
        )
    return None


def failed_tests(ended: CommandEnded) -> list[PytestOutcome]:
    return [outcome for outcome in ended.tests if outcome.outcome == "failed"]


def failure_of_run(
    command: CommandSpec, ended: CommandEnded, folder: Path, root: Path, timeout_s: float
) -> WorkerFailure | None:
    """Return why the run that left its files in `folder` failed, or None if it did not."""
    failure = None
    if ended.server and not ended.stopped:
        failure = _failure_of_server(command, ended.code, ended.server, folder, root, timeout_s)
        if ended.server.client_code is None:  # it failed early, or was started only to time its warm start
            return failure
    elif ended.code > 0 and failed_tests(ended):
        failure = _failure_of_tests(failed_tests(ended), root)
    elif ended.code:
        failure = _failure_of_process("command", ended.code, "", Printed(folder), root)
    return failure or _unobserved_process(ended, folder)

"""The engine's handle on one worker: its socket, the end of its log, and how it died."""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar, cast

import psutil

from compile_gate.schema.files import adapter
from compile_gate.schema.measurement import Measurement
from compile_gate.schema.protocol import Fork, GpuUse, Proceed, Reap, Request, WorkerFailure, is_timed
from compile_gate.schema.results import Failure
from compile_gate.system import debug_log
from compile_gate.system.platforms import kill_worker
from compile_gate.text.masking import mask_message, masked

T = TypeVar("T")
_LOG_BYTES = 256 * 2**10
_SHOWN_LINES = 25
_SHOWN_CHARACTERS = 3000
_POLL_S = 0.1
_GIVE_WAY_S = 0.02  # how often to check whether someone else needs the device


class Cancelled(BaseException):
    """The run was told to stop."""


class WorkerError(Exception):
    """A request failed, or got no reply.

    `kind` is that of the worker's own `WorkerFailure`, or "error" or "resources" if the worker died.
    """

    def __init__(self, worker_failure: WorkerFailure, phase: str, log: str) -> None:
        worker_failure = masked(worker_failure)
        log = mask_message(log)
        super().__init__(worker_failure.message)
        self.worker_failure = worker_failure
        self.kind = worker_failure.kind
        self.log = log
        last_lines = log.rstrip().splitlines()[-_SHOWN_LINES:]
        tail = "\n".join(last_lines)[-_SHOWN_CHARACTERS:]
        self.failure = Failure(phase=phase, message=worker_failure.message, location=worker_failure.location, log=tail)


class PrintedText(Protocol):
    """The end of what a worker printed."""

    def text(self, wait_s: float = 0.0) -> str: ...


class Hold(Protocol):
    """A worker's hold on the device, which pauses the worker for others. `WorkerLock` implements this."""

    @property
    def waited_s(self) -> float: ...
    def working(self) -> AbstractContextManager[None]: ...
    def switch(self, use: GpuUse) -> None: ...
    def give_way(self) -> None: ...


class Log:
    """Drains a pipe and keeps only the end of its text, so that a worker can print without limit."""

    def __init__(self) -> None:
        self._source, self.sink = os.pipe()
        self._tail = b""
        self._reader = threading.Thread(target=self._drain, daemon=True)
        self._reader.start()

    def _drain(self) -> None:
        while True:
            chunk = os.read(self._source, _LOG_BYTES)
            if not chunk:
                break
            self._tail = (self._tail + chunk)[-_LOG_BYTES:]
        os.close(self._source)

    def text(self, wait_s: float = 0.0) -> str:
        """Return the end of the log, after waiting up to `wait_s` seconds for the pipe to close."""
        self._reader.join(wait_s)
        return self._tail.decode(errors="replace")


def _failure_from_exit_code(code: int | None) -> WorkerFailure:
    """Return the failure of a worker that ended with this exit code."""
    if code == -signal.SIGKILL:
        return WorkerFailure(
            kind="resources", message="The worker was killed (SIGKILL), most likely for using too much memory."
        )
    if code is None:
        return WorkerFailure(kind="error", message="The worker exited.")
    if code < 0:
        signal_names = {member.value: member.name for member in signal.Signals}
        name = signal_names.get(-code, f"signal {-code}")
        return WorkerFailure(kind="error", message=f"The worker crashed with {name}.")
    return WorkerFailure(kind="error", message=f"The worker exited with code {code}.")


class Worker:
    """One worker or server process, which answers one request at a time."""

    def __init__(
        self,
        name: str,
        pid: int,
        channel: socket.socket,
        log: PrintedText,
        stop: threading.Event,
        reap: Callable[[], int | None],
    ) -> None:
        self.name = name
        self.pid = pid
        self.log = log
        self._connection = Connection(channel.detach())
        self._stop = stop
        self._reap = reap
        self._asking = threading.RLock()
        self.closed = False
        self.failed = False
        self.doing = ""  # the worker's name and phase, while a request is open
        self.hold: Hold | None = None

    @property
    def waited_s(self) -> float:
        """The time for which the worker has been paused. It counts toward no timeout."""
        return self.hold.waited_s if self.hold else 0.0

    def alive(self) -> bool:
        try:
            return not self.closed and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def ask(
        self,
        request: Request | None,
        reply: type[T] | Any,
        timeout_s: float,
        phase: str = "",
        descriptors: Sequence[int] = (),
    ) -> T:
        """Send a request, if there is one, and return the reply, validated as the type `reply`.

        Raises `WorkerError` if the worker reports a failure, dies, times out or sends a damaged reply.
        """
        with self._asking, ExitStack() as afterwards:
            afterwards.callback(setattr, self, "doing", "")
            self.doing = self._label(phase)
            if request is not None and self.doing and not isinstance(request, (Fork, Reap)):
                debug_log.log.debug("Asking process %d for %s (%s)", self.pid, type(request).__name__, self.doing)
            if self.hold and not self.closed and not is_timed(request):
                afterwards.enter_context(self.hold.working())
            deadline = self._unpaused_clock() + timeout_s
            try:
                self._send(request, descriptors)
                while self._wait(deadline):
                    kind, body = json.loads(self._connection.recv_bytes())
                    if kind == "reply":
                        answer = adapter(reply).validate_python(body)
                        if isinstance(answer, Measurement):  # the baseline that it is compared with is masked too
                            answer = masked(answer)
                        return cast(T, answer)
                    if kind == "refusal":
                        raise self._error(adapter(WorkerFailure).validate_python(body), phase, _POLL_S / 2)
                    if kind == "gpu" and self.hold:
                        self.hold.switch(adapter(GpuUse).validate_python(body))
                        self._connection.send(Proceed(waited_s=self.waited_s))
                        continue
                    phase = str(body)  # any other message names the phase that the worker enters
                    self.doing = self._label(phase)
                self.close()
                worker_failure = WorkerFailure(kind="error", message=f"Timed out after {timeout_s:g} s.")
            except (EOFError, OSError):
                worker_failure = _failure_from_exit_code(self.close(kill=False))
            except ValueError as error:
                self.close()
                worker_failure = WorkerFailure(
                    kind="error", message=f"The worker's reply is damaged: {str(error)[:300]}"
                )
            raise self._error(worker_failure, phase, 1.0)

    def _unpaused_clock(self) -> float:
        """Return the time on a clock that stands still while the worker is paused."""
        return time.monotonic() - self.waited_s

    def _label(self, phase: str) -> str:
        """Return the worker's name and the phase, joined for a message."""
        return ", ".join(filter(None, (self.name, phase)))

    def _send(self, request: Request | None, descriptors: Sequence[int]) -> None:
        if request is not None:
            self._connection.send(request)
        if descriptors:
            with socket.socket(fileno=os.dup(self._connection.fileno())) as carrier:
                socket.send_fds(carrier, [b"."], descriptors)

    def _poll(self) -> bool:
        """Wait briefly for a message, and return whether one came. Meanwhile, pause the worker if others need that."""
        if not self.hold:
            return self._connection.poll(_POLL_S)
        for _ in range(round(_POLL_S / _GIVE_WAY_S)):
            self.hold.give_way()
            if self._connection.poll(_GIVE_WAY_S):
                return True
        return False

    def _wait(self, deadline: float) -> bool:
        """Wait for a message, and return whether one came by the deadline. Raises `EOFError` if the worker died."""
        while True:
            if self._stop.is_set():
                raise Cancelled
            if self._poll():
                return True
            if not self.alive() and not self._connection.poll():  # a child process may hold the socket open
                raise EOFError
            if self._unpaused_clock() > deadline:
                return False

    def _error(self, worker_failure: WorkerFailure, phase: str, wait_s: float) -> WorkerError:
        """Mark the worker as failed and return the error to raise, or raise `Cancelled` if the run is stopping."""
        if self._stop.is_set():
            raise Cancelled
        self.failed = True
        debug_log.log.debug("Process %d (%s) failed: %s", self.pid, self._label(phase), worker_failure.message)
        return WorkerError(worker_failure, self._label(phase), self.log.text(wait_s))

    def kill(self) -> None:
        """Kill the worker.

        This is safe while another thread waits for a reply, whose request then fails.
        """
        if not self.closed:
            kill_worker(self.pid)

    def close(self, kill: bool = True) -> int | None:
        """Stop the worker and all processes that it started, and return its exit code."""
        if self.closed:
            return None
        if kill:
            self.kill()
        # Releasing a GPU takes a while. Waiting here keeps the server free for others.
        deadline = time.monotonic() + 2
        while self.alive() and time.monotonic() < deadline and not self._stop.is_set():
            time.sleep(0.005)
        self.closed = True
        self._connection.close()
        return self._reap()

    def hang_up(self) -> None:
        """Close the socket. A server then kills its workers and exits, and a paused script goes on."""
        self.closed = True
        self._connection.close()

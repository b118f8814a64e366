"""Runs a command a second time, so that it pauses at each region that is to be checked.

A region is an outermost compiled callable. It may have compiled several times in the first run. The script pauses at a
call of the version that was used most.
"""

import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from compile_gate.engine.commands.printed import Printed
from compile_gate.engine.commands.runs import Runs
from compile_gate.engine.workers.process import Cancelled, Worker, WorkerError
from compile_gate.engine.workspace import Workspace
from compile_gate.schema.cases import CommandSpec
from compile_gate.schema.commands import CommandEnded, Paused, RegionToReplay, ReplayRequest
from compile_gate.schema.measurement import Environment
from compile_gate.schema.trees import Tree
from compile_gate.text.wording import quote

_POLL_S = 0.05
_MAX_FOLDER_LENGTH = 70  # the whole path of a socket may have only about 100 bytes


@dataclass(frozen=True)
class Pause:
    """The processes that wait at one region, by rank. If it cannot be replayed, `problem` says why."""

    region: RegionToReplay
    workers: list[Worker]
    environment: Environment | None
    problem: str = ""

    def resume(self) -> None:
        """Let the script go on, which its processes do once their sockets are closed."""
        for worker in self.workers:
            worker.hang_up()


class _CommandLog:
    """What the command printed, in the form of a worker's log."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def text(self, wait_s: float = 0.0) -> str:
        return Printed(self._folder).log()


class ReplayRun:
    """A running command, whose processes connect to `listener` when they reach a region."""

    def __init__(
        self, workspace: Workspace, listener: socket.socket, launcher: Worker, ended: Future[CommandEnded], folder: Path
    ) -> None:
        self._workspace = workspace
        self._listener = listener
        self._launcher = launcher
        self._ended = ended
        self._folder = folder
        self._workers: list[Worker] = []
        self._waiting: dict[str, dict[int, tuple[Worker, Paused]]] = {}  # by region and rank

    def _accept(self) -> tuple[Worker, Paused] | None:
        """Return the next process that pauses, or None if none does within a moment."""
        try:
            connection, _ = self._listener.accept()
        except TimeoutError:
            return None
        log = _CommandLog(self._folder)
        # The launcher's pid stands in until the process has sent its own.
        worker = Worker("replay", self._launcher.pid, connection, log, self._workspace.stop, reap=lambda: None)
        self._workers.append(worker)
        paused: Paused = worker.ask(None, Paused, self._workspace.project.config.timeout / 1e6)
        worker.pid = paused.pid
        return worker, paused

    def _pop_pause(self, region: RegionToReplay, problem: str = "") -> Pause:
        """Remove the processes that wait at a region from the waiting ones, and return them as a `Pause`."""
        by_rank = self._waiting.pop(region.name)
        workers, replies = zip(*(by_rank[rank] for rank in sorted(by_rank)), strict=True)
        problem = problem or next((reply.problem for reply in replies if reply.problem), "")
        return Pause(region, list(workers), replies[0].environment, problem)

    def next_pause(self, wanted: Mapping[str, RegionToReplay]) -> Pause | None:
        """Wait until all ranks have reached one of the `wanted` regions. Return None if the command ends first."""
        last_arrival = time.monotonic()
        while not self._ended.done():
            if self._workspace.stop.is_set():
                raise Cancelled
            try:
                arrival = self._accept()
            except WorkerError:  # the process died as it connected
                continue
            if arrival is None:
                is_stuck = time.monotonic() - last_arrival > self._workspace.project.config.hang_timeout / 1e6
                if self._waiting and is_stuck:
                    return self._pop_pause(
                        wanted[next(iter(self._waiting))], "Its ranks do not reach it at the same time."
                    )
                continue
            last_arrival = time.monotonic()
            worker, paused = arrival
            if paused.region not in wanted or paused.rank in self._waiting.get(paused.region, {}):
                worker.hang_up()  # another process, such as one of a pool, got there first
                continue
            by_rank = self._waiting.setdefault(paused.region, {})
            by_rank[paused.rank] = arrival
            if len(by_rank) == len(wanted[paused.region].ranks):
                return self._pop_pause(wanted[paused.region])
        return None

    def failure(self) -> str:
        """Return how the command failed, or an empty string if it has not.

        A server's client may give up while the server is paused, even with exit code 0. That counts as a failure too,
        so that a fresh run is started for the remaining regions.
        """
        if not self._ended.done():
            return ""
        try:
            ended = self._ended.result()
        except WorkerError as error:
            return str(error)
        exception = Printed(self._folder).exception()
        why = f": {quote(exception)}" if exception else "."
        if ended.code:
            return f"It exited with code {ended.code}{why}"
        if ended.server and ended.server.client_code:
            return f"Its client exited with code {ended.server.client_code}{why}"
        if ended.server and self._workers:
            return "Its client ended."
        return ""

    def hang_up(self) -> None:
        for worker in self._workers:
            worker.hang_up()


@contextmanager
def started(
    workspace: Workspace, runs: Runs, command: CommandSpec, tree: Tree, regions: Mapping[str, RegionToReplay]
) -> Iterator[ReplayRun]:
    """Start the command, and kill it when the block ends."""
    home = workspace.scratch if len(bytes(workspace.scratch)) <= _MAX_FOLDER_LENGTH else "/tmp"
    with ExitStack() as stack:
        socket_folder = stack.enter_context(tempfile.TemporaryDirectory(dir=home))
        address = f"{socket_folder}/socket"
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen()
        listener.settimeout(_POLL_S)
        replay = ReplayRequest(address=address, regions=tuple(regions.values()))
        request = runs.replay_request(command, tree, replay)
        launcher = stack.enter_context(runs.launcher("replay"))
        thread = ThreadPoolExecutor(1)
        timeout_s = runs.timeout_s * (1 + len(regions))  # one timeout for the script, and one for each pause
        ended: Future[CommandEnded] = thread.submit(launcher.ask, request, CommandEnded, timeout_s)
        run = ReplayRun(workspace, listener, launcher, ended, Path(request.folder))
        try:
            yield run
        finally:
            launcher.kill()
            thread.shutdown()  # its request fails, and the launcher's server then kills the command's processes
            run.hang_up()

"""Starts workers quickly, by forking them from servers.

One server imports torch. For each suite, a fork of that server imports the suite, and workers fork from there.
"""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from compile_gate.engine.workers.process import Cancelled, Log, Worker, WorkerError
from compile_gate.errors import GateError
from compile_gate.schema.protocol import Fork, Load, Loaded, Reap, Serve
from compile_gate.system import debug_log

# The first server's startup code. It loads compile_gate by its path, so that packages installed next to it do not
# shadow the user's.
_BOOT = """
import importlib.util, sys
package, numpy_site = sys.argv[1:3]
sys.path[:] = [entry for entry in sys.path if entry]
if not importlib.util.find_spec("numpy"):
    sys.path.append(numpy_site)
spec = importlib.util.spec_from_file_location("compile_gate", package + "/__init__.py")
sys.modules["compile_gate"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["compile_gate"])
from compile_gate.worker.server import main
main(sys.argv[3:])
"""
_PRIVATE_PREFIXES = (
    *("GITHUB_TOKEN", "GH_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN", "ACTIONS_", "INPUT_"),
    *("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STATE", "GITHUB_STEP_SUMMARY"),
)
_SERVER_TIMEOUT_S = 300
_MAX_IDLE_SUITES = 6
_SuiteKey = tuple[str, str]


def without_secrets() -> dict[str, str]:
    """Return the environment variables for the user's code, without GitHub's tokens, inputs and output files."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_PRIVATE_PREFIXES)}


def server_environment(cache: Path, device: str) -> dict[str, str]:
    """Return the environment variables for the first server, which all workers inherit."""
    inherited = without_secrets()
    defaults = {"PYTHONHASHSEED": "0"}  # sets keep their order from build to build
    if "OMP_WAIT_POLICY" not in inherited:
        # By default, OpenMP's idle threads spin for 8 ms. That runs into the other worker's timing block, and takes a
        # core that their own main thread is waiting for.
        defaults["GOMP_SPINCOUNT"] = "10000"
    environment = {
        **defaults,
        **inherited,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",  # the encoding that workers' logs are read in
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # any other check for CUDA makes forking unsafe
        "TEARDOWN_CUPTI": "0",  # with CUDA graphs, the profiler cannot restart once CUPTI is torn down
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "TRITON_CACHE_DIR": str(cache / "triton"),
    }
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


class Launcher:
    """Owns the servers, and starts workers from them."""

    def __init__(self, scratch: Path, cache: Path, device: str, import_timeout_s: float, stop: threading.Event) -> None:
        self._stop = stop
        self._import_timeout_s = import_timeout_s
        self._lock = threading.RLock()
        self._loading: dict[_SuiteKey, threading.Lock] = defaultdict(threading.Lock)
        self._suites: dict[_SuiteKey, Worker | None] = {}
        self._users: Counter[_SuiteKey] = Counter()
        self._workers: list[Worker] = []
        self._forks: bool | None = None
        environment = server_environment(cache, device)
        self._workers_log: TextIO | None = None
        if not debug_log.log.disabled:  # the file is opened now, because the server deletes the folder as it ends
            self._workers_log = (scratch / "debug.log").open("w+", encoding="utf-8", errors="replace")
            environment[debug_log.FILE_VARIABLE] = self._workers_log.name
        gate_socket, server_socket = socket.socketpair()
        log = Log()
        numpy = importlib.util.find_spec("numpy")
        numpy_site = ""
        if numpy and numpy.origin:
            numpy_site = str(Path(numpy.origin).parents[1])
        arguments = [Path(__file__).parents[2], numpy_site, "server", server_socket.fileno(), scratch]
        with server_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log.sink,
                stderr=log.sink,
                env=environment,
                pass_fds=[server_socket.fileno()],
                start_new_session=True,
            )
        os.close(log.sink)
        self._server = Worker("importing torch", self._process.pid, gate_socket, log, stop, self._process.poll)

    def _ready(self) -> bool:
        """Wait until the first server has imported torch, and return whether it is safe to fork."""
        with self._lock:
            if self._forks is None:
                try:
                    self._forks = bool(self._server.ask(None, bool, _SERVER_TIMEOUT_S))
                except WorkerError as error:
                    last = error.log.strip().rpartition("\n")[2]
                    raise GateError(f"torch cannot be imported by {sys.executable}: {last or error}") from None
            return self._forks

    def _fork(self, server: Worker, name: str, suite: _SuiteKey | None = None, gpu: str = "") -> Worker:
        """Have `server` start a worker, by forking if that is safe and otherwise as a new process."""
        spawn = not self._ready()
        gate_socket, worker_socket = socket.socketpair()
        log = Log()
        try:
            pid: int = server.ask(
                Fork(spawn=spawn, gpu=gpu), int, _SERVER_TIMEOUT_S, descriptors=(worker_socket.fileno(), log.sink)
            )
        finally:
            worker_socket.close()
            os.close(log.sink)

        def reap() -> int | None:
            try:
                with suppress(WorkerError, Cancelled):
                    return int(server.ask(Reap(pid=pid), int, _SERVER_TIMEOUT_S))
                return None
            finally:
                if suite:
                    self._leave(suite)

        return Worker(name, pid, gate_socket, log, self._stop, reap)

    def _leave(self, suite: _SuiteKey) -> None:
        """Count one worker less for this suite. A suite's server may be closed once it has none."""
        with self._lock:
            self._users[suite] -= 1

    def bare(self, name: str) -> Worker:
        """Start a worker that has imported none of the user's code."""
        return self._fork(self._server, name)

    def _import_suite(self, worker: Worker, request: Load) -> Loaded:
        """Import the suite in a bare worker, and close the worker if that fails."""
        try:
            return worker.ask(request, Loaded, self._import_timeout_s, f"importing {request.suite_file}")
        except BaseException:
            worker.close()
            raise

    def load(self, request: Load) -> Loaded:
        """Import a suite, and keep the process as the server of its workers if it is safe to fork."""
        if request.commands:
            return Loaded(cases=request.commands)
        worker = self.bare("")
        loaded = self._import_suite(worker, request)
        serves = self._ready() and worker.ask(Serve(), bool, self._import_timeout_s)
        if not serves:
            worker.close()
        with self._lock:
            idle = [key for key, server in self._suites.items() if server and not self._users[key]]
            retired = [self._suites.pop(key) for key in idle[_MAX_IDLE_SUITES - 1 :]]
            self._suites[request.tree.root, request.suite_file] = worker if serves else None
        for server in filter(None, retired):
            server.close()
        return loaded

    def start(
        self, request: Load, name: str, gpu: str = "", on_fork: Callable[[Worker], None] = lambda worker: None
    ) -> Worker:
        """Start a fresh worker that has imported the suite. If a `gpu` is given by its uuid, it sees no other.

        `on_fork` is called before the worker gets its first request.
        """
        key = (request.tree.root, request.suite_file)
        with self._lock:
            self._users[key] += 1
            loading = self._loading[key]
        try:
            with loading:
                server = self._suites.get(key)
                if key not in self._suites or (server and not server.alive()):
                    self.load(request)
            server = self._suites[key]
            if server:
                worker = self._fork(server, name, key, gpu)
                on_fork(worker)
            else:  # it is not safe to fork after importing this suite, so each worker imports it itself
                worker = self._fork(self._server, name, gpu=gpu)
                on_fork(worker)
                self._import_suite(worker, request)
        except BaseException:
            self._leave(key)
            raise
        with self._lock:
            still_open = [other for other in self._workers if not other.closed]
            self._workers = [*still_open, worker]
        return worker

    def pids(self) -> list[int]:
        """Return the process ids of the live workers that build cases."""
        return [worker.pid for worker in self._workers if not worker.closed]

    def close(self) -> None:
        """Shut down all servers, which kills their workers."""
        self._server.hang_up()
        has_started = self._forks is not None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5 if has_started else 0)
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for server in filter(None, self._suites.values()):
            server.hang_up()
        if self._workers_log:
            with self._workers_log as file:
                debug_log.log.debug("The workers' log:\n%s", file.read().rstrip() or "It is empty.")
            self._workers_log = None

"""The launcher of a command. The command is a child of this worker, so that it ends when the worker is killed."""

import dataclasses
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from compile_gate.errors import GateError
from compile_gate.schema.commands import CLIENT_FOLDER, CommandEnded, RunCommand
from compile_gate.schema.measurement import Missing
from compile_gate.schema.variants import RandomNumbers
from compile_gate.system import debug_log
from compile_gate.text.wording import quote
from compile_gate.torch_compat import hooks
from compile_gate.worker.commands import pytest_log, serving
from compile_gate.worker.commands.readiness import Readiness

_POLL_S = 0.05
_OTHER_RANKS_S = 20.0  # how long the other ranks get to reach the call limit, once one has


def _environment(request: RunCommand, folder: Path) -> dict[str, str]:
    """Return the command's environment, with the folder of our `sitecustomize.py` first on PYTHONPATH."""

    def prepended(name: str, first: Path) -> str:
        return os.pathsep.join(filter(None, (str(first), os.environ.get(name))))

    environment = {
        **os.environ,
        "PYTHONPATH": prepended("PYTHONPATH", folder),
        "PATH": prepended("PATH", Path(sys.executable).parent),  # for the gate's own `python` and `torchrun`
        **request.variables,
    }
    environment.pop("COMPILE_GATE_TEST", None)  # the gate may itself run in a test
    if request.server:  # Python would hold the `ready` line back, since it prints to a file
        environment["PYTHONUNBUFFERED"] = "1"
    return environment


def _failed_hooks(folder: Path) -> tuple[Missing, ...]:
    """Return the checks of the hooks that `sitecustomize.py` could not install in the command's processes."""
    missing = []
    for file in sorted(folder.glob("*.failed")):
        torch_version, _, error = file.read_text(encoding="utf-8").partition("\n")
        reason = hooks.reason_for(file.stem, torch_version, error)
        debug_log.log.debug("A command went on although %s.", reason)
        missing += hooks.missing_for(file.stem, reason)
    return tuple(missing)


class _CallLimit:
    """Tells whether the command's processes have made the number of `calls`.

    A process that has made them saves its report and waits. The other ranks get some time to reach the same call.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._deadline = math.inf
        self.was_reached = False

    def is_reached(self) -> bool:
        stopped = {file.stem for file in self._folder.glob("*.stopped")}
        if stopped:
            self._deadline = min(self._deadline, time.monotonic() + _OTHER_RANKS_S)
            counting = {file.stem for file in self._folder.glob("*.counting")}
            self.was_reached = stopped >= counting or time.monotonic() > self._deadline
        return self.was_reached


def _wait(process: serving.Process, limit: _CallLimit) -> int:
    """Wait for the command, and return its exit code, or 0 once its processes have made enough calls."""
    while not limit.is_reached():
        with suppress(subprocess.TimeoutExpired):
            return process.wait(_POLL_S)
    return 0


def _start(request: RunCommand, words: Sequence[str], folder: Path, *, is_client: bool = False) -> serving.Process:
    """Start the command or its client. Its settings, its `sitecustomize.py` and its output go into `folder`."""
    here = Path(__file__).parent
    settings = {
        "package": str(here.parents[1]),
        "tree": dataclasses.asdict(request.tree),
        "eager": not request.variant.compiled,
        "aligned": request.variant.random_numbers is RandomNumbers.ALIGNED,
        "device": request.device,
        "seeded": request.seeded,
        "cold": request.cold,
        "explaining": request.explaining,
        "calls": request.calls,
        "replay": request.replay and dataclasses.asdict(request.replay),
        "ready": request.server and request.server.ready,
        "is_client": is_client,
    }
    folder.mkdir(exist_ok=True)
    (folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
    shutil.copy(here / "sitecustomize.py", folder)
    environment = _environment(request, folder)
    with (folder / "stdout").open("ab") as stdout, (folder / "stderr").open("ab") as stderr:
        try:
            return subprocess.Popen(words, cwd=request.tree.root, env=environment, stdout=stdout, stderr=stderr)
        except OSError as error:
            raise GateError(f"{quote(words[0])} cannot be run: {error.strerror}.") from None


def run(request: RunCommand) -> CommandEnded:
    """Run the command to its end, or a server to the end of its client, and return how it ended.

    Its output, and a report from each process that compiled, are left in the request's folder.
    """
    folder = Path(request.folder)
    process = _start(request, request.run, folder)
    limit = _CallLimit(folder)
    server_ended = None
    if request.server:
        start_client = partial(_start, request, request.server.client, folder / CLIENT_FOLDER, is_client=True)
        readiness = Readiness(folder, request.server.ready)
        code, server_ended = serving.serve(process, request.server, readiness, start_client, limit.is_reached)
        # A server that is paused or stuck may ignore SIGTERM. It is killed along with the launcher instead.
        may_be_blocked = request.replay or limit.was_reached or server_ended.timed_out
        if not may_be_blocked:
            serving.stop(process)
    else:
        code = _wait(process, limit)
    return CommandEnded(
        code=code,
        ignored_the_stance=(folder / "ignored-the-stance").exists(),
        missing=_failed_hooks(folder),
        stopped=limit.was_reached,
        processes=len(list(folder.glob("*.seen"))),
        called_compile=(folder / "called-compile").exists(),
        server=server_ended,
        tests=pytest_log.read(folder, Path(request.tree.root)),
    )

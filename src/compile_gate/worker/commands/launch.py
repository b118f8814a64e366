"""The launcher of a command. The command is a child of this worker, so that it ends when the worker is killed."""

import dataclasses
import json
import math
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from compile_gate.errors import GateError
from compile_gate.schema.commands import CommandEnded, RunCommand
from compile_gate.schema.measurement import Missing
from compile_gate.schema.variants import RandomNumbers
from compile_gate.system import debug_log
from compile_gate.text.wording import quote
from compile_gate.torch_compat import hooks

_POLL_S, _OTHER_RANKS_S = 0.05, 20.0


def _environment(request: RunCommand) -> dict[str, str]:
    """Return the command's environment, with the folder of our `sitecustomize.py` first on PYTHONPATH."""

    def before(name: str, folder: object) -> dict[str, str]:
        return {name: os.pathsep.join(filter(None, (str(folder), os.environ.get(name))))}

    return {
        **{name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},  # it names regions
        **before("PYTHONPATH", request.folder),
        **before("PATH", Path(sys.executable).parent),  # use the `python` and `torchrun` of the gate's environment
        **request.variables,
    }


def _failed_hooks(folder: Path) -> tuple[Missing, ...]:
    """Return the checks of the hooks that `sitecustomize.py` could not install in the command's processes."""
    missing = []
    for file in sorted(folder.glob("*.failed")):
        torch_version, _, error = file.read_text(encoding="utf-8").partition("\n")
        reason = hooks.reason_for(file.stem, torch_version, error)
        debug_log.log.debug("A command went on although %s.", reason)
        missing += hooks.missing_for(file.stem, reason)
    return tuple(missing)


def _wait(process: subprocess.Popen[bytes], folder: Path) -> int | None:
    """Wait for the command, and return its exit code, or None once its processes have made enough calls.

    A process that has made them saves its report and waits. The other ranks get some time to reach the same call.
    """
    deadline = math.inf
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(_POLL_S)
        stopped = {file.stem for file in folder.glob("*.stopped")}
        if stopped and stopped >= {file.stem for file in folder.glob("*.counting")}:
            return None
        if stopped:
            deadline = min(deadline, time.monotonic() + _OTHER_RANKS_S)
    return None


def run(request: RunCommand) -> CommandEnded:
    """Run the command to its end, and return how it ended.

    Its output, and a report from each process that compiled, are left in the request's folder.
    """
    folder, here = Path(request.folder), Path(__file__).parent
    settings = {
        "package": str(here.parents[1]),
        "tree": dataclasses.asdict(request.tree),
        "eager": not request.variant.compiled,
        "aligned": request.variant.random_numbers is RandomNumbers.ALIGNED,
        **{name: getattr(request, name) for name in ("device", "seeded", "cold", "explaining", "calls")},
        "replay": request.replay and dataclasses.asdict(request.replay),
    }
    (folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
    shutil.copy(here / "sitecustomize.py", folder)
    with (folder / "stdout").open("ab") as stdout, (folder / "stderr").open("ab") as stderr:
        try:
            process = subprocess.Popen(
                request.run, cwd=request.tree.root, env=_environment(request), stdout=stdout, stderr=stderr
            )
        except OSError as error:
            raise GateError(f"{quote(request.run[0])} cannot be run: {error.strerror}.") from None
    code = _wait(process, folder)
    return CommandEnded(
        code=code or 0,
        ignored_the_stance=(folder / "ignored-the-stance").exists(),
        missing=_failed_hooks(folder),
        stopped=code is None,
        processes=len(list(folder.glob("*.seen"))),
        called_compile=(folder / "called-compile").exists(),
    )

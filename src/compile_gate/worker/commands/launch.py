"""The launcher of a command. The command is a child of this worker, so that it ends when the worker is killed."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from compile_gate.errors import GateError
from compile_gate.schema.commands import CommandEnded, RunCommand
from compile_gate.schema.measurement import Missing
from compile_gate.schema.variants import RandomNumbers
from compile_gate.system import debug_log
from compile_gate.text.wording import quote
from compile_gate.torch_compat import hooks


def _environment(request: RunCommand) -> dict[str, str]:
    """Return the command's environment, with the folder of our `sitecustomize.py` first on PYTHONPATH."""

    def before(name: str, folder: object) -> dict[str, str]:
        return {name: os.pathsep.join(filter(None, (str(folder), os.environ.get(name))))}

    return {
        **os.environ,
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
        **{name: getattr(request, name) for name in ("device", "seeded", "cold", "explaining")},
    }
    (folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")
    shutil.copy(here / "sitecustomize.py", folder)
    with (folder / "stdout").open("ab") as stdout, (folder / "stderr").open("ab") as stderr:
        try:
            code = subprocess.call(
                request.run, cwd=request.tree.root, env=_environment(request), stdout=stdout, stderr=stderr
            )
        except OSError as error:
            raise GateError(f"{quote(request.run[0])} cannot be run: {error.strerror}.") from None
    ignored_the_stance = (folder / "ignored-the-stance").exists()
    return CommandEnded(code=code, ignored_the_stance=ignored_the_stance, missing=_failed_hooks(folder))

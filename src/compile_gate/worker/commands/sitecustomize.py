"""The startup hook that Python runs in each of a command's processes, from a copy on the command's PYTHONPATH.

It imports neither torch nor the observers until the process first compiles, so that other processes pay nothing.
"""

import atexit
import functools
import importlib.machinery
import importlib.util
import json
import os
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

_FOLDER = Path(__file__).parent
_SETTINGS = json.loads((_FOLDER / "settings.json").read_text(encoding="utf-8"))
_AT_START = frozenset(sys.modules) - {"__main__"}
_RANK = int(rank) if (rank := os.environ.get("RANK", "")).isdigit() else None
_attached: list[Any] = []
Actions = dict[str, list[Callable[[Any], object]]]  # callbacks, by the name of the module that they receive


def _import_gate_module(name: str) -> Any:
    """Import and return the gate's module `name`.

    The gate is loaded by its path, so that the packages installed beside it cannot shadow the user's.
    """
    if "compile_gate" not in sys.modules:
        spec = importlib.util.spec_from_file_location("compile_gate", Path(_SETTINGS["package"], "__init__.py"))
        assert spec and spec.loader
        sys.modules["compile_gate"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["compile_gate"])
    return importlib.import_module(f"compile_gate.{name}")


class _AfterImport:
    """An import finder that finds nothing itself, but runs actions on a module once it has been imported."""

    def __init__(self, actions: Actions) -> None:
        self._actions, self._finding = actions, set[str]()

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self._actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    for action in self._actions[name]:
                        action(module)

            spec.loader.exec_module = exec_module
        found: importlib.machinery.ModuleSpec | None = spec
        return found


def _attach_at_first_call(module: Any, name: str) -> None:
    """Wrap the function `name` of `module`, so that its first call attaches the observers."""
    original = getattr(module, name)

    @functools.wraps(original)
    def first(*args: Any, **kwargs: Any) -> Any:
        if _attached:
            return original(*args, **kwargs)
        _attached.append(None)
        # This file stays if the process is killed, or if the observers do not work with its torch.
        (unfinished := _FOLDER / f"{os.getpid()}.unfinished").touch()
        try:
            _attached[0] = _import_gate_module("worker.commands.process").Observed(
                _SETTINGS, unfinished, _RANK, _AT_START
            )
        except Exception as error:
            unfinished.write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
        return getattr(module, name)(*args, **kwargs)

    setattr(module, name, first)


def _finish() -> None:
    """Save this process's report, if the observers are attached."""
    if _attached and _attached[0]:
        _attached[0].save()


def _detach_after_fork() -> None:
    """Detach the parent's observers in a forked child, which reports only what it compiles itself."""
    if observed := _attached and _attached.pop():
        observed.detach()


def _finish_at_every_exit() -> None:
    """Arrange to save the report at a normal exit and at `os._exit`.

    The children of `multiprocessing` leave through `os._exit`, which skips `atexit`.
    """
    leave = os._exit

    def finish_and_leave(status: int) -> None:
        try:
            _finish()
        finally:
            leave(status)

    atexit.register(_finish)
    os._exit = finish_and_leave  # type: ignore[assignment]
    os.register_at_fork(after_in_child=_detach_after_fork)


def _redirect_rank_output(rank: int) -> None:
    """Redirect this rank's stdout and stderr to files of its own, unless the command has redirected them.

    The lines of several ranks would otherwise interleave differently in every run.
    """
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), (_FOLDER / name).stat()):
                with (_FOLDER / f"{name}.{rank}").open("ab") as own:
                    os.dup2(own.fileno(), descriptor)


def _import_from_the_base_revision() -> None:
    """Redirect imports from the working tree to the base revision's checkout."""
    _import_gate_module("worker.redirect").enter(_import_gate_module("schema.trees").Tree(**_SETTINGS["tree"]))
    for name in [name for name in sys.modules if name.partition(".")[0] == "compile_gate"]:
        del sys.modules[name]  # pytest warns of a plugin that was imported before it


def _run_user_sitecustomize() -> None:
    """Import the user's own `sitecustomize`, which this file shadows, if there is one."""
    this_module = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", this_module)


def _load_entry_points() -> Any:
    """Load `torch_compat/entry_points.py` by its path, without importing the gate or torch."""
    spec = importlib.util.spec_from_file_location("entry_points", _SETTINGS["entry_points"])
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _note_compiled_code() -> None:
    """Leave a marker file which says that compiled code ran despite the `force_eager` stance."""
    (_FOLDER / "ignored-the-stance").touch()


def _actions() -> Actions:
    """Return the actions to run after torch's modules are imported: force eager, or attach the observers."""
    entry_points = _load_entry_points()
    actions: Actions = defaultdict(list)
    if _SETTINGS["eager"]:
        actions[entry_points.STANCE].append(lambda module: module.set_stance("force_eager"))
        actions[entry_points.STANCE].append(lambda module: entry_points.lock_stance(module, setattr))
        for name in entry_points.IGNORING_THE_STANCE:
            actions[name].append(lambda module: entry_points.report_compiled_runs(module, setattr, _note_compiled_code))
    else:
        for name, function in entry_points.COMPILED_CODE.items():
            actions[name].append(functools.partial(_attach_at_first_call, name=function))
    actions[entry_points.PRECOMPILE].append(lambda module: entry_points.ignore_precompiled_frames(module, setattr))
    return actions


def _set_up() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != str(_FOLDER)]
    if _RANK is not None:
        _redirect_rank_output(_RANK)
    if _SETTINGS["tree"]["instead_of"]:
        _import_from_the_base_revision()
    actions = _actions()
    if _SETTINGS["seeded"]:
        random.seed(seed := _RANK or 0)
        actions["torch"].append(lambda module: module.manual_seed(seed))
        actions["numpy.random"].append(lambda module: module.seed(seed))
    sys.meta_path.insert(0, _AfterImport(actions))
    _finish_at_every_exit()
    _run_user_sitecustomize()


if __name__ == "sitecustomize":
    _set_up()

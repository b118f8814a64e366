"""Python runs this at the start of each of a command's processes, from a copy on its PYTHONPATH.

It imports neither torch nor the gate until the process first compiles, so that other processes pay nothing.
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
Actions = dict[str, list[Callable[[Any], object]]]  # by the name of the module that they are given


def _from_the_gate(name: str) -> Any:
    """It is loaded by its path, so that nothing that lies beside it shadows the user's packages."""
    if "compile_gate" not in sys.modules:
        spec = importlib.util.spec_from_file_location("compile_gate", Path(_SETTINGS["package"], "__init__.py"))
        assert spec and spec.loader
        sys.modules["compile_gate"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["compile_gate"])
    return importlib.import_module(f"compile_gate.{name}")


class _AfterImport:
    """A finder that finds nothing itself. It runs actions once a module has been imported."""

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
    original = getattr(module, name)

    @functools.wraps(original)
    def first(*args: Any, **kwargs: Any) -> Any:
        if _attached:
            return original(*args, **kwargs)
        _attached.append(None)
        # This file stays if the process is killed, or if the observers do not work with its torch.
        (unfinished := _FOLDER / f"{os.getpid()}.unfinished").touch()
        try:
            _attached[0] = _from_the_gate("worker.commands.process").Observed(_SETTINGS, unfinished, _RANK, _AT_START)
        except Exception as error:
            unfinished.write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
        return getattr(module, name)(*args, **kwargs)

    setattr(module, name, first)


def _finish() -> None:
    if _attached and _attached[0]:
        _attached[0].save()


def _start_afresh() -> None:
    """In a forked child, which reports only what it compiles itself."""
    if observed := _attached and _attached.pop():
        observed.detach()


def _finish_at_every_exit() -> None:
    """The children of `multiprocessing` leave through `os._exit`, which skips `atexit`."""
    leave = os._exit

    def finish_and_leave(status: int) -> None:
        try:
            _finish()
        finally:
            leave(status)

    atexit.register(_finish)
    os._exit = finish_and_leave  # type: ignore[assignment]
    os.register_at_fork(after_in_child=_start_afresh)


def _print_apart(rank: int) -> None:
    """The lines of several ranks would otherwise come in another order in every run."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), (_FOLDER / name).stat()):
                with (_FOLDER / f"{name}.{rank}").open("ab") as own:
                    os.dup2(own.fileno(), descriptor)


def _import_from_the_base_revision() -> None:
    _from_the_gate("worker.redirect").enter(_from_the_gate("schema.trees").Tree(**_SETTINGS["tree"]))
    for name in [name for name in sys.modules if name.partition(".")[0] == "compile_gate"]:
        del sys.modules[name]  # pytest warns of a plugin that was imported before it


def _run_the_users_own() -> None:
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", ours)


def _load_entry_points() -> Any:
    spec = importlib.util.spec_from_file_location("entry_points", _SETTINGS["entry_points"])
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _note_compiled_code() -> None:
    (_FOLDER / "ignored-the-stance").touch()


def _actions() -> Actions:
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
        _print_apart(_RANK)
    if _SETTINGS["tree"]["instead_of"]:
        _import_from_the_base_revision()
    actions = _actions()
    if _SETTINGS["seeded"]:
        random.seed(seed := _RANK or 0)
        actions["torch"].append(lambda module: module.manual_seed(seed))
        actions["numpy.random"].append(lambda module: module.seed(seed))
    sys.meta_path.insert(0, _AfterImport(actions))
    _finish_at_every_exit()
    _run_the_users_own()


if __name__ == "sitecustomize":
    _set_up()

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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

_FOLDER = Path(__file__).parent
_SETTINGS = json.loads((_FOLDER / "settings.json").read_text(encoding="utf-8"))
_AT_START = frozenset(sys.modules) - {"__main__"}  # the modules that were imported before the user's code ran
_RANK_TEXT = os.environ.get("RANK", "")
_RANK = int(_RANK_TEXT) if _RANK_TEXT.isdigit() else None
_TEST_VARIABLE = "COMPILE_GATE_TEST"  # tells the processes that a pytest test starts which test they belong to
# Empty until attaching is tried. It then holds the `Attachment`, or None while that is being made or if it failed.
_attached: list[Any] = []
# The pytest tests that have begun, outermost first, each with whether later tests may use its compiled code.
_tests = [(os.environ.get(_TEST_VARIABLE, ""), False)]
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
        self._actions = actions
        self._finding: set[str] = set()  # `find_spec` asks all finders again, this one included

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


def _attach() -> bool:
    """Attach the observers unless that has been tried, and return whether it was tried now."""
    if _attached:
        return False
    _attached.append(None)
    try:
        module = _import_gate_module("worker.commands.attachment")
        _attached[0] = module.Attachment(_SETTINGS, _FOLDER, _RANK, _AT_START, _tests)
    except Exception as error:  # the observers cannot be imported in this process
        (_FOLDER / f"{os.getpid()}.unfinished").write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
    return True


def _before_compiled_call(frame: FrameType) -> Callable[[], None]:
    """Pass a call of a compiled callable to the attachment, and return the function to run after that call."""
    _attach()
    if _attached[0] is None:
        return lambda: None
    after: Callable[[], None] = _attached[0].before_call(frame)
    return after


def _attachment() -> Any:
    """Return the attachment, or None if this process has none."""
    return _attached[0] if _attached else None


@contextmanager
def _in_test(test: str, is_shared: bool) -> Iterator[None]:
    """Count what is compiled in this block as that of one pytest test."""
    _tests.append((test, is_shared))
    os.environ[_TEST_VARIABLE] = test.replace("\0", "")
    if _attachment():
        _attachment().tests.begin(test, is_shared)
    try:
        yield
    finally:
        _tests.pop()
        os.environ[_TEST_VARIABLE] = _tests[-1][0].replace("\0", "")
        if _attachment():
            _attachment().tests.end()


def _release_fixture(fixture: str) -> None:
    if _attachment():
        _attachment().tests.release(fixture)


def _add_pytest_plugin(_: ModuleType) -> None:
    """Give each run of pytest the gate's plugin, unless that run is itself part of a test."""
    pytest_hooks = _load_by_path("worker/commands", "pytest_hooks")
    replay = _SETTINGS["replay"]
    only = [region["test"] for region in replay["regions"]] if replay else []

    def make_plugin() -> Any:
        if _tests[-1][0]:
            return None
        return pytest_hooks.Plugin(_FOLDER, _in_test, _release_fixture, only)

    pytest_hooks.add_to_every_run(make_plugin)


def _save_report() -> None:
    """Save this process's report, if the observers are attached."""
    if _attachment():
        _attachment().save()


def _detach_after_fork() -> None:
    """Detach the parent's observers in a forked child, which reports only what it compiles itself."""
    attachment = _attachment()
    _attached.clear()
    if attachment:
        attachment.detach()


def _save_report_at_every_exit() -> None:
    """Arrange to save the report at a normal exit and at `os._exit`.

    The children of `multiprocessing` leave through `os._exit`, which skips `atexit`.
    """
    real_exit = os._exit

    def save_and_exit(status: int) -> None:
        try:
            _save_report()
        finally:
            real_exit(status)

    atexit.register(_save_report)
    os._exit = save_and_exit  # type: ignore[assignment]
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
    redirect = _import_gate_module("worker.redirect")
    trees = _import_gate_module("schema.trees")
    redirect.enter(trees.Tree(**_SETTINGS["tree"]))
    for name in [name for name in sys.modules if name.partition(".")[0] == "compile_gate"]:
        del sys.modules[name]  # pytest warns of a plugin that was imported before it


def _run_user_sitecustomize() -> None:
    """Import the user's own `sitecustomize`, which this file shadows, if there is one."""
    this_module = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", this_module)


def _load_by_path(folder: str, name: str) -> Any:
    """Load one file of the gate, without importing the gate or torch."""
    spec = importlib.util.spec_from_file_location(name, Path(_SETTINGS["package"], folder, f"{name}.py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _install(hook: str, function: Callable[..., None], module: Any, **arguments: Any) -> bool:
    """Apply a function of `entry_points.py` to a module, and return whether that worked.

    If it raises, its changes are undone, and the file `HOOK.failed` tells the gate torch's version and the error.
    """
    undo = ExitStack()
    try:
        patches = _load_by_path("torch_compat", "patches")
        function(module, functools.partial(patches.replace, undo), **arguments)
    except Exception as error:
        undo.close()
        text = f"{sys.modules['torch'].__version__}\n{type(error).__name__}: {error}"
        (_FOLDER / f"{hook}.failed").write_text(text, encoding="utf-8")
        return False
    return True


@functools.cache
def _leave_marker(name: str) -> None:
    """Leave an empty file, whose name tells the gate what happened."""
    with suppress(OSError):  # a process may outlive the run, or belong to another user
        (_FOLDER / name).touch()


def _note_compiled_code() -> None:
    """Tell the gate that compiled code ran although the stance `force_eager` was set."""
    _leave_marker("ignored-the-stance")


def _actions() -> Actions:
    """Return the actions to run after torch's modules are imported: force eager, or attach the observers."""
    entry_points = _load_by_path("torch_compat", "entry_points")
    actions: Actions = defaultdict(list)

    def after_import(module: str, hook: str, function: Callable[..., None], **arguments: Any) -> None:
        actions[module].append(functools.partial(_install, hook, function, **arguments))

    def force_eager(dynamo: Any) -> None:
        stance = dynamo.set_stance("force_eager")
        if not _install("force_eager", entry_points.lock_stance, dynamo):
            stance.__exit__(None, None, None)

    def ignore_precompiled_frames(dynamo: Any) -> None:
        if not _install("precompiled_frames", entry_points.ignore_precompiled_frames, dynamo):
            _install("caches_off", entry_points.stop_precompiling, dynamo)

    if _SETTINGS["eager"]:
        actions[entry_points.DYNAMO].append(force_eager)
        for name in entry_points.IGNORING_THE_STANCE:
            after_import(name, "compiled_runs", entry_points.report_compiled_runs, report=_note_compiled_code)
    else:
        after_import(entry_points.DYNAMO, "first_compile", entry_points.before_compiling, attach=_attach)
        after_import(entry_points.PACKAGES, "packages", entry_points.before_loading_a_package, attach=_attach)
    if _SETTINGS["calls"] or not _SETTINGS["eager"]:
        on_compile = functools.partial(_leave_marker, "called-compile")
        after_import(
            entry_points.DYNAMO,
            "regions",
            entry_points.watch_calls,
            on_compile=on_compile,
            on_call=_before_compiled_call,
        )
        after_import(entry_points.PACKAGES, "packages", entry_points.watch_package_calls, on_call=_before_compiled_call)
    actions[entry_points.DYNAMO].append(ignore_precompiled_frames)
    actions["pytest"].append(_add_pytest_plugin)
    return actions


def _set_up() -> None:
    """Prepare this process as the settings say, and then run the user's own `sitecustomize`."""
    sys.path[:] = [entry for entry in sys.path if entry != str(_FOLDER)]
    _leave_marker(f"{os.getpid()}.seen")
    if _RANK is not None:
        _redirect_rank_output(_RANK)
    if _SETTINGS["tree"]["instead_of"]:
        _import_from_the_base_revision()
    actions: Actions = defaultdict(list)
    if not _SETTINGS["is_client"]:  # a server's client is only seeded
        actions = _actions()
    if _SETTINGS["seeded"]:
        seed = _RANK or 0
        random.seed(seed)
        actions["torch"].append(lambda module: module.manual_seed(seed))
        actions["numpy.random"].append(lambda module: module.seed(seed))
    sys.meta_path.insert(0, _AfterImport(actions))
    _save_report_at_every_exit()
    _run_user_sitecustomize()


if __name__ == "sitecustomize":
    _set_up()

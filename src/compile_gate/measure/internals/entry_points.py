"""The places in torch that the gate hooks in a command's processes, as soon as their modules are imported.

Those processes load this file by its path, so it imports neither torch nor the gate. Workers use it too.
"""

import functools
from collections.abc import Callable
from typing import Any

Patch = Callable[[Any, str, Any], None]  # `setattr`, or one that can be undone

# For each module, the function whose first call means that compiled code is about to run.
COMPILED_CODE = {"torch._dynamo.convert_frame": "_compile", "torch._inductor.package": "load_package"}
# The module with `set_stance`, which every use of torch.compile imports.
STANCE = "torch._dynamo"
# The module from which `caching_precompile` loads frames that an earlier process compiled.
PRECOMPILE = "torch._dynamo.package"
# For each module, the methods that run compiled code whatever the stance is. A build of torch may lack some.
IGNORING_THE_STANCE = {
    "torch": (
        "_C._aoti.AOTIModelPackageLoader.run",
        "_C._aoti.AOTIModelPackageLoader.boxed_run",
        "_C._aoti.AOTIModelContainerRunnerCpu.run",
        "_C._aoti.AOTIModelContainerRunnerCuda.run",
    ),
    "torch._inductor.output_code": ("CompiledFxGraph.__call__",),
    "torch._dynamo.aot_compile": ("AOTCompiledFunction.__call__",),
}


def lock_stance(dynamo: Any, patch: Patch) -> None:
    """Make every later `set_stance` do nothing, whether it is used as a function, a context or a decorator."""
    patch(dynamo.decorators, "_set_stance", lambda stance: stance)


def ignore_precompiled_frames(package: Any, patch: Patch) -> None:
    """Make `caching_precompile` find nothing, as on a first run. Only a real compile shows breaks and recompiles."""
    patch(package.DiskDynamoCache, "load", lambda *args, **kwargs: None)


def _reporting(method: Callable[..., Any], report: Callable[[], None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        report()
        return method(*args, **kwargs)

    return run


def report_compiled_runs(module: Any, patch: Patch, report: Callable[[], None]) -> None:
    """Call `report` whenever this module of `IGNORING_THE_STANCE` runs compiled code."""
    for path in IGNORING_THE_STANCE[module.__name__]:
        *parents, name = path.split(".")
        owner = module
        for parent in parents:
            owner = getattr(owner, parent, None)
        if owner is not None and hasattr(owner, name):
            patch(owner, name, _reporting(getattr(owner, name), report))

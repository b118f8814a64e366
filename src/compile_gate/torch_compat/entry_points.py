"""The places in torch that the gate hooks in a command's processes, as soon as their modules are imported.

Those processes load this file by its path, so it imports neither torch nor the gate. Workers use it too.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Patch = Callable[[Any, str, Any], None]  # `setattr`, or a version of it that can be undone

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
    _let_higher_order_operators_trace(dynamo.eval_frame, patch)


def _let_higher_order_operators_trace(eval_frame: Any, patch: Patch) -> None:
    """Let operators such as `cond` trace their functions under the stance `force_eager`, when gradients are on.

    In eager mode they call `torch.compile` with the backend "eager", to find the tensors that their functions close
    over. Without that, those tensors get no gradient, and the backward of `cond` raises.
    """
    callback_from_stance = eval_frame._callback_from_stance
    torch_folder = Path(eval_frame.__file__).parents[1]
    operator_sources = (str(torch_folder / "_higher_order_ops"), str(torch_folder / "nn/attention/flex_attention.py"))

    def choose_callback(callback: Any) -> Any:
        # Find the caller of the wrapper that `torch.compile` returned. On autograd's thread there may be none.
        frame = sys._getframe(1).f_back
        if callback is None or frame is None:
            return callback_from_stance(callback)
        caller = frame.f_code
        called_by_operator = caller.co_filename.startswith(operator_sources) and caller.co_name != "create_block_mask"
        if called_by_operator and sys.modules["torch"].is_grad_enabled():
            return callback
        return callback_from_stance(callback)

    patch(eval_frame, "_callback_from_stance", choose_callback)


def ignore_precompiled_frames(package: Any, patch: Patch) -> None:
    """Make `caching_precompile` find nothing, as on a first run. Only a real compile shows breaks and recompiles."""
    patch(package.DiskDynamoCache, "load", lambda *args, **kwargs: None)


def _wrap_with_report(method: Callable[..., Any], report: Callable[[], None]) -> Callable[..., Any]:
    """Wrap a method so that `report` is called before it."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        report()
        return method(*args, **kwargs)

    return run


def report_compiled_runs(module: Any, patch: Patch, report: Callable[[], None]) -> None:
    """Call `report` whenever this module, a key of `IGNORING_THE_STANCE`, runs compiled code."""
    for path in IGNORING_THE_STANCE[module.__name__]:
        *parents, name = path.split(".")
        owner = module
        for parent in parents:
            owner = getattr(owner, parent, None)
        if owner is not None and hasattr(owner, name):
            patch(owner, name, _wrap_with_report(getattr(owner, name), report))

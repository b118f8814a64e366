"""Work that is done once before forking so that workers need not repeat it, and a test that forking is safe."""

import ctypes
import importlib
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import torch
import torch._dynamo

from compile_gate.system import debug_log
from compile_gate.torch_compat import hooks

_CUDA_NOT_INITIALIZED = 3
_HANG_S = 2
_LATE_IMPORTS = (
    "torch._inductor.compile_fx",
    "torch._inductor.async_compile",
    "torch._inductor.package",
    "torch._inductor.scheduler",
    "torch._inductor.cudagraph_trees",
    "torch._inductor.select_algorithm",
    "torch._inductor.codegen.cpp",
    "torch._inductor.codegen.triton",
    "torch._inductor.runtime.triton_heuristics",
    "torch._inductor.fx_passes.post_grad",
    "torch._dynamo.backends.debugging",
    "torch.distributed.tensor.experimental",  # Dynamo imports it while it traces its first model
    "torch.utils.flop_counter",
)
# Dynamo tokenizes each file whose functions it traces, just to name them. Most models use these of torch's.
_COMMON_LAYERS = ("activation", "container", "conv", "dropout", "linear", "normalization", "sparse")


def _warm_up_function(x: torch.Tensor) -> torch.Tensor:
    """Do a tiny computation, for `warm_up` to compile."""
    return (x * x).sum()  # too small to start a pool of threads, which would forbid forking


def warm_up() -> None:
    """Import torch's compiler and fill its in-memory caches, so that forked workers start faster.

    Errors in the warm-up are ignored here, and the worker that needs the failing part reports them.
    """
    for name in _LATE_IMPORTS:
        with debug_log.ignoring_errors(f"importing {name} in advance"):
            importlib.import_module(name)
    tqdm = sys.modules.get("tqdm")
    if tqdm:
        tqdm.tqdm.monitor_interval = 0  # otherwise any progress bar, even torch's disabled ones, leaves a thread
        # torch uses tqdm in every compile, and tqdm's own lock is a semaphore that forks share. A worker that was
        # killed while it held that lock would block the compiles of all others.
        tqdm.tqdm.set_lock(threading.RLock())
    if not hooks.works("warm_up"):
        return
    with debug_log.ignoring_errors("filling torch's tables in advance"):
        torch._inductor.codecache.torch_key()
        torch._dynamo.trace_rules.get_torch_obj_rule_map()
        for name in _COMMON_LAYERS:
            torch._dynamo.funcname_cache.get_funcname(getattr(torch.nn.modules, name).__file__, 1)
    if torch.cuda.is_available():
        with debug_log.ignoring_errors("hashing Triton's files in advance"):
            importlib.import_module("torch._inductor.runtime.triton_compat").triton_key()
        return  # compiling would start CUDA, after which this process could not fork
    # Tracing a backward, as Inductor does on its first use, starts autograd's device threads in a CUDA build of
    # torch, even without a GPU. No child could then run a backward.
    thorough = not torch.backends.cuda.is_built()
    backend = "aot_eager"
    if thorough and Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "fxgraph").is_dir():  # an earlier run used Inductor
        backend = "inductor"
    with debug_log.ignoring_errors("warming up the compiler"), torch._inductor.config.patch(compile_threads=1):
        torch.compile(_warm_up_function, backend=backend)(torch.ones(2, 2, requires_grad=thorough))
    torch.compiler.reset()
    torch._dynamo.utils.reset_frame_count()


def survived_fork() -> bool:
    """Whether CUDA, autograd and OpenMP still work in this forked process.

    Call this only in a trial child: it may raise, and an alarm kills the process if OpenMP hangs.
    """
    may_be_bad = not hooks.works("bad_fork") or torch.cuda._is_in_bad_fork()
    # Without a driver, merely asking a CUDA build for a GPU marks the fork as bad, though no CUDA state is lost.
    if may_be_bad and torch.cuda.is_available():
        return False
    if torch.cuda.is_available() and torch.version.cuda:
        # Another library may have started the driver without torch knowing. In a child it then refuses to start.
        with suppress(OSError):
            if ctypes.CDLL("libcuda.so.1").cuInit(0) == _CUDA_NOT_INITIALIZED:
                return False
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()  # raises if the parent had autograd's threads
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_HANG_S)
    torch.ones(2**18, device="cpu").sin()  # OpenMP waits for ever for threads that only the parent had
    return True

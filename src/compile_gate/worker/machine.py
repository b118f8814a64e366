"""Inspection of the machine: its device, its compilers, and whether they are usable."""

import importlib.metadata
import itertools
import os
import platform
import re
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from compile_gate.schema.measurement import Environment
from compile_gate.schema.protocol import Inspect, Machine
from compile_gate.torch_compat import caches, hooks, inductor, stance
from compile_gate.worker.observers.attached import Observers


def _cpu_model() -> str:
    with suppress(OSError):
        first_cpu = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
        facts = dict(re.findall(r"^(.+?)\s*: (.*)$", first_cpu, re.MULTILINE))
        if "model name" in facts:  # virtual machines give one name to several generations
            return f"{' '.join(facts['model name'].split())} ({facts.get('cpu family')}/{facts.get('model')})"
        if "CPU part" in facts:
            return f"{platform.machine()} ({facts.get('CPU implementer')}/{facts['CPU part']})"
    return platform.processor() or platform.machine()


def _triton_version() -> str | None:
    """Return the installed version of Triton, or None."""
    for name in ("triton", "pytorch-triton"):
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def matmul_precision() -> str:
    """Return torch's precision setting for float32 matrix products."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch raises once the per-backend setting has been used
        return str(torch.backends.cuda.matmul.fp32_precision)


def allows_tf32() -> bool:
    return matmul_precision() not in ("highest", "ieee", "none")


def environment(device: torch.device) -> Environment:
    """Return the versions, hardware and thread count that describe this process on `device`."""
    cuda = device.type == "cuda"
    return Environment(
        torch=str(torch.__version__),
        python=".".join(platform.python_version_tuple()[:2]),
        device=torch.cuda.get_device_name(device) if cuda else f"CPU {platform.machine()}",
        cpu=_cpu_model(),
        threads=torch.get_num_threads(),
        triton=_triton_version() if cuda else None,
        cuda=torch.version.cuda if cuda else None,
    )


def _toolchain_problems(device: torch.device) -> list[str]:
    """Return a message for each tool that Inductor needs on `device` and that is missing."""
    if device.type == "cpu":
        if inductor.has_cpp_compiler():
            return []
        return ["No working C++ compiler was found. Install g++, or set CXX."]
    problems = []
    if not _triton_version():
        problems.append("Triton is missing. Install the version that torch asks for.")
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        problems.append("No C compiler was found, and Triton needs one. Install gcc, or set CC.")
    return problems


def _failed_hooks(device: torch.device) -> dict[str, str]:
    """Install the hooks of a build and look for the targets of all others. Return the reason of each that fails."""
    with ExitStack() as undo:
        Observers(undo, device)
        caches.ignore_precompiled_frames(undo)
        caches.extend_keys(undo)
        caches.stop_caching_graphs(undo)
        stance.force_eager(undo)
    return hooks.try_all()


def _is_mig(name: str) -> bool:
    return "MIG" in name.split()  # as in "NVIDIA H100 80GB HBM3 MIG 1g.10gb"


def _matching_gpus() -> tuple[str, ...]:
    """Return the UUIDs of the GPUs that NCCL ranks can use: the first, and those of its model directly after it."""
    # NCCL does not support MIG instances: it sees two on one card as the same GPU, and they have no peer access.
    if _is_mig(torch.cuda.get_device_properties(0).name):
        return ()
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    matching = itertools.takewhile(lambda gpu: gpu.name == gpus[0].name, gpus)
    return tuple(f"GPU-{gpu.uuid}" for gpu in matching)


def _gpus_of_the_same_model(device: torch.device) -> tuple[str, ...]:
    """Return the UUIDs of all GPUs that are like this one. A process can use only one MIG instance, so it has none."""
    if device.type != "cuda":
        return ()
    own = torch.cuda.get_device_properties(device)
    if _is_mig(own.name):
        return ()
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return tuple(f"GPU-{gpu.uuid}" for gpu in gpus if (gpu.name, gpu.total_memory) == (own.name, own.total_memory))


def inspect(request: Inspect) -> Machine:
    """Describe the requested device, or the problems that make it unusable."""
    name = request.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "all":
        name = "cuda"
    device = torch.device(name)
    uuid = ""
    memory = 0
    if device.type == "cuda" and torch.version.hip:
        problem = "ROCm is not supported: kernels, syncs and graphs would be miscounted. `--device cpu` works."
        return Machine(device=str(device), problems=(problem,))
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        try:
            properties = torch.cuda.get_device_properties(device)
        except (AssertionError, RuntimeError) as error:
            return Machine(device=str(device), problems=(f"torch {torch.__version__} says: {error}",))
        uuid = f"GPU-{properties.uuid}"
        memory = properties.total_memory
    return Machine(
        device=str(device),
        environment=environment(device),
        uuid=uuid,
        gpus=_matching_gpus() if device == torch.device("cuda", 0) else (),
        same_model=_gpus_of_the_same_model(device),
        memory_bytes=memory,
        problems=tuple(_toolchain_problems(device)) if request.toolchain else (),
        failed_hooks=_failed_hooks(device) if request.toolchain else {},
    )

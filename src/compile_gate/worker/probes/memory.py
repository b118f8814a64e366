"""The memory that a build uses, including what CUDA graphs hold in their private pools."""

import dataclasses
import resource
from collections.abc import Iterable

import torch

from compile_gate.schema.measurement import Memory
from compile_gate.system.platforms import max_rss_bytes
from compile_gate.text.wording import quote
from compile_gate.torch_compat import tensors
from compile_gate.torch_compat.cuda_graphs import requested_bytes
from compile_gate.worker.probes import leaks
from compile_gate.worker.probes.replay import BlindError, Replay
from compile_gate.worker.workload.workload_tensors import WorkloadTensors


def _allocator_counts(device: torch.device) -> bool:
    """Whether the CUDA allocator counts the bytes that tensors request. `cudaMallocAsync`, for one, does not."""
    before = requested_bytes("allocated")  # a running total, which frees do not lower
    sample = torch.empty(1024, device=device)
    return requested_bytes("allocated") - before >= sample.nbytes


def peaks(replay: Replay) -> Memory:
    """Return a call's working memory, and its peak, which adds the weights, state and inputs."""
    driver = replay.driver
    if driver.device.type == "cuda" and not _allocator_counts(driver.device):
        raise BlindError(
            f"the allocator ({quote(torch.cuda.get_allocator_backend())}) does not count what tensors ask for",
            fix="Take `backend:cudaMallocAsync` out of `PYTORCH_CUDA_ALLOC_CONF`, or switch `memory` off.",
        )
    working = replay.profiled().working_bytes + replay.observers.captures.pool_bytes
    return Memory(peak_bytes=working + resident_bytes(driver.workload_tensors, driver.device), working_bytes=working)


def read(replay: Replay) -> Memory:
    """Return the peak and working memory, and the bytes leaked per call."""
    return dataclasses.replace(peaks(replay), leaked_bytes=leaks.bytes_per_call(replay))


def _storage_sizes(held: Iterable[torch.Tensor], device: torch.device) -> dict[int, int]:
    """Return the bytes of each storage that these tensors have on the device, under a key that identifies it."""
    sizes = {}
    for tensor in held:
        for part in tensors.stored_parts(tensor).values():
            if part.device.type != device.type or part.layout != torch.strided:
                continue
            if type(part) in (torch.Tensor, torch.nn.Parameter):
                sizes[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
            else:
                sizes[id(part)] = part.nbytes
    return sizes


def resident_bytes(workload_tensors: WorkloadTensors, device: torch.device) -> int:
    """Return the bytes of the weights, the state and the largest call's inputs, counting each storage once."""
    weights = _storage_sizes(workload_tensors.weights().values(), device)
    totals = []
    for index in range(len(workload_tensors.inputs)):
        inputs = _storage_sizes(workload_tensors.input_tensors(index).values(), device)
        totals.append(sum((weights | inputs).values()))
    return max(totals)


def footprint(device: torch.device) -> int:
    """Estimate how many bytes of the device's memory another worker like this one would need."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) + 2**30  # 1 GiB for the CUDA context and its libraries
    return max_rss_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)

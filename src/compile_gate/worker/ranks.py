"""This worker as one rank of a process group."""

import itertools
import os
import socket
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from compile_gate.errors import GateError
from compile_gate.schema.protocol import Membership
from compile_gate.torch_compat import process_groups
from compile_gate.worker import stack_answers

dist: Any = torch.distributed  # some builds of torch have little in it
_LOOPBACK = "127.0.0.1"
_NEVER = timedelta(days=1)  # the engine ends ranks that hang, and knows when one is only compiling


@dataclass
class _RankInGroup:
    server: Any = None  # the store lives as long as this
    votes: Any = None
    membership: Membership | None = None


_place, _rounds = _RankInGroup(), itertools.count()


def _require_distributed() -> None:
    if not dist.is_available():
        raise GateError("`ranks` needs torch.distributed, which this build of torch lacks.")


def open_store() -> int:
    """On a socket of our own, since torch's would listen on every interface."""
    _require_distributed()
    listener = socket.create_server((_LOOPBACK, 0))
    port: int = listener.getsockname()[1]
    _place.server = dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return port


def _as_under_torchrun(membership: Membership, port: int) -> dict[str, str]:
    rank, size = str(membership.rank), str(membership.world_size)
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": "compile-gate",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def join(membership: Membership, device: torch.device) -> None:
    """Make the default process group."""
    _require_distributed()
    if dist.is_initialized():
        raise GateError("The suite made a process group on import. With `ranks`, leave that to the gate.")
    port, rank, size = membership.port or open_store(), membership.rank, membership.world_size
    os.environ |= _as_under_torchrun(membership, port)
    if size > 1 and "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    if membership.stack:
        stack_answers.start(membership.stack_pipe, membership.stack)
    _place.membership = membership
    if membership.backend == "fake":
        process_groups.simulate(size)
        return
    store = dist.TCPStore(_LOOPBACK, port, timeout=_NEVER)
    _place.votes = dist.PrefixStore("votes", store) if size > 1 else None
    dist.init_process_group(
        membership.backend,
        store=dist.PrefixStore("default", store),
        rank=rank,
        world_size=size,
        timeout=_NEVER,
        device_id=device if membership.backend == "nccl" else None,
    )


def in_a_group() -> bool:
    return _place.membership is not None


def in_step() -> AbstractContextManager[None]:
    """For counting memory on the host. The profiler would miss each tensor that gloo's own threads happen to free."""
    is_gloo = _place.membership and _place.membership.backend == "gloo"
    return process_groups.one_at_a_time() if is_gloo else nullcontext()


def several() -> bool:
    """Whether other processes wait for this one's collectives."""
    return _place.votes is not None


def least(number: int) -> int:
    """Of the numbers that all ranks give. A probe that decides on further passes asks, so that they stay in step."""
    if _place.votes is None or _place.membership is None:
        return number
    keys = [f"{turn}/{rank}" for turn in [next(_rounds)] for rank in range(_place.membership.world_size)]
    _place.votes.set(keys[_place.membership.rank], str(number))
    return min(int(_place.votes.get(key)) for key in keys)


def on_any(holds: bool) -> bool:
    return not least(int(not holds))

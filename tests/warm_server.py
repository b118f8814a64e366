"""A process that imports torch as the gate's first server does, and forks such a server for each run of the gate.

`warm_start.py` runs this text with `python -c`, as the gate runs its own server, so that no file of the tests is on a
worker's stack.
"""

import importlib
import json
import os
import select
import socket
import sys
from contextlib import suppress
from pathlib import Path

# Python, the loader, torch or its libraries read these as they start. A run that changes one imports torch itself.
READ_AT_START = (
    *("PYTHON", "LD_", "LC_", "LANG", "PATH", "HOME", "TMPDIR", "COMPILE_GATE_"),
    *("TORCH", "PYTORCH", "TRITON", "INDUCTOR", "ATEN", "KINETO", "OMP_", "GOMP_", "MKL_", "CC", "CXX"),
)


def settings(environment):
    import torch

    prefixes = (*READ_AT_START, "CUDA_") if torch.backends.cuda.is_built() else READ_AT_START
    return {name: value for name, value in environment.items() if name.startswith(prefixes)}


def become_server(request, descriptors, set_by_torch):
    """Take over the place of the process that the gate started, and serve the gate."""
    from compile_gate.worker import server

    channel, log = descriptors
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"] | set_by_torch)
    sys.orig_argv = request["command"]
    server.main(["server", str(channel), request["command"][-1]], prepared=True)


def main(listener):
    """Answer each connection with a forked server, or decline it, until stdin closes. Then remove the socket."""
    from compile_gate.worker import server

    at_start = dict(os.environ)
    server.prepare(".")
    importlib.import_module("sympy.physics.units")  # sympy imports it when Inductor first vectorizes a loop
    set_by_torch = dict(os.environ.items() - at_start.items())
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection, suppress(OSError, ValueError):  # a run may be killed at any time
            descriptors = socket.recv_fds(connection, 1, 2)[1]
            try:
                request = json.loads(connection.makefile().readline())
                if settings(request["environment"]) != settings(at_start):
                    connection.sendall(b"declined")
                elif os.fork() == 0:
                    listener.close()
                    become_server(request, descriptors, set_by_torch)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    address = Path(listener.getsockname())
    address.unlink()
    address.parent.rmdir()
    os._exit(0)


sys.path.remove("")
main(socket.socket(fileno=int(sys.argv[1])))

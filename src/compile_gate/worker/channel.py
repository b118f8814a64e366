"""A worker's end of its private channel to the engine. Nothing that user code prints can reach the channel."""

import json
import os
import socket
from multiprocessing.connection import Connection

from compile_gate.schema.protocol import GpuUse, Proceed, Request


class Channel:
    """A socket on which a worker receives pickled requests and sends JSON replies."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._owner = os.getpid()

    def receive(self) -> Request | None:
        """Return the next request, or None once the engine has closed the channel or died."""
        try:
            request: Request = self._connection.recv()
        except (EOFError, OSError):
            return None
        return request

    def receive_descriptors(self, count: int) -> list[int]:
        """Return the `count` file descriptors that the engine sends after a request."""
        with socket.socket(fileno=os.dup(self._connection.fileno())) as carrier:
            return socket.recv_fds(carrier, 1, count)[1]

    def send(self, kind: str, body: object) -> None:
        """Send one message to the engine. In a process forked by user code, exit instead."""
        if os.getpid() != self._owner:  # user code forked, and the child returned into the gate's code
            os._exit(0)
        self._connection.send_bytes(json.dumps([kind, body], default=vars).encode())

    def ask_to_use(self, use: GpuUse) -> float:
        """Say how the worker is about to use the GPU, and wait until it may. Return its time in pauses so far."""
        self.send("gpu", use)
        answer = self.receive()
        if not isinstance(answer, Proceed):  # the engine is gone
            os._exit(0)
        return answer.waited_s

    def close(self) -> None:
        self._connection.close()

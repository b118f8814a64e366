"""A worker's end of its private channel to the engine. Nothing that user code prints can reach it."""

import json
import os
import socket
from multiprocessing.connection import Connection

from compile_gate.schema.protocol import Request


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._owner = os.getpid()

    def receive(self) -> Request | None:
        """The next request, or None once the engine has gone."""
        try:
            request: Request = self._connection.recv()
        except (EOFError, OSError):
            return None
        return request

    def receive_descriptors(self, count: int) -> list[int]:
        with socket.socket(fileno=os.dup(self._connection.fileno())) as carrier:
            return socket.recv_fds(carrier, 1, count)[1]

    def send(self, kind: str, body: object) -> None:
        if os.getpid() != self._owner:  # user code forked, and its child ran on into the gate
            os._exit(0)
        self._connection.send_bytes(json.dumps([kind, body], default=vars).encode())

    def close(self) -> None:
        self._connection.close()

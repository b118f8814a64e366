"""Saves a run of the gate the seconds in which its first server imports torch.

The command line, the engine and the workers are the real ones. Only the first server differs: it is forked from a
process that has already done its imports (`warm_server.py`). `pytest --fresh-servers` turns this off.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from compile_gate.engine.cache import Cache
from compile_gate.engine.workers.launcher import server_environment

STARTS_WORKERS = ("check", "refresh", "explain", "fix", "bisect", "list", "doctor")

# `python -m compile_gate`, but the first server starts with STAND_IN.
GATE = """
import sys
from compile_gate.cli.app import main
from compile_gate.engine.workers import launcher
stand_in, address = sys.argv.pop(1), sys.argv.pop(1)
launcher._BOOT = f"ADDRESS, BOOT = {address!r}, {launcher._BOOT!r}" + stand_in
main()
"""
# Hands its descriptors to a warm server, and lives as long as the fork. If it is declined, it starts as usual.
STAND_IN = """
import json, os, socket, sys
command = [sys.executable, "-c", BOOT, *sys.argv[1:]]
request = {"command": command, "folder": os.getcwd(), "environment": dict(os.environ)}
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(ADDRESS)
    socket.send_fds(connection, [b"."], [int(sys.argv[-2]), 1])
    connection.sendall(json.dumps(request).encode() + b"\\n")
    declined = connection.recv(16)
if declined:
    os.execv(sys.executable, command)
"""


class WarmServer:
    def __init__(self, environment):
        folder = tempfile.mkdtemp(prefix="warm-server-")
        self.address = f"{folder}/socket"
        source = Path(__file__).with_name("warm_server.py").read_text()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen()
            self.process = subprocess.Popen(
                [sys.executable, "-c", source, str(listener.fileno())],
                cwd=folder,
                env=environment,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def close(self):
        self.process.communicate()


class WarmServers:
    """Two servers that take turns, so that a run never shares its addresses or seeds with the run before it."""

    def __init__(self):
        self.environment = None
        self.started = []

    def enable(self):
        """Note the environment that the gate would give its server now, before any test changes it."""
        self.environment = server_environment(Cache(Path(os.environ["COMPILE_GATE_CACHE"])).compiled, "cpu")

    def command(self):
        """What to run instead of `python -m compile_gate`."""
        if len(self.started) < 2:
            # A server warms Inductor up only if an earlier run has used it.
            Path(self.environment["TORCHINDUCTOR_CACHE_DIR"], "fxgraph").mkdir(parents=True, exist_ok=True)
            self.started.append(WarmServer(self.environment))
        else:
            self.started.reverse()
        return [sys.executable, "-c", GATE, STAND_IN, self.started[-1].address]

    def close(self):
        while self.started:
            self.started.pop().close()


SERVERS = WarmServers()

"""Holds the replayed command of the change, and that of the base revision for regions that are timed beside it."""

from collections.abc import Callable
from contextlib import suppress

import psutil

from compile_gate.engine.regions.script import ReplayedScript
from compile_gate.schema.variants import Revision

# Two replays run at once, and each is given room for 1.5 times the script's own memory. The 1.5 is an estimate.
_MEMORY_FACTOR = 3


def _has_a_listening_port() -> bool:
    """Whether a process that the gate has started listens on a TCP port, as a server or `torchrun` does."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(socket.status == psutil.CONN_LISTEN for socket in process.net_connections("tcp")):
                return True
    return False


class ScriptPair:
    """A command in both revisions.

    `find_base` runs the base revision's command to list its regions, and returns None if it cannot. `memory_share` is
    the share of the device's memory that the command took in its first run.
    """

    def __init__(
        self, change: ReplayedScript, find_base: Callable[[], ReplayedScript | None], memory_share: float
    ) -> None:
        self.change = change
        self._find_base = find_base
        self._has_looked_for_base = False
        self._base: ReplayedScript | None = None
        self.side_by_side = _MEMORY_FACTOR * memory_share <= 1

    def check_for_listening_ports(self) -> None:
        """Rule out running both revisions at once if the paused script holds a port, which the other may want too."""
        if self.side_by_side and _has_a_listening_port():
            self.side_by_side = False

    def base_has(self, region_name: str) -> bool:
        """Whether the base revision's command runs, and has this region.

        The first call may run that command, so it kills the live run of the change.
        """
        if not self._has_looked_for_base:
            self._has_looked_for_base = True
            self.change.close()
            self._base = self._find_base()
        return self._base is not None and region_name in self._base.regions

    def take(self, revision: Revision) -> ReplayedScript:
        """Return the script of this revision. The other one is killed first, unless they can run side by side."""
        if self._base is None:
            return self.change
        if revision is Revision.BASE:
            script, other = self._base, self.change
        else:
            script, other = self.change, self._base
        if not self.side_by_side:
            other.close()
        return script

    def forget(self, region_name: str) -> None:
        """Let neither script pause at this region again."""
        for script in filter(None, (self.change, self._base)):
            script.regions.pop(region_name, None)

    def close(self) -> None:
        """Kill the live runs, so that the next builds get fresh processes."""
        for script in filter(None, (self._base, self.change)):
            script.close()

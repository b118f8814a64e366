"""Brings a command to its regions, in as few runs as possible."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

from compile_gate.engine.commands.runs import Runs
from compile_gate.engine.regions import replay_run
from compile_gate.engine.regions.replay_run import Pause, ReplayRun
from compile_gate.engine.workspace import Workspace
from compile_gate.schema.cases import CommandSpec
from compile_gate.schema.commands import RegionToReplay
from compile_gate.schema.trees import Tree


class ReplayedScript:
    """Runs the command of one revision, and pauses it at its `regions`.

    One run serves them all, unless a build leaves the script in another state than it found. The command is then
    started again. It is seeded, so every run arrives at a region in the same state.
    """

    def __init__(
        self, workspace: Workspace, runs: Runs, command: CommandSpec, tree: Tree, regions: Mapping[str, RegionToReplay]
    ) -> None:
        self._workspace = workspace
        self._runs = runs
        self._command = command
        self._tree = tree
        self._running = ExitStack()
        self._run: ReplayRun | None = None
        self._pause: Pause | None = None
        self._passed: set[str] = set()  # the regions that the live run has left behind
        self.lock = runs.lock
        self.regions = dict(regions)
        self.root = Path(tree.root)
        self.needs_restart = False  # set when the live run's state can no longer be trusted
        self.failure = ""  # how the last run ended, if it failed by itself

    def _continue_to(self, run: ReplayRun, names: Collection[str]) -> Pause | None:
        """Let the live run go on until it is paused at one of these regions. Return None if it ends first."""
        while self._pause is None or self._pause.region.name not in names:
            if self._pause:
                self._passed.add(self._pause.region.name)
                self._pause.resume()
            self._pause = run.next_pause(self.regions)
            if self._pause is None:
                self.failure = run.failure()
                return None
        return self._pause

    def run_to_any(self, names: Collection[str]) -> Pause | None:
        """Bring the command to one of these regions. Return None if it ends first."""
        if self._run and not self.needs_restart and self._passed.isdisjoint(names):
            pause = self._continue_to(self._run, names)
            if pause or not self.failure:
                return pause
            # The script failed, perhaps because an earlier replay changed its state. So try once more in a fresh run.
        self.close()
        started = replay_run.started(self._workspace, self._runs, self._command, self._tree, self.regions)
        self._run = self._running.enter_context(started)
        return self._continue_to(self._run, names)

    def close(self) -> None:
        """Kill the live run, if there is one."""
        self._running.close()
        self._run = None
        self._pause = None
        self._passed.clear()
        self.needs_restart = False

"""Brings a command to its regions, in as few runs as possible."""

from collections.abc import Mapping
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
    """A command that is run for its regions.

    One run serves them all, unless a build leaves the script in another state than it found. The command is then
    started again.
    """

    def __init__(self, workspace: Workspace, runs: Runs, command: CommandSpec, tree: Tree) -> None:
        self._workspace, self._runs, self._command, self._tree = workspace, runs, command, tree
        self._running = ExitStack()
        self._run: ReplayRun | None = None
        self._pause: Pause | None = None
        self._pauses_at: set[str] = set()
        self.root = Path(tree.root)
        self.is_spoiled = False  # the live run is of no use for any further build
        self.failure = ""  # how the last run ended, if it failed by itself

    def run_to_any(self, wanted: Mapping[str, RegionToReplay]) -> Pause | None:
        """Let the command run until it reaches one of these regions. Return None if it ends first."""
        if self._run and self._pause and not self.is_spoiled and self._pauses_at.issuperset(wanted):
            self._pause.resume()
            self._pause = self._run.next_pause(wanted)
            if self._pause or not self._run.failure():
                return self._pause
            # It failed after a replay, which may be the cause. So give it a fresh start.
        self.close()
        self._run = self._running.enter_context(
            replay_run.started(self._workspace, self._runs, self._command, self._tree, wanted)
        )
        self._pauses_at, self.is_spoiled = set(wanted), False
        self._pause = self._run.next_pause(wanted)
        self.failure = self._run.failure()
        return self._pause

    def close(self) -> None:
        """Kill the live run, if there is one."""
        self._running.close()
        self._run, self._pause = None, None

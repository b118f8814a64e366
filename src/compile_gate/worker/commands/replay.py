"""Pauses a script at one call of a region, and serves the engine's builds in the script's own process."""

import dataclasses
import os
import socket
from contextlib import ExitStack

from compile_gate.declare import Call
from compile_gate.errors import GateError
from compile_gate.schema import protocol
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.commands import Paused, RegionToReplay
from compile_gate.schema.record import Location
from compile_gate.schema.variants import AOT_INDUCTOR, COMPILED, DEFAULT_COMPILER
from compile_gate.torch_compat import compiled_calls
from compile_gate.torch_compat.compiled_calls import CompiledCall
from compile_gate.worker import blame, machine, ranks
from compile_gate.worker.build import RunningBuild
from compile_gate.worker.channel import Channel
from compile_gate.worker.commands import region_workload
from compile_gate.worker.suites import Case
from compile_gate.worker.workload.driver import seeds_kept
from compile_gate.worker.workload.workload_tensors import WorkloadTensors


class _PausedScript:
    """Makes the builds of one region, one after another. Each puts the script's state back when it ends."""

    def __init__(
        self, undo: ExitStack, channel: Channel, region: RegionToReplay, call: CompiledCall, earlier: list[Call]
    ) -> None:
        self._channel = channel
        self._region = region
        self._compiler = AOT_INDUCTOR if call.is_package else DEFAULT_COMPILER
        self._workload = region_workload.make(undo, call, earlier)
        self.device = WorkloadTensors(self._workload).device()
        self._build_undo = undo.enter_context(ExitStack())

    def _prepare(self, request: protocol.Prepare) -> None:
        """Begin the build that the request describes."""
        self._request = request
        if request.membership:
            self._build_undo.enter_context(ranks.in_the_scripts_group(request.membership))
        if request.variant.compiled:
            compiled_calls.drop_compiled_code()  # so that the observers see the region compile
            # Code that is compiled with other settings or inputs than the script's must not be left for it to run.
            if request.variant != COMPILED or request.locating or request.variation:
                self._build_undo.callback(compiled_calls.drop_compiled_code)
        spec = CaseSpec(
            id=request.case_id,
            suite_file="",
            location=Location(file="", line=0),
            ranks=request.membership.world_size if request.membership else None,
            is_region=True,
            compiler=self._compiler.name,
        )
        case = Case(spec, lambda ctx: self._workload, {}, {}, {})
        request = dataclasses.replace(request, device=str(self.device))
        self._build = RunningBuild(self._build_undo, case, request, lambda phase: self._channel.send("phase", phase))

    def answer(self, request: protocol.Request) -> object:
        """Carry out one request, and return the reply."""
        if isinstance(request, protocol.OpenStore):
            return ranks.open_store()
        if isinstance(request, protocol.Prepare):
            self._prepare(request)
            return None
        if isinstance(request, protocol.EndBuild):
            self._build_undo.close()
            return None
        assert isinstance(request, protocol.RequestToBuild)
        reply = self._build.answer(request)
        is_subject_built = isinstance(request, protocol.Finish) and self._request.variant == COMPILED
        has_compiled = is_subject_built and self._compiler is DEFAULT_COMPILER  # a package is only run
        if has_compiled and self._build.graph_hashes.isdisjoint(self._region.graphs):
            raise GateError("The replay compiled other graphs than the command's first run did.")
        return reply


def serve(address: str, region: RegionToReplay, call: CompiledCall, earlier: list[Call], rank: int) -> None:
    """Tell the engine that the script has reached the region, and answer its requests until it hangs up."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(True)  # the script may have set a default timeout
        connection.connect(address)
        channel = Channel(connection.detach())
    with ExitStack() as undo:
        undo.callback(channel.close)
        undo.enter_context(seeds_kept())
        paused = Paused(region=region.name, rank=rank, pid=os.getpid())
        try:
            script = _PausedScript(undo, channel, region, call, earlier)
        except Exception as error:
            channel.send("reply", dataclasses.replace(paused, problem=blame.worker_failure_for(error).message))
            return
        channel.send("reply", dataclasses.replace(paused, environment=machine.environment(script.device)))
        while request := channel.receive():
            try:
                reply = script.answer(request)
            except BaseException as error:
                channel.send("refusal", blame.worker_failure_for(error))
            else:
                channel.send("reply", reply)

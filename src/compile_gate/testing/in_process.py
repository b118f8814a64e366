"""A backend that runs a case in the caller's own process, one build after another, each from the same start."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from compile_gate.config.checks import Rules
from compile_gate.declare import Workload
from compile_gate.engine.cases import planner
from compile_gate.engine.cases.builds import BuildGroup
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.case_state import SECOND_OPINIONS
from compile_gate.engine.cases.executor import Executor
from compile_gate.engine.cases.shared_process import SharedProcessBackend
from compile_gate.engine.cases.steps import BuildRequest
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.record import Location
from compile_gate.schema.results import RIGHT, CaseResult
from compile_gate.schema.variants import Variant
from compile_gate.torch_compat import dynamo, frames, hooks
from compile_gate.worker import blame, machine
from compile_gate.worker.build import RunningBuild
from compile_gate.worker.suites import Case
from compile_gate.worker.workload.driver import seeds_kept
from compile_gate.worker.workload.workload_tensors import WorkloadTensors


class _LocalWorker:
    """A stand-in for a worker process, which answers requests in this process.

    An exception from the workload itself reaches the caller, with its traceback.
    """

    def __init__(self, undo: ExitStack, case: Case, variant: Variant) -> None:
        self._undo = undo
        self._case = case
        self._variant = variant

    def ask(self, request: protocol.Request, reply: Any, timeout_s: float, phase: str = "") -> Any:
        try:
            if isinstance(request, protocol.Prepare):
                self._build = RunningBuild(self._undo, self._case, request, lambda phase: None)
                return None
            assert isinstance(request, protocol.RequestToBuild)
            return self._build.answer(request)
        except Exception as error:
            is_optional = isinstance(request, (protocol.RecordReference, protocol.AttributeCost))
            if self._variant in SECOND_OPINIONS or is_optional:
                raise WorkerError(blame.worker_failure_for(error), self._variant.label, "") from None
            raise blame.cause_of(error) from None


class _InProcessBackend(SharedProcessBackend):
    """The `BuildBackend` of the assertions."""

    def __init__(self, case: Case, device: torch.device, folder: str) -> None:
        self._case = case
        self._device = device
        self._folder = folder
        self._undo = ExitStack()

    def start(self, variant: Variant) -> BuildGroup:
        if variant.compiled:
            dynamo.forget_compiled_code()  # otherwise an earlier compile would hide this one's graph breaks
        if variant in SECOND_OPINIONS and variant.compiled:
            self._undo.callback(dynamo.forget_compiled_code)  # the caller must not reuse the aligned build's code
        return BuildGroup([_LocalWorker(self._undo, self._case, variant)], timeout_s=0.0)

    def request(self, build_request: BuildRequest) -> protocol.Prepare:
        return protocol.Prepare(
            case_id=self._case.spec.id,
            variant=build_request.build.variant,
            device=str(self._device),
            folder=self._folder,
            recorded=build_request.recorded,
            readings=build_request.readings,
            half_precision=build_request.half_precision,
        )

    def stop(self) -> None:
        self._undo.close()


def run_here(workload: Workload, compile_kwargs: dict[str, Any], rules: Rules, checks: frozenset[str]) -> CaseResult:
    """Check a workload against a baseline that has no graph breaks, no recompiles and no distance from eager.

    The workload is left as it was found.
    """
    hooks.forget_failures()
    hooks.require("tensors")
    frames.set_root(Path.cwd())
    device = WorkloadTensors(workload).device()
    file, line = frames.own(frames.live()) or (".", 0)
    caller = Location(file=frames.relative(file), line=line)
    spec = CaseSpec(id="assertion", suite_file=caller.file, location=caller, exclusive=True)
    environment = machine.environment(device)
    case_config = CaseConfig(
        spec=spec,
        runner="here",
        environment=environment,
        rules=rules,
        checks=checks,
        stored=BaselineData(
            environment=environment, graph_breaks=(), recompiles=(), distances=dict.fromkeys(checks, ())
        ),
        with_eager=bool(checks & RIGHT),
    )
    with tempfile.TemporaryDirectory() as folder, seeds_kept():
        backend = _InProcessBackend(Case(spec, lambda ctx: workload, {}, compile_kwargs, {}), device, folder)
        try:
            return planner.run_case(case_config, Executor(backend).execute)
        finally:
            backend.stop()

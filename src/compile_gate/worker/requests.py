"""A worker's main loop, which sends one reply per request. An exception is sent as a `WorkerFailure`."""

import dataclasses
import faulthandler
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from compile_gate.errors import GateError
from compile_gate.schema import protocol
from compile_gate.schema.commands import RunCommand
from compile_gate.schema.trees import Tree
from compile_gate.system import isolation
from compile_gate.torch_compat import dynamo, inductor
from compile_gate.worker import blame, imports, machine, plugin_modules, ranks, tuning
from compile_gate.worker.build import RunningBuild
from compile_gate.worker.channel import Channel
from compile_gate.worker.commands import launch
from compile_gate.worker.observers.inputs import InputWatch
from compile_gate.worker.suites import Suite


@dataclass
class _WorkerState:
    """The suite and build that this process has loaded. Workers forked from a suite's server inherit the suite."""

    suite: Suite | None = None
    build: RunningBuild | None = None
    inputs: InputWatch | None = None
    compiles: bool = False
    changes: ExitStack = field(default_factory=ExitStack)  # never undone, since the process ends with its build


_state = _WorkerState()


def _prepare(suite: Suite, request: protocol.Prepare, channel: Channel) -> RunningBuild:
    """Set up the device, the compile caches and any process group, and build the requested variant."""
    if request.device.startswith("cuda"):
        torch.cuda.set_device(request.device)
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": request.cache_dir, "TRITON_CACHE_DIR": f"{request.cache_dir}/triton"}
    inductor.configure(request.compile_threads)
    if request.membership:
        ranks.join(request.membership, torch.device(request.device))
    if request.trace_dir:
        dynamo.trace_to(f"{request.trace_dir}/compile-trace")
    case = tuning.as_requested(_state.changes, suite.cases[request.case_id], request)
    ask_engine = channel.ask_to_use if request.pausable else None
    return RunningBuild(_state.changes, case, request, partial(channel.send, "phase"), ask_engine)


def _after_building(suite: Suite, built: protocol.Built) -> protocol.Built:
    """Check and tidy the process once its build has settled, and return `built` with its packages and inputs."""
    imports.prove_revision(suite.tree)
    inductor.stop_compile_pool()
    gc.freeze()
    inputs = None
    if _state.inputs and _state.build:
        inputs = _state.inputs.read(_state.build.traced_code)
    return dataclasses.replace(built, packages=imports.packages(imports.modules()), inputs=inputs)


@contextmanager
def _watching_inputs(request: protocol.Request) -> Iterator[None]:
    """Record what the process reads during the suite's import, the factory and the eager build's passes.

    Compiled passes are not watched, since they read the compiler's own files.
    """
    in_eager_build = not _state.compiles and isinstance(request, (protocol.Prepare, protocol.RunPass))
    if _state.inputs and (_state.compiles or isinstance(request, protocol.Finish)):
        _state.inputs.stop_following_threads()
    with ExitStack() as stack:
        if _state.inputs and (in_eager_build or isinstance(request, (protocol.Load, protocol.Prepare))):
            stack.enter_context(_state.inputs.watching(lookups=not _state.compiles))
        if _state.inputs and (in_eager_build or isinstance(request, protocol.Load)):
            stack.enter_context(_state.inputs.noting_functions())
        yield


def _isolate(tree: Tree) -> None:
    """Prevent another revision's code from writing to the working tree."""
    if tree.isolation:
        isolation.enter(tree.isolation)
        os.environ["PWD"] = tree.root  # scripts build paths from it


def _answer(request: protocol.Request, channel: Channel) -> object:
    """Carry out one request, and return the reply."""
    if isinstance(request, protocol.Inspect):
        return machine.inspect(request)
    if isinstance(request, RunCommand):
        _isolate(request.tree)
        return launch.run(request)
    if isinstance(request, protocol.OpenStore):
        return ranks.open_store()
    if isinstance(request, protocol.ListPlugins):
        return plugin_modules.catalogue(request)
    if isinstance(request, protocol.Load):
        _isolate(request.tree)
        _state.inputs = InputWatch() if request.watch_inputs else None
        with _watching_inputs(request):
            _state.suite = Suite(request)
        loaded = _state.suite.describe()
        inputs = _state.inputs.read() if _state.inputs else None
        return dataclasses.replace(loaded, inputs=inputs)
    if isinstance(request, protocol.Prepare) and _state.suite:
        _state.compiles = request.variant.compiled
        with _watching_inputs(request):
            _state.build = _prepare(_state.suite, request, channel)
        return None
    if isinstance(request, protocol.RequestToBuild) and _state.suite and _state.build:
        with _watching_inputs(request):
            reply = _state.build.answer(request)
        if isinstance(reply, protocol.Built):
            return _after_building(_state.suite, reply)
        return reply
    raise GateError(f"The worker is not ready for {type(request).__name__}.")


def work(channel: Channel, can_fork: Callable[[], bool], serve: Callable[[Channel], None]) -> None:
    """Answer requests until the channel closes.

    A `Serve` request ends the loop, and turns this process into a fork server if forking is safe.
    """
    faulthandler.enable(2, all_threads=False)
    while True:
        request = channel.receive()
        if request is None:
            return
        if isinstance(request, protocol.Serve):
            safe = can_fork()
            channel.send("reply", safe)
            if safe:
                serve(channel)
            return
        try:
            reply = _answer(request, channel)
        except BaseException as error:
            channel.send("refusal", blame.worker_failure_for(error))
        else:
            channel.send("reply", reply)

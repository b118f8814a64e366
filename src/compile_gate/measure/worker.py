"""A worker's loop: one request, one reply. An exception becomes a refusal that says whose fault it was."""

import faulthandler
from collections.abc import Callable
from dataclasses import dataclass

from compile_gate.declare import DeclarationError, Skipped
from compile_gate.measure import frames, machine
from compile_gate.measure.build import RunningBuild
from compile_gate.measure.channel import Channel
from compile_gate.measure.suites import Suite
from compile_gate.measure.values import compare
from compile_gate.measure.workload.driver import WorkloadError
from compile_gate.records import protocol
from compile_gate.records.errors import GateError
from compile_gate.records.wording import quote

_TOOLCHAIN = {
    "InvalidCxxCompiler": "No working C++ compiler was found, and Inductor needs one. Install g++, or set CXX.",
    "TritonMissing": "Triton is missing, and Inductor needs it on CUDA. Install the version that torch asks for.",
    "GPUTooOldForTriton": "This GPU is too old for Triton, which Inductor needs on CUDA.",
    "Failed to find C compiler": "No C compiler was found, and Triton needs one. Install gcc, or set CC.",
    "Python.h: No such file": "Python's headers are missing, and Inductor needs them. Install python3-dev.",
    "device-side assert": "A device-side assert was triggered.",
    "No space left on device": "The disk is full.",
}
_OUT_OF_MEMORY = ("OutOfMemoryError", "MemoryError", "out of memory", "can't allocate memory", "ALLOC_FAILED")


@dataclass
class _Held:
    """What a process has loaded. Workers forked from a suite's server inherit the suite."""

    suite: Suite | None = None
    build: RunningBuild | None = None


_held = _Held()


def _answer(request: protocol.Request, announce: Callable[[str], None]) -> object:
    if isinstance(request, protocol.Inspect):
        return machine.inspect(request)
    if isinstance(request, protocol.Load):
        _held.suite = Suite(request)
        return _held.suite.describe()
    if isinstance(request, protocol.Compare):
        return compare.compare(request)
    if isinstance(request, protocol.Build) and _held.suite:
        _held.build = RunningBuild(_held.suite, request, announce)
        return _held.build.settle()
    if isinstance(request, protocol.Draw) and _held.build:
        _held.build.draw(request)
        return None
    if isinstance(request, protocol.TimeBlock) and _held.build:
        return _held.build.time_block(request)
    if isinstance(request, protocol.Count) and _held.build:
        return _held.build.count(request)
    raise GateError(f"The worker is not ready for {type(request).__name__}.")


def _refusal(error: BaseException) -> protocol.Refusal:
    raised = isinstance(error, WorkloadError)
    cause = error.__cause__ if raised and error.__cause__ else error
    if isinstance(cause, Skipped):
        return protocol.Refusal(kind="skip", message=str(cause))
    if isinstance(cause, GateError):
        return protocol.Refusal(kind="error", message=str(cause))
    frames.print_traceback(cause)
    place = frames.of_exception(cause)
    if isinstance(cause, DeclarationError):
        return protocol.Refusal(kind="declaration", message=str(cause), location=place.location, code=place.code)
    text = f"{type(cause).__name__}: {cause}"
    message = quote(frames.headline(text))
    if any(sign in text for sign in _OUT_OF_MEMORY):
        return protocol.Refusal(kind="resources", message=f"Out of memory: {message}", location=place.location)
    if known := next((advice for sign, advice in _TOOLCHAIN.items() if sign in text), None):
        return protocol.Refusal(kind="error", message=known)
    if isinstance(cause, SystemExit):
        return protocol.Refusal(kind="error", message=f"It called exit({cause.code!r}).", location=place.location)
    return protocol.Refusal(
        kind="raised" if raised else "error", message=message, location=place.location, code=place.code
    )


def work(channel: Channel, can_fork: Callable[[], bool], serve: Callable[[Channel], None]) -> None:
    faulthandler.enable(2, all_threads=False)
    while request := channel.receive():
        if isinstance(request, protocol.Serve):
            channel.send("reply", safe := can_fork())
            if safe:
                serve(channel)
            return
        try:
            reply = _answer(request, lambda phase: channel.send("phase", phase))
        except BaseException as error:
            channel.send("refusal", _refusal(error))
        else:
            channel.send("reply", reply)

"""What the backends share that make one build at a time, and have the device to themselves."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext

from compile_gate.engine.cases.steps import TimeStep
from compile_gate.engine.timing.samples import Sample, TimedAs
from compile_gate.engine.timing.sampling import Timers
from compile_gate.engine.workers.admission import Need
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.variants import Variant


class SharedProcessBackend:
    """Makes one build at a time. By default it has no base revision, waits for no other case, and times nothing."""

    footprint_bytes = 0

    @property
    def waited_s(self) -> float:
        return 0.0

    def has_base(self) -> bool:
        return False

    def admit(self, need: Need) -> None:
        pass

    def in_background(self, work: Callable[[], protocol.Built]) -> Future[protocol.Built]:
        """Run the work at once on this thread, since no other build can run beside it."""
        future: Future[protocol.Built] = Future()
        try:
            future.set_result(work())
        except WorkerError as error:
            future.set_exception(error)
        return future

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()

    def quiet(self) -> AbstractContextManager[None]:
        return nullcontext()

    def note_built(self, variant: Variant, built: protocol.Built) -> protocol.Built:
        return built

    def time(self, timers: Mapping[TimedAs, Timers], step: TimeStep) -> Sample:
        raise ValueError("Builds that share a process cannot be timed against each other.")

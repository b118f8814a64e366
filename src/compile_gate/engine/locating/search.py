"""Traces a case's wrong value or crash to its line and compiler stage, in fresh builds and within a time limit."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

from compile_gate.checks.shared import rounding
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.executor import BuildBackend
from compile_gate.engine.cases.steps import Build, BuildRequest
from compile_gate.engine.locating import narrowing
from compile_gate.engine.workers.admission import Need
from compile_gate.engine.workers.process import WorkerError
from compile_gate.schema import protocol
from compile_gate.schema.locating import A_CRASH, CrashTried, FollowedGraphs, OperatorFault
from compile_gate.schema.results import CaseResult, Finding
from compile_gate.schema.sources import Origin, Stage
from compile_gate.schema.values import Place
from compile_gate.schema.variants import COMPILED, EAGER, Trait, Variant
from compile_gate.verdict import origins, steps

SCRIPT = "wrong_value.py"
CRASH_SCRIPT = "crash.py"
# The search needs this many times a build's memory: for the build, a graph's inputs, and two runs of a subgraph.
_MEMORY_FACTOR = 4
_STAGE_BY_BACKEND: dict[str, Stage] = {"aot_eager": "AOTAutograd", "inductor": "Inductor"}


class _Search:
    """One search for the origin of a wrong value.

    `origin` always holds the narrowest origin confirmed so far, even if a request fails or the time runs out.
    """

    def __init__(self, backend: BuildBackend, rank: int, place: Place, coarsest_dtype: str, seconds: float) -> None:
        self._rank = rank
        self._backend = backend
        self._place = place
        self._dtype = coarsest_dtype
        self._seconds = seconds
        self._began = time.monotonic() - backend.waited_s
        self._tried = functools.cache(self._try)
        self.origin: Origin | None = None
        self.operator_faults: tuple[OperatorFault, ...] = ()

    @property
    def seconds_left(self) -> float:
        """Return the time left for the search. Waiting for memory or for the device does not count."""
        return self._seconds - (time.monotonic() - self._backend.waited_s - self._began)

    def _ask(self, request: protocol.Request, reply: Any) -> list[Any]:
        """Send a request to every rank, and return their replies.

        All ranks must do the same work, so that their collectives match those of the rank being traced.
        """
        with self._backend.working():
            self._group.timeout_s = max(self.seconds_left, 0.0)
            return self._group.ask(request, reply, "tracing the fault")

    def _follow(self, variant: Variant) -> protocol.Followed:
        """Build a variant in fresh workers, have it follow the wrong value, and return the traced rank's reply.

        If that rank's origin has no source lines, the value came from elsewhere, and the reply of the first rank that
        does have some is returned.
        """
        self._group = self._backend.start(variant)
        request = self._backend.request(BuildRequest(build=Build(variant=variant, sample=1)))
        self._ask(dataclasses.replace(request, locating=True), None)
        follow = protocol.Follow(place=self._place, coarsest_dtype=self._dtype)
        followed: list[FollowedGraphs] = self._ask(follow, FollowedGraphs)
        traced_reply = followed[self._rank]
        self.operator_faults = traced_reply.operator_faults
        if traced_reply.origin and not traced_reply.origin.sources:
            for reply in followed:
                if reply.origin and reply.origin.sources:
                    return reply
        return traced_reply

    def _request(self, execution: int, without_inductor: bool, span: narrowing.Span) -> protocol.TrySubgraph:
        return protocol.TrySubgraph(
            execution=execution,
            first=span[0],
            end=span[1],
            without_inductor=without_inductor,
            backward=self._place.check == "gradients",
            coarsest_dtype=self._dtype,
        )

    def _try(self, request: protocol.TrySubgraph) -> CrashTried:
        """Run one subgraph by itself. A subgraph that cannot run alone counts as showing no fault."""
        try:
            tried: CrashTried = self._ask(request, CrashTried)[self._rank]
        except WorkerError as error:
            if error.kind not in ("raised", "gate"):
                raise
            return CrashTried()
        return tried

    def _shows_the_fault(self, tried: CrashTried) -> bool:
        return tried.comparison is not None and rounding.proves_a_fault(tried.comparison)

    def _narrow(self, execution: int, lines: int, without_inductor: bool, likely: bool) -> protocol.TrySubgraph | None:
        """Narrow the fault within one graph execution, updating `origin` at each step.

        Returns the request for the smallest subgraph that shows the fault, or None if no subgraph does.
        """
        request = functools.partial(self._request, execution, without_inductor)
        last = None

        def shows(span: narrowing.Span) -> bool:
            return self._shows_the_fault(self._tried(request(span)))

        for span in narrowing.narrowed(lines, shows, from_the_end=self._place.check == "gradients", likely=likely):
            last = request(span)
            tried = self._tried(last)
            stage = _STAGE_BY_BACKEND.get(tried.backend, "the backend")
            self.origin = Origin(stage=stage, sources=tried.sources, backward=last.backward or tried.in_backward)
        return last

    def _admit(self, footprint_bytes: int | None) -> None:
        size_bytes = None
        if footprint_bytes is not None:
            size_bytes = footprint_bytes * _MEMORY_FACTOR
        self._backend.admit(Need(size_bytes=size_bytes))

    def _write_script(self, smallest: protocol.TrySubgraph, script: Path) -> None:
        """Have the worker write a script for the smallest subgraph, and add it to the origin if it shows the fault."""
        request = dataclasses.replace(smallest, script=str(script), seconds=self.seconds_left)
        if self.origin and len(self._group.members) == 1 and self._try(request).script_shows_it:
            self.origin = dataclasses.replace(self.origin, script=script.name)

    def _blames_an_operator(self) -> bool:
        return self.origin is not None and any(fault.source in self.origin.sources for fault in self.operator_faults)

    def run(self, footprint_bytes: int | None, folder: Path) -> None:
        """Search for the origin, and try to write a script that reproduces the fault.

        The cheapest stage is tried first: Dynamo's tracing, then AOTAutograd, then the case's own backend.
        """
        self._admit(footprint_bytes)
        self._follow(EAGER)
        self._backend.stop()
        self._admit(footprint_bytes)
        followed = self._follow(COMPILED)
        if followed.origin:
            self.origin = followed.origin
            return
        for without_inductor in (True, False):
            for execution, lines in enumerate(followed.lines):
                likely = not without_inductor and lines > sum(followed.lines) / 3
                last = self._narrow(execution, lines, without_inductor, likely)
                if last:
                    if not self._blames_an_operator():
                        self._write_script(last, folder / SCRIPT)
                    return


class _CrashSearch(_Search):
    """One search for the smallest subgraph on which the compiler raises what it raised in the case."""

    def __init__(self, backend: BuildBackend, rank: int, cause: str, seconds: float) -> None:
        super().__init__(backend, rank, A_CRASH, "float32", seconds)
        self._cause = cause

    def _shows_the_fault(self, tried: CrashTried) -> bool:
        return tried.cause == self._cause

    def run(self, footprint_bytes: int | None, folder: Path) -> None:
        """Search with the case's own backend, and then find out whether AOTAutograd alone crashes too."""
        self._admit(footprint_bytes or None)
        followed = self._follow(COMPILED)
        for execution, lines in enumerate(followed.lines):
            last = self._narrow(execution, lines, without_inductor=False, likely=False)
            if last and self.origin:
                without_inductor = dataclasses.replace(last, without_inductor=True)
                if self._shows_the_fault(self._tried(without_inductor)):
                    last, self.origin = without_inductor, dataclasses.replace(self.origin, stage="AOTAutograd")
                if not self._blames_an_operator():
                    self._write_script(last, folder / CRASH_SCRIPT)
                return


def _search_for(backend: BuildBackend, result: CaseResult, seconds: float) -> tuple[Finding, _Search] | None:
    """Return the finding to trace and its search, or None if the result has no crash and no wrong value."""
    crash = origins.crash_to_trace(result)
    if crash:
        return crash, _CrashSearch(backend, min(crash.ranks, default=0), crash.subject, seconds)
    wrong = origins.to_trace(result)
    if not wrong:
        return None
    assert result.measurement and result.measurement.values
    finding, rank, difference = wrong
    return finding, _Search(backend, rank, difference.place, result.measurement.values.coarsest_dtype, seconds)


def located(
    backend: BuildBackend, case_config: CaseConfig, result: CaseResult, seconds: float, folder: Path
) -> CaseResult:
    """Return the result with the origin of its wrong value or its crash, if it has one. The verdict never changes.

    The search takes at most `seconds`, and writes its reproduction script into `folder`.
    """
    is_traced_by_dynamo = Trait.DYNAMO in case_config.spec.builder(case_config.subject).traits
    found = _search_for(backend, result, seconds)
    if not seconds or not is_traced_by_dynamo or not found:
        return result
    finding, search = found
    problem = ""
    try:
        search.run(backend.footprint_bytes, folder)
    except WorkerError as error:
        problem = f"the search failed ({error})"
        if search.seconds_left <= 0:
            problem = "`locate_timeout` ran out"
    finally:
        backend.stop()
    if search.origin and len(search.origin.sources) == 1:  # it found the line, so how it ended does not matter
        problem = ""
    result = steps.add_origin(result, finding, search.origin, problem, search.operator_faults)
    return dataclasses.replace(result, seconds=result.seconds | {"locating": round(seconds - search.seconds_left, 2)})

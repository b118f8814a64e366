"""Traces a case's wrong value to its line and compiler stage, using two fresh builds and within a time limit."""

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
from compile_gate.schema.results import CaseResult
from compile_gate.schema.sources import Origin, Stage
from compile_gate.schema.values import Place
from compile_gate.schema.variants import COMPILED, EAGER, Trait, Variant
from compile_gate.verdict import origins, steps

SCRIPT = "wrong_value.py"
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
            return self._group.ask(request, reply, "tracing the wrong value")

    def _follow(self, variant: Variant) -> protocol.Followed:
        """Build a variant in fresh workers, have it follow the wrong value, and return the traced rank's reply.

        If that rank's origin has no source lines, the value came from elsewhere, and the reply of the first rank that
        does have some is returned.
        """
        self._group = self._backend.start(variant)
        request = self._backend.request(BuildRequest(build=Build(variant=variant, sample=1)))
        self._ask(dataclasses.replace(request, locating=True), None)
        follow = protocol.Follow(place=self._place, coarsest_dtype=self._dtype)
        followed: list[protocol.Followed] = self._ask(follow, protocol.Followed)
        traced_reply = followed[self._rank]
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

    def _try(self, request: protocol.TrySubgraph) -> protocol.SubgraphTried:
        """Run one subgraph by itself. A subgraph that cannot run alone counts as showing no fault."""
        try:
            tried: protocol.SubgraphTried = self._ask(request, protocol.SubgraphTried)[self._rank]
        except WorkerError as error:
            if error.kind not in ("raised", "gate"):
                raise
            return protocol.SubgraphTried()
        return tried

    def _narrow(self, execution: int, lines: int, without_inductor: bool, likely: bool) -> protocol.TrySubgraph | None:
        """Narrow the fault within one graph execution, updating `origin` at each step.

        Returns the request for the smallest subgraph that shows the fault, or None if no subgraph does.
        """
        request = functools.partial(self._request, execution, without_inductor)
        last = None

        def shows(span: narrowing.Span) -> bool:
            comparison = self._tried(request(span)).comparison
            return comparison is not None and rounding.proves_a_fault(comparison)

        for span in narrowing.narrowed(lines, shows, from_the_end=self._place.check == "gradients", likely=likely):
            last = request(span)
            tried = self._tried(last)
            stage = _STAGE_BY_BACKEND.get(tried.backend, "the backend")
            self.origin = Origin(stage=stage, sources=tried.sources, backward=last.backward)
        return last

    def run(self, footprint_bytes: int | None, script: Path) -> None:
        """Search for the origin, and try to write a script that reproduces the fault.

        The cheapest stage is tried first: Dynamo's tracing, then AOTAutograd, then the case's own backend.
        """
        size_bytes = None
        if footprint_bytes is not None:
            size_bytes = footprint_bytes * _MEMORY_FACTOR
        need = Need(size_bytes=size_bytes)
        self._backend.admit(need)
        self._follow(EAGER)
        self._backend.stop()
        self._backend.admit(need)
        followed = self._follow(COMPILED)
        if followed.origin:
            self.origin = followed.origin
            return
        for without_inductor in (True, False):
            for execution, lines in enumerate(followed.lines):
                likely = not without_inductor and lines > sum(followed.lines) / 3
                last = self._narrow(execution, lines, without_inductor, likely)
                if last and self.origin:
                    request = dataclasses.replace(last, script=str(script), seconds=self.seconds_left)
                    if len(self._group.members) == 1 and self._try(request).script_shows_it:
                        self.origin = dataclasses.replace(self.origin, script=script.name)
                    return


def located(
    backend: BuildBackend, case_config: CaseConfig, result: CaseResult, seconds: float, folder: Path
) -> CaseResult:
    """Return the result with the origin of its wrong value, if it has one. The verdict never changes.

    The search takes at most `seconds`, and writes its reproduction script into `folder`.
    """
    is_traced_by_dynamo = Trait.DYNAMO in case_config.spec.builder(case_config.subject).traits
    wrong = origins.to_trace(result)
    if not seconds or not is_traced_by_dynamo or not wrong:
        return result
    assert result.measurement and result.measurement.values
    finding, rank, difference = wrong
    search = _Search(backend, rank, difference.place, result.measurement.values.coarsest_dtype, seconds)
    problem = ""
    try:
        search.run(backend.footprint_bytes, folder / SCRIPT)
    except WorkerError as error:
        problem = f"the search failed ({error})"
        if search.seconds_left <= 0:
            problem = "`locate_timeout` ran out"
    finally:
        backend.stop()
    if search.origin and len(search.origin.sources) == 1:  # it found the line, so how it ended does not matter
        problem = ""
    result = steps.add_origin(result, finding, search.origin, problem)
    return dataclasses.replace(result, seconds=result.seconds | {"locating": round(seconds - search.seconds_left, 2)})

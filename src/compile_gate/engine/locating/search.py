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
# The search needs this many times a build's memory: for the build, a graph's inputs, and two runs of a region.
_MEMORY_FACTOR = 4
_STAGE_BY_BACKEND: dict[str, Stage] = {"aot_eager": "AOTAutograd", "inductor": "Inductor"}


class _Search:
    """One search for the origin of a wrong value.

    `origin` always holds the narrowest origin confirmed so far, even if a request fails or the time runs out.
    """

    def __init__(self, host: BuildBackend, rank: int, place: Place, coarsest_dtype: str, seconds: float) -> None:
        self._rank = rank
        self._host, self._place, self._dtype, self._seconds = host, place, coarsest_dtype, seconds
        self._began = time.monotonic() - host.waited_s
        self._tried = functools.cache(self._try)
        self.origin: Origin | None = None

    @property
    def seconds_left(self) -> float:
        """Return the time left for the search. Waiting for memory or for the device does not count."""
        return self._seconds - (time.monotonic() - self._host.waited_s - self._began)

    def _ask(self, request: protocol.Request, reply: Any) -> list[Any]:
        """Send a request to every rank, and return their replies.

        All ranks must do the same work, so that their collectives match those of the rank being traced.
        """
        with self._host.working():
            self._group.timeout_s = max(self.seconds_left, 0.0)
            return self._group.ask(request, reply, "tracing the wrong value")

    def _follow(self, variant: Variant) -> protocol.Followed:
        """Build a variant in fresh workers, have it follow the wrong value, and return the traced rank's reply.

        If that rank's origin has no source lines, the value came from elsewhere, and the reply of the first rank that
        does have some is returned.
        """
        self._group = self._host.start(variant)
        request = self._host.request(BuildRequest(build=Build(variant=variant, sample=1)))
        self._ask(dataclasses.replace(request, locating=True), None)
        follow = protocol.Follow(place=self._place, coarsest_dtype=self._dtype)
        followed: list[protocol.Followed] = self._ask(follow, protocol.Followed)
        traced_reply = followed[self._rank]
        came_from_elsewhere = traced_reply.origin and not traced_reply.origin.sources
        return next(
            (reply for reply in followed if came_from_elsewhere and reply.origin and reply.origin.sources), traced_reply
        )

    def _request(self, execution: int, without_inductor: bool, span: narrowing.Span) -> protocol.TryRegion:
        return protocol.TryRegion(
            execution=execution,
            first=span[0],
            end=span[1],
            without_inductor=without_inductor,
            backward=self._place.check == "gradients",
            coarsest_dtype=self._dtype,
        )

    def _try(self, request: protocol.TryRegion) -> protocol.RegionTried:
        """Run one region of a graph by itself. A region that cannot run alone counts as showing no fault."""
        try:
            tried: protocol.RegionTried = self._ask(request, protocol.RegionTried)[self._rank]
        except WorkerError as error:
            if error.kind not in ("raised", "gate"):
                raise
            return protocol.RegionTried()
        return tried

    def _narrow(self, execution: int, lines: int, without_inductor: bool, likely: bool) -> protocol.TryRegion | None:
        """Narrow the fault within one graph execution, updating `origin` at each step.

        Returns the request for the smallest region that shows the fault, or None if no region does.
        """
        request, last = functools.partial(self._request, execution, without_inductor), None

        def shows(span: narrowing.Span) -> bool:
            comparison = self._tried(request(span)).comparison
            return comparison is not None and rounding.proves_a_fault(comparison)

        for span in narrowing.narrowed(lines, shows, from_the_end=self._place.check == "gradients", likely=likely):
            tried = self._tried(last := request(span))
            stage = _STAGE_BY_BACKEND.get(tried.backend, "the backend")
            self.origin = Origin(stage=stage, sources=tried.sources, backward=last.backward)
        return last

    def run(self, footprint_bytes: int | None, script: Path) -> None:
        """Search for the origin, and try to write a script that reproduces the fault.

        The cheapest stage is tried first: Dynamo's tracing, then AOTAutograd, then the case's own backend.
        """
        need = Need(size_bytes=footprint_bytes and footprint_bytes * _MEMORY_FACTOR)
        self._host.admit(need)
        self._follow(EAGER)
        self._host.stop()
        self._host.admit(need)
        followed = self._follow(COMPILED)
        if followed.origin:
            self.origin = followed.origin
            return
        for without_inductor in (True, False):
            for execution, lines in enumerate(followed.lines):
                likely = not without_inductor and lines > sum(followed.lines) / 3
                if (last := self._narrow(execution, lines, without_inductor, likely)) and self.origin:
                    request = dataclasses.replace(last, script=str(script), seconds=self.seconds_left)
                    if len(self._group.members) == 1 and self._try(request).script_shows_it:
                        self.origin = dataclasses.replace(self.origin, script=script.name)
                    return


def located(
    host: BuildBackend, case_config: CaseConfig, result: CaseResult, seconds: float, folder: Path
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
    search, problem = _Search(host, rank, difference.place, result.measurement.values.coarsest_dtype, seconds), ""
    try:
        search.run(host.footprint_bytes, folder / SCRIPT)
    except WorkerError as error:
        problem = "`locate_timeout` ran out" if search.seconds_left <= 0 else f"the search failed ({error})"
    finally:
        host.stop()
    is_narrow = search.origin and len(search.origin.sources) == 1
    result = steps.add_origin(result, finding, search.origin, "" if is_narrow else problem)
    return dataclasses.replace(result, seconds=result.seconds | {"locating": round(seconds - search.seconds_left, 2)})

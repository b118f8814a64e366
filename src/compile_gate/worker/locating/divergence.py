"""Finds where two operator traces diverge: eager's, and that of the traced graphs when they are run eagerly.

In this module, `ours` belongs to the traced graphs and `theirs` to eager.

Code may differ between the two without harm, as where a library builds a mask only while compiling. So a step counts
only if the wrong value descends from it, through values that all differ.
"""

import functools
from collections import defaultdict, deque

from compile_gate.schema.sources import Origin, Source
from compile_gate.torch_compat.dispatch import COLLECTIVE
from compile_gate.worker.locating.op_trace import OpTrace, Step

_ERROR_JUMP = 10  # an error that grows this many times in one step arises there, and is not just propagated
_MAX_UNMATCHED_STEPS = 200


def _matching_steps(ours: OpTrace, theirs: OpTrace) -> dict[int, int]:
    """Map the index of each step in `ours` to that of the corresponding step in `theirs`, if there is one."""
    waiting: dict[object, deque[int]] = defaultdict(deque)
    for index, step in enumerate(theirs.steps):
        waiting[step.kind].append(index)
    return {index: waiting[step.kind].popleft() for index, step in enumerate(ours.steps) if waiting[step.kind]}


def _unmatched_lines(
    steps: list[Step], last: int, shared: set[int], others: list[Step], rtol: float
) -> tuple[Source, ...]:
    """Return the lines that lead up to a step which only one build has, from values that both builds have."""
    found: set[int] = set()
    waiting = [last]
    while waiting and len(found) < _MAX_UNMATCHED_STEPS:
        index = waiting.pop()
        if index in shared or index in found:
            continue
        if index == last or not any(steps[index].mark.distance(other.mark) <= rtol for other in others):
            found.add(index)
            waiting += [producer for producer in steps[index].inputs if producer is not None]
    return tuple(dict.fromkeys(steps[index].source for index in sorted(found)))


class _Divergence:
    """The search for the step at which two traces diverge."""

    def __init__(self, ours: OpTrace, theirs: OpTrace, rtol: float) -> None:
        self._ours = ours
        self._theirs = theirs
        self._rtol = rtol
        self._matches = _matching_steps(ours, theirs)
        self._error = functools.cache(self._distance)

    def _distance(self, ours: int | None, theirs: int | None) -> float:
        if ours is None or theirs is None:
            return 0.0 if ours == theirs else float("inf")
        return self._ours.steps[ours].mark.distance(self._theirs.steps[theirs].mark)

    def _suspects(self) -> list[int]:
        """Return the steps that both builds run, that differ, and that the wrong value descends from."""
        found = set()
        waiting = [self._ours.end]
        while waiting:
            index = waiting.pop()
            if index is None or index in found:
                continue
            if index not in self._matches or self._error(index, self._matches[index]) > self._rtol:
                found.add(index)
                waiting += self._ours.steps[index].inputs
        return sorted(found & self._matches.keys())

    def _own_detach(self) -> Origin:
        """Return the origin of a lost gradient: the line that detaches only when traced, if there is just one."""
        lines = {(source.location, source.inside) for source in self._theirs.detaches}
        own = {source for source in self._ours.detaches if (source.location, source.inside) not in lines}
        is_one_line = len({(source.location, source.inside) for source in own}) == 1
        if is_one_line:
            for source in reversed(self._ours.detaches):
                if source in own:
                    return Origin(stage="tracing", sources=(source,), backward=True)
        return Origin(stage="tracing", backward=True)

    def _other_path(self, ours: int | None, theirs: int | None) -> Origin | None:
        """Return the origin for corresponding values that different steps produced, or None if no step is unmatched."""
        steps, others = self._ours.steps, self._theirs.steps
        in_both = set(self._matches.values())
        skipped = None
        if theirs is not None and theirs not in in_both:
            skipped = others[theirs]
        cut_off = False  # the forward ran, but no gradient reached it
        if skipped and skipped.backward:
            cut_off = any(step.source == skipped.source for step in steps)
        if cut_off:
            detach = self._own_detach()
            if detach.sources:
                return detach
        if ours is not None and ours not in self._matches:
            lines = _unmatched_lines(steps, ours, set(self._matches), others, self._rtol)
            return Origin(stage="tracing", sources=() if cut_off else lines, backward=steps[ours].backward)
        if theirs is None or skipped is None:
            return None
        lines = ()
        if not cut_off:
            lines = _unmatched_lines(others, theirs, in_both, steps, self._rtol)
        return Origin(stage="tracing", sources=lines, backward=skipped.backward, skipped=True)

    def _made_at(self, index: int) -> Origin | None:
        """Return the origin if the error arises at this step, or None if the step only propagates it."""
        step, eager_step = self._ours.steps[index], self._theirs.steps[self._matches[index]]
        if step.operator.startswith(COLLECTIVE):  # this rank's input was right, so another rank's was wrong
            return Origin(stage="tracing")
        pairs = list(zip(step.inputs, eager_step.inputs, strict=False))
        alike = [pair for pair in pairs if pair[0] is not None and self._matches.get(pair[0], -1) == pair[1]]
        input_error = max((self._error(*pair) for pair in alike), default=0.0)
        if self._error(index, self._matches[index]) <= _ERROR_JUMP * input_error:
            return None
        others = [pair for pair in pairs if pair not in alike and self._error(*pair) > self._rtol]
        for pair in others:
            origin = self._other_path(*pair)
            if origin:
                return origin
        if others and step.backward:  # a different gradient arrived here, so this line is not the cause
            return self._own_detach()
        # From inputs that are only nearly equal, cancellation alone can make a large error.
        if others or step.constants != eager_step.constants or not any(self._error(*pair) for pair in pairs):
            return Origin(stage="tracing", sources=(step.source,), backward=step.backward)
        return None

    def origin(self) -> Origin | None:
        traced, eager = self._ours, self._theirs
        if traced.end_mark is None or eager.end_mark is None:
            if traced.end_mark is eager.end_mark:  # neither build has the value
                return None
            return self._own_detach()
        error = traced.end_mark.distance(eager.end_mark)
        written_by_one = error and (traced.end is None) != (eager.end is None)
        if error <= self._rtol and not written_by_one:
            return None
        for index in self._suspects():
            found = self._made_at(index)
            if found:
                return found
        found = self._other_path(traced.end, eager.end)
        if found:
            return found
        if error > _ERROR_JUMP * self._rtol:
            return Origin(stage="tracing")
        return None


def origin(ours: OpTrace, theirs: OpTrace, rtol: float) -> Origin | None:
    """Return where tracing makes the value wrong, or None if the traced graphs give eager's value."""
    return _Divergence(ours, theirs, rtol).origin()

"""Where two trails part: eager's, and that of the traced graphs as eager code runs them.

Code may differ between the two without harm, as where a library builds a mask only while compiling. So a step counts
only if the wrong value descends from it, through values that all differ.
"""

import functools
from collections import defaultdict, deque

from compile_gate.schema.sources import Origin, Source
from compile_gate.torch_compat.dispatch import COLLECTIVE
from compile_gate.worker.locating.op_trace import OpTrace, Step

_JUMP = 10  # an error that grows this many times in one step is made there, and not just handed on
_LONGEST_RUN = 200


def _twins(ours: OpTrace, theirs: OpTrace) -> dict[int, int]:
    waiting: dict[object, deque[int]] = defaultdict(deque)
    for index, step in enumerate(theirs.steps):
        waiting[step.kind].append(index)
    return {index: waiting[step.kind].popleft() for index, step in enumerate(ours.steps) if waiting[step.kind]}


def _run_alone(steps: list[Step], last: int, shared: set[int], others: list[Step], rtol: float) -> tuple[Source, ...]:
    """The lines that lead up to a step which only one build has, from values that the other build has too."""
    found, waiting = set[int](), [last]
    while waiting and len(found) < _LONGEST_RUN:
        if (index := waiting.pop()) in shared or index in found:
            continue
        if index == last or not any(steps[index].mark.distance(other.mark) <= rtol for other in others):
            found.add(index)
            waiting += [each for each in steps[index].inputs if each is not None]
    return tuple(dict.fromkeys(steps[index].source for index in sorted(found)))


class _Divergence:
    def __init__(self, ours: OpTrace, theirs: OpTrace, rtol: float) -> None:
        self._ours, self._theirs, self._rtol = ours, theirs, rtol
        self._twins = _twins(ours, theirs)
        self._error = functools.cache(self._distance)

    def _distance(self, ours: int | None, theirs: int | None) -> float:
        if ours is None or theirs is None:
            return 0.0 if ours == theirs else float("inf")
        return self._ours.steps[ours].mark.distance(self._theirs.steps[theirs].mark)

    def _suspects(self) -> list[int]:
        """The steps that both builds make, that differ, and that the wrong value descends from."""
        found, waiting = set(), [self._ours.end]
        while waiting:
            index = waiting.pop()
            if index is None or index in found:
                continue
            if index not in self._twins or self._error(index, self._twins[index]) > self._rtol:
                found.add(index)
                waiting += self._ours.steps[index].inputs
        return sorted(found & self._twins.keys())

    def _own_detach(self) -> Origin:
        lines = {(each.location, each.inside) for each in self._theirs.detaches}
        own = {each for each in self._ours.detaches if (each.location, each.inside) not in lines}
        is_one_line = len({(each.location, each.inside) for each in own}) == 1
        last = next((each for each in reversed(self._ours.detaches) if each in own), None)
        return Origin(stage="tracing", sources=(last,) if last and is_one_line else (), backward=True)

    def _other_path(self, ours: int | None, theirs: int | None) -> Origin | None:
        """For two values in the same place, which different steps gave."""
        steps, others, in_both = self._ours.steps, self._theirs.steps, set(self._twins.values())
        skipped = None if theirs is None or theirs in in_both else others[theirs]
        cut_off = skipped and skipped.backward and any(each.source == skipped.source for each in steps)
        if cut_off and (detach := self._own_detach()).sources:  # its forward ran, and its gradient never came
            return detach
        if ours is not None and ours not in self._twins:
            lines = _run_alone(steps, ours, set(self._twins), others, self._rtol)
            return Origin(stage="tracing", sources=() if cut_off else lines, backward=steps[ours].backward)
        if theirs is None or skipped is None:
            return None
        lines = () if cut_off else _run_alone(others, theirs, in_both, steps, self._rtol)
        return Origin(stage="tracing", sources=lines, backward=skipped.backward, skipped=True)

    def _made_at(self, index: int) -> Origin | None:
        step, twin = self._ours.steps[index], self._theirs.steps[self._twins[index]]
        if step.operator.startswith(COLLECTIVE):  # this rank gave it nothing wrong, so another did
            return Origin(stage="tracing")
        pairs = list(zip(step.inputs, twin.inputs, strict=False))
        alike = [pair for pair in pairs if pair[0] is not None and self._twins.get(pair[0], -1) == pair[1]]
        handed_on = max((self._error(*pair) for pair in alike), default=0.0)
        if self._error(index, self._twins[index]) <= _JUMP * handed_on:
            return None
        others = [pair for pair in pairs if pair not in alike and self._error(*pair) > self._rtol]
        if origin := next(filter(None, (self._other_path(*pair) for pair in others)), None):
            return origin
        if others and step.backward:  # another gradient arrived here, and this line did not make it
            return self._own_detach()
        # From inputs that are only nearly equal, cancellation alone can make a large error.
        if others or step.constants != twin.constants or not any(self._error(*pair) for pair in pairs):
            return Origin(stage="tracing", sources=(step.source,), backward=step.backward)
        return None

    def origin(self) -> Origin | None:
        ours, theirs = self._ours, self._theirs
        if ours.end_mark is None or theirs.end_mark is None:
            return self._own_detach() if ours.end_mark is not theirs.end_mark else None
        error = ours.end_mark.distance(theirs.end_mark)
        written_by_one = error and (ours.end is None) != (theirs.end is None)
        if error <= self._rtol and not written_by_one:
            return None
        found = next(filter(None, map(self._made_at, self._suspects())), None) or self._other_path(ours.end, theirs.end)
        return found or (Origin(stage="tracing") if error > _JUMP * self._rtol else None)


def origin(ours: OpTrace, theirs: OpTrace, rtol: float) -> Origin | None:
    """None if tracing leaves the value as eager has it."""
    return _Divergence(ours, theirs, rtol).origin()

"""Recompiles, grouped by call, with their failed guards ranked and put in plain words."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compile_gate.schema.measurement import Event, When
from compile_gate.text.wording import quote
from compile_gate.torch_compat import frames
from compile_gate.torch_compat.dynamo import Message, Position
from compile_gate.worker.observers.attached import Observers

# Each row is (kind, pattern, wording), and the likeliest cause comes first. torch's own order is no guide: the first
# guard that it names is often a flag that changed only as a side effect.
_GUARDS = (
    ("value", r"(.+?) == (-?[\d.]+(?:e-?\d+)?|'.*')$", "{0} is no longer {1}"),
    ("shape", r"tensor '(.+)' size mismatch at index (\d+)\. expected (\w+), actual (\w+)",
     "dimension {1} of {0} went from {2} to {3}"),
    ("shape", r"tensor '(.+)' rank mismatch\. expected (\w+), actual (\w+)", "{0} went from {1} dimensions to {2}"),
    ("dtype", r"tensor '(.+)' dtype mismatch\. expected (\w+), actual (\w+)", "{0} went from {1} to {2}"),
    ("layout", r"tensor '(.+)' stride mismatch at index (\d+)\. expected (\w+), actual (\w+)",
     "stride {1} of {0} went from {2} to {3}"),
    ("mode", r"tensor '(.+)' requires_grad mismatch", "{0} changed whether it requires grad"),
    ("mode", r"tensor '(.+)' dispatch key set mismatch", "{0} changed its device or inference mode"),
    ("shape", r"(.*\.(?:size|stride)\(\)\[.*)", "{0} no longer holds for the new shape"),
    ("mode", r"GLOBAL_STATE changed: (.*)", "the global setting {0} changed"),
    ("attribute", r"(.+) is None$", "{0} is no longer None"),
    ("length", r"len\((.+)\) == (\d+)", "the length of {0} is no longer {1}"),
    ("object", r"___check_obj_id\((.+), \d+\)", "{0} is another object"),
    ("object", r"___check_type_id\((.+), \d+\)", "{0} has another type"),
    ("attribute", r"(?:not )?(?:hasattr|___dict_contains)\((.+)\)", "an attribute or key came or went: {0}"),
    ("flag", r"(.+?) (?:==|is) (True|False)$", "{0} is no longer {1}"),
    ("other", r"(.*)", "{0} no longer holds"),
)  # fmt: skip
_FUNCTION = re.compile(r"(?:function \S+ in|function: '.*' \() ?(.+?):(\d+)")
_COMMENT = re.compile(r"# (\S+\.py):(\d+) in ")
_MAX_REASONS = 4
# How Dynamo names the result of the operation that broke the graph, when the next graph receives it.
_BREAK_RESULT = re.compile(r"___stack\d+")


@dataclass(frozen=True)
class _Guard:
    """A failed guard. `rank` is its row in `_GUARDS`, so a lower rank is a likelier cause."""

    rank: int
    kind: str
    words: str
    stack: list[frames.Frame]
    on_break_result: bool


def _tidy(source: str) -> str:
    """Return a guard's condition with Dynamo's internal names rewritten as the user would write them."""
    source = re.sub(r"\._(?:modules|buffers|parameters)\['(\w+)'\]", r".\1", source)
    source = re.sub(r"___as_tensor\((.*)\)\.item\(\)", r"\1", source)
    source = _BREAK_RESULT.sub("<result of the break>", source)
    return re.sub(r"\bG\['(\w+)'\]", r"\1", source)[:160]


def _guards(message: Message) -> Iterator[_Guard]:
    """Yield the failed guards that a recompile message lists."""
    function = [(found[1], int(found[2]))] if (found := _FUNCTION.search(message.text)) else []
    for entry in re.split(r"^\s*(?:- |last reason: )\d+/\d+\S*: ", message.text, flags=re.MULTILINE)[1:]:
        for part in entry.partition("\n")[0].split("; "):
            named = [(frames.by_suffix(file), int(line)) for file, line in _COMMENT.findall(part)]
            used = [(file, line) for file, line in named if file]
            source = part.partition("  #")[0].strip()
            condition = _tidy(source)
            for rank, (kind, pattern, words) in enumerate(_GUARDS):
                if match := re.match(pattern, condition):
                    values = (value if value.isdigit() else quote(value) for value in match.groups())
                    stack = [*message.stack, *function, *frames.in_text(entry), *used]
                    yield _Guard(rank, kind, words.format(*values), stack, bool(_BREAK_RESULT.search(source)))
                    break


def _when(position: Position) -> When:
    return When(pass_index=position[0], call=position[1]) if position else When()


def explain(messages: Sequence[Message], kind: str | None = None, count: int = 1) -> Event:
    """Return one event for related recompile messages. Its details are the failed guards, likeliest cause first."""
    guards = sorted((guard for message in messages for guard in _guards(message)), key=lambda guard: guard.rank)
    best = [guard for guard in guards if guard.rank == guards[0].rank]
    stack = next((guard.stack for guard in best if frames.own(guard.stack)), messages[0].stack)
    reasons = list(dict.fromkeys(guard.words for guard in guards))
    if len(reasons) > _MAX_REASONS:
        reasons[_MAX_REASONS:] = [f"{len(reasons) - _MAX_REASONS} more guards failed"]
    kind = kind or (guards[0].kind if guards else "other")
    return dataclasses.replace(
        frames.event(stack, kind, count=count, details=reasons or ["torch gave no reason"]),
        when=_when(messages[0].position),
        on_break_result=bool(guards) and guards[0].on_break_result,
    )


def read(observers: Observers) -> tuple[Event, ...]:
    """Return one event for each call that recompiled.

    One cause recompiles every frame between graph breaks, so an event's count is that of the frame that recompiled
    most.
    """
    observers.dynamo.require("recompiles")
    calls: dict[Position, list[Message]] = defaultdict(list)
    for message in observers.dynamo.recompiles:
        calls[message.position].append(message)
    return tuple(
        explain(group, count=max(Counter(message.text.partition("\n")[0] for message in group).values()))
        for group in calls.values()
    )


def unsettled(observers: Observers) -> Event | None:
    """Return an event for the first compile in the third pass or later, or None. Recompiles take priority.

    The second pass may still compile, because it sees state that the first one created.
    """
    watch = observers.dynamo
    late = [message for message in watch.recompiles if message.position and message.position[0] >= 2]
    if late:
        return explain([message for message in late if message.position == late[0].position])
    fresh = next((graph for graph in watch.graphs if graph.position and graph.position[0] >= 2), None)
    return Event(kind="other", when=_when(fresh.position), details=("a new function was compiled",)) if fresh else None

"""The `collectives` check: gates their count and bytes by kind, and requires all ranks to compile the same graphs."""

from collections.abc import Iterator

from compile_gate.checks.shared.amounts import Amount
from compile_gate.checks.shared.check import (
    COST_CHECKS,
    NEEDED_TO_REPLAY,
    Canary,
    Check,
    Figures,
    Group,
)
from compile_gate.checks.shared.context import CheckContext, Headline, Outcomes
from compile_gate.checks.shared.known_events import EventReport, judge_events, total
from compile_gate.schema.finding_kinds import FindingKind
from compile_gate.schema.measurement import BaselineData, Event, RankDivergence
from compile_gate.schema.results import Finding
from compile_gate.schema.variants import Trait
from compile_gate.text.wording import quote

# For each way in which ranks diverge: the words that complete "The ranks ...", and the fix.
_DIVERGENCES: dict[FindingKind, tuple[str, str]] = {
    "ranks_communicate_apart": (
        "issue different collectives",
        "Every rank must issue each collective: take it out of code that only some run.",
    ),
    "ranks_compile_apart": (
        "compile different graphs",
        "Move the branch on the rank out of the compiled code. If they are meant to differ, as in a pipeline, "
        "set `allow_different_graphs = true` in the rule.",
    ),
}


def _describe_step(rank: int, event: Event | None) -> str:
    """Return a clause that says what one rank does at the point where the ranks diverge."""
    if event is None:
        return f"rank {rank} has nothing more"
    text = f"rank {rank} has {quote(event.kind)}"
    for detail in event.details:
        text += f" of {detail}"
    if event.location:
        text += f" at {quote(event.location)}"
    return text


def describe_divergence(context: CheckContext, divergence: RankDivergence, kind: FindingKind) -> Finding:
    """Return the finding for two ranks that diverge. `kind` is a key of `_DIVERGENCES`."""
    how, fix = _DIVERGENCES[kind]
    first = _describe_step(divergence.ranks[0], divergence.steps[0])
    second = _describe_step(divergence.ranks[1], divergence.steps[1])
    at = next((event for event in divergence.steps if event and event.location), None)
    message = f"The ranks {how}: {first}, where {second}."
    return context.finding("collectives", kind, message, at, fix=fix, ranks=divergence.ranks)


def judge(context: CheckContext) -> Outcomes:
    """Report ranks that compile different graphs, new collectives, and a rise in the bytes of each kind."""

    def describe(event: Event) -> EventReport:
        fix = "Let the value ride along in a collective that is there already, or issue this one less often."
        return EventReport(phrase=f"collective: {quote(event.kind)}, {event.count:g} per call", fix=fix)

    now, rule = context.now.collectives, context.rules.collectives
    before = context.baseline.collectives
    if context.now.other_graphs and not rule.allow_different_graphs:
        yield describe_divergence(context, context.now.other_graphs, "ranks_compile_apart")
    if now is None:
        return
    yield from judge_events(
        context, "collectives", "collective", now.events, before.events if before else None, describe
    )
    for kind, size in now.size_bytes.items():
        earlier = before.size_bytes.get(kind, 0) if before else None
        yield from Amount("collectives", f"bytes in {kind}", size, earlier, rule.tolerance, rule.floor, "B").judge(
            context
        )


def headlines(data: BaselineData) -> Iterator[Headline]:
    """Yield the number of collectives in a call, and their bytes."""
    if data.collectives:
        yield Headline(name="collectives", value=total(data.collectives.events))
        yield Headline(name="bytes in collectives", value=sum(data.collectives.size_bytes.values()), unit="B")


CHECK = Check(
    name="collectives",
    group=Group.COMPILED,
    judge=judge,
    headlines=headlines,
    figures=(Figures("collectives", "probes.collectives:read"),),
    canaries=(Canary("chatty", located=True),),
    needs=(*NEEDED_TO_REPLAY, Trait.RANKS),
    explains=("fallback", "host_syncs", *COST_CHECKS),
    one_story=True,
)

"""`graph_breaks`: by kind and offending operation, not by total."""

from collections.abc import Iterator

from compile_gate.judge.evidence import Evidence, Headline, Outcomes
from compile_gate.judge.known import judge_events, total
from compile_gate.records.measurement import Event, Facts
from compile_gate.records.results import Finding
from compile_gate.records.wording import quote

_FIXES = (
    (("item", "tolist", "scalar_dense", "numpy"), "Keep the value a tensor, or read it outside the compiled region."),
    (
        ("branching", "jump", "assert"),
        "Use `torch.where` or `torch.cond`, or move the test out of the compiled region.",
    ),
    (("logg", "print", "warn"), "Log outside the compiled region, or only `if not torch.compiler.is_compiling()`."),
    (("dynamic shape", "nonzero", "data dependent"), "Use a mask of fixed shape, so that no shape depends on data."),
    (("backward",), "Compile the model and the loss, and call `backward()` outside them."),
    (("disable", "graph_break"), "If the break is meant, accept it; if not, remove the call that asks for it."),
    (("skipped", "builtin"), "Call it outside the compiled region, or wrap it in `torch.library.custom_op`."),
)


def judge(evidence: Evidence, check: str) -> Outcomes:
    def describe(event: Event) -> Finding:
        text = f"{event.kind} {event.operation}".lower()
        operation = f" ({quote(event.operation)})" if event.operation not in event.kind else ""
        # A new torch may break inside itself where the old one did not, and the user can do nothing about it.
        milder = {"severity": "warn"} if event.internal and evidence.torch_changed else {}
        return evidence.finding(
            "graph_breaks",
            f"Graph break{' inside torch' if event.internal else ''}: {quote(event.kind)}{operation}.",
            event,
            details=event.details,
            fix=next((fix for signs, fix in _FIXES if any(sign in text for sign in signs)), ""),
            **milder,
        )

    before = evidence.before.graph_breaks if evidence.before else None
    yield from judge_events(evidence, "graph_breaks", "graph break", evidence.now.graph_breaks, before, describe)


def headlines(facts: Facts) -> Iterator[Headline]:
    if facts.graph_breaks is not None:
        yield Headline(name="graph breaks", value=total(facts.graph_breaks))

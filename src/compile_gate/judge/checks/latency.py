"""`latency`: of the whole call and of its stages, against the baseline or the base revision, and against budgets."""

import math
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from compile_gate.judge.amounts import over_budget
from compile_gate.judge.evidence import Evidence, Gap, Headline, LookedAt, More, Outcomes
from compile_gate.judge.timing import statistics
from compile_gate.judge.timing.statistics import Estimate
from compile_gate.judge.timing.verdicts import TimedCase, limit_of
from compile_gate.records.measurement import Facts, differences
from compile_gate.records.quantities import show, show_change
from compile_gate.records.results import Figure
from compile_gate.records.timing import Series
from compile_gate.records.wording import capital, quote


def _times(series: Series | None, stage: str | None) -> Sequence[float]:
    if series is None:
        return ()
    return series.typical_us if stage is None else series.stages_us.get(stage, ())


def _can_pair(evidence: Evidence, timed: TimedCase) -> bool:
    """Both revisions share this environment, so a pair cannot acquit a package that is not the baseline's."""
    if evidence.pairing != "base" or evidence.before is None:
        return False
    same_software = not differences(evidence.before.environment.software(), evidence.now.environment.software())
    return same_software or timed.stored is None


def _ratios(timed: TimedCase, stage: str | None) -> Sequence[float]:
    if stage is None:
        return timed.timing.base_ratios
    base = _times(timed.timing.base, stage)
    head = _times(timed.timing.subject, stage)[-len(base) :] if base else ()
    return [ours / theirs for ours, theirs in zip(head, base, strict=True)]


def _who_slowed(timed: TimedCase, limit: float) -> tuple[str, ...]:
    if not timed.stored or (eager := timed.against_stored.eager_change) is None:
        return ()
    eager -= timed.against_stored.host_change or 0
    change = math.expm1(eager)
    if eager > limit:
        return (f"Eager got slower too ({show_change(change)}): the code does more work, or the machine is slower.",)
    return (f"Only the compiled build got slower; eager moved by {show_change(change)}.",)


def _method(timed: TimedCase, paired: bool) -> str:
    if paired:
        return ", timed beside the base revision"
    host = timed.against_stored.host_change
    if host is None or abs(host) < 0.005:
        return ""
    return f", allowing for a host that is {abs(math.expm1(host)):.0%} {'slower' if host > 0 else 'faster'} today"


def _verdict(timed: TimedCase, name: str, now_us: float, estimate: Estimate, paired: bool) -> Outcomes:
    evidence, rule = timed.evidence, timed.evidence.rules.latency
    before_us = now_us / math.exp(estimate.mean)
    limit = limit_of(rule.tolerance, rule.floor, before_us)
    status = timed.status(estimate, limit, paired=paired)
    low, high = estimate.interval()
    claim = (
        f"{name} went from {show(before_us, 'us')} to {show(now_us, 'us')} ({show_change(math.expm1(estimate.mean))})"
        f"{_method(timed, paired)}."
    )
    if status == "worse":
        details = _who_slowed(timed, limit) if name == "latency" else ()
        yield evidence.finding("latency", capital(claim), details=details, acceptable=True)
    elif status == "inconclusive":
        yield from timed.undecided("latency", claim, estimate, limit, paired=paired)
    yield Figure(
        check="latency",
        name=name,
        unit="us",
        now=now_us,
        baseline=before_us,
        low=low,
        high=high,
        allowed=show_change(math.expm1(limit)),
        detectable=estimate.detectable(limit, timed.alpha, timed.most),
        status=status,
    )


def _compare(timed: TimedCase, stage: str | None) -> Outcomes:
    evidence, rule = timed.evidence, timed.evidence.rules.latency
    name = "latency" if stage is None else f"stage {quote(stage)}"
    now, before = _times(timed.timing.subject, stage), _times(timed.stored.subject if timed.stored else None, stage)
    now_us = geometric_mean(now)
    limit = limit_of(rule.tolerance, rule.floor, geometric_mean(before or now))
    stored = timed.against_stored.estimate(now, before, limit) if before else None
    suspected = stored is not None and stored.mean > limit
    if ratios := _ratios(timed, stage):
        paired = statistics.against_value(ratios, 1.0, timed.noise)
        yield from _verdict(timed, name, now_us, paired, paired=True)
        if stored and suspected and stage is None and paired.mean <= limit:
            message = (
                f"Drift on the base: latency is {show_change(math.expm1(stored.mean))} against the stored baseline, "
                "but the base revision is as slow today. This change is not the cause."
            )
            proven = stored.mean > stored.needed(limit, timed.alpha)
            yield evidence.finding("latency", message, severity="warn" if proven else "info", inherited=True)
        return
    if stage is None or suspected:
        wanted = suspected or stored is None
        if wanted and _can_pair(evidence, timed) and not timed.timing.base and not evidence.final:
            yield More(processes=1, paired=True)
    if stored:
        yield from _verdict(timed, name, now_us, stored, paired=False)
        return
    yield Figure(check="latency", name=name, unit="us", now=now_us)
    if stage is None and timed.other_hardware:
        yield evidence.finding(
            "latency",
            "Times were not compared: the baseline comes from other hardware.",
            severity="warn",
            details=tuple(map(quote, timed.other_hardware)),
            fix="Give each kind of machine its own `--runner`, or pass `--base REF` for a paired run.",
        )
    elif stage is None or timed.stored:
        yield from evidence.unrecorded("latency", None)


def _budget(timed: TimedCase, name: str, times: Sequence[float], budget_us: float) -> Outcomes:
    estimate = statistics.against_value(times, budget_us, timed.noise)
    status, now_us = timed.status(estimate, 0.0), geometric_mean(times)
    finding = over_budget(timed.evidence, "latency", name, now_us, budget_us, "us")
    if status == "worse":
        yield finding
    elif status == "inconclusive":
        yield from timed.undecided("latency", finding.message, estimate, 0.0)
    yield Figure(
        check="latency",
        name=f"{name} budget",
        unit="us",
        now=now_us,
        allowed=f"≤ {show(budget_us, 'us')}",
        detectable=estimate.detectable(0.0, timed.alpha, timed.most),
        status="unchanged" if status == "better" else status,
    )


def judge(evidence: Evidence, check: str) -> Outcomes:
    if evidence.now.timing is None:
        return
    timed, rule = TimedCase(evidence, evidence.now.timing), evidence.rules.latency
    subject = timed.timing.subject
    yield LookedAt(count=timed.timing.processes, unit="process")
    for name in evidence.now.about.stages if evidence.now.about else ():
        if name not in subject.stages_us:
            yield Gap(
                reason=f"the stage {quote(name)} never ran outside a compiled graph, where timing it would add a break",
                fix="Compile the stages one by one, or use `Reported`.",
            )
    stored = evidence.before.timing.subject.stages_us if evidence.before and evidence.before.timing else {}
    for name in rule.max_stage:
        if name in stored and name not in subject.stages_us:
            yield evidence.finding(check, f"Stage {quote(name)} has a budget, and is no longer timed.", acceptable=True)
    for stage in (None, *subject.stages_us):
        yield from _compare(timed, stage)
    budgets = [("latency", subject.typical_us, rule.max), ("p95 latency", subject.p95_us, rule.max_p95)]
    budgets += [(f"stage {quote(name)}", times, rule.max_stage.get(name)) for name, times in subject.stages_us.items()]
    for name, times, budget_us in budgets:
        if budget_us is not None:
            yield from _budget(timed, name, times, budget_us)
    if evidence.before is None and timed.timing.disturbances:
        message = "The machine was disturbed, so these times would make a lenient baseline."
        yield evidence.finding("latency", message, severity="warn", details=timed.timing.disturbances)


def headlines(facts: Facts) -> Iterator[Headline]:
    if facts.timing:
        yield Headline(name="latency", value=facts.timing.subject.latency_us, unit="us")
        for name, times in facts.timing.subject.stages_us.items():
            yield Headline(name=f"stage {name}", value=sum(times) / len(times), unit="us")

"""From what is known about a case to its measurement and its result. Pure."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from compile_gate.engine.cases import base_notes
from compile_gate.engine.cases.brief import Brief, of_base
from compile_gate.engine.cases.knowledge import SAMPLING, Known
from compile_gate.engine.cases.steps import Failed
from compile_gate.engine.timing.samples import summarize
from compile_gate.judge import accounts, arbiter, distances, growth, programs, same_work, wording
from compile_gate.judge.case import judge_case
from compile_gate.judge.checks import collectives, fallback
from compile_gate.judge.evidence import Evidence, More, Pairing
from compile_gate.records.baselines import facts_of
from compile_gate.records.checks import CHECKS, TIMED
from compile_gate.records.errors import UsageError
from compile_gate.records.measurement import Event, Facts, Measurement, Missing, by_rank, of_ranks
from compile_gate.records.results import Account, CaseResult, Failure, Finding, verdict_of
from compile_gate.records.variants import ALIGNED, EAGER, REFERENCE, Variant
from compile_gate.records.wording import capital, quote

_FROM_EAGER = {figures.field for check in CHECKS.values() for figures in check.figures if figures.from_eager}


def time_is_spent(brief: Brief, known: Known) -> bool:
    return known.seconds.get(SAMPLING, 0.0) > brief.rules.latency.time_budget / 1e6


def _result(
    brief: Brief, findings: tuple[Finding, ...] = (), errors: tuple[Failure, ...] = (), **rest: Any
) -> CaseResult:
    rest.setdefault("verdict", verdict_of(findings, errors))
    rest["renamed_from"] = brief.stored_as
    spec = brief.spec
    return CaseResult(id=spec.id, runner=brief.runner, findings=findings, errors=errors, location=spec.location, **rest)


def _notes(brief: Brief, known: Known, failed: bool) -> Iterator[Finding]:
    """What the case was compared with, wherever that is not what the reader would assume."""
    if brief.stored_as:
        message = f"It was {quote(brief.stored_as)}, and was compared with that baseline."
        fix = "" if brief.refreshing else "Move the file with `compile-gate refresh`."
        yield Finding(check="baseline", severity="warn", message=message, fix=fix, acceptable=True)
    if known.base_problem:
        yield base_notes.could_not_run(known.base_problem)
    elif known.base == "absent":
        yield base_notes.LACKS_THE_CASE
    elif known.base_doubt:
        yield base_notes.cannot_acquit(known.base_doubt)
    elif brief.baseline_edited and (brief.against or failed):
        yield base_notes.EDITED_BASELINE


def _none_measured(brief: Brief, reason: str) -> tuple[Account, ...]:
    return tuple(
        accounts.left_out(check, brief.rules, brief.checks)
        or Account(check=check, status="not_measured", reason=reason)
        for check in CHECKS
    )


def not_for_this_device(brief: Brief, reason: str) -> CaseResult:
    message = "It has a baseline for this runner, but `devices` no longer lets it run here."
    stale = (Finding(check="baseline", severity="warn", message=message),) if brief.stored else ()
    return _result(brief, stale, verdict="warn" if stale else "skip", skip_reason=reason)


def skipped(brief: Brief, reason: str) -> CaseResult:
    if brief.stored is None:
        return _result(brief, verdict="skip", skip_reason=reason)
    message = (
        f"It was skipped ({quote(reason)}), although it has a baseline for this runner. "
        "Make it run here, or delete that baseline."
    )
    error = Failure(phase="skip", message=message)
    return _result(brief, errors=(error,), skip_reason=reason, checks=_none_measured(brief, "the case was skipped"))


def _fault_behind(brief: Brief, failed: Failed) -> Finding | None:
    """A failure is a finding if ranks parted, or if only the compiled build raised."""
    refusal, place = failed.refusal, failed.refusal.location
    evidence = Evidence(Measurement(environment=brief.environment), None, brief.rules, brief.checks)
    if refusal.parting:
        return collectives.describe_parting(evidence, refusal.parting, "issue different collectives")
    if refusal.kind != "raised" or not failed.variant.compiled:
        return None
    raised = Event(
        kind="unexported" if refusal.exporting else "raised",
        file=place.file if place else None,
        line=place.line if place else None,
        code=refusal.code,
        details=(f"In the {failed.failure.phase}: {refusal.message}",),
        output_overwritten=refusal.output_overwritten,
    )
    return dataclasses.replace(fallback.describe_fault(evidence, raised), ranks=refusal.ranks)


def unmeasured(brief: Brief, known: Known, failed: Failed) -> CaseResult:
    """The result of a case whose build failed."""
    refusal, error = failed.refusal, failed.failure
    if refusal.kind == "skip":
        return skipped(brief, refusal.message)
    if refusal.kind == "declaration":
        raise UsageError(f"{refusal.location or brief.spec.location}: {brief.spec.id}: {refusal.message}")
    if refusal.kind == "gate":
        error = dataclasses.replace(error, message=f"{capital(error.message)}. That is no fault of the case.")
    ended = _none_measured(brief, f"the {failed.variant.label} failed")
    notes = tuple(_notes(brief, known, failed=False))
    new = brief.stored is None and known.base != "present"
    finding = _fault_behind(brief, failed)
    if finding is None or finding.check not in brief.checks:
        return _result(brief, notes, (error,), checks=ended, new=new)
    judged_one = Account(check=finding.check, status="judged", looked_at=1, unit="call")
    ended = tuple(judged_one if account.check == finding.check else account for account in ended)
    # If the rule only warns, there is still nothing that was measured.
    return _result(brief, (finding, *notes), () if finding.severity == "fail" else (error,), checks=ended, new=new)


def _ranks(known: Known, variant: Variant) -> range:
    return range(1 + len(known.counted[variant].other_ranks))


def _joined(known: Known, subject: Variant, eager: Variant, rank: int) -> Measurement:
    """What one revision's subject counted, with what only its eager build can count."""
    found, from_eager = (
        by_rank(known.counted[each])[rank] if each in known.counted else None for each in (subject, eager)
    )
    assert found
    # The compiled build adds torch's own late imports, so the eager build shows best what the case imports.
    packages = known.built.get(eager, known.built[subject]).packages
    environment = dataclasses.replace(found.environment, packages=packages)
    found = dataclasses.replace(found, environment=environment, share_lines=growth.line_hashes(found.shares))
    if from_eager is None or eager == subject:
        return found
    fields = {field: getattr(from_eager, field) for field in _FROM_EAGER}
    return dataclasses.replace(found, missing=(*found.missing, *from_eager.missing), **fields)


def _with_values(brief: Brief, known: Known, now: Measurement, rank: int) -> Measurement:
    if known.comparison is None or known.is_broken(brief.recorded):
        return now
    values = by_rank(known.comparison)[rank]
    values = dataclasses.replace(
        values, reference_problem="" if values.reference_dtype else known.unavailable.get(REFERENCE, "")
    )
    if now.outputs and "numerics" in brief.recorded and brief.subject != EAGER:
        now = dataclasses.replace(now, outputs=arbiter.with_rounding(now.outputs, values, brief.rules))
    if brief.subject != EAGER and not brief.spec.command:
        now = dataclasses.replace(now, distances=distances.measure(values, brief.rules, brief.recorded))
    values = arbiter.real_differences(values, brief.rules)
    missing = now.missing
    if problem := known.unavailable.get(ALIGNED):
        reason = f"the build with aligned random numbers failed ({problem}), so only distributions were compared"
        missing += (Missing(check="randomness", reason=reason),)
    mismatches = tuple(wording.mismatches(values, brief.rules, brief.spec.eager_only))
    return dataclasses.replace(now, values=values, mismatches=mismatches, missing=missing)


def _with_times(brief: Brief, known: Known, now: Measurement) -> Measurement:
    if not known.samples or known.is_broken(brief.timed):
        return now
    samples = list(known.samples.values())
    blocks = [block for sample in samples for block in sample.blocks["subject"]]
    runs, unsettled = now.graph_runs, now.unsettled
    if runs and brief.spec.processes == 1:  # a block is of whichever rank was the slowest
        timed = {block.graph_runs for block in blocks if block.graph_runs is not None}
        runs = dataclasses.replace(runs, later=tuple(sorted(timed.union(runs.later))))
    if not unsettled and "recompiles" in brief.checks and any(block.compiled_meanwhile for block in blocks):
        unsettled = Event(kind="other", details=("something in it keeps changing",))
    return dataclasses.replace(now, timing=summarize(samples), graph_runs=runs, unsettled=unsettled)


def _measurement(brief: Brief, known: Known, rank: int) -> Measurement:
    now = _with_values(brief, known, _joined(known, brief.subject, EAGER, rank), rank)
    now = now if rank else _with_times(brief, known, now)
    now = dataclasses.replace(now, missing=(*now.missing, *known.broken, *brief.blind))
    return same_work.without_other_work(now, brief.measured)


def _base_facts(brief: Brief, known: Known, now: Measurement, rank: int) -> Facts:
    base = same_work.without_other_work(_joined(known, of_base(brief.subject), of_base(EAGER), rank), brief.measured)
    if base.compile_cost and base.compile_cost.autotuned:  # it took over the change's tuning, so it was not cold
        base = dataclasses.replace(base, compile_cost=dataclasses.replace(base.compile_cost, cold=False))
    if known.base_comparison:
        in_base = distances.measure_in_base(by_rank(known.base_comparison)[rank], brief.recorded)
        base = dataclasses.replace(base, distances=in_base)
    return facts_of(dataclasses.replace(base, environment=now.environment))  # one environment runs both revisions


def _judged(brief: Brief, known: Known, now: Measurement, pairing: Pairing) -> tuple[CaseResult, More | None]:
    before = brief.stored
    if pairing == "against":
        before = of_ranks([_base_facts(brief, known, now, rank) for rank in _ranks(known, of_base(brief.subject))])
    final = time_is_spent(brief, known)
    judgement = judge_case(
        Evidence(now, before, brief.rules, brief.checks, brief.cases, pairing, final, brief.refreshing)
    )
    located = [dataclasses.replace(each, location=each.location or brief.spec.location) for each in judgement.findings]
    result = _result(
        brief,
        (*located, *_notes(brief, known, any(each.severity == "fail" for each in located))),
        judgement.errors,
        figures=judgement.figures,
        checks=judgement.accounts,
        measurement=now,
        reference=before,
        new=before is None,
        program=programs.compare(now, before),
        growth=growth.where(now, before, judgement.figures),
    )
    return result, judgement.more


def judged(brief: Brief, known: Known) -> tuple[CaseResult, More | None]:
    """The result if the case ends now, and the further times that the judge would like."""
    now = of_ranks([_measurement(brief, known, rank) for rank in _ranks(known, brief.subject)])
    result, more = _judged(brief, known, now, None if known.base == "absent" else brief.pairing)
    failed = {each.check for each in result.findings if each.severity == "fail" and each.acceptable}
    convicts = bool(failed if brief.pairing == "against" else failed & TIMED)
    if not known.base_doubt or not brief.stored or convicts or (more and more.paired):
        return result, more
    # A base that may be running some of the change's code can convict, and nothing else.
    timing = now.timing and dataclasses.replace(now.timing, base=None, base_ratios=())
    return _judged(brief, known, dataclasses.replace(now, timing=timing), None)

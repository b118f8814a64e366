"""Gives each check a status, so that none passes without evidence.

A check ends as `judged`, `not_applicable`, `left_out` or `not_measured`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from compile_gate.checks.registry import CHECKS, TIMED, check_named
from compile_gate.checks.shared.check import Group
from compile_gate.checks.shared.context import CheckContext, LookedAt, NotApplicable, NotMeasured, Outcome
from compile_gate.config.checks import Rules
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.results import CheckStatus, Failure, Finding
from compile_gate.schema.variants import Trait
from compile_gate.text.wording import listed, quote

# The traits that an edit to a case's declaration can remove. The others depend on the machine, or are obvious if lost.
_DECLARED_TRAITS = (Trait.COMPILED, Trait.DYNAMO, Trait.TORCH_KERNELS, Trait.RANKS, Trait.REAL_RANKS, Trait.VALUES)


def left_out(check: str, rules: Rules, checks: frozenset[str]) -> CheckStatus | None:
    """Return the status of a check that its rule or a flag turns off, or None if it is on."""
    if rules.of(check).severity == "off":
        return CheckStatus(check=check, status="left_out", reason="its rule is off", left_out_by="rule")
    if check not in checks:
        return CheckStatus(
            check=check, status="left_out", reason="`--only` or `--skip` left it out", left_out_by="flag"
        )
    return None


def unjudged(check: str, context: CheckContext) -> CheckStatus | None:
    """Return the status of a check that is left out or does not apply, or None if the check must run."""
    status = left_out(check, context.rules, context.checks)
    if status:
        return status
    trait = check_named(check).lacking_trait(context.now.traits)
    if trait:
        return CheckStatus(check=check, status="not_applicable", reason=trait.value)
    return None


def lacks_a_hook(check: str, context: CheckContext) -> bool:
    """Whether a hook into torch that the check depends on has failed, so that its figures cannot be trusted."""
    return any(missing.check == check and missing.hook for missing in context.now.missing)


def gaps_of(check: str, context: CheckContext, outcomes: Sequence[Outcome]) -> list[NotMeasured]:
    """Return what the check should have examined and did not. The list is never empty if it showed no evidence."""
    unmeasured = [outcome for outcome in outcomes if isinstance(outcome, NotMeasured)]
    unmeasured += [
        NotMeasured(reason=missing.reason, fix=missing.fix) for missing in context.now.missing if missing.check == check
    ]
    if not unmeasured and _evidence(check, context, outcomes) is None:
        unmeasured.append(NotMeasured(reason="there was nothing to look at"))
    return list(dict.fromkeys(unmeasured))


def _evidence(check: str, context: CheckContext, outcomes: Sequence[Outcome]) -> LookedAt | NotApplicable | None:
    """Return the check's record of what it examined or why it does not apply; None if that or its data is missing."""
    if any(getattr(context.now, field) is None for field in check_named(check).needed_fields):
        return None
    for outcome in outcomes:
        if isinstance(outcome, NotApplicable) or (isinstance(outcome, LookedAt) and outcome.count):
            return outcome
    return None


def status_of(
    check: str, context: CheckContext, outcomes: Sequence[Outcome], gaps: Sequence[NotMeasured]
) -> CheckStatus:
    """Return the status of a check that ran. `gaps` holds what it could not measure."""
    evidence = _evidence(check, context, outcomes)
    reason = "; ".join(unmeasured.reason for unmeasured in gaps)
    if isinstance(evidence, LookedAt):
        return CheckStatus(check=check, status="judged", looked_at=evidence.count, unit=evidence.unit, reason=reason)
    if evidence and not gaps:
        return CheckStatus(check=check, status="not_applicable", reason=evidence.reason)
    return CheckStatus(check=check, status="not_measured", reason=reason)


def _is_an_error(check: str, context: CheckContext) -> bool:
    """Whether a failed probe of this check is an error, and not just a warning.

    A failed probe normally warns, so that a case that cannot be fully measured is still gated on the rest. It is an
    error if a regression could slip through: the check is one that shows that the case is correct and compiled, or the
    baseline has the figures that are now lost. It is also an error if the user's own function failed.
    """
    failed_probes = [missing for missing in context.now.missing if missing.check == check and missing.blind]
    if not failed_probes:
        return False
    recorded = all(getattr(context.before, field, None) is not None for field in check_named(check).needed_fields)
    essential = check_named(check).group is Group.RIGHT or check == "fallback"
    return essential or recorded or any(missing.users_code for missing in failed_probes)


def reports_of(
    gaps: Mapping[str, Sequence[NotMeasured]], statuses: Sequence[CheckStatus], context: CheckContext
) -> Iterator[Finding | Failure]:
    """Yield one warning for each thing that was not measured, however many checks it affects.

    Where a failed probe is an error, yield a `Failure` for each affected check instead.
    """
    partly = {status.check for status in statuses if status.status == "judged"}
    warned: dict[NotMeasured, list[str]] = defaultdict(list)
    for check, of_the_check in gaps.items():
        for unmeasured in of_the_check:
            if unmeasured.is_error or _is_an_error(check, context):
                message = f"{quote(check)} could not be measured: {unmeasured.reason}. {unmeasured.fix}".rstrip()
                yield Failure(phase="probe", message=message, check=check)
            else:
                warned[unmeasured].append(check)
    for unmeasured, checks in warned.items():
        extent = " in full" if partly.issuperset(checks) else ""
        message = f"{listed([quote(check) for check in checks])} could not be measured{extent}: {unmeasured.reason}."
        yield context.finding(
            checks[0], "not_measured", message, subject=", ".join(checks), severity="warn", fix=unmeasured.fix
        )


def lost_checks(now: BaselineData, before: BaselineData) -> dict[str, Trait]:
    """Return the checks that no longer apply because the case's declaration changed, each with the trait it lacks."""
    lost = {}
    for name, check in CHECKS.items():
        trait = check.lacking_trait(now.traits)
        if trait and trait in _DECLARED_TRAITS and not check.lacking_trait(before.traits):
            lost[name] = trait
    return lost


def no_longer_judged(context: CheckContext) -> Iterator[Finding]:
    """Report checks that have stopped applying. Their figures are lost, which must be accepted like any regression."""
    if context.before is None:
        return
    lost = lost_checks(context.now, context.before)
    checks = [check for check in lost if check in context.checks and check_named(check).group is not Group.RIGHT]
    if not checks:
        return
    trait = lost[checks[0]]
    if trait is Trait.COMPILED:
        message, severity = "The case is now eager-only.", context.rules.of(checks[0]).severity
    else:
        message, severity = f"The case has changed: {trait.value}.", "fail"
    details = (f"No longer judged: {listed([quote(check) for check in checks])}.",)
    yield context.finding(checks[0], "no_longer_judged", message, details=details, acceptable=True, severity=severity)


def limits_of_the_group(context: CheckContext) -> Iterator[Finding]:
    """Note what is not checked when ranks are simulated or share a device, since a reader would assume that it is."""
    traits, ranks = context.now.traits, context.now.definition.get("ranks")
    if Trait.REAL_RANKS not in traits:
        message = f"One process played rank 0 of {ranks}, so values and times are not judged."
        yield Finding(check="baseline", kind="simulated_ranks", subject=str(ranks), severity="info", message=message)
    elif Trait.OWN_DEVICE not in traits and context.checks & TIMED:
        message = f"The {ranks} ranks shared one device, over gloo, so times are not judged."
        yield Finding(check="baseline", kind="shared_device", subject=str(ranks), severity="info", message=message)

"""The rule that no check passes without evidence: each ends as judged, not applicable, left out or not measured."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from compile_gate.checks.shared.context import CheckContext, LookedAt, NotApplicable, NotMeasured, Outcome
from compile_gate.config.checks import CHECKS, TIMED, Group, Rules, lacking_trait, needed_fields
from compile_gate.schema.measurement import BaselineData
from compile_gate.schema.results import CheckStatus, Failure, Finding
from compile_gate.schema.variants import Trait
from compile_gate.text.wording import listed, quote

# A change to a case's declaration can take these away. The others come and go with the machine, or are in plain sight.
_DECLARED = (Trait.COMPILED, Trait.DYNAMO, Trait.RANKS, Trait.REAL_RANKS, Trait.VALUES)


def left_out(check: str, rules: Rules, checks: frozenset[str]) -> CheckStatus | None:
    if rules.of(check).severity == "off":
        return CheckStatus(check=check, status="left_out", reason="its rule is off", left_out_by="rule")
    if check not in checks:
        return CheckStatus(
            check=check, status="left_out", reason="`--only` or `--skip` left it out", left_out_by="flag"
        )
    return None


def unjudged(check: str, context: CheckContext) -> CheckStatus | None:
    """The account of a check whose judge need not run."""
    if account := left_out(check, context.rules, context.checks):
        return account
    if trait := lacking_trait(check, context.now.traits):
        return CheckStatus(check=check, status="not_applicable", reason=trait.value)
    return None


def gaps_of(check: str, context: CheckContext, outcomes: Sequence[Outcome]) -> list[NotMeasured]:
    """What the check should have examined and did not. If it shows no evidence at all, there is always a gap."""
    gaps = [outcome for outcome in outcomes if isinstance(outcome, NotMeasured)]
    gaps += [NotMeasured(reason=each.reason, fix=each.fix) for each in context.now.missing if each.check == check]
    if not gaps and _proof(check, context, outcomes) is None:
        gaps.append(NotMeasured(reason="there was nothing to look at"))
    return list(dict.fromkeys(gaps))


def _proof(check: str, context: CheckContext, outcomes: Sequence[Outcome]) -> LookedAt | NotApplicable | None:
    if any(getattr(context.now, field) is None for field in needed_fields(check)):
        return None
    proofs = (
        each for each in outcomes if isinstance(each, NotApplicable) or (isinstance(each, LookedAt) and each.count)
    )
    return next(proofs, None)


def account_of(
    check: str, context: CheckContext, outcomes: Sequence[Outcome], gaps: Sequence[NotMeasured]
) -> CheckStatus:
    proof, reason = _proof(check, context, outcomes), "; ".join(gap.reason for gap in gaps)
    if isinstance(proof, LookedAt):
        return CheckStatus(check=check, status="judged", looked_at=proof.count, unit=proof.unit, reason=reason)
    if proof and not gaps:
        return CheckStatus(check=check, status="not_applicable", reason=proof.reason)
    return CheckStatus(check=check, status="not_measured", reason=reason)


def _is_an_error(check: str, context: CheckContext) -> bool:
    """A probe that fails is a warning, so that a case the gate cannot fully measure is still gated on the rest.

    It is an error where that would let something through: nothing else says that the case is right and compiled, or
    the baseline has the figures that are now lost.
    """
    blind = [each for each in context.now.missing if each.check == check and each.blind]
    if not blind:
        return False
    recorded = all(getattr(context.before, field, None) is not None for field in needed_fields(check))
    essential = CHECKS[check].group is Group.RIGHT or check == "fallback"
    return essential or recorded or any(each.users_code for each in blind)


def reports_of(
    gaps: Mapping[str, Sequence[NotMeasured]], accounts: Sequence[CheckStatus], context: CheckContext
) -> Iterator[Finding | Failure]:
    """One warning for each gap, however many checks it affects; or an error for each check that it blinds."""
    partly = {account.check for account in accounts if account.status == "judged"}
    warned: dict[NotMeasured, list[str]] = defaultdict(list)
    for check, gap in ((check, gap) for check, found in gaps.items() for gap in found):
        if _is_an_error(check, context):
            message = f"{quote(check)} could not be measured: {gap.reason}. {gap.fix}".rstrip()
            yield Failure(phase="probe", message=message, check=check)
        else:
            warned[gap].append(check)
    for gap, checks in warned.items():
        extent = " in full" if partly.issuperset(checks) else ""
        message = f"{listed([quote(check) for check in checks])} could not be measured{extent}: {gap.reason}."
        yield context.finding(checks[0], message, severity="warn", fix=gap.fix)


def lost_checks(now: BaselineData, before: BaselineData) -> dict[str, Trait]:
    """Those that applied to the case as it was declared before, each with the reason why it no longer does."""
    lacking = {check: lacking_trait(check, now.traits) for check in CHECKS if not lacking_trait(check, before.traits)}
    return {check: trait for check, trait in lacking.items() if trait and trait in _DECLARED}


def no_longer_judged(context: CheckContext) -> Iterator[Finding]:
    """Checks that stop applying take their figures with them, so that must be accepted like any other loss."""
    lost = lost_checks(context.now, context.before) if context.before else {}
    checks = [check for check in lost if check in context.checks and CHECKS[check].group is not Group.RIGHT]
    if checks:
        trait = lost[checks[0]]
        message = "The case is now eager-only." if trait is Trait.COMPILED else f"The case has changed: {trait.value}."
        details = (f"No longer judged: {listed([quote(check) for check in checks])}.",)
        severity = "fail" if trait is not Trait.COMPILED else context.rules.of(checks[0]).severity
        yield context.finding(checks[0], message, details=details, acceptable=True, severity=severity)


def limits_of_the_group(context: CheckContext) -> Iterator[Finding]:
    """What a pass does not cover, since a reader would assume that it does."""
    traits, ranks = context.now.traits, context.now.definition.get("ranks")
    if Trait.REAL_RANKS not in traits:
        message = f"One process played rank 0 of {ranks}, so values and times are not judged."
        yield Finding(check="baseline", severity="info", message=message)
    elif Trait.OWN_DEVICE not in traits and context.checks & TIMED:
        message = f"The {ranks} ranks shared one device, over gloo, so times are not judged."
        yield Finding(check="baseline", severity="info", message=message)

"""Runs a check on each test of a pytest run by itself, so that tests may be added, removed, renamed and reordered."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from compile_gate.checks.fallback import describe_fault
from compile_gate.checks.shared import waivers
from compile_gate.checks.shared.check import Check, Judge
from compile_gate.checks.shared.context import CheckContext, Outcome, Outcomes, StandIn
from compile_gate.checks.shared.known_events import subject_of, total, unmatched
from compile_gate.schema.measurement import BaselineData, CompileCost, Event, Measurement, PerTest
from compile_gate.schema.results import Figure, Finding, Status
from compile_gate.text.wording import plural, quote

# A baseline without figures by test is compared as a whole for these.
# The sums of the others depend on whether each test compiles afresh.
_CHECKS_WITH_COMPARABLE_SUMS = ("fallback", "graph_breaks", "cudagraphs")
_CHECKS_OF_A_TEST = (*_CHECKS_WITH_COMPARABLE_SUMS, "recompiles", "compile_cost")
_MAX_TESTS_NAMED = 5
# These findings are about the run as a whole, and about no single test.
_KINDS_OF_THE_RUN = ("not_in_baseline", "no_baseline", "over_budget")
# The regions outside tests are listed for the whole run, and a test reports the loss of its own.
_KINDS_OF_REGIONS = ("region_gone", "region_replaced")


def _finding_in(outcome: Outcome) -> Finding | None:
    if isinstance(outcome, StandIn):
        return outcome.rise
    return outcome if isinstance(outcome, Finding) else None


def _known_to_any(now: Sequence[Event] | None, known: Iterable[Sequence[Event] | None]) -> tuple[Event, ...]:
    """Return those of a test's events whose kind and operation are among the `known` ones, and not far more often."""
    all_known = [event for events in known for event in events or ()]

    def count(events: Sequence[Event], like: Event) -> float:
        return total([event for event in events if subject_of(event) == subject_of(like)])

    events = now or ()
    bound = waivers.SHARED_CODE.bound
    return tuple(event for event in events if count(events, event) <= bound * count(all_known, event))


def _cost_to_compare_with(now: PerTest, sharing: Iterable[PerTest]) -> CompileCost | None:
    """Return the largest compile cost of the tests that share code, if this test's is far above all theirs."""
    costs = [test.compile_cost for test in sharing if test.compile_cost and test.compile_cost.ops]
    if not costs or not now.compile_cost:
        return None
    if now.compile_cost.ops <= waivers.SHARED_CODE.bound * sum(cost.ops for cost in costs):
        return None
    return max(costs, key=lambda cost: cost.ops)


def _baseline_for_shared_code(now: PerTest, before: PerTest, all_before: Mapping[str, PerTest]) -> PerTest:
    """Return the baseline of a test whose compiles depend on the tests before it.

    Any test that shares code may be the first to meet an event in it. So an event is known if any such test had its
    like, and the size of the graphs is compared only with that of all such tests together.
    """
    sharing = [test for test in all_before.values() if test.shares_code or test is before]
    cudagraphs = before.cudagraphs
    if cudagraphs and now.cudagraphs:
        known_gaps = (test.cudagraphs.events for test in sharing if test.cudagraphs)
        cudagraphs = dataclasses.replace(cudagraphs, events=_known_to_any(now.cudagraphs.events, known_gaps))
    return dataclasses.replace(
        before,
        fallbacks=_known_to_any(now.fallbacks, (test.fallbacks for test in sharing)),
        graph_breaks=_known_to_any(now.graph_breaks, (test.graph_breaks for test in sharing)),
        recompiles=_known_to_any(now.recompiles, (test.recompiles for test in sharing)),
        cudagraphs=cudagraphs,
        compile_cost=_cost_to_compare_with(now, sharing),
    )


def _context_of_test(context: CheckContext, now: PerTest, before: PerTest) -> CheckContext:
    """Return a context that holds only one test's figures. Its fallbacks are those that the baseline lacks."""
    new_fallbacks, _ = unmatched(now.fallbacks or (), before.fallbacks or ())
    measurement = Measurement(
        environment=context.now.environment,
        definition=context.now.definition,
        coverage=now.coverage,
        fallbacks=tuple(new_fallbacks),
        graph_breaks=now.graph_breaks,
        recompiles=now.recompiles,
        cudagraphs=now.cudagraphs,
        compile_cost=now.compile_cost,
    )
    baseline = BaselineData(
        environment=context.baseline.environment,
        definition=context.baseline.definition,
        coverage=before.coverage,
        graph_breaks=before.graph_breaks,
        recompiles=before.recompiles,
        cudagraphs=before.cudagraphs,
        compile_cost=before.compile_cost,
    )
    return dataclasses.replace(context, now=measurement, before=baseline)


def _names(tests: Sequence[str]) -> list[str]:
    names = [quote(test) for test in tests[:_MAX_TESTS_NAMED]]
    if len(tests) > _MAX_TESTS_NAMED:
        names.append(f"and {len(tests) - _MAX_TESTS_NAMED} more")
    return names


def _in_tests(finding: Finding, tests: Sequence[str], figures: Mapping[str, PerTest]) -> Finding:
    """Return a finding with the tests that have it. If it has no line, it gets that of the first test."""
    first, *others = tests
    where = f"In {quote(first)}" if first else "Outside the tests"
    details = finding.details
    if others:
        where += f" and {plural(len(others), 'more test')}"
        details += (f"Also in: {', '.join(_names(others))}.",)
    location = finding.location or figures[first].location
    return dataclasses.replace(finding, message=f"{where}: {finding.message}", details=details, location=location)


def _outcomes_by_test(judge: Judge, context: CheckContext) -> Iterator[tuple[str, Outcome]]:
    """Yield the outcomes of each test that both the run and the baseline have, with its id."""
    all_before = context.baseline.tests or {}
    for test, now in (context.now.tests or {}).items():
        before = all_before.get(test)
        if before is None:
            continue
        if before.coverage and not before.compiles_anything:  # a base revision lists such tests, unlike a baseline
            continue
        if now.shares_code or before.shares_code:
            before = _baseline_for_shared_code(now, before, all_before)
        for outcome in judge(_context_of_test(context, now, before)):
            yield test, outcome


def _findings_of_tests(outcomes: Sequence[tuple[str, Outcome]], figures: Mapping[str, PerTest]) -> Outcomes:
    """Yield each finding once, with all the tests that have it. A refresh accepts any of them."""
    alike: dict[object, list[tuple[str, Finding]]] = defaultdict(list)
    for test, outcome in outcomes:
        finding = _finding_in(outcome)
        if finding and finding.severity != "info" and finding.kind not in _KINDS_OF_THE_RUN:
            alike[finding.topic, finding.severity, finding.location].append((test, finding))
    for group in alike.values():
        tests = list(dict.fromkeys(test for test, _ in group))
        yield dataclasses.replace(_in_tests(group[0][1], tests, figures), acceptable=True)


def _status_over_tests(figure: Figure, outcomes: Sequence[tuple[str, Outcome]]) -> Status:
    """Return the status of a figure of the whole run: worse if it is in any test, or else better if it is in any."""
    statuses = {row.status for _, row in outcomes if isinstance(row, Figure) and row.name == figure.name}
    if "worse" in statuses:
        return "worse"
    return "better" if "better" in statuses else "unchanged"


def _note_new_tests(context: CheckContext) -> Outcomes:
    """Note the tests that compile and have no baseline."""
    known = context.baseline.tests
    if known is None or context.refreshing:
        return
    new = [test for test, now in (context.now.tests or {}).items() if now.compiles_anything and test not in known]
    if new:
        message = f"There is no baseline for {plural(len(new), 'test')}. A `refresh` would record what they compile."
        yield Finding(
            check="baseline",
            kind="new_tests",
            severity="info",
            message=message,
            details=tuple(_names(new)),
            acceptable=True,
        )


def _warn_of_fallbacks_in_new_tests(context: CheckContext) -> Outcomes:
    """Warn of the fallbacks in tests that have no baseline. A test may well cause one on purpose."""
    tests = context.now.tests or {}
    by_site: dict[object, list[tuple[str, Event]]] = defaultdict(list)
    for test, figures in tests.items():
        if test not in (context.baseline.tests or {}):
            for event in figures.fallbacks or ():
                by_site[event.kind, event.location].append((test, event))
    are_too_many = context.baseline.tests is not None and len(by_site) > waivers.NEW_TESTS.bound
    for group in by_site.values():
        finding = _in_tests(describe_fault(context, group[0][1]), [test for test, _ in group], tests)
        if are_too_many:
            yield dataclasses.replace(finding, acceptable=True)
        else:
            yield dataclasses.replace(finding, severity="warn")


def _outcomes_of_the_run(judge: Judge, context: CheckContext, of_tests: Sequence[tuple[str, Outcome]]) -> Outcomes:
    """Yield what a check says of the run as a whole, such as its budgets, without comparing sums over all tests."""
    over_budget = set()
    for outcome in judge(context):
        finding = _finding_in(outcome)
        if finding and finding.kind == "over_budget":
            over_budget.add(finding.subject)
        if finding and finding.acceptable and finding.kind not in (*_KINDS_OF_THE_RUN, *_KINDS_OF_REGIONS):
            continue
        if isinstance(outcome, Figure) and outcome.baseline is not None and outcome.name not in over_budget:
            yield dataclasses.replace(outcome, status=_status_over_tests(outcome, of_tests))
        else:
            yield outcome


def outcomes_of(check: Check, context: CheckContext) -> Outcomes:
    """Run a check: test by test if the case is a pytest run and tests have its figures, and else as it is."""
    tests = context.now.tests
    if tests is None or check.name not in _CHECKS_OF_A_TEST:
        yield from check.judge(context)
        return
    yield from context.newer_than_the_baseline(context.baseline.tests)
    if check.name == "fallback":
        yield from _warn_of_fallbacks_in_new_tests(context)
    if context.baseline.tests is None and check.name in _CHECKS_WITH_COMPARABLE_SUMS:
        yield from check.judge(context)
        return
    of_tests = list(_outcomes_by_test(check.judge, context))
    yield from _outcomes_of_the_run(check.judge, context, of_tests)
    yield from _findings_of_tests(of_tests, tests)
    yield from _note_new_tests(context)

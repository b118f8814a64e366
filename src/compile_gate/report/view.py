"""Works out what all reports say about results, so that they say the same."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compile_gate.config.checks import Rules
from compile_gate.report.text import command
from compile_gate.schema.measurement import Event
from compile_gate.schema.results import CaseResult, CheckStatus, Figure, Finding, Results
from compile_gate.schema.timing import DEVICE_TIME, WALL_TIME
from compile_gate.schema.variants import Trait
from compile_gate.text.quantities import show
from compile_gate.text.wording import plural, quote

ICONS = {"pass": "✅", "warn": "⚠️", "fail": "❌", "error": "💥", "skip": "⏭️", "info": "💬"}
# A case's standing, the most urgent first. A case that is new has nothing to regress from, so it "failed".
_ORDER = (
    *("regressed", "failed", "not measured", "without a baseline"),
    *("with warnings", "improved", "new", "unchanged", "skipped"),
)
_REPEATED_FLAGS = ("--baselines", "--runner", "--against", "--device", "--param")
_GRAPH_CHANGES = {
    "same graph": "The compiled graph is the same.",
    "same graph, other tuning": "The compiled graph is the same, but Inductor generated other code for it.",
    "other graph": "The compiled graph changed.",
}
# A reader takes a pass to rule out a slowdown of this size, so the report says when it does not.
_EXPECTED_SENSITIVITY = 0.25
_MOST_OF_A_CHECK = 10  # findings of one severity in a short report
_CHECK_PAGES = "https://github.com/org/compile-gate/blob/v1/docs/checks"


def check_page(finding: Finding) -> str:
    """Return the address of the manual's page on the finding's check, or "" if a results file names an unknown one."""
    return f"{_CHECK_PAGES}/{finding.check}.md" if finding.check in Rules.model_fields else ""


def _is_a_gain(figure: Figure) -> bool:
    """Whether a cost fell, or a metric of the user's got better. More speedup may only mean that eager got slower."""
    if figure.status != "better" or figure.baseline is None:
        return False
    return figure.check == "custom" or figure.now < figure.baseline


def _improved(case: CaseResult) -> bool:
    """Whether the case gained something, and nothing warns of a loss."""
    warns = any(finding.severity == "warn" and not finding.gain for finding in case.findings)
    lost = any(figure.status in ("worse", "inconclusive") for figure in case.figures)
    return any(map(_is_a_gain, case.figures)) and not warns and not lost


def standing(case: CaseResult) -> str:
    failing = {finding.check for finding in case.findings if finding.severity == "fail"}
    if case.verdict == "fail":
        return "without a baseline" if failing == {"baseline"} else "failed" if case.new else "regressed"
    if case.verdict in ("error", "skip"):
        return "not measured" if case.verdict == "error" else "skipped"
    if _improved(case):
        return "improved"
    if case.verdict == "warn":
        return "with warnings"
    return "new" if case.figures and all(figure.baseline is None for figure in case.figures) else "unchanged"


def counts(results: Results) -> dict[str, int]:
    found = Counter(map(standing, results.cases))
    return {name: found[name] for name in _ORDER if found[name]}


def by_urgency(cases: Sequence[CaseResult]) -> list[CaseResult]:
    return sorted(cases, key=lambda case: _ORDER.index(standing(case)))


def headline(results: Results) -> str:
    found, total = counts(results), plural(len(results.cases), "case")
    if count := found.get("regressed", 0) + found.get("failed", 0):
        return f"{count} of {total} {'failed' if 'failed' in found else 'regressed'}"
    if count := found.get("without a baseline", 0):
        return f"{count} of {total} {'has' if count == 1 else 'have'} no baseline yet"
    if count := found.get("not measured", 0):
        return f"{count} of {total} could not be measured"
    if any(error.usage for error in results.errors):
        return "the command or the config is wrong"
    if results.verdict in ("error", "fail"):
        return "the run is incomplete" if results.verdict == "error" else "the run failed"
    passed = plural(len(results.cases) - found.get("skipped", 0), "case")
    return f"{passed} passed" + (", with warnings" if results.verdict == "warn" else "")


def machines(results: Results) -> list[str]:
    found = {case.runner: case.measurement.environment for case in results.cases if case.measurement}
    runners = dict.fromkeys((*results.runners, *found))
    return [quote(name) + (f" with torch {quote(found[name].torch)}" if name in found else "") for name in runners]


def left_out(cases: Sequence[CaseResult]) -> list[str]:
    """A sentence for the checks that flags left out, and one for those that rules switched off."""
    ran = sum(bool(case.checks) for case in cases)
    sentences = []
    for by, opening in (("flag", "Left out by `--only` or `--skip`"), ("rule", "Switched off by a rule")):
        found = Counter(status.check for case in cases for status in case.checks if status.left_out_by == by)
        names = [quote(check) + ("" if n == ran else f" ({plural(n, 'case')})") for check, n in found.items()]
        sentences += [f"{opening}: {', '.join(names)}."] if names else []
    return sentences


def _not_judged_in_scripts(cases: Sequence[CaseResult]) -> list[str]:
    """Say what a script that passes was not checked for."""
    scripts = [
        case.measurement.traits for case in cases if case.measurement and Trait.WORKLOAD not in case.measurement.traits
    ]
    if not scripts:
        return []
    sentence = (
        "For a script, the gate does not judge gradients, state, kernels or time. A `gate_*.py` suite gets all checks."
    )
    without_values = sum(Trait.VALUES not in traits for traits in scripts)
    if without_values:
        sentence += f" No results were compared for {plural(without_values, 'script')} without `values`."
    return [sentence]


def _too_noisy_to_time(cases: Sequence[CaseResult]) -> list[str]:
    """Say so if cases passed although only a large slowdown would have failed them."""
    limits = []
    for case in cases:
        times = (figure for figure in case.figures if figure.name in (WALL_TIME, DEVICE_TIME))
        detectable = [figure.detectable for figure in times if figure.detectable is not None]
        if detectable and min(detectable) > _EXPECTED_SENSITIVITY:
            limits.append(min(detectable))
    if not limits:
        return []
    return [
        f"Times are noisy on this runner: in {plural(len(limits), 'case')}, a slowdown of less than "
        f"{show(min(limits), '%')} could pass. `--against REF` times both revisions side by side to find those."
    ]


def reused(cases: Sequence[CaseResult]) -> list[str]:
    """A sentence for each commit from which results were taken over."""
    commits = Counter(case.measured_on for case in cases if case.reused)
    return [
        f"Reused, since nothing that they read has changed: {plural(count, 'case')} measured "
        + (f"on {quote(commit[:12])}." if commit else "earlier.")
        for commit, count in commits.items()
    ]


def title(case: CaseResult) -> str:
    return f"{case.id} (reused)" if case.reused else case.id


def compiled(case: CaseResult) -> str:
    """How much of the case runs inside compiled graphs. It is rounded down, so that 100% means all of it."""
    share = case.measurement.compiled_share if case.measurement else None
    return "" if share is None else f"{math.floor(100 * min(share, 1))}%"


def outcome(account: CheckStatus) -> str:
    """How a check ended, in words."""
    looked_at = "" if account.looked_at is None else f" on {plural(account.looked_at, account.unit)}"
    return account.status.replace("_", " ") + looked_at + (f": {account.reason}" if account.reason else "")


def _is_a_note(finding: Finding) -> bool:
    """Whether the finding says what the case was compared with. Such notes stand above a report's cases."""
    return finding.check == "baseline" and finding.severity == "info"


def _notes_of_cases(cases: Sequence[CaseResult]) -> list[str]:
    """Return each note once, with the case or the number of cases that have it."""
    first_note: dict[object, Finding] = {}
    case_ids: dict[object, list[str]] = {}
    for case in cases:
        for note in filter(_is_a_note, case.findings):
            first_note.setdefault(note.topic, note)
            case_ids.setdefault(note.topic, []).append(case.id)
    sentences = []
    for topic, ids in case_ids.items():
        where = quote(ids[0]) if len(ids) == 1 else plural(len(ids), "case")
        sentences.append(f"{first_note[topic].message} ({where})")
    return sentences


def notes(results: Results) -> list[str]:
    """What to know before reading on: what was left out, and what differs from the baselines beside the code."""
    not_judged = []
    if results.verdict in ("pass", "warn"):
        not_judged = [*_not_judged_in_scripts(results.cases), *_too_noisy_to_time(results.cases)]
    return [
        *results.notes,
        *left_out(results.cases),
        *reused(results.cases),
        *_notes_of_cases(results.cases),
        *not_judged,
    ]


@dataclass(frozen=True)
class Cause:
    finding: Finding
    costs: tuple[Finding, ...]


def causes(case: CaseResult) -> list[Cause]:
    """The case's findings that need reading, each with those that it explains."""
    shown = [finding for finding in case.findings if not _is_a_note(finding)]
    checks = {finding.check for finding in shown if finding.caused_by is None}
    roots = [finding for finding in shown if finding.caused_by not in checks]
    if any(finding.severity == "fail" and finding.check != "baseline" for finding in roots) and case.wrong:
        roots = [finding for finding in roots if finding.check != "baseline"]  # it could not be given one
    first = {finding.check: finding for finding in reversed(roots)}
    return [
        Cause(root, tuple(f for f in shown if f.caused_by == root.check and first[root.check] is root))
        for root in roots
    ]


def _shortened(findings: Sequence[Finding]) -> Iterator[Finding]:
    """The first few findings of each check and severity, and one that says how many more there are."""
    totals = Counter((finding.check, finding.severity) for finding in findings)
    seen: Counter[tuple[str, str]] = Counter()
    for finding in findings:
        key = finding.check, finding.severity
        seen[key] += 1
        if seen[key] <= _MOST_OF_A_CHECK:
            yield finding
        elif seen[key] == totals[key]:
            message = f"And {totals[key] - _MOST_OF_A_CHECK} more of {quote(finding.check)}. The results file has all."
            yield Finding(check=finding.check, kind=finding.kind, severity=finding.severity, message=message)


def first_causes(case: CaseResult) -> list[Cause]:
    """As `causes`, for a report that must stay short."""
    found = causes(case)
    costs = {cause.finding: cause.costs for cause in reversed(found)}
    roots = _shortened([cause.finding for cause in found])
    return [Cause(root, tuple(_shortened(costs.get(root, ())))) for root in roots]


def failures(case: CaseResult) -> list[Cause]:
    return [cause for cause in causes(case) if cause.finding.severity == "fail"]


def growth(case: CaseResult) -> list[str]:
    """A sentence for each source whose share grew."""
    nouns = {
        "time": ("Share of the time", "%"),
        "kernels": ("Kernels per call", ""),
        "memory": ("Memory allocated", "B"),
    }
    sentences = []
    for rise in case.growth:
        noun, unit = nouns[rise.figure]
        before = ("at most " if rise.at_most else "") + show(rise.before, unit)
        code = rise.source.identity[1]
        sentence = f"{noun} in {rise.source}: {before} → {show(rise.now, unit)}."
        sentences.append(f"{sentence} {quote(code)}" if code else sentence)
    return sentences


def graph_change(case: CaseResult) -> str:
    """Say whether the case compiles to the same graph as before. It is empty if that is not known."""
    return _GRAPH_CHANGES[case.program] if case.program else ""


def break_even(case: CaseResult) -> int | None:
    """How many calls repay the compile time that was measured, if any number does."""
    now = case.measurement
    if not now or not now.timing or not now.timing.eager or not now.compile_cost:
        return None
    saved_us = now.timing.eager.latency_us - now.timing.subject.latency_us
    return math.ceil(min(now.compile_cost.time_s * 1e6 / saved_us, 1e18)) if saved_us > 0 else None


def known_breaks(results: Results, *, internal: bool) -> Iterator[tuple[Event, int]]:
    """Each break that no finding reports, once, with the number of cases that have it."""
    found: Counter[Event] = Counter()
    for case in results.cases:
        reported = {f.location for f in case.findings if f.check == "graph_breaks" and f.severity == "fail"}
        events = (case.measurement.graph_breaks if case.measurement else None) or ()
        found.update(
            {
                dataclasses.replace(event, per_call=None)
                for event in events
                if event.internal == internal and event.location not in reported
            }
        )
    yield from sorted(found.items(), key=lambda item: (item[0].file or "", item[0].line or 0, item[0].kind))


def flags(results: Results, wanted: Sequence[str] = _REPEATED_FLAGS) -> list[str]:
    """The run's own flags, and only flags that a run records: the file may come from anyone."""
    pairs = zip(results.options[::2], results.options[1::2], strict=False)
    return [word for flag, value in list(pairs)[:20] if flag in wanted for word in (flag, value)]


def reproduce(results: Results, case: CaseResult) -> str:
    return command("compile-gate", "check", "-k", case.id, *flags(results))


def acceptable(results: Results) -> bool:
    return any(
        finding.acceptable and finding.severity != "info"
        for case in results.cases
        if not case.wrong and not case.errors
        for finding in case.findings
    )


def accept(results: Results, sources: Sequence[str]) -> str:
    if sources:
        return command("compile-gate", "refresh", "--from", *sources, *flags(results, ["--baselines"]))
    return command("compile-gate", "refresh", *flags(results, [f for f in _REPEATED_FLAGS if f != "--against"]))

"""Presents a wrong variation as a wrong value of a declared call, so that the same search can trace it to its line."""

import dataclasses

from compile_gate.schema.results import CaseResult, Finding
from compile_gate.schema.variations import WrongVariation


def to_trace(result: CaseResult) -> tuple[Finding, WrongVariation] | None:
    """Return the first failure of `variations` that has a wrong value, with its variation, or None."""
    results = result.measurement.variation_results if result.measurement else None
    by_subject = {wrong.variation.subject: wrong for wrong in results.wrong if wrong.values} if results else {}
    for finding in result.findings:
        if finding.kind == "wrong_variation" and finding.severity == "fail" and finding.subject in by_subject:
            return finding, by_subject[finding.subject]
    return None


def as_declared(result: CaseResult, finding: Finding, wrong: WrongVariation) -> CaseResult:
    """Return the result of a case that declares the variation, whose only finding is that wrong value."""
    assert result.measurement and wrong.values
    declared = dataclasses.replace(finding, check=wrong.values.differences[0].place.check)
    measurement = dataclasses.replace(result.measurement, values=wrong.values)
    return dataclasses.replace(result, findings=(declared,), measurement=measurement)


def with_traced(result: CaseResult, finding: Finding, traced: CaseResult) -> CaseResult:
    """Return the result with what the search has added to `traced`, which `as_declared` made of this finding."""
    findings = list(result.findings)
    findings[findings.index(finding)] = dataclasses.replace(traced.findings[0], check=finding.check)
    return dataclasses.replace(traced, findings=tuple(findings), measurement=result.measurement, verdict=result.verdict)

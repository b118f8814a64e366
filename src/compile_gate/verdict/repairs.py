"""Matches the repairs that `fix` verified with the findings of an earlier `check`."""

import dataclasses
from collections.abc import Sequence

from compile_gate.schema.cases import command_of
from compile_gate.schema.repairs import FixTarget, Repair
from compile_gate.schema.results import CaseResult, Finding, Results

_FOUND_BY_LINE = ("graph_breaks", "recompiles")


def _case_to_run(result: CaseResult) -> str:
    """Return the id of a case, or for a region that of its command."""
    return command_of(result.id) or result.id


def _is_about(target: FixTarget, result: CaseResult, finding: Finding) -> bool:
    """Whether a finding that fails reports this target."""
    if finding.severity != "fail" or target.case != _case_to_run(result):
        return False
    check = "recompiles" if finding.kind == "recompile_limit" else finding.check
    if check != target.check:
        return False
    return check not in _FOUND_BY_LINE or finding.location == (target.location or result.location)


def is_reported(target: FixTarget, results: Results) -> bool:
    return any(_is_about(target, result, finding) for result in results.cases for finding in result.findings)


def cases_to_repair(results: Results) -> list[str]:
    """Return the ids of the cases with a graph break, a recompile, a crash or a wrong value that fails."""
    ids = []
    for result in results.cases:
        failing = {finding.check for finding in result.findings if finding.severity == "fail"}
        if result.wrong or not failing.isdisjoint(_FOUND_BY_LINE):
            ids.append(_case_to_run(result))
    return list(dict.fromkeys(ids))


def with_repairs(results: Results, repairs: Sequence[Repair]) -> Results:
    """Return the results with each repair under the findings that it removes. No verdict changes."""

    def with_repair(result: CaseResult, finding: Finding) -> Finding:
        for repair in repairs:
            if any(_is_about(target, result, finding) for target in repair.targets):
                return dataclasses.replace(finding, repair=repair)
        return finding

    cases = []
    for result in results.cases:
        findings = tuple(with_repair(result, finding) for finding in result.findings)
        cases.append(dataclasses.replace(result, findings=findings))
    return dataclasses.replace(results, cases=tuple(cases))

"""Saves the artifacts of a case that failed, and traces a wrong variation as it would a wrong declared call."""

from collections.abc import Mapping
from pathlib import Path

from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.executor import BuildBackend, with_variation
from compile_gate.engine.locating import failed_case
from compile_gate.engine.workspace import Workspace
from compile_gate.schema.results import CaseResult
from compile_gate.verdict import variations


def with_artifacts(
    workspace: Workspace,
    backend: BuildBackend,
    case_config: CaseConfig,
    result: CaseResult,
    artifacts: Path,
    logs: Mapping[str, str],
    traces: Path | None = None,
) -> CaseResult:
    """Return the result with the folder of its logs and traces, and with a wrong value or variation traced."""
    found = variations.to_trace(result)
    if found is None:
        return failed_case.with_artifacts(workspace, backend, case_config, result, artifacts, logs, traces)
    finding, wrong = found
    varied = with_variation(backend, wrong.variation)
    declared = variations.as_declared(result, finding, wrong)
    traced = failed_case.with_artifacts(workspace, varied, case_config, declared, artifacts, logs, traces)
    return variations.with_traced(result, finding, traced)

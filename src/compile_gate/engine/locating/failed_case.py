"""Saves the artifacts of a case that failed, with the script that reproduces a wrong value."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from compile_gate.engine.cases.artifacts import copy_masked, keep_artifacts
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.cases.executor import BuildBackend
from compile_gate.engine.locating.search import located
from compile_gate.engine.workspace import Workspace
from compile_gate.schema.results import CaseResult


def with_artifacts(
    workspace: Workspace,
    backend: BuildBackend,
    case_config: CaseConfig,
    result: CaseResult,
    artifacts: Path,
    logs: Mapping[str, str],
    traces: Path | None = None,
) -> CaseResult:
    """Return the result with the folder of its logs and traces, and with a wrong value or crash traced to its line."""
    result = keep_artifacts(result, artifacts, logs, traces)
    if not result.artifacts:
        return result
    folder = artifacts / result.artifacts
    unmasked = Path(tempfile.mkdtemp(dir=workspace.scratch))
    result = located(backend, case_config, result, workspace.project.config.locate_timeout / 1e6, unmasked)
    with suppress(OSError):  # a full disk loses the reproduction script, but does not change the verdict
        copy_masked(unmasked, folder)
    return result

"""The logs and traces that a case leaves if it fails."""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path

from compile_gate.records.baselines import relative_path
from compile_gate.records.results import CaseResult


def keep_artifacts(
    result: CaseResult, artifacts: Path, logs: Mapping[str, str], traces: Path | None = None
) -> CaseResult:
    name = relative_path(result.runner, result.id).with_suffix("")
    folder = artifacts / name
    shutil.rmtree(folder, ignore_errors=True)
    failed = any(finding.severity == "fail" and finding.check != "baseline" for finding in result.findings)
    blind = result.measurement is not None and any(missing.blind for missing in result.measurement.missing)
    if not failed and not blind and not result.errors:
        return result
    try:
        folder.mkdir(parents=True)
        for label, text in logs.items():
            (folder / f"{label.replace(',', '').replace(' ', '-')}.log").write_text(text, encoding="utf-8")
        if failed and traces and traces.is_dir():
            shutil.copytree(traces, folder, dirs_exist_ok=True)
    except OSError:
        return result
    return dataclasses.replace(result, artifacts=name.as_posix())

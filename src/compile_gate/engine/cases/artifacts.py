"""Saves the logs and traces of a case that fails."""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path

from compile_gate.schema.baselines import relative_path
from compile_gate.schema.results import CaseResult
from compile_gate.text.masking import mask_file, mask_message


def copy_masked(source: Path, folder: Path) -> None:
    """Copy the files that workers wrote into `folder`, with secrets masked.

    Each file is masked before it is written, so no secret is left there even if the gate is killed.
    """
    for file in source.rglob("*"):
        if not file.is_file():
            continue
        contents = mask_file(file.read_bytes())
        if contents is not None:
            copy = folder / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(contents)


def keep_artifacts(
    result: CaseResult, artifacts: Path, logs: Mapping[str, str], traces: Path | None = None
) -> CaseResult:
    """Save a case's logs if it failed, had an error or lost a probe, and return the result with their folder.

    Traces are saved only if a check failed. The case's earlier artifacts are always deleted.
    """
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
            log = folder / f"{label.replace(',', '').replace(' ', '-')}.log"
            log.write_text(mask_message(text), encoding="utf-8")
        if failed and traces and traces.is_dir():
            copy_masked(traces, folder)
    except OSError:
        return result
    return dataclasses.replace(result, artifacts=name.as_posix())

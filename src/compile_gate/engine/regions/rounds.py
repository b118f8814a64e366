"""Checks several regions of one command together, so that they share its runs."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from compile_gate.engine.cases import conclusion
from compile_gate.engine.cases.case_config import CaseConfig
from compile_gate.engine.regions.region_case import RegionCase
from compile_gate.engine.regions.script_pair import ScriptPair
from compile_gate.engine.runner import Runner
from compile_gate.schema.results import CaseResult

_NOT_REACHED = "The command's second run did not reach it."


def check_regions(
    runner: Runner, scripts: ScriptPair, configs: Mapping[str, CaseConfig], folder: Path, artifacts: Path | None
) -> dict[str, CaseResult]:
    """Check the regions named in `configs`, and return their results by name.

    The first round takes the regions as the script reaches them. Each later round starts the script afresh, and gives
    one more timing sample to each region that asks for it.
    """
    results: dict[str, CaseResult] = {}
    waiting: dict[str, RegionCase] = {}

    def use_this_run(name: str, case: RegionCase) -> None:
        case.use_this_run(artifacts)
        if case.result:
            results[name] = case.result
            scripts.forget(name)
        else:
            waiting[name] = case

    may_be_paired = any(case_config.pairing for case_config in configs.values())
    unreached = set(configs)
    while unreached:
        pause = scripts.change.run_to_any(unreached)
        if pause is None:
            break
        name = pause.region.name
        unreached.remove(name)
        if pause.problem or pause.environment is None:
            scripts.change.needs_restart = True
            scripts.forget(name)
            results[name] = conclusion.not_replayed(configs[name], pause.problem)
            continue
        if may_be_paired:
            scripts.check_for_listening_ports()
        region_folder = Path(tempfile.mkdtemp(dir=folder))
        use_this_run(name, RegionCase(runner, configs[name], scripts, pause, region_folder))
    for name in unreached:
        scripts.forget(name)
        reason = f"{_NOT_REACHED} {scripts.change.failure}".strip()
        results[name] = conclusion.not_replayed(configs[name], reason)

    while waiting:
        scripts.close()
        for name in list(waiting):
            use_this_run(name, waiting.pop(name))
    return results

"""How often the gate names the place of a planted wrong value, and of a planted slowdown.

python benchmarks/locating.py --device cpu --folder DIR wrong slow
"""

import argparse
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from compile_gate.schema.results import CaseResult
from compile_gate.schema.results_files import read_results

PROJECT = Path(__file__).parent / "planted"
sys.path.insert(0, str(PROJECT))


def gate(folder: Path, device: str, command: str, suite: str, *flags: str, **variables: str) -> dict[str, CaseResult]:
    """The cases, by the name of their fault."""
    results = folder / f"{suite}-{command}.json"
    words = [command, f"gate_{suite}.py", f"--device={device}", f"--baselines={folder}", f"--json={results}", *flags]
    with results.with_suffix(".log").open("w") as log:
        program = [sys.executable, "-m", "compile_gate", *words]
        subprocess.run(program, cwd=PROJECT, env=os.environ | variables, stdout=log, stderr=log)
    return {case.id.partition("=")[2].rstrip("]"): case for case in read_results(results).cases}


def wrong(folder: Path, device: str) -> None:
    from gate_wrong import FAULTS, InCode

    tally: Counter[str] = Counter()
    for name, case in gate(folder, device, "check", "wrong", "--only=numerics,gradients,state").items():
        fault, origin = FAULTS[name], next((each.origin for each in case.findings if each.origin), None)
        code, stage = (
            (f"# {fault.wrapper.__name__}", "tracing") if isinstance(fault, InCode) else (fault.code, "Inductor")
        )
        sources = origin.sources if origin and origin.stage == stage else ()
        hits = [code in each.identity[1] and each.module.partition(" ")[0].endswith(fault.part) for each in sources]
        outcome = "right" if hits[:1] == [True] and (len(hits) == 1 or stage == "tracing") else "a subgraph with it"
        outcome = outcome if any(hits) else "wrong" if origin and origin.sources else "not traced"
        tally[outcome if case.verdict == "fail" else "not caught"] += 1
        print(f"{name}: {outcome}, in {case.seconds.get('locating', 0):.0f} s")
    print(dict(tally))


def slow(folder: Path, device: str) -> None:
    from gate_slow import FAULTS

    checks, named = "--only=latency,kernels,memory,flops", 0
    gate(folder, device, "refresh", "slow", checks)
    for name, case in gate(folder, device, "check", "slow", checks, SLOWER="1").items():
        first = next((each.source.module for each in case.growth if each.figure == "time"), "")
        named += first.partition(" ")[0].removesuffix(".inner").endswith(FAULTS[name].part)
        print(f"{name}: {case.verdict}, {first or 'no module'}")
    print(f"{named} of {len(FAULTS)} are named first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("stages", nargs="+", choices=["wrong", "slow"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for stage in arguments.stages:
        {"wrong": wrong, "slow": slow}[stage](arguments.folder.absolute(), arguments.device)


if __name__ == "__main__":
    main()

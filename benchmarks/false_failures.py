"""How often the gate fails correct, unchanged code: the architectures of transformers, timm and diffusers.

python benchmarks/false_failures.py --folder DIR [--device cuda] [MORE FLAGS OF THE GATE...]

It records baselines in DIR and checks the same code against them, with the default rules and without timing.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

PROJECT = Path(__file__).parent / "architectures"


def run_gate(command: str, folder: Path, flags: list[str]) -> Path:
    """Run the gate on the architectures, and return its results file."""
    results = folder / f"{command}.json"
    words = [command, "--skip=latency,speedup", f"--baselines={folder / 'baselines'}", f"--json={results}", *flags]
    with (folder / f"{command}.log").open("w") as log:
        subprocess.run([sys.executable, "-m", "compile_gate", *words], cwd=PROJECT, stdout=log, stderr=log)
    return results


def print_summary(results: Path) -> None:
    """Print the count of each verdict, and each finding and error that is a cause."""
    cases = json.loads(results.read_text())["cases"]
    print(f"{results.stem}: {len(cases)} cases, {dict(Counter(case['verdict'] for case in cases))}", flush=True)
    for case in cases:
        for finding in case["findings"]:
            if finding["severity"] != "info" and not finding["caused_by"]:
                print(f"  {case['id']}: {finding['severity']} {finding['check']}: {finding['message']}")
        for error in case["errors"]:
            print(f"  {case['id']}: error: {error['message']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    arguments, flags = parser.parse_known_args()
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for command in ("refresh", "check"):
        print_summary(run_gate(command, folder, flags))


if __name__ == "__main__":
    main()

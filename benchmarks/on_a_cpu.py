"""What a warm check of DistilBERT costs on a CPU, beside the script that a team would write by hand.

python benchmarks/on_a_cpu.py --folder DIR

Baselines and caches are kept in DIR. Each side first fills its cache in a run that is not timed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

PROJECT = Path(__file__).parent / "cpu"
ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    folder = parser.parse_args().folder.absolute()
    caches = {"COMPILE_GATE_CACHE": str(folder / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "script-cache")}
    flags = ["--device=cpu", f"--baselines={folder / 'baselines'}", f"--json={folder / 'results.json'}"]

    def seconds(*words: str) -> float:
        began = time.monotonic()
        subprocess.run([sys.executable, *words], cwd=PROJECT, env=os.environ | caches, check=True, capture_output=True)
        return round(time.monotonic() - began, 1)

    if not (folder / "baselines").exists():
        seconds("-m", "compile_gate", "refresh", *flags)
        seconds("distilbert.py")
    rounds = [(seconds("-m", "compile_gate", "check", *flags), seconds("distilbert.py")) for _ in range(ROUNDS)]
    check_s, script_s = map(statistics.median, zip(*rounds, strict=True))
    print(f"{check_s} s against {script_s} s, {check_s / script_s:.2f} times; all rounds: {rounds}")


if __name__ == "__main__":
    main()

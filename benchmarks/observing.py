"""What it costs a script to be observed: each command of examples/integrations, by itself and under the gate.

python benchmarks/observing.py --folder DIR [--rounds 3] [--only NAME] [-- ARGUMENT...]

The arguments are added to each command. Both sides use one warm compile cache in DIR, and take turns.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from compile_gate.config.project import find_project

EXAMPLES = Path(__file__).parents[1] / "examples/integrations"


def alone(folder: Path, run: list[str]) -> float:
    cache = folder / "cache/compiled"
    variables = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    began = time.monotonic()
    subprocess.run(run, cwd=folder, env=os.environ | variables, check=True, capture_output=True)
    return time.monotonic() - began


def observed(folder: Path, run: list[str]) -> tuple[float, float]:
    """The seconds of the command, and of the whole gate around it."""
    (folder / "compile-gate.toml").write_text(f'[[commands]]\nname = "script"\nrun = {json.dumps(run)}\nregions = []')
    gate = [sys.executable, "-m", "compile_gate", "refresh", "--json=results.json"]
    began = time.monotonic()
    subprocess.run(
        gate,
        cwd=folder,
        env=os.environ | {"COMPILE_GATE_CACHE": str(folder / "cache")},
        check=True,
        capture_output=True,
    )
    whole_s = time.monotonic() - began
    (case,) = json.loads((folder / "results.json").read_text())["cases"]
    return sum(case["seconds"].values()), whole_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", metavar="NAME", help="one of the commands")
    parser.add_argument("more", nargs="*", metavar="ARGUMENT")
    arguments = parser.parse_args()
    (folder := arguments.folder.absolute()).mkdir(parents=True, exist_ok=True)
    for script in EXAMPLES.glob("train_*.py"):
        shutil.copy(script, folder)
    for command in find_project(EXAMPLES).config.commands:
        if arguments.only not in (None, command.name):
            continue
        observed(folder, run := [*command.run, *arguments.more])  # fills the cache
        rounds = [(alone(folder, run), *observed(folder, run)) for _ in range(arguments.rounds)]
        plain, ours, whole = map(statistics.median, zip(*rounds, strict=True))
        changes = ", ".join(f"{each[1] / each[0] - 1:+.1%}" for each in rounds)
        print(
            f"{command.name}: {plain:.1f} s alone, {ours:.1f} s observed ({changes}), {whole:.1f} s in all", flush=True
        )


if __name__ == "__main__":
    main()

"""What a warm check of an unchanged training script costs on a GPU, in time and memory, beside the script alone.

python benchmarks/real_script.py --folder DIR

Baselines and caches are kept in DIR. Each side first fills its cache in a run that is not timed.
"""

import argparse
import shutil
import sys
from pathlib import Path

import pynvml
from real_sizes import PROJECT, watched

CONFIG = '[[commands]]\nname = "train"\nrun = ["python", "train_llama.py"]\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    folder = parser.parse_args().folder.absolute()
    project = folder / "project"
    project.mkdir(parents=True, exist_ok=True)
    for name in ("models.py", "train_llama.py"):
        shutil.copy(PROJECT / name, project)
    (project / "compile-gate.toml").write_text(CONFIG)
    pynvml.nvmlInit()
    log = folder / "runs.log"
    cache = folder / "cache"

    def gate(command: str) -> list[str]:
        return [sys.executable, "-m", "compile_gate", command, "--device=cuda", f"--json={folder / command}.json"]

    if not (project / "baselines").exists():
        print(f"refresh: {watched(gate('refresh'), log, project, COMPILE_GATE_CACHE=str(cache))}", flush=True)
    check = watched(gate("check"), log, project, COMPILE_GATE_CACHE=str(cache))
    print(f"check: {check}", flush=True)
    own_cache = folder / "cache-of-the-script"  # the gate's graphs have other keys
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(own_cache), "TRITON_CACHE_DIR": str(own_cache / "triton")}
    if not own_cache.exists():
        watched([sys.executable, "train_llama.py"], log, project, **caches)
    alone = watched([sys.executable, "train_llama.py"], log, project, **caches)
    print(f"the script alone: {alone}")
    print(f"{check.seconds / alone.seconds:.2f} times its time, {check.peaks[2] / alone.peaks[2]:.2f} times its memory")


if __name__ == "__main__":
    main()

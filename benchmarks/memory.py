"""The host memory that the gate itself adds on a CPU, for many calls and for a large output.

python benchmarks/memory.py
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SUITE = """
import os, torch
from compile_gate import Workload, case

@case(backend="aot_eager")
def calls(ctx):
    model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(4)])
    return Workload(model, [(torch.randn(8, 512),) for _ in range(int(os.environ["SIZE"]))], grad=True)

@case(backend="aot_eager")
def output(ctx):
    return Workload(lambda a, b: a * b, [(torch.randn(int(os.environ["SIZE"]) * 250, 1), torch.randn(1000))])
"""


def anonymous_bytes(process: psutil.Process) -> int:
    """Pages that several processes share count once, and files in the page cache do not count."""
    with suppress(OSError):
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return 0


def peak_mb(case: str, size: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "gate_memory.py").write_text(SUITE)
        words = ["refresh", "-k", f"memory/{case}", "--device=cpu", "--skip=latency,speedup"]
        environment = os.environ | {"SIZE": str(size)}
        gate = subprocess.Popen(
            [sys.executable, "-m", "compile_gate", *words], cwd=folder, env=environment, stdout=subprocess.DEVNULL
        )
        top, peak = psutil.Process(gate.pid), 0
        while gate.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(map(anonymous_bytes, (top, *top.children(recursive=True)))))
            time.sleep(0.02)
    if gate.returncode:
        sys.exit(f"The gate exited with {gate.returncode}.")
    return peak / 1e6


def main() -> None:
    peak_mb("calls", 1)  # the self-test may run first, with more workers
    few, many = peak_mb("calls", 20), peak_mb("calls", 200)
    print(f"20 calls with gradients: {few:.0f} MB; 200 calls: {many:.0f} MB ({many / few - 1:+.0%})")
    small, large = peak_mb("output", 1), peak_mb("output", 200)
    added = large - small
    print(f"An output of 200 MB adds {added:.0f} MB: {added / 2 / 200:.2f} times its size for each build")


if __name__ == "__main__":
    main()

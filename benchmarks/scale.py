"""How `report` grows with the number of cases, and how quickly `--help` answers: python benchmarks/scale.py"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from compile_gate.system.platforms import max_rss_bytes

SAMPLE = Path(__file__).parents[1] / "tests/samples/v1/results.json"


def run(*words: str) -> tuple[float, float]:
    """The median seconds of five runs, and the peak memory in MB."""
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        pid = os.posix_spawn(
            sys.executable, [sys.executable, "-m", "compile_gate", *words], os.environ, file_actions=quiet
        )
        _, status, usage = os.wait4(pid, 0)
        seconds.append(time.perf_counter() - began)
        if os.waitstatus_to_exitcode(status) > 1:
            sys.exit(f"{' '.join(words)} failed")
    return statistics.median(seconds), max_rss_bytes(usage.ru_maxrss) / 1e6


def main() -> None:
    print(f"--help: {run('--help')[0]:.2f} s")
    sample = json.loads(SAMPLE.read_text())
    measured = [case for case in sample["cases"] if case["measurement"]]
    with tempfile.TemporaryDirectory() as folder:
        for count in (1000, 10_000):
            file = Path(folder, "results.json")
            with file.open("w") as out:
                cases = [{**measured[n % len(measured)], "id": f"suite/case[n={n}]"} for n in range(count)]
                json.dump({**sample, "cases": cases}, out)
            seconds, megabytes = run("report", str(file), f"--markdown={folder}/comment.md")
            print(f"report, {count:,} cases ({file.stat().st_size / 1e6:.0f} MB): {seconds:.2f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()

"""Whether the way to compile that `explain --tune` chooses is still the best when it is timed afresh in plain torch.

python benchmarks/tuning.py --folder DIR [--device cuda] [--budget 10min] [MODEL...]

The models are tuned at once, and take turns on the device. A model whose results are in DIR is not tuned again.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from compile_gate.schema.files import adapter
from compile_gate.schema.results import Results
from compile_gate.schema.tuning import TunedWay, Tuning

PROJECT = Path(__file__).parent / "real"
MODELS = ("policy", "llama_1b", "dit")
ROUNDS = 15  # many short ones, so that a slow spell of the machine hits every way alike
COMPILE_THREADS = 4  # for each script; some twenty of them compile at once, and each thread is a process


def tune(folder: Path, name: str, flags: list[str]) -> Tuning:
    results = folder / f"{name}.json"
    if not results.exists():
        words = ["explain", "gate_tuning.py", f"-ktuning/infer[name={name}]", "--tune", f"--json={results}", *flags]
        with (folder / f"{name}.log").open("w") as log:
            subprocess.run([sys.executable, "-m", "compile_gate", *words], cwd=PROJECT, stdout=log, stderr=log)
    (case,) = adapter(Results).validate_json(results.read_bytes()).cases
    assert case.tuning, case.errors
    return case.tuning


def start_script(name: str, device: str, way: TunedWay) -> subprocess.Popen[str]:
    words = [sys.executable, "plain_tuned.py", name, device, json.dumps(dataclasses.asdict(way))]
    variables = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": str(COMPILE_THREADS)}
    pipe = subprocess.PIPE
    return subprocess.Popen(words, cwd=PROJECT, env=variables, stdin=pipe, stdout=pipe, text=True, bufsize=1)


def next_line(script: subprocess.Popen[str]) -> str:
    assert script.stdout
    line = script.stdout.readline()
    if not line:
        sys.exit(f"This script has failed: {script.args!r}")
    return line


def fresh_times_us(scripts: list[subprocess.Popen[str]]) -> list[float]:
    """Time the scripts in turns, and return the median of each."""
    times: list[list[float]] = [[] for _ in scripts]
    for _ in range(ROUNDS):
        for script, own_times in zip(scripts, times, strict=True):
            print(file=script.stdin)
            own_times.append(float(next_line(script)))
    return list(map(statistics.median, times))


def print_ranking(name: str, tuning: Tuning, fresh_us: list[float]) -> None:
    if fresh_us:
        print(f"{name}: its choice takes {fresh_us[0] / min(fresh_us):.3f} times as long as the best", flush=True)
    else:
        print(f"{name}: no way was ranked. {tuning.problem}")
    for way, way_us in zip(tuning.ranked, fresh_us, strict=True):
        words = way.settings.describe() if way.settings else "eager"
        print(f"  {words}: {way.latency_us:.0f} us as tuned, {way_us:.0f} us afresh, {way.compile_s:.0f} s to compile")
    for unranked in tuning.unranked:
        print(f"  {unranked.settings.describe()}: {unranked.reason}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--budget", default="10min")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; all by default")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    names = arguments.models or MODELS
    flags = [f"--device={arguments.device}", f"--budget={arguments.budget}"]
    with ThreadPoolExecutor() as pool:
        tunings = dict(zip(names, pool.map(lambda name: tune(folder, name, flags), names), strict=True))
    with ExitStack() as stack:
        scripts = {
            name: [stack.enter_context(start_script(name, arguments.device, way)) for way in tuning.ranked]
            for name, tuning in tunings.items()
        }
        for name in names:  # wait until none compiles
            list(map(next_line, scripts[name]))
        for name in names:
            print_ranking(name, tunings[name], fresh_times_us(scripts[name]))


if __name__ == "__main__":
    main()

"""What nine unlike cases cost on a GPU beside their hand-written scripts, and what a long compile does to others.

    python benchmarks/mixed.py --folder DIR refresh warm scripts    # on one machine; then copy DIR/baselines
    python benchmarks/mixed.py --folder DIR cold quick planted shards

`refresh` and `cold` begin with an empty cache, so their times include the self-test of the probes. Without `refresh`,
a DIR that has no baselines gets the committed ones. The first job on a fresh machine also reads the packages from
disk, so begin there with a run of `scripts` whose figures you ignore.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pynvml
from fleet import has_a_verdict
from real_sizes import PROJECT, watched

from compile_gate.schema.cases import Shard
from compile_gate.schema.files import adapter
from compile_gate.schema.results import CaseResult, Results

STEP = PROJECT.parent / "step"
NINE = (
    *("qwen3_generate", "gemma3_lengths", "wav2vec2_half", "flux", "swin_fp16_train", "lora_checkpointed"),
    *("detector", "sampler", "greedy_head"),
)
GATE = [sys.executable, "-m", "compile_gate"]
MORE_DEVICE_TIME = 0.10
SHARDS = 4


def cases_of(file: Path) -> tuple[CaseResult, ...]:
    return adapter(Results).validate_json(file.read_bytes()).cases


def summary(cases: tuple[CaseResult, ...]) -> str:
    """Return how many cases failed, and how many got a verdict on time."""
    failed = [case.id for case in cases if case.verdict in ("fail", "error")]
    judged = sum(map(has_a_verdict, cases))
    return f"of {len(cases)}, {judged} get a verdict on time, and {len(failed)} fail {failed}"


def the_nine(folder: Path, name: str, command: str, *, cold: bool) -> None:
    if cold:
        shutil.rmtree(folder / "cache", ignore_errors=True)
    words = [*GATE, command, "gate_mixed.py", "--device=cuda", f"--baselines={folder / 'baselines'}"]
    words += [f"--json={folder / name}.json", *(f"-kmixed/{case}" for case in NINE)]
    cost = watched(words, folder / f"{name}.log", COMPILE_GATE_CACHE=str(folder / "cache"))
    print(f"{name}: {cost}; {summary(cases_of(folder / f'{name}.json'))}")


def refresh(folder: Path) -> None:
    the_nine(folder, "refresh", "refresh", cold=True)


def cold(folder: Path) -> None:
    the_nine(folder, "cold", "check", cold=True)


def warm(folder: Path) -> None:
    the_nine(folder, "warm", "check", cold=False)


def scripts(folder: Path) -> None:
    """Start all nine scripts at once with an empty cache, and then again."""
    with tempfile.TemporaryDirectory() as cache, (folder / "scripts.log").open("a") as log:
        variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
        for name in ("cold", "warm"):
            began = time.monotonic()
            commands = ([sys.executable, "plain_mixed.py", case] for case in NINE)
            running = [
                subprocess.Popen(words, cwd=PROJECT, env=variables, stdout=log, stderr=log) for words in commands
            ]
            codes = [script.wait() for script in running]
            print(f"scripts, {name}: {time.monotonic() - began:.0f} s, exit codes {codes}")


@contextmanager
def checking(folder: Path, *patterns: str) -> Iterator[Iterator[str]]:
    """Check some cases of gate_beside.py with empty compile caches until the block ends, and yield its progress."""
    words = [*GATE, "check", "gate_beside.py", "--device=cuda", "--cold", f"--baselines={folder / 'baselines'}"]
    words += [f"-k{pattern}" for pattern in patterns]
    variables = os.environ | {"COMPILE_GATE_CACHE": str(folder / "cache")}
    with (
        (folder / "beside.log").open("a") as log,
        subprocess.Popen(words, cwd=STEP, env=variables, stdout=log, stderr=subprocess.PIPE, text=True) as gate,
    ):
        assert gate.stderr
        yield gate.stderr
        gate.terminate()
        gate.communicate()


def quick(folder: Path) -> None:
    """Time a new, quick case by itself and beside a long compile, until it has all the samples of a baseline."""
    for name, others in {"alone": [], "beside a long compile": ["long_compile[copy=0]"]}.items():
        began = time.monotonic()
        with checking(folder, "quick", *others) as progress:
            line = next(line for line in progress if line.startswith("[1/"))
            print(f"quick, {name}: {time.monotonic() - began:.0f} s from the start; {line.strip()}")


def planted(folder: Path) -> None:
    """Check the training steps, unchanged and with more device time, while another run compiles four graphs."""
    baseline = json.loads(min(STEP.glob("baselines/*/step/*.json")).read_text())
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    cycles_per_us = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_SM)
    cycles = round(MORE_DEVICE_TIME * baseline["timing"]["subject"]["device_us"][0] * cycles_per_us)
    for name, added in {"unchanged": 1, "planted-1": cycles, "planted-2": cycles}.items():
        words = [*GATE, "check", "gate_step.py", "--device=cuda", f"--json={folder / name}.json"]
        with checking(folder, "long_compile"):
            cost = watched(
                words, folder / f"{name}.log", STEP, COMPILE_GATE_CACHE=str(folder / "cache"), SLEEP_CYCLES=str(added)
            )
        print(f"{name}: {cost}; {summary(cases_of(folder / f'{name}.json'))}")


def best_split_s(seconds: list[float]) -> float:
    """Return the longest shard of the best possible split, by trying all."""
    splits = {(0.0,) * SHARDS}
    for case_s in seconds:
        grown = itertools.product(splits, range(SHARDS))
        splits = {tuple(sorted((*split[:at], split[at] + case_s, *split[at + 1 :]))) for split, at in grown}
        splits = {split for split in splits if split[-1] <= sum(seconds) / SHARDS + max(seconds)}
    return min(map(max, splits))


def shards(folder: Path) -> None:
    """Split all cases that have a baseline in the folder by their recorded times. This needs no GPU."""
    baselines = [json.loads(file.read_text()) for file in folder.glob("baselines/*/*/*.json")]
    seconds = {baseline["id"]: baseline["duration_s"] for baseline in baselines}
    parts = (Shard(index=index + 1, count=SHARDS).take(seconds) for index in range(SHARDS))
    longest_s = max(sum(seconds[case] for case in part) for part in parts)
    best_s = best_split_s(sorted(map(round, seconds.values()), reverse=True))
    print(f"shards of {len(seconds)} cases: {longest_s:.0f} s, {longest_s / best_s:.2f} times the best split")


STAGES = {stage.__name__: stage for stage in (refresh, cold, warm, scripts, quick, planted, shards)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if "refresh" not in arguments.stages and not (folder / "baselines").exists():
        shutil.copytree(PROJECT / "baselines", folder / "baselines")
    if arguments.stages != ["shards"]:
        pynvml.nvmlInit()
    for name in arguments.stages:
        STAGES[name](folder)


if __name__ == "__main__":
    main()

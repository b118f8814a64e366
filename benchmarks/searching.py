"""`bisect` in histories of 30 commits, and `history` in one of 1,000 commits and 100 cases.

python benchmarks/searching.py --folder DIR bisect history
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
COMMITS, FIRST_BAD, BROKEN = 30, 19, 14  # the broken one is the first that a bisection tries
SUITE = """
import torch
from model import build
from compile_gate import Workload, case

@case
def encoder(ctx):
    return Workload(build(ctx), [(torch.randn(4, 64, 128, device=ctx.device),)], self_compiled=True)
"""
MODEL = """
import time, torch

def build(ctx):
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, device=ctx.device).eval()

    def forward(x):
        y = layer(x)
        {inside}
        return y

    compiled = torch.compile(forward)

    def call(x):
        began = time.perf_counter()
        y = compiled(x)
        until = began + (time.perf_counter() - began) * {slower}
        while time.perf_counter() < until:
            pass
        return y

    return call
"""
UNCHANGED = {"inside": "pass", "slower": 1}
FAULTS = {
    "a break": {"inside": "y.sum().item()"},
    "a wrong value": {"inside": "y = y * (1.1 if torch.compiler.is_compiling() else 1)"},
    "15% slower": {"slower": 1.15},
    "nothing": {},
}
WITHOUT_HOST_WORK = "--skip=host_work"  # it would count the calls of the planted wait, and leave time nothing to find


def git(root: Path, *words: str, feed: bytes = b"") -> str:
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]
    return subprocess.check_output(["git", *identity, *words], cwd=root, input=feed).decode().strip()


def fresh(root: Path) -> Path:
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    git(root, "init", "-qb", "main")
    (root / "compile-gate.toml").touch()
    return root


def gate(root: Path, *words: str) -> tuple[int, str, float]:
    """The exit code, the last line and the seconds."""
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "compile_gate", *words], cwd=root, capture_output=True, text=True)
    (root / "output.log").write_text(done.stderr + done.stdout)
    return done.returncode, (done.stdout.splitlines() or [done.stderr])[-1], time.monotonic() - began


def bisect(folder: Path) -> None:
    for name, fault in FAULTS.items():
        root, commits = fresh(folder / name), []
        (root / "gate_model.py").write_text(SUITE)
        for number in range(COMMITS):
            text = MODEL.format(**UNCHANGED | (fault if number >= FIRST_BAD else {}))
            (root / "model.py").write_text(text + ("def (:" if number == BROKEN else f"# {number}"))
            git(root, "add", "-A")
            git(root, "commit", "-qm", f"commit {number}")
            commits.append(git(root, "rev-parse", "HEAD"))
        code, last, seconds = gate(root, "bisect", commits[0], "-k", "encoder", WITHOUT_HOST_WORK)
        named = f"commit {commits.index(last)}" if last in commits else "no commit"
        print(f"{name} from commit {FIRST_BAD}: exit {code}, {named} named, {seconds:.0f} s", flush=True)


def history(folder: Path) -> None:
    """Each commit refreshes some of the cases, which are copies of a real baseline."""
    baseline = json.loads(next((HERE.parent / "baselines").glob("cpu*/models/encoder*default*")).read_text())
    times = baseline["timing"]["subject"]["typical_us"]
    for per_commit in (10, 100):
        root, stream = fresh(folder / f"history-{per_commit}"), []
        for number in range(1000):
            stream.append(f"commit refs/heads/main\ncommitter bench <> {1_700_000_000 + number * 3600} +0000\n")
            stream.append(f"data <<END\ncommit {number}\nEND\n")
            for case in range(100) if number == 0 else range(number % (100 // per_commit), 100, 100 // per_commit):
                baseline["id"] = f"models/case{case}"
                baseline["timing"]["subject"]["typical_us"] = [round(t * (1 + number * case / 1e5), 2) for t in times]
                stream.append(f"M 644 inline baselines/cpu/models/case{case}.json\ndata <<END\n")
                stream.append(f"{json.dumps(baseline, indent=1)}\nEND\n")
        git(root, "fast-import", "--quiet", feed="".join(stream).encode())
        code, last, seconds = gate(root, "history", "--html=history.html", "--csv=history.csv")
        print(f"{per_commit} baselines in each commit: exit {code}, {seconds:.1f} s. {last}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("stages", nargs="+", choices=["bisect", "history"])
    arguments = parser.parse_args()
    for stage in arguments.stages:
        {"bisect": bisect, "history": history}[stage](arguments.folder.absolute())


if __name__ == "__main__":
    main()

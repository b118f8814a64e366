"""How often the timing verdicts are wrong, and how fast the gate is.

    python benchmarks/timing.py --device cpu --folder /tmp/bench [STAGE...]

Stages keep their records in the folder, so they can be run one at a time; without any, all run. The table at the
end covers whatever has been recorded.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import table

STAGES = ("refresh", "stored", "against", "planted", "rival", "scripts", "corpus")
HERE = Path(__file__).parent
# One core, busy and idle by turns, as another job's would be.
NEIGHBOUR = """
import os, random, time
parent = os.getppid()
while os.getppid() == parent:
    until = time.time() + random.uniform(0.5, 3)
    while time.time() < until:
        pass
    time.sleep(random.uniform(0, 0.5))
"""


class Bench:
    def __init__(self, device: str, folder: Path, scripts: int) -> None:
        self.device, self.folder, self.root, self._scripts = device, folder, folder / "project", scripts
        self.cuda = device != "cpu"
        if not self.root.exists():
            shutil.copytree(HERE / "project", self.root)
            rule = '[[overrides]]\ncases = "kind=compute"\nlatency = { tolerance = "1%" }\n'
            (self.root / "compile-gate.toml").write_text(rule if self.cuda else "")
            git = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]
            for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "base"]):
                subprocess.run([*git, *words], cwd=self.root, check=True)

    def _python(self, *words: str, **env: str) -> tuple[str, float]:
        began = time.monotonic()
        environment = {**os.environ, "DEVICE": self.device, **env}
        done = subprocess.run([sys.executable, *words], cwd=self.root, env=environment, capture_output=True, text=True)
        if done.returncode > 1:
            sys.exit(done.stdout + done.stderr)
        return done.stdout, time.monotonic() - began

    def _record(self, **record: Any) -> None:
        with (self.folder / "records.jsonl").open("a") as file:
            print(json.dumps(record), file=file)
        print(record["stage"], f"{record.get('seconds', 0):.0f} s", flush=True)

    def _gate(self, stage: str, *words: str, busy: bool = False, **env: str) -> None:
        results = self.folder / "results.json"
        with self._neighbour(busy):
            _, seconds = self._python(
                "-m", "compile_gate", *words, f"--device={self.device}", f"--json={results}", **env
            )
        self._record(stage=stage, busy=busy, seconds=seconds, results=json.loads(results.read_text()))

    @contextmanager
    def _neighbour(self, busy: bool) -> Iterator[None]:
        process = subprocess.Popen([sys.executable, "-c", NEIGHBOUR if busy else ""])
        try:
            yield
        finally:
            process.kill()
            process.wait()

    @contextmanager
    def _slowed(self) -> Iterator[None]:
        """15% on the host. On a GPU's compute-bound model, 3% of its stored latency, slept at the top clock."""
        cycles = 1
        if self.cuda:
            files = self.root.glob("baselines/*/bench/*compute*")
            latency_us = statistics.median(
                t for f in files for t in json.loads(f.read_text())["timing"]["subject"]["typical_us"]
            )
            query = ["nvidia-smi", "--query-gpu=clocks.max.sm", "--format=csv,noheader,nounits"]
            cycles = round(0.03 * latency_us * float(subprocess.check_output(query).split()[0]))
        file = self.root / "planted.py"
        original = file.read_text()
        file.write_text(f"SLOWDOWN = 0.15\nSLEEP_CYCLES = {cycles}\n")
        try:
            yield
        finally:
            file.write_text(original)

    def _unchanged_runs(self) -> list[bool]:
        """Whether each has a busy neighbour: 60 case checks on a GPU; on a CPU, 60 quiet ones and 60 not."""
        return [False] * 3 if self.cuda else [False, True] * 3

    def refresh(self) -> None:
        self._gate("refresh", "refresh")

    def stored(self) -> None:
        for busy in self._unchanged_runs():
            self._gate("stored", "check", busy=busy)

    def against(self) -> None:
        with self._without_baselines():
            for busy in self._unchanged_runs():
                self._gate("against", "check", "--against=HEAD", busy=busy)

    @contextmanager
    def _without_baselines(self) -> Iterator[None]:
        """Baselines that the base revision lacks would count as an accepted change, and be used in its place."""
        stored, aside = self.root / "baselines", self.folder / "baselines"
        stored.rename(aside)
        try:
            yield
        finally:
            aside.rename(stored)

    def planted(self) -> None:
        """Device time shows a GPU's longer kernels against stored baselines. A slower host needs a pair."""
        with self._slowed():
            if not self.cuda:
                with self._without_baselines():
                    self._gate("planted", "check", "--against=HEAD")
                return
            for _ in range(2):
                self._gate("planted", "check", "-k", "compute")
                with self._without_baselines():
                    self._gate("planted", "check", "--against=HEAD", "-k", "launch")

    def _pytest(self, kind: str, busy: bool = False) -> None:
        output = self.folder / "pytest.json"
        words = ["-m", "pytest", "-q", "bench_pytest.py", "--benchmark-max-time=0.25", f"--benchmark-json={output}"]
        with self._neighbour(busy):
            _, seconds = self._python(*words)
        medians = {each["name"]: each["stats"]["median"] for each in json.loads(output.read_text())["benchmarks"]}
        self._record(stage=f"rival {kind}", busy=busy, seconds=seconds, medians=medians)

    def rival(self) -> None:
        """`--benchmark-compare-fail=median:N%` compares these medians; `table` applies it for each case's N."""
        self._pytest("saved")
        for busy in self._unchanged_runs():
            self._pytest("unchanged", busy)
        with self._slowed():
            for _ in range(2 if self.cuda else 1):
                self._pytest("planted")

    def scripts(self) -> None:
        for kind in ("launch", "compute"):
            if not (self.folder / "pytest.json").exists():  # that stage warms torch's own cache
                self._python("plain_script.py", kind, self.device)
            for _ in range(self._scripts // 2):
                output, seconds = self._python("plain_script.py", kind, self.device)
                self._record(stage="script", kind=kind, seconds=seconds, median_us=float(output.split()[-1]))

    def corpus(self) -> None:
        """The one regression pair whose check is timed."""
        if self.cuda:
            return
        root, self.root = self.root, self.folder / "pairs"
        shutil.copytree(HERE.parent / "tests/pairs", self.root / "pairs", dirs_exist_ok=True)
        shutil.copy(HERE.parent / "tests/suites/gate_pairs.py", self.root)
        self._gate("corpus before", "refresh", "-k", "lat_window", SIDE="before")
        self._gate("corpus after", "check", "-k", "lat_window", SIDE="after")
        self.root = root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--scripts", type=int, default=20, help="how many of the 20 plain scripts to run and average")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}, or table for none")
    arguments = parser.parse_args()
    if stages := [stage for stage in arguments.stages or STAGES if stage != "table"]:
        bench = Bench(arguments.device, arguments.folder.absolute(), arguments.scripts)
        for stage in stages:
            getattr(bench, stage)()
    if not arguments.stages or "table" in arguments.stages:
        records = [json.loads(line) for line in (arguments.folder / "records.jsonl").read_text().splitlines()]
        print("\n".join(table.rows(records, arguments.device != "cpu")))


if __name__ == "__main__":
    main()

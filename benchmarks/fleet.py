"""Whether baselines from one GPU machine hold on another, and what is caught from them.

    python benchmarks/fleet.py --folder DIR record save      # on the first machine; then copy DIR to the second
    python benchmarks/fleet.py --folder DIR unchanged planted rival sustained table

`record` makes the gate's baselines, and `save` those of pytest-benchmark, the `rival`. If DIR has no baselines for a
suite, its committed ones are used. The compile cache is not kept in DIR, so the second machine tunes its own kernels.
`--suites` picks among the suites.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from compile_gate.schema.files import adapter
from compile_gate.schema.results import CaseResult, Results
from compile_gate.schema.timing import DEVICE_TIME, WALL_TIME, Series

HERE = Path(__file__).parent.absolute()
SUITES = {
    "examples": (HERE.parent, []),
    "zoo": (HERE / "real", ["gate_zoo.py", "-k", "zoo/infer[*", "-k", "zoo/large[name=llama_1b]"]),
    "step": (HERE / "step", ["gate_step.py"]),
}
STAGES = ("record", "save", "unchanged", "planted", "rival", "sustained", "table")
RUNS = 2  # of each kind
MORE_DEVICE_TIME, MORE_HOST_TIME, TOLERANCE = 0.10, 0.15, 0.05


def _python(folder: Path, *words: str, **variables: str) -> str:
    done = subprocess.run([sys.executable, *words], cwd=folder, env=os.environ | variables, capture_output=True)
    if done.returncode > 1:
        print(done.stdout.decode()[-2000:], done.stderr.decode()[-2000:], file=sys.stderr)
    return done.stdout.decode()


def _times(case: CaseResult) -> Series:
    assert case.measurement and case.measurement.timing, case.errors
    return case.measurement.timing.subject


def _hosts(case: CaseResult) -> str:
    return " → ".join(each.environment.cpu if each else "none" for each in (case.reference, case.measurement))


def has_a_verdict(case: CaseResult) -> bool:
    """Whether a time of the case was compared, and none was inconclusive."""
    statuses = {figure.status for figure in case.figures if figure.name in (WALL_TIME, DEVICE_TIME) and figure.basis}
    return bool(statuses) and "inconclusive" not in statuses


@dataclass(frozen=True)
class Fleet:
    folder: Path
    suites: list[str]

    def _gate(self, name: str, command: str, suite: str, **variables: str) -> None:
        root, words = SUITES[suite]
        flags = ["--device=cuda", f"--json={self.folder / name}.json"]
        if command == "refresh" or (self.folder / suite).exists():
            flags.append(f"--baselines={self.folder / suite}")
        print(name, _python(root, "-m", "compile_gate", command, *words, *flags, **variables).splitlines()[-1:])

    def _pytest(self, name: str, **variables: str) -> None:
        flags = ["-q", "--benchmark-max-time=0.25", f"--benchmark-json={self.folder}/rival-{name}.json"]
        flags.append("--override-ini=addopts=")  # the project's own tests turn the plugin off
        _python(HERE / "step", "-m", "pytest", "bench_pytest.py", *flags, **variables)

    def _cases(self, pattern: str) -> list[CaseResult]:
        runs = (adapter(Results).validate_json(file.read_bytes()) for file in self.folder.glob(f"{pattern}.json"))
        return [case for run in runs for case in run.cases if case.verdict != "skip"]

    def _medians(self, pattern: str) -> list[float]:
        runs = (json.loads(file.read_text()) for file in sorted(self.folder.glob(f"rival-{pattern}.json")))
        return [each["stats"]["median"] for run in runs for each in run["benchmarks"]]

    def _faults(self) -> dict[str, dict[str, str]]:
        """The variables that plant each slowdown, from the step's times on this machine."""
        from step.training import added_python

        steps = [_times(case) for case in self._cases("unchanged-step-*")]
        device_us, wall_us = (
            statistics.median(times) for times in ([s.device_us[0] for s in steps], [s.latency_us for s in steps])
        )
        query = ["nvidia-smi", "--query-gpu=clocks.max.sm", "--format=csv,noheader,nounits"]
        cycles_per_us = float(subprocess.check_output(query).split()[0])
        call_us = min(timeit.repeat(lambda: added_python(1000), number=1)) * 1e3
        return {
            "device": {"SLEEP_CYCLES": str(round(MORE_DEVICE_TIME * device_us * cycles_per_us))},
            "host": {"HELPER_CALLS": str(round(MORE_HOST_TIME * wall_us / call_us))},
        }

    def record(self) -> None:
        for suite in self.suites:
            self._gate(f"record-{suite}", "refresh", suite)

    def save(self) -> None:
        self._pytest("saved")

    def unchanged(self) -> None:
        for suite in self.suites:
            for run in range(RUNS):
                self._gate(f"unchanged-{suite}-{run}", "check", suite)

    def planted(self) -> None:
        for fault, variables in self._faults().items():
            for run in range(RUNS):
                self._gate(f"planted-{fault}-{run}", "check", "step", **variables)

    def rival(self) -> None:
        for name, variables in {"unchanged": {}, **self._faults()}.items():
            for run in range(RUNS):
                self._pytest(f"{name}-{run}", **variables)

    def sustained(self) -> None:
        (self.folder / "sustained.txt").write_text(_python(HERE / "real", "sustained.py"))

    def _rival_fails(self, name: str) -> str:
        """As `--benchmark-compare-fail=median:5%` would."""
        saved, medians = self._medians("saved") * RUNS, self._medians(f"{name}-*")
        verdicts = [now > (1 + TOLERANCE) * old for now, old in zip(medians, saved, strict=False)]
        return f"{sum(verdicts)} of {len(verdicts)}"

    def _rows(self) -> Iterator[str]:
        for suite in self.suites:
            cases = self._cases(f"unchanged-{suite}-*")
            failed = [case.id for case in cases if case.verdict in ("fail", "error")]
            judged = sum(map(has_a_verdict, cases))
            yield from sorted({f"hosts, {suite}: {_hosts(case)}" for case in cases})
            yield f"unchanged, {suite}: of {len(cases)}, {judged} get a verdict on time, {len(failed)} fail {failed}"
        yield f"unchanged, step: pytest-benchmark fails {self._rival_fails('unchanged')}"
        for fault in ("device", "host"):
            cases = self._cases(f"planted-{fault}-*")
            caught = sum(case.verdict == "fail" for case in cases)
            yield f"planted, {fault}: {caught} of {len(cases)} caught; pytest-benchmark {self._rival_fails(fault)}"
        for case in (case for case in self._cases("unchanged-zoo-*") if "llama_1b" in case.id):
            detectable = min(figure.detectable or 9 for figure in case.figures if figure.check == "latency")
            yield f"Llama 1B: {_times(case).latency_us:.0f} us, detectable {detectable:.1%}"
        for file in self.folder.glob("sustained.txt"):
            yield f"Llama 1B under torch.utils.benchmark, sustained and call by call: {file.read_text().strip()} us"

    def table(self) -> None:
        print(*self._rows(), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--suites", default=",".join(SUITES), help="all by default: %(default)s")
    parser.add_argument("stages", nargs="+", choices=STAGES)
    arguments = parser.parse_args()
    fleet = Fleet(arguments.folder.absolute(), arguments.suites.split(","))
    fleet.folder.mkdir(parents=True, exist_ok=True)
    for stage in arguments.stages:
        getattr(fleet, stage)()


if __name__ == "__main__":
    main()

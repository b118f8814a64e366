"""How often the timing verdicts are wrong, on simulated noise. It needs neither torch nor a device.

python benchmarks/error_rates.py
"""

import math
import random
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import simulation
from simulation import Process

from compile_gate.config.checks import LatencyRule, Rules
from compile_gate.schema.measurement import Environment, Measurement
from compile_gate.schema.results import CaseResult

UNCHANGED_CASES, SLOWER_CASES = 1000, 200


@dataclass(frozen=True)
class Machine:
    """What is compared, and its noise: `spread` between processes, and `drift` between runs."""

    figure: Literal["device time", "paired wall time", "stored wall time"]
    cuda: bool
    spread: float
    drift: float
    slowdown: float  # the factor to plant
    tolerance: float = 0.05


MACHINES = (
    Machine("device time", cuda=True, spread=0.003, drift=0.002, slowdown=1.03, tolerance=0.01),
    Machine("device time", cuda=True, spread=0.01, drift=0.005, slowdown=1.1),
    Machine("paired wall time", cuda=False, spread=0.024, drift=0, slowdown=1.15),
    Machine("stored wall time", cuda=True, spread=0.023, drift=0.05, slowdown=5),
    Machine("stored wall time", cuda=False, spread=0.1, drift=0.1, slowdown=4),
)


def _processes(rng: random.Random, machine: Machine, count: int, slowdown: float) -> list[Process]:
    """Return the processes of one run."""
    offset = rng.gauss(0, machine.drift)
    factors = [slowdown * math.exp(offset + rng.gauss(0, machine.spread)) for _ in range(count)]
    if machine.figure == "device time":
        return [Process(3000, 6000, device_us=1000 * factor) for factor in factors]
    return [Process(1000 * factor, 2000 * factor, base_ratio=factor) for factor in factors]


def check(rng: random.Random, machine: Machine, slowdown: float) -> CaseResult:
    """Record a baseline unless the times are paired, and return the result of one check."""
    environment = Environment(
        torch="2", python="3", device="d", cpu="c", threads=1, cuda="13" if machine.cuda else None
    )
    counted = Measurement(environment=environment)
    rules = Rules(latency=LatencyRule(tolerance=f"{100 * machine.tolerance}%"))
    if machine.figure == "paired wall time":
        return simulation.run_case(counted, _processes(rng, machine, 15, slowdown), rules, None, against=True)
    stored = simulation.run_case(counted, _processes(rng, machine, 5, 1), rules, None).measurement
    return simulation.run_case(counted, _processes(rng, machine, 15, slowdown), rules, stored)


def main() -> None:
    print("| Figure | Spread, drift | Tolerance | Unchanged: fail | Unchanged: warn | Planted | Caught |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for machine in MACHINES:
        rng = random.Random(0)
        unchanged = Counter(check(rng, machine, 1).verdict for _ in range(UNCHANGED_CASES))
        slower = Counter(check(rng, machine, machine.slowdown).verdict for _ in range(SLOWER_CASES))
        cells = [
            f"{machine.figure.capitalize()}, {'GPU' if machine.cuda else 'CPU'}",
            f"{100 * machine.spread:g}%, {100 * machine.drift:g}%",
            f"{machine.tolerance:.0%}",
            f"{unchanged['fail']} of {UNCHANGED_CASES:,}",
            str(unchanged["warn"]),
            f"{machine.slowdown:g}×",
            f"{slower['fail']} of {SLOWER_CASES}",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

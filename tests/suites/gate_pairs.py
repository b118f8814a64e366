"""Each file in pairs/ as a case of its name. The variable SIDE says whether it is built before or after its change."""

import importlib.util
import os
from pathlib import Path

from compile_gate import Workload, case


def declare(name):
    pair, side = importlib.import_module(f"pairs.{name}"), os.environ["SIDE"]

    def factory(ctx):
        if hasattr(pair, "workload"):
            return pair.workload(ctx, side)
        fn, calls = getattr(pair, side)(ctx.device)
        if not hasattr(pair, "METHOD"):
            return Workload(fn, calls, grad=True)
        if ctx.compiled:
            fn.compile()
        return Workload(getattr(fn, pair.METHOD), calls, grad=True, self_compiled=True)

    factory.__name__ = name
    graphed = {"mode": "reduce-overhead"} if pair.EXPECT == "cudagraphs" else {}
    case(**getattr(pair, "CASE", graphed))(factory)


for path in sorted((Path(__file__).parent / "pairs").glob("*.py")):
    if "triton" not in path.stem or importlib.util.find_spec("triton"):  # a CPU build of torch comes without it
        declare(path.stem)

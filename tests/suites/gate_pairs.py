"""Each file in pairs/ as a case. The variable SIDE says whether it is built before or after its change."""

import importlib
import os
from pathlib import Path

from compile_gate import Workload, case

NAMES = sorted(path.stem for path in (Path(__file__).parent / "pairs").glob("*.py"))
GRAPHED = ["cuda_cpu_table", "cuda_input_mutation", "cuda_output_overwritten"]


def build(ctx, name):
    pair = importlib.import_module(f"pairs.{name}")
    fn, calls = getattr(pair, os.environ["SIDE"])(ctx.device)
    if not hasattr(pair, "METHOD"):
        return Workload(fn, calls, grad=True)
    if ctx.compiled:
        fn.compile()
    return Workload(getattr(fn, pair.METHOD), calls, grad=True, self_compiled=True)


@case(params={"name": [name for name in NAMES if name not in GRAPHED]})
def plain(ctx, name):
    return build(ctx, name)


@case(params={"name": GRAPHED}, mode="reduce-overhead")
def graphed(ctx, name):
    return build(ctx, name)

"""plain_tuned.py NAME DEVICE WAY: compiles a model in plain torch in one way that `explain --tune` ranked, as JSON.

It prints a line once it has compiled. For each line on its input, it then prints the time of a call in microseconds.
"""

import fcntl
import itertools
import json
import sys
from pathlib import Path

import models
import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils.benchmark import Timer

name, device, way = sys.argv[1], torch.device(sys.argv[2]), json.loads(sys.argv[3])
torch.set_grad_enabled(False)
model, inputs = models.on_device(name, device, torch.bfloat16)
model.eval()
if way["settings"]:
    keywords = {key: way["settings"][key] for key in ("mode", "dynamic")}
    lists = [model.get_submodule(path) for path in way["block_lists"]]
    for block in itertools.chain(*lists):
        block.compile(**keywords)
    if not lists:
        model = torch.compile(model, **keywords)


def call():
    torch.compiler.cudagraph_mark_step_begin()
    model(**inputs)
    if device.type == "cuda":
        torch.cuda.synchronize()


def benchmark_alone(*args, benchmark=benchmarker.benchmark_gpu, **kwargs):
    """Time a kernel for Inductor's autotuner, while no other of these scripts does."""
    with Path(__file__).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return benchmark(*args, **kwargs)


benchmarker.benchmark_gpu = benchmark_alone
for _ in range(3):  # a CUDA graph is warmed up, recorded and replayed
    call()
timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
print("compiled", flush=True)
for _ in sys.stdin:
    print(timer.blocked_autorange(min_run_time=0.2).median * 1e6, flush=True)

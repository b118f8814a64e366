"""What a team writes by hand for one case: compile, compare, time. It prints the compiled median in microseconds."""

import sys

import torch
from torch.utils.benchmark import Timer
from work import build

kind, device = sys.argv[1], torch.device(sys.argv[2])
outputs, medians = [], []
for compiled in (False, True):
    torch.manual_seed(0)
    fn, x = build(kind, device, compiled)
    with torch.no_grad():
        outputs.append(fn(x))
        timer = Timer("fn(x)", globals={"fn": fn, "x": x}, num_threads=torch.get_num_threads())
        medians.append(timer.blocked_autorange(min_run_time=0.5).median)
torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
print(medians[-1] * 1e6)

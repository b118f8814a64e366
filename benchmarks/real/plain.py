"""plain.py infer|train NAME: what a team writes by hand. One process compiles, compares once, and times both."""

import sys

import models
import torch
from torch.utils.benchmark import Timer

kind, name, device = *sys.argv[1:], torch.device("cuda")
sides = []
if kind == "infer":
    torch.set_grad_enabled(False)
    model, inputs = models.on_device(name, device, torch.bfloat16)
    sides = [lambda f=f: f(**inputs) for f in (model.eval(), torch.compile(model))]
else:
    for compile in (False, True):
        torch.manual_seed(0)
        step, inputs, _ = models.training(name, device, compile)
        sides.append(lambda step=step, inputs=inputs: step(**inputs))
a, b = (out if isinstance(out, torch.Tensor) else out[0] for out in (side() for side in sides))
print(
    name,
    "largest difference",
    float((a - b).abs().max()),
    "ms",
    [round(Timer("f()", globals={"f": f}).blocked_autorange(min_run_time=1).median * 1e3, 2) for f in sides],
)

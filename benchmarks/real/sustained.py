"""The compiled Llama 1B under `torch.utils.benchmark`, in microseconds: sustained, and with a sync after each call."""

import models
import torch
from torch.utils.benchmark import Timer

torch.set_grad_enabled(False)
model, inputs = models.on_device("llama_1b", torch.device("cuda"), torch.bfloat16)
timer = Timer("f(**inputs)", globals={"f": torch.compile(model.eval()), "inputs": inputs})
timer.timeit(200)
print(timer.timeit(500).median * 1e6, timer.blocked_autorange(min_run_time=1).median * 1e6)

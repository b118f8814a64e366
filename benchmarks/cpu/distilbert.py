"""DistilBERT on 4 by 128 tokens. Run by itself, it is the script that a team writes: compile, compare, time both."""

import torch
import transformers
from torch.utils.benchmark import Timer


def build():
    model = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased").eval()
    return model, torch.randint(1000, 20000, (4, 128))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    model, tokens = build()
    sides = (model, torch.compile(model))
    eager, compiled = (side(tokens)[0] for side in sides)
    timers = (Timer("f(x)", globals={"f": side, "x": tokens}, num_threads=torch.get_num_threads()) for side in sides)
    print(float((eager - compiled).abs().max()), [timer.blocked_autorange(min_run_time=1).median for timer in timers])

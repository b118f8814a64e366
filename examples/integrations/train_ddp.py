"""An ordinary script for torchrun, which knows nothing of the gate."""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--model", help="the name of a pretrained GPT-2; without one, a tiny model is made")
arguments = parser.parse_args()

has_own_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) * has_own_gpu) if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if has_own_gpu else "gloo")
tiny = GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=512, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel.from_pretrained(arguments.model) if arguments.model else GPT2LMHeadModel(tiny)
model = torch.nn.parallel.DistributedDataParallel(model.to(device).eval())  # eval: no dropout
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


@torch.compile
def loss_of(tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


for step in range(arguments.steps):
    loss = loss_of(torch.randint(512, (2, 33), device=device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss={loss.item():.4f}")
dist.barrier()
dist.destroy_process_group()

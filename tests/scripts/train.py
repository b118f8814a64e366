"""A script that knows nothing of the gate. FAULT names what it does wrong."""

import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

FAULT = os.environ.get("FAULT", "")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 1)

    def forward(self, x):
        hidden = nn.functional.dropout(self.up(x).relu(), 0.5 if "--dropout" in sys.argv else 0.0)
        if FAULT == "break" and os.environ.get("RANK", "1") == "1":
            print("largest", hidden.max())
        if FAULT == "wrong" and torch.compiler.is_compiling():
            hidden = hidden * 1.5
        if FAULT == "raises when compiled" and torch.compiler.is_compiling():
            hidden = hidden @ hidden
        return self.down(hidden)


def train():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model().to(device)
    if FAULT != "eager":
        model.compile(backend=os.environ.get("BACKEND", "aot_eager"))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2 if FAULT == "other rate" else 0.05)
    kept = torch.ones(2**28 if FAULT == "memory" else 1, device=device)
    for step in range(6):
        x = torch.randn(9 if FAULT == "recompile" and step == 4 else 8, 16, device=device)
        loss = (model(x) - x[:, :1]).square().mean() * kept[0]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        noise = int.from_bytes(os.urandom(2), "big") if FAULT == "unseeded" else 0
        print(f"step {step}: {'cost' if FAULT == 'renamed' else 'loss'}={loss.item() + noise:.4f}, fine")
    if FAULT == "exits":
        raise SystemExit(4)


if __name__ == "__main__":
    if "--child" in sys.argv:
        (child := multiprocessing.get_context(sys.argv[-1]).Process(target=train)).start()
        child.join()
    else:
        train()
    # Only once DDP is freed: as the group's last owner it would hold the GIL, and join a thread that waits for it.
    if dist.is_initialized():
        dist.destroy_process_group()

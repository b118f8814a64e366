"""A new custom op has a backward that cannot be traced, and the PR turns on suppress_errors.
The backend fails and the model runs eagerly with correct results.
after() changes global Dynamo config: give it its own process. Needs aot_eager or inductor."""

import torch
import torch._dynamo
from torch import nn

EXPECT = "not_compiled"


@torch.library.custom_op("corpus_suppress::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(lambda x: torch.empty_like(x))
double.register_autograd(lambda ctx, grad: torch.from_numpy(grad.cpu().numpy() * 2).to(grad.device))


class Before(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 8)

    def forward(self, x):
        return (self.net(x) * 2).tanh()


class After(Before):
    def forward(self, x):
        return double(self.net(x)).tanh()


def _make(cls, device):
    torch.manual_seed(0)
    return cls().to(device), [(torch.randn(4, 8, device=device),) for _ in range(3)]


def before(device):
    return _make(Before, device)


def after(device):
    torch._dynamo.config.suppress_errors = True
    return _make(After, device)

"""Writes a standalone script that reproduces a subgraph's fault, for a bug report."""

import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from compile_gate.torch_compat import graphs
from compile_gate.worker.locating.subgraphs import Trial

_MAX_SAVED_BYTES = 16 * 2**20
_DIFFERS = "The compiled result differs from eager's"
_SCRIPT = '''"""Compiled, this gives another result than eager. Seen with torch {version} on {device}."""

from math import inf, nan
from pathlib import Path

import torch
from torch import device

{configs}
torch.set_float32_matmul_precision({precision!r})


class Subgraph(torch.nn.Module):
{code}


def run(function):
    torch.manual_seed(0)
    leaves = {inputs}
    with torch.set_grad_enabled({grad}), torch.autocast({device!r}, {dtype}, enabled={autocast}):
        inputs = [each.clone() for each in leaves]
        outputs = function(*inputs)
{result}


eager, compiled = run(Subgraph()), run(torch.compile(Subgraph(), {settings}))
scale = max(float(each.detach().double().nan_to_num(0, 0, 0).abs().median()) for each in eager)
torch.testing.assert_close(
    compiled, eager, rtol={rtol}, atol={rtol} * scale, equal_nan=True, msg=lambda text: f"{differs}.\\n{{text}}"
)
'''
_FORWARD = "    return [*outputs, *inputs]"
_BACKWARD = """    roots = [each for each in outputs if each.requires_grad]
    torch.autograd.backward(roots, [torch.randn_like(each) for each in roots])
    return [each.grad for each in leaves if each.grad is not None]"""


def _random_tensor_code(tensor: torch.Tensor) -> str:
    """Return code that makes a random tensor of the same shape and magnitude, for an input too large to save."""
    where = f"dtype={tensor.dtype}, device={tensor.device.type!r}"
    if not tensor.is_floating_point():
        return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {tuple(tensor.shape)}, {where})"
    size = float(tensor.detach().float().square().mean().sqrt())
    return f"({size:.3g} * torch.randn({tuple(tensor.shape)}, {where})).requires_grad_({tensor.requires_grad})"


def write(trial: Trial, backend: graphs.Backend, rtol: float, path: Path, timeout_s: float) -> bool:
    """Write the script, run it, and return whether it reproduces the fault. If it does not, delete its files."""
    ambient = trial.execution.ambient
    saved = path.with_suffix(".pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    if sum(tensor.nbytes for tensor in trial.given) <= _MAX_SAVED_BYTES:
        torch.save(trial.given, saved)
        inputs = 'torch.load(Path(__file__).with_suffix(".pt"))'
    else:
        inputs = f"[{', '.join(map(_random_tensor_code, trial.given))}]"
    options = graphs.settings_of(backend)
    settings = f"backend={graphs.name_of(backend)!r}"
    if options:
        settings += f", options={options!r}"
    text = _SCRIPT.format(
        version=torch.__version__,
        configs=graphs.changed_configs(),
        precision=torch.get_float32_matmul_precision(),
        code=textwrap.indent(trial.module.code.strip(), "    "),
        inputs=inputs,
        result=_BACKWARD if trial.backward else _FORWARD,
        settings=settings,
        rtol=rtol,
        differs=_DIFFERS,
        **vars(ambient),
    )
    path.write_text(text, encoding="utf-8")
    shown = False
    try:
        shown = f"AssertionError: {_DIFFERS}".encode() in _stderr_of(path, timeout_s)
    finally:
        if not shown:
            path.unlink(missing_ok=True)
            saved.unlink(missing_ok=True)
    return shown


def _stderr_of(path: Path, timeout_s: float) -> bytes:
    """Run the script, and return its stderr.

    It gets the project's import path, since the settings may name a compiler pass of the user's own.
    """
    start = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_path({str(path)!r}, run_name='__main__')"
    return subprocess.run([sys.executable, "-c", start], capture_output=True, timeout=timeout_s).stderr

"""Writes a standalone script that reproduces a subgraph's fault, for a bug report."""

import subprocess
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from compile_gate.torch_compat import graphs
from compile_gate.worker.locating.crashes import CrashTrial
from compile_gate.worker.locating.subgraphs import Trial

_MAX_SAVED_BYTES = 16 * 2**20
_DIFFERS = "The compiled result differs from eager's"
_EAGER_RAN = "It runs in eager."
_HEAD = '''"""{what} Seen with torch {version} on {device}."""

from math import inf, nan
from pathlib import Path

import torch
from torch import device

{configs}
torch.set_float32_matmul_precision({precision!r})


class Subgraph(torch.nn.Module):
{code}


'''
_COMPARING = """def run(function):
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
"""
_CRASHING = """def run(function):
    leaves = {inputs}
    with torch.set_grad_enabled({grad}), torch.autocast({device!r}, {dtype}, enabled={autocast}):
        inputs = [each.clone() if type(each) is torch.Tensor else each for each in leaves]
        outputs = function(*inputs)
    roots = [each for each in outputs if each.requires_grad]
    torch.autograd.backward(roots, [torch.ones_like(each) for each in roots])


run(Subgraph())
print("{eager_ran}", flush=True)
run(torch.compile(Subgraph(), {settings}))
"""
_FORWARD = "    return [*outputs, *inputs]"
_BACKWARD = """    roots = [each for each in outputs if each.requires_grad]
    torch.autograd.backward(roots, [torch.randn_like(each) for each in roots])
    return [each.grad for each in leaves if each.grad is not None]"""


def _random_tensor_code(tensor: Any) -> str:
    """Return code that makes a random tensor of the same shape and magnitude, for an input too large to save."""
    if not isinstance(tensor, torch.Tensor):
        return repr(tensor)
    if isinstance(tensor, torch.nn.Parameter):
        return f"torch.nn.Parameter({_random_tensor_code(tensor.detach())}, {tensor.requires_grad})"
    if tensor.dtype == torch.bool:
        return f"(torch.rand({tuple(tensor.shape)}, device={tensor.device.type!r}) < 0.5)"
    where = f"dtype={tensor.dtype}, device={tensor.device.type!r}"
    if not tensor.is_floating_point():
        return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {tuple(tensor.shape)}, {where})"
    size = float(tensor.detach().float().square().mean().sqrt())
    return f"({size:.3g} * torch.randn({tuple(tensor.shape)}, {where})).requires_grad_({tensor.requires_grad})"


def _write(
    trial: Trial | CrashTrial,
    backend: graphs.Backend,
    path: Path,
    body: str,
    shows_it: Callable[[], bool],
    **fields: Any,
) -> bool:
    """Write a script with this body, and return whether it reproduces the fault. If it does not, delete its files."""
    saved = path.with_suffix(".pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    if sum(getattr(value, "nbytes", 0) for value in trial.given) <= _MAX_SAVED_BYTES:
        torch.save(trial.given, saved)
        inputs = 'torch.load(Path(__file__).with_suffix(".pt"))'
    else:
        inputs = f"[{', '.join(map(_random_tensor_code, trial.given))}]"
    options = graphs.settings_of(backend)
    settings = f"backend={graphs.name_of(backend)!r}"
    if options:
        settings += f", options={options!r}"
    if isinstance(trial, CrashTrial) and trial.is_dynamic:
        settings += ", dynamic=True"
    text = (_HEAD + body).format(
        version=torch.__version__,
        configs=graphs.changed_configs(),
        precision=torch.get_float32_matmul_precision(),
        code=textwrap.indent(trial.module.code.strip(), "    "),
        inputs=inputs,
        settings=settings,
        **fields,
        **vars(trial.execution.ambient),
    )
    path.write_text(text, encoding="utf-8")
    shown = False
    try:
        shown = shows_it()
    finally:
        if not shown:
            path.unlink(missing_ok=True)
            saved.unlink(missing_ok=True)
    return shown


def write(trial: Trial, backend: graphs.Backend, rtol: float, path: Path, timeout_s: float) -> bool:
    """Write the script for a wrong value and run it. It is kept, and True is returned, only if it shows the fault."""

    def shows_it() -> bool:
        return f"AssertionError: {_DIFFERS}".encode() in _output_of(path, timeout_s)

    what = "Compiled, this gives another result than eager."
    result = _BACKWARD if trial.backward else _FORWARD
    return _write(trial, backend, path, _COMPARING, shows_it, what=what, result=result, rtol=rtol, differs=_DIFFERS)


def write_crash(trial: CrashTrial, backend: graphs.Backend, cause: str, path: Path, timeout_s: float) -> bool:
    """Write the script for a crash and run it. It is kept, and True is returned, only if it crashes in the same way."""
    exception, _, place = cause.partition(" in ")
    function, in_a_function, _ = place.partition(" of ")
    signs = [exception, f"in {function}\n"] if in_a_function else [exception]

    def shows_it() -> bool:
        after_eager = _output_of(path, timeout_s).partition(_EAGER_RAN.encode())[2]
        return all(sign.encode() in after_eager for sign in signs)

    what = f"Compiled, this raises {exception}."
    return _write(trial, backend, path, _CRASHING, shows_it, what=what, eager_ran=_EAGER_RAN)


def _output_of(path: Path, timeout_s: float) -> bytes:
    """Run the script, and return all that it prints.

    It gets the project's import path, since the settings may name a compiler pass of the user's own.
    """
    start = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_path({str(path)!r}, run_name='__main__')"
    return subprocess.run(
        [sys.executable, "-c", start], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=timeout_s
    ).stdout

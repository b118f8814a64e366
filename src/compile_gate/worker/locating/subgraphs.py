"""Compiles one subgraph by itself, and compares it with eager on the same inputs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compile_gate.schema.protocol import Tolerance
from compile_gate.schema.values import Comparison, Difference, rtol_of
from compile_gate.torch_compat import graphs, precision, tensors
from compile_gate.torch_compat.frames import Frame
from compile_gate.worker.values import closeness, reference
from compile_gate.worker.values.keys import Key
from compile_gate.worker.values.recording import Leaf, dtype_name, to_leaves
from compile_gate.worker.values.store import ValueFile

_NUMBERS_PER_VALUE = 2**20


def copied(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a new leaf tensor with the same values, and the same strides unless its elements overlap."""
    can_be_cast = dtype and tensor.is_floating_point() and tensor.element_size() > 1
    if not can_be_cast:
        dtype = tensor.dtype
    with tensors.unobserved():
        if (
            type(tensor) not in (torch.Tensor, torch.nn.Parameter)
            or tensor.layout != torch.strided
            or 0 in tensor.stride()
        ):
            copy = tensor.detach().to(dtype, copy=True)
        else:
            copy = tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=dtype).copy_(tensor)
    return copy.requires_grad_(tensor.requires_grad)


@dataclass
class Execution:
    """One run of a graph: the backend that it was meant for, and what it started from."""

    module: torch.fx.GraphModule
    backend: graphs.Backend
    inputs: list[Any]
    ambient: graphs.Ambient
    running: tuple[tuple[Frame, ...], torch.nn.Module | None]  # the stack and the module that called it

    @contextmanager
    def as_it_ran(self) -> Iterator[None]:
        """Set the grad mode and autocast that the graph ran under, and a fixed seed."""
        before = graphs.Ambient.now(self.ambient.device)
        self.ambient.set()
        torch.manual_seed(0)
        try:
            yield
        finally:
            before.set()

    def subgraph(self, nodes: Sequence[torch.fx.Node]) -> tuple[torch.fx.GraphModule, list[torch.Tensor]]:
        """Return a module that holds only these nodes, and the inputs that they get in this run."""
        with self.as_it_ran():
            inputs = [copied(value).clone() if isinstance(value, torch.Tensor) else value for value in self.inputs]
            return graphs.subgraph(self.module, nodes, inputs, self.ambient, copied)


def _values(
    execution: Execution,
    prepare: Callable[[list[torch.Tensor]], Callable[..., Any]],
    leaves: list[torch.Tensor],
    backward: bool,
) -> dict[str, torch.Tensor]:
    """Run a subgraph, and return its outputs and the inputs that it may have written to.

    With `backward`, return the gradients of its inputs instead.
    """
    with execution.as_it_ran():
        inputs = [leaf.clone() if leaf.requires_grad else leaf for leaf in leaves]  # a leaf may not be written to
        function = prepare(inputs)
        writes = [tensors.writes_to(tensor) for tensor in inputs]
        torch.manual_seed(0)
        outputs = list(function(*inputs))
    if not backward:
        values = {f"output {index}": output for index, output in enumerate(outputs)}
        for index, tensor in enumerate(inputs):
            if tensors.writes_to(tensor) != writes[index] or not tensor.requires_grad:
                values[f"input {index}"] = tensor
        return values
    roots = [output for output in outputs if output.requires_grad]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not roots or not wanted:
        return {}
    generator = torch.Generator().manual_seed(0)
    # Sixteenths are exact in every dtype.
    cotangents = [torch.randint(-24, 25, root.shape, generator=generator).to(root) / 16 for root in roots]
    found = torch.autograd.grad(roots, wanted, cotangents, allow_unused=True, materialize_grads=True)
    return {f"gradient {index}": gradient for index, gradient in enumerate(found)}


class Trial:
    """One subgraph with its inputs, ready to be run eagerly and compiled."""

    def __init__(self, execution: Execution, nodes: Sequence[torch.fx.Node], backward: bool) -> None:
        self.execution = execution
        self.backward = backward
        self.module, self.given = execution.subgraph(nodes)

    def _kept(
        self, file: ValueFile, backend: graphs.Backend | None, dtype: torch.dtype | None = None
    ) -> dict[Key, Leaf]:
        """Run the subgraph through `backend`, or eagerly if that is None, and store its values in `file`."""

        def prepare(inputs: list[torch.Tensor]) -> Callable[..., Any]:
            if not backend:
                return self.module
            return backend(graphs.copy_of(self.module), inputs)

        check = "gradients" if self.backward else "numerics"
        found = _values(self.execution, prepare, [copied(tensor, dtype) for tensor in self.given], self.backward)
        with tensors.unobserved():
            kept: dict[Key, Leaf] = {}
            for name, value in found.items():
                kept.update(to_leaves(Key(check, 0, name), value, file, _NUMBERS_PER_VALUE))
            return kept

    def compare(self, backend: graphs.Backend, coarsest: str, folder: Path) -> Comparison:
        """Compare the compiled subgraph with eager, and with a reference in a wider dtype if they differ."""
        device = torch.device(self.execution.ambient.device)
        half_precision = rtol_of(coarsest) > rtol_of("float32")
        wide = reference.dtype_for(sum(tensor.numel() for tensor in self.given), half_precision)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            file = ValueFile(Path(scratch))
            eager, compiled = self._kept(file, None), self._kept(file, backend)
            noise = 0.0
            if self.backward:
                noise = closeness.noise_among(eager.values())

            def differences(exact: dict[Key, Leaf]) -> Iterator[Difference]:
                rtol = rtol_of(coarsest)
                for key, want in eager.items():
                    got = compiled.get(key)
                    if got is None or got.digest == want.digest:
                        continue
                    if got.form != want.form:
                        yield Difference(place=key.place(), kind="form", compiled_form=got.form, eager_form=want.form)
                        continue
                    elements = closeness.wrong_elements(
                        got,
                        want,
                        Tolerance(),
                        device,
                        coarsest_rtol=rtol,
                        least_atol=noise * rtol,
                        exact=exact.get(key),
                    )
                    if elements:
                        yield Difference(place=key.place(), kind="elements", elements=elements)

            if not any(differences({})):
                return Comparison(coarsest_dtype=coarsest)
            with precision.widened(wide, []):
                exact = self._kept(file, None, wide)
            found = tuple(differences(exact))
        return Comparison(differences=found, coarsest_dtype=coarsest, reference_dtype=dtype_name(wide))

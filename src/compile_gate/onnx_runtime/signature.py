"""Maps a call's arguments to the flat inputs of an ONNX model, and its flat outputs back."""

import pickle
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from compile_gate import Call


@dataclass(frozen=True)
class ModelInput:
    """One leaf of a call's arguments. Without a `name`, it is a constant that the export has built in."""

    name: str = ""
    constant: Any = None
    dtype: torch.dtype | None = None  # None for a Python number
    sizes: tuple[int | str, ...] = ()  # a dynamic size is its symbol

    def check(self, value: Any, symbols: dict[str, int]) -> None:
        """Raise `ValueError` if the model does not take this value. `symbols` collects the dynamic sizes."""
        if not self.name and (isinstance(value, torch.Tensor) or value != self.constant):
            raise ValueError(f"an argument is {value!r:.40}, and the model was exported with {self.constant!r:.40}")
        if self.dtype is None:
            return
        if not isinstance(value, torch.Tensor) or value.dtype != self.dtype or value.dim() != len(self.sizes):
            raise ValueError(f"{self.name} is no {self.dtype} tensor of {len(self.sizes)} dimensions")
        for dim, (size, declared) in enumerate(zip(value.shape, self.sizes, strict=True)):
            expected = symbols.setdefault(declared, size) if isinstance(declared, str) else declared
            if size != expected:
                raise ValueError(f"dimension {dim} of {self.name} is {size}, and not {expected}")


@dataclass(frozen=True)
class ModelOutput:
    """One leaf of a call's result. Without a `name`, it is a constant such as None."""

    name: str = ""
    constant: Any = None
    dtype: torch.dtype | None = None  # None for a Python number


def _inputs(onnx_program: Any) -> Iterable[ModelInput]:
    program = onnx_program.exported_program
    names = (value.name for value in onnx_program.model.graph.inputs)
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    for spec in program.graph_signature.input_specs:
        if spec.kind is not InputKind.USER_INPUT:
            continue
        if isinstance(spec.arg, ConstantArgument):
            yield ModelInput(constant=spec.arg.value)
        elif isinstance(spec.arg, TensorArgument):
            example = examples[spec.arg.name]
            sizes = tuple(int(text) if text.isdigit() else text for text in map(str, example.shape))
            yield ModelInput(next(names), dtype=example.dtype, sizes=sizes)
        else:
            yield ModelInput(next(names))


def _outputs(onnx_program: Any) -> Iterable[ModelOutput]:
    names = (value.name for value in onnx_program.model.graph.outputs)
    program = onnx_program.exported_program
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for spec in program.graph_signature.output_specs:
        if spec.kind is not OutputKind.USER_OUTPUT:
            continue
        if isinstance(spec.arg, ConstantArgument):
            yield ModelOutput(constant=spec.arg.value)
        elif isinstance(spec.arg, TensorArgument):
            yield ModelOutput(next(names), dtype=examples[spec.arg.name].dtype)
        else:
            yield ModelOutput(next(names))


@dataclass(frozen=True)
class ModelSignature:
    """A saved model, with the structure of the arguments and the result of the function that it was exported from."""

    file: Path
    keywords: tuple[str, ...]
    input_structure: Any  # a pytree's `TreeSpec`
    inputs: tuple[ModelInput, ...]
    output_structure: Any
    outputs: tuple[ModelOutput, ...]

    @classmethod
    def of(cls, onnx_program: Any, example: Call, file: Path) -> "ModelSignature":
        structures = onnx_program.exported_program.call_spec
        inputs, outputs = tuple(_inputs(onnx_program)), tuple(_outputs(onnx_program))
        return cls(file, tuple(example.kwargs), structures.in_spec, inputs, structures.out_spec, outputs)

    def write(self, path: Path) -> None:
        """Save the signature for the builds that are only timed. If it holds a local class, they export again."""
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            path.write_bytes(pickle.dumps(self))

    @classmethod
    def read(cls, path: Path) -> "ModelSignature":
        signature: ModelSignature = pickle.loads(path.read_bytes())
        return signature

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return the value of each of `inputs` in a call."""
        in_order = {name: kwargs[name] for name in self.keywords}
        leaves: list[Any] = self.input_structure.flatten_up_to((args, in_order))
        return leaves

    def check_call(self, call: Call) -> None:
        """Raise `ValueError` if the model does not take the call.

        It takes any value of a dynamic size. The ranges and guards of `torch.export` are not part of an ONNX model.
        """
        if call.kwargs.keys() != set(self.keywords):
            raise ValueError("it has other arguments")
        symbols: dict[str, int] = {}
        for model_input, value in zip(self.inputs, self.leaves(call.args, call.kwargs), strict=True):
            model_input.check(value, symbols)

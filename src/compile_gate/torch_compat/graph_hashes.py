"""Hashes of captured graphs and of generated code, which do not depend on variable names or source locations."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_SYMBOL = re.compile(r"\b[su]\d+\b")  # Dynamo numbers a symbol after the name of its variable
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# A call of a Triton kernel has indexes into two tables of the process. They grow with every trace.
_TRITON_INDEXES = [re.compile(rf"(?<='{name}': )\d+") for name in ("kernel_idx", "constant_args_idx")]
_COMMENT = re.compile(r'(?ms)^\s*(?:#(?!pragma|include|if|el|endif|define)|//)[^\n]*|^r?""".*?"""')

# Matches each way to name a GPU in a graph or in generated code, and then the GPU's index.
_GPU_INDEX = re.compile(
    r"""(
        type='cuda',\ index= | ['"]cuda: | \bcuda\.(?:set_device|_DeviceGuard)\( | \bget_raw_stream\(
        | \bcuda\.default_generators\[ | \bdevice_guard(?:\.set_index)?\( | _get_current_cuda_stream\(
        | _device_type_cuda,\s
    )(\d+)""",
    re.VERBOSE,
)
_STREAM = re.compile(r"(\b(?:raw_)?stream)(\d+)\b")  # Inductor names a GPU's stream after its index


def _renumber_gpus(text: str) -> str:
    """Renumber the GPUs so that the lowest index is 0. The differences between indexes stay the same."""
    indexes = {int(index) for _, index in _GPU_INDEX.findall(text)}
    lowest = min(indexes, default=0)
    if lowest == 0:
        return text

    def renumber(found: re.Match[str]) -> str:
        index = int(found[2])
        if index not in indexes:
            return found[0]
        return f"{found[1]}{index - lowest}"

    return _STREAM.sub(renumber, _GPU_INDEX.sub(renumber, text))


def _renumber(text: str, number: re.Pattern[str]) -> str:
    """Replace each number that the pattern finds by its place in the order of appearance."""
    places: dict[str, int] = {}
    return number.sub(lambda found: str(places.setdefault(found[0], len(places))), text)


def _digest(text: str) -> str:
    """Hash a text, after removing memory addresses and numbering its symbols in order of appearance."""
    numbers: dict[str, int] = {}
    text = _SYMBOL.sub(lambda found: f"s{numbers.setdefault(found[0], len(numbers))}", _ADDRESS.sub("", text))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _describe_value(value: Any) -> str:
    """Describe a value: a tensor by its metadata, an integer by its value, and anything else by its type."""
    if isinstance(value, torch.Tensor):
        strides: object = value.layout
        if value.layout == torch.strided and not value.is_nested:
            strides = value.stride()
        return f"{value.dtype} {value.device.type} {tuple(value.shape)} {strides} {value.requires_grad}"
    if isinstance(value, (int, torch.SymInt)):
        return str(value)
    return type(value).__name__


def _graph_lines(module: torch.fx.GraphModule) -> Iterator[str]:
    """Yield a graph as lines of text, in which nodes are named by their position."""
    positions = {node: f"%{number}" for number, node in enumerate(module.graph.nodes)}
    for node in module.graph.nodes:
        if node.op == "placeholder":
            yield _describe_value(node.meta.get("example_value", node.meta.get("val")))
        elif node.op in ("get_attr", "call_module"):
            part: Any = module
            for name in str(node.target).split("."):
                part = getattr(part, name)
            if isinstance(part, torch.fx.GraphModule):
                yield from _graph_lines(part)
            else:
                yield _describe_value(part)
        elif callable(node.target):
            yield f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', node.target)}"
        else:
            yield str(node.target)
        yield repr(torch.fx.node.map_arg((node.args, node.kwargs), positions.__getitem__))


def of_graph(module: torch.fx.GraphModule) -> str:
    """Return the hash of a captured graph."""
    text = _renumber_gpus("\n".join(_graph_lines(module)))
    for index in _TRITON_INDEXES:
        text = _renumber(text, index)
    return _digest(text)


def of_code(source: str) -> str:
    """Return the hash of generated code, ignoring comments and the amount of white space."""
    return _digest(_renumber_gpus(" ".join(_COMMENT.sub("", source).split())))


def of_all(hashes: Iterable[str]) -> str:
    """Combine hashes into one, ignoring order and repeats. Return "" if there are none."""
    distinct = sorted(set(hashes))
    if not distinct:
        return ""
    return _digest(" ".join(distinct))

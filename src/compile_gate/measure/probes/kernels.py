"""What really ran, read from a profiler session: kernels, launches, and operators outside compiled graphs."""

import re
from collections.abc import Iterator, Sequence

from compile_gate.measure.internals import operators
from compile_gate.measure.internals.dynamo import GRAPH_RANGE
from compile_gate.measure.internals.inductor import KERNEL_RANGE
from compile_gate.measure.internals.profiler import Span

_COMPILED = (GRAPH_RANGE, "## Call CompiledFxGraph", "Pregraph bytecode", "TorchDynamo Cache Lookup")
_BOOKKEEPING = ("CompiledFunctionBackward", "AccumulateGrad")
_OPERATOR = re.compile(r"\w+::\w+")
# Triton and cuBLAS launch through the driver (cu...), torch through the runtime (cuda...).
_LAUNCH = re.compile(r"cu(?:da)?(?:Launch(?:Cooperative)?Kernel|GraphLaunch)")


def family(name: str) -> str:
    """A kernel's name without its serial number, template arguments and tile sizes."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    if name.startswith(("triton_", "cpp_")):
        return re.sub(r"_\d+$", "", name)[:80]
    stem = re.split(r"[<(]", name)[0].strip().rpartition("::")[2] if "<" in name or "(" in name else name
    return re.sub(r"_\d+x\d+.*|_tilesize.*", "", stem)[:80] or name[:80]


def host_kernels(spans: Sequence[Span], *, outside_only: bool = False) -> Iterator[str]:
    """The outermost operators that compute or copy, and the generated kernels."""
    for span in spans:
        if outside_only and (span.name.startswith(_COMPILED) or span.name.endswith(_BOOKKEEPING)):
            continue
        if span.name.startswith(KERNEL_RANGE):
            yield family(span.name.removeprefix(KERNEL_RANGE))
        elif span.name.startswith("aten::"):
            if not operators.is_free(span.name.removeprefix("aten::")) or any(host_kernels(span.children)):
                yield span.name
        elif inside := list(host_kernels(span.children, outside_only=outside_only)):
            yield from inside
        elif _OPERATOR.fullmatch(span.name) and not span.name.startswith(("compile_gate::", "profiler::")):
            yield span.name  # a custom operator that calls none of torch's


def launches(api: Sequence[Span]) -> int:
    return sum(bool(_LAUNCH.match(span.name)) for span in api)

"""What really ran, according to the profiler: kernels, launches, and operators outside compiled graphs."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from compile_gate.declare import Context, Workload
from compile_gate.schema.measurement import Kernels
from compile_gate.torch_compat import operators, profiler
from compile_gate.torch_compat.inductor import KERNEL_RANGE
from compile_gate.torch_compat.profiler import Span
from compile_gate.worker.planted import canary, random_calls
from compile_gate.worker.probes.profiled_pass import ProfiledPass
from compile_gate.worker.probes.replay import BlindError, Replay

_OPERATOR = re.compile(r"\w+::\w+")
_MAX_FAMILIES = 60


def family(name: str) -> str:
    """Return a kernel's name without its serial number, template arguments and tile sizes."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    if name.startswith(("triton_", "cpp_")):
        return re.sub(r"_\d+$", "", name)[:80]
    stem = name
    if "<" in name or "(" in name:  # a C++ signature, of which only the function's own name is kept
        qualified = re.split(r"[<(]", name)[0].strip()
        stem = qualified.rpartition("::")[2]
    return re.sub(r"_\d+x\d+.*|_tilesize.*", "", stem)[:80] or name[:80]


def host_kernels(spans: Sequence[Span], *, outside_only: bool = False) -> Iterator[str]:
    """Yield the names of the generated kernels, and of the outermost operators that compute or copy.

    If `outside_only` is set, skip what runs inside compiled graphs, and autograd's bookkeeping.
    """
    for span in spans:
        if outside_only and (profiler.is_compiled_region(span) or profiler.is_autograd_bookkeeping(span)):
            continue
        if span.name.startswith(KERNEL_RANGE):
            yield family(span.name.removeprefix(KERNEL_RANGE))
        elif span.name.startswith("aten::"):
            if not operators.is_free(span.name.removeprefix("aten::")) or any(host_kernels(span.children)):
                yield span.name
        else:
            inside = list(host_kernels(span.children, outside_only=outside_only))
            yield from inside
            is_operator = _OPERATOR.fullmatch(span.name) and not span.name.startswith(("compile_gate::", "profiler::"))
            if is_operator and not inside:
                yield span.name  # a custom operator that calls none of torch's


def counts_per_call(names: list[str], seen: ProfiledPass) -> dict[str, float]:
    """Return how often each name occurs per call. The rarest beyond `_MAX_FAMILIES` are summed as "(others)"."""
    ranked = sorted(Counter(names).items(), key=lambda item: (-item[1], item[0]))
    rest = ranked[_MAX_FAMILIES:]
    if rest:
        ranked[_MAX_FAMILIES:] = [("(others)", sum(count for _, count in rest))]
    return {name: seen.per_call(count) for name, count in ranked}


def by_full_name(replay: Replay) -> dict[str, float]:
    """Return how often a call runs each kernel, with no name shortened. For another runtime, return its nodes."""
    if not replay.runs_in_torch:
        saved = replay.observers.saved_model
        return dict(saved.nodes or {}) if saved else {}
    seen = _visible_pass(replay)
    names = Counter(span.name for span in seen.device)
    if replay.driver.device.type != "cuda":
        names = Counter(host_kernels(seen.host))
    return {name: seen.per_call(count) for name, count in names.items()}


def _visible_pass(replay: Replay) -> ProfiledPass:
    """Return the profiled pass, or raise `BlindError` if the profiler cannot see the generated kernels."""
    if replay.driver.device.type != "cuda" and any(graph.cpp_wrapper for graph in replay.observers.dynamo.graphs):
        raise BlindError(
            "Inductor's C++ wrapper calls the generated kernels where the profiler cannot see them",
            fix="Run without `TORCHINDUCTOR_CPP_WRAPPER` and the option `cpp_wrapper`, or switch `kernels` off.",
        )
    return replay.profiled()


def read(replay: Replay) -> Kernels:
    """Return the kernels per call, in total and by family, and on CUDA the launches too."""
    if not replay.runs_in_torch:
        nodes = by_full_name(replay)
        return Kernels(per_call=sum(nodes.values()), families=nodes)
    seen = _visible_pass(replay)
    if replay.driver.device.type == "cuda":
        names = [family(span.name) for span in seen.device]
        launches = seen.per_call(seen.launches)
    else:
        names = list(host_kernels(seen.host))
        launches = None
    return Kernels(
        per_call=seen.per_call(len(names)),
        launches_per_call=launches,
        families=counts_per_call(names, seen),
    )


@canary()
def unfused(ctx: Context, planted: bool) -> Workload:
    weight = torch.randn(128, 128, device=ctx.device)
    return Workload(lambda x: ((x.sin() if planted else x) @ weight).cos(), random_calls(ctx, 4))

"""Describes a build's models and kernels: the keys of its checkpoints, and the operators that sum in no fixed order."""

from collections.abc import Iterator

from compile_gate.schema import protocol
from compile_gate.schema.variations import UnorderedSum
from compile_gate.system import debug_log
from compile_gate.torch_compat import frames, graph_hashes
from compile_gate.worker.observers.attached import Observers
from compile_gate.worker.variations import model_changes
from compile_gate.worker.workload.driver import Driver

# The operators that Inductor may compile to atomic adds, in their forward or in their backward. The name of such a
# kernel contains one of the words that are listed for the operator.
_IN_THE_FORWARD = {
    "index_add": ("index_add",),
    "index_put": ("index_put",),
    "index_reduce": ("index_reduce",),
    "scatter_add": ("scatter_add",),
    "scatter_reduce": ("scatter_reduce",),
}
_IN_THE_BACKWARD = {
    "embedding": ("embedding",),
    "gather": ("scatter_add",),
    "index_select": ("index_add", "index_select"),
    "interpolate": ("unsafe_index", "upsample"),
    "pad": ("pad",),
    "max_pool2d": ("max_pool",),
    "getitem": ("index_put",),
}


def _unordered_sums(observers: Observers) -> Iterator[UnorderedSum]:
    """Yield the first use of each operator that is part of a kernel with atomic adds."""
    kernels = " ".join(observers.atomic_kernels)
    if not kernels:
        return
    seen = set()
    for graph in observers.dynamo.graphs:
        for name, source in graph.operators:
            name = name.rstrip("_")
            words = _IN_THE_FORWARD.get(name) or _IN_THE_BACKWARD.get(name, ())
            if name not in seen and any(word in kernels for word in words):
                seen.add(name)
                event = frames.event(source.stack, name)
                yield UnorderedSum(
                    operator=name, backward=name in _IN_THE_BACKWARD, location=event.location, code=event.code
                )


def _checkpoint_keys(driver: Driver) -> dict[str, tuple[str, ...]]:
    """Return the keys of each model's `state_dict`, without a leading `_orig_mod.`.

    That prefix comes from compiling a whole model, and goes away when the user saves the original module.
    """
    keys = {}
    for name, model in driver.workload_tensors.models().items():
        try:
            keys[name] = tuple(str(key).removeprefix("_orig_mod.") for key in model.state_dict())
        except Exception:  # a model that cannot be saved has no keys to compare
            debug_log.note_error("reading a model's state_dict")
    return keys


def describe(driver: Driver, observers: Observers) -> protocol.BuildDescription:
    """Return the build's description. Two builds have one `models_hash` if their parameters and module types match."""
    parameters = model_changes.plain_parameters(driver.workload_tensors)
    parts = [f"{name} {value.shape} {value.dtype}" for name, value in parameters.items()]
    parts += {type(module).__name__ for module in driver.workload_tensors.modules()} - {"OptimizedModule"}
    return protocol.BuildDescription(
        checkpoint_keys=_checkpoint_keys(driver),
        models_hash=graph_hashes.of_all(parts),
        has_atomic_adds=bool(observers.atomic_kernels),
        unordered_sums=tuple(_unordered_sums(observers)),
    )

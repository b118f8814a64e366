"""The size of what was compiled, and the time that it took."""

from compile_gate.schema.measurement import CompileCost
from compile_gate.torch_compat import dynamo, graph_hashes
from compile_gate.worker.observers.attached import Observers


def read(observers: Observers) -> CompileCost:
    observers.dynamo.require("graphs")
    graphs, packages = observers.dynamo.graphs, observers.packages.values()
    return CompileCost(
        graphs=len(graphs),
        ops=sum(graph.ops for graph in graphs),
        guards=sum(graph.guards for graph in graphs),
        time_s=round(dynamo.seconds_compiling() if observers.compile_s is None else observers.compile_s, 2),
        cold=observers.cold,
        autotuned=any(graph.autotuned for graph in graphs),
        uncached=tuple(sorted(observers.cache_bypasses)),
        graph_hash=graph_hashes.of_all(graph.hash for graph in graphs),
        code_hash=graph_hashes.of_all([*observers.code_hashes, *(each.code_hash for each in packages)]),
        package_bytes=sum(each.size_bytes for each in packages) if packages else None,
        load_s=round(sum(each.seconds for each in packages), 3) if packages else None,
    )

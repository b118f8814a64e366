"""The size of what was compiled, and the time that compiling took."""

from compile_gate.schema.measurement import CompileCost
from compile_gate.torch_compat import dynamo, graph_hashes
from compile_gate.worker.observers import operator_lines
from compile_gate.worker.observers.attached import Observers


def read(observers: Observers) -> CompileCost:
    """Return the counts, times and hashes of all compiled graphs and saved models."""
    graphs = observers.dynamo.graphs
    packages = observers.packages.values()
    time_s = observers.compile_s
    if time_s is None:
        time_s = dynamo.seconds_compiling()
    package_bytes, load_s = None, None
    if packages:
        package_bytes = sum(package.size_bytes for package in packages)
        load_s = round(sum(package.seconds for package in packages), 3)
    elif observers.saved_model:
        package_bytes, load_s = observers.saved_model.size_bytes, round(observers.saved_model.load_s, 3)
    return CompileCost(
        graphs=len(graphs),
        ops=sum(graph.ops for graph in graphs),
        guards=sum(graph.guards for graph in graphs),
        time_s=round(time_s, 2),
        cold=observers.cold,
        autotuned=any(graph.autotuned for graph in graphs),
        uncached=tuple(sorted(observers.cache_bypasses)),
        graph_hash=graph_hashes.of_all(graph.hash for graph in graphs),
        code_hash=graph_hashes.of_all([*observers.code_hashes, *(package.code_hash for package in packages)]),
        package_bytes=package_bytes,
        load_s=load_s,
        by_operator=operator_lines.counts(graphs),
        busiest=operator_lines.busiest(graphs),
    )

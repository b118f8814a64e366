"""The size of what was compiled, and the time that it took."""

from compile_gate.measure.internals import dynamo, programs
from compile_gate.measure.observers.attached import Observers
from compile_gate.records.measurement import CompileCost


def read(observers: Observers) -> CompileCost:
    observers.dynamo.require("graphs")
    graphs = observers.dynamo.graphs
    return CompileCost(
        graphs=len(graphs),
        ops=sum(graph.ops for graph in graphs),
        guards=sum(graph.guards for graph in graphs),
        time_s=round(dynamo.seconds_compiling() if observers.compile_s is None else observers.compile_s, 2),
        cold=observers.cold,
        autotuned=any(graph.autotuned for graph in graphs),
        uncached=tuple(sorted(observers.cache_bypasses)),
        graph_hash=programs.of_all(graph.hash for graph in graphs),
        code_hash=programs.of_all(observers.code_hashes),
    )

"""The sketch (a compact summary) of the eager build's outputs, which the baseline stores."""

from compile_gate.declare import Context, Workload
from compile_gate.schema.measurement import Outputs
from compile_gate.worker.planted import canary, random_calls
from compile_gate.worker.probes.replay import Replay


def read(replay: Replay) -> Outputs:
    """Return the sketch that was made of the first pass's outputs."""
    assert replay.sketched
    return replay.sketched()


@canary(backend="aot_eager")
def rescaled(ctx: Context, planted: bool) -> Workload:
    return Workload(lambda x: (x * (1.1 if planted else 1)).softmax(-1), random_calls(ctx, 4))

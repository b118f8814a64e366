"""The CI gate for torch.compile. Suites import what they need from here; importing this loads no torch."""

from compile_gate.declare import Call, Context, Do, Metric, Reported, Workload, case
from compile_gate.schema.versions import VERSION as __version__

__all__ = ["Call", "Context", "Do", "Metric", "Reported", "Workload", "__version__", "case"]

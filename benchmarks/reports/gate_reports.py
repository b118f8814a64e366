"""Each report as a case that declares only the call on which the compiled code is right."""

import torch
from reported import REPORTS

from compile_gate import Context, Workload, case


@case(params={"name": list(REPORTS)}, devices="cpu")
def hidden(ctx: Context, name: str) -> Workload:
    report = REPORTS[name]()
    function = torch.compile(report.function, **report.settings) if ctx.compiled else report.function
    state = [report.function] if isinstance(report.function, torch.nn.Module) else []
    return Workload(function, [report.declared], self_compiled=True, state=state)

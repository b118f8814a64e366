"""The recipe in docs/architecture.md: a check that is added in five source files works in every command."""

import pytest
from support import REPOSITORY, Project

PROBE = """
from compile_gate.declare import Workload
from compile_gate.worker.planted import canary, random_calls
from compile_gate.schema.measurement import Returned


def read(replay):
    return Returned(size_bytes=sum(replay.driver.invoke(index).nbytes for index in replay.driver.one_pass()))


@canary(backend="aot_eager")
def bulky(ctx, planted):
    return Workload(lambda x: x.repeat(1, 2 if planted else 1), random_calls(ctx, 4))
"""
JUDGE = """
from compile_gate.checks.shared.amounts import Amount
from compile_gate.checks.shared.check import Canary, Check, Figures, Group
from compile_gate.checks.shared.context import Headline


def judge(context):
    now, before, rule = context.now.returned, context.before and context.before.returned, context.rules.returned
    if now:
        yield context.calls
        was = before and before.size_bytes
        yield from Amount("returned", "bytes returned", now.size_bytes, was, rule.tolerance, rule.floor).judge(context)


def headlines(data):
    if data.returned:
        yield Headline(name="bytes returned", value=data.returned.size_bytes)


CHECK = Check(
    name="returned",
    group=Group.COST,
    judge=judge,
    headlines=headlines,
    figures=(Figures("returned", "probes.returned:read"),),
    canaries=(Canary("bulky", quick=True),),
)
"""


@pytest.mark.slow
def test_a_check_takes_five_source_files(project, tmp_path):
    source = Project(tmp_path / "source")
    source.copy(REPOSITORY / "src/compile_gate")
    record = "class Returned(Counts):\n    size_bytes: int\n\n\n"
    source.edit(
        "compile_gate/schema/measurement.py", "class BaselineData(Record):", f"{record}class BaselineData(Record):"
    )
    field = "    returned: Returned | None = None\n"
    source.edit("compile_gate/schema/measurement.py", "    flops: Flops", f"{field}    flops: Flops")
    source.write("compile_gate/worker/probes/returned.py", PROBE)
    source.write("compile_gate/checks/returned.py", JUDGE)
    source.edit(
        "compile_gate/config/checks.py",
        "    baseline: Rule",
        "    returned: CountRule = CountRule()\n    baseline: Rule",
    )
    source.edit("compile_gate/checks/registry.py", "    recompiles,\n", "    recompiles,\n    returned,\n")
    source.edit("compile_gate/checks/registry.py", "    baseline.CHECK,", "    returned.CHECK,\n    baseline.CHECK,")
    variables = {"PYTHONPATH": str(source.root), "COMPILE_GATE_CACHE": str(tmp_path / "cache")}

    project.suite("@case(backend='aot_eager')\ndef f(ctx): return Workload(lambda x: x[:2] + 1, [(torch.ones(8),)])")
    first = project.gate("refresh", "--only", "returned", **variables)
    assert first.code == 0 and "Testing the probes" in first.output, first.output
    project.edit("gate_s.py", "x[:2]", "x[:4]")
    grown = project.gate("check", "--only", "returned", **variables)
    assert grown.code == 1 and "Bytes returned rose from 8 to 16" in grown.output
    assert "bytes returned: 8 → 16" in project.gate("refresh", "--from", project.results_file, **variables).output

"""Every recipe in examples/integrations passes as it is, and turns red on a planted fault."""

import pytest
from support import REPOSITORY, UNTIMED, Project

pytestmark = [pytest.mark.slow, pytest.mark.weekly]
COMPILING = "torch.compiler.is_compiling()"
REDUCING = ("gate_fsdp.py", "optimizer.step()", "torch.distributed.all_reduce(loss.detach())  # planted\n        optimizer.step()")  # fmt: skip
BRANCHING = ("../zoo/embedder.py", "weights.sum(1).clamp(min=1)", "weights.sum(1) if weights.min() > 0 else weights.sum(1).clamp(min=1)  # planted")  # fmt: skip
SHIFTED = ("../zoo/robot.py", "        return actions\n", f"        return actions + 0.1 * {COMPILING}\n")
# A case: the check that must fail, and the edit that makes it. A line that is marked must be named.
FAULTS = {
    "fsdp/train": ("collectives", *REDUCING),
    "fsdp/at_scale": ("collectives", *REDUCING),
    "aoti/encoder": ("fallback", *BRANCHING),
    "actions/select_action": ("numerics", *SHIFTED),
    "onnx/encoder[compiler=onnx]": ("fallback", *BRANCHING),
    "onnx/policy[compiler=onnx]": ("numerics", *SHIFTED),
    "diffusion/pipeline": ("fallback", "gate_diffusion.py", "    pipe.transformer.compile_repeated_blocks(**ctx.compile_kwargs)\n", ""),
    "quantized/int8": ("numerics", "gate_quantized.py", "    quantize_(model, Int8WeightOnlyConfig())", f"    quantize_(model, Int8WeightOnlyConfig())\n    model.forward = lambda *inputs, forward=model.forward: forward(*inputs) * (1 + 0.1 * {COMPILING})"),
    "commands/ddp": ("graph_breaks", "train_ddp.py", "    return torch.nn", '    print(end="")  # planted\n    return torch.nn'),
    "commands/lora": ("graph_breaks", "train_lora.py", "data = [", 'model.get_decoder().norm.register_forward_hook(lambda *_: print(end=""))  # planted\ndata = ['),
}  # fmt: skip
REGIONS = ("commands/ddp/loss_of", "commands/lora/PeftModelForCausalLM")


def runs_on(case, device):
    return device == "cpu" or not case.startswith("onnx/")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, device):
    examples = Project(tmp_path_factory.mktemp("integrations") / "examples", device)
    examples.copy(REPOSITORY / "examples/integrations", REPOSITORY / "examples/zoo")
    project = Project(examples.root / "integrations", device)
    before = project.gate("refresh", *UNTIMED)
    for edit in {fault[1:] for fault in FAULTS.values()}:
        project.edit(*edit)
    return project, before, project.gate("check", *UNTIMED)


def test_every_recipe_passes(runs):
    project, before, _ = runs
    assert before.code == 0 and not before.results["errors"], before.output
    assert {case["id"] for case in before.results["cases"] if case["verdict"] in ("pass", "warn")} == {
        *(case for case in FAULTS if runs_on(case, project.device)),
        *REGIONS,
    }
    assert all(before.case(region)["verdict"] == "pass" for region in REGIONS), before.output


@pytest.mark.parametrize("case", FAULTS)
def test_a_planted_fault_turns_it_red(runs, case):
    project, _, after = runs
    check, file, *_ = FAULTS[case]
    if not runs_on(case, project.device):
        assert after.case(case)["verdict"] == "skip"
        return
    assert check in after.failed(case), after.output
    if "# planted" in (project.root / file).read_text():
        line = project.line_of(file, "# planted")["line"]
        assert line in [each["location"]["line"] for each in after.findings(case, check) if each["location"]]

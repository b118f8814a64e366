"""`compiler="onnx"`: models that are exported and run in ONNX Runtime."""

import pytest
from support import TESTS, UNTIMED, Project, before_and_after

from compile_gate.onnx_runtime import placement

SUITE = "gate_onnx.py"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("onnx") / "project")
    project.copy(TESTS / "suites" / SUITE)
    before, after = before_and_after(project, *UNTIMED)
    assert before.code == 0, before.output
    return project, before, after


@pytest.mark.slow
class TestModels:
    @pytest.mark.parametrize("name", ["structured", "other_dtypes", "harmless", "branch_on_a_size[declared=up_to_16]"])
    def test_correct_models_pass_on_their_calls_and_on_other_sizes(self, runs, name):
        statuses = {status["check"]: status for status in runs[2].case(name)["checks"]}
        assert runs[1].case(name)["findings"] == runs[2].case(name)["findings"] == []
        assert statuses["numerics"]["looked_at"] >= 1 and statuses["variations"]["looked_at"] >= 4

    def test_what_torchs_profiler_cannot_see_is_not_judged_and_the_runtimes_version_is_kept(self, runs):
        statuses = {status["check"]: status["status"] for status in runs[2].case("harmless")["checks"]}
        assert {statuses[check] for check in ("memory", "host_work", "layout")} == {"not_applicable"}
        assert {"nodes", "package size", "load time"} <= {row["name"] for row in runs[2].case("harmless")["figures"]}
        assert "onnxruntime" in runs[1].measured("harmless")["environment"]["packages"]

    @pytest.mark.parametrize(
        ("name", "check", "kind", "subject"),
        [
            ("other_when_exported", "numerics", "wrong_value", "output"),
            ("branch_on_a_size[declared=any_size]", "variations", "wrong_variation", "size of args[0], dim 0"),
            ("counter", "state", "wrong_value", "model.calls"),
            ("noisy", "randomness", "wrong_distribution", "output"),
            ("unrolled", "kernels", "regressed", "nodes"),
            ("heavier", "compile_cost", "regressed", "package size"),
            ("other_shape", "fallback", "export_failed", ""),
        ],
    )
    def test_a_planted_fault_fails(self, runs, name, check, kind, subject):
        assert runs[1].case(name)["findings"] == []
        assert (kind, subject) in [(found["kind"], found["subject"]) for found in runs[2].findings(name, check)]

    @pytest.mark.parametrize("name", ["branch_on_data", "untranslatable", "no_kernel"])
    def test_an_export_that_fails_is_a_fallback_at_its_line(self, runs, name):
        (finding,) = runs[2].findings(name, "fallback")
        assert finding["kind"] == "export_failed" and finding["location"] == runs[0].line_of(SUITE, f"# <- {name}")
        assert ("torch.cond" in finding["fix"]) == (name == "branch_on_data")

    def test_nodes_on_the_cpu_warn_in_a_new_baseline_and_a_further_one_fails_at_its_line(self, runs):
        assert runs[1].kinds("on_another_provider", severity="warn") == ["runtime_fallback"]
        (finding,) = runs[2].findings("on_another_provider", "fallback")
        assert finding["subject"] == "the CPU Erf"
        assert finding["location"] == runs[0].line_of(SUITE, "# <- on_another_provider")

    def test_other_sizes_are_tried_with_no_other_check(self, runs):
        run = runs[0].gate("check", "-k", "any_size", "--only", "variations", SIDE="after")
        assert run.kinds("branch_on_a_size[declared=any_size]") == ["wrong_variation"]

    def test_a_model_is_timed_and_known_nodes_on_the_cpu_pass(self, runs):
        runs[0].write("compile-gate.toml", "[rules]\nlatency = { processes = 2 }")
        run = runs[0].gate("refresh", "-k", "on_another_provider")
        assert run.code == 0 and not run.findings("on_another_provider", "fallback", "warn"), run.output
        assert len(run.measured("on_another_provider")["timing"]["subject"]["typical_us"]) == 2


def test_a_provider_that_is_not_installed_is_an_error_and_not_a_run_on_the_cpu(project):
    project.suite("""
        @case(compiler="onnx", options={"providers": ["TensorrtExecutionProvider", "CPUExecutionProvider"]})
        def f(ctx): return Workload(lambda x: x + 1, [(torch.ones(2),)])
    """)
    run = project.gate("refresh", *UNTIMED)
    assert run.code == 3 and "has no TensorrtExecutionProvider" in run.output and not project.baselines()


@pytest.mark.parametrize(
    ("settings", "workload", "message"),
    [
        ('options={"provider": "x"}', "", "takes the options providers and opset_version"),
        ('options={"providers": "CPUExecutionProvider"}', "", "providers is a list"),
        ('mode="max-autotune"', "", "takes no mode"),
        ("", "grad=True", "is for inference"),
    ],
)
def test_what_onnx_does_not_have_is_a_usage_error(project, settings, workload, message):
    project.suite(f"""
        @case(compiler="onnx", {settings})
        def f(ctx): return Workload(nn.Linear(2, 2), [(torch.ones(2),)], {workload})
    """)
    run = project.gate("refresh", *UNTIMED)
    assert run.code == 2 and message in run.output


def test_subgraphs_that_a_provider_names_with_a_hash_count_as_one_kind():
    names = ("TRTKernel_graph_main_graph_1234567_0", "TRTKernel_graph_main_graph_7654321_1", "Conv")
    nodes = [placement.NodeRun(name, name, "TensorrtExecutionProvider", is_about_shapes=False) for name in names]
    assert placement.counts(nodes) == {"Conv": 1, "TRTKernel_graph_main_graph": 2}

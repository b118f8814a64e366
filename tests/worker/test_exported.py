"""`compiler="aoti"`, and packages that a factory loads by itself."""

import dataclasses

import pytest
from made import failed, judge, measurement
from support import TESTS, UNTIMED, Project, before_and_after

from compile_gate import case
from compile_gate.declare import DeclarationError

SUITE = "gate_exported.py"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def runs(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("exported") / "project", request.param)
    project.copy(TESTS / "suites" / SUITE)
    before, after = before_and_after(project, *UNTIMED)
    assert before.results["verdict"] == "pass", before.output
    return project, before, after


@pytest.mark.slow
class TestPackages:
    def test_a_refactoring_passes_on_every_shape_and_checks_that_do_not_apply_say_so(self, runs):
        result = runs[2].case("refactored[compiler=aoti]")
        ended = {each["check"]: each for each in result["checks"]}
        assert result["verdict"] == "pass" and ended["numerics"]["looked_at"] == 3, runs[2].output
        assert {ended[check]["status"] for check in ("state", "variations", "kernels", "memory", "compile_cost")} == {
            "judged"
        }
        assert all("exported" in ended[check]["reason"] for check in ("graph_breaks", "recompiles"))
        assert {"package size", "load time"} <= {each["name"] for each in result["figures"]}

    def test_a_package_has_the_kernels_of_the_compiled_graph(self, runs):
        counts = [runs[1].measured(f"refactored[compiler={name}]")["kernels"] for name in ("aoti", "compile")]
        assert any(name.startswith(("cpp_", "triton_")) for name in counts[0]["families"])
        assert abs(counts[0]["per_call"] - counts[1]["per_call"]) <= 1

    def test_a_package_that_the_factory_loads_counts_as_compiled(self, runs):
        assert runs[1].measured("no_longer_loaded")["compile_cost"]["package_bytes"] > 0
        assert "fallback" in runs[2].failed("no_longer_loaded")

    def test_a_value_that_is_wrong_for_one_shape_fails(self, runs):
        assert "of call 2" in runs[2].findings("wrong_for_one_shape", "numerics")[0]["message"]

    def test_a_larger_package_fails(self, runs):
        finding = runs[2].findings("grown", "compile_cost")[0]
        assert (finding["kind"], finding["subject"]) == ("regressed", "package size")

    def test_an_export_that_fails_is_a_fallback_at_its_line(self, runs):
        (finding,) = runs[2].findings("branching", "fallback")
        assert finding["location"] == runs[0].line_of(SUITE, "x.sum() > 0") and finding["kind"] == "export_failed"
        assert "call 2 does not fit" in runs[2].findings("undeclared_shape", "fallback")[0]["details"][0]

    def test_a_package_is_timed(self, runs):
        runs[0].write("compile-gate.toml", "[rules]\nlatency = { processes = 2 }")
        run = runs[0].gate("refresh", "-k", "grown")
        assert run.code == 0 and len(run.measured("grown")["timing"]["subject"]["typical_us"]) == 2


@pytest.mark.parametrize("arguments", [{"backend": "eager"}, {"eager_only": True}])
def test_what_cannot_go_with_aoti_is_refused(arguments):
    with pytest.raises(DeclarationError, match="aoti"):
        case(**{"compiler": "aoti", **arguments})


def test_a_slow_load_warns_unless_the_rule_says_fail():
    def loading(seconds):
        cost = dataclasses.replace(measurement().compile_cost, package_bytes=2**30, load_s=seconds)
        return measurement(compile_cost=cost)

    assert not judge(loading(1.2), loading(1.0)).findings
    assert [each.severity for each in judge(loading(3.0), loading(1.0)).findings] == ["warn"]
    assert failed(judge(loading(3.0), loading(1.0), 'compile_cost = { time_severity = "fail" }')) == {"compile_cost"}

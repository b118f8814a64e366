"""Real workloads in which there is nothing to compare, passes differ, or a probe cannot work."""

import json
from unittest import mock

import pytest
from support import TESTS, UNTIMED, Project, expectations

SIMPLE = "@case\ndef f(ctx): return Workload(lambda x: x.sin() + 1, [(torch.ones(64, device=ctx.device),)])"


@pytest.fixture(scope="module")
def project_run(tmp_path_factory, device):
    project = Project(tmp_path_factory.mktemp("evidence") / "project", device)
    project.copy(TESTS / "suites/gate_evidence.py")
    project.write("compile-gate.toml", '[[overrides]]\ncases = "randomness_off"\nrandomness = { severity = "off" }')
    return project, project.gate("refresh", *UNTIMED)


@pytest.fixture
def run(project_run):
    return project_run[1]


def status(run, name, check):
    return next(account["status"] for account in run.case(name)["checks"] if account["check"] == check)


@pytest.mark.parametrize(("name", "expected"), [each for each in expectations("gate_evidence.py") if each[1]])
def test_how_a_check_ends(run, name, expected):
    check, verdict, *words = expected.split(" ", 2)
    assert run.case(name)["verdict"] == verdict and not run.case(name)["errors"], run.output
    if verdict == "pass":
        assert status(run, name, check) == "judged"
    else:
        assert any(words[0] in each["message"] for each in run.findings(name, check, verdict)), run.output


@pytest.mark.parametrize("kind", ["deque", "queue", "list", "lazy"])
def test_an_action_queue_is_restored_so_that_the_network_is_counted(run, kind):
    name = f"action_queue[kind={kind}]"
    assert run.case(name)["verdict"] == "pass", run.output
    assert run.measured(name)["flops"]["per_call"] == 2 * 4 * 8 * 100 / 2
    assert run.measured(name)["coverage"]["graph_runs"] == 0.5


def test_a_cache_that_fills_once_is_not_emptied(run):
    assert run.measured("cache_that_fills_once")["flops"]["per_call"] == 0


def stored(project, name):
    (data,) = [data for path, data in project.baselines().items() if path.endswith(f"/{name}.json")]
    return json.loads(data)


def test_figures_of_idle_passes_are_not_written(project_run):
    assert not {"flops", "kernels", "coverage"} & stored(project_run[0], "position_in_a_number").keys()
    assert "`reset=`" in project_run[1].findings("position_in_a_number", "fallback", "warn")[0]["fix"]


def test_a_probe_that_raises_costs_no_other_check(project_run):
    project, run = project_run
    baseline = stored(project, "breaks_under_the_flop_counter")
    assert "flops" not in baseline and {"kernels", "memory", "coverage"} <= baseline.keys()
    (error,) = run.case("metric_raises")["errors"]
    assert "the metric `score` raised `IndexError" in error["message"] and "kernels" in stored(project, "metric_raises")


def test_an_operator_whose_formula_raises_is_listed_as_uncounted(run):
    flops = 2 * 4 * 4 * 8
    assert run.measured("formula_raises")["flops"] == {
        "heaviest": mock.ANY,
        "per_call": flops,
        "uncounted": ["bmm"],
        "by_dtype": {"float32": flops},
    }


@pytest.mark.parametrize(
    ("name", "flops"),
    [
        ("grouped_queries[grad=False]", 2 * (2 * 8 * 16 * 16) * 2 * 64),
        ("grouped_queries[grad=True]", 2 * (2 * 8 * 16 * 16) * 7 * 64),
        ("jagged_layer", 2 * 9 * 8 * 4),
        ("jagged_attention", 2 * 2 * (2 * 2 + 3 * 3 + 4 * 4) * 2 * 16),
        ("sparse_product[layout=coo]", 2 * 4 * 8),
        ("sparse_product[layout=csr]", 2 * 4 * 8),
    ],
)
def test_flops_of_other_kinds_of_tensors(run, name, flops):
    assert run.case(name)["verdict"] == "pass" and run.measured(name)["flops"]["per_call"] == flops, run.output


@pytest.mark.slow
def test_kernels_are_blind_under_the_cpp_wrapper(project):
    project.suite(SIMPLE)
    run = project.gate("refresh", *UNTIMED, TORCHINDUCTOR_CPP_WRAPPER="1")
    assert (run.code, status(run, "f", "kernels"), status(run, "f", "memory")) == (3, "not_measured", "judged")
    assert "The probe of `kernels` is blind here" in run.output and "C++ wrapper" in run.output


@pytest.mark.cuda
def test_memory_is_blind_under_the_asynchronous_allocator_although_the_self_test_passed_without_it(tmp_path):
    project = Project(tmp_path / "project", "cuda")
    project.suite(SIMPLE)
    assert project.gate("refresh", *UNTIMED).code == 0
    run = project.gate("check", *UNTIMED, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert run.code == 3 and "The probe of `memory` is blind here: the allocator" in run.output
    assert (status(run, "f", "memory"), status(run, "f", "kernels")) == ("not_measured", "judged")

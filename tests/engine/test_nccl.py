"""Real NCCL, as far as one rank on one GPU can show it."""

import json

import pytest
from support import TESTS, UNTIMED, Project, before_and_after

pytestmark = pytest.mark.cuda
SUITE = "gate_nccl.py"
IN_A_CUDA_GRAPH = ("unchanged[how=reduce-overhead]", "unchanged[how=by_hand]")
# These are eager only, so timing them is quick. Each maps to a part of the name of its kernel that waits.
WAITING = {"sent_to_itself": "nccl", "on_symmetric_memory": "one_shot_all_reduce_kernel"}


def selecting(*names):
    return [word for name in names for word in ("-k", name)]


@pytest.fixture(scope="module")
def gpu_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("nccl") / "project", "cuda")
    project.copy(TESTS / "suites" / SUITE)
    return project


@pytest.fixture(scope="module")
def checked(gpu_project):
    cases = selecting("unchanged", "new_all_reduce", "of_each_style", "wrong_after")
    before, after = before_and_after(gpu_project, *UNTIMED, *cases)
    after.output = f"--- refresh\n{before.output}\n--- check\n{after.output}"
    assert after.results, after.output
    return after


@pytest.fixture(scope="module")
def timed(gpu_project):
    run = gpu_project.gate("check", *selecting(*WAITING))
    assert run.results, run.output
    return run


def measured(run, name):
    """The case's measurement. All that is known of the case is printed, for pytest to show if the test fails."""
    print(run.output, json.dumps({key: run.case(name)[key] for key in ("verdict", "errors", "findings")}), sep="\n")
    measurement = run.measured(name)
    assert measurement, "the case has no measurement"
    print({key: measurement.get(key) for key in ("definition", "collectives", "kernels", "graph_runs", "missing")})
    assert measurement["definition"]["process_group"] == "nccl"
    return measurement


def counts(measurement):
    return sorted((event["kind"], event["count"]) for event in measurement["collectives"]["events"])


@pytest.mark.parametrize("name", [*IN_A_CUDA_GRAPH, "of_each_style"])
def test_unchanged_code_passes(checked, name):
    measured(checked, name)
    assert checked.case(name)["verdict"] == "pass"


def test_synchronous_asynchronous_and_functional_collectives_count_once(checked):
    assert counts(measured(checked, "of_each_style")) == [("all_reduce", 1), ("broadcast", 1), ("reduce_scatter", 1)]


@pytest.mark.parametrize("name", IN_A_CUDA_GRAPH)
def test_a_collective_inside_a_cuda_graph_counts_with_its_bytes(checked, name):
    measurement = measured(checked, name)
    assert measurement["cudagraphs"]["replays_per_call"] == 1
    assert counts(measurement) == [("all_reduce", 1)]
    assert measurement["collectives"]["size_bytes"] == {"all_reduce": 8 * 32 * 4}


@pytest.mark.parametrize("how", ["default", "reduce-overhead", "by_hand"])
def test_a_new_collective_fails_at_its_line(gpu_project, checked, how):
    name = f"new_all_reduce[how={how}]"
    measured(checked, name)
    located = [finding["location"] for finding in checked.findings(name, "collectives") if finding["location"]]
    assert located == [gpu_project.line_of(SUITE, "dist.all_reduce(peak")]


def test_a_wrong_value_is_traced_past_a_synchronous_collective(gpu_project, checked):
    name = "wrong_after_a_synchronous_collective"
    measured(checked, name)
    (finding,) = checked.findings(name, "numerics")
    assert finding["location"] == gpu_project.line_of(SUITE, "z = y *")


def test_a_collective_on_symmetric_memory_counts(timed):
    assert counts(measured(timed, "on_symmetric_memory")) == [("all_reduce", 1)]


@pytest.mark.parametrize(("name", "kernel"), WAITING.items())
def test_a_kernel_that_waits_for_peers_is_not_device_time(timed, name, kernel):
    measurement = measured(timed, name)
    kernels_us = measurement["timing"]["subject"]["kernels_us"]
    assert any(kernel in family for family in measurement["kernels"]["families"]), "no such kernel ran"
    assert kernels_us and not any(kernel in family for family in kernels_us), measurement["timing"]

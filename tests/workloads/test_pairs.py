"""Each regression pair fails the check of its kind, at its line, and each harmless pair fails none."""

import re
from importlib.metadata import version

import pytest
from support import TESTS, UNTIMED, before_and_after, members, once_per_group

CHECKS = {
    "graph_break": {"graph_breaks"},
    "recompile": {"recompiles"},
    "recompile_limit": {"fallback"},
    "not_compiled": {"fallback"},
    "gradients": {"gradients", "numerics"},
    "randomness": {"randomness", "numerics"},
    "cudagraphs": {"cudagraphs", "fallback"},
    "host_sync": {"host_syncs"},
    "compile_time": {"compile_cost"},
    "precision": {"flops"},
    "aliasing": {"layout"},
    "side_effect": {"state"},
}
EXPECTED = {path.stem: re.search(r'EXPECT = "(\w+)"', path.read_text())[1] for path in (TESTS / "pairs").glob("*.py")}
if version("torch").startswith("2.9."):
    del EXPECTED["gb_cold_to_hot"]  # its compiler fails on `tolist()`, so neither side of the pair is right
QUICK = [
    *("num_compile_only_branch", "grad_compile_only_round", "state_window_shift", "rand_merged_draws"),
    *("nc_forward_bypass", "gb_swapped", "rc_lazy_cache", "kern_opaque_norm", "mem_logits_upcast"),
    *("ct_unrolled_loop", "ok_bf16_rounding", "ok_known_break_into_helper"),
    *("queue_more_steps", "grad_double_backward", "ok_jagged_refactor", "cache_bypass_autocast"),
]
BUGS_OF_TORCH_2_13 = ("state_window_shift", "alias_returned_state", "grad_budget_dropout", "side_counter_lost")
WRONG_AT = {
    "num_compile_only_branch": ("tracing", "probs = probs.nan_to_num(0.0)"),
    "grad_compile_only_round": ("tracing", "return h.round()"),
    "state_window_shift": ("Inductor", "window[1:] = window[:-1].clone()"),
    "grad_budget_dropout": ("AOTAutograd", "1 (Dropout)"),
    "rand_merged_draws": ("AOTAutograd", "return x + noise(x.detach()), x + noise(x.detach())"),
}
GROUPS = {
    "quick": QUICK,
    "slow": sorted(name for name in EXPECTED if name not in QUICK and not name.startswith(("cuda_", "lat_"))),
    "cuda": sorted(name for name in EXPECTED if name.startswith("cuda_")),
}
MARKS = {"quick": (), "slow": pytest.mark.slow, "cuda": pytest.mark.cuda}


def measure(project, group):
    project.copy(TESTS / "pairs", TESTS / "suites/gate_pairs.py")
    arguments = (*UNTIMED, *(word for name in GROUPS[group] for word in ("-k", f"pairs/{name}")))
    before, after = before_and_after(project, *arguments)
    stored = project.baselines()
    return project, before, after, project.gate("refresh", *arguments, SIDE="before"), stored


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return once_per_group(tmp_path_factory, measure)


@pytest.mark.parametrize(("group", "name"), members(GROUPS, MARKS))
def test_pair(measured, group, name):
    _, before, after, again, _ = measured(group)
    case, kind = f"pairs/{name}", EXPECTED[name]
    for run in (before, again):  # every pair is given `grad=True`, and some have nothing to differentiate
        findings = run.case(case)["findings"]
        findings = [each for each in findings if (each["kind"], each["subject"]) != ("not_measured", "gradients")]
        if name == "queue_more_steps" and run is before:  # it wraps a submodule, which the first refresh warns of
            assert findings.pop()["kind"] == "checkpoint_keys", run.output
        assert not findings and not run.case(case)["errors"], run.output
    if kind == "none":
        assert after.case(case)["verdict"] in ("pass", "warn"), after.output
        return
    if kind == "cache_bypass":
        if not after.findings(case) and not after.measured(case)["environment"]["torch"].startswith("2.13."):
            pytest.xfail("this version of torch caches a graph with autocast")
        (finding,) = after.findings(case, "compile_cost", "warn")
        assert "autocast" in finding["details"][0], after.output
        return
    if name == "cuda_triton_flat_index":  # Inductor may pick another layout, and cuBLAS other kernels for it
        assert after.findings(case, "outputs", "warn") and after.failed(case) <= {"numerics", "kernels"}, after.output
        return
    if kind in ("layout", "outputs", "variations_warn"):
        assert after.findings(case, kind.removesuffix("_warn"), "warn") and not after.failed(case), after.output
        return
    if name in BUGS_OF_TORCH_2_13 and not after.failed(case) & CHECKS.get(kind, {kind}):
        assert not after.measured(case)["environment"]["torch"].startswith("2.13.")
        pytest.xfail("this version of torch does not have the bug")
    assert after.failed(case) & CHECKS.get(kind, {kind}), after.output
    if name in WRONG_AT:
        (finding,) = [each for each in after.findings(case) if each["origin"]]
        (source,) = finding["origin"]["sources"]
        assert (finding["origin"]["stage"], source["code"] or source["module"]) == WRONG_AT[name], after.output
    if name == "cuda_graph_per_length":
        recorded = [run.measured(case)["cudagraphs"]["recorded"] for run in (before, after)]
        assert recorded == [1, 12] and "regressed" in after.kinds(case, "cudagraphs"), after.output
    if name in ("cuda_cpu_table", "cuda_input_mutation"):
        reasons = [finding["message"] for finding in after.findings(case, "cudagraphs")]
        assert re.search("New partition of a CUDA graph: `.+`|New skip of a CUDA graph: `mutated", " ".join(reasons)), (
            after.output
        )
        (cause,) = [finding for finding in after.findings(case) if finding["caused_by"] is None]
        assert cause["location"]["file"] == f"pairs/{name}.py"
    if kind in ("graph_break", "host_sync"):
        (finding,) = after.findings(case, *CHECKS[kind])
        assert finding["location"]["file"] == f"pairs/{name}.py"
        assert finding["caused_by"] is None
        assert {other["caused_by"] for other in after.findings(case) if other is not finding} <= {finding["check"]}


@pytest.mark.parametrize("group", [pytest.param(group, marks=MARKS[group]) for group in GROUPS])
def test_a_second_refresh_with_warm_caches_changes_nothing(measured, group):
    project, _, _, again, stored = measured(group)
    assert project.baselines() == stored, again.output
    assert len(stored) == len(GROUPS[group])

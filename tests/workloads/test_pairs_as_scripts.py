"""A pair that is written as a script gets the verdict that test_pairs.py asks of it as a suite.

A run of a script imports torch, so several pairs share a command, in which each is a region.
"""

import json

import pytest
from support import TESTS, UNTIMED, before_and_after, members, once_per_group
from test_pairs import BUGS_OF_TORCH_2_13, CHECKS, EXPECTED

LEFT_OUT = {
    "queue_more_steps": "Its compiled network is unchanged, and uncompiled code calls it more often. A script declares "
    "no steps, so that cannot be told from a longer run.",
    "lat_window_attention": "Its verdict rests on timing, so test_pairs.py leaves it out too.",
    "var_orig_mod_keys": "Its region is the compiled network. The model whose keys change lies outside it.",
}
# Pairs share a command only if neither hides the other's finding. The command's own figures are sums, a break that one
# pair fixes is matched with the same break in another, and an error ends the script. A custom operator turns the graph
# caches off, so its pair comes last.
COMMANDS = {
    "harmless": [
        *(name for name in sorted(EXPECTED) if name.startswith("ok_")),
        *("cache_bypass_autocast", "stride_reflect_pad", "out_scale_dropped"),
    ],
    "values": [
        *("alias_returned_state", "grad_budget_dropout", "grad_compile_only_round", "num_compile_only_branch"),
        *("num_guidance_rounding", "rand_generator_frozen", "side_counter_lost", "state_window_shift"),
        *("nc_forward_bypass", "gb_swapped", "num_warm_cache_pass", "rand_merged_draws"),
    ],
    "costs": [
        *("ct_unrolled_loop", "dtype_autocast_dropped", "dtype_upcast_inference", "leak_running_mean"),
        *("mem_logits_upcast", "gb_cold_to_hot", "kern_opaque_norm"),
    ],
    "events": [
        *("gb_break_in_loop", "gb_item_metric", "gb_logger", "gb_rope_branch", "rc_float_lr", "rc_lazy_cache"),
        *("rc_length_specialised", "rc_unpadded_batch", "rl_step_counter", "nc_suppress_errors"),
    ],
    "variations": ["var_eval_after_train", "var_atomic_order", "var_frozen_reload"],
    "raises": ["grad_double_backward"],
    "cuda": [
        *("cuda_cpu_table", "cuda_flex_mask_per_layer", "cuda_input_mutation", "cuda_sync_step_lookup"),
        "cuda_triton_flat_index",
    ],
    "cuda_lengths": ["cuda_graph_per_length"],
    "cuda_raises": ["cuda_output_overwritten"],
}
GROUPS = {group: [name for name in names if name in EXPECTED] for group, names in COMMANDS.items()}
MARKS = {group: pytest.mark.cuda if group.startswith("cuda") else pytest.mark.slow for group in GROUPS}
MARKS |= {group: [pytest.mark.slow, pytest.mark.weekly] for group in ("harmless", "costs", "events", "variations")}
WITHOUT_REPLAYS = ("events", "raises", "cuda_lengths", "cuda_raises")  # the first run of the script finds these faults
# The command reports these at the script's call or at no line. No other pair of the command has that check.
NOT_IN_THE_PAIRS_FILE = [
    *("cache_bypass_autocast", "out_scale_dropped", "ct_unrolled_loop", "rc_unpadded_batch", "grad_double_backward"),
    *("cuda_triton_flat_index", "cuda_output_overwritten", "cuda_graph_per_length"),
]
WARNS = {"cache_bypass": "compile_cost", "layout": "layout", "outputs": "outputs", "variations_warn": "variations"}


def measure(project, group):
    names = GROUPS[group]
    project.device = "cuda" if group.startswith("cuda") else "cpu"
    project.copy(TESTS / "pairs", TESTS / "scripts/run_pairs.py")
    run = ["python", "run_pairs.py", project.device, *names]
    lines = ['locate_timeout = "0s"', "[[commands]]", f'name = "{group}"', f"run = {json.dumps(run)}"]
    lines += [rf"values.{name} = '{name}: (\S+)'" for name in names if EXPECTED[name] == "outputs"]
    if group in WITHOUT_REPLAYS:
        lines.append("regions = []")
    project.write("compile-gate.toml", "\n".join(lines))
    return before_and_after(project, *UNTIMED)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return once_per_group(tmp_path_factory, measure)


def is_about(finding, name):
    """Whether a finding of the command is about this pair."""
    file = finding["location"]["file"]
    if file.startswith("pairs/"):
        return file == f"pairs/{name}.py"
    return finding["subject"] == name or name in NOT_IN_THE_PAIRS_FILE


def checks_of(run, name, severity):
    """The checks that report a pair with this severity, in its region or in its command."""
    command, *regions = run.results["cases"]
    findings = [finding for finding in command["findings"] if is_about(finding, name)]
    findings += [finding for case in regions if case["id"].endswith(f"/{name}") for finding in case["findings"]]
    return {finding["check"] for finding in findings if finding["severity"] == severity}


def test_every_pair_is_in_one_command_or_is_left_out_for_a_reason():
    assert sorted([*LEFT_OUT, *(name for names in GROUPS.values() for name in names)]) == sorted(EXPECTED)


@pytest.mark.parametrize(("group", "name"), members(GROUPS, MARKS))
def test_pair(measured, group, name):
    before, after = measured(group)
    kind = EXPECTED[name]
    assert before.results["verdict"] == "pass", before.output
    assert group in WITHOUT_REPLAYS or before.measured(name), before.output
    if kind == "none":
        assert after.code == 0 and after.measured(name), after.output
        return
    found = checks_of(after, name, "warn" if kind in WARNS else "fail")
    expected = CHECKS.get(kind, {WARNS.get(kind, kind)})
    is_torch_2_13 = before.measured(group)["environment"]["torch"].startswith("2.13.")
    if name in (*BUGS_OF_TORCH_2_13, "cache_bypass_autocast") and not found & expected and not is_torch_2_13:
        pytest.xfail("this version of torch does not have the bug")
    assert found & expected, after.output

"""Each pair in pairs/advice/ has one cause, which is one finding with advice that fits it."""

import pytest
from support import TESTS, Project, before_and_after

CHECKS = ("--only", "numerics,graph_breaks,recompiles,fallback,compile_cost")
# The kind of each pair's finding, and words that its details or its fix must hold.
EXPECTED = {
    "gb_disabled_norm": ("new_event", "pairs/gb_disabled_norm.py:35"),
    "gb_loss_lookup": ("new_event", "Log outside"),
    "nc_fullgraph_config_check": ("compiled_raises", "cannot trace"),
    "num_undeclared_write": ("wrong_value", "mutates_args"),
    "rc_mask_memo": ("size_specialised", "self.band_size"),
    "rc_range_bounds": ("size_specialised", "Python number"),
}


@pytest.fixture(scope="module")
def after(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("advice") / "project")
    project.copy(TESTS / "pairs/advice", TESTS / "suites/gate_pairs.py")
    (project.root / "advice").rename(project.root / "pairs")
    return before_and_after(project, *CHECKS)[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_one_cause_is_one_finding(after, name):
    kind, words = EXPECTED[name]
    (cause,) = [finding for finding in after.findings(name) if not finding["caused_by"]]
    assert cause["kind"] == kind and words in " ".join([*cause["details"], cause["fix"]]), after.output
    assert cause["location"]["file"] == f"pairs/{name}.py"

"""Each check's page is current, its faulty example is caught by that check, and its mended example passes."""

import runpy

import pytest
from support import REPOSITORY, UNTIMED, code_blocks, members, once_per_group

from compile_gate.checks.registry import CHECKS, TIMED
from compile_gate.config.checks import Rules
from compile_gate.schema.variants import Trait

GENERATOR = runpy.run_path(REPOSITORY / "scripts/check_pages.py")
ON_CUDA = [name for name, check in CHECKS.items() if Trait.CUDA in check.needs]
GROUPS = {
    "untimed": [name for name in CHECKS if name not in ON_CUDA and name not in TIMED],
    "timed": sorted(TIMED),
    "cuda": ON_CUDA,
}
MARKS = {"untimed": pytest.mark.slow, "timed": pytest.mark.slow, "cuda": pytest.mark.cuda}


def test_the_pages_are_current():
    pages = GENERATOR["pages"]()
    assert {path: path.read_text() for path in pages} == pages, "run `make generated`"
    assert set(REPOSITORY.glob("docs/checks/*")) <= pages.keys()


@pytest.mark.parametrize("listed", ["", "- `max`: A limit.\n- `least`: No such key."])
def test_a_page_must_list_exactly_the_keys_of_its_rule(listed):
    with pytest.raises(ValueError, match="disagree about the options"):
        GENERATOR["_options_table"]("graph_breaks", listed)


def write_examples(project, checks, which):
    for check in checks:
        blocks = code_blocks((REPOSITORY / f"docs/checks/{check}.md").read_text())
        faulty, mended = (code for language, code in blocks if language == "python")
        project.write(f"gate_{check}.py", {"faulty": faulty, "mended": mended}[which])


def measure(project, group):
    project.write("compile-gate.toml", "[rules]\nlatency = { processes = 3 }")
    arguments = ("--only", "latency,speedup") if group == "timed" else UNTIMED
    write_examples(project, GROUPS[group], "mended")
    mended = project.gate("refresh", *arguments)
    write_examples(project, GROUPS[group], "faulty")
    return mended, project.gate("check", *arguments)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return once_per_group(tmp_path_factory, measure)


def severities(run, check):
    cases = [case for case in run.results["cases"] if case["id"].startswith(f"{check}/")]
    assert cases and not any(case["errors"] for case in cases), run.output
    return {finding["severity"] for case in cases for finding in case["findings"] if finding["check"] == check}


@pytest.mark.parametrize(("group", "check"), members(GROUPS, MARKS))
def test_examples(measured, group, check):
    mended, faulty = measured(group)
    # A busy machine warns, and so does the speedup of a single operator.
    assert mended.code == 0 and severities(mended, check) <= ({"warn"} if check in TIMED else set()), mended.output
    assert Rules().of(check).severity in severities(faulty, check), faulty.output

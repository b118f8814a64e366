"""What the gate reads from git is the same whatever the user's git settings are."""

import os

import pytest
from made import case, measurement, scaled, timing
from support import Project

from compile_gate.engine.history import read_history
from compile_gate.engine.options import Options
from compile_gate.engine.revisions.git import Commit, tracked_files
from compile_gate.engine.revisions.layout import Checkout
from compile_gate.engine.revisions.lines import line_in
from compile_gate.schema.baselines import Baseline, Store
from compile_gate.verdict.accept import accepted

pytestmark = pytest.mark.unit

SETTINGS = [
    *("log.diffMerges=remerge", "log.diffMerges=dense-combined", "log.diffMerges=off", "log.follow=true"),
    *("log.showRoot=false", "log.showSignature=true", "log.abbrevCommit=true", "format.pretty=oneline"),
    *("i18n.logOutputEncoding=UTF-16", "i18n.commitEncoding=ISO-8859-1", "color.ui=always", "color.diff=always"),
    *("diff.orderFile=absent", "diff.autoRefreshIndex=false", "diff.renames=copies", "diff.relative=true"),
    *("diff.context=9", "diff.interHunkContext=9", "diff.external=false", "core.quotePath=true", "core.abbrev=7"),
]
VARIABLES = ["GIT_DIFF_OPTS=-u9", "GIT_GLOB_PATHSPECS=1", "GIT_ICASE_PATHSPECS=1", "GIT_INDEX_FILE=absent"]


def record(project, factor):
    facts = accepted(case(now=measurement(timing=timing(scaled(factor)))), None)
    Store(project.root / "baselines").write(Baseline(**vars(facts), id="s/f", runner="cuda-gpu"))
    project.commit()


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """Two merges change a baseline. Then one file gains a line, and another only a new time."""
    project = Project(tmp_path_factory.mktemp("settings"))
    project.write("model.py", "a\nb\nc\n")
    project.write("touched.cu", "")
    record(project, 1)
    for factor in (2, 3):
        project.git("switch", "-qc", f"side-{factor}")
        record(project, factor)
        project.git("switch", "-q", "main")
        project.git("merge", "-q", "--no-ff", "-m", f"café {factor}", f"side-{factor}")
    project.write("model.py", "a\nnew\nb\nc\n")
    project.commit()
    os.utime(project.root / "touched.cu", (1, 1))
    return project


def all_that_is_read(project):
    base = Commit.find(project.root, "HEAD~1")
    return {
        "history": read_history(project.root, Options(), Store(project.root / "baselines"), []),
        "changed": base.changed_files(),
        "baselines": base.files(project.root / "baselines"),
        "last change": base.last_change_of(project.root / "baselines"),
        "line": line_in(base, project.root / "model.py", 4),
        "tracked": tracked_files(project.root),
    }


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_changes_nothing(merged, monkeypatch, setting):
    expected = all_that_is_read(merged)
    key, _, value = setting.partition("=")
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", key)
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", value)
    assert all_that_is_read(merged) == expected


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_variable_changes_nothing(merged, monkeypatch, variable):
    expected = all_that_is_read(merged)
    monkeypatch.setenv(*variable.split("="))
    assert all_that_is_read(merged) == expected


def test_a_line_is_found_in_a_file_that_is_marked_as_binary(project):
    project.write(".gitattributes", "*.py -diff")
    file = project.write("model.py", "a\n")
    base = Commit.find(project.root, project.commit())
    project.write("model.py", "new\na\n")
    project.commit()
    assert line_in(base, file, 2) == 1


@pytest.fixture(params=["--assume-unchanged", "--skip-worktree"])
def hidden_edit(project, request):
    project.write("kernel.cu", "old")
    project.commit()
    project.git("update-index", request.param, "kernel.cu")
    project.write("kernel.cu", "edited")
    return project


def test_an_edit_that_git_is_told_to_overlook_counts_against_the_base(hidden_edit):
    assert Commit.find(hidden_edit.root, "HEAD").changed_files() == {hidden_edit.root / "kernel.cu": "M"}


def test_an_edit_that_git_is_told_to_overlook_counts_for_reuse(hidden_edit):
    assert tracked_files(hidden_edit.root) == {"kernel.cu": None}


def test_the_base_has_its_own_version_of_an_overlooked_file(hidden_edit, tmp_path):
    base = Commit.find(hidden_edit.root, "HEAD")
    Checkout(tmp_path / "base").check_out(base)
    assert (tmp_path / "base/kernel.cu").read_text() == "old"
    assert list(base.files(hidden_edit.root / "kernel.cu").values()) == [b"old"]

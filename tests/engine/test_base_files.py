"""Laying out another commit in the repositories that teams have. Nothing here starts a worker."""

import hashlib
import itertools
import shutil

import pytest
from support import Project

from compile_gate.engine.revisions import products
from compile_gate.engine.revisions.git import Commit, head_commit, tracked_files
from compile_gate.engine.revisions.layout import Checkout
from compile_gate.engine.revisions.lines import line_in
from compile_gate.errors import GateError, UsageError
from compile_gate.schema.inputs import Inputs

pytestmark = pytest.mark.unit


def laid_out(project, ref="HEAD~1"):
    layout = Checkout(project.root.parent / "base")
    layout.check_out(Commit.find(project.root, ref))
    layout.share_ignored_files()
    layout.isolate()
    return layout


def text(layout, name):
    return (layout.folder / name).read_text()


@pytest.fixture
def bumped(project, tmp_path):
    """A project whose last commit bumps a submodule, and with it the submodule inside that."""
    inner, library = Project(tmp_path / "inner"), Project(tmp_path / "library")
    for each in (inner, library, project):
        each.write("model.py", "old")
        each.write(".gitignore", "*.ckpt")
        each.commit()
    library.add_submodule(inner, "inner")
    library.commit()
    project.add_submodule(library, "lib")
    project.commit()
    for each in (Project(project.root / "lib/inner"), Project(project.root / "lib"), project):
        each.write("model.py", "new")
        each.write("weights.ckpt", "ignored")
        each.commit()
    return project


def test_submodules_are_at_the_bases_own_commits(bumped):
    layout = laid_out(bumped)
    assert [text(layout, f"{folder}model.py") for folder in ("", "lib/", "lib/inner/")] == ["old"] * 3
    assert text(layout, "lib/inner/weights.ckpt") == "ignored"
    assert bumped.git("status", "--porcelain") == ""
    assert bumped.root / "lib/inner/model.py" in Commit.find(bumped.root, "HEAD~1").changed_files()


def test_untracked_data_is_there_and_untracked_code_and_configs_are_not(project):
    project.write("train.py", "old")
    project.commit()
    data = ["data/shards/0.bin", "tokens.json", "run/weights.pt"]
    of_the_change = ["layers.py", "run/config.yaml", "new/ops.py"]
    for name in (*data, *of_the_change):
        project.write(name, name)
    layout = laid_out(project, "HEAD")
    assert [text(layout, name) for name in data] == data
    assert not [name for name in (*of_the_change, "new") if (layout.folder / name).exists()]


def test_an_unknown_revision_is_answered_with_the_branches(project):
    project.commit()
    with pytest.raises(UsageError, match="branches are main"):
        Commit.find(project.root, "master")


def test_a_submodule_that_the_change_removes_is_still_laid_out(bumped):
    bumped.git("rm", "-qf", "lib")
    shutil.rmtree(bumped.root / "lib", ignore_errors=True)
    bumped.commit()
    layout = laid_out(bumped, "HEAD~2")
    assert [text(layout, f"{folder}model.py") for folder in ("lib/", "lib/inner/")] == ["old"] * 2


def test_a_submodule_that_is_not_checked_out_stays_empty(bumped, tmp_path):
    bumped.git("clone", "-q", ".", tmp_path / "plain")
    assert not list((laid_out(Project(tmp_path / "plain")).folder / "lib").iterdir())


def test_a_commit_that_a_submodule_lacks_is_named_and_not_replaced(bumped):
    bumped.git("update-index", "--cacheinfo", f"160000,{'1' * 40},lib")
    bumped.git("commit", "-qm", "unknown")
    with pytest.raises(GateError, match="submodule lib lacks commit 111111111111"):
        laid_out(bumped, "HEAD")


def test_a_repository_of_another_user_is_read(bumped, monkeypatch):
    head = bumped.git("rev-parse", "HEAD")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    with pytest.raises(Exception, match="128"):
        bumped.git("status")
    assert head_commit(bumped.root) == head and "model.py" in tracked_files(bumped.root / "lib")
    assert text(laid_out(bumped), "lib/model.py") == "old"
    assert Commit.find(bumped.root, "HEAD~1").changed_files()


def test_tracked_files_are_named_from_the_projects_folder(project):
    project.write("sub/a.txt", "a")
    project.write("b.txt", "b")
    project.commit()
    project.write("sub/a.txt", "changed")
    assert tracked_files(project.root / "sub") == {"a.txt": None}


def test_gits_reason_is_shown(project):
    project.commit()
    (project.root / ".git/config").write_text("[broken")
    with pytest.raises(UsageError, match="bad config line"):
        Commit.find(project.root, "HEAD")


def test_a_sparse_checkout_stays_sparse_and_has_deleted_nothing(project):
    for name in ("code/a.py", "baselines/cpu/s/a.json", "baselines/gpu/s/a.json", "data/large.bin"):
        project.write(name, "old")
    project.commit()
    project.write("code/a.py", "new")
    project.commit()
    project.git("sparse-checkout", "set", "--cone", "--sparse-index", "code", "baselines/cpu")
    layout, base = laid_out(project), Commit.find(project.root, "HEAD~1")
    assert text(layout, "code/a.py") == "old" and not (layout.folder / "data").exists()
    assert list(base.files(project.root / "baselines")) == [project.root / "baselines/cpu/s/a.json"]
    assert list(base.changed_files()) == [project.root / "code/a.py"]


def pointer(content):
    oid = hashlib.sha256(content.encode()).hexdigest()
    return oid, f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(content)}\n"


def test_of_lfs_it_uses_what_the_checkout_has_and_downloads_nothing(project):
    project.write(".gitattributes", "*.bin filter=lfs")
    for name in ("same", "stored", "gone", "never"):
        project.write(f"{name}.bin", pointer(f"old {name}")[1])
    project.commit()
    for name in ("stored", "gone"):
        project.write(f"{name}.bin", f"new {name}")
    project.write("same.bin", "old same")
    oid = pointer("old stored")[0]
    project.write(f".git/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}", "old stored")
    # This stands in for git-lfs: it turns a file into its pointer, and any download fails.
    clean = f"sed 's|^old same$|{pointer('old same')[1]}|'".replace("\n", "\\n")
    for key, value in (("clean", clean), ("smudge", "false"), ("process", ""), ("required", "true")):
        project.git("config", f"filter.lfs.{key}", value)
    project.git("config", "--unset", "filter.lfs.process")
    layout = laid_out(project, "HEAD")
    assert [text(layout, f"{name}.bin") for name in ("same", "stored")] == ["old same", "old stored"]
    assert text(layout, "never.bin") == pointer("old never")[1]
    assert layout.lacking == {layout.folder / "gone.bin"}
    read = Inputs(files=(str(layout.folder / "gone.bin"),))
    assert "`gone.bin`, of which this clone has only the pointer" in products.doubt(layout, project.root, {}, read)


def test_nothing_is_linked_through_a_link_of_the_base(project, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (project.root / "data").symlink_to(tmp_path / "elsewhere")
    project.commit()
    (project.root / "data").unlink()
    project.write("data/tracked", "")
    project.write("data/x.ckpt", "")
    project.write(".gitignore", "*.ckpt")
    project.commit()
    laid_out(project)
    assert not list((tmp_path / "elsewhere").iterdir())


@pytest.mark.parametrize(
    ("loaded", "changed", "doubted"),
    [
        ("ext.so", {"kernel.cu": "M"}, True),
        ("ext.so", {"new.cuh": "A"}, True),
        ("ext.so", {"setup.py": "M"}, True),
        ("build/lib.so.1", {"CMakeLists.txt": "M"}, True),
        (
            "ext.so",
            {"model.py": "M", "helper.py": "A", "README.md": "M", ".github/x.yml": "M", "test_a.py": "M"},
            False,
        ),
        ("weights.ckpt", {"kernel.cu": "M"}, False),
        ("_version.py", {"kernel.cu": "M"}, False),
    ],
)
def test_ignored_code_is_doubted_only_beside_a_source_that_no_worker_imported(project, loaded, changed, doubted):
    project.write(".gitignore", "*.so\nbuild/\n*.ckpt\n_version.py")
    project.write("model.py", "")
    project.write(loaded, "")
    project.commit()
    layout = laid_out(project, "HEAD")
    read = Inputs(sources=(str(layout.folder / "model.py"),), files=(str(layout.folder / loaded),))
    doubt = products.doubt(layout, project.root, {project.root / name: each for name, each in changed.items()}, read)
    assert (f"`{loaded}`" in doubt and f"`{next(iter(changed))}`" in doubt) if doubted else not doubt


@pytest.mark.parametrize(
    ("ours", "theirs"), list(itertools.permutations(["abcdef", "xyabcdefz", "abXdYZef", "cdf"], 2))
)
def test_a_line_is_found_in_another_commit(project, ours, theirs):
    file = project.write("a.py", "\n".join(theirs) + "\n")
    other = Commit.find(project.root, project.commit())
    project.write("a.py", "\n".join(ours) + "\n")
    project.commit()
    for line, letter in enumerate(ours, 1):
        found = line_in(other, file, line)
        assert found == theirs.index(letter) + 1 if letter in theirs else 1 <= found <= len(theirs)

"""Nothing that another revision writes reaches the working tree, whichever protection the system offers."""

import os
import subprocess

import pytest
from support import Project

from compile_gate.engine.revisions import mirror, products
from compile_gate.engine.revisions.git import Commit
from compile_gate.engine.revisions.layout import Checkout
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.trees import Tree
from compile_gate.system import isolation
from compile_gate.worker import redirect

LARGE = "x" * 100  # beyond the bound that `base` sets
SMALL_WRITES = [
    "echo base > out/small.pt",
    "echo base >> out/small.pt",
    "echo base > single.ckpt",
    "echo base > out/new.pt",
    "mkdir out/deep/new && mv out/small.pt out/deep/new",
    "rm -r out/deep/",
    "rm out/large.pt",
    "echo base > out/latest.pt",
    "echo base > out/dangling.pt",
    "echo base > out/source.py",
    "echo base > runs/small.pt",
    "echo base > runs/new.pt",
    "echo base > tracked_link/small.pt",
    "ln -L out/small.pt hard && echo base > hard",
]
LARGE_WRITES = [
    "echo base > out/large.pt",
    "echo base >> out/large.pt",
    "truncate -s 0 out/large.pt",
    "echo base > runs/large.pt",
    "echo base > linked.ckpt",
    "ln -L out/large.pt hard && echo base > hard",
    "echo base > many/0",
    "echo base > many/new",
    "rm many/0",
]


@pytest.fixture
def user(tmp_path):
    """A folder with a project, and with the disk that some of its links lead to."""
    user = Project(tmp_path / "user, a:b")
    project = Project(user.root / "project")
    project.write(".gitignore", "out/\nmany/\n*.ckpt\nruns\n")
    project.write("model.py", "tracked")
    for name in (
        "project/out/small.pt",
        "project/out/deep/a",
        "project/single.ckpt",
        "disk/small.pt",
        "shared/small.pt",
    ):
        user.write(name, "small")
    for name in ("project/out/large.pt", "disk/large.pt", "models/large.pt"):
        user.write(name, LARGE)
    for number in range(40):
        project.write(f"many/{number}", "small")
    links = {"runs": "disk", "tracked_link": "shared", "linked.ckpt": "models/large.pt"}
    links |= {
        "out/latest.pt": "project/out/small.pt",
        "out/dangling.pt": "disk/none",
        "out/source.py": "project/model.py",
    }
    for name, target in links.items():
        (project.root / name).symlink_to(user.root / target)
    (user.root / "disk/loop").symlink_to(user.root / "disk")
    project.commit()
    return user


class Base:
    def __init__(self, user, folder):
        self.layout = Checkout(folder)
        self.layout.check_out(Commit.find(user.root / "project", "HEAD"))
        self.layout.share_ignored_files()
        self._isolation = self.layout.isolate()

    def run(self, script):
        command = isolation.isolated_command(self._isolation, ["sh", "-c", script])
        return subprocess.run(command, cwd=self.layout.folder, capture_output=True, text=True)


@pytest.fixture(params=["this system", "no mounts", "no protection"])
def base(user, tmp_path, monkeypatch, request):
    monkeypatch.setattr(mirror, "_MAX_ENTRIES", 30)
    monkeypatch.setattr(mirror, "_MAX_COPIED_BYTES", 99)
    monkeypatch.setattr(mirror, "_MAX_COPIED_BYTES_UNDER_OVERLAY", 99)
    with monkeypatch.context() as system:
        if request.param == "no mounts":
            system.setattr(isolation, "isolated_command", lambda *_: ["false"])
        if request.param == "no protection":
            system.setattr(isolation, "best_method", lambda _: "none")
        return Base(user, tmp_path / "base")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("script", SMALL_WRITES)
def test_a_write_to_what_was_copied_succeeds_and_stays_with_the_base(user, base, script):
    before = contents(user.root)
    assert (base.run(script).stderr, contents(user.root)) == ("", before)


@pytest.mark.parametrize("script", LARGE_WRITES)
def test_a_write_to_what_is_too_large_to_copy_changes_nothing(user, base, script):
    before = contents(user.root)
    base.run(script)
    assert contents(user.root) == before


def test_the_base_reads_small_files_through_every_link(base):
    assert base.run("cat out/latest.pt runs/loop/small.pt tracked_link/small.pt").stdout == "small" * 3


def test_a_large_file_is_not_copied(base):
    assert (base.layout.folder / "out/large.pt").is_symlink()


@pytest.mark.parametrize(("name", "text"), [("out/large.pt", LARGE), ("many/0", "small")], ids=["file", "folder"])
def test_the_base_reads_large_data_or_else_cannot_acquit(user, base, name, text):
    read = Inputs(files=(str(base.layout.folder / name),))
    doubt = products.doubt(base.layout, user.root / "project", {}, read)
    assert (base.run(f"cat {name}").stdout, bool(doubt)) in [(text, False), ("", True)]


def test_the_base_may_write_outside_the_project(base):
    assert base.run('f=$(mktemp) && echo base > "$f" && cat "$f" && rm "$f"').stdout == "base\n"


def test_generated_code_in_a_cache_inside_the_working_tree_is_not_the_working_trees(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "project/cache"))
    tree = Tree(root=str(tmp_path / "base"), top=str(tmp_path / "base"), instead_of=str(tmp_path / "project"))
    moved = [redirect.moved(str(tmp_path / "project" / name), tree) for name in ("cache/kernel.so", "model.py")]
    assert moved == [None, str(tmp_path / "base/model.py")]


def test_generated_code_in_an_ignored_cache_is_no_reason_for_doubt(user, tmp_path):
    top = user.root / "project"
    kernel = Project(top).write("out/cache/kernel.so", "")
    layout = Checkout(tmp_path / "base", writable=[kernel.parent])
    layout.check_out(Commit.find(top, "HEAD"))
    layout.share_ignored_files()
    layout.isolate()
    assert not products.doubt(layout, top, {top / "kernel.cu": "M"}, Inputs(files=(str(kernel),)))


SCRIPT = """
import os, shutil, torch
torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
assert os.path.islink("out/data.bin")
torch.save({}, "out/final.pt")
open(os.environ["PWD"] + "/out/log.txt", "a").write("base")
shutil.rmtree("out/old", ignore_errors=True)
"""


@pytest.mark.slow
def test_a_script_a_suite_and_a_build_of_the_base_leave_the_working_tree_alone(project):
    """The data set is a sparse file, which takes no room."""
    project.write(".gitignore", "out/\n")
    project.write("train.py", SCRIPT)
    project.suite("""
        open("out/final.pt", "w").close()
        @case(backend="eager")
        def f(ctx): return Workload(torch.sin, [(torch.ones(2),)])
    """)
    build = 'build_base = ["sh", "-c", "echo base > latest"]'
    project.write("compile-gate.toml", f'{build}\n[[commands]]\nname = "train"\nrun = ["python", "train.py"]')
    (project.root / "latest").symlink_to(project.root / "out/final.pt")
    project.commit()
    project.write("train.py", SCRIPT.partition("assert")[0])
    project.edit("gate_s.py", 'open("out/final.pt", "w").close()', "")
    for name in ("final.pt", "log.txt", "old/step.pt"):
        project.write(f"out/{name}", "the user's")
    before = contents(project.root / "out")
    data = project.write("out/data.bin", "")
    os.truncate(data, 2**32)
    run = project.gate("check", "--only", "graph_breaks", "--against", "HEAD")
    data.unlink()
    assert contents(project.root / "out") == before
    assert run.code == 0 and "could not run" not in run.output, run.output

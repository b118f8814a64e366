"""`check --changed`: each kind of input makes the cases that read it run again, and no others."""

import os
import subprocess
from pathlib import Path

import pytest
from made import case, measurement
from support import UNTIMED, Project

from compile_gate.engine.cache import Cache
from compile_gate.engine.reuse.fingerprints import Fingerprints
from compile_gate.engine.reuse.outlines import outline_of, unused
from compile_gate.engine.reuse.result_cache import _is_complete
from compile_gate.schema.inputs import Inputs
from compile_gate.schema.measurement import Missing
from compile_gate.schema.results import Figure

pytestmark = pytest.mark.slow

SUITE = """
import ctypes, subprocess
import model, looked_up, compiled_only


def plain(number=1.0):
    return Workload(lambda x: x.sin() * number, [(torch.ones(2),)])

@case(backend="aot_eager")
def untouched(ctx): return plain()

@case(backend="aot_eager")
def source(ctx):
    return Workload(model.forward, [(torch.ones(2),)])

@case(backend="aot_eager")
def source_found_by_name(ctx): return plain(getattr(looked_up, "SCALE".lower())())

@case(backend="aot_eager")
def source_of_the_compiled_build(ctx): return plain(compiled_only.one() if ctx.compiled else 1)

@case(backend="aot_eager")
def traced_source(ctx):
    def f(x):
        if torch.compiler.is_compiling():
            import only_traced
            return only_traced.f(x)
        return x.sin()
    return Workload(f, [(torch.ones(2),)])

@case(backend="aot_eager")
def native_library(ctx): return plain(ctypes.CDLL(os.path.abspath("build/libscale.so")).scale())

@case(backend="aot_eager")
def data_file(ctx): return plain(len(open("data/weights.bin", "rb").read()))

@case(backend="aot_eager")
def absent_file(ctx): return plain(1 + os.path.exists("optional.cfg"))

@case(backend="aot_eager")
def listed_folder(ctx): return plain(len(os.listdir("shards")))

@case(backend="aot_eager")
def variable(ctx): return plain(len(os.environ.get("model_size".upper(), "")))

@case(backend="aot_eager")
def package(ctx):
    import somelib
    return plain(somelib.SCALE)

@case(backend="aot_eager")
def rule(ctx): return plain()

@case(backend="aot_eager")
def baseline(ctx): return plain()

@case(backend="aot_eager")
def other_program(ctx): return plain(len(subprocess.check_output(["echo"])))

@case(backend="aot_eager")
def failing(ctx): return Workload(lambda x: x + ("FAULT" in os.environ) * torch.compiler.is_compiling(), [(torch.ones(2),)])
"""
ALWAYS = {"other_program"}


def build_library(project, number):
    (project.root / "build").mkdir(exist_ok=True)
    source = f"int scale(void) {{ return {number}; }}"
    subprocess.run(
        ["cc", "-shared", "-x", "c", "-o", "build/libscale.so", "-"],
        input=source,
        text=True,
        cwd=project.root,
        check=True,
    )


def fingerprints(began_ns=0):
    return Fingerprints((), began_ns, Cache(Path(os.devnull)))


def measured(run):
    return {case["id"].partition("/")[2] for case in run.results["cases"] if not case["reused"]}


def changed(project, *arguments, **variables):
    return project.gate("check", *UNTIMED, "--changed", *arguments, **variables)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("changed") / "project")
    project.suite(SUITE)
    project.write(".gitignore", "build\n")
    project.write("compile-gate.toml", 'pythonpath = [".", "site-packages"]')
    for name in ("README.md", "data/weights.bin", "shards/a.txt"):
        project.write(name, "1")
    project.write("model.py", "def forward(x): return x.sin()\n")
    project.write("only_traced.py", "def f(x): return x.sin()\n")
    project.write("looked_up.py", "def scale(): return 1\n")
    project.write("compiled_only.py", "def one(): return 1\n")
    project.write("site-packages/somelib.py", "SCALE = 1\n")
    build_library(project, 1)
    assert project.gate("refresh", *UNTIMED).code == 0
    commit = project.commit()
    first = project.gate("check", *UNTIMED)

    project.write("README.md", "2")
    for path in (project.root / name for name in ("model.py", "gate_s.py", "data/weights.bin")):
        path.touch()  # as a fresh checkout does
    project.commit()
    prose = changed(project, "--markdown", "../comment.md", UNRELATED="1")

    project.edit("model.py", "sin", "cos")
    project.edit("only_traced.py", "x.sin()", "x.sin() * 1")
    for name in ("looked_up.py", "compiled_only.py"):
        project.edit(name, "1", "2 - 1")
    build_library(project, 2)
    for name in ("data/weights.bin", "optional.cfg", "shards/b.txt"):
        project.write(name, "22")
    project.write("site-packages/somelib.py", "SCALE = 22\n")
    project.edit("compile-gate.toml", "]", ']\n[[overrides]]\ncases = "s/rule"\nkernels = { max = 9 }')
    project.edit(
        "baselines/cpu-x86_64/s/baseline.json".replace("x86_64", os.uname().machine),
        '"peak_bytes": ',
        '"peak_bytes": 1',
    )
    return project, commit, first, prose, changed(project, MODEL_SIZE="large")


def test_after_a_change_to_prose_alone_every_result_is_reused(runs):
    project, commit, first, prose, _ = runs
    assert (first.code, prose.code, measured(prose)) == (0, 0, ALWAYS), prose.output
    assert prose.case("source")["measured_on"] == commit != prose.results["commit"]
    assert prose.measured("source") == first.measured("source")
    comment = (project.root.parent / "comment.md").read_text()
    assert f"14 cases measured on `{commit[:12]}`" in comment and "`s/source` (reused)" in comment


@pytest.mark.parametrize(
    "name",
    [
        *("source", "traced_source", "native_library", "data_file", "absent_file", "listed_folder"),
        *("variable", "package", "rule", "baseline", "source_found_by_name", "source_of_the_compiled_build"),
    ],
)
def test_a_case_runs_again_when_its_input_changes(runs, name):
    assert name in measured(runs[-1]), runs[-1].output


def test_the_other_cases_do_not(runs):
    assert not measured(runs[-1]) & {"untouched", "failing"}, runs[-1].output


@pytest.mark.slow
def test_a_failure_is_never_reused_and_removes_the_earlier_pass(runs):
    project = runs[0]
    assert [(run.code, measured(run)) for run in (changed(project, "-k", "failing", FAULT="1") for _ in range(2))] == [
        (1, {"failing"})
    ] * 2
    assert measured(changed(project, "-k", "failing")) == {"failing"}


@pytest.mark.slow
def test_a_tracked_file_that_no_case_is_known_to_read_makes_all_run(runs):
    project = runs[0]
    changed(project, "-k", "untouched")
    assert not measured(changed(project, "-k", "untouched"))
    project.write("kernel.cu", "")
    project.commit()
    assert measured(changed(project, "-k", "untouched")) == {"untouched"}


@pytest.mark.slow
def test_a_run_that_reuses_every_case_does_not_wait_for_torch(project, tmp_path):
    """torch is made to hang on import while a file exists, which no case reads."""
    project.suite("@case(eager_only=True)\ndef f(ctx): return Workload(torch.sin, [(torch.ones(2),)])")
    hang = f"import os, sys, time\nif 'server' in sys.orig_argv and os.access({str(tmp_path / 'hang')!r}, 0): time.sleep(3600)"
    path = {"PYTHONPATH": str(Project(tmp_path / "site").write("sitecustomize.py", hang).parent)}
    assert project.gate("refresh", *UNTIMED, **path).code == changed(project, **path).code == 0
    (tmp_path / "hang").touch()
    assert not measured(changed(project, **path))


def test_an_inconclusive_time_is_reused_and_a_blind_probe_is_not():
    unsure = Figure(check="latency", name="latency", now=1.0, status="inconclusive")
    assert _is_complete(case(figures=(unsure,), verdict="warn"))
    blind = Missing(check="kernels", reason="its probe raised", blind=True)
    assert not _is_complete(case(measurement=measurement(missing=(blind,)), verdict="warn"))


def test_the_machines_fingerprint_covers_packages_native_settings_and_the_gate(tmp_path, monkeypatch):
    def now():
        return fingerprints().of_the_machine

    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    seen = [now()]
    monkeypatch.setenv("UNRELATED", "1")
    assert now() == seen[0]
    (site / "somelib-2.0.dist-info").mkdir()
    seen.append(now())
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    seen.append(now())
    gate = Project(tmp_path / "compile_gate")
    for version in ("1", "2"):
        file = gate.write("engine/reuse/fingerprints.py", version)
        monkeypatch.setattr("compile_gate.engine.reuse.fingerprints.__file__", str(file))
        seen.append(now())
    assert len(set(seen)) == 5


def test_a_variable_that_a_source_only_names_counts(project, monkeypatch):
    inputs = Inputs(files=(str(project.write("model.py", "FAST = 'USE_FAST_PATH'")),))
    before = fingerprints().of(inputs)
    monkeypatch.setenv("USE_FAST_PATH", "1")
    assert fingerprints().of(inputs) != before


def test_a_file_that_changed_during_the_run_is_noticed(project):
    file = project.write("model.py", "")
    inputs, written_ns = Inputs(files=(str(file),)), file.stat().st_mtime_ns
    assert fingerprints(written_ns - 1).changed_during_the_run(inputs)
    assert not fingerprints(written_ns).changed_during_the_run(inputs)


MODEL = "import torch\nSIZE = 1\nclass Net(torch.nn.Module):\n    def forward(self, x): return x\n"


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("return x", "return -x", True),
        ("    def forward", "    # A comment.\n    def extra(self): pass\n    def forward", True),
        ("SIZE = 1", "SIZE = 2", False),
        ("import torch", "import torch\ntorch.set_num_threads(1)", False),
        ("    def forward", "    scale = 2\n    def forward", False),
    ],
)
def test_of_a_source_that_is_only_imported_only_what_runs_on_import_counts(old, new, same):
    before, after = (outline_of(text.encode()).on_import for text in (MODEL, MODEL.replace(old, new)))
    assert (before == after) == same


@pytest.mark.parametrize(
    ("suite", "used"),
    [
        ("def f(): pass\ndef other(): return Net()\nfrom model import Net", False),
        ("def f(): return helper\ndef helper(): return Net()", True),
        ("def f(): return getattr(model, 'Net')", True),
        ("def f(): pass\nMODELS = [Net]", True),
        ("def f(): pass\nfrom model import Net as Other", True),
        ("def f(): pass\n@register\ndef backend(): return Net()", True),
    ],
)
def test_a_source_is_used_if_code_that_may_run_names_it(suite, used):
    outlines = {"suite": outline_of(suite.encode()), "model": outline_of(MODEL.encode())}
    assert unused(outlines, [("suite", 1)]) == (set() if used else {"model"})

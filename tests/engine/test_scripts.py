"""`[[commands]]` and `explain -- COMMAND`: scripts that are gated unchanged."""

import json
import math

import psutil
import pytest
from made import rules
from support import TESTS, Project

from compile_gate.checks.shared import printed_numbers
from compile_gate.config.project import find_project, parse_config
from compile_gate.engine.commands.printed import Printed
from compile_gate.errors import GateError, UsageError

NO_REPLAY = "regions = []"  # test_regions.py covers the replay, which costs one more run
VALUES = f"{NO_REPLAY}\nvalues = {{ loss = 'loss=(\\S+)' }}"
TORCHRUN = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "train.py"]


def command(name, run=("python", "train.py"), more=""):
    return f'[[commands]]\nname = "{name}"\nrun = {json.dumps(list(run))}\n{more}\n'


def with_script(folder, config, device="cpu"):
    project = Project(folder / "project", device)
    project.copy(TESTS / "scripts" / "train.py")
    project.write("compile-gate.toml", config)
    return project


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def recorded(request, tmp_path_factory):
    config = command("plain") + command("valued", more=VALUES) + command("ranks", TORCHRUN, VALUES)
    project = with_script(tmp_path_factory.mktemp("scripts"), config, request.param)
    run = project.gate("refresh")
    assert run.code == 0, run.output
    return project


@pytest.mark.slow
class TestAgainstABaseline:
    def test_an_unchanged_command_passes_and_keeps_its_baseline(self, recorded):
        before, run = recorded.baselines(), recorded.gate("check")
        assert run.results["verdict"] == "pass", run.output
        judged = {each["check"] for each in run.case("valued")["checks"] if each["status"] == "judged"}
        assert judged >= {"numerics", "outputs", "fallback", "graph_breaks", "recompiles", "memory", "compile_cost"}
        assert recorded.gate("refresh", "--from", recorded.results_file).code == 0 and recorded.baselines() == before

    @pytest.mark.parametrize(
        ("name", "fault", "check", "code"),
        [
            ("plain", "break", "graph_breaks", 'print("largest"'),
            ("ranks", "break", "graph_breaks", 'print("largest"'),
            ("plain", "recompile", "recompiles", None),
            ("plain", "eager", "fallback", None),
            ("plain", "raises when compiled", "fallback", "hidden @ hidden"),
            ("plain", "memory", "memory", None),
            ("valued", "wrong", "numerics", None),
        ],
    )
    def test_a_fault_is_one_finding(self, recorded, name, fault, check, code):
        run = recorded.gate("check", "-k", name, FAULT=fault)
        (finding,) = [each for each in run.findings(name) if not each["caused_by"]]
        assert (run.code, finding["check"], finding["ranks"]) == (1, check, [1] if name == "ranks" else [])
        assert code is None or finding["location"] == recorded.line_of("train.py", code)

    @pytest.mark.parametrize(
        ("fault", "code", "said"),
        [
            ("other rate", 0, "Eager computes something else: `loss` went from"),
            ("unseeded", 0, "two eager runs print different numbers"),
            ("renamed", 3, "the pattern of `loss` matches nothing"),
            ("exits", 3, "The command exited with code 4."),
        ],
    )
    def test_numbers_that_moved_or_are_missing_are_no_clean_pass(self, recorded, fault, code, said):
        run = recorded.gate("check", "-k", "valued", FAULT=fault)
        assert run.code == code and run.results["verdict"] != "pass" and said in run.output, run.output

    def test_commands_are_listed_and_sharded_and_never_reused(self, recorded):
        assert "commands/valued  (compile-gate.toml:5)" in recorded.gate("list").output
        assert sum("1 case for" in recorded.gate("list", "--shard", f"{index}/3").output for index in (1, 3)) == 2
        runs = [recorded.gate("check", "--changed", "-k", "plain", "--shard", "1/3") for _ in range(2)]
        assert [(case["id"], case["reused"]) for case in runs[1].results["cases"]] == [
            ("commands/plain", False),
            ("commands/plain/Model", False),
        ]


@pytest.mark.slow
def test_dropout_under_inductor_is_compared_with_aligned_random_numbers(tmp_path):
    project = with_script(tmp_path, command("train", ["python", "train.py", "--dropout"], VALUES))
    run = project.gate("refresh", BACKEND="inductor")
    assert run.results["verdict"] == "pass" and "aligned build" in run.case("train")["seconds"], run.output
    assert project.gate("check", BACKEND="inductor", FAULT="wrong").failed("train") == {"numerics"}


@pytest.mark.slow
def test_children_and_pytest_are_observed_and_the_users_sitecustomize_still_runs(tmp_path):
    config = "".join(command(way, ["python", "train.py", "--child", way], NO_REPLAY) for way in ("fork", "spawn"))
    config += command("tests", ["python", "-m", "pytest", "-W", "error::pytest.PytestWarning"], NO_REPLAY)
    project = with_script(tmp_path, config)
    project.write("site/sitecustomize.py", "import os\nos.environ['FAULT'] = 'break'")
    project.write("test_it.py", "import train\ndef test_it():\n    train.train()")
    run = project.gate("refresh", PYTHONPATH=str(project.root / "site"))
    for name in ("fork", "spawn", "tests"):
        (event,) = run.measured(name)["graph_breaks"]
        assert event["line"] == project.line_of("train.py", 'print("largest"')["line"]


@pytest.mark.slow
def test_a_command_is_compared_with_the_base_revisions_own_code(tmp_path):
    project = with_script(tmp_path, command("train", ["python", "bin/go.py"]))
    project.write("bin/go.py", "import train\ntrain.train()")
    project.commit()
    on_the_path = {"PYTHONPATH": str(project.root)}  # as an editable install would put it
    assert project.gate("check", "--against", "HEAD", **on_the_path).results["verdict"] == "pass"
    project.edit("train.py", '"FAULT", ""', '"FAULT", "break"')
    assert "graph_breaks" in project.gate("check", "--against", "HEAD", **on_the_path).failed("train")


@pytest.mark.slow
def test_a_command_that_hangs_or_cannot_start_is_an_error_and_meets_no_shell(tmp_path):
    config = command("slow", ["python", "-c", "import os; os.system('sleep 3600')"], 'timeout = "3s"')
    config += command("absent", ["no-such-program"]) + command("text", ["echo", "$(touch made)", ";", "touch", "made"])
    project = with_script(tmp_path, config)
    run = project.gate("check")
    assert [run.case(name)["errors"][0]["message"][:22] for name in ("slow", "absent")] == [
        "Timed out after 3 s.",
        "`no-such-program` cann",
    ]
    assert "fallback" in run.failed("text") and not (project.root / "made").exists()
    assert not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(project.root)]


@pytest.mark.slow
def test_explain_needs_no_file_and_leaves_none(tmp_path):
    project = Project(tmp_path / "project")
    project.copy(TESTS / "scripts" / "train.py")
    pages = ["--markdown", tmp_path / "page.md", "--html", tmp_path / "page.html"]
    run = project.gate("explain", "--device", "cpu", *pages, "--", "python", "train.py", "--json", FAULT="break")
    place = "train.py:{line}".format(**project.line_of("train.py", 'print("largest"'))
    assert run.code == 0 and f"1. {place}: Printing or logging makes 1 graph break" in run.output, run.output
    assert all(place in page.read_text() for page in pages[1::2])
    assert [file.name for file in project.root.iterdir()] == ["train.py"]
    assert project.gate("explain", "--device", "cpu", "--", "python", "train.py", FAULT="exits").code == 3


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('name = "a"\nrun = "python train.py"', "list of words"),
        ('name = "a"\nrun = []', "needs a program"),
        ('name = "a/b"\nrun = ["x"]', "takes letters"),
        ('name = "a"\nrun = ["x"]\nvalues = { loss = "loss" }', "needs one group"),
        ('name = "a"\nrun = ["x"]\nvalues = { loss = "(" }', "no regular expression"),
        ('name = "a"\nrun = ["x"]\nvalue = {}', "Did you mean 'values'"),
    ],
)
def test_a_wrong_command_is_refused(text, said):
    with pytest.raises(UsageError, match=said):
        parse_config(f"[[commands]]\n{text}".encode(), "compile-gate.toml")


def printed(folder, text):
    (folder / "stdout").write_text(text)
    return Printed(folder).values({"loss": r"loss\W+(\S+)"}, 0)


@pytest.mark.parametrize(
    ("ours", "theirs", "dtype", "kinds"),
    [
        ("loss=0.13 loss=0.10", "loss=0.12 loss=0.10", "float32", []),
        ("{'loss': '2.3', 'loss': '2.251'}", "{'loss': '2.4', 'loss': '2.251'}", "float32", ["elements"]),
        ("loss=2.0400", "loss=2.0000", "float32", ["elements"]),
        ("loss=2.0400", "loss=2.0000", "bfloat16", []),
        ("loss=nan", "loss=1.0", "float32", ["elements"]),
        ("loss=nan", "loss=nan", "float32", ["nonfinite"]),
        ("loss=1.0", "loss=1.0 loss=0.5", "float32", ["form"]),
    ],
)
def test_printed_numbers_may_differ_by_their_last_digit_and_by_rounding(tmp_path, ours, theirs, dtype, kinds):
    found = printed_numbers.compare(printed(tmp_path, ours), printed(tmp_path, theirs), dtype, rules().numerics)
    assert [each.kind for each in found.differences] == kinds


def test_what_is_printed_must_be_a_number(tmp_path):
    assert math.isinf(printed(tmp_path, "loss=1e999999")["loss"][0].value)
    with pytest.raises(GateError, match="not a number"):
        printed(tmp_path, "loss=None")


def test_init_starts_from_the_projects_scripts_and_compiles(tmp_path):
    project = Project(tmp_path)
    project.write("pkg/model.py", "import torch\ndef build(m):\n    return torch.compile(m)")
    project.write('run "it".py', "from pkg.model import build\nif __name__ == '__main__':\n    build(1)")
    project.write("pkg/serve.py", "import torch\n@torch.compile(mode='max-autotune')\ndef f(x):\n    return x")
    project.write("tool.py", "import re\nprint(re.compile('a'))")
    project.write("broken.py", "def (")
    assert project.gate("init").code == 0
    assert not find_project(tmp_path).config.commands
    listed = project.gate("list")
    assert listed.code == 0 and "model/serve_2 " in listed.output and "model/model_3 " in listed.output
    assert "@case(mode='max-autotune')" in (tmp_path / "gate_model.py").read_text()

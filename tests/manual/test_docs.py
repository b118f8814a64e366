"""Every snippet in the manual runs, and every link leads somewhere."""

import json
import re
import shlex
import subprocess
import sys

import jsonschema
import pytest
import yaml
from support import CODE_BLOCK, REPOSITORY, TESTS, UNTIMED, code_blocks

from compile_gate.config.project import parse_config, tomllib
from compile_gate.config.settings import Config
from compile_gate.schema.files import adapter
from compile_gate.schema.results import Finding

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
TUTORIAL = REPOSITORY / "docs/tutorial.md"  # its snippets build on each other, so it has a test of its own
SNIPPETS = [found for page in PAGES if page != TUTORIAL for found in code_blocks(page.read_text())]
# Installing has its own test, and these are the project's own checks and benchmarks.
RUN_ELSEWHERE = ("pip install git+", "make ", "python benchmarks/")


def snippets(language):
    return [text for kind, text in SNIPPETS if kind == language]


PLUGINS = [text for text in snippets("python") if "compile_gate.plugins" in text]


def test_no_snippet_is_of_a_kind_that_nothing_runs():
    assert {kind for kind, _ in SNIPPETS} == {
        "sh",
        "python",
        "toml",
        "yaml",
        "json",
        "mermaid",
        "text",
    }  # a picture, and output


@pytest.mark.parametrize("page", [*PAGES, *sorted(REPOSITORY.glob("docs/checks/*.md"))], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text())
            assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_configs():
    schema = json.loads((REPOSITORY / "schemas/config.schema.json").read_text())
    for text in snippets("toml"):
        assert parse_config(text.encode(), "compile-gate.toml") != Config()
        jsonschema.validate(tomllib.loads(text), schema)


def test_findings():
    for text in snippets("json"):
        assert adapter(Finding).validate_json(text).kind != "unknown"


def test_workflow_steps_are_those_of_the_template_that_act_runs():
    template = yaml.safe_load((REPOSITORY / "templates/single.yml").read_text())
    assert [yaml.safe_load(text) for text in snippets("yaml")] == [template["jobs"]["gate"]["steps"]]


def test_every_key_of_the_config_is_documented():
    rules = (REPOSITORY / "docs/rules.md").read_text()
    assert not [key for key in Config.model_fields if f"`{key}`" not in rules and f"[{key}]" not in rules]


@pytest.mark.slow
def test_python(project):
    for number, text in enumerate(snippets("python")):
        if text not in PLUGINS:
            project.write(f"{'test' if 'def test_' in text else 'gate'}_{number}.py", text)
    run = project.gate("refresh", *UNTIMED)
    assert run.code == 0 and len(run.results["cases"]) == 6, run.output
    assert subprocess.run([sys.executable, "-m", "pytest"], cwd=project.root).returncode == 0


@pytest.mark.slow
def test_the_plugins(project):
    project.write("output_checks.py", PLUGINS[0])
    project.write("builders.py", PLUGINS[1])
    project.write("compile-gate.toml", 'plugins = ["output_checks", "builders"]')
    project.suite("@case(compiler='exported')\ndef f(ctx): return Workload(lambda x: x * 2, [(torch.ones(4),)])")
    assert project.gate("refresh", *UNTIMED).code == 0
    project.edit("gate_s.py", "x * 2", "x * 200")
    assert project.gate("check", *UNTIMED).kinds("f") == ["plugin_problem"]


def follow(project, *texts):
    project.device = None
    for line in (line for text in texts for line in text.splitlines() if not line.startswith(RUN_ELSEWHERE)):
        program, *words = shlex.split(line, comments=True)
        run = project.gate(*words)
        assert (program, run.code) == ("compile-gate", 0), f"{line}\n{run.output}"
        project.commit()


@pytest.mark.slow
def test_the_readmes_first_steps_gate_a_script(project):
    project.copy(TESTS / "scripts/train.py")
    project.commit()
    follow(project, snippets("sh")[0])
    assert {json.loads(text)["id"] for text in project.baselines().values()} == {
        "commands/train",
        "commands/train/Model",
    }


@pytest.mark.slow
def test_the_tutorial(project):
    text, project.device = TUTORIAL.read_text(), None
    for snippet in re.finditer(CODE_BLOCK, text):
        if snippet[1] == "python":
            project.write(re.findall(r"Save this as `(.*?)`", text[: snippet.start()])[-1], snippet[2])
            continue
        for line in snippet[2].splitlines():
            program, *words = shlex.split(line, comments=True)
            if program == "git":
                project.git(*words)
            else:
                run = project.gate(*words, *(() if words == ["init"] else UNTIMED))
                assert run.code == line.endswith("# exits 1"), f"{line}\n{run.output}"
    (cause,) = re.findall(r"❌ \*\*.*", text)
    assert cause in (project.root / "comment.md").read_text()


@pytest.mark.slow
def test_commands(project):
    project.write("compile-gate.toml", '[rules]\nlatency = { severity = "off" }\nspeedup = { severity = "off" }')
    follow(project, "compile-gate init", *snippets("sh")[1:])


@pytest.mark.slow
def test_the_demo_gives_the_comment_that_the_readme_shows():
    done = subprocess.run(
        [sys.executable, REPOSITORY / "scripts/demo.py", "--device=cpu", *UNTIMED], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (cause,) = re.findall(r"❌ \*\*.*", PAGES[0].read_text())
    assert cause in done.stdout

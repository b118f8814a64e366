"""What later releases must keep. Add to these lists; never take from them, and never edit the stored samples."""

import dataclasses
import importlib.util
import inspect
import json

import jsonschema
import pytest
import typer
import yaml
from support import REPOSITORY, TESTS

import compile_gate
from compile_gate import plugins, testing
from compile_gate.cli.app import app
from compile_gate.config.project import parse_config, tomllib
from compile_gate.schema.baselines import dump_baseline, parse_baseline
from compile_gate.schema.files import adapter
from compile_gate.schema.fix_results import FixResults
from compile_gate.schema.results_files import dump_results, read_results

SAMPLES = TESTS / "samples"
V1 = SAMPLES / "v1"
RELEASES = pytest.mark.parametrize("release", ["v1", "v1.1"])
PYTHON = {
    "case": "factory params backend mode dynamic fullgraph options devices requires timeout eager_only exclusive "
    "ranks simulate compiler",
    "Workload": "fn calls self_compiled grad state reset context compare verify items stages metrics info dynamic_shapes",
    "Call": "args kwargs",
    "Do": "action",
    "Context": "device compiled compile_kwargs rank world_size",
    "Metric": "value unit better",
    "Reported": "read unit",
    "assert_no_graph_breaks": "fn calls compile_kwargs",
    "assert_no_recompiles": "fn calls compile_kwargs",
    "assert_matches_eager": "fn calls atol rtol allow_nonfinite compile_kwargs",
}
FOR_PLUGINS = {
    "BuildContext": "device earlier_folder example folder module settings workload",
    "BuildFunction": "",
    "BuiltModel": "load files program check_call nodes fallbacks",
    "CheckFunction": "",
    "CheckResult": "metrics problems",
    "CheckedBuild": "device kernels options run workload",
    "DeclarationError": "",
    "ExportError": "message stack",
    "Problem": "message fix stack",
    "RuntimeFallback": "operator runs_on stack",
    "Stack": "",
}
SELECTING = "-k --param --device --runner --baselines --shard"
WRITING = "--json --markdown --html --junit --scorecard --csv"
FLAGS = {
    "check": f"{SELECTING} {WRITING} --only --skip --cold --jobs --calls --against --base --artifacts --changed --deep --debug",
    "refresh": f"{SELECTING} {WRITING} --only --skip --cold --jobs --calls --from --prune --changed --deep --debug",
    "report": f"{WRITING} --comment --name",
    "list": f"{SELECTING} --debug",
    "doctor": "--device --jobs --debug",
    "init": "",
    "explain": "-k --param --device --only --skip --cold --jobs --calls --json --markdown --html --debug --tune --budget",
    "fix": "-k --param --device --runner --skip --calls --json --debug --patch --write --from --budget",
    "bisect": "-k --param --device --runner --only --skip --debug",
    "history": "-k --runner --baselines --html --csv",
}
INPUTS = (
    "command paths select device runner shard against args python working-directory token comment name upload changed"
    " fix"
)
OUTPUTS = "verdict exit-code cases passed warned failed errors skipped results markdown html junit artifact folder"


def schema(name):
    return json.loads((REPOSITORY / f"schemas/{name}.schema.json").read_text())


def within(old, new):
    """Whether everything in `old` is still in `new`."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new


def test_python_names_and_arguments():
    public = {name: getattr(module, name) for module in (compile_gate, testing) for name in module.__all__}
    assert public.pop("__version__")
    assert {name: " ".join(inspect.signature(value).parameters) for name, value in public.items()} == PYTHON


def test_the_names_for_plugins_and_their_members():
    def members(value):
        if dataclasses.is_dataclass(value) or value is plugins.ExportError:
            return inspect.signature(value).parameters
        return sorted(name for name in vars(value) if name[0] != "_") if inspect.isclass(value) else ()

    assert {name: " ".join(members(getattr(plugins, name))) for name in plugins.__all__} == FOR_PLUGINS


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    found = {
        name: {flag for each in command.params for flag in each.opts if flag[0] == "-"}
        for name, command in commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_action_inputs_and_outputs():
    action = yaml.safe_load((REPOSITORY / "action.yml").read_text())
    assert (" ".join(action["inputs"]), " ".join(action["outputs"])) == (INPUTS, OUTPUTS)


def test_the_published_schemas_are_current():
    spec = importlib.util.spec_from_file_location("schemas", REPOSITORY / "scripts/schemas.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    for file, current in script.schemas().items():
        assert json.loads((REPOSITORY / "schemas" / file).read_text()) == current, "run `make generated`"


@pytest.mark.parametrize(
    "path",
    [*sorted(SAMPLES.glob("*/baseline*.json")), *sorted(REPOSITORY.glob("baselines/*/*/*.json"))],
    ids=lambda path: path.stem,
)
def test_baselines_open_whole(path):
    stored = json.loads(path.read_text())
    jsonschema.validate(stored, schema("baseline"))
    del stored["schema_version"]
    assert within(stored, json.loads(dump_baseline(parse_baseline(path.read_bytes(), path.name))))


@RELEASES
def test_stored_results_open_whole_and_can_be_reported_and_accepted(project, release):
    path = SAMPLES / release / "results.json"
    stored = json.loads(path.read_text())
    jsonschema.validate(stored, schema("results"))
    del stored["schema_version"]
    assert within(stored, json.loads(dump_results(read_results(path))))
    assert project.gate("report", path, "--html=a", "--markdown=b", "--csv=c", "--junit=d").code == 1
    assert "created" in project.gate("refresh", "--from", path).output


def test_a_version_1_config_with_every_key_opens():
    jsonschema.validate(tomllib.loads((V1 / "config.toml").read_text()), schema("config"))
    assert parse_config((V1 / "config.toml").read_bytes(), "compile-gate.toml").rules.latency.max_stage == {
        "prefix": 5000
    }


def test_a_config_with_the_keys_of_release_1_1_opens():
    path = SAMPLES / "v1.1/config.toml"
    jsonschema.validate(tomllib.loads(path.read_text()), schema("config"))
    config = parse_config(path.read_bytes(), "compile-gate.toml")
    assert config.commands[0].run == ("python", "train.py") and config.rules.collectives.max == 100


def test_the_files_of_version_2_open_whole_and_need_no_plugin(project):
    folder = SAMPLES / "v2"
    jsonschema.validate(tomllib.loads((folder / "config.toml").read_text()), schema("config"))
    config = parse_config((folder / "config.toml").read_bytes(), "compile-gate.toml")
    assert config.plugins == ("required_kernels",) and config.commands[0].ready == "listening"
    stored = json.loads((folder / "results.json").read_text())
    jsonschema.validate(stored, schema("results"))
    del stored["schema_version"]
    assert within(stored, json.loads(dump_results(read_results(folder / "results.json"))))
    project.write("compile-gate.toml", (folder / "config.toml").read_text())
    assert project.gate("report", folder / "results.json", "--html=a", "--markdown=b", "--csv=c", "--junit=d").code == 1
    assert all("required_kernels" in (project.root / name).read_text() for name in "abcd")
    project.gate("refresh", "--from", folder / "results.json")
    assert b"required_kernels" in project.baselines()["baselines/cpu-x86_64/s/exported.json"]


def test_the_results_of_fix_and_of_tuning_keep_their_fields():
    repairs = json.loads((SAMPLES / "v2/fix.json").read_text())
    del repairs["schema_version"]
    assert repairs["repairs"] and within(
        repairs, adapter(FixResults).dump_python(adapter(FixResults).validate_python(repairs), mode="json")
    )
    tuned = json.loads((SAMPLES / "v2/results-tuned.json").read_text())
    del tuned["schema_version"]
    assert tuned["cases"][0]["tuning"] and within(
        tuned, json.loads(dump_results(read_results(SAMPLES / "v2/results-tuned.json")))
    )


def test_results_with_only_the_contracts_fields_are_reported(project):
    finding = {"check": "graph_breaks", "severity": "fail", "message": "m", "location": {"file": "a.py", "line": 8}}
    case = {"id": "s/f", "runner": "cpu", "verdict": "fail", "findings": [finding]}
    project.write("r.json", json.dumps({"schema_version": 1, "verdict": "fail", "cases": [case]}))
    run = project.gate("report", "r.json", "--html=a", "--markdown=b", "--scorecard=c")
    assert run.code == 1 and "a.py:8" in run.output

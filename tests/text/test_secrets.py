"""No secret reaches anything that the gate prints or writes, and ordinary text stays as it is."""

import html
import json
import textwrap
from urllib.parse import quote

import pytest
from made import case, measurement, results
from support import UNTIMED

from compile_gate.engine.cases.artifacts import copy_masked
from compile_gate.github import job, step
from compile_gate.schema.results import Failure
from compile_gate.schema.results_files import dump_results
from compile_gate.text.masking import mask, mask_arguments, mask_labels, mask_message

TOKEN, OTHER = "madeUp7Qx2Lm9Vt4Rb8Zk1Wc", "0f3a9c71be5d48206e1fa7c39b"
ODD = 'p&ss "wo<rd>"/it\'s\\é-42'
LINES = "-----BEGIN MADE UP-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\nBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj\nab==\n-----END"


def leaks(secret, text):
    return any(secret[start : start + 8] in text for start in range(len(secret) - 7))


def everything_in(folder):
    return "".join(f"{path}\n{path.read_text(errors='replace')}" for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "DB_PASS", "MYSQL_PWD", "OPENAI_KEY"),
        *("HF_TOKEN_READ", "SECRET_KEY_BASE", "githubToken", "GH_PAT", "NPM_AUTH", "SLACK_WEBHOOK_URL"),
    ],
)
def test_the_value_of_a_secret_looking_variable_is_masked(monkeypatch, name):
    monkeypatch.setenv(name, TOKEN + "\n")
    assert mask(f"sent {TOKEN}.") == "sent ***."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_TOKENS", "128000"),
        ("TOKENIZER", "meta-llama/Llama-3.1-8B"),
        ("SSH_AUTH_SOCK", "/tmp/ssh-Xk3jf8Qm2Lp0/agent.12"),
        ("PWD", "/home/me/project"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/robot.json"),
        ("SSH_PRIVATE_KEY", "~/.ssh/id_ed25519"),
        ("HF_TOKEN_PATH", "cache/huggingface/token"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true"),
        ("CACHE_KEY", OTHER),
        ("EOS_TOKEN", "endoftext"),
        ("KEYBOARD", "us-intl-2"),
        ("HF_TOKEN", ""),
    ],
)
def test_a_harmless_variable_changes_nothing(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert mask_message(f"with {name}={value} it ran") == f"with {name}={value} it ran"


@pytest.mark.parametrize("spell", [str, repr, json.dumps, html.escape, quote])
@pytest.mark.parametrize("secret", [ODD, LINES], ids=["odd characters", "several lines"])
def test_an_escaped_secret_is_masked(monkeypatch, secret, spell):
    monkeypatch.setenv("DB_PASSWORD", secret)
    assert mask(spell(secret)).strip("'\"") == "***"


@pytest.mark.parametrize(
    "cut",
    [lambda text: text[:15], lambda text: text[-9:], lambda text: textwrap.fill(text, 11), lambda text: text[5:14]],
    ids=["head", "tail", "wrapped", "middle"],
)
def test_a_piece_of_a_secret_is_masked(monkeypatch, cut):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert not leaks(TOKEN, mask(cut(TOKEN)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:hunter2@host/a", "https://***@host/a"),
        ("postgres://me:p@ss@db:5432/a", "postgres://***@db:5432/a"),
        ("redis://:a/b+c@db", "redis://***@db"),
        (f"git+https://{TOKEN}@host/a.git", "git+https://***@host/a.git"),
        ("`401 for https://me:hunt`", "`401 for https://***`"),
        (f"https://host/a?n=1&X-Amz-Signature={OTHER}&b=2", "https://host/a?n=1&X-Amz-Signature=***&b=2"),
        ("{'Authorization': 'Bearer abc.def.ghi'}", "{'Authorization': 'Bearer ***'}"),
        (f"{{'api_key': '{OTHER}'}}", "{'api_key': '***'}"),
        (f"['fit', '--token', '{TOKEN}']", "['fit', '--token', '***']"),
        (f"login(hf_{TOKEN})", "login(***)"),
    ],
)
def test_credentials_that_no_variable_holds_are_masked_by_their_form(text, expected):
    assert mask(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "ssh://git@host/a.git",
        "http://localhost:8080/models/a@main",
        "tcp://[::1]:29500,me@host",
        'url = f"https://{user}:{password}@{host}"',
        "token = next_token_logits_after_layer12.argmax()",
        "key = self.k_proj(hidden_states)",
        "https://host/a?key=loss&max_tokens=128",
        "hf_hub_download_with_retries(repo)",
    ],
)
def test_ordinary_text_stays(text):
    assert mask_message(text) == text


def test_the_password_in_a_variables_url_is_masked_by_itself(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"https://me:{TOKEN}@host/simple")
    assert mask(f"me, {TOKEN}, host") == "me, ***, host"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("--token|abc123|--steps|2", "--token|***|--steps|2"),
        ("--api-key=a b$c=d", "--api-key=***"),
        ("env|HF_TOKEN=abc123|python", "env|HF_TOKEN=***|python"),
        ("+db.password=a", "+db.password=***"),
        ("--param=token=abc123", "--param=token=***"),
        ("sh|-c|fit --password 'a b' --steps 2", "sh|-c|fit --password '***' --steps 2"),
    ],
)
def test_secret_arguments_are_masked(given, expected):
    assert mask_arguments(given.split("|")) == expected.split("|")


@pytest.mark.parametrize(
    "command",
    [
        "--tokenizer gpt2 --max-tokens 128000 --token cls --pad-token endoftext --token-mixer attention",
        "--key-file id_rsa --private-key keys/a.pem --obs-key observation.images.cam1 --use-auth-token data/train",
        "--token --verbose --password $PASSWORD",
    ],
)
def test_harmless_arguments_stay(command):
    assert mask_arguments(command.split()) == command.split()


def test_labels_that_are_masked_stay_distinct():
    assert list(mask_labels({"https://a:one@host": 1, "https://a:two@host": 2, "cls": 3}).values()) == [1, 2, 3]


def test_a_password_that_is_an_ordinary_word_is_masked_in_logs_and_spoils_no_field(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "error")
    failed = case("s/error", errors=(Failure(phase="eager", message="It raised.", log="login with error"),))
    (stored,) = json.loads(dump_results(results(failed)))["cases"]
    assert (stored["id"], stored["verdict"], stored["errors"][0]["log"]) == ("s/error", "error", "login with ***")


def test_a_trace_stays_json_and_keeps_its_numbers(monkeypatch, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", "1234567890")
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/profile.json").write_text('{"ts": 1234567890.5, "name": "login 1234567890"}')
    copy_masked(tmp_path / "raw", tmp_path / "kept")
    assert json.loads((tmp_path / "kept/profile.json").read_text()) == {"ts": 1234567890.5, "name": "login ***"}


def test_a_binary_artifact_is_kept_whole_unless_it_holds_a_secret(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/a.pt").write_bytes(b"\0\xff" + TOKEN.encode())
    (tmp_path / "raw/b.pt").write_bytes(b"\0\xff\r\n")
    copy_masked(tmp_path / "raw", tmp_path / "kept")
    assert {path.name: path.read_bytes() for path in (tmp_path / "kept").iterdir()} == {"b.pt": b"\0\xff\r\n"}


def test_annotations_summaries_and_outputs_of_a_step_are_masked(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "outputs"))
    step.write_summary(TOKEN)
    step.write_outputs({"problem": OSError(TOKEN)})
    assert not leaks(TOKEN, everything_in(tmp_path) + job.annotation("error", TOKEN, TOKEN))


def test_an_error_message_is_masked(project):
    run = project.gate("report", f"{TOKEN}.json", HF_TOKEN=TOKEN)
    assert "***.json" in run.output


def test_a_job_without_the_variable_masks_the_arguments_in_older_results(project):
    project.write("r.json", dump_results(results(case(), options=("--param", "token=***"))).replace("***", "abc123"))
    project.gate("report", "r.json", "--json=merged.json")
    assert json.loads((project.root / "merged.json").read_text())["options"] == ["--param", "token=***"]


def test_a_refresh_masks_the_secret_in_an_older_baseline(project):
    now = measurement(definition={"command": "python train.py --token '***'"})
    project.write("r.json", dump_results(results(case(now=now))))
    project.gate("refresh", "--from", "r.json")
    before = project.baselines()
    project.edit(*before, "'***'", "abc123")
    project.gate("refresh", "--from", "r.json")
    assert project.baselines() == before


@pytest.mark.slow
def test_a_failing_script_leaks_into_no_output(project):
    project.write(
        "train.py",
        """
        import os, sys
        print(sys.argv[2], os.environ["DB_PASSWORD"])
        raise ConnectionError("x" * 270 + os.environ["HF_TOKEN"])
        """,
    )
    project.write(
        "compile-gate.toml", f'[[commands]]\nname = "t"\nrun = ["python", "train.py", "--api-key", "{OTHER}"]'
    )
    flags = [f"--{name}=out/{name}" for name in ("markdown", "html", "junit", "scorecard", "csv", "artifacts")]
    run = project.gate("check", *UNTIMED, *flags, HF_TOKEN=TOKEN, DB_PASSWORD="hunter2")
    written = everything_in(project.root / "out") + run.output + json.dumps(run.results)
    assert "*** ***" in everything_in(project.root / "out/artifacts")
    assert not leaks(TOKEN, written) and not leaks(OTHER, written) and "hunter2" not in written


@pytest.mark.slow
def test_a_baseline_holds_no_secret_and_still_fits_when_the_secret_changes(project):
    script = "import torch\ntorch.compile(lambda x: x + 1, backend='eager')(torch.ones(2))"
    project.write("train.py", script)
    project.write("compile-gate.toml", f'[[commands]]\nname = "t"\nrun = ["python", "train.py", "--token", "{TOKEN}"]')
    project.suite(
        """
        @case(backend="eager")
        def f(ctx, api_key=""):
            return Workload(lambda x: x + 1, [Call(torch.ones(2))], info={"sent": api_key})
        """
    )
    refreshed = project.gate("refresh", "--only=graph_breaks,baseline", f"--param=api_key={TOKEN}")
    assert len(project.baselines()) == 3  # with the script's region
    assert not leaks(TOKEN, str(project.baselines()) + refreshed.output + json.dumps(refreshed.results))
    project.edit("compile-gate.toml", TOKEN, OTHER)
    checked = project.gate("check", "--only=graph_breaks,baseline", f"--param=api_key={OTHER}")
    assert [found["findings"] for found in checked.results["cases"]] == [[], [], []]


def test_the_traces_and_the_script_of_a_wrong_value_hold_no_secret(project):
    project.suite(
        """
        def wrong(graph, inputs):
            return lambda *args: [output + 1 for output in graph(*args)]

        def step(x):
            return x.sin() * len(os.environ["HF_TOKEN"])

        @case(backend=wrong)
        def f(ctx):
            return Workload(step, [Call(torch.ones(2))])
        """
    )
    run = project.gate("check", "--only=numerics", "--artifacts=out", HF_TOKEN=TOKEN)
    assert run.failed("f") == {"numerics"}
    assert "***" in everything_in(next(project.root.glob("out/*/s/f/compile-trace")))
    assert not leaks(TOKEN, everything_in(project.root / "out"))


def test_an_id_holds_no_secret(project):
    project.suite(
        """
        @case(params={"data": ["https://me:hunter2@host/a"]})
        def f(ctx, data, api_key=""):
            ctx.skip("only its id counts")
        """
    )
    run = project.gate("check", "--only=baseline", f"--param=api_key={TOKEN}", f"--param=api_key={OTHER}")
    ids = {found["id"] for found in run.results["cases"]}
    assert ids == {"s/f[data=https://***@host/a,api_key=***]", "s/f[data=https://***@host/a,api_key=***2]"}

"""`history`, from commits of baselines and from results files."""

import csv
import dataclasses
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from made import GPU, case, measurement, results, scaled, timing

from compile_gate.engine import history
from compile_gate.engine.options import Options
from compile_gate.schema.baselines import Baseline, Store
from compile_gate.schema.results_files import dump_results
from compile_gate.verdict.accept import accepted

HOSTILE = '<script>alert(1)</script> ::error::"x"'


def record(project, subject, name="s/f", factor=1.0, torch="2.11.0"):
    now = measurement(timing=timing(scaled(factor)), environment=dataclasses.replace(GPU, torch=torch))
    facts = accepted(case(now=now), None)
    Store(project.root / "baselines").write(Baseline(**vars(facts), id=name, runner="cuda-gpu"))
    project.commit()
    project.git("commit", "-q", "--amend", "--allow-empty", "-m", subject)
    return project.git("rev-parse", "HEAD")


def steps(project, *arguments):
    run = project.gate("history", "--csv", "h.csv", *arguments)
    assert run.code == 0, run.output
    with (project.root / "h.csv").open(newline="") as file:
        return run, [row for row in csv.DictReader(file) if row["figure"] == "latency"]


def test_small_steps_that_add_up_are_creep_and_one_large_step_is_not(project):
    record(project, "first", "s/jumps")
    commits = [record(project, f"step {number}", "s/creeps", 1.04**number) for number in range(6)]
    jump = record(project, "a new backbone", "s/jumps", 1.5, torch="2.12.0")
    run, rows = steps(project)
    assert f"creep: +22% in 5 steps since {commits[0][:8]}" in run.output
    assert f"+50% in {jump[:8]} a new backbone (torch 2.12.0)" in run.output and run.output.count("creep:") == 1
    assert [row["commit"] for row in rows if row["case"] == "s/creeps"] == commits
    assert {row["case"] for row in steps(project, "-k", "jumps")[1]} == {"s/jumps"}


def test_a_merge_is_the_commit_behind_what_it_brought_in(project):
    first = record(project, "first")
    project.git("switch", "-qc", "side")
    record(project, "on the side", factor=2)
    project.git("switch", "-q", "main")
    project.git("merge", "-q", "--no-ff", "-m", "merge", "side")
    assert [row["commit"] for row in steps(project)[1]] == [first, project.git("rev-parse", "HEAD")]


def test_results_take_their_commits_place_and_need_no_repository(project):
    def write(commit):
        project.write(
            "results.json", dump_results(results(case(now=measurement(timing=timing(scaled(3)))), commit=commit))
        )

    write("a" * 40)
    assert [row["from"] for row in steps(project, "results.json")[1]] == ["results"]
    first, _ = record(project, "first"), record(project, "second", factor=2)
    write(first)
    assert [round(float(row["value"])) for row in steps(project, "results.json")[1]] == [1000, 3000, 2000]


def test_a_damaged_baseline_is_said_and_the_rest_is_shown(project):
    record(project, "first")
    project.write("baselines/cuda-gpu/s/f.json", "<<<<<<< HEAD")
    project.commit()
    record(project, "mended", factor=2)
    file = project.root / "baselines/cuda-gpu/s/f.json"
    file.write_text(file.read_text(), encoding="utf-16")
    project.commit()
    run, rows = steps(project)
    assert len(rows) == 2 and "Left out, since damaged or from a later release: 1 baseline." in run.output


@pytest.mark.parametrize(("committed", "words"), [(False, "No baseline in"), (True, "leave no case")])
def test_nothing_to_show_is_a_usage_error(project, committed, words):
    if committed:
        record(project, "first")
    run = project.gate("history", "-k", "absent")
    assert run.code == 2 and words in run.output


def test_names_and_subjects_stay_text(project):
    record(project, "first", f"s/{HOSTILE}")
    record(project, f"={HOSTILE}", f"s/{HOSTILE}", 2, torch=HOSTILE)
    run, rows = steps(project, "--html", "h.html")
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed((project.root / "h.html").read_text())
    assert "svg" in tags and "script" not in tags and rows[1]["subject"].startswith("'=")
    assert not any(line.lstrip().startswith("::") for line in run.output.splitlines())


def test_several_processes_read_what_one_does(project, monkeypatch):
    for number in range(6):
        record(project, "step", f"s/case{number % 3}", 1 + number)
    arguments = project.root, Options(), Store(project.root / "baselines"), []
    alone = history.read_history(*arguments)
    monkeypatch.setattr(history, "_BLOBS_FOR_A_PROCESS", 1)
    assert history.read_history(*arguments) == alone and len(alone.trends[0].points) == 1


def test_it_needs_no_torch(project):
    record(project, "first")
    program = (
        "import sys; sys.modules['torch'] = sys.modules['fcntl'] = None; from compile_gate.cli.app import main; main()"
    )
    assert subprocess.run([sys.executable, "-c", program, "history"], cwd=project.root).returncode == 0

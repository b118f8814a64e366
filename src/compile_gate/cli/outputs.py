"""The commands that only render: `report` and `history`. They start no worker."""

import os
from collections.abc import Sequence
from pathlib import Path

from compile_gate.config.project import find_project
from compile_gate.engine.history import read_history
from compile_gate.engine.options import Options
from compile_gate.github.event import WorkflowEvent
from compile_gate.github.publishing import post_comment, setting_on_github
from compile_gate.report import markdown, plain, terminal, trends
from compile_gate.report.files import Files, write_file
from compile_gate.report.markdown import Setting
from compile_gate.schema.results import Results
from compile_gate.schema.results_files import merge, read_all, requiring_a_case


def show(results: Results, files: Files, setting: Setting) -> None:
    """Write the output files, and print the report even if that fails."""
    try:
        files.write(results, setting)
    finally:
        if files.json:
            setting = Setting(sources=(str(files.json),))
        accept_command = setting.accept(results).replace("\n", " ")
        terminal.write(plain.report_lines(results, accept_command))


def history(options: Options, paths: Sequence[Path], files: Files) -> int:
    """Run `compile-gate history`, and return its exit code."""
    project = find_project(Path.cwd())
    store = options.store(project)
    runs = read_all(paths) if paths else []
    found = read_history(project.root, options, store, runs)
    try:
        write_file(files.html, lambda: trends.render_html(found))
        write_file(files.csv, lambda: trends.render_csv(found))
    finally:
        terminal.write(trends.lines(found))
    return 0


def report(paths: Sequence[Path], files: Files, comment: bool, name: str) -> int:
    """Run `compile-gate report`, and return its exit code."""
    results = requiring_a_case(merge(read_all(paths)))
    event = WorkflowEvent.read(os.environ)
    if event:
        setting = setting_on_github(event, name, results)
    else:
        sources = tuple(map(str, paths))
        setting = Setting(name, sources=sources)
    show(results, files, setting)
    if comment:
        post_comment(markdown.render(results, setting), event, name)
    return results.exit_code

"""Count the public reports of silent wrong results that `variations` finds, by default and with `deep`.

    python benchmarks/reports/hidden_faults.py [NAME...]

A report counts only if plain torch, as installed, is right on its declared call and wrong on the further ones.
"""

import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from reported import REPORTS
from torch.utils._pytree import tree_leaves

from compile_gate import Do

FOLDER = Path(__file__).parent


def _is_close(got: torch.Tensor, want: torch.Tensor) -> bool:
    return got.shape == want.shape and torch.allclose(got, want, rtol=1e-3, atol=1e-3, equal_nan=True)


def _count_right_steps(name: str, right: Any) -> None:
    """Run a report's steps in plain torch, and count in `right.value` the calls that agree with eager."""
    torch.manual_seed(0)
    report = REPORTS[name]()
    compiled = torch.compile(report.function, **report.settings)
    for step in (report.declared, *report.revealing):
        if isinstance(step, Do):
            step.action()
            continue
        with torch.no_grad():
            got, want = compiled(*step), report.function(*step)
        if not all(map(_is_close, tree_leaves(got), tree_leaves(want))):
            sys.exit(1)
        right.value += 1


def is_hidden(name: str) -> bool:
    """Whether only the further calls are wrong. They run in a child, since a wrong kernel may end its process."""
    forks = multiprocessing.get_context("fork")
    right = forks.Value("i", 0)
    child = forks.Process(target=_count_right_steps, args=(name, right))
    child.start()
    child.join()
    if not child.exitcode:
        print(f"{name}: this torch is right", flush=True)
    elif not right.value:
        print(f"{name}: the declared call shows it", flush=True)
    return bool(child.exitcode and right.value)


def found_by_the_gate(names: list[str], *, deep: bool) -> dict[str, str]:
    """Return the subject of the first wrong variation of each report that has one."""
    with tempfile.TemporaryDirectory() as project:
        for file in ("reported.py", "gate_reports.py"):
            shutil.copy(FOLDER / file, project)
        Path(project, "compile-gate.toml").write_text(f"[rules]\nvariations = {{ deep = {str(deep).lower()} }}")
        command = [sys.executable, "-m", "compile_gate", "refresh", "--only", "numerics,variations", "--json", "r.json"]
        command += [word for name in names for word in ("-k", f"*name={name}]")]
        subprocess.run([*command, "--jobs", "1"], cwd=project, stdout=subprocess.DEVNULL, check=False)
        cases = json.loads(Path(project, "r.json").read_text())["cases"]
    found = {}
    for case in cases:
        subjects = [finding["subject"] for finding in case["findings"] if finding["kind"] == "wrong_variation"]
        if subjects:
            found[case["id"].rpartition("=")[2].rstrip("]")] = subjects[0]
    return found


def main() -> None:
    names = [name for name in sys.argv[1:] or REPORTS if is_hidden(name)]
    if not names:
        return
    by_default = found_by_the_gate(names, deep=False)
    missed = [name for name in names if name not in by_default]
    with_deep = by_default | (found_by_the_gate(missed, deep=True) if missed else {})
    print("\n| Report | By default | With `deep` |\n|---|---|---|")
    for name in names:
        print(f"| {name} | {by_default.get(name, '')} | {with_deep.get(name, '')} |")
    print(
        f"\ntorch {torch.__version__}: of {len(names)}, {len(by_default)} by default and {len(with_deep)} with `deep`"
    )


if __name__ == "__main__":
    main()

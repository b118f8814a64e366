"""Starts the gate in the job's own Python, without changing that environment.

What the gate needs and the job lacks goes into a temporary folder, which only this process imports from. Workers
need nothing but torch, and see the job's packages as they are.
"""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
FOR_FIX = "libcst>=1.8"


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def lacking(lines: list[str]) -> list[str]:
    found = []
    for line in lines:
        requirement, _, only_before_3_11 = line.partition(";")
        name, _, least = requirement.partition(">=")
        if only_before_3_11 and sys.version_info >= (3, 11):
            continue
        try:
            if numbers(importlib.metadata.version(name)) < numbers(least):
                found.append(requirement)
        except importlib.metadata.PackageNotFoundError:
            found.append(requirement)
    return found


def install(requirements: list[str], site: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        python = sys.executable
        if not importlib.util.find_spec("pip"):
            subprocess.run([python, "-m", "venv", f"{folder}/venv"], cwd=folder, check=True)
            python = f"{folder}/venv/bin/python"
        quiet = ["--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
        subprocess.run(
            [python, "-m", "pip", "install", *quiet, "--upgrade", "--target", site, *requirements],
            cwd=folder,
            check=True,
        )


def main() -> None:
    if numbers(sys.version)[:2] < (3, 10):
        sys.exit("::error::compile-gate needs Python 3.10 or later. Name one with the input `python`.")
    sys.dont_write_bytecode = True
    if sys.argv[1] == "fetch":
        sys.path.insert(0, str(HERE.parent / "src"))
        from compile_gate.github import action_fetch

        return action_fetch.main()
    site = Path(os.environ["RUNNER_TEMP"], f"compile-gate-site-{sys.implementation.cache_tag}")
    sys.path[:1] = [str(HERE.parent / "src"), str(site)]
    if requirements := lacking((HERE / "requirements.txt").read_text().splitlines()):
        try:
            install(requirements, site)
        except subprocess.CalledProcessError:
            print(f"::error::compile-gate could not fetch {', '.join(requirements)}. Install them on the runner.")
            sys.exit(3)
    if os.environ.get("INPUT_FIX", "").strip().lower() not in ("", "false") and lacking([FOR_FIX]):
        with contextlib.suppress(subprocess.CalledProcessError):  # the check goes on, and `fix` says what it lacks
            install([FOR_FIX], site)
    importlib.invalidate_caches()
    from compile_gate.cli.app import app
    from compile_gate.github import action

    action.main(sys.argv[1], functools.partial(app, prog_name="compile-gate", standalone_mode=False))


if __name__ == "__main__":
    main()

"""The command `fix`: checks its flags, runs it, and hands the patch over."""

import dataclasses
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from compile_gate.checks.registry import CHECKS
from compile_gate.checks.shared.check import Group
from compile_gate.config.project import Project
from compile_gate.engine.fixing.patches import Patch
from compile_gate.engine.options import Options
from compile_gate.engine.workers.process import Cancelled
from compile_gate.errors import GateError, UsageError
from compile_gate.report import repairs as repairs_report
from compile_gate.report import terminal
from compile_gate.report.files import write_file, write_results
from compile_gate.report.text import command
from compile_gate.schema.files import adapter, dump_json
from compile_gate.schema.fix_results import FixResults
from compile_gate.schema.results_files import merge, read_all
from compile_gate.text.masking import mask_file
from compile_gate.verdict import repairs

_NEEDED_CHECKS = {"graph_breaks", "recompiles", "fallback"} | {
    name for name, check in CHECKS.items() if check.group is Group.RIGHT
}


@dataclass(frozen=True)
class FixOutputs:
    """Where the outcome goes. `results` is the file of an earlier `check`, which gets the repairs of its findings."""

    patch: Path | None
    json: Path | None
    results: Path | None
    write: bool

    def __post_init__(self) -> None:
        """Reject a path that cannot be written now, and not after the run."""
        given = [path for path in (self.patch, self.json, self.results) if path]
        if len({path.resolve() for path in given}) < len(given):
            raise UsageError("--patch, --json and --from need different files.")
        for flag, path in (("--patch", self.patch), ("--json", self.json)):
            if path and (path.is_dir() or not os.access(path if path.exists() else path.absolute().parent, os.W_OK)):
                raise UsageError(f"{flag} {path}: no file can be written there.")
            if path and path.suffix == ".py":
                raise UsageError(f"{flag} {path}: that would overwrite source code. `--write` applies the patch.")
        if self.results and self.results.is_dir():
            raise UsageError(f"--from {self.results}: give one results file, and not a folder.")


def _without_secrets(patch: Patch) -> bytes | None:
    """Return the diff, with fewer unchanged lines if those hold a secret. Return None if it still holds one."""
    for context in (3, 1):
        diff = patch.diff(context)
        if mask_file(diff) == diff:
            return diff
    return None


def _write_json(outputs: FixOutputs, results: FixResults) -> None:
    write_file(outputs.json, lambda: dump_json(adapter(FixResults).dump_python(results, mode="json")))


def _hand_over(patch: Patch, outputs: FixOutputs) -> list[str]:
    """Write the patch where the flags say, and return the lines that tell the user."""
    lines = []
    if outputs.patch:
        diff = _without_secrets(patch)
        try:
            outputs.patch.write_bytes(diff or b"")
        except OSError as error:
            raise GateError(f"{outputs.patch}: cannot be written: {error.strerror}.") from None
        if diff is None:
            lines.append(f"{outputs.patch} is left empty, since the patch would hold a secret. `--write` applies it.")
        elif diff and not outputs.write:
            elsewhere = [] if patch.top == Path.cwd().resolve() else ["-C", str(patch.top)]
            name = outputs.patch.absolute() if elsewhere else outputs.patch
            lines.append(f"Apply the patch with: {command('git', *elsewhere, 'apply', str(name))}")
    if patch.new and outputs.write:
        patch.write()
        lines.append(f"Changed {', '.join(os.path.relpath(path) for path in patch.new)}.")
    elif patch.new and not outputs.patch:
        lines.append("No file was changed. `--write` applies the repairs, and `--patch FILE` saves them.")
    return lines


def fix(project: Project, options: Options, outputs: FixOutputs, budget_s: float) -> int:
    """Run `compile-gate fix`, and return its exit code."""
    missing = sorted(_NEEDED_CHECKS - options.checks)
    if missing:
        raise UsageError(f"`fix` verifies a patch with {', '.join(missing)}, so --skip cannot leave that out.")
    if not importlib.util.find_spec("libcst"):
        raise UsageError("`fix` rewrites code with libcst. Install it with: pip install 'compile-gate[fix]'")
    from compile_gate.engine.fixing import run

    earlier = merge(read_all([outputs.results]), whole=False) if outputs.results else None
    if earlier:
        case_ids = repairs.cases_to_repair(earlier)
        if not case_ids:
            terminal.write([f"Nothing that `fix` repairs has failed in {outputs.results}."])
            _write_json(outputs, FixResults())
            write_file(outputs.patch, lambda: "")
            return 0
        options = dataclasses.replace(options, patterns=options.patterns or tuple(case_ids))
    try:
        with terminal.TerminalProgress() as progress:
            results, patch = run.fix(project, options, progress, budget_s, earlier)
    except Cancelled:
        raise GateError("The run was stopped.") from None
    terminal.write(repairs_report.lines(results))
    _write_json(outputs, results)
    if results.stopped:  # whoever pressed Ctrl-C expects no file of theirs to change
        outputs = dataclasses.replace(outputs, write=False, patch=outputs.patch if patch.new else None)
    if earlier and results.repairs:
        write_results(outputs.results, repairs.with_repairs(earlier, results.repairs))
    closing_lines = _hand_over(patch, outputs)
    if closing_lines:
        terminal.write(closing_lines)
    return 3 if results.errors else 0

"""The command line: its commands and their flags."""

import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from compile_gate.errors import GateError, UsageError
from compile_gate.schema.versions import VERSION
from compile_gate.system import debug_log
from compile_gate.system.platforms import require_posix
from compile_gate.text.masking import remember_arguments

# Imports make many objects and no garbage. At Python's default of 700, collecting takes a tenth of the start.
_ALLOCATIONS_PER_COLLECTION = 50_000

app = typer.Typer(
    help="The CI gate for torch.compile: is this code still right, still compiled and still fast?",
    epilog="Exit codes: 0 passed, 1 a check failed, 2 wrong usage or input, 3 something could not be measured.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(flag: str, metavar: str | None, text: str) -> object:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


Paths = Annotated[list[Path] | None, typer.Argument(help="Suite files, or folders of them.", show_default=False)]
Patterns = Annotated[
    list[str] | None,
    _option("-k", "PATTERN", "Only the case with this id, or else those whose ids contain it. * matches any text."),
]
Params = Annotated[list[str] | None, _option("--param", "NAME=VALUE", "Set an argument of the @case functions.")]
Device = Annotated[
    str, _option("--device", "DEVICE", "auto (the default), cpu, cuda, cuda:N, or all for every GPU of one model.")
]
Runner = Annotated[
    str | None,
    _option(
        "--runner",
        "KEY",
        "The name that this machine's baselines are kept under. By default it comes from the hardware.",
    ),
]
Baselines = Annotated[Path | None, _option("--baselines", "DIR", "The folder that holds the baselines of all runners.")]
Only = Annotated[list[str] | None, _option("--only", "A,B", "Run only these checks.")]
Skip = Annotated[list[str] | None, _option("--skip", "A,B", "Leave these checks out.")]
ShardOf = Annotated[
    str | None, _option("--shard", "I/N", "Run the I-th of N parts of the cases, or `auto` in a job array.")
]
Base = Annotated[
    str | None,
    _option(
        "--base",
        "REF",
        "The revision that the change starts from. It is timed too when a case looks slower, "
        "and its baselines and rules are compared with yours.",
    ),
]
Cold = Annotated[bool, _option("--cold", None, "Compile with empty caches.")]
Deep = Annotated[bool, _option("--deep", None, "Also try the variations that need a new compile.")]
Jobs = Annotated[int | None, typer.Option("--jobs", min=1, metavar="N", help="How many cases compile at once.")]
Calls = Annotated[
    int | None,
    typer.Option("--calls", min=1, metavar="N", help="End a script once a compiled callable has been called N times."),
]
Json = Annotated[Path | None, _option("--json", "FILE", "Write the results.")]
Markdown = Annotated[Path | None, _option("--markdown", "FILE", "Write the comment.")]
Html = Annotated[Path | None, _option("--html", "FILE", "Write a self-contained page.")]
Junit = Annotated[Path | None, _option("--junit", "FILE", "Write JUnit XML.")]
Scorecard = Annotated[Path | None, _option("--scorecard", "FILE", "Write the scorecard as markdown.")]
Csv = Annotated[Path | None, _option("--csv", "FILE", "Write the scorecard as CSV.")]


def _start_debug_log(asked: bool) -> None:
    if asked:
        from compile_gate.report.terminal import DebugHandler

        debug_log.start(DebugHandler())


Debug = Annotated[
    bool,
    typer.Option("--debug", callback=_start_debug_log, help="Log the gate's steps, and the errors that it ignores."),
]


def _version(asked: bool) -> None:
    if asked:
        print(f"compile-gate {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


class _CommandAfterDashes(TyperCommand):
    """A typer command that takes the words after `--` as a command to run, unless they all name suites."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            dashes = args.index("--")
            words = args[dashes + 1 :]
            paths = [Path(word) for word in words if word]
            are_suites = all(path.is_dir() or path.match("gate_*.py") or path.match("*.toml") for path in paths)
            if not are_suites:
                ctx.meta["command"] = tuple(words)
                args = args[:dashes]
        return super().parse_args(ctx, args)


@app.command(cls=_CommandAfterDashes)
def check(
    context: typer.Context,
    paths: Paths = None,
    patterns: Patterns = None,
    params: Params = None,
    device: Device = "auto",
    runner: Runner = None,
    baselines: Baselines = None,
    only: Only = None,
    skip: Skip = None,
    shard: ShardOf = None,
    against: Annotated[str | None, _option("--against", "REF", "Compare with a git revision, measured now.")] = None,
    base: Base = None,
    changed: Annotated[bool, _option("--changed", None, "Reuse the results that no change can have touched.")] = False,
    cold: Cold = False,
    deep: Deep = False,
    jobs: Jobs = None,
    calls: Calls = None,
    artifacts: Annotated[Path | None, _option("--artifacts", "DIR", "Keep logs and traces of failures here.")] = None,
    json: Json = None,
    markdown: Markdown = None,
    html: Html = None,
    junit: Junit = None,
    scorecard: Scorecard = None,
    csv: Csv = None,
    debug: Debug = False,
) -> None:
    """Measure the cases and compare them with their baselines. `--against main -- python train.py` needs no file."""
    require_posix("check")
    from compile_gate.cli import commands
    from compile_gate.engine.options import Options
    from compile_gate.report.files import Files

    files = Files(json, markdown, html, junit, scorecard, csv)
    files.remove_older()
    options = Options.parse(
        paths, patterns, params, only, skip, shard,
        device=device, runner=runner, baselines=baselines, against=against, base=base,
        changed=changed, cold=cold, jobs=jobs, calls=calls, artifacts=artifacts, deep=deep,
        command=context.meta.get("command", ()),
    )  # fmt: skip
    raise typer.Exit(commands.check(options, files))


@app.command()
def refresh(
    paths: Paths = None,
    sources: Annotated[
        list[Path] | None, _option("--from", "RESULTS", "Write the baselines from results files, without measuring.")
    ] = None,
    prune: Annotated[bool, _option("--prune", None, "Remove the baselines of cases that are gone.")] = False,
    patterns: Patterns = None,
    params: Params = None,
    device: Device = "auto",
    runner: Runner = None,
    baselines: Baselines = None,
    only: Only = None,
    skip: Skip = None,
    shard: ShardOf = None,
    changed: Annotated[bool, _option("--changed", None, "Go on where an earlier refresh stopped.")] = False,
    cold: Cold = False,
    deep: Deep = False,
    jobs: Jobs = None,
    calls: Calls = None,
    json: Json = None,
    markdown: Markdown = None,
    html: Html = None,
    junit: Junit = None,
    scorecard: Scorecard = None,
    csv: Csv = None,
    debug: Debug = False,
) -> None:
    """Measure the cases and write their baselines."""
    from compile_gate.cli import accepting
    from compile_gate.engine.options import Options
    from compile_gate.report.files import Files

    files = Files(json, markdown, html, junit, scorecard, csv)
    if not sources:  # with `--from`, an output file may also be a source, so it must not be removed
        require_posix("refresh")
        files.remove_older()
    options = Options.parse(
        paths, patterns, params, only, skip, shard,
        device=device, runner=runner, baselines=baselines, changed=changed, cold=cold, jobs=jobs, calls=calls,
        deep=deep, refreshing=True,
    )  # fmt: skip
    if sources:
        raise typer.Exit(accepting.from_files(options, files, sources, prune))
    from compile_gate.cli import commands

    raise typer.Exit(commands.refresh(options, files, prune))


@app.command()
def report(
    results: Annotated[list[Path], typer.Argument(help="Results files, or folders of them.", show_default=False)],
    comment: Annotated[bool, _option("--comment", None, "Post to the pull request, from GITHUB_* variables.")] = False,
    name: Annotated[str, _option("--name", "NAME", "Tells several gates on one pull request apart.")] = "",
    json: Json = None,
    markdown: Markdown = None,
    html: Html = None,
    junit: Junit = None,
    scorecard: Scorecard = None,
    csv: Csv = None,
) -> None:
    """Merge results, render them, and exit with their verdict."""
    from compile_gate.cli import outputs
    from compile_gate.report.files import Files

    files = Files(json, markdown, html, junit, scorecard, csv)
    raise typer.Exit(outputs.report(results, files, comment, name))


@app.command(cls=_CommandAfterDashes)
def explain(
    context: typer.Context,
    paths: Paths = None,
    patterns: Patterns = None,
    params: Params = None,
    device: Device = "auto",
    only: Only = None,
    skip: Skip = None,
    cold: Cold = False,
    jobs: Jobs = None,
    calls: Calls = None,
    tune: Annotated[bool, _option("--tune", None, "Try ways to compile each case, and rank them.")] = False,
    budget: Annotated[str | None, _option("--budget", "TIME", "How long --tune may take, by default 10min.")] = None,
    json: Json = None,
    markdown: Annotated[Path | None, _option("--markdown", "FILE", "Write it as markdown.")] = None,
    html: Html = None,
    debug: Debug = False,
) -> None:
    """Say what to fix first. No baseline is needed, and with `-- python train.py` no suite either."""
    require_posix("explain")
    from compile_gate.cli import commands
    from compile_gate.engine.options import Options
    from compile_gate.report.files import Files

    if budget and not tune:
        raise UsageError("--budget limits --tune. Add that, or leave it out.")
    if tune and "command" in context.meta:
        raise UsageError("--tune needs a suite. Declare the script's model as a case.")
    tuning_s = commands.budget_seconds(budget or "10min") if tune else None
    files = Files(json, markdown, html)
    files.remove_older()
    options = Options.parse(
        paths, patterns, params, only, [*(skip or []), "baseline"], None,
        device=device, cold=cold, jobs=jobs, calls=calls, explaining=True, command=context.meta.get("command", ()),
    )  # fmt: skip
    raise typer.Exit(commands.explain(options, files, tuning_s))


@app.command(cls=_CommandAfterDashes)
def fix(
    context: typer.Context,
    paths: Paths = None,
    patterns: Patterns = None,
    params: Params = None,
    device: Device = "auto",
    runner: Annotated[str | None, _option("--runner", "KEY", "The runner whose rules apply.")] = None,
    patch: Annotated[Path | None, _option("--patch", "FILE", "Write the verified repairs, for `git apply`.")] = None,
    write: Annotated[bool, _option("--write", None, "Apply the verified repairs to the working tree.")] = False,
    source: Annotated[
        Path | None, _option("--from", "RESULTS", "Repair only what failed in this file, and add the repairs to it.")
    ] = None,
    budget: Annotated[str, _option("--budget", "TIME", "Stop after this long, by default 30min.")] = "30min",
    skip: Annotated[list[str] | None, _option("--skip", "A,B", "Leave these checks of cost out.")] = None,
    calls: Calls = None,
    json: Annotated[Path | None, _option("--json", "FILE", "Write the repairs, and what was declined.")] = None,
    debug: Debug = False,
) -> None:
    """Try repairs on a copy, and give those that are verified as a patch. `-- python train.py` needs no file."""
    require_posix("fix")
    from compile_gate.cli import commands, fixing
    from compile_gate.engine.options import Options

    outputs = fixing.FixOutputs(patch, json, source, write)
    options = Options.parse(
        paths, patterns, params, None, skip, None,
        device=device, runner=runner, calls=calls, explaining=True, command=context.meta.get("command", ()),
    )  # fmt: skip
    raise typer.Exit(fixing.fix(commands.project_of(options), options, outputs, commands.budget_seconds(budget)))


@app.command()
def bisect(
    good: Annotated[str, typer.Argument(help="A revision in which the case was fine.", show_default=False)],
    bad: Annotated[str, typer.Argument(help="A later one in which it is worse.")] = "HEAD",
    patterns: Patterns = None,
    params: Params = None,
    device: Device = "auto",
    runner: Runner = None,
    only: Only = None,
    skip: Skip = None,
    debug: Debug = False,
) -> None:
    """Find the first commit in which a case is worse than in GOOD."""
    require_posix("bisect")
    from compile_gate.cli import commands
    from compile_gate.engine.options import Options

    options = Options.parse(None, patterns, params, only, skip, None, device=device, runner=runner)
    raise typer.Exit(commands.bisect(options, good, bad))


@app.command()
def history(
    results: Annotated[list[Path] | None, typer.Argument(help="Results files to add.", show_default=False)] = None,
    patterns: Patterns = None,
    runner: Annotated[str | None, _option("--runner", "KEY", "Only the baselines of this runner.")] = None,
    baselines: Baselines = None,
    html: Html = None,
    csv: Annotated[Path | None, _option("--csv", "FILE", "Write every step as CSV.")] = None,
) -> None:
    """Show each figure over time, from the baselines in git."""
    from compile_gate.cli import outputs
    from compile_gate.engine.options import Options
    from compile_gate.report.files import Files

    options = Options(patterns=tuple(patterns or ()), runner=runner, baselines=baselines)
    raise typer.Exit(outputs.history(options, results or [], Files(html=html, csv=csv)))


@app.command("list")
def list_cases(
    paths: Paths = None,
    patterns: Patterns = None,
    params: Params = None,
    device: Device = "auto",
    runner: Runner = None,
    baselines: Baselines = None,
    shard: ShardOf = None,
    debug: Debug = False,
) -> None:
    """Show the cases, and the rules that differ from the defaults."""
    require_posix("list")
    from compile_gate.cli import commands
    from compile_gate.engine.options import Options

    options = Options.parse(
        paths, patterns, params, None, None, shard, device=device, runner=runner, baselines=baselines
    )
    raise typer.Exit(commands.list_cases(options))


@app.command()
def doctor(device: Device = "auto", jobs: Jobs = None, debug: Debug = False) -> None:
    """Test the device and the compilers, and that the gate finds known faults with the installed torch."""
    require_posix("doctor")
    from compile_gate.cli import commands
    from compile_gate.engine.options import Options

    raise typer.Exit(commands.doctor(Options(device=device, jobs=jobs)))


@app.command()
def init() -> None:
    """Write a config, a workflow and perhaps a suite, and say what would run. Nothing is overwritten."""
    from compile_gate.cli import starter

    starter.write(Path.cwd())


def main() -> None:
    """Run the command line, and turn errors into messages and exit codes."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)  # so that Python does not collect everything just before it exits
    remember_arguments(sys.argv[1:])
    try:
        app(prog_name="compile-gate")
    except GateError as error:
        from compile_gate.report.terminal import write

        write([f"error: {error}"], sys.stderr)
        sys.exit(error.exit_code)
    except Exception:  # Python's own exit code would be 1, which says that a check failed
        import traceback

        from compile_gate.report.terminal import write

        write([traceback.format_exc()], sys.stderr)
        sys.exit(3)

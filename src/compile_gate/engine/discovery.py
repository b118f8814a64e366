"""From suite files to the cases of a run. Everything that can be wrong with them is found here, before any is built."""

import importlib.metadata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement

from compile_gate.config.project import find_case_files
from compile_gate.engine.parallel import in_parallel
from compile_gate.engine.reuse.result_cache import ResultCache
from compile_gate.engine.workers.process import WorkerError
from compile_gate.engine.workspace import Workspace
from compile_gate.errors import UsageError
from compile_gate.schema.cases import MAX_CASES, CaseSpec, pick
from compile_gate.schema.protocol import Load, Loaded, Machine
from compile_gate.schema.results import Failure, Finding
from compile_gate.schema.trees import Tree
from compile_gate.text.wording import suggest


@dataclass(frozen=True)
class Catalogue:
    """`whole`: these are all the cases that the project has. `selected`: after `-k`. `mine`: after `--shard`."""

    loads: dict[str, Load]  # by suite file
    cases: dict[str, CaseSpec]
    selected: list[str]
    mine: list[str]
    errors: tuple[Failure, ...]
    whole: bool
    findings: tuple[Finding, ...]


def elsewhere(spec: CaseSpec, machine: Machine) -> str | None:
    """Why the case's `devices` keep it from running here."""
    return None if machine.device.partition(":")[0] in spec.devices else f"it runs on {' and '.join(spec.devices)} only"


def unmet(spec: CaseSpec) -> str | None:
    """Why the case's `requires` keep it from running here."""
    for text in spec.requires:
        try:
            requirement = Requirement(text)
            version = importlib.metadata.version(requirement.name)
        except InvalidRequirement:
            raise UsageError(f'{spec.location}: requires: {text!r} is no requirement, such as "torch>=2.11".') from None
        except importlib.metadata.PackageNotFoundError:
            return f"it requires {text}, which is not installed"
        if not requirement.specifier.contains(version, prereleases=True):
            return f"it requires {text}, and {version} is installed"
    return None


def _load(load: Callable[[Load], Loaded], request: Load) -> Loaded | Failure:
    try:
        return load(request)
    except WorkerError as error:
        if error.refusal.location is None and error.kind in ("error", "resources"):
            return error.failure  # it crashed or hung, and the other suites can still run
        place = error.refusal.location or request.suite_file
        hint = "" if error.kind == "declaration" else f"{request.suite_file} cannot be imported: "
        raise UsageError(f"{place}: {hint}{error}") from None


def _check_overrides(workspace: Workspace, ids: Sequence[str]) -> None:
    for number, override in enumerate(workspace.project.config.overrides):
        for pattern in override.cases:
            if not pick(pattern, ids):
                raise UsageError(
                    f"{workspace.project.config_file}: overrides[{number}].cases: {pattern!r} matches no case. "
                    f"Correct or remove it.{suggest(pattern, ids)}"
                )


def discover(workspace: Workspace, suites: Sequence[str], ledger: ResultCache | None = None) -> Catalogue:
    project, options = workspace.project, workspace.options
    tree = Tree(root=str(project.root), pythonpath=project.config.pythonpath)
    load, watched = (ledger.suite, ledger.is_kept) if ledger else (workspace.launcher.load, False)
    requests = [
        Load(tree=tree, suite_file=file, params=options.params, watch_inputs=watched, commands=project.commands(file))
        for file in suites
    ]
    outcomes = in_parallel(lambda request: _load(load, request), requests, workspace.jobs)
    errors = tuple(each for each in outcomes if isinstance(each, Failure))
    loaded = [each for each in outcomes if isinstance(each, Loaded)]
    cases: dict[str, CaseSpec] = {}
    for spec in (spec for each in loaded for spec in each.cases):
        if (first := cases.setdefault(spec.id, spec)) is not spec:
            raise UsageError(
                f"{spec.location}: the id {spec.id!r} is taken by {first.location}. Rename one of the two."
            )
        unmet(spec)
    if len(cases) > MAX_CASES:
        raise UsageError(f"There are more than the limit of {MAX_CASES:,} cases. Make the grids smaller.")
    ids = list(cases)
    picked = {pattern: pick(pattern, ids) for pattern in options.patterns}
    whole = (
        not errors
        and not options.command
        and not options.params
        and (not options.paths or set(find_case_files(project, ())) <= set(suites))
    )
    if not errors:
        if not cases:
            raise UsageError(f"No case is declared in {', '.join(suites)}. Decorate a factory with @case.")
        for name in options.params.keys() - {name for each in loaded for name in each.used_params}:
            raise UsageError(
                f"--param {name}: no case has a parameter of that name. `compile-gate list` shows the cases."
            )
        if picked and not any(picked.values()):
            raise UsageError(f"-k {', '.join(picked)}: matches no case.{suggest(options.patterns[0], ids)}")
    if whole:
        _check_overrides(workspace, ids)
    wanted = {each for found in picked.values() for each in found} if picked else set(ids)
    dealt = set(options.shard.take(wanted)) if options.shard else wanted
    selected, mine = ([case_id for case_id in ids if case_id in chosen] for chosen in (wanted, dealt))
    loads = {request.suite_file: request for request in requests}
    return Catalogue(loads, cases, selected, mine, errors, whole, options.unmatched_patterns(ids))

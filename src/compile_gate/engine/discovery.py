"""Imports the suite files and selects the cases of a run. Mistakes in their declarations are found before any build."""

import dataclasses
import importlib.metadata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement

from compile_gate.config.project import find_case_files
from compile_gate.engine import durations, plugin_catalogue
from compile_gate.engine.cache import digest
from compile_gate.engine.parallel import in_parallel
from compile_gate.engine.reuse.result_cache import ResultCache
from compile_gate.engine.workers.process import WorkerError
from compile_gate.engine.workspace import Workspace
from compile_gate.errors import UsageError
from compile_gate.schema.cases import MAX_CASES, CaseSpec, command_of, pick
from compile_gate.schema.protocol import Load, Loaded, Machine
from compile_gate.schema.results import Failure, Finding
from compile_gate.schema.trees import Tree
from compile_gate.text.wording import suggest


@dataclass(frozen=True)
class Catalogue:
    """The cases that were discovered, and which of them to run.

    `selected` has the ids left after `-k`, and `in_shard` those left after `with_shard` too. `whole` says whether
    `cases` holds every case of the project.
    """

    loads: dict[str, Load]  # by suite file
    cases: dict[str, CaseSpec]
    selected: list[str]
    in_shard: list[str]
    errors: tuple[Failure, ...]
    whole: bool
    findings: tuple[Finding, ...]


def elsewhere(spec: CaseSpec, machine: Machine) -> str | None:
    """Return why the case's `devices` keep it from running on this machine, or None if they allow it."""
    device_type = machine.device.partition(":")[0]
    if device_type in spec.devices:
        return None
    return f"it runs on {' and '.join(spec.devices)} only"


def unmet(spec: CaseSpec) -> str | None:
    """Return why the case's `requires` keep it from running here, or None if they are all met."""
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
    """Import a suite. Return a failure if it crashes or hangs, and raise `UsageError` for a mistake in it."""
    try:
        return load(request)
    except WorkerError as error:
        if error.worker_failure.location is None and error.kind in ("error", "resources"):
            return error.failure  # this suite crashed or hung, but the others can still run
        place = error.worker_failure.location or request.suite_file
        if error.kind == "declaration":
            raise UsageError(f"{place}: {error}") from None
        raise UsageError(f"{place}: {request.suite_file} cannot be imported: {error}") from None


def _check_overrides(workspace: Workspace, ids: Sequence[str]) -> None:
    """Raise `UsageError` if an override in the config has a pattern that matches no case."""
    for number, override in enumerate(workspace.project.config.overrides):
        for pattern in override.cases:
            if not pick(command_of(pattern) or pattern, ids):  # regions are known only once their command has run
                raise UsageError(
                    f"{workspace.project.config_file}: overrides[{number}].cases: {pattern!r} matches no case. "
                    f"Correct or remove it.{suggest(pattern, ids)}"
                )


def _cases_by_id(loaded: Sequence[Loaded]) -> dict[str, CaseSpec]:
    """Return the cases of all suites by id. Raise `UsageError` for a repeated id or a malformed requirement."""
    cases: dict[str, CaseSpec] = {}
    for suite in loaded:
        for spec in suite.cases:
            first = cases.setdefault(spec.id, spec)
            if first is not spec:
                raise UsageError(
                    f"{spec.location}: the id {spec.id!r} is taken by {first.location}. Rename one of the two."
                )
            unmet(spec)  # raises if a requirement is malformed
    return cases


def discover(workspace: Workspace, suites: Sequence[str], result_cache: ResultCache | None = None) -> Catalogue:
    """Import the suites, validate their cases, and apply `-k`.

    With a `result_cache`, the suites are loaded through it, so that `--changed` can skip imports.
    """
    project = workspace.project
    options = workspace.options
    tree = Tree(root=str(project.root), pythonpath=project.config.pythonpath)
    load: Callable[[Load], Loaded] = workspace.launcher.load
    watched = False
    if result_cache:
        load = result_cache.suite
        watched = result_cache.is_kept
    requests = [
        Load(tree=tree, suite_file=file, params=options.params, watch_inputs=watched, commands=project.commands(file))
        for file in suites
    ]
    outcomes = in_parallel(lambda request: _load(load, request), requests, workspace.jobs)
    errors = tuple(outcome for outcome in outcomes if isinstance(outcome, Failure))
    loaded = [outcome for outcome in outcomes if isinstance(outcome, Loaded)]
    cases = _cases_by_id(loaded)
    for spec in cases.values():
        plugin_catalogue.require_a_builder(spec, workspace.plugins)
    if len(cases) > MAX_CASES:
        raise UsageError(f"There are more than the limit of {MAX_CASES:,} cases. Make the grids smaller.")
    ids = list(cases)
    picked = {pattern: pick(command_of(pattern) or pattern, ids) for pattern in options.patterns}
    whole = not errors and not options.command and not options.params
    if whole and options.paths:
        whole = set(find_case_files(project, ())) <= set(suites)
    if not errors:
        if not cases:
            raise UsageError(f"No case is declared in {', '.join(suites)}. Decorate a factory with @case.")
        used_params = {name for suite in loaded for name in suite.used_params}
        for name in options.params.keys() - used_params:
            raise UsageError(
                f"--param {name}: no case has a parameter of that name. `compile-gate list` shows the cases."
            )
        if picked and not any(picked.values()):
            raise UsageError(f"-k {', '.join(picked)}: matches no case.{suggest(options.patterns[0], ids)}")
    if whole:
        _check_overrides(workspace, ids)
    wanted = set(ids)
    if picked:
        wanted = {case_id for found in picked.values() for case_id in found}
    selected = [case_id for case_id in ids if case_id in wanted]
    loads = {request.suite_file: request for request in requests}
    errors += tuple(Failure(phase="run", message=problem) for problem in workspace.plugins.problems)
    return Catalogue(loads, cases, selected, selected, errors, whole, options.unmatched_patterns(ids))


def with_shard(workspace: Workspace, catalogue: Catalogue, runner: str) -> tuple[Catalogue, str]:
    """Apply `--shard`, and return the catalogue with the hashes of what it was split from.

    A refresh splits by ids alone, since its other shards may be writing the baselines that hold the durations.
    """
    options = workspace.options
    if not options.shard:
        return catalogue, ""
    known = {}
    if not options.refreshing:
        known = durations.stored(options.store(workspace.project), runner, catalogue.selected)
    taken = set(options.shard.take(durations.for_all(known, catalogue.selected)))
    in_shard = [case_id for case_id in catalogue.selected if case_id in taken]
    split = f"{digest(sorted(catalogue.selected))[:12]}/{digest(sorted(known.items()))[:12]}"
    return dataclasses.replace(catalogue, in_shard=in_shard), split

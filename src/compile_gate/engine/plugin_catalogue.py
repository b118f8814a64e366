"""Finds out what the config's plugins provide. They are imported in a worker, and never in the gate's own process."""

from compile_gate.checks.registry import CHECKS
from compile_gate.config.project import Project
from compile_gate.engine.workers.launcher import Launcher
from compile_gate.engine.workers.process import WorkerError
from compile_gate.errors import UsageError
from compile_gate.schema.cases import CaseSpec
from compile_gate.schema.plugins import PluginCatalogue
from compile_gate.schema.protocol import ListPlugins
from compile_gate.schema.trees import Tree
from compile_gate.schema.variants import BUILDERS, COMPILERS
from compile_gate.text.wording import suggest


def _require_that_rules_have_checks(project: Project, catalogue: PluginCatalogue) -> None:
    """Raise `UsageError` for a rule under `plugins` that names no check, since it would silently gate nothing."""
    config = project.config
    tables = {"rules": config.rules} | {f"overrides[{number}]": table for number, table in enumerate(config.overrides)}
    for place, rules in tables.items():
        for name in rules.plugins.keys() - catalogue.checks.keys():
            problem = f"no module in `plugins` has such a check.{suggest(name, list(catalogue.checks))}"
            raise UsageError(f"{project.commands_file}: {place}.plugins.{name}: {problem}")


def load(project: Project, launcher: Launcher) -> PluginCatalogue:
    """Return what the plugins provide, with a problem for each that cannot be loaded."""
    config = project.config
    catalogue = PluginCatalogue()
    if config.plugins:
        request = ListPlugins(
            tree=Tree(root=str(project.root), pythonpath=config.pythonpath),
            modules=config.plugins,
            builders=tuple(BUILDERS),
            checks=(*CHECKS, "plugins"),
        )
        worker = launcher.bare("plugins")
        try:
            catalogue = worker.ask(request, PluginCatalogue, config.import_timeout / 1e6, "importing the plugins")
        except WorkerError as error:
            catalogue = PluginCatalogue(problems=(f"The plugins cannot be loaded: {error}",))
        finally:
            worker.close()
    if not catalogue.problems:
        _require_that_rules_have_checks(project, catalogue)
    return catalogue


def require_a_builder(spec: CaseSpec, catalogue: PluginCatalogue) -> None:
    """Raise `UsageError` for an unknown compiler. If a plugin failed to load, its cases end in errors of their own."""
    known = [*COMPILERS, *catalogue.builders]
    if spec.compiler not in known and not catalogue.problems:
        raise UsageError(f"{spec.location}: case: unknown compiler {spec.compiler!r}.{suggest(spec.compiler, known)}")

"""What the plugins of a project provide, and what their checks found. All of it is plain data."""

from dataclasses import field
from typing import Any

from compile_gate.schema.record import Location, Record


class PluginCatalogue(Record):
    """The builders and checks that the config's plugins provide, each by name with the module that has it."""

    builders: dict[str, str] = field(default_factory=dict)
    checks: dict[str, str] = field(default_factory=dict)
    problems: tuple[str, ...] = ()  # a sentence for each plugin that could not be loaded
    pythonpath: tuple[str, ...] = ()  # relative to the project's root
    digest: str = ""  # of the plugins' files


class PluginCall(Record):
    """Where a worker finds a plugin's check, and the options to give it."""

    name: str
    module: str
    pythonpath: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)


class PluginProblem(Record):
    """A fault that a plugin's check has found."""

    message: str
    fix: str = ""
    location: Location | None = None
    code: str = ""

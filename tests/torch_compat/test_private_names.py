"""torch's private names stay in `torch_compat/`, each is in the table of hooks, and none can break an import."""

import ast
import re

import pytest
from support import REPOSITORY

from compile_gate.torch_compat.hook_table import HOOKS

pytestmark = pytest.mark.unit
SOURCE = REPOSITORY / "src" / "compile_gate"
INSIDE = sorted((SOURCE / "torch_compat").glob("*.py"))
# The canaries are a suite, and set `suppress_errors` as a user would.
OUTSIDE = sorted(set(SOURCE.rglob("*.py")) - {*INSIDE, SOURCE / "worker" / "canaries.py"})
PRIVATE = re.compile(r"torch(\.\w+)*\._[a-zA-Z][\w.]*")
# What Python itself offers under a leading underscore.
PYTHONS_OWN = {"_getframe", "_exit", "_current_frames", "_replace", "_asdict", "_fields"}


def nodes(file):
    return ast.walk(ast.parse(file.read_text()))


def imported_by(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def private_names(file):
    """Return the dotted names of torch's with a private part that a file imports or spells out."""
    names = set()
    for node in nodes(file):
        names.update(imported_by(node))
        if isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.add(node.value)
    return set(filter(PRIVATE.fullmatch, names))


def test_no_other_folder_names_anything_private_of_torchs():
    assert {file.name: names for file in OUTSIDE if (names := private_names(file))} == {}


def test_no_other_folder_reads_a_private_attribute_of_another_object():
    found = []
    for file in OUTSIDE:
        for node in nodes(file):
            if not isinstance(node, ast.Attribute) or not re.match("_[a-zA-Z]", node.attr):
                continue
            is_own = ast.unparse(node.value) in ("self", "cls") or re.search(
                rf"(def |self\.){node.attr}\b", file.read_text()
            )
            if not is_own and node.attr not in PYTHONS_OWN:
                found.append(f"{file.name}: {ast.unparse(node)}")
    assert found == []


def test_no_other_folder_replaces_a_function_of_torchs_or_listens_to_its_logs():
    found = []
    for file in OUTSIDE:
        for node in nodes(file):
            if isinstance(node, ast.Call):
                call = ast.unparse(node)
                if re.match(r"tap\(|(replace\([\w.]+, |setattr\(|logging\.getLogger\(.)(torch|nn)\b", call):
                    found.append(f"{file.name}: {call}")
    assert found == []


def test_every_private_name_is_a_target_of_a_hook():
    targets = [target.replace(":", ".") + "." for hook in HOOKS.values() for target in hook.targets]
    unlisted = set()
    for file in INSIDE:
        for name in private_names(file):
            if not any(target.startswith(f"{name}.") or name.startswith(target) for target in targets):
                unlisted.add((file.name, name))
    # These files name modules that are only imported in advance, or that torch may lack.
    assert {
        (file, name) for file, name in unlisted if file not in ("startup.py", "cache_keys.py", "entry_points.py")
    } == set()


def test_no_private_name_is_imported_with_a_module():
    imported = set()
    for file in INSIDE:
        if file.name != "cache_keys.py":  # its hook imports it
            for node in ast.parse(file.read_text()).body:
                imported.update(filter(PRIVATE.fullmatch, imported_by(node)))
    assert imported == {"torch._dynamo"}

"""Makes copies of the project in the run's scratch folder, in which some files have other contents."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from compile_gate.engine.revisions.mirror import Mirror
from compile_gate.engine.workspace import Workspace
from compile_gate.schema.inputs import is_installed
from compile_gate.schema.trees import Tree

_NOT_COPIED = (".git", "__pycache__")


def top_of(root: Path) -> Path:
    """Return the folder to copy, to which the paths in a patch are relative: the git working tree, or else `root`."""
    for folder in (root, *root.parents):
        if (folder / ".git").exists():
            return folder
    return root


def editable_file(root: Path, name: str) -> Path | None:
    """Return the real path of a Python file of the project, or None for a library's file or one that lies outside."""
    path = (root / name).resolve()
    if path.suffix != ".py" or not path.is_file() or is_installed(path) or not path.is_relative_to(top_of(root)):
        return None
    return path


def _link_entries(original: Path, copy: Path, real_paths: set[Path]) -> Iterator[Path]:
    """Fill `copy` with links to the entries of `original`, and yield them. Nothing in `real_paths` becomes a link."""
    copy.mkdir()
    for entry in original.iterdir():
        if entry in real_paths:
            if entry.is_dir():
                yield from _link_entries(entry, copy / entry.name, real_paths)
        elif entry.name not in _NOT_COPIED:
            (copy / entry.name).symlink_to(entry)
            yield copy / entry.name


@contextmanager
def project_copy(workspace: Workspace, contents: Mapping[Path, bytes]) -> Iterator[Tree]:
    """Yield a copy of the project in which these files have these contents, and remove it afterwards.

    As in a checkout of the base revision, code that runs in the copy cannot write to the working tree.
    """
    project = workspace.project
    top = top_of(project.root)
    real_paths: set[Path] = set()
    for path in (project.root, *contents):
        real_paths.update((path, *path.parents))
    home = Path(tempfile.mkdtemp(prefix="copy-", dir=workspace.scratch))
    folder = home / "tree"
    try:
        links = list(_link_entries(top, folder, real_paths))
        for path, data in contents.items():
            copy = folder / path.relative_to(top)
            copy.write_bytes(data)
            shutil.copymode(path, copy)
        isolation = Mirror(folder, top, (workspace.scratch, workspace.cache.folder)).detach(links)
        yield Tree(
            root=str(folder / project.root.relative_to(top)),
            pythonpath=project.config.pythonpath,
            top=str(folder),
            instead_of=str(top),
            isolation=isolation,
        )
    finally:
        shutil.rmtree(home, ignore_errors=True)

"""Checks out a commit's files into a separate folder, without touching the repository or its working tree."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from compile_gate.engine.revisions.git import Commit, Repository
from compile_gate.engine.revisions.mirror import Mirror, is_environment
from compile_gate.errors import GateError

# These settings check out Git LFS files as pointers, so that nothing is downloaded.
_WITHOUT_LFS = ("-c", "filter.lfs.process=", "-c", "filter.lfs.smudge=", "-c", "filter.lfs.required=false")
_POINTER = re.compile(rb"version https://git-lfs\S+\n(?:.*\n)*?oid sha256:([0-9a-f]{64})\n")
_POINTER_BYTES = 1024
_SYMLINK_MODE = "120000"
# An untracked file with one of these suffixes is taken for a part of the change, which the other revision must not see.
_SOURCE_SUFFIXES = (
    ".py",
    ".pyi",
    ".pyx",
    ".c",
    ".cc",
    ".cpp",
    ".cu",
    ".h",
    ".cuh",
    ".toml",
    ".yaml",
    ".yml",
    ".cfg",
    ".ini",
)


def _lfs_object_id(file: Path) -> str | None:
    """Return the id of the LFS object that a file points to, or None if the file is not an LFS pointer."""
    if not file.is_file() or file.is_symlink() or file.stat().st_size > _POINTER_BYTES:
        return None
    pointer = _POINTER.match(file.read_bytes())
    if not pointer:
        return None
    return pointer[1].decode()


def _lfs_files(repository: Repository) -> list[str]:
    return repository.entries("ls-files", "-z", "--", ":(attr:filter=lfs)")


def _ignored_paths(repository: Repository) -> Iterator[str]:
    names = repository.entries("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return (name.rstrip("/") for name in names)


def _is_source(name: str) -> bool:
    return name.endswith(_SOURCE_SUFFIXES)


def _untracked_data(repository: Repository) -> Iterator[str]:
    """Yield the untracked files that are no code and no config. A folder that holds only such files stands for them."""
    listing = ("ls-files", "-z", "--others", "--exclude-standard")
    for entry in repository.entries(*listing, "--directory", "--no-empty-directory"):
        names = [entry]
        if entry.endswith("/") and not is_environment(repository.top / entry):
            names = repository.entries(*listing, "--", f":(literal){entry}")
        if any(map(_is_source, names)):
            yield from (name.rstrip("/") for name in names if not _is_source(name))
        else:
            yield entry.rstrip("/")


def _tracked_links(repository: Repository) -> list[str]:
    entries = (entry.split("\t", 1) for entry in repository.entries("ls-files", "-z", "--stage"))
    return [name for facts, name in entries if facts.startswith(_SYMLINK_MODE)]


@dataclass
class Checkout:
    """A checkout of a commit and its submodules in `folder`.

    It has only as much as the working tree does: the same sparse folders, and the submodules that the clone has.
    """

    folder: Path
    writable: Sequence[Path] = ()  # the gate's own folders, in which the revision's workers must be able to write
    lacking: set[Path] = field(default_factory=set)  # LFS files left as pointers, unlike in the working tree
    shared: set[Path] = field(default_factory=set)  # the working tree's ignored paths that were linked in
    _working_trees: dict[Path, Repository] = field(default_factory=dict)  # by their folder in this checkout
    _new_links: list[Path] = field(default_factory=list)  # symlinks that `isolate` has not handled yet

    @cached_property
    def mirror(self) -> Mirror:
        return Mirror(self.folder, self._working_trees[self.folder].top, self.writable)

    def isolate(self) -> str:
        """Keep writes from leaving through symlinks. Return the file of the `Isolation` to run the revision in."""
        links = self._new_links
        self._new_links = []
        return self.mirror.detach(links)

    def check_out(self, revision: Commit, folder: Path | None = None) -> None:
        """Write the files of a commit and its submodules into the folder.

        This uses a temporary index, because `git worktree` would leave an entry behind if the gate were killed.
        """
        folder = folder or self.folder
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as index_folder:
            checkout = revision.repository.with_index(Path(index_folder, "index"), folder)
            # `read-tree` respects a sparse checkout, and fetches all that a partial clone lacks in one request.
            checkout.git(*_WITHOUT_LFS, "read-tree", "--reset", "-u", revision.commit)
            self._fill_in_from_lfs(revision, folder, _lfs_files(checkout))
            self._new_links += [folder / name for name in _tracked_links(checkout) if (folder / name).is_symlink()]
        if revision.has_working_tree:
            self._working_trees[folder] = revision.repository
        for name, submodule in revision.submodules().items():
            if not submodule.repository.has(submodule.commit):
                raise GateError(
                    f"The submodule {name} lacks commit {submodule.commit[:12]}. "
                    f"Run `git fetch origin {submodule.commit}` in it."
                )
            self.check_out(submodule, folder / name)

    def _fill_in_from_lfs(self, revision: Commit, folder: Path, names: list[str]) -> None:
        """Replace LFS pointers with the working tree's file if it is unchanged, or else from the local LFS store."""
        if not names:
            return
        repository = revision.repository
        store = repository.path_of(repository.setting("lfs.storage", "lfs")) / "objects"
        changed = revision.changed_files() if revision.has_working_tree else {}
        for name in names:
            file = folder / name
            working_file = revision.top / name
            oid = _lfs_object_id(file)
            if not oid or _lfs_object_id(working_file):
                continue
            stored = store / oid[:2] / oid[2:4] / oid
            if working_file.is_file() and working_file not in changed:
                file.unlink()
                file.symlink_to(working_file)
                self._new_links.append(file)
            elif stored.is_file():
                shutil.copyfile(stored, file)
            else:
                self.lacking.add(file)

    def share_ignored_files(self) -> None:
        """Link to the working tree's ignored files, such as checkpoints and built extensions, and to untracked data.

        Files that the checkout already has are left as they are.
        """
        for folder, repository in self._working_trees.items():
            for name in (*_ignored_paths(repository), *_untracked_data(repository)):
                self._share(repository.top / name, folder / name)

    def _share(self, target: Path, link: Path) -> None:
        """Link to `target`, or to each of its entries if the checkout already has that folder. Bytecode is skipped."""
        is_cache = "__pycache__" in link.parts or link.suffix == ".pyc"
        if is_cache or not link.parent.resolve().is_relative_to(self.folder):
            return
        if not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
            self._new_links.append(link)
            self.shared.add(target.resolve())
        elif link.is_dir() and not link.is_symlink() and target.is_dir():
            for child in target.iterdir():
                self._share(child, link / child.name)

"""Laying out a commit's files beside the working tree, without touching the repository."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from compile_gate.engine.revisions.git import Commit, Repository
from compile_gate.engine.revisions.mirror import Mirror
from compile_gate.errors import GateError

# With these, files in LFS come out as pointers, and nothing is downloaded.
_WITHOUT_LFS = ("-c", "filter.lfs.process=", "-c", "filter.lfs.smudge=", "-c", "filter.lfs.required=false")
_POINTER = re.compile(rb"version https://git-lfs\S+\n(?:.*\n)*?oid sha256:([0-9a-f]{64})\n")
_POINTER_BYTES = 1024
_SYMLINK_MODE = "120000"


def _object_of(file: Path) -> str | None:
    """The LFS object that a file points to, if it is a pointer."""
    if not file.is_file() or file.is_symlink() or file.stat().st_size > _POINTER_BYTES:
        return None
    return found[1].decode() if (found := _POINTER.match(file.read_bytes())) else None


def _in_lfs(repository: Repository) -> list[str]:
    return repository.entries("ls-files", "-z", "--", ":(attr:filter=lfs)")


def _ignored(repository: Repository) -> Iterator[str]:
    names = repository.entries("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return (name.rstrip("/") for name in names)


def _tracked_links(repository: Repository) -> list[str]:
    entries = (entry.split("\t", 1) for entry in repository.entries("ls-files", "-z", "--stage"))
    return [name for facts, name in entries if facts.startswith(_SYMLINK_MODE)]


@dataclass
class Checkout:
    """A commit and its submodules in `folder`, with as much of them as the working tree has of its own."""

    folder: Path
    writable: Sequence[Path] = ()  # the gate's own folders, in which the revision's workers must be able to write
    lacking: set[Path] = field(default_factory=set)  # pointers to LFS, where the working tree has a real file
    shared: set[Path] = field(
        default_factory=set
    )  # the ignored files and folders of the working tree that it was given
    _working_trees: dict[Path, Repository] = field(default_factory=dict)  # by the folder that stands for each
    _new_links: list[Path] = field(default_factory=list)  # those that `isolate` has not seen yet

    @cached_property
    def mirror(self) -> Mirror:
        return Mirror(self.folder, self._working_trees[self.folder].top, self.writable)

    def isolate(self) -> str:
        """Close every way for a write to leave. Returns the file of the `Isolation` that the revision must run in."""
        links, self._new_links = self._new_links, []
        return self.mirror.detach(links)

    def check_out(self, revision: Commit, folder: Path | None = None) -> None:
        """Through an index of its own: a worktree would leave an entry behind when the gate is killed."""
        folder = folder or self.folder
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as aside:
            there = revision.repository.with_index(Path(aside, "index"), folder)
            # This keeps to a sparse checkout's patterns, and asks for all that a partial clone lacks at once.
            there.git(*_WITHOUT_LFS, "read-tree", "--reset", "-u", revision.commit)
            self._fill_in_from_lfs(revision, folder, _in_lfs(there))
            self._new_links += [folder / name for name in _tracked_links(there) if (folder / name).is_symlink()]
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
        if not names:
            return
        repository = revision.repository
        store = repository.path_of(repository.setting("lfs.storage", "lfs")) / "objects"
        changed = revision.changed_files() if revision.has_working_tree else {}
        for name in names:
            file, ours = folder / name, revision.top / name
            if not (oid := _object_of(file)) or _object_of(ours):
                continue
            if ours.is_file() and ours not in changed:
                file.unlink()
                file.symlink_to(ours)
                self._new_links.append(file)
            elif (stored := store / oid[:2] / oid[2:4] / oid).is_file():
                shutil.copyfile(stored, file)
            else:
                self.lacking.add(file)

    def share_ignored_files(self) -> None:
        """Link to what git does not hold, such as checkpoints, data and built extensions, unless it is there."""
        for folder, repository in self._working_trees.items():
            for name in _ignored(repository):
                self._share(repository.top / name, folder / name)

    def _share(self, target: Path, link: Path) -> None:
        is_cache = "__pycache__" in link.parts or link.suffix == ".pyc"
        if is_cache or not link.parent.resolve().is_relative_to(self.folder):
            return
        if not os.path.lexists(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
            self._new_links.append(link)
            self.shared.add(target.resolve())
        elif link.is_dir() and not link.is_symlink() and target.is_dir():
            for each in target.iterdir():
                self._share(each, link / each.name)

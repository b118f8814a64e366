"""Replaces the symlinks in a revision's checkout with its own folders and copies, so that its writes stay inside it."""

import os
import shutil
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

from compile_gate.system import isolation

# Creating this many entries takes a few seconds. A folder that would exceed the limit stays a single link.
_MAX_ENTRIES = 10_000
# Copying a GiB takes a few seconds. An overlay mount already protects the originals, so less is copied under one.
_MAX_COPIED_BYTES = 2**30
_MAX_COPIED_BYTES_UNDER_OVERLAY = 2**26


def is_environment(folder: Path) -> bool:
    """Whether a folder is a virtual environment or a conda environment."""
    return any(os.path.lexists(folder / sign) for sign in ("pyvenv.cfg", "conda-meta"))


def _is_read_only(path: Path) -> bool:
    """Whether this user cannot write to a file or, for a folder, whether it is on a read-only mount."""
    if path.is_dir():
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    return not os.access(path, os.W_OK)


def _repoint(link: Path, target: Path) -> None:
    link.unlink()
    link.symlink_to(target)


class Mirror:
    """The handling of symlinks that lead out of `folder`, which is another revision's checkout of `working_tree`.

    Links to folders become real folders, and linked files are copied, the smallest first. What is too large stays a
    link, and Linux is asked to protect its target from writes. If it cannot, the link is withheld from the revision.
    """

    def __init__(self, folder: Path, working_tree: Path, writable: Sequence[Path] = ()) -> None:
        self._folder = folder
        self._working_tree = working_tree
        self._writable = (folder, *writable)
        self._changes = folder.with_name(f"{folder.name}-changes")
        self._protected = {working_tree}
        self._entries = self._copied_bytes = 0
        self.folders: dict[Path, Path] = {}  # for each original folder, the folder that mirrors it
        self.originals: dict[Path, Path] = {}  # the original of each copy
        self.linked: dict[Path, Path] = {}  # the target of each link that is left
        self.withheld: set[Path] = set()  # the links that were cut because their targets could not be protected

    def _own_version(self, link: Path, target: Path) -> Path | None:
        """Return another path in the checkout that already corresponds to a link's target, if there is one."""
        if target.is_relative_to(self._working_tree):
            counterpart = self._folder / target.relative_to(self._working_tree)
            if counterpart != link and os.path.lexists(counterpart):
                return counterpart
        return self.folders.get(target)

    def _is_no_part_of_the_project(self, target: Path) -> bool:
        """Whether a link to `target` is left alone: a device, the gate's cache, or a folder such as /tmp or home."""
        if any(target == path.resolve() for path in self._writable):
            return True
        if target.is_relative_to(self._working_tree):
            return False
        if target.is_dir():
            return self._working_tree.is_relative_to(target) or self._folder.is_relative_to(target)
        return not target.is_file()

    def _cut(self, link: Path) -> None:
        """Point a link at a missing file that belongs to the revision. Writing works, but reading first fails."""
        self._entries += 1
        _repoint(link, self._changes / f"absent-{self._entries}")

    def _names_in(self, folder: Path) -> list[str] | None:
        """Return the names in a folder, or None if the folder should stay a single link."""
        if is_environment(folder) or self._folder.is_relative_to(folder) or not os.access(folder, os.R_OK | os.X_OK):
            return None
        names: list[str] = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if self._entries + len(names) >= _MAX_ENTRIES:
                    return None
                names.append(entry.name)
        return sorted(name for name in names if name != "__pycache__")

    def _expand(self, link: Path, target: Path) -> list[Path]:
        """Replace a link to a folder with a folder of links, and return the new links."""
        if self._protected.isdisjoint((target, *target.parents)):
            self._protected.add(target)
        names = self._names_in(target)
        if names is None:
            self.linked[link] = target
            return []
        link.unlink()
        link.mkdir()
        for name in names:
            (link / name).symlink_to(target / name)
        self.folders[target] = link
        self._entries += len(names)
        return [link / name for name in names]

    def _follow(self, links: Iterable[Path]) -> dict[Path, int]:
        """Expand links to folders, the outermost first, and return the size of each linked file by its link."""
        waiting = deque(links)
        sizes = {}
        while waiting:
            link = waiting.popleft()
            target = Path(os.path.realpath(link))
            if target.is_relative_to(self._folder):
                continue
            own_version = self._own_version(link, target)
            if own_version:
                _repoint(link, own_version)
            elif not os.path.exists(target):  # noqa: PTH110
                self._cut(link)
            elif self._is_no_part_of_the_project(target):
                continue
            elif target.is_dir():
                waiting += self._expand(link, target)
            else:
                self.linked[link] = target
                if target.is_file():
                    sizes[link] = target.stat().st_size
        return sizes

    def _copy(self, sizes: dict[Path, int], max_bytes: int) -> None:
        """Replace links with copies of their files, the smallest first, up to `max_bytes` in total."""
        copy = self._changes / "copy"
        for link in sorted(sizes, key=sizes.__getitem__):
            if self._copied_bytes + sizes[link] > max_bytes:
                return
            try:
                shutil.copy2(self.linked[link], copy)
            except OSError:  # it is unreadable, or the disk is full
                copy.unlink(missing_ok=True)
                continue
            copy.replace(link)
            self.originals[link] = self.linked.pop(link)
            self._copied_bytes += sizes[link]

    def _withhold_writable_links(self) -> None:
        """Cut the remaining links whose targets the revision could write to.

        A link to a Python environment stays, since a command may need it in order to start.
        """
        for link, target in list(self.linked.items()):
            if not is_environment(target) and not _is_read_only(target):
                self._cut(link)
                self.withheld.add(link)
                del self.linked[link]

    def _isolation(self, targets: set[Path], *, use_mounts: bool, required: bool) -> isolation.Isolation:
        return isolation.Isolation(
            protected=sorted(str(path) for path in targets if targets.isdisjoint(path.parents)),
            writable=[str(path.resolve()) for path in self._writable if path.exists()],
            changes=str(self._changes),
            python_prefix=str(Path(sys.prefix).resolve()),
            use_mounts=use_mounts,
            required=required,
        )

    def detach(self, links: Iterable[Path]) -> str:
        """Replace or protect these links. Return the file of the `Isolation` that the revision's processes enter."""
        self._changes.mkdir(exist_ok=True)
        sizes = self._follow(links)
        method = isolation.best_method(self._isolation(self._protected, use_mounts=True, required=False))
        max_bytes = _MAX_COPIED_BYTES
        if method == "overlay":
            max_bytes = _MAX_COPIED_BYTES_UNDER_OVERLAY
        self._copy(sizes, max_bytes)
        if method == "none":
            self._withhold_writable_links()
        use_mounts = method in ("overlay", "read-only")
        required = method != "none" and bool(self.linked)
        targets = {*self._protected, *self.linked.values()}
        return self._isolation(targets, use_mounts=use_mounts, required=required).save()

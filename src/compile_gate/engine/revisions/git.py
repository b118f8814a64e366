"""Reading git, and laying out another revision beside the working tree without touching the repository."""

import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from compile_gate.records.cases import matches
from compile_gate.records.errors import GateError, UsageError

_DEPENDENCY_FILES = (
    *("requirements*.txt", "constraints*.txt", "*.lock", "pylock*.toml", "environment*.y*ml"),
    *("pyproject.toml", "setup.py", "setup.cfg", "Pipfile", "Dockerfile*"),
)


def _git(folder: Path, *arguments: str, feed: bytes = b"", **env: str) -> bytes:
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", **env}
    try:
        done = subprocess.run(["git", "-C", str(folder), *arguments], input=feed, capture_output=True, env=environment)
    except OSError:
        raise GateError("git is not installed.") from None
    if done.returncode:
        raise GateError(done.stderr.decode(errors="replace").strip() or f"git {arguments[0]} failed.")
    return done.stdout


def _lines(output: bytes) -> list[str]:
    return [os.fsdecode(entry) for entry in output.split(b"\0") if entry]


def head_commit(folder: Path) -> str | None:
    try:
        return _git(folder, "rev-parse", "--verify", "HEAD").decode().strip()
    except GateError:
        return os.environ.get("GITHUB_SHA")


def tracked_files(folder: Path) -> dict[str, str | None]:
    """The files under a folder that git tracks, each with its blob, or None if it is modified. Empty without git."""
    try:
        staged = (entry.split("\t", 1) for entry in _lines(_git(folder, "ls-files", "--stage", "-z")))
        blobs: dict[str, str | None] = {name: facts.split()[1] for facts, name in staged}
        return blobs | dict.fromkeys(_lines(_git(folder, "ls-files", "--modified", "-z")))
    except GateError:
        return {}


def fetch_base(folder: Path, base: str, head: str | None) -> str | None:
    """For CI: the commit that the checkout is based on, fetched if need be, or None if it cannot be had.

    A pull request is checked out as a merge, whose first parent is the base. The event's own idea may lag behind it.
    """
    try:
        header = _git(folder, "cat-file", "commit", "HEAD").decode(errors="replace").partition("\n\n")[0]
        parents = [line.split()[1] for line in header.splitlines() if line.startswith("parent ")]
        base = parents[0] if len(parents) == 2 and parents[1] == head else base
        try:
            _git(folder, "cat-file", "-e", f"{base}^{{commit}}")
        except GateError:
            shallow = _git(folder, "rev-parse", "--is-shallow-repository").strip() == b"true"
            _git(
                folder,
                "fetch",
                "--no-tags",
                *(["--depth=1"] if shallow else []),
                "origin",
                base,
                GIT_TERMINAL_PROMPT="0",
            )
    except GateError:
        return None
    return base


@dataclass(frozen=True)
class Commit:
    top: Path
    commit: str

    @classmethod
    def find(cls, folder: Path, ref: str) -> "Commit":
        try:
            top = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel").rstrip(b"\n"))).resolve()
        except GateError as error:
            raise UsageError(f"{ref}: comparing with a revision needs a git repository. {error}") from None
        try:
            return cls(
                top, _git(top, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
            )
        except GateError:
            if _git(top, "rev-parse", "--is-shallow-repository").strip() == b"true":
                raise UsageError(
                    f"{ref}: is not in this shallow clone. Run `git fetch --unshallow`, or give actions/checkout "
                    "`fetch-depth: 0`."
                ) from None
            raise UsageError(f"{ref}: no such revision. Check the name, or run `git fetch`.") from None

    def files(self, path: Path) -> dict[Path, bytes]:
        """The contents, in this revision, of the file or the files under a path of the working tree."""
        if not path.resolve().is_relative_to(self.top):
            return {}
        name = path.resolve().relative_to(self.top).as_posix()
        entries = _lines(_git(self.top, "--literal-pathspecs", "ls-tree", "-r", "-z", self.commit, "--", name))
        blobs = {entry.partition("\t")[2]: entry.split()[2] for entry in entries if entry.split()[1] == "blob"}
        output, at, found = _git(self.top, "cat-file", "--batch", feed="\n".join(blobs.values()).encode()), 0, {}
        for file in blobs:
            start = output.index(b"\n", at) + 1
            size = int(output[at:start].split()[2])
            found[self.top / file], at = output[start : start + size], start + size + 1
        return found

    def changed_dependency_files(self) -> Iterator[str]:
        for file in _lines(_git(self.top, "diff-index", "--name-only", "-z", self.commit, "--")):
            if any(matches(pattern, PurePosixPath(file).name) for pattern in _DEPENDENCY_FILES):
                path = self.top / file
                if self.files(path).get(path) != (path.read_bytes() if path.is_file() else None):
                    yield file

    def check_out(self, folder: Path) -> None:
        """Through an index of its own: a worktree would leave an entry behind when the gate is killed."""
        folder.mkdir(parents=True)
        index: dict[str, Any] = {"GIT_INDEX_FILE": f"{folder}.index"}
        plain = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", "-c", "core.hooksPath=/dev/null")
        _git(self.top, *plain, "read-tree", self.commit, **index)
        _git(self.top, *plain, "checkout-index", "--all", f"--prefix={folder}/", **index)
        # What git does not hold is shared: checkpoints, data, built extensions and submodules.
        ignored = _lines(_git(self.top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"))
        staged = _lines(_git(self.top, "ls-files", "-z", "--stage", **index))
        submodules = [entry.partition("\t")[2] for entry in staged if entry.startswith("160000")]
        for name in submodules:
            if (folder / name).is_dir():
                (folder / name).rmdir()
        for name in (*ignored, *submodules):
            link = folder / name
            if "__pycache__" not in link.parts and link.suffix != ".pyc" and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.top / name)

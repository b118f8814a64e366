"""Runs git, and reads commits and the working tree without changing either."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from compile_gate.errors import GateError, UsageError
from compile_gate.system import debug_log

_SUBMODULE_MODE = "160000"
_SETTINGS = (
    # Do not run the user's hooks or file monitor, and keep the gate's temporary index a single plain file.
    *("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false", "index.sparse=false"),
    *("submodule.recurse=false", "maintenance.auto=false", "gc.auto=0", "fetch.prune=false"),
    # The gate parses what `log` and `diff` print, so these are git's defaults whatever the user has chosen.
    *("log.diffMerges=separate", "log.follow=false", "log.showSignature=false", "i18n.logOutputEncoding=UTF-8"),
    *("diff.algorithm=myers", "diff.indentHeuristic=true", "diff.orderFile=/dev/null", "diff.autoRefreshIndex=true"),
    *("core.ignoreStat=false", "core.trustctime=true", "core.checkStat=default"),
)
# These environment variables would override the gate's arguments. git itself sets GIT_INDEX_FILE for its hooks, and
# that index would then be used for submodules too.
_DROPPED_VARIABLES = (
    *("GIT_INDEX_FILE", "GIT_CONFIG", "GIT_DIFF_OPTS"),
    *("GIT_LITERAL_PATHSPECS", "GIT_GLOB_PATHSPECS", "GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS"),
)


def _run(*words: str | Path, feed: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
    """Run git with `feed` as its standard input, and return its output. Raise `GateError` if it fails."""
    settings = []
    for setting in _SETTINGS:
        settings += ["-c", setting]
    inherited = {name: value for name, value in os.environ.items() if name not in _DROPPED_VARIABLES}
    environment = {**inherited, "GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", **(env or {})}
    debug_log.log.debug("Running git %s", " ".join(map(str, words)))
    try:
        done = subprocess.run(["git", *settings, *words], input=feed, capture_output=True, env=environment)
    except OSError:
        raise GateError("git is not installed.") from None
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())
        if reason:
            raise GateError(f"git says: {reason}")
        raise GateError(f"git ended with code {done.returncode}.")
    return done.stdout


@dataclass(frozen=True)
class Repository:
    """A git repository whose working tree is `top`. `env` is passed to every command, and may hold credentials."""

    top: Path
    git_dir: Path
    env: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        """Return the repository that contains a folder.

        git refuses to discover another user's repository, as in a container job, but accepts one that is named
        explicitly. So it is named if it has the same owner as the project's folder, whose code the gate runs anyway.
        For any other owner, git decides.
        """
        folder = folder.resolve()
        tops = (parent for parent in (folder, *folder.parents) if (parent / ".git").exists())
        top = next(tops, None)
        if top and (top / ".git").stat().st_uid == folder.stat().st_uid:
            return cls(top, top / ".git")
        found = os.fsdecode(_run("-C", folder, "rev-parse", "--show-toplevel", "--absolute-git-dir"))
        top, git_dir = (Path(line).resolve() for line in found.splitlines())
        return cls(top, git_dir)

    def git(self, *words: str, feed: bytes = b"") -> bytes:
        """Run a git command in this repository, with `feed` as its standard input, and return its output."""
        place = ("-C", self.top, "--git-dir", self.git_dir, "--work-tree", self.top)
        return _run(*place, *words, feed=feed, env=self.env)

    def with_index(self, index: Path, top: Path | None = None) -> "Repository":
        """Return this repository with another index file, and optionally another working tree."""
        return Repository(top or self.top, self.git_dir, {**self.env, "GIT_INDEX_FILE": str(index)})

    def text(self, *words: str) -> str:
        """Run a git command, and return its output as stripped text."""
        return os.fsdecode(self.git(*words)).strip()

    def entries(self, *words: str) -> list[str]:
        """Run a git command that includes `-z`, and return the NUL-separated entries of its output."""
        return [os.fsdecode(entry) for entry in self.git(*words).split(b"\0") if entry]

    def contents(self, blobs: Sequence[str]) -> Iterator[bytes | None]:
        """Yield the contents of each blob, or None for a blob that this clone lacks."""
        output = self.git("cat-file", "--batch", "--buffer", feed="\n".join(blobs).encode())
        offset = 0
        for _ in blobs:
            start = output.index(b"\n", offset) + 1
            size = output[offset:start].split()[-1]
            if size == b"missing":
                offset = start
                yield None
            else:
                end = start + int(size)
                offset = end + 1  # a newline follows each blob
                yield output[start:end]

    def setting(self, name: str, default: str) -> str:
        return self.text("config", "--default", default, "--get", name)

    def is_set(self, name: str) -> bool:
        """Whether a boolean setting is on, in any of git's spellings."""
        return self.text("config", "--type=bool", "--default", "false", "--get", name) == "true"

    def path_of(self, name: str) -> Path:
        """Return the path of a file or folder in the git directory that all working trees share."""
        return self.top / self.text("rev-parse", "--git-common-dir") / name

    def is_shallow(self) -> bool:
        return self.text("rev-parse", "--is-shallow-repository") == "true"

    def has(self, commit: str) -> bool:
        try:
            self.git("cat-file", "-e", f"{commit}^{{commit}}")
        except GateError:
            return False
        return True

    def parents(self) -> list[str]:
        """Return the parents of the checked-out commit, even if a shallow clone lacks them."""
        header = self.git("cat-file", "commit", "HEAD").partition(b"\n\n")[0].split(b"\n")
        return [line.split()[1].decode() for line in header if line.startswith(b"parent ")]

    def outside_sparse_checkout(self) -> set[str]:
        """Return the tracked files that a sparse checkout leaves out."""
        skipped = (entry[2:] for entry in self.entries("ls-files", "-t", "-z") if entry.startswith("S "))
        return {name for name in skipped if not os.path.lexists(self.top / name)}

    @contextmanager
    def seeing_every_change(self) -> Iterator["Repository"]:
        """Yield this repository with a copy of its index, in which no file on disk is assumed to be unchanged.

        The copy also protects the user's index, since git writes to the index when it finds that a file is unchanged.
        """
        with tempfile.TemporaryDirectory() as folder:
            index = shutil.copy2(self.top / self.text("rev-parse", "--git-path", "index"), folder)
            copy = self.with_index(Path(index))
            # `ls-files -v` tags a file with S for skip-worktree, and in lower case for assume-unchanged.
            marked = [entry[2:] for entry in copy.entries("ls-files", "-v", "-z") if entry[0] in "Ssh"]
            names = b"".join(os.fsencode(name) + b"\0" for name in marked if os.path.lexists(self.top / name))
            if names:
                copy.git("update-index", "--no-assume-unchanged", "-z", "--stdin", feed=names)
                copy.git("update-index", "--no-skip-worktree", "-z", "--stdin", feed=names)
            yield copy


def head_commit(folder: Path) -> str | None:
    """Return the checked-out commit, or `GITHUB_SHA` if git cannot tell."""
    try:
        return Repository.around(folder).text("rev-parse", "--verify", "HEAD")
    except GateError:
        return os.environ.get("GITHUB_SHA")


def tracked_files(folder: Path) -> dict[str, str | None]:
    """Return the blob of each tracked file under a folder, or None for a modified file. Empty without git."""
    try:
        repository = Repository.around(folder)
        here = ("-C", str(folder), "ls-files", "-z")
        staged = (entry.split("\t", 1) for entry in repository.entries(*here, "--stage"))
        blobs: dict[str, str | None] = {name: metadata.split()[1] for metadata, name in staged}
        with repository.seeing_every_change() as copy:
            return blobs | dict.fromkeys(copy.entries(*here, "--modified"))
    except (GateError, FileNotFoundError):  # a new repository has no index
        return {}


@dataclass(frozen=True)
class Commit:
    """A commit's hash, together with its repository."""

    repository: Repository
    commit: str

    @classmethod
    def find(cls, folder: Path, ref: str) -> "Commit":
        """Resolve `ref` in the repository that contains `folder`, or raise a `UsageError` that says what to do."""
        try:
            repository = Repository.around(folder)
            shallow = repository.is_shallow()
        except GateError as error:
            raise UsageError(f"{ref}: comparing with a revision needs a git repository. {error}") from None
        try:
            return cls(repository, repository.text("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"))
        except GateError as error:
            if shallow:
                raise UsageError(
                    f"{ref}: is not in this shallow clone. Run `git fetch --unshallow`, or give actions/checkout "
                    f"`fetch-depth: 0`. {error}"
                ) from None
            branches = repository.text("for-each-ref", "--count=5", "--format=%(refname:short)", "refs/heads").split()
            hint = f" Among the branches are {', '.join(branches)}." if branches else ""
            raise UsageError(f"{ref}: no such revision. Check the name, or run `git fetch`.{hint} {error}") from None

    @property
    def top(self) -> Path:
        return self.repository.top

    def _tree(self, *paths: str) -> Iterator[tuple[str, str, str]]:
        """Yield the name, mode and object of each tree entry, except those that a sparse checkout leaves out."""
        absent = self.repository.outside_sparse_checkout()
        for entry in self.repository.entries("--literal-pathspecs", "ls-tree", "-r", "-z", self.commit, "--", *paths):
            metadata, _, name = entry.partition("\t")
            if name not in absent:
                yield name, metadata.split()[0], metadata.split()[2]

    def files(self, path: Path) -> dict[Path, bytes]:
        """Return the contents at this commit of the file, or of all files, under a path of the working tree."""
        if not path.resolve().is_relative_to(self.top):
            return {}
        tree = self._tree(path.resolve().relative_to(self.top).as_posix())
        blobs = {name: blob for name, mode, blob in tree if mode != _SUBMODULE_MODE}
        found = {}
        for file, data in zip(blobs, self.repository.contents(list(blobs.values())), strict=True):
            if data is None:
                raise GateError(f"This clone lacks {file} of commit {self.commit[:12]}.")
            found[self.top / file] = data
        return found

    def last_change_of(self, path: Path) -> str:
        """Return the latest commit, up to this one, that changed a file, or an empty string if there is none."""
        if not path.resolve().is_relative_to(self.top):
            return ""
        return self.repository.text("--literal-pathspecs", "rev-list", "-1", self.commit, "--", str(path.resolve()))

    def _git_dir_of_removed_submodule(self, name: str) -> Path | None:
        """Return the git directory of a submodule that has been moved or removed since this commit."""
        words = ("config", "-z", "--blob", f"{self.commit}:.gitmodules", "--list")
        for entry in self.repository.entries(*words):
            key, _, value = entry.partition("\n")
            if key.endswith(".path") and value == name:
                return self.repository.path_of("modules") / key.removeprefix("submodule.").removesuffix(".path")
        return None

    def submodules(self) -> dict[str, "Commit"]:
        """Return this commit's submodules by path, for those that the clone has. It may still lack their commits."""
        found = {}
        for name, mode, commit in self._tree():
            if mode != _SUBMODULE_MODE:
                continue
            folder = self.top / name
            env = self.repository.env
            if (folder / ".git").exists():
                found[name] = Commit(Repository(folder, folder / ".git", env), commit)
            elif not folder.exists():
                git_dir = self._git_dir_of_removed_submodule(name)
                if git_dir and git_dir.is_dir():
                    found[name] = Commit(Repository(git_dir, git_dir, env), commit)  # it has no working tree
        return found

    @property
    def has_working_tree(self) -> bool:
        return self.top != self.repository.git_dir

    def changed_files(self) -> dict[Path, str]:
        """Return the tracked files that differ from this commit in the working tree and its submodules.

        Each comes with git's status letter, such as A for added.
        """
        words = ("diff", "--name-status", "--no-renames", "--no-relative", "--ignore-submodules=all", "-z")
        with self.repository.seeing_every_change() as copy:
            entries = copy.entries(*words, self.commit, "--")
        changed = {self.top / name: letter for letter, name in zip(entries[::2], entries[1::2], strict=True)}
        for name, submodule in self.submodules().items():
            if submodule.has_working_tree and submodule.repository.has(submodule.commit):
                changed |= submodule.changed_files()
            else:  # it cannot be compared, so it counts as modified
                changed[self.top / name] = "M"
        return changed

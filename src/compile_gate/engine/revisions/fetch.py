"""For CI: which commit a checkout is based on, and getting all of it while there are credentials."""

import tempfile
from pathlib import Path

from compile_gate.engine.revisions.git import Commit, Repository
from compile_gate.engine.revisions.layout import Layout


def is_merge_of(repository: Repository, head: str | None) -> bool:
    """Whether the checkout is the merge that GitHub makes of a pull request with this head."""
    parents = repository.parents()
    return len(parents) == 2 and parents[1] == head


def base_of(repository: Repository, base: str, head: str | None) -> str:
    """The first parent of a pull request's merge is its base. The event's own idea of that may lag behind."""
    return repository.parents()[0] if is_merge_of(repository, head) else base


def _is_partial(repository: Repository) -> bool:
    return repository.is_set("remote.origin.promisor")


def _fetch(repository: Repository, commit: str) -> None:
    if not repository.has(commit):
        depth = ["--depth=1"] if repository.is_shallow() else []
        repository.git("fetch", "--no-tags", "--no-recurse-submodules", *depth, "origin", commit)


def _fetch_commits(revision: Commit) -> bool:
    """Fetch it and its submodules. Returns whether any of them is a partial clone."""
    _fetch(revision.repository, revision.commit)
    return any([_is_partial(revision.repository), *map(_fetch_commits, revision.submodules().values())])


def fetch_whole(revision: Commit) -> None:
    if _fetch_commits(revision):  # a partial clone gets its files only when they are needed
        with tempfile.TemporaryDirectory() as folder:
            Layout(Path(folder)).check_out(revision)


def fetch_head(repository: Repository, head: str | None) -> None:
    """As much of a pull request's head as it takes to find a line of the merge in it."""
    if head and is_merge_of(repository, head):
        _fetch(repository, head)
        if _is_partial(repository):
            repository.git("diff", "--numstat", "--no-textconv", "HEAD", head)

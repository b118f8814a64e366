"""Finds the base commit of a CI checkout, and fetches all of it while credentials are available."""

import tempfile
from pathlib import Path

from compile_gate.engine.revisions.git import Commit, Repository
from compile_gate.engine.revisions.layout import Checkout
from compile_gate.errors import GateError

# How many more commits a shallow clone fetches in each round of the search for a merge base. Then it fetches all.
_DEEPEN_STEPS = (50, 500, 5000)
_FETCH = ("fetch", "--no-tags", "--no-recurse-submodules")


def is_merge_of(repository: Repository, head: str | None) -> bool:
    """Whether the checkout is the merge that GitHub makes of a pull request with this head."""
    parents = repository.parents()
    return len(parents) == 2 and parents[1] == head


def base_of_checkout(repository: Repository, base: str, head: str | None) -> str:
    """Return the first parent if the checkout is a pull request's merge commit, and otherwise `base`.

    The base commit that GitHub's event names may be out of date.
    """
    if is_merge_of(repository, head):
        return repository.parents()[0]
    return base


def branch_tip(repository: Repository, branch: str) -> str:
    """Return the ref of a branch: the remote's if the clone has it, and else the local one."""
    for ref in (f"refs/remotes/origin/{branch}", f"refs/heads/{branch}"):
        if repository.has(ref):
            return ref
    raise GateError(f"This clone lacks the branch {branch}.")


def _merge_base(repository: Repository, other: str) -> str | None:
    try:
        return repository.text("merge-base", "HEAD", other)
    except GateError:
        return None


def fork_point(repository: Repository, other: str) -> str:
    """Return the merge base of the checkout and `other`, but never the checkout itself.

    If `other` already contains the checkout, as with a tagged release, its first parent is returned. Compared with
    itself, every failure would look inherited.
    """
    merge_base = _merge_base(repository, other)
    if merge_base is None:
        raise GateError(f"In this clone, the checkout has no commit in common with {other}.")
    if merge_base != repository.text("rev-parse", "HEAD"):
        return merge_base
    parents = repository.parents()
    if not parents:
        raise GateError("The checkout is the repository's first commit.")
    return parents[0]


def _knows_merge_base(repository: Repository, other: str) -> bool:
    """Whether there is a merge base, and the commits that a shallow clone lacks cannot hide a later one."""
    if not repository.is_shallow():
        return True
    merge_base = _merge_base(repository, other)
    if merge_base is None:
        return False
    cut_off = set(repository.path_of("shallow").read_text().split())
    return cut_off.isdisjoint(repository.text("rev-list", "HEAD", other, f"^{merge_base}", "--").split())


def fetch_branch(repository: Repository, branch: str) -> None:
    """Fetch a branch's tip. A runner that keeps its clone between jobs may have an old one."""
    depth = ["--depth=1"] if repository.is_shallow() else []
    repository.git(*_FETCH, *depth, "origin", f"+refs/heads/{branch}:refs/remotes/origin/{branch}")


def fetch_to_merge_base(repository: Repository, other: str) -> None:
    """Fetch the history of the checkout and of `other`, as far back as their merge base."""
    _fetch(repository, other)
    tips = repository.text("rev-parse", "HEAD", other).split()
    deepen_flags = [f"--deepen={commits}" for commits in _DEEPEN_STEPS]
    for further in (*deepen_flags, "--unshallow"):
        if _knows_merge_base(repository, other):
            return
        repository.git(*_FETCH, further, "origin", *tips)


def _is_partial(repository: Repository) -> bool:
    return repository.is_set("remote.origin.promisor")


def _fetch(repository: Repository, commit: str) -> None:
    if not repository.has(commit):
        depth = ["--depth=1"] if repository.is_shallow() else []
        repository.git(*_FETCH, *depth, "origin", commit)


def _fetch_commits(revision: Commit) -> bool:
    """Fetch a commit and its submodules' commits, and return whether any of the repositories is a partial clone."""
    _fetch(revision.repository, revision.commit)
    any_is_partial = _is_partial(revision.repository)
    for submodule in revision.submodules().values():
        if _fetch_commits(submodule):
            any_is_partial = True
    return any_is_partial


def fetch_with_submodules(revision: Commit) -> None:
    """Fetch everything needed to check out a commit later, including its submodules and files."""
    if _fetch_commits(revision):  # a partial clone gets its files only when they are needed
        with tempfile.TemporaryDirectory() as folder:
            Checkout(Path(folder)).check_out(revision)


def fetch_head(repository: Repository, head: str | None) -> None:
    """Fetch enough of a pull request's head to map the merge commit's line numbers to it."""
    if head and is_merge_of(repository, head):
        _fetch(repository, head)
        if _is_partial(repository):
            repository.git("diff", "--numstat", "--no-textconv", "HEAD", head)

"""The GitHub action's first step, which fetches the base revision with the job's token.

The step that measures does not get the token. This step runs without the job's packages, so that none of the user's
code can run in it. So it, and the gate's modules that it imports, may use no third-party package.
"""

import base64
import dataclasses
import os
from pathlib import Path
from urllib.parse import urlsplit

from compile_gate.engine.revisions import fetch
from compile_gate.engine.revisions.git import Commit, Repository
from compile_gate.errors import GateError
from compile_gate.github.event import WorkflowEvent
from compile_gate.github.step import write_outputs


def _credentials(server_url: str, token: str) -> dict[str, str]:
    """Return the environment variables that make git use the token.

    As variables, the settings reach no file and no list of arguments. They apply only to this server.
    """
    header = "Authorization: Basic " + base64.b64encode(f"x-access-token:{token}".encode()).decode()
    settings = [
        (f"http.{server_url}/.extraheader", ""),  # drops a header that the runner has
        (f"http.{server_url}/.extraheader", header),
        (f"url.{server_url}/.insteadOf", f"git@{urlsplit(server_url).hostname}:"),  # as submodules are often named
    ]
    first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    variables = {"GIT_CONFIG_COUNT": str(first + len(settings))}
    for number, (key, value) in enumerate(settings, first):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def base_commit(repository: Repository, event: WorkflowEvent | None) -> str:
    """Return the base commit, which is the one from which the checkout may have inherited failures."""
    if event and event.target_branch:  # a merge queue, a tag, or a push to another branch than the default one
        return fetch.fork_point(repository, fetch.branch_tip(repository, event.target_branch))
    if not event or not event.base_sha:
        raise GateError("This event names no base commit.")
    if event.forced:  # a force push
        return fetch.fork_point(repository, event.base_sha)
    return fetch.base_of_checkout(repository, event.base_sha, event.head_sha)


def _fetch_base(repository: Repository, event: WorkflowEvent) -> None:
    if event.target_branch:
        fetch.fetch_branch(repository, event.target_branch)
        fetch.fetch_to_merge_base(repository, fetch.branch_tip(repository, event.target_branch))
    elif event.base_sha and event.forced:
        fetch.fetch_to_merge_base(repository, event.base_sha)
    fetch.fetch_with_submodules(Commit(repository, base_commit(repository, event)))


def _fetch(repository: Repository, event: WorkflowEvent) -> None:
    """Fetch the revision to compare with, and the event's head commit."""
    against = os.environ.get("INPUT_AGAINST", "").strip()
    if against not in ("", "base"):
        fetch.fetch_with_submodules(Commit(repository, Commit.find(repository.top, against).commit))
    elif event.has_base:
        _fetch_base(repository, event)
    fetch.fetch_head(repository, event.head_sha)


def _fetch_with(token: str, event: WorkflowEvent) -> None:
    """Fetch with the token. If that fails, try again with the checkout's own credentials."""
    repository = Repository.around(Path.cwd())
    credentials = {}
    if token:
        credentials = _credentials(event.server_url, token)
    try:
        _fetch(dataclasses.replace(repository, env=credentials), event)
    except GateError as token_error:
        try:  # the checkout may have kept credentials with more access, as for private submodules
            _fetch(repository, event)
        except GateError:
            raise token_error from None


def main() -> None:
    """Fetch the base revision. Report a failure in the output `problem`, and leave it to the later steps."""
    token = os.environ.pop("GITHUB_TOKEN", "").strip()
    event = WorkflowEvent.read(os.environ)
    try:
        if event and (event.has_base or os.environ.get("INPUT_AGAINST")):
            _fetch_with(token, event)
    except (GateError, OSError) as error:
        write_outputs({"problem": error})

"""The facts about this workflow run, read from the standard GITHUB_* variables and the event's payload."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def dig(tree: Any, path: str) -> Any:
    """Return the value at a dotted path in parsed JSON, or None if it is missing."""
    for key in path.split("."):
        if not isinstance(tree, dict):
            return None
        tree = tree.get(key)
    return tree


def _number(value: object) -> int | None:
    """Return the value as a whole number, or None if it is not one."""
    if re.fullmatch(r"[0-9]{1,18}", str(value)):
        return int(str(value))
    return None


def _sha(value: object) -> str | None:
    """Return the value if it is a commit hash, and None otherwise. GitHub's hash of all zeros gives None."""
    if not isinstance(value, str) or not re.fullmatch(r"[0-9a-f]{7,64}", value):
        return None
    if set(value) == {"0"}:
        return None
    return value


def _pull_number(payload: Any, ref: str) -> int | None:
    """Return the pull request's number from the payload, or else from the name of the merge queue's branch or `ref`."""
    number = dig(payload, "pull_request.number")
    if number:
        return _number(number)
    queue_branch = str(dig(payload, "merge_group.head_ref"))
    found = re.search(r"/pr-(\d+)-[0-9a-f]+$", queue_branch)
    if not found:
        found = re.match(r"refs/pull/(\d+)/", ref)
    if not found:
        return None
    return _number(found[1])


def _target_branch(name: str, payload: Any, ref: str) -> str | None:
    """Return the branch that a merge group is queued for, or the default branch for a push to anything else."""
    queued_for = dig(payload, "merge_group.base_ref")
    if isinstance(queued_for, str):
        return queued_for.removeprefix("refs/heads/")
    default_branch = dig(payload, "repository.default_branch")
    if name == "push" and isinstance(default_branch, str) and ref != f"refs/heads/{default_branch}":
        return default_branch
    return None


@dataclass(frozen=True)
class WorkflowEvent:
    """The event that started this workflow run.

    `run_id` is the run that measured. For a `workflow_run` event, that is not the run that reports.

    With a `target_branch`, the base is the merge base with that branch, and there is no `base_sha`. The commit that
    such an event names is the branch's own last push, or the entry ahead in the merge queue, and neither has been
    merged.
    """

    name: str
    repository: str
    server_url: str
    run_id: int | None
    head_sha: str | None
    base_sha: str | None
    pull: int | None
    head_label: str | None
    from_fork: bool
    attempt: int = 1
    target_branch: str | None = None
    forced: bool = False  # a force push, which may have discarded `base_sha`

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "WorkflowEvent | None":
        """Return the event, or None if GITHUB_REPOSITORY does not name a repository."""
        repository = environ.get("GITHUB_REPOSITORY", "")
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
            return None
        try:
            payload = json.loads(Path(environ.get("GITHUB_EVENT_PATH", "")).read_bytes())
        except (OSError, ValueError):
            payload = {}

        def first(*paths: str) -> Any:
            """Return the first value at these paths of the payload that is not empty, or None."""
            for path in paths:
                value = dig(payload, path)
                if value:
                    return value
            return None

        name = environ.get("GITHUB_EVENT_NAME", "")
        ref = environ.get("GITHUB_REF", "")
        run_id = first("workflow_run.id") or environ.get("GITHUB_RUN_ID")
        attempt = first("workflow_run.run_attempt") or environ.get("GITHUB_RUN_ATTEMPT")

        head_sha = _sha(first("pull_request.head.sha", "merge_group.head_sha", "workflow_run.head_sha", "after"))
        if not head_sha:
            head_sha = _sha(environ.get("GITHUB_SHA"))

        target_branch = _target_branch(name, payload, first("ref") or ref)
        base_sha = None
        if not target_branch:
            base_sha = _sha(first("pull_request.base.sha", "merge_group.base_sha", "before"))

        owner = first("workflow_run.head_repository.owner.login")
        head_label = None
        if owner:
            head_label = f"{owner}:{first('workflow_run.head_branch')}"

        source = first("pull_request.head.repo.full_name", "workflow_run.head_repository.full_name")
        from_fork = name == "workflow_run"  # assumed, unless the payload names the repository
        if source is not None:
            from_fork = source != repository

        return cls(
            name=name,
            repository=repository,
            server_url=environ.get("GITHUB_SERVER_URL", "https://github.com").rstrip("/"),
            run_id=_number(run_id),
            attempt=_number(attempt) or 1,
            head_sha=head_sha,
            base_sha=base_sha,
            target_branch=target_branch,
            forced=first("forced") is True,
            pull=_pull_number(payload, ref),
            head_label=head_label,
            from_fork=from_fork,
        )

    @property
    def has_base(self) -> bool:
        return bool(self.base_sha or self.target_branch)

    @property
    def run_url(self) -> str:
        if not self.run_id:
            return ""
        return f"{self.server_url}/{self.repository}/actions/runs/{self.run_id}"

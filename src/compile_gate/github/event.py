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
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _number(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,18}", str(value)) else None


def _sha(value: object) -> str | None:
    """Return the value if it is a commit hash, and None otherwise. GitHub's hash of all zeros gives None."""
    return value if isinstance(value, str) and re.fullmatch(r"[0-9a-f]{7,64}", value) and value.strip("0") else None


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
            return next(filter(None, (dig(payload, path) for path in paths)), None)

        name = environ.get("GITHUB_EVENT_NAME", "")
        queued = re.search(r"/pr-(\d+)-[0-9a-f]+$", str(first("merge_group.head_ref")))
        in_ref = re.match(r"refs/pull/(\d+)/", environ.get("GITHUB_REF", ""))
        owner = first("workflow_run.head_repository.owner.login")
        source = first("pull_request.head.repo.full_name", "workflow_run.head_repository.full_name")
        target_branch = _target_branch(name, payload, first("ref") or environ.get("GITHUB_REF", ""))
        base_sha = _sha(first("pull_request.base.sha", "merge_group.base_sha", "before"))
        return cls(
            name=name,
            repository=repository,
            server_url=environ.get("GITHUB_SERVER_URL", "https://github.com").rstrip("/"),
            run_id=_number(first("workflow_run.id") or environ.get("GITHUB_RUN_ID")),
            attempt=_number(first("workflow_run.run_attempt") or environ.get("GITHUB_RUN_ATTEMPT")) or 1,
            head_sha=_sha(first("pull_request.head.sha", "merge_group.head_sha", "workflow_run.head_sha", "after"))
            or _sha(environ.get("GITHUB_SHA")),
            base_sha=None if target_branch else base_sha,
            target_branch=target_branch,
            forced=first("forced") is True,
            pull=_number(first("pull_request.number") or ((found := queued or in_ref) and found[1])),
            head_label=f"{owner}:{first('workflow_run.head_branch')}" if owner else None,
            from_fork=source != repository and (source is not None or name == "workflow_run"),
        )

    @property
    def has_base(self) -> bool:
        return bool(self.base_sha or self.target_branch)

    @property
    def run_url(self) -> str:
        return f"{self.server_url}/{self.repository}/actions/runs/{self.run_id}" if self.run_id else ""

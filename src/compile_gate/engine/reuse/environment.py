"""Decides which environment variables a case depends on if it scans the whole environment."""

import os
import re
from pathlib import Path

from compile_gate.engine.workers.launcher import without_secrets
from compile_gate.schema.cases import matches

# These variables only identify a run's job, commit or terminal. They differ from run to run, so a case that depended
# on them would never be reused. The names come from each system's list of the variables that it sets.
_PER_RUN = (
    *("GITHUB_RUN_*", "GITHUB_SHA", "GITHUB_WORKFLOW_SHA", "GITHUB_WORKFLOW_REF", "GITHUB_REF", "GITHUB_REF_*"),
    *("GITHUB_HEAD_REF", "GITHUB_BASE_REF", "GITHUB_ACTOR", "GITHUB_ACTOR_ID", "GITHUB_TRIGGERING_ACTOR"),
    *("GITHUB_EVENT_NAME", "GITHUB_EVENT_PATH", "GITHUB_ACTION", "GITHUB_JOB"),
    *("RUNNER_NAME", "RUNNER_TRACKING_ID", "RUNNER_TEMP"),
    *("CI_JOB_*", "CI_PIPELINE_*", "CI_COMMIT_*", "CI_MERGE_REQUEST_*", "CI_CONCURRENT_*"),  # GitLab
    *("BUILDKITE_BUILD_*", "BUILDKITE_JOB_ID", "BUILDKITE_STEP_ID", "BUILDKITE_COMMIT", "BUILDKITE_MESSAGE"),
    *("BUILD_ID", "BUILD_NUMBER", "BUILD_TAG", "BUILD_URL", "BUILD_DISPLAY_NAME", "GIT_COMMIT"),  # Jenkins
    *("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_TASK_PID", "INVOCATION_ID", "JOURNAL_STREAM", "SYSTEMD_EXEC_PID"),
    *("SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "SSH_AUTH_SOCK", "TMUX", "TMUX_PANE", "WINDOWID", "XDG_SESSION_ID"),
    *("HOSTNAME", "OLDPWD", "SHLVL", "_", "PYTEST_CURRENT_TEST"),
)
_WORD = re.compile(r"\w{2,}")
# Matches a quoted part of a variable's name, such as "GITHUB_" or "CI_". A lower-case word must end in an underscore,
# because plain ones such as "build" are too common.
_QUOTED_PART = re.compile(r"""["']\^?([A-Z_]{3,}|[a-z_]+_(?=["']))""")


def _is_per_run(name: str) -> bool:
    return any(matches(pattern, name) for pattern in _PER_RUN)


def lasting_names() -> set[str]:
    """Return the names of the variables that a worker gets, except those that differ in every run."""
    return {name for name in without_secrets() if not _is_per_run(name)}


def picked_by(source: Path) -> set[str]:
    """Return the per-run variables that a source file may pick from a scan of the environment.

    The file counts as picking a variable if it contains the name, or a quoted part of the name.
    """
    try:
        text = source.read_text(encoding="utf-8", errors="replace")
    except OSError:  # the code has no file, as when it comes from `exec`
        return set()
    words = set(_WORD.findall(text.upper()))
    parts = {part.upper() for part in _QUOTED_PART.findall(text)}
    picked = set()
    for name in filter(_is_per_run, os.environ):
        if name in words or any(part in name for part in parts):
            picked.add(name)
    return picked

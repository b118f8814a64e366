"""Names the artifacts of a GitHub run, and posts the report as a comment on its pull request."""

import hashlib
import os
import re
import sys
from contextlib import closing

from compile_gate.github import job
from compile_gate.github.event import WorkflowEvent
from compile_gate.report import terminal, text
from compile_gate.report.markdown import Setting
from compile_gate.schema.baselines import portable
from compile_gate.schema.results import Results
from compile_gate.text.masking import mask, mask_message

_ARTIFACT = re.compile(r"compile-gate[\w.~=+,\]-]{1,240}", re.ASCII)
# With more artifacts, the command fetches by pattern, and `refresh` picks each job's last attempt.
_MAX_NAMED_ARTIFACTS = 32


def artifact_prefix(name: str) -> str:
    """Return the prefix of this gate's artifact names, which no other gate's artifacts begin with."""
    if not name:
        return "compile-gate.results."
    safe_name = portable(name).replace(".", "_").replace("[", "_")
    return f"compile-gate.{safe_name}."


def setting_on_github(event: WorkflowEvent, name: str, results: Results) -> Setting:
    """Return the report's `Setting` for a GitHub run, including the command that downloads the results.

    That command fetches only the artifacts that hold these results, into a folder that no other attempt uses.
    """
    if event.run_id is None:
        return Setting(name=name, from_fork=event.from_fork)
    names = sorted(upload.name for upload in results.uploads)
    wanted = []
    if 0 < len(names) <= _MAX_NAMED_ARTIFACTS and all(map(_ARTIFACT.fullmatch, names)):
        for artifact in names:
            wanted += ["-n", artifact]
    else:
        wanted += ["-p", f"{artifact_prefix(name)}*"]
    digest = hashlib.sha256(repr(wanted).encode()).hexdigest()[:6]
    folder = f"/tmp/compile-gate-{event.run_id}-{event.attempt}-{digest}"
    fetch = text.command("gh", "run", "download", str(event.run_id), *wanted, "-D", folder)
    return Setting(name, event.run_url, fetch, (folder,), event.from_fork)


def post_comment(body: str, event: WorkflowEvent | None, name: str, *, create: bool = True) -> None:
    """Post or update the pull request's comment. A failure to post is a warning, and never changes the verdict."""
    from compile_gate.github.api import Api, ApiError
    from compile_gate.github.comment import StickyComment, find_pull

    token = os.environ.get("GITHUB_TOKEN", "")
    if not token:
        token = os.environ.get("GH_TOKEN", "")
    token = token.strip()
    try:
        if event is None or not token:
            raise ApiError("GITHUB_REPOSITORY and GITHUB_TOKEN must be set")
        with closing(Api(os.environ.get("GITHUB_API_URL", "https://api.github.com"), token)) as api:
            pull = find_pull(api, event)
            if pull:
                outcome = StickyComment(api, event, pull, name, os.environ).post(mask(body), create=create)
            else:
                outcome = "No open pull request has this commit as its head, so no comment was posted."
        terminal.write([outcome], sys.stderr)
    except Exception as error:
        hint = ""
        if getattr(error, "status", None) == 403:
            hint = " The job needs `pull-requests: write`; a fork's run never has it, and needs the workflow for forks."
        message = text.one_line(f"The comment was not posted: {mask_message(str(error))}.{hint}")
        terminal.write([f"warning: {message}"], sys.stderr)
        if os.environ.get("GITHUB_ACTIONS") == "true":
            print(job.annotation("warning", "compile-gate", message))

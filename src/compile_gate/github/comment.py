"""The sticky comment: one comment for each gate and pull request, which later runs update."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from compile_gate.github.api import ATTEMPTS, Api, ApiError
from compile_gate.github.event import WorkflowEvent, dig

_MARKER = re.compile(r"<!-- compile-gate name=(\S*) commit=(\w*) run=(\d*) -->")
_ACTIONS_BOT = "github-actions[bot]"


@dataclass(frozen=True)
class _Posted:
    """A comment that this gate posted earlier."""

    id: int
    commit: str
    run_id: int
    body: str


def _token_login(api: Api, environ: Mapping[str, str]) -> str:
    """Return the login that the token posts as.

    A person's token can ask the REST API for its user. An app's token, such as GITHUB_TOKEN, can only ask GraphQL.
    """
    with suppress(ApiError):
        login = dig(api.get("user"), "login")
        if login:
            return str(login)
    with suppress(ApiError):
        reply = api.request("POST", environ.get("GITHUB_GRAPHQL_URL", "graphql"), {"query": "{ viewer { login } }"})
        login = dig(reply.json(), "data.viewer.login")
        if login:
            return str(login).removesuffix("[bot]") + "[bot]"
    return _ACTIONS_BOT


def find_pull(api: Api, event: WorkflowEvent) -> int | None:
    """Return the number of the event's pull request, or else of an open one whose head is the measured commit.

    Only the event decides this, and never the contents of the results.
    """
    if event.pull or not event.head_sha:
        return event.pull
    repository = f"repos/{event.repository}"
    if event.head_label:
        path = f"{repository}/pulls?{urlencode({'state': 'open', 'head': event.head_label})}"
    else:
        path = f"{repository}/commits/{event.head_sha}/pulls"
    for pull in api.pages(path):
        if dig(pull, "head.sha") == event.head_sha and pull.get("state", "open") == "open":
            return int(pull["number"])
    return None


class StickyComment:
    """The comment of one gate on one pull request. A hidden marker in its first line identifies it."""

    def __init__(self, api: Api, event: WorkflowEvent, pull: int, name: str, environ: Mapping[str, str]) -> None:
        self._api = api
        self._event = event
        self._pull = pull
        self._name = quote(name, safe="").replace("--", "-%2D")
        self._repository = f"repos/{event.repository}"
        self._environ = environ
        self._author: str | None = None

    def _existing(self) -> list[_Posted]:
        """Return this gate's comments on the pull request. Anyone can paste a marker, so the author must match too."""
        found = []
        for comment in self._api.pages(f"{self._repository}/issues/{self._pull}/comments?per_page=100"):
            body = dig(comment, "body") or ""
            marker = _MARKER.match(body)
            if not marker:
                continue
            name, commit, run_id = marker.groups()
            if name != self._name:
                continue
            if not self._author:
                self._author = _token_login(self._api, self._environ)
            if dig(comment, "user.login") == self._author:
                found.append(_Posted(int(comment["id"]), commit, int(run_id or 0), body))
        return found

    def _is_newer(self, posted: _Posted) -> bool:
        """Whether a posted comment is about a newer commit than this run's.

        The pull request's head decides, since a run that is started again keeps its old id. If the head is unknown or
        is neither commit, the run ids decide.
        """
        if posted.commit == self._event.head_sha:
            return False
        head = None
        if self._event.name != "merge_group":
            with suppress(ApiError):
                head = dig(self._api.get(f"{self._repository}/pulls/{self._pull}"), "head.sha")
        if head and head in (posted.commit, self._event.head_sha):
            return bool(head == posted.commit)
        return posted.run_id > (self._event.run_id or 0)

    def _try(self, body: str, create: bool) -> str:
        """Make one attempt to post or update the comment, and return a sentence that says what was done."""
        existing = self._existing()
        if not existing:
            if not create:
                return "Nothing changed, so no comment was posted."
            self._api.request("POST", f"{self._repository}/issues/{self._pull}/comments", {"body": body})
            return f"Posted the comment on pull request {self._pull}."
        if any(map(self._is_newer, existing)):
            return "The comment is about a newer commit, and was left alone."
        first, *duplicates = existing
        if first.body != body:
            self._api.request("PATCH", f"{self._repository}/issues/comments/{first.id}", {"body": body})
        for duplicate in duplicates:  # left by two runs that both found no comment, and both posted
            with suppress(ApiError):
                self._api.request("DELETE", f"{self._repository}/issues/comments/{duplicate.id}")
        return f"Updated the comment on pull request {self._pull}."

    def post(self, markdown: str, *, create: bool = True) -> str:
        """Post or update the comment, and return a sentence that says what was done.

        Each attempt lists the comments again, so that a retry never posts a second one.
        """
        event = self._event
        marker = f"<!-- compile-gate name={self._name} commit={event.head_sha or ''} run={event.run_id or ''} -->"
        body = f"{marker}\n{markdown}"
        for attempt in range(ATTEMPTS - 1):
            try:
                return self._try(body, create)
            except ApiError as error:
                if not error.uncertain and error.status != 404:  # 404: deleted since it was listed
                    raise
                self._api.wait(2.0**attempt, error)
        return self._try(body, create)

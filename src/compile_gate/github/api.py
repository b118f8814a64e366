"""A small client of GitHub's REST API that waits out rate limits, and sends the token only to the API's origin."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import httpx

from compile_gate.schema.versions import VERSION

ATTEMPTS = 4
_MAX_WAIT_S = 180  # over all waits: the runner is expensive, and the verdict does not depend on the comment
_MAX_REDIRECTS = 5
_MAX_PAGES = 100


class ApiError(Exception):
    """A request to GitHub failed.

    `status` is None if no response came. If `uncertain`, the request may still have taken effect.
    """

    def __init__(self, message: str, status: int | None = None, *, uncertain: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.uncertain = uncertain


def _message(response: httpx.Response) -> str:
    try:
        return str(response.json()["message"])
    except (ValueError, KeyError, TypeError):
        return response.reason_phrase


def _rate_limit_wait(response: httpx.Response, attempt: int) -> float | None:
    """Return the seconds to wait before a retry, or None if the response is not a rate limit."""
    if response.status_code not in (403, 429):
        return None
    headers = response.headers
    if headers.get("retry-after", "").isdecimal():
        return float(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(1.0, float(headers["x-ratelimit-reset"]) - time.time())
    if response.status_code == 429 or "rate limit" in _message(response).lower():
        return 60.0 * 2.0**attempt
    return None


class Api:
    """A connection to GitHub's API, authenticated with one token."""

    def __init__(self, url: str, token: str, sleep: Callable[[float], None] = time.sleep) -> None:
        self._base = httpx.URL(url.rstrip("/") + "/")
        self._sleep = sleep
        self._waited_s = 0.0
        headers = {
            "Authorization": f"Bearer {token}",
            "Accept": "application/vnd.github+json",
            "X-GitHub-Api-Version": "2022-11-28",
            "User-Agent": f"compile-gate/{VERSION}",
        }
        authorities = httpx.create_ssl_context()
        authorities.load_default_certs()  # also trust the system's certificates, which may include a company's own
        self._client = httpx.Client(headers=headers, timeout=20, verify=authorities)

    def close(self) -> None:
        self._client.close()

    def wait(self, seconds: float, why: ApiError) -> None:
        """Sleep before a retry, or raise `why` if the total wait would exceed the limit."""
        if self._waited_s + seconds > _MAX_WAIT_S:
            raise why
        self._waited_s += seconds
        self._sleep(seconds)

    def _send(self, method: str, url: httpx.URL, body: object) -> httpx.Response:
        """Send one request, and follow its redirects within the API's origin.

        Redirects are followed by hand, since the HTTP library would turn a POST into a GET.
        """
        for _ in range(_MAX_REDIRECTS):
            if (url.scheme, url.host, url.port) != (self._base.scheme, self._base.host, self._base.port):
                raise ApiError(f"refused to send the token to {url.host}")
            response = self._client.request(method, url, json=body)
            if response.status_code not in (301, 302, 307, 308) or "location" not in response.headers:
                return response
            url = url.join(response.headers["location"])
        raise ApiError("too many redirects")

    def request(self, method: str, path: str, body: object = None) -> httpx.Response:
        """Send a request, and retry after rate limits, network errors and server errors.

        A POST that may have arrived is not repeated here, since that could post twice.
        """
        for attempt in range(ATTEMPTS):
            try:
                response = self._send(method, self._base.join(path), body)
            except httpx.HTTPError as failure:
                error = ApiError(f"{type(failure).__name__}: {failure}", uncertain=True)
                wait_s = None
            else:
                if response.is_success:
                    return response
                status = response.status_code
                error = ApiError(f"{status} {_message(response)}", status, uncertain=status >= 500)
                wait_s = _rate_limit_wait(response, attempt)
            if attempt + 1 == ATTEMPTS:
                break
            if wait_s is None:  # it was not a rate limit
                if method == "POST" or not error.uncertain:
                    break
                wait_s = 2.0**attempt
            self.wait(wait_s, error)
        raise error

    def get(self, path: str) -> Any:
        return self.request("GET", path).json()

    def pages(self, path: str) -> Iterator[Any]:
        """Yield the items of every page of a paginated list."""
        for _ in range(_MAX_PAGES):
            response = self.request("GET", path)
            yield from response.json()
            if "next" not in response.links:
                return
            path = response.links["next"]["url"]
        raise ApiError("too many pages")

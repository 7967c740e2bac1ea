"""A client of an OpenAI-compatible server. Any thread may use it."""

from contextlib import suppress
from functools import cached_property
from time import sleep
from typing import Any

import urllib3

from k3mega.utils.errors import UserError, first_line

_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504, 520, 522, 524, 529)
_RETRIES = 10
"""The most retries of a request. They take at least 75 seconds, which outlasts a rate limit of one minute."""
_FEW_RETRIES = 4
_BACKOFF_FACTOR = 0.25
_LONGEST_BACKOFF_SECONDS = 15
_LONGEST_RETRY_AFTER_SECONDS = 120
_CONNECT_SECONDS = 10
_CONNECTIONS = 256


class EndpointError(UserError):
    """A request to the server failed. `status` is the HTTP status, if the server answered with an error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Retry(urllib3.Retry):
    def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
        """Waits for the longer of the backoff and `Retry-After`. A short one alone would soon use up the retries."""
        asked = 0.0
        with suppress(urllib3.exceptions.InvalidHeader):
            asked = (response is not None and self.get_retry_after(response)) or 0.0
        sleep(max(self.get_backoff_time(), min(asked, _LONGEST_RETRY_AFTER_SECONDS)))


def text_of(content: Any) -> str:
    """Returns the text of a message's content, which may be text, null, or a list of parts. Thinking is left out."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    return "".join(_text_of_part(part) for part in content)


def _text_of_part(part: Any) -> str:
    if not isinstance(part, dict):
        return text_of(part)
    return text_of(part.get("text")) if part.get("type", "text") in ("text", "output_text") else ""


class Endpoint:
    """A pool of connections to one server, which retries the requests that fail for a transient reason."""

    def __init__(self, url: str, key: str | None, model: str | None = None, seconds: float = 3600) -> None:
        """Takes a `url` that ends in `/v1`. A redirect is never followed, so the key goes nowhere else."""
        self.url = url.rstrip("/")
        self._model = model
        self.has_answered = False
        self._pool = urllib3.PoolManager(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            maxsize=_CONNECTIONS,
            timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=seconds),
        )

    def _retries(self) -> urllib3.Retry:
        """Returns the retry policy for one request.

        Two cases get few retries. A server that has never answered is likely a wrong address, and each try that times
        out may take an hour.
        """
        return _Retry(
            _RETRIES,
            connect=_RETRIES if self.has_answered else _FEW_RETRIES,
            read=_FEW_RETRIES,
            other=_FEW_RETRIES,
            allowed_methods=None,
            status_forcelist=_RETRIED_STATUSES,
            raise_on_status=False,
            backoff_factor=_BACKOFF_FACTOR,
            backoff_max=_LONGEST_BACKOFF_SECONDS,
            backoff_jitter=_BACKOFF_FACTOR,
        )

    def request(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Sends a POST, or a GET if there is no `body`, and returns the JSON of the response.

        `route` is relative to `/v1`. One that starts with a slash lies beside `/v1` instead.
        """
        url = self.url.removesuffix("/v1") + route if route.startswith("/") else f"{self.url}/{route}"
        try:
            method = "GET" if body is None else "POST"
            response = self._pool.request(method, url, json=body, redirect=False, retries=self._retries())
            self.has_answered = True
            if response.status != 200:
                text = response.data[:400].decode(errors="replace")
                raise EndpointError(f"{url} answered {response.status}: {text}", response.status)
            return response.json() if response.data else None
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            reason = first_line(getattr(error, "reason", None) or error)
            raise EndpointError(f"{url} gave no answer in JSON: {reason}") from None

    @cached_property
    def naming(self) -> dict[str, str]:
        """The `model` field for a request's body. It is empty for a server that lists no models, which needs none."""
        if self._model:
            return {"model": self._model}
        try:
            return {"model": self.request("models")["data"][0]["id"]}
        except EndpointError as error:
            if error.status not in (404, 405, 501):
                raise
        except (LookupError, TypeError):
            pass
        return {}

    def chat(self, **body: Any) -> dict[str, Any]:
        """Requests a chat completion, and returns the response once it is sure that its first choice has a message."""
        response = self.request("chat/completions", self.naming | {k: x for k, x in body.items() if x is not None})
        match response:
            case {"choices": [{"message": dict()}, *_]}:
                return response
        raise EndpointError(f"{self.url} answered with no message: {str(response)[:200]}")

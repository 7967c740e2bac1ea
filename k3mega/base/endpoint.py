"""A client of an OpenAI-compatible server. Any thread may use it."""

from functools import cached_property
from typing import Any

import urllib3

from k3mega.base.errors import UserError, first_line

_PASSING = (408, 429, 500, 502, 503, 504)
_RETRIES, _CONNECT_SECONDS, _CONNECTIONS = 4, 10, 256


class EndpointError(UserError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Endpoint:
    def __init__(self, url: str, key: str | None, model: str | None = None, seconds: float = 3600) -> None:
        """`url` ends in `/v1`. A redirect is never followed, so the key goes nowhere else."""
        self.url, self._model = url.rstrip("/"), model
        retries = urllib3.Retry(
            _RETRIES, allowed_methods=None, status_forcelist=_PASSING, backoff_factor=0.25, raise_on_status=False
        )
        self._pool = urllib3.PoolManager(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            maxsize=_CONNECTIONS,
            retries=retries,
            timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=seconds),
        )

    def request(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """A route that starts with a slash lies beside `/v1`. With no body it is a GET."""
        url = self.url.removesuffix("/v1") + route if route.startswith("/") else f"{self.url}/{route}"
        try:
            response = self._pool.request("GET" if body is None else "POST", url, json=body, redirect=False)
            if response.status != 200:
                text = response.data[:400].decode(errors="replace")
                raise EndpointError(f"{url} answered {response.status}: {text}", response.status)
            return response.json() if response.data else None
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            reason = first_line(getattr(error, "reason", None) or error)
            raise EndpointError(f"{url} gave no answer in JSON: {reason}") from None

    @cached_property
    def naming(self) -> dict[str, str]:
        """The field that names the model. A server that lists none needs none."""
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
        """The response, which has a first choice with a message."""
        response = self.request("chat/completions", self.naming | {k: x for k, x in body.items() if x is not None})
        match response:
            case {"choices": [{"message": dict()}, *_]}:
                return response
        raise EndpointError(f"{self.url} answered with no message: {str(response)[:200]}")

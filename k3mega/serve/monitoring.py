"""The server's Prometheus metrics and its access log. Neither holds a prompt, an answer or a key."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue
from typing import Any
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from k3mega.serve.choices import Choice, usage
from k3mega.serve.worker import Worker

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_POLLED = ("/health", "/metrics")
_CLIENT_LEFT = 499  # nginx's status for it
_ENGINE_COUNTS = {
    "computed_tokens": "Tokens that went through the model.",
    "preemptions": "Times that an answer gave up its cache for lack of memory.",
    "drafts": "Speculative tokens that were checked.",
    "accepted_drafts": "Speculative tokens that were accepted.",
}
_log = logging.getLogger("k3mega.access")


@dataclass
class RequestRecord:
    """What a route notes about its request, for the metrics and the log."""

    started: float = field(default_factory=time.monotonic)
    sent_status: int | None = None
    failure: int | None = None
    """A status that counts in place of the one that was sent, as when a stream fails after its headers."""
    id: str | None = None
    choices: list[Choice] = field(default_factory=list)
    n: int = 1
    first_token_seconds: float | None = None

    def note_token(self) -> None:
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self.started

    def note_failure(self, status: int) -> None:
        """Notes why the response was cut short. The first cause stands."""
        self.failure = self.failure or status

    def note_that_client_left(self) -> None:
        self.note_failure(_CLIENT_LEFT)

    @property
    def status(self) -> int:
        return self.failure or self.sent_status or 500


class _EngineCollector(Collector):
    """Reads the engine's statistics whenever Prometheus asks."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        engine = self._worker.engine
        for name, meaning in _ENGINE_COUNTS.items():
            yield CounterMetricFamily(f"k3mega_{name}", meaning, engine.counts[name])
        load = engine.load
        unfinished = self._worker.unfinished
        running = min(load["running"], unfinished)
        yield GaugeMetricFamily("k3mega_answers_running", "Answers that are being computed.", running)
        yield GaugeMetricFamily("k3mega_answers_waiting", "Answers in the queue.", unfinished - running)
        used = load["used_blocks"] / max(load["blocks"], 1)
        yield GaugeMetricFamily("k3mega_cache_usage_ratio", "The share of the cache that running answers hold.", used)


class Metrics:
    """The metrics of one server."""

    def __init__(self, worker: Worker) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_EngineCollector(worker))
        own: dict[str, Any] = {"namespace": "k3mega", "registry": self._registry}
        self._requests = Counter("requests", "HTTP requests.", ["route", "status"], **own)
        self._seconds = Histogram("request_seconds", "Time to a response's end.", ["route"], buckets=_SECONDS, **own)
        self._first_token = Histogram("time_to_first_token_seconds", "Time to a first token.", buckets=_SECONDS, **own)
        self._tokens = Counter("tokens", "Tokens of ended requests, as `usage` counts them.", ["kind"], **own)
        self._answers = Counter("answers", "Answers that have ended.", ["finish_reason"], **own)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def add(self, route: str, record: RequestRecord, seconds: float, tokens: dict[str, int]) -> None:
        """Counts a request that has ended."""
        self._requests.labels(route, record.status).inc()
        self._seconds.labels(route).observe(seconds)
        if record.first_token_seconds is not None:
            self._first_token.observe(record.first_token_seconds)
        for kind, count in tokens.items():
            self._tokens.labels(kind).inc(count)
        for choice in record.choices:
            self._answers.labels(choice.reply.finish_reason or "abort").inc()


def _token_counts(record: RequestRecord) -> dict[str, int]:
    if not record.choices:
        return {}
    counts = usage(record.choices, record.n)
    cached = counts["prompt_tokens_details"]["cached_tokens"]
    return {"prompt": counts["prompt_tokens"], "cached": cached, "completion": counts["completion_tokens"]}


class Monitoring:
    """ASGI middleware that gives each request a `RequestRecord`, and counts and logs it when its response has ended."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: frozenset[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = scope.setdefault("state", {})["record"] = RequestRecord()

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.sent_status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            self._report(scope, record)

    def _report(self, scope: Scope, record: RequestRecord) -> None:
        path = scope["path"]
        seconds = time.monotonic() - record.started
        tokens = _token_counts(record)
        # A label for every path that clients try would grow without end.
        self._metrics.add(path if path in self._routes else "other", record, seconds, tokens)
        if path in _POLLED and record.status == 200:
            return
        client = scope["client"][0] if scope.get("client") else "-"
        parts = [quote(client, safe=":"), scope["method"], quote(path[:200]), str(record.status), f"{seconds:.3f}s"]
        if record.id:
            parts += [f"id={record.id}", *(f"{kind}_tokens={count}" for kind, count in tokens.items())]
        _log.info(" ".join(parts))


@contextmanager
def access_log() -> Iterator[None]:
    """Prints the access log from a thread of its own, so that a slow terminal or disk holds no request up."""
    lines: SimpleQueue[logging.LogRecord] = SimpleQueue()
    printer = logging.StreamHandler(sys.stdout)
    printer.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    listener = QueueListener(lines, printer)
    _log.handlers = [QueueHandler(lines)]
    _log.setLevel(logging.INFO)
    _log.propagate = False
    listener.start()
    try:
        yield
    finally:
        listener.stop()

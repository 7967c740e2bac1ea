"""The HTTP routes. They run on the event loop, so whatever grows with a request's size goes to a thread."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from k3mega.inference.request import Update
from k3mega.serve.bodies import Body, ChatBody, CompletionBody, ReloadBody
from k3mega.serve.choices import ChatChoice, Choice, Json, TextChoice, TextPrompt, routes_in_sglangs_form, usage
from k3mega.serve.codec import Codec
from k3mega.serve.errors import ApiError, as_api_error
from k3mega.serve.monitoring import Metrics, Monitoring, RequestRecord
from k3mega.serve.worker import Job, Worker
from k3mega.utils.errors import UserError

_MOST_BYTES = 32 * 2**20
_MOST_JSON_VALUES = 2**21  # each becomes a Python object, of up to 50 times its text's size
_COMPLETION_TOKENS = 16  # OpenAI's default
_TOKENS_FOR_THE_LOOP = 1024  # a response with more is formatted on a thread
_STOPPING = "The server is stopping."


@dataclass(frozen=True)
class Service:
    """The server's settings."""

    name: str
    api_key: str | None
    max_queue: int
    reload: Callable[[str], None] | None
    """Loads other weights from a path. It is called on the engine's thread."""


async def _read_body[B: BaseModel](request: Request, kind: type[B]) -> B:
    """Reads and validates a JSON body. One that says it is too large is refused unread."""
    # A web page can send other types to loopback without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON. Add the header `Content-Type: application/json`.")
    too_large = f"The body is over the limit of {_MOST_BYTES // 2**20} MiB."
    if int(request.headers.get("content-length", 0)) > _MOST_BYTES:
        raise ApiError(413, too_large)
    body = bytearray()
    values = 0
    async for piece in request.stream():
        body += piece
        values += piece.count(b",") + piece.count(b"[") + piece.count(b"{")
        if len(body) > _MOST_BYTES:
            raise ApiError(413, too_large)
        if values > _MOST_JSON_VALUES:
            raise ApiError(413, f"The body is over the limit of {_MOST_JSON_VALUES:,} commas and brackets. Split it.")
    return await asyncio.to_thread(_parse, body, kind)


def _parse[B: BaseModel](body: bytearray, kind: type[B]) -> B:
    try:
        fields = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON: {error}.") from None
    return kind.model_validate(fields)


def _dumps(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _event(value: Json) -> str:
    # In ASCII, since some clients split a stream's lines at characters such as U+2028.
    return f"data: {json.dumps(value)}\n\n"


class Routes:
    def __init__(self, service: Service, worker: Worker, codec: Codec) -> None:
        self._service = service
        self._worker = worker
        self._engine = worker.engine
        self._codec = codec
        self._watchers: set[asyncio.Task[None]] = set()
        self.metrics = Metrics(worker)

    async def authorise(self, request: Request) -> None:
        key = self._service.api_key
        given = request.headers.get("authorization", "").encode("latin-1")
        if key and not secrets.compare_digest(given, f"Bearer {key}".encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    async def health(self) -> Json:
        return {"unfinished": self._worker.unfinished, **self._engine.counts}

    async def prometheus(self) -> Response:
        return Response(self.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        model = {"id": self._service.name, "object": "model", "created": 0, "owned_by": "k3mega"}
        return {"object": "list", "data": [model | {"max_model_len": self._engine.context}]}

    async def completions(self, request: Request) -> Response:
        body = await _read_body(request, CompletionBody)
        self._check_room(body, len(body.prompt) * body.n)
        if body.return_routed_experts:
            self._check_can_give_routes(body)
        head = self._head("cmpl", "text_completion")
        return await self._respond(request, body, await asyncio.to_thread(self._text_choices, body, head["id"]), head)

    async def chat(self, request: Request) -> Response:
        body = await _read_body(request, ChatBody)
        self._check_room(body, body.n)
        head = self._head("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        return await self._respond(request, body, await asyncio.to_thread(self._chat_choices, body, head["id"]), head)

    async def reload(self, request: Request) -> Response:
        if not (reload := self._service.reload):
            raise ApiError(403, "This server does not reload weights. Start it with --allow-reload.")
        path = (await _read_body(request, ReloadBody)).model_path
        try:
            await self._worker.call(lambda: reload(path))
        except UserError as error:
            return JSONResponse({"success": False, "message": str(error)}, 400)
        return JSONResponse({"success": True, "message": f"Loaded {path}."})

    def _check_can_give_routes(self, body: CompletionBody) -> None:
        field = "return_routed_experts"
        if not (self._service.reload and self._engine.model.architecture.moe_layers):
            raise ApiError(400, f"{field}: It needs a model with experts, and a server with --allow-reload.", field)
        if body.stream or body.stop or not body.max_tokens or len(body.prompt) * body.n > 1:
            raise ApiError(400, f"{field}: It needs one choice, max_tokens above 0, and no stream or stop.", field)

    def _head(self, prefix: str, kind: str) -> Json:
        """Returns the fields with which a response, and each of its chunks, begins."""
        name = self._service.name
        return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": name}

    def _text_choices(self, body: CompletionBody, group: str) -> list[Choice]:
        codec = self._codec
        has_log_probs = body.logprobs is not None
        max_tokens = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
        choices: list[Choice] = []
        for given in body.prompt:
            ids = codec.encode(given, self._engine.context) if isinstance(given, str) else given
            first, *others = body.requests(
                ids, max_tokens, group, alternatives=body.logprobs or 0, routes_from=body.routed_experts_start_len
            )
            self._engine.check(first)
            prompt = TextPrompt(ids, codec, body.echo, self._hidden_tokens(body))
            for each in (replace(first, scores_prompt=has_log_probs and body.echo), *others):
                reply = codec.continuing(each, body.stop)
                choices.append(TextChoice(len(choices), reply, codec, has_log_probs, body.return_token_ids, prompt))
        return self._with_hidden_tokens(choices, body)

    def _chat_choices(self, body: ChatBody, group: str) -> list[Choice]:
        codec = self._codec
        context = self._engine.context
        if body.effort and codec.has_own_template:
            raise ApiError(
                400, "reasoning_effort: This model's template has no efforts. Remove it.", "reasoning_effort"
            )
        if impossible := body.thinking_switches - codec.thinking_modes:
            state = "on" if True in impossible else "off"
            raise ApiError(400, f"thinking: This model's template cannot turn thinking {state}.", "thinking")
        prompt = codec.prompt(body.as_record(codec.has_medium_effort), body.is_partial, context)
        limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        max_tokens = max(1, context - len(prompt.ids)) if limit is None else limit
        room = min(max_tokens, context)  # a limit past the context is refused below, as that and not as a grammar
        grammar = codec.grammar(prompt, room, limit is not None, body.chosen_tools, body.allows_parallel_calls)
        requests = body.requests(prompt.ids, max_tokens, group, alternatives=body.top_logprobs, grammar=grammar)
        self._engine.check(requests[0])
        replies = (codec.replying(each, prompt.options, body.stop, prompt.tools) for each in requests)
        choices: list[Choice] = [
            ChatChoice(index, reply, codec, body.logprobs, body.return_token_ids) for index, reply in enumerate(replies)
        ]
        return self._with_hidden_tokens(choices, body)

    def _with_hidden_tokens(self, choices: list[Choice], body: Body) -> list[Choice]:
        for choice in choices:
            choice.reply.hidden_tokens = self._hidden_tokens(body)
        return choices

    def _hidden_tokens(self, body: Body) -> frozenset[int]:
        """Returns the tokens that are left out of a response's text."""
        return self._codec.token_bytes.special if body.skip_special_tokens else frozenset()

    def _check_room(self, body: Body, sequences: int) -> None:
        """Refuses a request for another model, or one for which the queue has no room."""
        name = self._service.name
        most = self._service.max_queue
        if body.model not in (None, name):
            message = f"There is no model {str(body.model)[:80]} here, only {name}."
            raise ApiError(404, message, "model", "model_not_found")
        if sequences > most:
            raise ApiError(400, f"The request has {sequences:,} choices, and --max-queue is {most:,}. Split it.", "n")
        if self._worker.unfinished + sequences > most:
            raise ApiError(429, f"The queue of {most:,} is full. Try again later.", code="queue_full")
        if self._worker.is_closing:
            raise ApiError(503, _STOPPING)

    async def _respond(self, request: Request, body: Body, choices: list[Choice], head: Json) -> Response:
        self._check_room(body, len(choices))  # again, since others may have come meanwhile
        record: RequestRecord = request.state.record
        record.id = head["id"]
        record.choices = choices
        record.n = body.n
        job = self._worker.start([choice.reply.request for choice in choices])
        self._watchers.add(watcher := asyncio.create_task(self._cancel_when_gone(request, job)))
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            return StreamingResponse(self._events(job, record, body, head), media_type="text/event-stream")
        async for _ in self._updates(job, record):
            pass
        counts = usage(choices, body.n)
        if isinstance(body, CompletionBody) and body.return_routed_experts and choices[0].routes is not None:
            head |= await asyncio.to_thread(routes_in_sglangs_form, choices[0].routes, self._engine.model.architecture)
        pieces = _whole_response(head | {"usage": counts}, choices)
        if counts["prompt_tokens"] * body.n + counts["completion_tokens"] <= _TOKENS_FOR_THE_LOOP:
            return Response("".join(pieces), media_type="application/json")
        return StreamingResponse(pieces, media_type="application/json")  # which takes each piece on a thread

    async def _cancel_when_gone(self, request: Request, job: Job) -> None:
        """Cancels a job when its client leaves. The end of the response counts as that too, so no job stays open."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if job.open and not self._worker.is_closing:
            request.state.record.note_that_client_left()
        self._worker.cancel(job)

    async def _updates(self, job: Job, record: RequestRecord) -> AsyncIterator[tuple[Choice, Update]]:
        """Hands each of a job's updates to its choice, and then yields both."""
        while job.open and (arrived := await job.updates.get()):
            index, update = arrived
            if index in job.open:
                record.note_token()
                choice = record.choices[index]
                choice.add(update)
                if choice.reply.finish_reason:
                    self._worker.close(job, index)
                yield choice, update
        if not all(choice.reply.finish_reason for choice in record.choices):
            raise ApiError(503, _STOPPING)

    async def _events(self, job: Job, record: RequestRecord, body: Body, head: Json) -> AsyncIterator[str]:
        """Yields a stream's server-sent events."""

        def event_of(choice: Choice) -> str | None:
            if not (chunk := choice.chunk()):
                return None
            counts = {"usage": usage(record.choices, body.n)} if body.stream_options.continuous_usage_stats else {}
            return _event(head | {"choices": [chunk]} | counts)

        async def events_of(choices: list[Choice]) -> AsyncIterator[str]:
            for choice in choices:
                is_large = not choice.has_sent_a_chunk and len(choice.reply.request.prompt) > _TOKENS_FOR_THE_LOOP
                if event := await asyncio.to_thread(event_of, choice) if is_large else event_of(choice):
                    yield event

        try:
            # A chat's choices open in the order of their indices, which OpenAI's client takes for granted.
            async for event in events_of(record.choices if isinstance(body, ChatBody) else []):
                yield event
            async for updated, update in self._updates(job, record):
                # The other choices of a prompt may have been waiting for its scores.
                async for event in events_of([updated] if update.prompt is None else record.choices):
                    yield event
        except (ApiError, UserError) as error:
            refusal = as_api_error(error)
            record.note_failure(refusal.status)
            yield _event(refusal.body)
            return
        if body.stream_options.include_usage:
            yield _event(head | {"choices": [], "usage": usage(record.choices, body.n)})
        yield "data: [DONE]\n\n"


def _whole_response(fields: Json, choices: list[Choice]) -> Iterator[str]:
    """Yields a response's JSON one choice at a time, since with `echo` all of them together can take gigabytes."""
    before = _dumps(fields).removesuffix("}") + ',"choices":['
    for choice in choices:
        yield before + _dumps(choice.whole())
        before = ","
    yield "]}"


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        request.state.record.note_that_client_left()
    refusal = as_api_error(error)
    return JSONResponse(refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)


def make_app(service: Service, worker: Worker, codec: Codec) -> FastAPI:
    """Builds the ASGI application."""
    app = FastAPI(openapi_url=None)
    routes = Routes(service, worker, codec)
    guarded = APIRouter(dependencies=[Depends(routes.authorise)])
    guarded.get("/v1/models")(routes.models)
    guarded.post("/v1/completions")(routes.completions)
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/update_weights_from_disk")(routes.reload)
    guarded.get("/metrics")(routes.prometheus)
    app.include_router(guarded)
    app.get("/health")(routes.health)
    paths = frozenset(["/health", *(getattr(route, "path", "") for route in guarded.routes)])
    app.add_middleware(Monitoring, metrics=routes.metrics, routes=paths)
    for kind in (ApiError, ValidationError, UserError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app

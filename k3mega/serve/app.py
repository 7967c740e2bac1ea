"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from k3mega.base.errors import UserError
from k3mega.serve.bodies import Body, ChatBody, CompletionBody, ReloadBody
from k3mega.serve.choices import ChatChoice, Choice, Json, TextChoice, usage
from k3mega.serve.codec import Codec
from k3mega.serve.errors import ApiError, as_api_error
from k3mega.serve.worker import Job, Worker

_MOST_BYTES, _COMPLETION_TOKENS = 32 * 2**20, 16
_STOPPING = "The server is stopping."


@dataclass(frozen=True)
class Service:
    name: str
    api_key: str | None
    max_queue: int
    reload: Callable[[str], None] | None
    """Loads other weights, on the engine's thread."""


async def _read[B: BaseModel](request: Request, kind: type[B]) -> B:
    # A web page can send other types to loopback without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON. Add the header `Content-Type: application/json`.")
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > _MOST_BYTES:
            raise ApiError(413, f"The body is over the limit of {_MOST_BYTES // 2**20} MiB.")
    return await asyncio.to_thread(kind.model_validate_json, body)


class Routes:
    def __init__(self, service: Service, worker: Worker, codec: Codec) -> None:
        self._service, self._worker, self._codec, self._engine = service, worker, codec, worker.engine
        self._watchers: set[asyncio.Task[None]] = set()

    async def authorise(self, request: Request) -> None:
        key, given = self._service.api_key, request.headers.get("authorization", "").encode("latin-1")
        if key and not secrets.compare_digest(given, f"Bearer {key}".encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    async def health(self) -> Json:
        return {"unfinished": self._worker.unfinished, **self._engine.counts}

    async def models(self) -> Json:
        model = {"id": self._service.name, "object": "model", "created": 0, "owned_by": "k3mega"}
        return {"object": "list", "data": [model | {"max_model_len": self._engine.context}]}

    async def completions(self, request: Request) -> Response:
        body, codec = await _read(request, CompletionBody), self._codec
        self._check(body, len(body.prompt) * body.n)

        def choices() -> list[Choice]:
            found: list[Choice] = []
            scores, max_tokens = (
                body.logprobs is not None,
                _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens,
            )
            for prompt in body.prompt:
                ids = codec.encode(prompt) if isinstance(prompt, str) else prompt
                for each in body.requests(ids, max_tokens, body.logprobs or 0, scores and body.echo):
                    reply = codec.continuing(each, body.stop)
                    found.append(choice := TextChoice(len(found), reply, codec.decode, scores, body.return_token_ids))
                    choice.echoes = body.echo
            return found

        return await self._respond(request, body, choices, "cmpl", ("text_completion", "text_completion"))

    async def chat(self, request: Request) -> Response:
        body, codec = await _read(request, ChatBody), self._codec
        self._check(body, body.n)

        def choices() -> list[Choice]:
            ids, options = codec.render(body.as_record())
            limits = body.max_completion_tokens, body.max_tokens, max(1, self._engine.context - len(ids))
            requests = body.requests(ids, next(x for x in limits if x is not None), body.top_logprobs)
            return [
                ChatChoice(
                    index, codec.replying(each, options, body.stop), codec.decode, body.logprobs, body.return_token_ids
                )
                for index, each in enumerate(requests)
            ]

        return await self._respond(request, body, choices, "chatcmpl", ("chat.completion", "chat.completion.chunk"))

    async def reload(self, request: Request) -> Response:
        if not (reload := self._service.reload):
            raise ApiError(403, "This server does not reload weights. Start it with --allow-reload.")
        path = (await _read(request, ReloadBody)).model_path
        try:
            await self._worker.call(lambda: reload(path))
        except UserError as error:
            return JSONResponse({"success": False, "message": str(error)}, 400)
        return JSONResponse({"success": True, "message": f"Loaded {path}."})

    def _check(self, body: Body, sequences: int) -> None:
        name, most = self._service.name, self._service.max_queue
        if body.model not in (None, name):
            raise ApiError(
                404, f"There is no model {str(body.model)[:80]} here, only {name}.", "model", "model_not_found"
            )
        if sequences > most:
            raise ApiError(400, f"The request has {sequences:,} choices, and --max-queue is {most:,}. Split it.", "n")
        if self._worker.unfinished + sequences > most:
            raise ApiError(429, f"The queue of {most:,} is full. Try again later.", code="queue_full")
        if self._worker.is_closing:
            raise ApiError(503, _STOPPING)

    async def _respond(
        self, request: Request, body: Body, make: Callable[[], list[Choice]], prefix: str, kinds: tuple[str, str]
    ) -> Response:
        def checked() -> list[Choice]:
            for choice in (made := make())[:: body.n]:
                self._engine.check(choice.reply.request)
            return made

        choices = await asyncio.to_thread(checked)
        self._check(body, len(choices))  # again, since others may have come meanwhile
        job = self._worker.start([choice.reply.request for choice in choices])
        self._watchers.add(watcher := asyncio.create_task(self._cancel_when_gone(request, job)))
        watcher.add_done_callback(self._watchers.discard)
        head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kinds[body.stream], "created": int(time.time())}
        head["model"] = self._service.name
        if body.stream:
            return StreamingResponse(self._events(job, choices, body, head), media_type="text/event-stream")
        async for _ in self._chunks(job, choices):
            pass
        return JSONResponse(head | {"choices": [choice.whole() for choice in choices], "usage": usage(choices, body.n)})

    async def _cancel_when_gone(self, request: Request, job: Job) -> None:
        """The end of the response counts as a disconnection too, so nothing is ever left open."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(job)

    async def _chunks(self, job: Job, choices: list[Choice]) -> AsyncIterator[Json]:
        while job.open:
            if (arrived := await job.updates.get()) is None:
                break
            if (place := arrived[0]) in job.open:
                chunks = list(choices[place].add(arrived[1]))
                if choices[place].reply.finish_reason:
                    self._worker.close(job, place)
                for chunk in chunks:
                    yield chunk
        if not all(choice.reply.finish_reason for choice in choices):
            raise ApiError(503, _STOPPING)

    async def _events(self, job: Job, choices: list[Choice], body: Body, head: Json) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks(job, choices):
                yield f"data: {json.dumps(head | {'choices': [chunk]})}\n\n"
        except (ApiError, UserError) as error:
            yield f"data: {json.dumps(as_api_error(error).body)}\n\n"
            return
        if body.stream_options.include_usage:
            yield f"data: {json.dumps(head | {'choices': [], 'usage': usage(choices, body.n)})}\n\n"
        yield "data: [DONE]\n\n"


async def _refuse(_request: Request, error: Exception) -> Response:
    refusal = as_api_error(error)
    return JSONResponse(refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)


def make_app(service: Service, worker: Worker, codec: Codec) -> FastAPI:
    app, routes = FastAPI(openapi_url=None), Routes(service, worker, codec)
    guarded = APIRouter(dependencies=[Depends(routes.authorise)])
    guarded.get("/v1/models")(routes.models)
    guarded.post("/v1/completions")(routes.completions)
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/update_weights_from_disk")(routes.reload)
    app.include_router(guarded)
    app.get("/health")(routes.health)
    for kind in (ApiError, ValidationError, UserError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app

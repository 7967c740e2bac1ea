"""Reads an answer's tokens as they come: as plain text, or as a message in K3's format. It does not import torch."""

import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from k3mega.base.errors import UserError
from k3mega.chat.parser import Delta, Parser
from k3mega.chat.streaming import Decoder, UntilStop
from k3mega.engine.request import NOT_FINITE, Request, Token, Update


class NotFiniteError(UserError):
    """The fault is the model's, and not the request's."""


class Reply:
    def __init__(self, request: Request, decode: Callable[[list[int]], str], stops: Sequence[str] = ()) -> None:
        self.request, self._decoder, self._until = request, Decoder(decode, request.prompt), UntilStop(stops)
        self.tokens: list[Token] = []
        self.finish_reason: str | None = None
        """OpenAI's. Once it has one, the request can be aborted."""
        self._pieces: dict[str, list[str]] = {"content": [], "reasoning_content": []}

    def add(self, update: Update) -> list[Delta]:
        if update.ending == "not finite":
            raise NotFiniteError(NOT_FINITE)
        deltas: list[Delta] = []
        for token in update.tokens:
            if not self._has_ended():
                self.tokens.append(token)
                deltas += self._before_a_stop(self._read(token.id))
        if update.ending and not self._has_ended():
            deltas += self._before_a_stop(self._rest())
        if update.ending or self._has_ended():
            deltas.append(Delta("content", self._until.flush()))
            self.finish_reason = "stop" if self._has_ended() else update.ending
        for delta in deltas:
            self._pieces[delta.field].append(delta.text)
        return [delta for delta in deltas if delta.text]

    def _before_a_stop(self, deltas: list[Delta]) -> list[Delta]:
        """Stop strings do not apply to thinking."""
        return [Delta(field, self._until.add(text) if field == "content" else text) for field, text in deltas]

    def _read(self, token: int) -> list[Delta]:
        return [] if token in self.request.stop_tokens else [Delta("content", self._decoder.add(token))]

    def _rest(self) -> list[Delta]:
        return [Delta("content", self._decoder.flush())]

    def _has_ended(self) -> bool:
        return self._until.has_stopped

    @property
    def text(self) -> str:
        return "".join(self._pieces["content"])

    def message(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        thinking = "".join(self._pieces["reasoning_content"])
        return {"role": "assistant", "content": self.text} | ({"reasoning_content": thinking} if thinking else {})


class K3Reply(Reply):
    """It ends where the model breaks the format, and `format_error` then says how."""

    def __init__(self, request: Request, parser: Parser, stop_token: int, stops: Sequence[str]) -> None:
        super().__init__(request, str, stops)
        self._parser, self._unread = parser, request.stop_tokens - {stop_token}
        self._name = secrets.token_hex(8)

    def add(self, update: Update) -> list[Delta]:
        deltas = super().add(update)
        if self.finish_reason == "stop" and self._parser.messages()[0].calls:
            self.finish_reason = "tool_calls"
        return deltas

    def _read(self, token: int) -> list[Delta]:
        return [] if token in self._unread else self._parser.feed([token])

    def _rest(self) -> list[Delta]:
        return self._parser.finish()

    def _has_ended(self) -> bool:
        return super()._has_ended() or self._parser.problem is not None

    def message(self) -> dict[str, Any]:
        calls = []
        for index, call in enumerate(self._parser.messages()[0].calls):
            text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
            function = {"name": call.tool, "arguments": text}
            calls.append({"id": f"call_{self._name}_{index}", "type": "function", "function": function})
        others = {"tool_calls": calls, "format_error": self._parser.problem}
        return super().message() | {key: value for key, value in others.items() if value}

"""From text and conversations to the engine's requests, each with what will read its answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from k3mega.base.errors import UserError
from k3mega.chat.conversation import BadConversationError, Options
from k3mega.chat.k3_format import CLOSE, MARKERS, K3Format
from k3mega.chat.own_template import OwnTemplate
from k3mega.chat.parser import Parser
from k3mega.chat.shapes import read_conversation
from k3mega.config.schema import ChatConfig
from k3mega.data.chats.rendering import Renderer
from k3mega.data.tokenizer import Tokenizer
from k3mega.engine.replies import K3Reply, Reply
from k3mega.engine.request import Request


class Codec:
    def __init__(self, tokenizer: Tokenizer, chat: ChatConfig, was_tuned: bool, end_tokens: Sequence[int]) -> None:
        """`was_tuned` says that k3mega trained the model on conversations."""
        self._tokenizer, self._chat = tokenizer, chat
        has_markers = all(tokenizer.id_of(marker) is not None for marker in MARKERS)
        self.can_chat = was_tuned or has_markers or tokenizer.has_template
        is_k3 = has_markers or (was_tuned and (chat.format == "k3" or not tokenizer.has_template))
        self._vocabulary = K3Format(tokenizer) if is_k3 else tokenizer
        self._end_tokens = frozenset([tokenizer.end_of_document, *end_tokens])
        self.words, self.decode = self._vocabulary.vocab_size, self._vocabulary.decode

    @cached_property
    def _format(self) -> K3Format | OwnTemplate:
        if not self.can_chat:
            raise UserError("This model has no chat format. Give it a plain prompt, or fine-tune it with method=sft.")
        return Renderer(self._tokenizer, self._chat).format

    def encode(self, text: str) -> list[int]:
        if text.encode(errors="replace").decode() != text:
            raise UserError("The prompt holds bytes that are not UTF-8. Convert it.")
        return [int(token) for token in self._tokenizer.encode([text])[0]]

    def continuing(self, request: Request, stops: Sequence[str] = ()) -> Reply:
        return Reply(replace(request, stop_tokens=request.stop_tokens | self._end_tokens), self.decode, stops)

    def render(self, record: dict[str, Any]) -> tuple[list[int], Options]:
        """The prompt for the next reply of a conversation."""
        chat = self._format
        try:
            conversation = read_conversation(record, Options(self._chat.thinking, self._chat.thinking_effort))
            if conversation.tools and isinstance(chat, OwnTemplate):
                raise BadConversationError("it has tools, and calls are read only in K3's format")
            messages = tuple(replace(message, weight=0.0) for message in conversation.messages)
            options = replace(conversation.options, add_generation_prompt=True)
            return chat.render(replace(conversation, messages=messages, options=options))[0].ids.tolist(), options
        except (BadConversationError, UnicodeError, RecursionError) as error:
            raise UserError(f"The conversation cannot be read: {error}.") from None

    def render_next(self, messages: list[dict[str, Any]], options: Options) -> list[int]:
        """What follows a reply's stop token: `messages`, and the prompt for the reply after them."""
        before = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        own = {"options": {"thinking": options.thinking, "thinking_effort": None}}
        stops = self.render({"messages": before[:1]} | own)[0].count(self.stop)
        ids = self.render({"messages": before + messages} | own)[0]
        return ids[[place for place, token in enumerate(ids) if token == self.stop][stops] + 1 :]

    @property
    def stop(self) -> int:
        return self._format.stop

    @property
    def reply_stops(self) -> frozenset[int]:
        return self._end_tokens | {self.stop}

    def thinking_tokens(self, reply: list[int], options: Options) -> int:
        """Another template's thinking cannot be told from its answer, so all of the reply counts."""
        if isinstance(chat := self._format, OwnTemplate):
            return len(reply)
        return [*reply, chat.markers[CLOSE]].index(chat.markers[CLOSE]) * options.thinking

    def replying(self, request: Request, options: Options, stops: Sequence[str] = ()) -> Reply:
        chat = self._format
        request = replace(request, stop_tokens=request.stop_tokens | self.reply_stops)
        if isinstance(chat, OwnTemplate):
            return Reply(request, self.decode, stops)
        return K3Reply(request, Parser(chat, "think" if options.thinking else "response"), chat.stop, stops)

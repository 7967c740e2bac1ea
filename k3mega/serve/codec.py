"""Turns text and conversations into the engine's requests, each with the `Reply` that will read its answer."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from k3mega.chat.conversation import BadConversationError, Conversation, Options
from k3mega.chat.k3_format import CLOSE, MARKERS, K3Format
from k3mega.chat.own_template import OwnTemplate
from k3mega.chat.parser import Parser
from k3mega.chat.shapes import read_conversation
from k3mega.chat.values import as_structure
from k3mega.config.schema import ChatConfig
from k3mega.data.chats.rendering import Renderer
from k3mega.data.tokenizer import Tokenizer
from k3mega.inference.grammar import GrammarCompiler
from k3mega.inference.replies import ChatReply, K3Reply, Reply, TemplateReply
from k3mega.inference.request import ContextLengthError, Request
from k3mega.serve.declarations import check_tools, checked_response_format, declared_tools
from k3mega.serve.grammars import ANY_OBJECT, K3Grammar, ReplyRules, TemplateGrammar
from k3mega.serve.schemas import Schema, check_schema
from k3mega.serve.token_bytes import TokenBytes, token_bytes
from k3mega.utils.errors import UserError

_COUNTED_CHARS = 2**16
_COUNTING_MARGIN = 1.25  # pieces of a text can have more tokens than the whole
_DEFAULT_THINKING_TOKENS = 8192
_NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation that has been rendered for its next reply."""

    ids: list[int]
    options: Options
    """`thinking` says whether the reply begins inside its thinking."""
    tools: dict[str, dict[str, Any]]
    """The declaration of each tool, by name."""


class Codec:
    """A model's tokenizer and chat format."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: ChatConfig,
        was_tuned: bool,
        end_tokens: Sequence[int],
        has_medium_effort: bool = False,
    ) -> None:
        """Chooses the chat format and the end tokens.

        `was_tuned` says that k3mega trained the model on conversations. `has_medium_effort` says that the model knows
        that thinking effort, as K3.1 does and K3 does not.
        """
        self.has_medium_effort = has_medium_effort
        self._tokenizer = tokenizer
        self._chat = chat
        has_markers = all(tokenizer.id_of(marker) is not None for marker in MARKERS)
        self.can_chat = was_tuned or has_markers or tokenizer.has_template
        is_k3 = has_markers or (was_tuned and (chat.format == "k3" or not tokenizer.has_template))
        vocabulary = K3Format(tokenizer) if is_k3 else tokenizer
        self._end_tokens = frozenset([tokenizer.end_of_document, *end_tokens])
        self.vocab_size = vocabulary.vocab_size
        self.decode = vocabulary.decode
        self.token_text = cache(lambda token: vocabulary.decode([token]))

    @cached_property
    def _format(self) -> K3Format | OwnTemplate:
        if not self.can_chat:
            raise UserError("This model has no chat format. Give it a plain prompt, or fine-tune it with method=sft.")
        return Renderer(self._tokenizer, self._chat).format

    @property
    def has_own_template(self) -> bool:
        return isinstance(self._format, OwnTemplate)

    @property
    def thinking_modes(self) -> set[bool]:
        """Holds True if a request can turn thinking on, and False if it can turn it off."""
        return self._format.thinking_modes if isinstance(self._format, OwnTemplate) else {True, False}

    @property
    def writes_call_ids(self) -> bool:
        """Whether the model writes an id in each call, which the call's result must then repeat."""
        chat = self._format
        return isinstance(chat, OwnTemplate) and chat.call_syntax is not None and chat.call_syntax.has_ids

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return token_bytes(self._tokenizer, self.vocab_size)

    def grammar_compiler(self) -> GrammarCompiler | None:
        """Returns a compiler for the engine, or None if the model cannot chat or its tokens' bytes are unknown."""
        with suppress(UserError):  # a chat request gets this error, and plain prompts work all the same
            chat = self._format
            by_id, special = self.token_bytes
            if by_id:
                markers = chat.markers.values() if isinstance(chat, K3Format) else chat.marker_ids
                return GrammarCompiler(by_id, {*special, *markers, *self._end_tokens}, chat.stop)
        return None

    def _refuse_far_too_long(self, text: str, context: int | None) -> None:
        """Counts a long text's tokens piece by piece, so that it is refused before all of it takes memory as tokens."""
        if context is None or len(text) <= max(context, _COUNTED_CHARS):
            return
        tokens = 0
        for start in range(0, len(text), _COUNTED_CHARS):
            tokens += len(self._tokenizer.encode([text[start : start + _COUNTED_CHARS]])[0])
            if tokens > _COUNTING_MARGIN * context:
                raise ContextLengthError(
                    f"The prompt has over {context:,} tokens, which is all that the context holds."
                )

    def encode(self, text: str, context: int | None = None) -> list[int]:
        """Tokenises a plain prompt. One that is far longer than `context` is refused early."""
        if text.encode(errors="replace").decode() != text:
            raise UserError("The prompt holds bytes that are not UTF-8. Convert it.")
        self._refuse_far_too_long(text, context)
        return list(map(int, self._tokenizer.encode([text])[0]))

    def continuing(self, request: Request, stops: Sequence[str] = ()) -> Reply:
        """Returns the reader of a plain prompt's continuation, whose request ends at the model's end tokens."""
        return Reply(replace(request, stop_tokens=request.stop_tokens | self._end_tokens), self.decode, stops)

    def prompt(self, record: dict[str, Any], partial: bool = False, context: int | None = None) -> ChatPrompt:
        """Renders a request for its next reply, or with `partial` for the rest of its last message.

        It refuses tools and a `response_format` that say more than `grammar` would enforce.
        """
        with _refusing_bad_conversations():
            options = as_structure(record.get("options"), dict, "`options`")
            if isinstance(asked := options.get("response_format"), dict):
                record = record | {"options": options | {"response_format": checked_response_format(asked)}}
            conversation = self._read(record)
            self._refuse_far_too_long("".join(_texts_of(conversation)), context)
            check_tools(conversation)
            return self._partial_prompt(conversation) if partial else self._prompt(conversation)

    def render(self, record: dict[str, Any]) -> tuple[list[int], Options]:
        """Returns the ids of the prompt for a reply that has no grammar, and the conversation's options."""
        with _refusing_bad_conversations():
            prompt = self._prompt(self._read(record))
        return prompt.ids, prompt.options

    def _read(self, record: dict[str, Any]) -> Conversation:
        return read_conversation(record, Options(self._chat.thinking, self._chat.thinking_effort))

    def _prompt(self, conversation: Conversation, opens_reply: bool = True) -> ChatPrompt:
        chat = self._format
        tools = declared_tools(conversation)
        messages = tuple(replace(message, weight=0.0) for message in conversation.messages)
        shown = options = replace(conversation.options, add_generation_prompt=opens_reply)
        if isinstance(chat, OwnTemplate):
            if tools and not chat.call_syntax:
                raise BadConversationError("it has tools, and k3mega cannot read calls in this model's template")
            # A template has no place for these, so only the grammar sees to them.
            shown = replace(options, tool_choice=None, response_format=None)
        ids = chat.render(replace(conversation, messages=messages, options=shown))[0].ids.tolist()
        return ChatPrompt(ids, options, tools)

    def _partial_prompt(self, conversation: Conversation) -> ChatPrompt:
        """Returns a prompt that ends in exactly the text of the last message, so that the model carries it on."""
        chat = self._format
        last = conversation.messages[-1]
        if last.role != "assistant" or last.calls:
            raise UserError("Only an assistant's message without tool calls can be `partial`.")
        if isinstance(chat, OwnTemplate):
            if last.thinking or last.name:
                raise UserError(
                    "With this model's template, a `partial` message has no `name`, and any thinking is in its "
                    "`content`."
                )
            prompt = self._prompt(replace(conversation, messages=conversation.messages[:-1]))
            return replace(prompt, ids=prompt.ids + chat.start_of_reply("".join(last.parts)))
        if last.thinking and not conversation.options.thinking:
            raise UserError("The `partial` message has `reasoning_content`, and thinking is off. Turn it on.")
        prompt = self._prompt(conversation, opens_reply=False)
        # The message ends by closing `think` if there is thinking, then `response`, and then `message`.
        in_thinking = prompt.options.thinking and not last.parts
        ids = prompt.ids[: _positions(prompt.ids, chat.markers[CLOSE])[-3 if in_thinking else -2]]
        if in_thinking and last.thinking.isspace():  # which a whole message leaves out
            ids += self.encode(last.thinking)
        return replace(prompt, ids=ids, options=replace(prompt.options, thinking=in_thinking))

    def render_next(self, messages: list[dict[str, Any]], options: Options) -> list[int]:
        """Returns what follows a reply's stop token: `messages`, and the prompt for the reply after them."""
        before = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        own = {"options": {"thinking": options.thinking, "thinking_effort": None}}
        earlier_stops = self.render({"messages": before[:1]} | own)[0].count(self.stop)
        ids = self.render({"messages": before + messages} | own)[0]
        return ids[_positions(ids, self.stop)[earlier_stops] + 1 :]

    @property
    def stop(self) -> int:
        """The token that ends a reply."""
        return self._format.stop

    @property
    def reply_stops(self) -> frozenset[int]:
        return self._end_tokens | {self.stop}

    def thinking_tokens(self, reply: list[int], options: Options) -> int:
        """Counts a reply's tokens of thinking. Another template's cannot be told from its answer, so all count."""
        if isinstance(chat := self._format, OwnTemplate):
            return len(reply)
        return [*reply, chat.markers[CLOSE]].index(chat.markers[CLOSE]) if options.thinking else 0

    def grammar(
        self,
        prompt: ChatPrompt,
        max_tokens: int,
        is_own_limit: bool,
        only: Collection[str] | None = None,
        parallel: bool = True,
    ) -> str | None:
        """Returns the grammar that holds a reply to the prompt's tools and options, or None if it has neither.

        `is_own_limit` says that the user chose `max_tokens`. `only` names the tools that may be called, if not all may.
        """
        options = prompt.options
        must_call = options.tool_choice == "required"
        if unknown := [name for name in only or () if name not in prompt.tools]:
            raise UserError(f"tool_choice names {unknown[0][:60]!r}, which is not among the tools.")
        tools = {
            name: function.get("parameters") or _NO_PARAMETERS if must_call or function.get("strict") else None
            for name, function in prompt.tools.items()
            if options.tool_choice != "none" and (only is None or name in only)
        }
        if must_call and not tools:
            raise UserError("tool_choice asks for a call, and there is no tool to call.")
        schema = {None: None, "json_object": ANY_OBJECT, "json_schema": options.response_schema}[
            options.response_format
        ]
        if options.response_format and not isinstance(schema, dict):
            raise UserError("The schema of response_format should be an object.")
        if not (prompt.tools or options.response_format):
            return None
        for each in filter(None, (schema, *tools.values())):
            check_schema(each)
        rules = ReplyRules(tools, must_call, parallel, schema)
        if must_call or options.response_format:  # the reply is worth nothing unless thinking leaves room for it
            half = max_tokens // 2
            rules = replace(rules, thinking_tokens=half if is_own_limit else min(half, _DEFAULT_THINKING_TOKENS))
        if isinstance(chat := self._format, OwnTemplate):
            return TemplateGrammar(chat, self.reply_stops).write(rules)
        return K3Grammar(chat, self.reply_stops).write(rules, options.thinking)

    def replying(
        self, request: Request, options: Options, stops: Sequence[str] = (), tools: Collection[str] | None = None
    ) -> Reply:
        """Returns the reader of a chat reply. If `tools` are given, a call of any other tool is left out."""
        chat = self._format
        request = replace(request, stop_tokens=request.stop_tokens | self.reply_stops)
        reply: ChatReply
        if isinstance(chat, K3Format):
            parser = Parser(chat, "think" if options.thinking else "response", request.prompt)
            reply = K3Reply(request, parser, chat.stop, stops)
        elif chat.call_syntax:
            reply = TemplateReply(request, chat, stops)
        else:
            return Reply(request, self.decode, stops)
        reply.declared_tools = tools
        return reply


@contextmanager
def _refusing_bad_conversations() -> Iterator[None]:
    try:
        yield
    except (BadConversationError, UnicodeError, RecursionError) as error:
        raise UserError(f"The conversation cannot be read: {error}.") from None


def _positions(ids: list[int], token: int) -> list[int]:
    return [position for position, each in enumerate(ids) if each == token]


def _texts_of(conversation: Conversation) -> Iterator[str]:
    """Yields the texts that make up most of a conversation's prompt."""
    yield json.dumps([conversation.tools, conversation.options.response_schema], ensure_ascii=False)
    for message in conversation.messages:
        yield from (message.name or "", *message.parts)
        yield from (f"{call.tool}{call.arguments}" for call in message.calls)
        if conversation.options.thinking:
            yield message.thinking
        if message.tools:
            yield json.dumps(message.tools, ensure_ascii=False)

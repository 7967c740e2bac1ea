"""One choice of a response, in OpenAI's shapes: in chunks as its tokens come, or whole at the end."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from k3mega.chat.parser import Delta
from k3mega.chat.streaming import Decoder
from k3mega.engine.replies import Reply
from k3mega.engine.request import Token, Update

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Choice:
    def __init__(self, index: int, reply: Reply, decode: Callable[[list[int]], str], scores: bool, ids: bool) -> None:
        self.index, self.reply, self._decode, self._scores, self._ids = index, reply, decode, scores, ids
        self.first: Update | None = None
        self._sent = 0

    def add(self, update: Update) -> Iterator[Json]:
        """The chunks that it makes."""
        is_first, self.first = self.first is None, self.first or update
        deltas, tokens = self.reply.add(update), self.reply.tokens[self._sent :]
        if deltas or is_first or self.reply.finish_reason or self._scores or self._ids:
            self._sent += len(tokens)
            yield self._shared(tokens, is_first) | self._chunk(deltas, tokens, is_first)

    def whole(self) -> Json:
        return self._shared(self.reply.tokens, is_first=True) | self._whole()

    def _shared(self, tokens: list[Token], is_first: bool) -> Json:
        found: Json = {"index": self.index, "finish_reason": self.reply.finish_reason}
        if self._ids:
            found["token_ids"] = [token.id for token in tokens]
            found |= {"prompt_token_ids": self.reply.request.prompt} if is_first else {}
        return found

    def _chunk(self, deltas: list[Delta], tokens: list[Token], is_first: bool) -> Json:
        raise NotImplementedError

    def _whole(self) -> Json:
        raise NotImplementedError


class TextChoice(Choice):
    echoes = False
    _offset = 0

    def _chunk(self, deltas: list[Delta], tokens: list[Token], is_first: bool) -> Json:
        text, prompt = "".join(delta.text for delta in deltas), self.reply.request.prompt
        if is_first:
            self._offset = 0 if self.echoes else len(self._decode(prompt))
            self._decoder = Decoder(self._decode, () if self.echoes else prompt)
        if is_first and self.echoes:
            text, tokens = (
                self._decode(prompt) + text,
                [Token(prompt[0], 0), *((self.first and self.first.prompt) or []), *tokens],
            )
        return {"text": text, "logprobs": self._log_probs(tokens, is_first and self.echoes) if self._scores else None}

    def _whole(self) -> Json:
        return self._chunk([Delta("content", self.reply.text)], self.reply.tokens, is_first=True)

    def _log_probs(self, tokens: list[Token], starts_the_text: bool) -> Json:
        texts = [self._decode([token.id]) for token in tokens]
        *offsets, self._offset = accumulate((len(self._decoder.add(x.id)) for x in tokens), initial=self._offset)
        own: list[Any] = [max(token.log_prob, _IMPOSSIBLE) for token in tokens]
        # Pieces of characters all decode alike. The likeliest comes last, so that it is the one that stays.
        tops: list[Any] = [
            {self._decode([word]): max(value, _IMPOSSIBLE) for word, value in [token[:2], *token.alternatives[::-1]]}
            for token in tokens
        ]
        if starts_the_text:
            own[0] = tops[0] = None
        return {"tokens": texts, "token_logprobs": own, "top_logprobs": tops, "text_offset": offsets}


class ChatChoice(Choice):
    def _chunk(self, deltas: list[Delta], tokens: list[Token], is_first: bool) -> Json:
        found: Json = {"role": "assistant", "content": ""} if is_first else {}
        for field, text in deltas:
            found[field] = found.get(field, "") + text
        if self.reply.finish_reason:
            message = self.reply.message()
            calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", []))]
            last = {"tool_calls": calls, "format_error": message.get("format_error")}
            found |= {key: value for key, value in last.items() if value}
        return {"delta": found, "logprobs": self._log_probs(tokens)}

    def _whole(self) -> Json:
        return {"message": self.reply.message(), "logprobs": self._log_probs(self.reply.tokens)}

    def _log_probs(self, tokens: list[Token]) -> Json | None:
        def entry(word: int, value: float) -> Json:
            text = self._decode([word])
            whole = None if "\N{REPLACEMENT CHARACTER}" in text else list(text.encode())
            return {"token": text, "logprob": max(value, _IMPOSSIBLE), "bytes": whole}

        if not self._scores:
            return None
        return {
            "content": [entry(*x[:2]) | {"top_logprobs": [entry(*each) for each in x.alternatives]} for x in tokens]
        }


def usage(choices: list[Choice], n: int) -> Json:
    """Each prompt counts once, for its `n` choices."""
    prompt, answers = sum(len(x.reply.request.prompt) for x in choices[::n]), sum(len(x.reply.tokens) for x in choices)
    cached = sum(each.first.cached_tokens for each in choices[::n] if each.first)
    counts = {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

"""Formats each choice of a response in OpenAI's shapes: in chunks as its tokens come, or whole at the end."""

import base64
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from k3mega.chat.parser import Delta
from k3mega.chat.streaming import Decoder
from k3mega.config.model import ModelConfig
from k3mega.inference.replies import Reply
from k3mega.inference.request import Token, Update
from k3mega.serve.codec import Codec

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Choice:
    """One answer. A response takes either its chunks or its whole."""

    def __init__(self, index: int, reply: Reply, codec: Codec, has_log_probs: bool, has_ids: bool) -> None:
        self.index = index
        self.reply = reply
        self.cached_tokens = 0
        self.routes: np.ndarray | None = None
        self.has_sent_a_chunk = False
        self._codec = codec
        self._has_log_probs = has_log_probs
        self._has_ids = has_ids
        self._unsent: list[Delta] | None = None
        """The text since the last chunk, or None if no update has come since then."""
        self._sent_tokens = 0

    def add(self, update: Update) -> None:
        self.cached_tokens = update.cached_tokens
        self.routes = update.routes
        if self._unsent is None:
            self._unsent = []
        self._unsent += self.reply.add(update)

    def chunk(self) -> Json | None:
        """Returns what has come since the last chunk, or None if there is nothing to send."""
        deltas = self._unsent
        is_first = not self.has_sent_a_chunk
        if deltas is None or not (
            deltas or is_first or self.reply.finish_reason or self._has_log_probs or self._has_ids
        ):
            return None
        tokens = self.reply.tokens[self._sent_tokens :]
        self._sent_tokens += len(tokens)
        self._unsent = None
        self.has_sent_a_chunk = True
        return self._common_fields(tokens, is_first) | self._chunk(deltas, tokens, is_first)

    def whole(self) -> Json:
        return self._common_fields(self.reply.tokens, is_first=True) | self._whole()

    def _common_fields(self, tokens: list[Token], is_first: bool) -> Json:
        fields: Json = {"index": self.index, "finish_reason": self.reply.finish_reason}
        if self._has_ids:
            fields["token_ids"] = [token.id for token in tokens]
            if is_first:
                fields["prompt_token_ids"] = self.reply.request.prompt
        return fields

    def _chunk(self, deltas: list[Delta], tokens: list[Token], is_first: bool) -> Json:
        raise NotImplementedError

    def _whole(self) -> Json:
        raise NotImplementedError


class _TextLogProbs:
    """Formats the `logprobs` of a completion, for one run of tokens after another."""

    def __init__(self, codec: Codec, before: list[int], offset: int, hidden: Collection[int]) -> None:
        """Starts the formatting at a place in the text.

        `before` are the tokens before the first, and `offset` is the length of their text.

        The `hidden` tokens take no room in the text.
        """
        self._hidden = hidden
        self._text_of = codec.token_text
        self._decoder = Decoder(codec.decode, before)
        self._offset = offset

    def of(self, tokens: list[Token]) -> dict[str, list[Any]]:
        lengths = (0 if token.id in self._hidden else len(self._decoder.add(token.id)) for token in tokens)
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        return {
            "tokens": [self._text_of(token.id) for token in tokens],
            "token_logprobs": [max(token.log_prob, _IMPOSSIBLE) for token in tokens],
            "top_logprobs": list(map(self._top, tokens)),
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float]:
        # Parts of characters all decode alike. The likeliest comes last, so that it is the one that stays.
        candidates = [(token.id, token.log_prob), *reversed(token.alternatives)]
        return {self._text_of(each): max(log_prob, _IMPOSSIBLE) for each, log_prob in candidates}


class TextPrompt:
    """A completion's prompt. It is decoded, scored and formatted once, for all its choices."""

    def __init__(self, ids: list[int], codec: Codec, is_echoed: bool, hidden: Collection[int]) -> None:
        """Holds the prompt's `ids`. The `hidden` tokens are left out of an echo."""
        self.ids = ids
        self.is_echoed = is_echoed
        self.scores: list[Token] | None = None
        """All the prompt's tokens but the first, once the engine has scored them."""
        self._codec = codec
        self._hidden = hidden if is_echoed else ()

    @cached_property
    def text(self) -> str:
        return self._codec.decode([token for token in self.ids if token not in self._hidden])

    @cached_property
    def log_probs(self) -> dict[str, list[Any]]:
        found = _TextLogProbs(self._codec, [], 0, self._hidden).of([Token(self.ids[0], 0), *(self.scores or ())])
        found["token_logprobs"][0] = found["top_logprobs"][0] = None  # nothing predicts the first token
        return found


class TextChoice(Choice):
    """A choice of `/v1/completions`."""

    def __init__(
        self, index: int, reply: Reply, codec: Codec, has_log_probs: bool, has_ids: bool, prompt: TextPrompt
    ) -> None:
        super().__init__(index, reply, codec, has_log_probs, has_ids)
        self._prompt = prompt

    def add(self, update: Update) -> None:
        super().add(update)
        if update.prompt is not None:
            self._prompt.scores = update.prompt

    def chunk(self) -> Json | None:
        awaits_scores = self._prompt.is_echoed and self._has_log_probs and self._prompt.scores is None
        return None if awaits_scores else super().chunk()

    @cached_property
    def _log_probs(self) -> _TextLogProbs:
        return _TextLogProbs(self._codec, self._prompt.ids, len(self._prompt.text), self.reply.hidden_tokens)

    def _chunk(self, deltas: list[Delta], tokens: list[Token], is_first: bool) -> Json:
        text = "".join(delta.text for delta in deltas)
        log_probs = self._log_probs.of(tokens) if self._has_log_probs else None
        if is_first and self._prompt.is_echoed:
            text = self._prompt.text + text
            log_probs = log_probs and {key: self._prompt.log_probs[key] + own for key, own in log_probs.items()}
        return {"text": text, "logprobs": log_probs}

    def _whole(self) -> Json:
        return self._chunk([Delta("content", self.reply.text)], self.reply.tokens, is_first=True)


class ChatChoice(Choice):
    """A choice of `/v1/chat/completions`. Its calls come whole, in its last chunk."""

    _sent_content_tokens = 0

    def chunk(self) -> Json | None:
        if self.has_sent_a_chunk:
            return super().chunk()
        # The first chunk has only the role. OpenAI's client would count a later choice's first log-probability twice.
        self.has_sent_a_chunk = True
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return self._common_fields([], is_first=True) | opening

    def _chunk(self, deltas: list[Delta], tokens: list[Token], is_first: bool) -> Json:
        delta: Json = {}
        for field, text in deltas:
            delta[field] = delta.get(field, "") + text
        if self.reply.finish_reason:
            message = self.reply.message()
            if "tool_calls" in message:
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(message["tool_calls"])]
            if "format_error" in message:
                delta["format_error"] = message["format_error"]
        content_tokens = self.reply.content_tokens[self._sent_content_tokens :]
        self._sent_content_tokens += len(content_tokens)
        return {"delta": delta, "logprobs": self._log_probs(content_tokens)}

    def _whole(self) -> Json:
        return {"message": self.reply.message(), "logprobs": self._log_probs(self.reply.content_tokens)}

    def _log_probs(self, tokens: Iterable[Token]) -> Json | None:
        if not self._has_log_probs:
            return None
        entries = [
            self._entry(token.id, token.log_prob) | {"top_logprobs": [self._entry(*x) for x in token.alternatives]}
            for token in tokens
        ]
        return {"content": entries}

    def _entry(self, token: int, log_prob: float) -> Json:
        text = self._codec.token_text(token)
        by_id = self._codec.token_bytes.by_id
        own_bytes = (by_id and by_id[token]) or text.encode()
        return {"token": text, "logprob": max(log_prob, _IMPOSSIBLE), "bytes": list(own_bytes)}


def routes_in_sglangs_form(routes: np.ndarray, model: ModelConfig) -> Json:
    """Encodes [tokens, MoE layers, top_k] as SGLang does: in base64, as int32, and with zeros for the dense layers."""
    every_layer = np.zeros((len(routes), model.layers, model.moe.top_k), np.int32)
    every_layer[:, list(filter(model.is_moe, range(model.layers)))] = routes
    return {"sglext": {"routed_experts": base64.b64encode(every_layer.tobytes()).decode()}}


def usage(choices: list[Choice], n: int) -> Json:
    """Counts a response's tokens. Each prompt counts once, for all its `n` choices."""
    prompt_tokens = sum(len(choice.reply.request.prompt) for choice in choices[::n])
    completion_tokens = sum(len(choice.reply.tokens) for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in choices[::n])},
        "completion_tokens_details": {"reasoning_tokens": sum(choice.reply.reasoning_tokens for choice in choices)},
    }

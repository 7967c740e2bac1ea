"""What goes into the engine, and what comes out. It does not import torch."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

Ending = Literal["stop", "length", "not finite"]
NOT_FINITE = "The model's logits are not finite, so its weights are damaged. Use an earlier checkpoint."


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    """Such a token is the answer's last."""
    alternatives: int = 0
    """How many of the likeliest tokens to report at each place."""
    scores_prompt: bool = False
    routes_from: int = 0
    """The caller already has the routes of the tokens before this one."""


class Token(NamedTuple):
    id: int
    log_prob: float
    """Under the whole softmax at the request's temperature, or at 1 if that is 0. `top_p` does not change it."""
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass
class Update:
    """What a request has gained in one step."""

    number: int
    tokens: list[Token] = field(default_factory=list)
    cached_tokens: int = 0
    """Of the prompt, which the prefix cache had."""
    prompt: list[Token] | None = None
    """With `scores_prompt`, in the first update: all its tokens but the first."""
    ending: Ending | None = None
    routes: np.ndarray | None = None
    """At the end, if the engine keeps them: [tokens, MoE layers, top_k], from `routes_from` to the last but one."""

    def add(self, later: "Update") -> None:
        self.tokens += later.tokens
        self.ending, self.routes = later.ending, later.routes

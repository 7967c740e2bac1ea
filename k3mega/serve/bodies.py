"""The requests of OpenAI's API. A field that would change the answer, and that the engine lacks, is refused."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from k3mega.engine.request import Request

Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(max_length=1000)]
# K3 has three efforts.
_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}
_IGNORED = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
_NEUTRAL = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "best_of": 1, "suffix": "", "top_k": -1}


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0)] = 1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    n: Annotated[int, Field(gt=0, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63, default_factory=lambda: secrets.randbits(63))]
    stop: Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    stop_token_ids: Annotated[frozenset[StrictInt], Field(max_length=64)] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _without_what_changes_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            key: value
            for key, value in fields.items()
            if key not in _IGNORED and value not in (None, _NEUTRAL.get(key))
        }

    @field_validator("stop", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def requests(
        self, prompt: list[int], max_tokens: int, alternatives: int, scores_prompt: bool = False
    ) -> list[Request]:
        """One for each choice."""
        seeds = ((self.seed + choice) % 2**63 for choice in range(self.n))
        sampling = self.temperature, self.top_p
        return [
            Request(prompt, max_tokens, *sampling, seed, self.stop_token_ids, alternatives, scores_prompt)
            for seed in seeds
        ]


class CompletionBody(Body):
    prompt: Annotated[list[str | list[StrictInt]], Field(min_length=1)]
    logprobs: Alternatives | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt_is_a_list(cls, value: Any) -> Any:
        is_ids = isinstance(value, list) and value and isinstance(value[0], int)
        return [value] if isinstance(value, str) or is_ids else value


class ChatBody(Body):
    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "required", "none"] | None = None
    response_format: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def as_record(self) -> dict[str, Any]:
        """As `chat.shapes` reads it."""
        options: dict[str, Any] = {"tool_choice": self.tool_choice, "response_format": self.response_format}
        if self.reasoning_effort:
            effort = _EFFORTS.get(self.reasoning_effort)
            options |= {"thinking": effort is not None, "thinking_effort": effort}
        return {"messages": self.messages, "tools": self.tools, "options": options}


class ReloadBody(BaseModel):
    """SGLang's has more fields, about caches and pauses that the engine sees to itself."""

    model_path: str

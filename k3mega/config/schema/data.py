"""The `data` and `chat` settings: what a run reads, and how conversations are rendered."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from k3mega.config.columns import ChatColumns
from k3mega.config.model import ModelConfig
from k3mega.config.settings import Effort, Name, Settings


class SourceConfig(Settings):
    path: str
    """Prepared data, or text to prepare on first use."""
    weight: NonNegativeFloat = 1.0
    """The source's share of the sequences, relative to the others', in phases that give no weights."""
    validation_path: str | None = None
    """The source's own held-out data, as `data.validation_path` is for `data.path`."""


class DataConfig(Settings):
    path: str | None = None
    """Prepared data, or files to prepare on first use. null is the Python standard library's source, or with
    `method=sft` and `method=dpo` the toy chats."""
    sources: dict[Name, SourceConfig] = Field(default_factory=dict)
    """A mixture of named sources, in place of `data.path`."""
    validation_path: str | None = None
    """Held-out data of the same kind as `data.path`, which is then trained on whole."""
    columns: ChatColumns = ChatColumns()
    tokenizer: str | None = None
    """The tokenizer of files that are not prepared yet: `bytes`, or a Hugging Face tokenizer's name or folder. null is
    `bytes`, or for conversations that of `init.from`."""
    trust_remote_code: bool = False
    """Whether the tokenizer may run code of its own, as Kimi's does."""
    epochs: Annotated[int, Field(gt=0, le=10_000)] | None = None
    """How often each conversation or pair is trained on. It takes the place of `curriculum.tokens`."""
    max_document_tokens: Annotated[int, Field(ge=2)] | None = None
    """Longer documents are read as pieces of this length, each shuffled and attended to on its own."""
    long_document_tokens: PositiveInt = 32_768
    """Documents of this length or more count as long, for a phase's `long_share`."""
    validation_fraction: Annotated[float, Field(ge=0, le=0.5)] = 0.02
    """Share of each source's documents that is held out, up to 10,000 of them. Conversations allow 0."""
    skip_steps: tuple[PositiveInt, ...] = ()
    """Steps whose batches are not learnt from. Later steps keep their numbers and their batches."""
    loader: Literal["torch", "dali"] = "torch"
    """The data loader that takes batches to the device. Both give the same batches."""
    share_prefixes: bool | None = None
    """Whether a prefix that a batch's examples have in common is [computed once](shared-prefixes.md). Null does that in
    RL, distillation and DPO, though on GPUs only with `kernels.experimental`. It does not change what a step learns."""
    mock: bool = False
    """Whether to train on random tokens, one document to a sequence, in place of data. It is for measuring speed."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is not None and self.sources:
            raise ValueError("data.path and data.sources are both set. Make data.path one of the sources.")
        if self.validation_path and not self.path:
            raise ValueError("data.validation_path needs data.path. A source takes data.sources.NAME.validation_path.")
        if self.mock and (self.path or self.tokenizer):
            raise ValueError("data.mock=true reads no data, so data.path and data.tokenizer cannot apply. Remove them.")
        return self

    @property
    def paths(self) -> dict[str, str | None]:
        """Each source's path, by its name."""
        return {name: source.path for name, source in self.sources.items()} or {"main": self.path}

    @property
    def validation_paths(self) -> dict[str, str]:
        """The path of each source's own held-out data, by its name, for the sources that have some."""
        holders: dict[str, SourceConfig | DataConfig] = {**self.sources} or {"main": self}
        return {name: holder.validation_path for name, holder in holders.items() if holder.validation_path}

    def held_out_fraction(self, source: str) -> float:
        """The share of a source's own documents that is not trained on."""
        return 0.0 if source in self.validation_paths else self.validation_fraction

    def text_of(self, source: str, are_chats: bool) -> str:
        """Describes a source's data, for messages."""
        built_in = "the toy chats" if are_chats else "the Python standard library"
        return "random tokens" if self.mock else self.paths[source] or built_in

    def longest_document(self, seq_len: int) -> int:
        """Returns the most tokens that one document can have in a sequence of `seq_len`."""
        return seq_len if self.mock else min(seq_len, self.max_document_tokens or seq_len)


class ChatConfig(Settings):
    format: Literal["auto", "k3", "template"] = "auto"
    """K3's [chat format](chat.md), or the tokenizer's own template. `auto` takes the template if there is one and the
    tokenizer lacks K3's markers."""
    thinking: bool = True
    """Whether turns have their thinking, in conversations whose `options` do not say."""
    thinking_effort: Effort | None = "max"
    """The thinking effort of conversations whose `options` give none. null leaves that message out."""

    def has_medium_effort(self, model: ModelConfig | None) -> bool:
        """Whether a model with these settings knows the thinking effort `medium`. K3.1 does, and K3 does not."""
        return self.thinking_effort == "medium" or bool(model and model.mla.sparse.top_k)

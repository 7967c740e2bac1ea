"""A SOURCE that is to decode, checked and ready to load."""

from collections.abc import Sequence
from dataclasses import dataclass

from k3mega.checkpoint.history import history_of
from k3mega.checkpoint.stored_model import StoredModel, find_model
from k3mega.checkpoint.stored_tokenizer import StoredTokenizer, find_tokenizer
from k3mega.config.compose import key_of
from k3mega.config.layout import Layout, launched_ranks
from k3mega.config.schema import Config
from k3mega.config.settings import Settings
from k3mega.job.settings import as_it_was_tuned
from k3mega.model_description.cache import check_can_decode
from k3mega.model_description.fp8 import check_fp8_shapes
from k3mega.model_description.layouts import resolve_layout
from k3mega.serve.codec import Codec
from k3mega.utils.errors import UserError


@dataclass(frozen=True)
class DecodingJob:
    config: Config
    stored: StoredModel
    layout: Layout
    tokenizer: StoredTokenizer
    trust_remote_code: bool

    def codec(self) -> Codec:
        if (tokenizer := self.tokenizer.load(self.trust_remote_code)) is None:
            name = self.stored.hub_name or self.stored.folder
            raise UserError(f"{name} has no tokenizer. Add --tokenizer with the one that it was trained with.")
        ends = self.tokenizer.token_ids["eos_token_id"]
        if not isinstance(ends, list):
            ends = [] if ends is None else [ends]
        chat = self.config.chat
        was_tuned = history_of(self.stored).chat is not None
        return Codec(tokenizer, chat, was_tuned, ends, chat.has_medium_effort(self.config.model))


def load_decoding_job(
    name: str, base: str | None, overrides: Sequence[str], tokenizer: str | None, trust_remote_code: bool
) -> DecodingJob:
    stored = find_model(name, base, trust_remote_code=trust_remote_code)
    return decoding_job_of(stored, overrides, tokenizer, trust_remote_code)


def decoding_job_of(
    stored: StoredModel, overrides: Sequence[str], tokenizer: str | None, trust_remote_code: bool, **inherited: Settings
) -> DecodingJob:
    """Resolves the settings for decoding. Unless overrides say otherwise, chats are rendered as in training."""
    if chat := history_of(stored).chat:
        inherited["chat"] = chat.settings
    config = as_it_was_tuned(stored, ["method=sft", *overrides], **inherited)
    check_can_decode(config.model)
    if config.precision != "fp8" and "backend" not in map(key_of, overrides):
        config = config.model_copy(update={"backend": "local"})  # Transformer Engine's experts wait for the host
    layout = resolve_layout(config.model, config.parallel, None, launched_ranks(), node=config.cluster.gpus_per_node)
    if config.precision == "fp8":
        check_fp8_shapes(config.model, layout, None)
    return DecodingJob(config, stored, layout, find_tokenizer(stored, tokenizer, trust_remote_code), trust_remote_code)

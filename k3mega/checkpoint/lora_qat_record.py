"""What a checkpoint records of its LoRA adapter, of that adapter's base, and of QAT."""

from typing import Literal

from pydantic import BaseModel

from k3mega.config.schema import LoraConfig
from k3mega.model_description.lora_qat import LoraAndQat


class BaseRecord(BaseModel, frozen=True):
    """Where an adapter's base model was, and how to recognise it."""

    format: int = 1
    """This record's version. In format 1, the identity of a Hugging Face folder over 2 GiB is that of a sample."""
    folder: str | None
    """Where the base was. None stands for the initial weights of `seed`."""
    identity: str
    stamp: str | None = None
    """A hash of the places, sizes and times of a Hugging Face folder's files, from `identity.stamp_of`."""
    hub_name: str | None = None
    seed: int | None = None


class LoraQatRecord(BaseModel, frozen=True):
    """A checkpoint's settings of LoRA and of quantisation-aware training (QAT)."""

    lora: LoraConfig = LoraConfig()
    base: BaseRecord | None = None
    qat: Literal["mxfp4"] | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type in which the trainer held the weights that QAT rounded."""

    @property
    def settings(self) -> LoraAndQat:
        """The recorded LoRA and QAT settings, in the form that a model is built with."""
        return LoraAndQat(self.lora, self.qat is not None)

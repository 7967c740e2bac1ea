"""The sizes of one micro-batch on one rank, from which a part of the model works out its costs."""

from dataclasses import dataclass
from typing import Literal

from k3mega.config.layout import Layout
from k3mega.config.model import ModelConfig
from k3mega.config.schema import Remade
from k3mega.model_description.costs import FP8, Call, module_calls

Core = Literal[Remade, "attention"]
"""A piece of a sublayer that can be recomputed on its own."""


@dataclass(frozen=True)
class Workload:
    """The model, the layout, the precision and the sizes of one rank's micro-batch."""

    model: ModelConfig
    layout: Layout
    seq_len: int
    document: int
    """Tokens in a document. Every one is taken to be as long as it may be, which is the costliest case."""
    value_bytes: int
    """The size of one weight or activation."""
    gpu: bool
    te: bool
    fp8: bool
    experimental: bool
    clips_logits: bool
    """Whether QK-clip is on, so that attention searches for its largest logits."""
    trains_indexers: bool
    warms_up_indexers: bool
    """Whether sparse attention's indexers alone are trained, against dense attention."""
    cudnn_kda: bool
    """Whether `kernels.cudnn_kda` is on."""

    @property
    def te_linears(self) -> bool:
        """Whether the linears are Transformer Engine's modules. The experimental FP8 path calls only its GEMMs."""
        return self.te and not (self.experimental and self.fp8)

    @property
    def dtype(self) -> Literal["fp32", "bf16"]:
        """The type of whatever is not in FP8."""
        return "fp32" if self.value_bytes == 4 else "bf16"

    @property
    def experimental_kernels(self) -> bool:
        """Whether the experimental Triton kernels run. A CPU has the references in their place."""
        return self.experimental and self.gpu

    @property
    def row(self) -> int:
        """Tokens in a micro-batch."""
        return self.layout.micro_batch_size * self.seq_len

    @property
    def tokens(self) -> int:
        """The tokens that a rank's attention heads and split linears see."""
        return self.row // self.layout.cp

    @property
    def own_tokens(self) -> int:
        """The tokens that a rank holds between sublayers."""
        return self.tokens // self.layout.tp

    @property
    def keys(self) -> float:
        """The keys that a rank expands. Under cp, its two pieces of a document each need all the keys before them."""
        return self.row * (1 + 1 / (2 * self.layout.cp)) if self.layout.cp > 1 else self.row

    @property
    def attended_pairs(self) -> float:
        """A rank's pairs of a token with itself or with an earlier token of its document."""
        return self.tokens * (self.document + 1) / 2

    @property
    def product_input_bytes(self) -> float:
        """Bytes that a product which may run in FP8 keeps for each input value."""
        return FP8 if self.fp8 else self.value_bytes

    def input_bytes(self, kind: str, fp8_readers: int, other_readers: bool) -> float:
        """Returns the bytes in which a part keeps its input. In FP8 each linear that reads it has its own copy.

        `kind` is what `parallel.offload` calls the part: `attention` for a mixer, and `ffn` for an FFN.
        """
        copies = fp8_readers * FP8 + other_readers * self.value_bytes if self.fp8 else self.value_bytes
        if self.remakes_input(kind):  # only Transformer Engine's FP8 copies are still saved
            copies = fp8_readers * FP8 if self.fp8 and self.te_linears else 0
        return self.own_tokens * self.model.hidden_size * copies

    def remakes_input(self, kind: str) -> bool:
        """Whether backward makes such a sublayer's input again from the running sum, so that it is not kept."""
        return self.experimental and self.layout.can_remake_input(kind)

    def forwards(self, core: Core | None = None) -> int:
        """Returns how often a sublayer runs forward for one micro-batch, or how often that core of it does."""
        again = core is not None and core != "attention" and self.layout.recomputes(core)
        again |= core in ("keys", "attention") and self.layout.repeats_attention
        runs = 2 if self.layout.recompute == "full" else 1
        return runs + 1 if again else runs

    def norm_calls(self, norms: int) -> tuple[Call, float]:
        """Counts the host's calls for so many RMSNorms in a sublayer."""
        return "te_norm" if self.te else "norm", norms * module_calls(self.forwards())

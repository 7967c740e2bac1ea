"""One phase as the planner sees it: the sizes from which every estimate follows."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from k3mega.config.curriculum import Phase
from k3mega.config.schema import ClusterConfig, Config, OptimConfig, Quantised
from k3mega.config.stages import Stage
from k3mega.model_description.lora_qat import NO_LORA_QAT, LoraAndQat
from k3mega.model_description.mixer import Mixer
from k3mega.model_description.mixers import mixer_named
from k3mega.model_description.workload import Workload

Part = str
"""What a stage is made of: `embedding`, a mixer's name, `dense`, `moe`, `mtp_merge` or `head`."""


def is_sublayer(part: Part) -> bool:
    """Whether the part is a mixer or an FFN. These include the AttnRes site before them."""
    return part not in ("embedding", "mtp_merge", "head")


@dataclass(frozen=True)
class Setup(Workload):
    """The sizes and settings of one phase, from which the planner derives every estimate."""

    optim: OptimConfig
    cluster: ClusterConfig
    batch_tokens: int
    blockwise: bool
    overlaps_tp: bool
    """Whether Transformer Engine hides tensor-parallel traffic inside its GEMMs."""
    quantised: tuple[Quantised, ...]
    lora_qat: LoraAndQat = NO_LORA_QAT
    deep_gemm: bool = False
    uses_reference: bool = False

    @property
    def stacks_experts(self) -> bool:
        """Whether a rank's experts share each parameter and product. Transformer Engine has one for each expert."""
        return not self.te or self.experimental or self.lora_qat.changes_experts

    @property
    def glu_writes_fp8(self) -> bool:
        """Whether a feed-forward network's SiTU-GLU runs inside the quantising of the next product's input."""
        return self.experimental and self.fp8 and not self.model.activation.custom

    @property
    def experts_glu_writes_fp8(self) -> bool:
        """Whether the routed experts' SiTU-GLU runs inside the quantising of the next product's input."""
        return self.experimental and self.fp8 and not (self.lora_qat.changes_experts or self.model.activation.custom)

    @property
    def experts_glu_is_in_product(self) -> bool:
        """Whether the kernel of the routed experts' first product also computes and quantises their SiTU-GLU."""
        has_whole_blocks = self.model.moe.expert_width % 128 == 0
        return self.experts_glu_writes_fp8 and self.gpu and has_whole_blocks and not self.deep_gemm

    @property
    def ranks_in_node(self) -> int:
        return min(self.layout.ranks, self.cluster.gpus_per_node)

    @property
    def micro_batches(self) -> int:
        return self.batch_tokens // (self.row * self.layout.dp)

    @property
    def stream_bytes(self) -> int:
        """The size of the running sum, or of one AttnRes block."""
        return self.own_tokens * self.model.hidden_size * self.value_bytes

    @property
    def tp_overlap_bytes(self) -> int:
        """The size of Transformer Engine's buffers for `tp_overlap`, which lie outside PyTorch's allocator.

        There are eight to gather in and four to scatter from.
        """
        if not self.overlaps_tp:
            return 0
        return self.tokens * self.model.hidden_size * (8 * (1 if self.fp8 else 2) + 4 * 2)

    @property
    def local_experts(self) -> int:
        return self.model.moe.experts // self.layout.ep

    @property
    def imbalance(self) -> float:
        """The tokens that the busiest rank's experts receive, over the mean."""
        return 1 if self.layout.ep == 1 or self.model.moe.balancing == "forced" else self.cluster.expert_imbalance

    @property
    def expert_rows(self) -> float:
        """The number of token copies that the busiest rank's experts receive."""
        return self.own_tokens * self.model.moe.top_k * self.imbalance

    def reach(self, places: int) -> float:
        """Returns the share of tokens that pick an expert in one of `places` equal groups, if they route at random."""
        experts, top_k = self.model.moe.experts, self.model.moe.top_k
        return 1 - math.comb(experts - experts // places, top_k) / math.comb(experts, top_k)

    @cached_property
    def of_one_part(self) -> "Setup":
        """This setup without the sizes that no single part depends on, so that layouts share their parts' figures.

        Its layout has no stages, so a part's costs must not read them.
        """
        layout = self.layout
        dp = -(-self.ranks_in_node // (layout.tp * layout.cp))
        is_paired = layout.pair_passes and self.micro_batches != 1
        offload = tuple(kind for kind in layout.offload if kind != "optimiser")
        layout = replace(layout, pp=1, vpp=1, dp=dp, stages=(), offload=offload, pair_passes=is_paired)
        return _interned(replace(self, batch_tokens=0, layout=layout))

    @cached_property
    def of_weights(self) -> "Setup":
        """`of_one_part` without the saved-tensor policies, which change no weight. A search tries about a hundred."""
        plain = self.of_one_part
        layout = replace(plain.layout, recompute="none", offload=(), keep_fp8_weights=True)
        return _interned(replace(plain, layout=layout))

    @cached_property
    def _hash(self) -> int:
        return hash((self.layout, self.seq_len))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def all_parts(self) -> tuple[Part, ...]:
        """The parts of all stages, in forward order."""
        return tuple(part for stage in self.layout.stages for part, _ in self.parts(stage))

    def with_layout(self, **changes: Any) -> "Setup":
        """Returns the setup with these fields of its layout changed. The stages stay as they are."""
        changed = replace(self, layout=replace(self.layout, **changes))
        vars(changed)["all_parts"] = self.all_parts
        return changed

    def mixer(self, part: Part) -> Mixer | None:
        """Returns the token mixer that the part is, or None if it is another kind of part."""
        return mixer_named(self.model, part) if is_sublayer(part) and part not in ("dense", "moe") else None

    def stages_of(self, pipeline_rank: int) -> tuple[Stage, ...]:
        return self.layout.stages[pipeline_rank :: self.layout.pp]

    def parts(self, stage: Stage) -> list[tuple[Part, int]]:
        """Lists a stage's parts in forward order, each with its layer's number. MTP's have `model.layers`."""
        model = self.model
        last = stage is self.layout.stages[-1]

        def sublayers(layer: int) -> list[tuple[Part, int]]:
            return [
                (model.mixer_name(layer), layer),
                ("moe" if model.is_moe(layer) else "dense", layer),
            ]

        parts: list[tuple[Part, int]] = [("embedding", 0)] if stage.index == 0 else []
        parts += [part for layer in stage.layers for part in sublayers(layer)]
        if last and model.mtp.enabled:
            parts += [("embedding", model.layers), ("mtp_merge", model.layers), *sublayers(model.layers)]
        return [*parts, ("head", model.layers)] if last else parts


@cache
def _interned(setup: Setup) -> Setup:
    """Returns one object for all equal setups, which caches then find with no comparison."""
    return setup


def precision_and_backend(config: Config) -> tuple[str, str]:
    """Returns the precision and the back end that the cluster would run."""
    gpu = config.cluster.device == "gpu"
    precision = config.precision or ("bf16" if gpu else "fp32")
    return precision, config.backend_in_use if gpu else "local"


def set_up(config: Config, phase: Phase) -> Setup:
    """Describes a phase at its full batch, with the settings that apply in it."""
    config = phase.settings(config)
    precision, backend = precision_and_backend(config)
    te = backend == "te"
    fp8 = precision == "fp8" and (te or config.kernels.experimental)
    blockwise = fp8 and config.fp8_recipe == "blockwise"
    lora_qat = replace(LoraAndQat.of(config), draft_layer=None)  # a draft is planned as if all were trained
    return Setup(
        model=config.model,
        optim=config.optim,
        cluster=config.cluster,
        layout=phase.layout,
        seq_len=phase.seq_len,
        batch_tokens=phase.stretches[-1].batch_tokens,
        document=config.data.longest_document(phase.seq_len),
        value_bytes=4 if precision == "fp32" else 2,
        gpu=config.cluster.device == "gpu",
        clips_logits=bool(config.optim.qk_clip) and not lora_qat.freezes_weights,
        trains_indexers=lora_qat.indexer_warm_up or not (lora_qat.freezes_indexers or lora_qat.freezes_weights),
        warms_up_indexers=lora_qat.indexer_warm_up,
        te=te,
        fp8=fp8,
        blockwise=blockwise,
        overlaps_tp=te and phase.layout.tp_overlap and not blockwise,
        quantised=config.quantise if fp8 else (),
        lora_qat=lora_qat,
        experimental=config.kernels.experimental,
        deep_gemm=config.kernels.deep_gemm,
        cudnn_kda=config.kernels.cudnn_kda,
        uses_reference=config.uses_reference,
    )

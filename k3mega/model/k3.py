"""One pipeline stage of the whole model: embedding, layers, and the two heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

import torch
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from k3mega.batch.example import TEMPERATURE
from k3mega.batch.micro_batch import MicroBatch
from k3mega.batch.row import NO_TARGET
from k3mega.config.layout import Layout
from k3mega.config.model import ModelConfig
from k3mega.config.stages import Stage
from k3mega.model.auxiliary_loss import AuxiliaryLoss, with_only_losses
from k3mega.model.cached.decode_batch import DecodeBatch
from k3mega.model.megatron_config import K3TransformerConfig
from k3mega.model.shards import declare
from k3mega.model_description.weights import find_weight
from k3mega.parallel.block_cache import BlockCache
from k3mega.parallel.cross_entropy import TokenLosses, head_cross_entropy
from k3mega.parallel.draft_loss import draft_loss
from k3mega.parallel.packing import Packing


@dataclass(frozen=True)
class Prediction:
    """The last stage's result for the T targets of this context-parallel rank's micro-batch.

    Losses are in nats, and 0 where there is no target.
    """

    losses: Tensor  # [T]
    mtp_losses: Tensor | None  # [T], in training only
    hidden: Tensor  # [T, hidden], what the head reads
    objective: Tensor  # the weighted sum of both kinds of loss; only it has a gradient


@dataclass(frozen=True)
class Goal:
    """What a step minimises."""

    mtp_scale: float = 0.0
    """Multiplies the weight of each of MTP's targets."""
    token_losses: Callable[[MicroBatch, slice, Tensor, Tensor], Tensor] | None = None
    """A `TokenLosses` for each micro-batch. None is the cross-entropy, which reads the logits once less."""
    scale: float = 1.0
    """Multiplies the weight of each next-token target."""
    preview: Callable[[MicroBatch, Tensor], None] | None = None
    """A callback that gets all of a micro-batch's log-probabilities, [T], before the first call of `token_losses`."""


class Head(nn.Module):
    """The output head. It returns the weighted sum of the losses and each token's loss, and never the whole logits.

    As a module it gets the hook with which DDP waits for the weight's update to arrive.
    """

    def __init__(self, weight: nn.Parameter, tp_group: ProcessGroup, kernels: ModuleType) -> None:
        super().__init__()
        self.weight = weight
        self.tp_group = tp_group
        self.kernels = kernels

    def forward(
        self, hidden: Tensor, targets: Tensor, loss_weights: Tensor, token_losses: TokenLosses | None = None
    ) -> tuple[Tensor, Tensor]:
        return head_cross_entropy(hidden, self.weight, targets, loss_weights, self.tp_group, self.kernels, token_losses)


def layer_pattern(model: ModelConfig, stages: tuple[Stage, ...]) -> str:
    """Spells the stages in megatron-core's notation: K is a mixer, - is dense, E is MoE, | a stage boundary, / MTP.

    `AttnResStack` builds the layers, so megatron-core only counts the symbols, and one serves for every mixer.
    """

    def symbols(layer: int) -> str:
        return "KE" if model.is_moe(layer) else "K-"

    backbone = "|".join("".join(map(symbols, stage.layers)) for stage in stages)
    return f"{backbone}/{symbols(model.layers)}" if model.mtp.enabled else backbone


class K3Model(HybridModel):
    """One pipeline stage: its layers, with the embedding on the first stage, and the head and MTP on the last."""

    def __init__(
        self,
        config: K3TransformerConfig,
        spec: ModuleSpec,
        layout: Layout,
        stage: Stage,
        groups: ProcessGroupCollection,
        cache: BlockCache,
    ) -> None:
        model = config.k3
        super().__init__(
            config,
            hybrid_stack_spec=spec,
            vocab_size=model.vocab_size,
            max_sequence_length=0,  # no weight depends on the length
            hybrid_layer_pattern=layer_pattern(model, layout.stages),
            pre_process=stage is layout.stages[0],
            post_process=stage is layout.stages[-1],
            pg_collection=groups,
            vp_stage=stage.index // layout.pp if layout.vpp > 1 else None,
        )
        self.stage = stage
        self.layer_numbers = list(stage.layers)
        if self.mtp_process:
            self.layer_numbers.append(model.layers)
        self.cache = cache
        # A draft needs no backward through the backbone, but these schedules expect one.
        is_plain = layout.pp == 1 and not layout.pair_passes and not layout.offload
        self._warms_up_indexers = config.k3_lora_qat.indexer_warm_up
        self._skips_backbone = self._warms_up_indexers or (config.k3_lora_qat.draft_layer is not None and is_plain)
        self._indexer_losses: list[Tensor] = []
        for module in self.modules() if self._warms_up_indexers else ():
            if isinstance(module, AuxiliaryLoss):
                module.collected = self._indexer_losses
        self.payload: Tensor | None = None
        if self.pre_process or self.mtp_process:
            embedding = self.embedding.word_embeddings.weight
            declare(embedding, [find_weight(model, "model.embed_tokens.weight")], groups.tp)
        if self.post_process:
            self.output_layer: Head = Head(self.output_layer.weight, groups.tp, spec.submodules.ops.cross_entropy)
            declare(self.output_layer.weight, [find_weight(model, "lm_head.weight")], groups.tp)

    def set_input_tensor(self, payloads: list[Tensor | None]) -> None:
        """Takes what the previous stage sent, from the pipeline schedule."""
        (self.payload,) = payloads

    def forward(self, batch: MicroBatch, number: int, goal: Goal) -> Tensor | Prediction:
        """Returns the payload for the next stage, or on the last stage the prediction."""
        payload, self.payload = self.payload, None
        if not (self._warms_up_indexers and torch.is_grad_enabled()):
            return self._run_stage(payload, batch, number, goal)
        # Each indexer has a loss of its own, so backward runs through the indexers and nothing else.
        out = self._run_stage(payload, batch, number, goal)
        losses = self._indexer_losses.copy()
        self._indexer_losses.clear()
        if isinstance(out, Prediction):
            return replace(out, objective=with_only_losses(out.objective, payload, losses))
        return with_only_losses(out, payload, losses)

    def _run_stage(self, payload: Tensor | None, batch: MicroBatch, number: int, goal: Goal) -> Tensor | Prediction:
        """Runs the stage on the previous stage's payload, or on the embedded tokens if it is the first."""
        if payload is None:
            blocks: list[Tensor] = []
            running_sum = self._embed(batch.tokens, batch.packing)
            if torch.is_grad_enabled() and not running_sum.requires_grad and not self._skips_backbone:
                # The embedding is frozen. Backward must still reach every layer, whose collectives other ranks await.
                running_sum.requires_grad_()
        else:
            blocks, running_sum = self.cache.unpack(self.stage, number, payload)
            if self._warms_up_indexers:
                blocks = [block.detach() for block in blocks]
                running_sum = running_sum.detach()
        bank, running_sum = self.decoder(blocks, running_sum, batch.packing)
        if not self.post_process:
            return self.cache.pack(self.stage, number, list(bank.blocks), running_sum)
        return self._predict(partial(self.decoder.readout, bank, running_sum), batch, goal)

    def decode(self, step: DecodeBatch, payload: Tensor | None) -> list[Tensor]:
        """Runs the stage on a decode batch, reading and extending the cache.

        It returns the next stage's payload or, on the last stage, what the head reads and what any MTP layer reads.
        """
        if payload is None:
            blocks: list[Tensor] = []
            running_sum = self._embed(step.tokens, step)
        else:
            blocks, running_sum = self.cache.unpack(self.stage, 0, payload)
        bank, running_sum = self.decoder(blocks, running_sum, step)
        if not self.post_process:
            return [self.cache.pack(self.stage, 0, list(bank.blocks), running_sum)]
        gains = [None, self.mtp.layers[0].hidden_gain] if self.mtp_process else [None]
        return [self.decoder.readout(bank, running_sum, gain) for gain in gains]

    def draft(self, read: Callable[[Tensor], Tensor], following: Tensor, packing: Packing | DecodeBatch) -> Tensor:
        """Runs the MTP layer. From its [T / tp, hidden] result the head predicts the tokens after `following`."""
        return self.mtp.layers[0](read, self._embed(following, packing), packing)

    def _embed(self, tokens: Tensor, packing: Packing | DecodeBatch) -> Tensor:
        """Embeds the tokens: [T] -> [T / tp, hidden].

        A padding token gets zeros. No layer has a bias, so it stays at zero, and sets no maximum.
        """
        embedded = self.embedding.word_embeddings(tokens[None]).flatten(0, 1)
        real = packing.real_tokens(self.tp_group)
        if real is None:
            return embedded
        return embedded * embedded.new_zeros(len(embedded), 1).index_fill_(0, real, 1)

    def _predict(self, read: Callable[..., Tensor], batch: MicroBatch, goal: Goal) -> Prediction:
        """Runs the head, and in training the MTP layer, and returns the losses.

        `read(gain)` gives the last hidden state, [T / tp, hidden], normalised with that gain or with the head's own.
        """
        hidden = batch.for_targets(gather_from_sequence_parallel_region(read(), group=self.tp_group))
        if (temperature := batch.extras.get(TEMPERATURE)) is not None:
            hidden = (hidden / temperature.where(temperature > 0, 1)[:, None]).to(hidden.dtype)
        if goal.preview:
            with torch.no_grad():
                goal.preview(batch, -self.output_layer(hidden.detach(), batch.targets, batch.weights)[1])
        token_losses = partial(goal.token_losses, batch) if goal.token_losses else None
        own_weights = batch.weights if goal.scale == 1 else goal.scale * batch.weights
        if not (self.mtp_process and self.training):
            objective, losses = self.output_layer(hidden, batch.targets, own_weights, token_losses)
            return Prediction(losses, None, hidden, objective)

        # A document's last token has no next one. It stands in for it, so that no other document leaks in.
        following = torch.where(batch.next_tokens == NO_TARGET, batch.tokens, batch.next_tokens)
        further = self.draft(read, following, batch.packing)
        further = batch.for_targets(gather_from_sequence_parallel_region(further, group=self.tp_group))
        if self.config.k3_lora_qat.draft_layer is not None:
            _, losses = self.output_layer(hidden.detach(), batch.targets, batch.weights)
            weights = goal.mtp_scale * batch.mtp_weights
            groups = self.tp_group, batch.packing.cp_group
            objective, mtp_losses = draft_loss(further, hidden.detach(), self.output_layer.weight, weights, *groups)
            return Prediction(losses, mtp_losses, hidden, objective)
        both = torch.cat([hidden, further])
        targets = torch.cat([batch.targets, batch.mtp_targets])
        weights = torch.cat([own_weights, goal.mtp_scale * batch.mtp_weights])
        token_losses = partial(_then_cross_entropy, token_losses, len(hidden)) if token_losses else None
        objective, both_losses = self.output_layer(both, targets, weights, token_losses)
        losses, mtp_losses = both_losses.chunk(2)
        return Prediction(losses, mtp_losses, hidden, objective)


def _then_cross_entropy(first: TokenLosses, count: int, rows: slice, log_probs: Tensor, log_sums: Tensor) -> Tensor:
    """Applies the objective to the main head's `count` tokens, and the cross-entropy to MTP's, which follow them."""
    own = len(range(count)[rows])
    if not own:
        return -log_probs
    return torch.cat([first(rows, log_probs[:own], log_sums[:own]), -log_probs[own:]])

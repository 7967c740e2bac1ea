"""The layers of one pipeline stage, joined by Block Attention Residuals.

The layers are grouped in blocks. The `bank` holds the embedding and the summed output of each finished block, and the
`running_sum` adds up the outputs of the current block. Each sublayer has a `reader`, which makes its input: it mixes
the bank and the running sum by attention (AttnRes), and normalises the result. With ordinary residuals the bank stays
empty, the running sum is the residual stream, and the reader is only a norm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor, nn

from k3mega.config.limits import LEAST_OFFLOADED_BYTES
from k3mega.config.schema import SavedKind
from k3mega.model.builder import BackendOps, Builder
from k3mega.model.cached.decode_batch import DecodeBatch
from k3mega.model.fp8_ops import sharing_input
from k3mega.model.megatron_config import K3TransformerConfig
from k3mega.model.mixers.build import build_mixer
from k3mega.model.saved import recompute, saved_tensors
from k3mega.parallel.packing import Packing
from k3mega.runtime.process import has_gpu
from k3mega_kernels.attn_res.bank import Bank
from k3mega_kernels.attn_res.running_sum import DeferredSum, RunningSum, value_of


@dataclass
class StackSubmodules:
    """The modules from which a stage's layers are built."""

    ops: BackendOps
    reader: ModuleSpec
    """Turns the bank and the running sum into a sublayer's normalised input."""
    dense: ModuleSpec
    moe: ModuleSpec
    # megatron-core's hybrid model looks for these two.
    mtp_block_spec: ModuleSpec | None = None
    mtp_stack_submodules: Any = None


def _policy(make: Builder) -> saved_tensors.Policy | None:
    """Returns the saved-tensor policy of a sublayer, or None if autograd is left to keep all that it saves."""
    layout = make.config.k3_layout
    quantised = make.config.k3_quantised
    changes = {*layout.offload, *quantised} - {"optimiser", "dispatch"}
    if not (changes or layout.recomputes("keys") or layout.recomputes("glu") or not layout.keep_fp8_weights):
        return None
    least_offloaded = LEAST_OFFLOADED_BYTES if has_gpu() else 0
    return saved_tensors.Policy(layout.offload, quantised, make.ops.fp8_rows, least_offloaded)


class Sublayer(nn.Module):
    """A token mixer or an FFN (the `body`), with the AttnRes mix and norm that make its input (the `reader`).

    It applies the layout's recomputation and saved-tensor policy to both.
    """

    def __init__(self, make: Builder, reader: nn.Module, body: nn.Module, kind: SavedKind) -> None:
        super().__init__()
        self.reader = reader
        self.body = body
        self.kind = kind
        self.policy = _policy(make)
        self.full_recompute = make.config.k3_layout.recompute == "full"
        # Short of recomputing the sublayer, backward can run just the reader again, so its result need not be saved.
        self.remakes_input = make.config.k3_experimental and make.config.k3_layout.can_remake_input(kind)
        self.shares_fp8_input = make.config.k3_experimental and bool(make.config.k3_fp8)

    def forward(self, bank: Bank, running_sum: RunningSum, packing: Packing | DecodeBatch) -> Tensor:
        """Returns the body's output. `packing` describes the documents in training, and the requests in decoding."""
        if isinstance(packing, DecodeBatch):  # it keeps nothing for backward
            return self._run_body(self.reader(bank, running_sum), packing, x_is_remade=False)
        # Later layers read the bank's blocks too, so offloading or quantising them here would free nothing.
        with saved_tensors.sublayer(self.policy, lasting=bank.blocks):
            return recompute.run(self._compute, bank, running_sum, packing, recompute=self.full_recompute)

    def _compute(self, bank: Bank, running_sum: RunningSum, packing: Packing | DecodeBatch) -> Tensor:
        x = self.reader(bank, running_sum)
        if self.remakes_input:
            # The running sum is saved anyway. Computing x from it again is quicker than copying x to the host and back.
            saved_tensors.remake_in_backward([x], lambda total: [self.reader(bank, total)], value_of(running_sum))
        with saved_tensors.kind(self.kind):
            return self._run_body(x, packing, self.remakes_input)

    def _run_body(self, x: Tensor, packing: Packing | DecodeBatch, x_is_remade: bool) -> Tensor:
        if not self.shares_fp8_input:
            return self.body(x, packing)
        with sharing_input(x, x_is_remade):
            return self.body(x, packing)


class Layer(MegatronModule):
    """A token mixer and an FFN. All tensors are [T, hidden]."""

    def __init__(self, make: Builder, specs: StackSubmodules, number: int) -> None:
        super().__init__(make.config)
        model = make.config.k3
        self.number = number
        block = model.attn_res_block
        is_mtp = number == model.layers
        has_attn_res = block is not None and not is_mtp
        self.starts_block = block is not None and has_attn_res and number % block == 0
        # A recomputed sublayer keeps its inputs, and a deferred sum would be two tensors in place of one.
        self.may_defer_sums = has_attn_res and make.config.k3_layout.recompute != "full"
        self.ffn_starts_block = self.starts_block and model.attn_res_full

        def sublayer(
            kind: SavedKind, attn_res_name: str, norm_name: str, build_body: Callable[[Builder], nn.Module], name: str
        ) -> Sublayer:
            reader = build_module(specs.reader, make, attn_res_name, norm_name)
            return Sublayer(make, reader, build_body(make.within(name)), kind)

        ffn, ffn_name = (specs.moe, "block_sparse_moe") if model.is_moe(number) else (specs.dense, "mlp")
        self.attention = sublayer("attention", "self_attention_res", "input_layernorm", build_mixer, "self_attn")
        self.ffn = sublayer("ffn", "mlp_res", "post_attention_layernorm", partial(build_module, ffn), ffn_name)

    def forward(self, bank: Bank, running_sum: RunningSum, packing: Packing | DecodeBatch) -> tuple[Bank, RunningSum]:
        for sublayer, starts_block in ((self.attention, self.starts_block), (self.ffn, self.ffn_starts_block)):
            if self.may_defer_sums and bank.takes_deferred_sums and isinstance(running_sum, Tensor):
                running_sum = DeferredSum(running_sum)
            out = sublayer(bank, running_sum, packing)
            if starts_block:
                # A finished sum joins the bank only now, after the next block's first sublayer has read it.
                bank = bank.plus(value_of(running_sum))
                running_sum = out
            else:
                running_sum = running_sum + out
        return bank, running_sum


class AttnResStack(MegatronModule):
    """The layers of one stage. It takes the place of megatron-core's `HybridStack`, which has one residual stream."""

    def __init__(
        self,
        config: K3TransformerConfig,
        submodules: StackSubmodules,
        layer_config_list: list[Any],
        pp_layer_offset: int,
        post_process: bool,
        pg_collection: ProcessGroupCollection,
        **_: Any,
    ) -> None:
        super().__init__(config)
        make = Builder(config, submodules.ops, pg_collection, "model")
        self.empty_bank = submodules.ops.bank
        # megatron-core counts a mixer and its FFN as two layers.
        numbers = range(pp_layer_offset // 2, (pp_layer_offset + len(layer_config_list)) // 2)
        self.layers = nn.ModuleList(Layer(make.within(f"layers.{n}"), submodules, n) for n in numbers)
        if post_process:
            self.readout = build_module(submodules.reader, make, "output_attn_res", "norm")

    def forward(self, blocks: list[Tensor], running_sum: Tensor, packing: Packing | DecodeBatch) -> tuple[Bank, Tensor]:
        """Runs the stage's layers. `blocks` are those that earlier stages finished."""
        bank = self.empty_bank().plus(*blocks)
        for layer in self.layers:
            bank, running_sum = layer(bank, running_sum, packing)
        return bank, value_of(running_sum)

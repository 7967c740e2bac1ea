"""Describes MLA to the rest of k3mega: its weights, layouts, cache and costs.

Costs follow `module` line by line. The planner reads this file, so only building and checking the layer load torch.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from k3mega.config.limits import LONG_DOCUMENT
from k3mega.config.model import ModelConfig
from k3mega.config.rates import ATTENTION_EFFICIENCY
from k3mega.model_description.costs import (
    FP32,
    SUM,
    Calls,
    Footprint,
    Kernel,
    Message,
    Moved,
    Work,
    gather_and_scatter,
    operations,
)
from k3mega.model_description.mixer import CacheNeeds, Mixer
from k3mega.model_description.weight import COLUMNS, ROWS, Weight, gain, matrix
from k3mega.model_description.workload import Workload
from k3mega_kernels.attention import rounded_rows

if TYPE_CHECKING:
    from torch import nn

    from k3mega.model.builder import Builder
    from k3mega.model.kernel_case import Case, CaseShapes

_TILED_ATTENTION_KEYS = 1024
_ATTENTION_TILE = 128


class Mla(Mixer):
    """Gated multi-head latent attention, with the settings in `model.mla`."""

    takes_tp = True
    takes_cp = True
    takes_shared_prefixes = True
    takes_recordings = True
    has_exact_costs = True
    key_projections = ("kv_b_proj",)

    def weights(self, model: ModelConfig) -> Iterator[Weight]:
        hidden, mla = model.hidden_size, model.mla
        queries, values = mla.heads * mla.query_dim, mla.heads * mla.value_dim
        if mla.q_rank:
            yield matrix("q_a_proj", mla.q_rank, hidden, fp8=True)
            yield gain("q_a_layernorm", mla.q_rank)
            yield matrix("q_b_proj", queries, mla.q_rank, ROWS, fp8=True, heads=(mla.query_dim,))
        else:
            yield matrix("q_proj", queries, hidden, ROWS, fp8=True, heads=(mla.query_dim,))
        yield matrix("kv_a_proj_with_mqa", mla.kv_rank + mla.shared_key_dim, hidden, fp8=True)
        yield gain("kv_a_layernorm", mla.kv_rank)
        yield matrix(
            "kv_b_proj", mla.heads * mla.key_dim + values, mla.kv_rank, ROWS, heads=(mla.key_dim, mla.value_dim)
        )
        if mla.output_gate:
            yield matrix("g_proj", values, hidden, ROWS, fp8=True)
        yield matrix("o_proj", hidden, values, COLUMNS, fp8=True)

    def module(self, make: "Builder") -> "nn.Module":
        from k3mega.model.mixers.mla.module import GatedLatentAttention

        return GatedLatentAttention(make)

    def multiply_adds(self, model: ModelConfig, tokens: float, attended_pairs: float) -> float:
        return attended_pairs * model.mla.heads * (model.mla.query_dim + model.mla.value_dim)

    def fused_weights(self, model: ModelConfig, fp8: bool) -> list[tuple[str, ...]]:
        """Fuses nothing. The bare parameter comes first, since torch lists those before a module's submodules."""
        return sorted(super().fused_weights(model, fp8), key=lambda names: names != self.key_projections)

    def split_by_tp(self, model: ModelConfig) -> dict[str, int]:
        return {"model.mla.heads": model.mla.heads}

    def fp8_sizes(self, model: ModelConfig, tp: int) -> dict[str, int]:
        mla = model.mla
        return {
            "model.mla.q_rank": mla.q_rank or 0,
            "model.mla.kv_rank + shared_key_dim": _latent_width(model),
            "model.mla.heads x (key_dim + shared_key_dim) / tp": mla.heads * mla.query_dim // tp,
            "model.mla.heads x value_dim / tp": mla.heads * mla.value_dim // tp,
        }

    def mixing_time(self, model: ModelConfig, seq_len: int) -> float:
        mla = model.mla
        return seq_len / 2 * mla.heads * (4 * mla.query_dim + 3 * mla.value_dim) / ATTENTION_EFFICIENCY

    def cache(self, model: ModelConfig, tp: int) -> CacheNeeds:
        """Keeps each token's latent. Every tensor-parallel rank has all of it."""
        return CacheNeeds(token_values=_latent_width(model))

    def missing_from_hugging_face(self, model: ModelConfig) -> list[str]:
        return ["model.mla.rope_base (ablation=rope)"] if model.mla.rope_base else []

    def footprint(self, workload: Workload) -> Footprint:
        mla, layout, value = workload.model.mla, workload.layout, workload.value_bytes
        heads = _heads(workload)
        latent = _latent_width(workload.model)
        queries, outputs = (workload.tokens * heads * width for width in (mla.query_dim, mla.value_dim))
        outer, after = self.bytes_around_attention(workload)
        core = self.core_footprint(workload)
        if not (layout.repeats_attention or layout.recomputes("keys")):
            return Footprint(outer + after + core.kept, max(core.working - after, 2 * outputs * value))
        # Each group of heads adds to the gradients of the queries and of the whole row's latent.
        sums = (queries + outputs + 2 * workload.row * latent) * value if layout.cp > 1 else 0
        split_outputs = outputs * value if layout.cp > 1 else 0
        results = split_outputs + FP32 * workload.tokens * heads if layout.recomputes("keys") else 0
        return Footprint(outer + after + results, max(core.kept + core.working + sums - after, 2 * outputs * value))

    def bytes_around_attention(self, workload: Workload, has_other_readers: bool = False) -> tuple[float, float]:
        """Returns the bytes that are kept of attention's inputs with all that comes before, and of what follows it.

        With `has_other_readers`, linears that are never in FP8 also read the layer's input and the query latent.
        """
        mla, value = workload.model.mla, workload.value_bytes
        latent = _latent_width(workload.model)
        queries, outputs = (workload.tokens * _heads(workload) * width for width in (mla.query_dim, mla.value_dim))
        query_latent = value * (1 + (has_other_readers and workload.fp8)) + workload.product_input_bytes
        before = workload.input_bytes("attention", 2 + mla.output_gate, has_other_readers)
        before = before + queries * value + workload.row * latent * value
        before += workload.own_tokens * (latent * value + (mla.q_rank or 0) * query_latent)
        gating = 2 * value if mla.output_gate else 0
        return before, outputs * (gating + workload.product_input_bytes)

    def core_footprint(self, workload: Workload) -> Footprint:
        """Returns the bytes of expanding one group of heads' keys and values and attending, without the queries."""
        mla, value = workload.model.mla, workload.value_bytes
        heads = _heads_at_once(workload)
        queries, keys = workload.tokens * heads, workload.keys * heads
        expanded = mla.key_dim + mla.value_dim
        latent = workload.keys * _latent_width(workload.model) * value if workload.layout.cp > 1 else 0
        copy = latent if workload.layout.repeats_attention else 0
        if not workload.gpu and workload.document <= _TILED_ATTENTION_KEYS:
            tiles = 4 * heads * min(_ATTENTION_TILE, workload.document) * workload.document
            gradients = queries * (mla.query_dim + mla.value_dim) + keys * (mla.query_dim + mla.value_dim)
            return Footprint(latent + FP32 * keys * (mla.query_dim + expanded), FP32 * (gradients + tiles) + latent)
        # PyTorch's kernels need the values padded to the keys' width.
        is_ours = workload.gpu and value < FP32 and mla.fits_hopper_attention and not workload.te
        width = mla.value_dim if workload.te or is_ours else max(mla.query_dim, mla.value_dim)
        kept = value * (keys * (mla.query_dim + width) + queries * width) + FP32 * queries
        gradients = value * (queries + keys) * (mla.query_dim + width)
        if workload.gpu:
            scratch: float = FP32 * queries * mla.query_dim if not is_ours or _is_long_attention(workload) else 0
            if padded := _padded_share(workload):  # their gradients are as large as the padded copies
                scratch += value * keys * (mla.query_dim + width) * (2 * padded - 1)
        else:
            scratch = gradients * workload.document / workload.row
        return Footprint(copy + kept, max(gradients + scratch, 2 * latent))

    def arithmetic(self, workload: Workload) -> Iterator[Work]:
        model, mla = workload.model, workload.model.mla
        flops = 2 * self.multiply_adds(model, workload.tokens, workload.attended_pairs) / workload.layout.tp
        backward = 2 + mla.query_dim / (mla.query_dim + mla.value_dim)  # it makes the logits again
        yield Work(
            _kernel(workload), flops, workload.forwards("attention"), backward, workload.dtype, workload.document
        )

    def memory_traffic(self, workload: Workload) -> Iterator[Moved]:
        mla, value = workload.model.mla, workload.value_bytes
        heads = _heads(workload)
        repeats = workload.forwards()
        queries, keys = workload.tokens * heads * value, workload.keys * heads * value
        expanding = keys * (2 * (mla.key_dim + mla.value_dim) + mla.shared_key_dim)
        yield Moved(expanding, expanding, workload.forwards("keys"))
        if padded := _padded_share(workload):
            yield Moved(0, (1 + padded) * keys * (mla.query_dim + mla.value_dim))
        if workload.clips_logits:
            yield Moved(2 * (queries + keys) * mla.query_dim, 0)  # the search for the largest logit
        yield from self.gate_traffic(workload)
        if workload.layout.cp > 1:
            exchanged = 4 * queries * (mla.query_dim + mla.value_dim)  # the queries and results of other ranks
            latent = workload.keys * _latent_width(workload.model) * value
            # Each group of heads adds to the whole latent's gradient.
            sums = (6 + SUM * heads / _heads_at_once(workload)) * latent
            yield Moved(exchanged + 2 * latent, exchanged + sums, repeats)
        if _gathers_in_shares(workload):  # they are put back in the tokens' order
            row = workload.row * _latent_width(workload.model) * value
            yield Moved(2 * row, 2 * row, repeats)

    def gate_traffic(self, workload: Workload) -> Iterator[Moved]:
        """Yields the bytes that the output gate moves, if the layer has one."""
        if (mla := workload.model.mla).output_gate:
            outputs = workload.tokens * _heads(workload) * workload.value_bytes * mla.value_dim
            yield Moved(5 * outputs, 9 * outputs, workload.forwards())

    def host_calls(self, workload: Workload) -> Calls:
        yield workload.norm_calls(2 if workload.model.mla.q_rank else 1)
        yield operations(4, 8, workload.forwards())
        if workload.layout.cp > 1:
            yield operations(10, 10, workload.forwards())  # to redistribute the queries, and collect their results
        if _gathers_in_shares(workload):
            yield operations(2, 4, workload.forwards())
        groups = _heads(workload) / _heads_at_once(workload)
        yield operations(4 * groups, 7 * groups, workload.forwards("keys"))
        if groups > 1:  # each group copies its queries, and backward pads its weight's gradient and adds to three sums
            yield operations(groups, 5 * groups, workload.forwards("attention"))
        yield operations(5 * groups, 4 * groups, workload.forwards("attention"))
        if _is_long_attention(workload):  # cuDNN converts its offsets each way, and backward pads keys and values
            backward = 6 if _padded_share(workload) else 2
            yield operations(2 * groups, backward * groups, workload.forwards("attention"))

    def tp_messages(self, workload: Workload) -> Iterator[Message]:
        """Gathers the latent, which each rank projects for its own tokens."""
        latent = workload.own_tokens * _latent_width(workload.model) * workload.value_bytes
        return gather_and_scatter("tp", latent, workload.layout.tp, workload.forwards())

    def cp_messages(self, workload: Workload) -> Iterator[Message]:
        """Gathers the whole row's latent, redistributes the queries, and collects their results."""
        mla = workload.model.mla
        column = workload.tokens * workload.value_bytes
        repeats = workload.forwards()
        layout = workload.layout
        latent = column * _latent_width(workload.model)
        if _gathers_in_shares(workload):
            yield from gather_and_scatter("cp", latent / layout.tp, layout.cp, repeats)
            yield from gather_and_scatter("tp", latent / layout.tp * layout.cp, layout.tp, repeats)
        else:
            yield from gather_and_scatter("cp", latent, layout.cp, repeats)
        for width in (mla.query_dim, mla.value_dim):
            yield Message("cp", "all_to_all", column * _heads(workload) * width, repeats + 1)

    def kernel_checks(self, shapes: "CaseShapes") -> Iterable["Case"]:
        from k3mega.model.mixers.mla.checks import training_cases

        return training_cases(shapes)

    def decoding_checks(self, shapes: "CaseShapes") -> Iterable["Case"]:
        from k3mega.model.mixers.mla.checks import decoding_cases

        return decoding_cases(shapes)

    def warm_up_trials(self, trials: list[np.ndarray], cp: int) -> list[np.ndarray]:
        """Without context parallelism, picks one trial for each size of the kernels' table of documents."""
        from k3mega_kernels.attention.spans import bucket

        return trials if cp > 1 else list({bucket(len(lengths)): lengths for lengths in reversed(trials)}.values())


def _latent_width(model: ModelConfig) -> int:
    return model.mla.kv_rank + model.mla.shared_key_dim


def _heads(workload: Workload) -> int:
    return workload.model.mla.heads // workload.layout.tp


def heads_in_a_group(heads: int, cp: int, is_experimental: bool) -> int:
    """Counts those of a rank's heads whose keys are expanded together.

    Each group adds to the gradient of the whole row's latent, which is larger than one head's keys and values. So the
    experimental path takes at least two heads.
    """
    return min(heads, max(2 if is_experimental else 1, heads // cp))


def _heads_at_once(workload: Workload) -> int:
    return heads_in_a_group(_heads(workload), workload.layout.cp, workload.experimental)


def _gathers_in_shares(workload: Workload) -> bool:
    """Returns whether each tensor-parallel rank fetches only a share of the row's latent from the other nodes."""
    return workload.experimental and workload.layout.tp > 1 and workload.layout.cp > 1


def _is_long_attention(workload: Workload) -> bool:
    """Returns whether the experimental path gives this attention to cuDNN on `local`."""
    has_our_kernel = not workload.te and workload.dtype == "bf16" and workload.model.mla.fits_hopper_attention
    return has_our_kernel and workload.experimental_kernels and workload.document >= LONG_DOCUMENT


def _padded_share(workload: Workload) -> float:
    """Returns the size of the keys' and values' padded copies in cuDNN's backward pass, over that of the originals."""
    keys = round(workload.keys)
    is_padded = _is_long_attention(workload) and rounded_rows(keys) > keys
    return rounded_rows(keys) / keys if is_padded else 0


def _kernel(workload: Workload) -> Kernel:
    if workload.te or _is_long_attention(workload):
        return "cudnn_attention"
    return "attention" if workload.model.mla.fits_hopper_attention else "flash_attention"

"""Describes KDA to the rest of k3mega: its weights, layouts, cache and costs.

Costs follow `module` line by line, and what fla's kernels hold was traced. The planner reads this file, so only
building and checking the layer load torch.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from k3mega.config.limits import GRAPHED_DOCUMENTS
from k3mega.config.model import ModelConfig
from k3mega.config.rates import KDA_BACKWARD, KDA_EFFICIENCY
from k3mega.model_description.costs import (
    FP32,
    Calls,
    Footprint,
    Kernel,
    Message,
    Moved,
    Work,
    gather_and_scatter,
    module_calls,
    operations,
)
from k3mega.model_description.mixer import CacheNeeds, Mixer, Statistic
from k3mega.model_description.weight import COLUMNS, ROWS, Weight, gain, matrix
from k3mega.model_description.workload import Workload

if TYPE_CHECKING:
    from torch import nn

    from k3mega.model.builder import Builder
    from k3mega.model.kernel_case import Case, CaseShapes

# For each element of the state: decay, read with the key, write, and read with the query.
STATE_PASSES = 4
_SEGMENT_ELEMENTS = 1 << 18
_SEGMENT_TOKENS = 512


class Kda(Mixer):
    """Kimi Delta Attention, with the settings in `model.kda`."""

    takes_tp = True
    takes_cp = True
    takes_shared_prefixes = True
    takes_recordings = True
    has_exact_costs = True
    kernels_change_with_layout = True
    statistics: ClassVar[Mapping[str, Statistic]] = {
        "kda_retention": Statistic("decay_up", lambda module, logits: module.retention(logits))
    }

    def weights(self, model: ModelConfig) -> Iterator[Weight]:
        hidden, kda = model.hidden_size, model.kda
        channels = kda.heads * kda.head_dim
        yield Weight("A_log", (kda.heads,), ROWS, "zeros", fp32=True)
        yield Weight("dt_bias", (channels,), ROWS, "dt_bias", fp32=True)
        for name in "qkv":
            yield matrix(f"{name}_proj", channels, hidden, ROWS, fp8=True, heads=(kda.head_dim,))
        for name in "qkv":
            yield Weight(f"{name}_conv1d.weight", (channels, 1, kda.conv_width), ROWS, "conv", fp32=True)
        yield matrix("f_a_proj", kda.head_dim, hidden)
        yield matrix("f_b_proj", channels, kda.head_dim, ROWS)
        yield matrix("b_proj", kda.heads, hidden)
        if kda.full_rank_gate:
            yield matrix("g_proj", channels, hidden, ROWS)
        else:
            yield matrix("g_a_proj", kda.head_dim, hidden)
            yield matrix("g_b_proj", channels, kda.head_dim, ROWS)
        yield gain("o_norm", kda.head_dim, fp32=True)
        yield matrix("o_proj", hidden, channels, COLUMNS, fp8=True)

    def module(self, make: "Builder") -> "nn.Module":
        from k3mega.model.mixers.kda.module import KimiDeltaAttention

        return KimiDeltaAttention(make)

    def multiply_adds(self, model: ModelConfig, tokens: float, attended_pairs: float) -> float:
        return tokens * STATE_PASSES * model.kda.heads * model.kda.head_dim**2

    def fused_weights(self, model: ModelConfig, fp8: bool) -> list[tuple[str, ...]]:
        qkv = ("q_proj", "k_proj", "v_proj")
        wide: list[tuple[str, ...]]
        if joins_gate(model, fp8):
            wide = [(*qkv, "g_proj")]
        elif model.kda.full_rank_gate:
            wide = [qkv, ("g_proj",)]
        else:
            wide = [qkv, ("g_a_proj",), ("g_b_proj",)]
        vectors = [("q_conv1d", "k_conv1d", "v_conv1d"), ("A_log",), ("dt_bias",), ("o_norm",)]
        return [*vectors, *wide, ("f_a_proj", "b_proj"), ("f_b_proj",), ("o_proj",)]

    def split_by_tp(self, model: ModelConfig) -> dict[str, int]:
        return {"model.kda.heads": model.kda.heads}

    def least_tokens_under_cp(self, model: ModelConfig) -> dict[str, int]:
        return {"model.kda.conv_width": model.kda.conv_width}

    def fp8_sizes(self, model: ModelConfig, tp: int) -> dict[str, int]:
        return {"model.kda.heads x head_dim / tp": model.kda.heads * model.kda.head_dim // tp}

    def mixing_time(self, model: ModelConfig, seq_len: int) -> float:
        return (1 + KDA_BACKWARD) * self.multiply_adds(model, 1, 0) / KDA_EFFICIENCY

    def cache(self, model: ModelConfig, tp: int) -> CacheNeeds:
        """Keeps the recurrent state, and the last inputs of the convolution."""
        kda = model.kda
        heads = model.kda.heads // tp
        return CacheNeeds(states=((heads, kda.head_dim, kda.head_dim), (kda.conv_width - 1, 3 * heads * kda.head_dim)))

    def missing_from_hugging_face(self, model: ModelConfig) -> list[str]:
        return []

    def footprint(self, workload: Workload) -> Footprint:
        kda, value = workload.model.kda, workload.value_bytes
        values = _values(workload)
        low_rank = workload.own_tokens * kda.head_dim * value * (2 - kda.full_rank_gate)
        outer = workload.input_bytes("attention", 1, other_readers=True) + low_rank
        inputs = values * (5 * value + workload.product_input_bytes)
        core = core_footprint(workload)
        after = values * workload.product_input_bytes
        if workload.layout.recomputes("kda"):
            working = core.kept + core.working - values * value * (6 if workload.gpu else 3)
            decay = values * value if workload.experimental and workload.layout.can_remake_decay else 0
            return Footprint(outer + inputs - decay, working + decay, core=inputs - after - decay)
        return Footprint(outer + core.kept - values * value + after, core.working, core=core.kept - values * value)

    def resident_bytes(self, workload: Workload) -> float:
        """Returns what the experimental CUDA graphs of the core hold, or 0 if there are none."""
        if not _has_graphs(workload):
            return 0
        # Beside the core's own: the graphs' two outputs, fla's copies of gradients, and two states a spare chunk.
        core = core_footprint(workload)
        spare_states = 2 * GRAPHED_DOCUMENTS * _channels(workload) * workload.model.kda.head_dim
        return core.kept + core.working + (6 * _values(workload) + spare_states) * workload.value_bytes

    def arithmetic(self, workload: Workload) -> Iterator[Work]:
        flops = 2 * self.multiply_adds(workload.model, workload.tokens, 0) / workload.layout.tp
        kernel: Kernel = "cudnn_kda" if _is_on_cudnn(workload) else "kda"
        yield Work(kernel, flops, workload.forwards("kda"), dtype=workload.dtype)

    def memory_traffic(self, workload: Workload) -> Iterator[Moved]:
        """Counts the copies of pieces out of a projection, and the joining of their gradients."""
        size = _values(workload) * workload.value_bytes
        is_joined = joins_gate(workload.model, workload.fp8)
        forward, backward = 1, 7
        if workload.experimental_kernels and workload.layout.cp == 1:
            forward, backward = 7, 9  # the convolution is not one of fla's kernels, and it joins the gradients itself
        if is_joined:
            forward += 2
            backward += 8
        yield Moved(size * forward, size * backward, workload.forwards("kda"))
        if _has_graphs(workload):
            yield Moved(12 * size, 32 * size)  # copies into and out of the graphs, and fla's clearing of its results

    def host_calls(self, workload: Workload) -> Calls:
        repeats = workload.forwards("kda")
        if _has_graphs(workload):
            yield operations(12, 20, 1)  # two replays, and the copies into and out of them
        elif _is_on_cudnn(workload):
            yield operations(5, 13, repeats)
        else:
            yield "kda_core", module_calls(repeats)
        yield operations(4, 10, workload.forwards())
        if workload.layout.cp > 1:
            yield operations(5, 8, repeats)

    def tp_messages(self, workload: Workload) -> Iterator[Message]:
        """Gathers beta, which each rank projects for its own tokens."""
        beta = workload.own_tokens * workload.model.kda.heads * workload.value_bytes
        return gather_and_scatter("tp", beta, workload.layout.tp, workload.forwards())

    def cp_messages(self, workload: Workload) -> Iterator[Message]:
        """Exchanges the summaries of the states, and the tokens that the convolution reads from the rank before."""
        kda = workload.model.kda
        channels = _channels(workload)
        repeats = workload.forwards("kda")
        state = channels * kda.head_dim * FP32
        yield Message("cp", "gather", 2 * state, repeats)
        yield Message("cp", "gather", state * (2 if workload.gpu else 1))  # fla sends the transition again
        tail = (kda.conv_width - 1) * 3 * channels * (workload.value_bytes if workload.gpu else FP32)
        yield Message("cp", "send", tail, repeats + 1)

    def kernel_checks(self, shapes: "CaseShapes") -> Iterable["Case"]:
        from k3mega.model.mixers.kda.checks import training_cases

        return training_cases(shapes)

    def decoding_checks(self, shapes: "CaseShapes") -> Iterable["Case"]:
        from k3mega.model.mixers.kda.checks import decoding_cases

        return decoding_cases(shapes)

    def warm_up_trials(self, trials: list[np.ndarray], cp: int) -> list[np.ndarray]:
        return trials


def joins_gate(model: ModelConfig, fp8: bool) -> bool:
    """Whether the output gate shares a linear with q, k and v, so that sequence parallelism gathers the input once.

    Gates never run in FP8.
    """
    return model.kda.full_rank_gate and not fp8


def _channels(workload: Workload) -> int:
    return workload.model.kda.heads // workload.layout.tp * workload.model.kda.head_dim


def _values(workload: Workload) -> int:
    """Counts the values of one of the core's [T, H K] tensors."""
    return workload.tokens * _channels(workload)


def _is_on_cudnn(workload: Workload) -> bool:
    """Whether the delta rule runs on cuDNN's kernels, which have no context parallelism."""
    return workload.cudnn_kda and workload.gpu and workload.layout.cp == 1


def _has_graphs(workload: Workload) -> bool:
    """Whether the core replays from the experimental CUDA graphs."""
    has_fused_core = workload.experimental_kernels and not workload.cudnn_kda
    return has_fused_core and workload.layout.suits_kda_graphs(_values(workload))


def core_footprint(workload: Workload) -> Footprint:
    """Returns the bytes that the core holds, with its inputs and its output."""
    kda, layout, value = workload.model.kda, workload.layout, workload.value_bytes
    channels, values = _channels(workload), _values(workload)
    if _is_on_cudnn(workload):  # the decay and its gradient are in fp32, and most of the rest is cuDNN's workspace
        return Footprint(values * (10 * value + FP32), values * (20 * value + FP32))
    if workload.gpu:
        summaries = 4 * layout.cp * channels * kda.head_dim * FP32 if layout.cp > 1 else 0
        return Footprint(values * value * (11 + 128 / kda.head_dim), values * (12 * value + 20) + summaries)
    scores = 2 * (32 if kda.head_dim >= 64 else 16) / kda.head_dim
    # The summary for the next rank is a second scan, over the last document.
    summary = (3 + scores) * channels * min(workload.tokens, workload.document) if layout.cp > 1 else 0
    fused_gate = layout.cp == 1 and kda.full_rank_gate and value == FP32
    scanned = layout.micro_batch_size if layout.cp == 1 else 1
    segment = min(values, _SEGMENT_ELEMENTS, scanned * channels * _SEGMENT_TOKENS)
    kept_copies = (16 if fused_gate else 15) + scores
    return Footprint(FP32 * (values * kept_copies + summary) + values * value, FP32 * (3 * values + 12 * segment))

"""Kimi Delta Attention: a linear-attention layer whose state forgets channel by channel.

    q, k = L2(conv(Wq x)), L2(conv(Wk x))       v = conv(Wv x)       beta = sigmoid(Wb x)
    g = bound * sigmoid(exp(A_log) * (Wfb Wfa x + dt_bias))          log decay of each key channel
    S = exp(g) S;   S += beta k (v - S^T k)^T;   o = S^T q / sqrt(K)
    y = Wo (RMSNorm(o) * sigmoid(Wg x))

This module holds the weights and projections; `kda_core` has everything between them.
Shapes: T tokens, H heads on this rank, K channels in a head.
"""

from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import MegatronModule
from torch import Tensor, nn

from k3mega.model.builder import Builder, matrix
from k3mega.model.kda_core import KdaWeights
from k3mega.model.saved import recompute, shelf
from k3mega.model.shards import Weight
from k3mega.parallel.packing import Packing


class KimiDeltaAttention(MegatronModule):
    def __init__(self, make: Builder) -> None:
        super().__init__(make.config)
        hidden, kda = make.config.hidden_size, make.config.k3.kda
        channels = kda.heads * kda.head_dim
        self.tp_group = make.groups.tp
        self.core = make.leaves.kda_core

        wide = [matrix(f"{name}_proj", channels, hidden, head_rows=(kda.head_dim,)) for name in "qkv"]
        gate = matrix("g_proj", channels, hidden)
        # In one linear, sequence parallelism gathers x once. But gates never run in FP8.
        joined = kda.full_rank_gate and not make.config.k3_fp8
        self.project_in = make.column(*wide, *[gate] * joined)
        self.gate: nn.Module | None = None
        if not kda.full_rank_gate:
            down, up = matrix("g_a_proj", kda.head_dim, hidden), matrix("g_b_proj", channels, kda.head_dim)
            self.gate = nn.Sequential(make.replicated(down), make.column(up))
        elif not joined:
            self.gate = make.column(gate)
        self.decay_down_and_beta = make.replicated(
            matrix("f_a_proj", kda.head_dim, hidden), matrix("b_proj", kda.heads, hidden)
        )
        self.decay_up = make.column(matrix("f_b_proj", channels, kda.head_dim))
        self.project_out = make.row(matrix("o_proj", hidden, channels))

        taps = (channels, 1, kda.conv_width)
        self.conv = make.parameter(*(Weight(f"{n}_conv1d.weight", taps, 0, "conv") for n in "qkv"), fp32=True)
        self.a_log = make.parameter(Weight("A_log", (kda.heads,), 0, "zeros"), fp32=True)
        self.dt_bias = make.parameter(Weight("dt_bias", (channels,), 0, "dt_bias"), fp32=True)
        self.output_gain = make.parameter(Weight("o_norm.weight", (kda.head_dim,), init="ones"), fp32=True)

    def core_weights(self) -> KdaWeights:
        model = self.config.k3
        tensors = (self.conv[:, 0], self.a_log, self.dt_bias, self.output_gain)
        return KdaWeights(*tensors, model.kda.gate_lower_bound, model.norm_eps)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        """[T / tp, hidden] -> [T / tp, hidden]."""
        model = self.config.k3
        if self.gate is None:
            qkv, gate = self.project_in(x).split([len(self.conv), len(self.dt_bias)], dim=-1)
        else:
            qkv, gate = self.project_in(x), self.gate(x)
        decay, beta = self.decay_down_and_beta(x).split([model.kda.head_dim, model.kda.heads], dim=-1)
        decay = self.decay_up(decay.contiguous())
        beta = gather_from_sequence_parallel_region(beta, group=self.tp_group)
        beta = beta.chunk(self.tp_group.size(), dim=-1)[self.tp_group.rank()]

        weights, again = self.core_weights(), self.config.k3_layout.recomputes("kda")
        with shelf.kind("kda"):
            out = recompute.run(self.core, qkv, decay, beta, gate, weights, packing, recompute=again)
        return self.project_out(out)

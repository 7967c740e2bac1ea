"""The FLOPs that a rank really spends on one micro-batch, recomputation included."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from k3mega.config.flops import KDA_PASSES
from k3mega.config.schema import Remade
from k3mega.plan.parameters import Parameter, part_parameters
from k3mega.plan.setup import SUBLAYERS, Part, Setup


@dataclass(frozen=True)
class Work:
    kind: Literal["gemm", "attention", "kda"]
    flops: float
    """Of one forward pass."""
    forwards: int
    backward: float = 2
    """Backward's FLOPs over forward's."""
    rows: float = 0
    """Tokens that meet each weight."""
    fp8: bool = False

    @property
    def total(self) -> float:
        return self.flops * (self.forwards + self.backward)


def forwards(setup: Setup, part: Part, core: Literal[Remade, "attention"] | None = None) -> int:
    """How often the part runs forward, or that core of it."""
    layout = setup.layout
    again = core is not None and core != "attention" and layout.recomputes(core)
    again |= core in ("keys", "attention") and layout.repeats_attention
    return 1 + (layout.recompute == "full" and part in SUBLAYERS) + again


def product(setup: Setup, part: Part, parameter: Parameter) -> Work:
    rows: float = setup.tokens
    each, repeats = rows, forwards(setup, part)
    match parameter.role:
        case "whole":
            each = rows = setup.own_tokens
        case "key_value":
            each = rows = setup.keys
            repeats = forwards(setup, part, "keys")
        case "expert":
            rows = setup.expert_rows / setup.local_experts
            each, repeats = rows / max(1, setup.layout.dispatch_chunks), forwards(setup, part, "experts")
        case "vocabulary":
            rows *= 1 + setup.model.mtp.enabled
    return Work("gemm", 2 * rows * parameter.size, repeats, 1 + parameter.is_trained, rows=each, fp8=parameter.fp8)


def part_work(setup: Setup, part: Part) -> Iterator[Work]:
    if part == "embedding":
        return
    for parameter, count in Counter(part_parameters(setup, part)).items():
        if parameter.role != "vector":
            one = product(setup, part, parameter)
            yield replace(one, flops=count * one.flops)
    kda, mla, core = setup.model.kda, setup.model.mla, forwards(setup, part, "kda" if part == "kda" else "attention")
    if part == "kda":
        yield Work("kda", 2 * KDA_PASSES * setup.tokens * kda.heads / setup.layout.tp * kda.head_dim**2, core)
    if part == "mla":
        pairs, width = setup.tokens * (setup.document + 1) / 2, mla.query_dim + mla.value_dim
        # Backward makes the logits again.
        yield Work("attention", 2 * pairs * mla.heads / setup.layout.tp * width, core, 2 + mla.query_dim / width)


def newton_schulz_flops(setup: Setup, parameter: Parameter) -> float:
    """Five iterations of three products. Each tensor-parallel rank repeats the work on a matrix that it gathers."""
    total = 0.0
    for matrix in parameter.matrices:
        (rows, inputs), pieces = matrix.shape, 1.0
        if matrix.head_rows and setup.optim.per_head:
            rows, pieces = matrix.head_rows[0], rows / matrix.head_rows[0] / setup.layout.tp
        short, long = sorted((rows, inputs))
        total += pieces * 5 * 2 * short**2 * (2 * long + short)
    return total

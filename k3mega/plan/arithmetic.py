"""The FLOPs that a rank really spends on one micro-batch, recomputation included."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from k3mega.config.flops import KDA_PASSES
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


def forwards(setup: Setup, part: Part, in_core: bool = False) -> int:
    """How often it runs forward. The core is what `recompute=selective` drops."""
    layout = setup.layout
    # With context parallelism MLA always drops its keys, so inside a recomputed sublayer it attends a third time.
    dropped = in_core and (layout.recompute == "selective" or (part == "mla" and layout.cp > 1))
    return 1 + (layout.recompute == "full" and part in SUBLAYERS) + dropped


def product(setup: Setup, part: Part, parameter: Parameter) -> Work:
    rows: float = setup.tokens
    each, repeats = rows, forwards(setup, part, in_core=parameter.role in ("expert", "key_value"))
    match parameter.role:
        case "whole":
            each = rows = setup.own_tokens
        case "key_value":
            each = rows = setup.keys
        case "expert":
            rows = setup.expert_rows / setup.local_experts
            each = rows / max(1, setup.layout.dispatch_chunks)
        case "vocabulary":
            rows, repeats = rows * (1 + setup.model.mtp.enabled), 2  # backward makes the logits again
    return Work("gemm", 2 * rows * parameter.size, repeats, rows=each, fp8=parameter.fp8)


def part_work(setup: Setup, part: Part) -> Iterator[Work]:
    if part == "embedding":
        return
    for parameter, count in Counter(part_parameters(setup, part)).items():
        if parameter.role != "vector":
            one = product(setup, part, parameter)
            yield replace(one, flops=count * one.flops)
    kda, mla, core = setup.model.kda, setup.model.mla, forwards(setup, part, in_core=True)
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
        rows, pieces = matrix.outputs, 1.0
        if matrix.head_rows and setup.optim.per_head:
            rows, pieces = matrix.head_rows, matrix.outputs / matrix.head_rows / setup.layout.tp
        short, long = sorted((rows, matrix.inputs))
        total += pieces * 5 * 2 * short**2 * (2 * long + short)
    return total

"""A rank's memory at the worst moment of a step, by kind."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from k3mega.config.counts import head_parameters, layer_parameters, total_parameters
from k3mega.config.model import ModelConfig
from k3mega.config.stages import Stage
from k3mega.plan.activations import FP32, INDEX, Footprint, footprint
from k3mega.plan.buffers import Buffer
from k3mega.plan.setup import SUBLAYERS, Setup

GIB = 2**30
KINDS = ("weights", "gradients", "optimiser", "activations", "bank", "dispatch", "pipeline", "logits", "headroom")

# From a published DeepSeek-V3 run on 64 H100s: what lay outside PyTorch's allocator, and what fragmentation took.
_CUDA_AND_NCCL, _FRAGMENTATION = 6.25 * GIB, 0.10
_CUDA_ALONE = 1.5 * GIB
_WAITING_SITES = 4  # in the fused AttnRes kernel's ledger

Bytes = Counter[str]


@dataclass(frozen=True)
class Memory:
    pipeline_rank: int
    by_kind: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.by_kind.values())

    @property
    def tensors(self) -> float:
        """What PyTorch's allocator reports."""
        return self.total - self.by_kind["headroom"]


def _bytes(**by_kind: float) -> Bytes:
    return Counter({kind: round(size) for kind, size in by_kind.items()})


def _lasting(setup: Setup, buffers: list[Buffer]) -> Bytes:
    """What stays for a whole step."""
    # With context parallelism each micro-batch keeps the list of the keys that its queries need.
    found = _bytes(activations=setup.micro_batches * setup.keys * INDEX * (setup.layout.cp > 1))
    for buffer in buffers:
        # FP8 products keep the weight quantised twice, by rows and by columns.
        quantised = 2 * sum(each.size * count for each, count in buffer.kinds.items() if each.fp8)
        state = (1 if buffer.muon else 2) + (buffer.value_bytes < FP32)
        found += _bytes(
            weights=buffer.size * buffer.value_bytes + quantised * setup.layout.keep_fp8_weights,
            gradients=buffer.size * FP32,
            optimiser=max(buffer.owned) * state * FP32,
        )
    return found


def _after_backward(setup: Setup, buffers: list[Buffer]) -> Iterator[Bytes]:
    parameters = {parameter for buffer in buffers if buffer.muon for parameter in buffer.parameters}
    for parameter in parameters:
        # The Nesterov step and the update, and Newton-Schulz's three temporaries of a gathered matrix or of the stack.
        whole = max(parameter.size, *(matrix.outputs * matrix.inputs for matrix in parameter.matrices))
        yield _bytes(optimiser=FP32 * (2 * parameter.size + 4 * whole))
    if setup.layout.tp > 1:
        replicated = sum(each.size for buffer in buffers for each in buffer.parameters if each.is_replicated)
        yield _bytes(gradients=FP32 * replicated)  # flattened, to be summed over tp


def _in_flight(setup: Setup, pipeline_rank: int) -> set[tuple[tuple[int, ...], int]]:
    """At the start of each backward pass: how many micro-batches each stage holds, and whose turn it is."""
    pp, vpp = setup.layout.pp, setup.layout.vpp
    later_ranks = pp - 1 - pipeline_rank
    ahead = later_ranks if vpp == 1 else 2 * later_ranks + (vpp - 1) * pp
    # The schedule repeats, so four rounds show every state.
    order = [turn // pp % vpp for turn in range(vpp * min(setup.micro_batches, 4 * pp))]
    held, states = Counter(order[:ahead]), set()
    for turn, visit in enumerate(order):
        held.update(order[turn + ahead : turn + ahead + 1])
        states.add((tuple(held[stage] for stage in range(vpp)), vpp - 1 - visit))
        held[vpp - 1 - visit] -= 1
    return states


def _walk(setup: Setup, stage: Stage, footprints: dict[str, Footprint]) -> tuple[Bytes, Bytes]:
    """What one micro-batch leaves in a stage, and what it holds at the worst moment of its backward pass."""
    model, stream, stages = setup.model, setup.stream_bytes, setup.layout.stages
    received = len(stage.received_blocks) + 1 if stage.index else 0
    sent = len(stages[stage.index + 1].received_blocks) + 1 if stage is not stages[-1] else 0
    kept = _bytes(bank=len(stage.received_blocks) * stream)
    # The output's gradient, and the last input and its gradient, which the schedule has not yet let go.
    around = _bytes(pipeline=(sent + received * (setup.micro_batches > 1)) * stream)
    moments = [kept + around + _bytes(bank=received * stream, pipeline=received * stream)]
    for part, layer in setup.parts(stage):
        counts = model.snapshots_before(layer), model.snapshots_before_ffn(layer), model.snapshots_before(layer + 1)
        before, after = counts[1:] if part in ("dense", "moe") else counts[:2]
        own, blocks = footprints[part], min(before, model.snapshots_before(model.layers))
        banked = part in SUBLAYERS and layer < model.layers and after > before
        reads = part in SUBLAYERS or part == "head"
        kept += _bytes(**{"bank" if banked else "activations": reads * stream})
        waiting = _WAITING_SITES * bool(blocks) if setup.gpu else 0
        backward = kept + around + _bytes(bank=(blocks + waiting) * stream, activations=stream)
        site = (2 if setup.gpu else (blocks + 4) * FP32 / setup.value_bytes) * stream * reads
        moments.append(backward + _bytes(activations=site))
        moments.append(backward + _bytes(activations=own.kept + own.working, dispatch=own.dispatch, logits=own.logits))
        kept += _bytes(activations=own.kept)
    return kept, max(moments, key=Counter.total)


def _during_backward(setup: Setup, pipeline_rank: int, footprints: dict[str, Footprint]) -> Iterator[Bytes]:
    stages, layout = setup.stages_of(pipeline_rank), setup.layout
    walks = [_walk(setup, stage, footprints) for stage in stages]
    for counts, turn in _in_flight(setup, pipeline_rank):
        found = walks[turn][1].copy()
        for index, (count, (kept, _)) in enumerate(zip(counts, walks, strict=True)):
            found += _bytes(**{kind: size * (count - (index == turn)) for kind, size in kept.items()})
        if layout.vpp > 1:
            # Cached blocks' gradients wait for a round of micro-batches. Transfers run one ahead in each direction.
            cached = stages[min(turn + 1, layout.vpp - 1)].cached_blocks
            ahead = 2 * max(len(stage.received_blocks) + 1 for stage in stages)
            found += _bytes(bank=layout.pp * len(cached) * setup.stream_bytes, pipeline=ahead * setup.stream_bytes)
        yield found


@cache
def _experts_and_others(model: ModelConfig) -> tuple[int, int]:
    others = sum(layer_parameters(model, layer, 0) for layer in range(model.layers))
    others += model.vocab_size * model.hidden_size + head_parameters(model)
    return total_parameters(model) - others, others


def least_memory(setup: Setup) -> float:
    """A quick lower bound: the weights, their gradients and state, and the running sums, all spread evenly."""
    layout, (experts, others) = setup.layout, _experts_and_others(setup.model)
    own = (experts / layout.ep + others / layout.tp) / layout.pp
    state = (experts + others) / layout.ranks * FP32 * (1 + (setup.value_bytes < FP32))
    sums = setup.model.layers / layout.pp * min(layout.pp, setup.micro_batches) * setup.stream_bytes
    return _with_headroom(setup, own * (setup.value_bytes + FP32) + state + sums)


def _with_headroom(setup: Setup, tensors: float) -> float:
    outside = (_CUDA_AND_NCCL if setup.layout.ranks > 1 else _CUDA_ALONE) + setup.tp_overlap_bytes
    return tensors * (1 + _FRAGMENTATION) + outside if setup.gpu else tensors


def rank_memory(setup: Setup, pipeline_rank: int, buffers: list[Buffer]) -> Memory:
    """`buffers` are those of all the rank's stages."""
    parts = {part for stage in setup.stages_of(pipeline_rank) for part, _ in setup.parts(stage)}
    footprints: dict[str, Footprint] = {part: footprint(setup.of_one_part, part) for part in parts}
    moments = [*_during_backward(setup, pipeline_rank, footprints), *_after_backward(setup, buffers)]
    found = _lasting(setup, buffers) + max(moments, key=Counter.total)
    found += _bytes(headroom=_with_headroom(setup, found.total()) - found.total())
    return Memory(pipeline_rank, {kind: found[kind] for kind in KINDS})

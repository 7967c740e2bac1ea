"""A rank's memory at the worst moment of a step, by kind."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from k3mega.config.limits import MUON_BATCH_BYTES, OFFLOAD_GROUPS_AHEAD, SLAB_BYTES
from k3mega.config.model import ModelConfig
from k3mega.config.pipeline_order import forward_order, held_at_first
from k3mega.config.stages import Stage
from k3mega.model_description.costs import FP32
from k3mega.model_description.counts import embedding_parameters, head_parameters, layer_parameters, total_parameters
from k3mega.plan.activations import (
    INDEX,
    footprint,
    offloaded_bytes,
    resident_bytes,
    saved_sum_bytes,
    sum_kept_with_blocks,
)
from k3mega.plan.buffers import Buffer, largest_share
from k3mega.plan.parameters import frozen_parameters
from k3mega.plan.reference import reference_bytes
from k3mega.plan.setup import Setup, is_sublayer

GIB = 2**30
KINDS = ("weights", "gradients", "optimiser", "activations", "bank", "dispatch", "pipeline", "logits", "headroom")

# From a published DeepSeek-V3 run on 64 H100s: what lay outside PyTorch's allocator, and what fragmentation took.
_CUDA_AND_NCCL = 6.25 * GIB
_FRAGMENTATION = 0.10
_CUDA_ALONE = 1.5 * GIB
# PyTorch rounds page-locked blocks up to a power of two: an offload group's last piece, and a checkpoint's tensors.
_OFFLOAD_ROUNDING, _CHECKPOINT_ROUNDING = 1.05, 1.5
_WAITING_SITES = 4  # whose gradients the fused AttnRes kernel holds before it adds them up

Bytes = Counter[str]


@dataclass(frozen=True)
class Memory:
    """The peak memory of one pipeline rank, in bytes."""

    pipeline_rank: int
    by_kind: dict[str, float]
    on_host: float
    """The most bytes that the rank has offloaded at once."""
    pinned: float
    """The page-locked bytes that the host sets aside for offloading, a checkpoint's copy and a reference model."""

    @property
    def total(self) -> float:
        return sum(self.by_kind.values())

    @property
    def tensors(self) -> float:
        """The bytes that PyTorch's allocator reports, which are the total without the headroom."""
        return self.total - self.by_kind["headroom"]


def _bytes(**by_kind: float) -> Bytes:
    return Counter({kind: round(size) for kind, size in by_kind.items()})


def _staging_bytes(setup: Setup) -> float:
    """Bounds the experimental offloader's staging buffer, which holds a sublayer's tensors but the largest."""
    return setup.experimental and max(offloaded_bytes(setup.of_one_part, part) for part in set(setup.all_parts))


def _lasting(setup: Setup, buffers: list[Buffer]) -> Bytes:
    """Returns the bytes that stay for a whole step."""
    # With context parallelism each micro-batch keeps the list of the keys that its queries need.
    found = _bytes(activations=setup.micro_batches * setup.keys * INDEX if setup.layout.cp > 1 else 0)
    found += _bytes(activations=resident_bytes(setup) + _staging_bytes(setup))
    for buffer in buffers:
        # FP8 products keep the weight quantised twice, by rows and by columns.
        quantised = 2 * sum(each.size * count for each, count in buffer.kinds.items() if each.fp8)
        found += _bytes(
            weights=buffer.size * buffer.value_bytes + (quantised if setup.layout.keep_fp8_weights else 0),
            gradients=buffer.size * FP32,
        )
    # Transformer Engine hands autograd a placeholder for a weight's gradient, and keeps one of each shape.
    shapes = {each.shape for x in buffers for each in x.kinds if each.matrices and each.role != "key_value"}
    return found + _bytes(gradients=sum(map(math.prod, shapes)) * setup.value_bytes if setup.te_linears else 0)


def _frozen(setup: Setup, pipeline_rank: int) -> Bytes:
    """Returns the bytes of the weights that are not trained, and so are in no buffer."""
    frozen = frozen_parameters(setup, pipeline_rank)
    keeps_fp8 = setup.layout.keep_fp8_weights
    return _bytes(weights=sum(each.bytes(setup) + (2 * each.size if each.fp8 and keeps_fp8 else 0) for each in frozen))


def _after_backward(setup: Setup, buffers: list[Buffer]) -> Iterator[Bytes]:
    """Yields the temporary bytes at each moment of the optimiser's update that could be the peak."""
    parameters = {parameter for buffer in buffers if buffer.muon for parameter in buffer.kinds}
    yield _bytes()
    if setup.experimental and parameters:
        # Newton-Schulz holds three tensors of a batch's size, and a batch has one matrix at least.
        largest = max(matrix.size for parameter in parameters for matrix in parameter.matrices)
        elements = setup.layout.tp * sum(buffer.size for buffer in buffers if buffer.muon)
        batch = max(largest * setup.value_bytes, min(MUON_BATCH_BYTES, elements * setup.value_bytes))
        yield _bytes(optimiser=3 * batch)
    for parameter in () if setup.experimental else parameters:
        # The Nesterov step and the update, and Newton-Schulz's three temporaries of a gathered matrix or of the stack.
        whole = max(parameter.size, *(matrix.size for matrix in parameter.matrices))
        yield _bytes(optimiser=FP32 * (2 * parameter.size + 4 * whole))
    if setup.layout.tp > 1:
        replicated = sum(each.size for buffer in buffers for each in buffer.parameters if each.is_replicated)
        yield _bytes(gradients=FP32 * replicated)  # flattened, to be summed over tp


def _in_flight(setup: Setup, pipeline_rank: int) -> set[tuple[tuple[int, ...], int, int | None]]:
    """Lists the state in which each backward pass begins.

    A state is the micro-batches that each stage holds, the pass's stage, and that of the forward pass beside it.
    """
    layout = setup.layout
    vpp = layout.vpp
    ahead = held_at_first(layout, pipeline_rank)
    # The schedule repeats, so four rounds show every state.
    order = [visit.stage for visit in forward_order(layout.pp, vpp, min(setup.micro_batches, 4 * layout.pp))]
    held = Counter(order[:ahead])
    states = set()
    for position, visit in enumerate(order):
        following = order[position + ahead : position + ahead + 1]
        partner = following[0] if following and layout.pair_passes else None
        states.add((tuple(held[stage] for stage in range(vpp)), vpp - 1 - visit, partner))
        held[vpp - 1 - visit] -= 1
        held.update(following)
    return states


@dataclass
class _Walk:
    """The memory of one micro-batch on its way through one stage.

    Overlapped passes keep step by their MoE layers, so `forward` and `backward` are divided at those.
    """

    kept: Bytes
    offload_groups: list[float]
    forward: list[Bytes]
    """The peak from each MoE layer of the forward pass to the next."""
    backward: list[Bytes]
    """The peak between the MoE layers of the backward pass, from the last layer down."""


def _largest(*moments: Bytes) -> Bytes:
    return max(moments, key=Counter.total)


def _walk(setup: Setup, stage: Stage) -> _Walk:
    """Follows one micro-batch through a stage, part by part, and records what it holds."""
    model, stream, stages = setup.model, setup.stream_bytes, setup.layout.stages
    received = len(stage.received_blocks) + 1 if stage.index else 0
    sent = len(stages[stage.index + 1].received_blocks) + 1 if stage is not stages[-1] else 0
    kept = _bytes(bank=len(stage.received_blocks) * stream)
    offload_groups = []
    # The output's gradient, and the last input and its gradient, which the schedule has not yet let go.
    lingers = setup.micro_batches > 1 and not setup.layout.pair_passes
    around = _bytes(pipeline=(sent + (received if lingers else 0)) * stream)
    forward = [kept.copy()]
    backward = [kept + around + _bytes(bank=received * stream, pipeline=received * stream)]
    for number, (part, layer) in enumerate(setup.parts(stage)):
        counts = model.snapshots_before(layer), model.snapshots_before_ffn(layer), model.snapshots_before(layer + 1)
        before, after = counts[1:] if part in ("dense", "moe") else counts[:2]
        own = footprint(setup.of_one_part, part)
        blocks = min(before, model.snapshots_before(model.layers))
        banked = is_sublayer(part) and layer < model.layers and after > before
        reads = is_sublayer(part) or part == "head"
        kept += _bytes(bank=stream) if banked else _bytes(activations=saved_sum_bytes(setup) if reads else 0)
        waiting = _WAITING_SITES if blocks and setup.gpu else 0
        beside = kept + around + _bytes(bank=(blocks + waiting) * stream, activations=stream)
        site_streams = 2 if setup.gpu else (blocks + 4) * FP32 / setup.value_bytes
        site = site_streams * stream if reads else 0
        inside = _bytes(activations=own.kept + own.working, dispatch=own.dispatch, logits=own.logits)
        backward[-1] = _largest(backward[-1], beside + _bytes(activations=site), beside + inside)
        if part == "moe":
            forward.append(forward[-1])
            backward.append(_bytes())
        # While the other pass computes, a forward pass waits for its token dispatch.
        running = inside if part == "head" else _bytes(activations=own.kept + stream, dispatch=own.dispatch)
        forward[-1] = _largest(forward[-1], kept + running)
        offload_groups.append(
            offloaded_bytes(setup.of_one_part, part) - (0 if number else sum_kept_with_blocks(setup, stage))
        )
        # The bank, or the schedule, holds on to a sum that was copied to the host.
        kept["activations"] += round(own.kept - (own.offloaded if banked or not number else offload_groups[-1]))
    forward[-1] = _largest(forward[-1], kept + _bytes(pipeline=sent * stream))
    return _Walk(kept, offload_groups, forward, backward[::-1])


def _beside(backward: _Walk, forward: _Walk) -> Bytes:
    """Returns the bytes at the worst moment of two paired passes."""
    ahead = forward.forward
    return _largest(*(moment + ahead[min(max(1, n), len(ahead) - 1)] for n, moment in enumerate(backward.backward)))


def _during_backward(setup: Setup, pipeline_rank: int) -> Iterator[tuple[Bytes, float]]:
    """Yields the peak bytes of each distinct backward pass in the schedule, on the device and on the host."""
    layout = setup.layout
    stages = setup.stages_of(pipeline_rank)
    walks = [_walk(setup, stage) for stage in stages]
    offload_groups = [size for walk in walks for size in walk.offload_groups]
    leaving, with_own = (
        max(sum(offload_groups[n : n + count]) for n in range(len(offload_groups)))
        for count in (OFFLOAD_GROUPS_AHEAD, OFFLOAD_GROUPS_AHEAD + 1)
    )
    # Some are fetched ahead. Others have not yet left, unless those are the next ones needed.
    in_transfer = with_own - max(offload_groups)
    if held_at_first(layout, pipeline_rank) > 1 or layout.pair_passes:
        in_transfer += leaving
    for counts, running, partner in _in_flight(setup, pipeline_rank):
        found = _largest(*walks[running].backward) if partner is None else _beside(walks[running], walks[partner])
        on_host = sum(count * sum(walk.offload_groups) for count, walk in zip(counts, walks, strict=True))
        found = found + _bytes(activations=min(on_host, in_transfer))
        if partner is not None:  # the forward pass offloads a layer before the backward pass has freed one
            on_host += leaving
        for index, (count, walk) in enumerate(zip(counts, walks, strict=True)):
            found += _bytes(**{kind: size * (count - (index == running)) for kind, size in walk.kept.items()})
        if layout.vpp > 1:
            # Cached blocks' gradients wait for a round. megatron-core's transfers run one ahead in each direction.
            cached = stages[min(running + 1, layout.vpp - 1)].cached_blocks
            ahead = 0 if layout.pair_passes else 2 * max(len(stage.received_blocks) + 1 for stage in stages)
            found += _bytes(bank=layout.pp * len(cached) * setup.stream_bytes, pipeline=ahead * setup.stream_bytes)
        yield found, on_host


@cache
def _experts_and_others(model: ModelConfig) -> tuple[int, int]:
    others = sum(layer_parameters(model, layer, 0) for layer in range(model.layers))
    others += embedding_parameters(model) + head_parameters(model)
    return total_parameters(model) - others, others


def least_memory(setup: Setup) -> float:
    """Returns a quick lower bound on peak memory, with weights and activations spread evenly over the pipeline."""
    layout = setup.layout
    experts, others = _experts_and_others(setup.model)
    own = (experts / layout.ep + others / layout.tp) / layout.pp
    weights = own * (setup.value_bytes + FP32)
    if setup.fp8 and layout.keep_fp8_weights and not setup.lora_qat.changes_experts:
        weights += experts / layout.ep / layout.pp * 2  # the FP8 copies, which experts under LoRA or QAT do not keep
    state = (experts + others) / layout.ranks * FP32 * (2 if setup.value_bytes < FP32 else 1)
    if setup.lora_qat.freezes_weights:
        packed = experts / layout.ep / layout.pp if setup.lora_qat.lora.pack_experts else 0
        weights = (own - packed) * setup.value_bytes + packed / 2
        state = 0
    each = sum(
        count
        * (footprint(setup.of_one_part, part).kept + saved_sum_bytes(setup) - offloaded_bytes(setup.of_one_part, part))
        for part, count in Counter(setup.all_parts).items()
        if is_sublayer(part)
    )
    held = min(held_at_first(layout, layout.pp // 2), setup.micro_batches * layout.vpp)
    activations = each / len(layout.stages) * held
    if "optimiser" in layout.offload:
        return _with_headroom(setup, weights + max(state, activations))
    return _with_headroom(setup, weights + (state + activations))


def outside_the_allocator(setup: Setup) -> float:
    """Returns the device's bytes that PyTorch's allocator does not see: CUDA's, NCCL's and `tp_overlap`'s."""
    if not setup.gpu:
        return 0
    return (_CUDA_AND_NCCL if setup.layout.ranks > 1 else _CUDA_ALONE) + setup.tp_overlap_bytes


def _with_headroom(setup: Setup, tensors: float) -> float:
    return tensors * (1 + _FRAGMENTATION if setup.gpu else 1) + outside_the_allocator(setup)


def pinned_bytes(state: float, others: float) -> float:
    """Returns the host's bytes while the optimiser's state and other tensors wait there, beside a checkpoint's copy."""
    return (state + others) * _OFFLOAD_ROUNDING + state * _CHECKPOINT_ROUNDING


def rank_memory(setup: Setup, pipeline_rank: int, buffers: list[Buffer]) -> Memory:
    """Predicts a pipeline rank's memory. `buffers` are those of all its stages."""
    state = _bytes(optimiser=largest_share(setup, buffers).movable_bytes)
    offloaded_state = state if "optimiser" in setup.layout.offload else _bytes()
    on_device, on_host = zip(*_during_backward(setup, pipeline_rank), strict=True)
    during_backward = _largest(*on_device) + (state - offloaded_state)
    during_update = _largest(*_after_backward(setup, buffers)) + state
    worst = _largest(during_backward, during_update)
    found = _lasting(setup, buffers) + worst + _frozen(setup, pipeline_rank)
    headroom = _with_headroom(setup, found.total()) - found.total()
    if setup.gpu and setup.layout.ep > 1:
        headroom += footprint(setup.of_one_part, "moe").dispatch  # the experts' stream has a pool of its own
    found += _bytes(headroom=headroom)
    offloaded = max(on_host) + offloaded_state.total()
    pinned = offloaded and offloaded * _OFFLOAD_ROUNDING + state.total() * _CHECKPOINT_ROUNDING
    if setup.experimental and max(on_host):
        # That offloader takes whole slabs, and keeps as much of them spare as the default loses to rounding.
        slab = SLAB_BYTES["cuda" if setup.gpu else "cpu"]
        offloaded = offloaded + max(on_host) * (_OFFLOAD_ROUNDING - 1) + slab
        pinned += slab
    pinned += reference_bytes(setup, pipeline_rank) * _OFFLOAD_ROUNDING
    return Memory(pipeline_rank, {kind: found[kind] for kind in KINDS}, offloaded, pinned)

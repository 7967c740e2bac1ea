"""A rank's memory during RL's rollouts: its weights and the cache, with the optimiser's state on the host."""

from dataclasses import dataclass

from k3mega.config.limits import CACHE_SHARE
from k3mega.config.schema import Config
from k3mega.model_description.cache import CacheSize
from k3mega.plan.buffers import largest_share
from k3mega.plan.estimate import Estimate
from k3mega.plan.memory import GIB, outside_the_allocator, pinned_bytes
from k3mega.plan.reference import reference_bytes
from k3mega.plan.setup import Setup


@dataclass(frozen=True)
class RolloutMemory:
    """The memory, in GiB, of the pipeline rank whose cache holds the least."""

    weights_gib: float
    cache_gib: float
    peak_memory_gib: float
    host_memory_gib: float
    """A node's host memory: the optimiser's state, any reference, and any teachers, each as large as the student."""
    sequences: int
    """The number of full-length sequences that a replica's cache holds."""
    replicas: int
    fits: bool


def sequence_bytes(setup: Setup, pipeline_rank: int) -> int:
    """Returns the bytes that one sequence of the full length takes in a rank's cache."""
    layers = [layer for stage in setup.stages_of(pipeline_rank) for layer in stage.layers]
    size = CacheSize(setup.model, setup.layout.tp, setup.value_bytes)
    return size.state_bytes(layers) + setup.seq_len * size.token_bytes(layers)


def _of_a_rank(config: Config, estimate: Estimate, rank: int) -> RolloutMemory:
    """Predicts the memory of one pipeline rank during rollouts."""
    setup = estimate.setup
    teachers = len(config.distill.teachers)
    room = config.cluster.memory_gib * GIB
    weights = estimate.memories[rank].by_kind["weights"]
    outside = outside_the_allocator(setup)
    cache: float
    if config.rl.servers:
        cache = 0
    elif config.engine.cache_gib:
        cache = config.engine.cache_gib * GIB
    else:
        cache = CACHE_SHARE * max(0, room - weights - outside) if setup.gpu else GIB
    peak = weights + max(cache, weights if teachers else 0) + outside
    frozen = teachers * weights + reference_bytes(setup, rank)
    host = pinned_bytes(largest_share(setup, estimate.buffers[rank]).movable_bytes, frozen)
    host *= setup.ranks_in_node
    sequences = int(cache // max(1, sequence_bytes(setup, rank)))
    fits = peak <= room and host <= config.cluster.host_memory_gib * GIB and bool(sequences or config.rl.servers)
    replicas = setup.layout.dp * setup.layout.cp
    return RolloutMemory(weights / GIB, cache / GIB, peak / GIB, host / GIB, sequences, replicas, fits)


def rollout_memory(config: Config, estimate: Estimate) -> RolloutMemory:
    """Predicts the memory during rollouts, on the pipeline rank that has the least room."""
    ranks = (_of_a_rank(config, estimate, rank) for rank in range(estimate.setup.layout.pp))
    return min(ranks, key=lambda each: (each.fits, each.sequences, -each.peak_memory_gib))

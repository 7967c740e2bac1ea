"""Which links a message crosses, and for how long. Ranks fill nodes in the order tp, cp, dp, pp."""

from dataclasses import dataclass

from k3mega.plan.setup import Setup
from k3mega.plan.traffic import Group, Message

# Of a link's nominal rate. These are assumptions; `k3mega doctor` measures a cluster's own.
NVLINK_EFFICIENCY, INFINIBAND_EFFICIENCY = 0.7, 0.85
_LATENCY_S = 20e-6


@dataclass(frozen=True)
class Crossing:
    """Bytes that leave one rank."""

    nvlink: float
    infiniband: float
    seconds: float


def _members(setup: Setup, group: Group) -> tuple[int, int]:
    """The group's ranks, and how many of them share a node."""
    layout = setup.layout
    stage_ranks = layout.ranks // layout.pp
    ranks, stride = {
        "tp": (layout.tp, 1),
        "cp": (layout.cp, layout.tp),
        "dp": (layout.cp * layout.dp, layout.tp),
        "pp": (layout.pp, stage_ranks),
        "ep": (layout.ep, 1),
        "expert_dp": (stage_ranks // layout.ep, layout.ep),
    }[group]
    return ranks, max(1, min(ranks, setup.cluster.gpus_per_node // stride))


def cross(setup: Setup, message: Message) -> Crossing:
    """For one of the message's `count`."""
    ranks, near = _members(setup, message.group)
    size = message.bytes * (setup.imbalance if message.group == "ep" else 1)
    if message.operation == "send":
        nvlink, infiniband = (size, 0.0) if near == ranks else (0.0, size)
    elif message.operation == "all_to_all":
        nvlink, infiniband = size * (near - 1) / ranks, size * (ranks - near) / ranks
        if message.group == "ep" and setup.layout.dispatcher == "deepep" and near < ranks:
            # A token crosses to each node once, and NVLink takes it on from there.
            nodes, top_k = ranks / near, setup.model.moe.top_k
            nvlink, infiniband = size * (near - 1) / near, size / top_k * (nodes - 1) * (1 - (1 - 1 / nodes) ** top_k)
    else:
        # On rings, one hop in `near` leaves the node.
        ring = size * (ranks - 1) * {"gather": 1, "scatter": 1 / ranks, "sum": 2 / ranks}[message.operation]
        infiniband = ring / near if near < ranks else 0.0
        nvlink = ring - infiniband
    cluster = setup.cluster
    seconds = max(
        nvlink / (cluster.nvlink_gb_per_s * 1e9 * NVLINK_EFFICIENCY),
        infiniband / (cluster.infiniband_gb_per_s * 1e9 * INFINIBAND_EFFICIENCY),
    )
    return Crossing(nvlink, infiniband, seconds + _LATENCY_S * bool(size))

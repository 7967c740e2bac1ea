"""Which links a message crosses, and for how long. Ranks fill nodes in the order tp, cp, dp, pp."""

from dataclasses import dataclass

from k3mega.model_description.costs import Group, Message
from k3mega.plan.setup import Setup
from k3mega.plan.speeds import pcie_seconds

# The shares of a link's nominal rate that are reached. They are assumptions; `k3mega doctor` measures a cluster's own.
NVLINK_EFFICIENCY, INFINIBAND_EFFICIENCY = 0.7, 0.85
_HOST_MEMORY_EFFICIENCY = 0.7
_LATENCY_S = 20e-6


@dataclass
class Link:
    """One rank's traffic for one kind of parallelism, and the seconds of it that compute does not hide."""

    handed_bytes: float = 0
    nvlink_bytes: float = 0
    infiniband_bytes: float = 0
    exposed_s: float = 0


class Links(dict[str, Link]):
    """A `Link` for each kind of parallelism, such as `tp`."""

    def __missing__(self, kind: str) -> Link:
        return self.setdefault(kind, Link())

    def add(self, others: dict[str, Link], times: float = 1) -> None:
        for kind, other in others.items():
            for name, value in vars(other).items():
                vars(self[kind])[name] += times * value

    @property
    def exposed_s(self) -> float:
        return sum(link.exposed_s for link in self.values())


@dataclass(frozen=True)
class Crossing:
    """The bytes that one message sends from a rank over each kind of link, and the time that takes."""

    nvlink: float
    infiniband: float
    seconds: float


def _members(setup: Setup, group: Group) -> tuple[int, int]:
    """Counts the group's ranks, and how many of them share a node."""
    layout = setup.layout
    stage_ranks = layout.ranks // layout.pp
    ranks, stride = {
        "tp": (layout.tp, 1),
        "cp": (layout.cp, layout.tp),
        "tp_cp": (layout.tp * layout.cp, 1),
        "dp": (layout.cp * layout.dp, layout.tp),
        "pp": (layout.pp, stage_ranks),
        "ep_across": (layout.ep // layout.ep_in_node, setup.cluster.gpus_per_node),
        "ep_within": (layout.ep_in_node, 1),
        "expert_dp": (stage_ranks // layout.ep, layout.ep),
    }[group]
    return ranks, max(1, min(ranks, setup.cluster.gpus_per_node // stride))


def group_ranks(setup: Setup, group: Group) -> int:
    return _members(setup, group)[0]


def cross(setup: Setup, message: Message) -> Crossing:
    """Predicts the time and the bytes on each link of sending a message once."""
    ranks, near = _members(setup, message.group)
    size = message.bytes * (setup.imbalance if message.kind == "ep" else 1)
    if message.operation == "send":
        nvlink, infiniband = (size, 0.0) if near == ranks else (0.0, size)
    elif message.operation == "all_to_all":
        nvlink, infiniband = size * (near - 1) / ranks, size * (ranks - near) / ranks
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
    return Crossing(nvlink, infiniband, seconds + (_LATENCY_S if size else 0))


def host_copy_seconds(setup: Setup, to_host: float, to_device: float, between_nodes: float) -> float:
    """Predicts the time of copying these bytes to the host and to the device at once.

    Bytes for other nodes take the same PCIe link, both ways. A node's ranks share their host's memory.
    """
    cluster = setup.cluster
    on_host = (to_host + to_device) * setup.ranks_in_node / (cluster.host_gb_per_s * 1e9 * _HOST_MEMORY_EFFICIENCY)
    return max(on_host, pcie_seconds(cluster, max(to_host, to_device) + between_nodes))

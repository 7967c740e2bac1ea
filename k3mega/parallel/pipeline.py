"""Pipeline transfers whose sizes differ between boundaries."""

from collections import deque
from typing import Any

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from torch.distributed import ProcessGroup

from k3mega.config.stages import Stage


class KnownShapeCommunicator(P2PCommunicator):
    """Serves one run of the schedule.

    megatron-core's own handshake for varying shapes waits for the device on every transfer, and deadlocks
    when interleaved. The stage map gives every shape in advance, in the order that the schedule asks.
    """

    def __init__(
        self, group: ProcessGroup, config: Any, stages: tuple[Stage, ...], micro_batches: int, tokens: int
    ) -> None:
        """`tokens` is a micro-batch's on one rank, after the splits by cp and tp."""
        super().__init__(group, config)
        own = stages[group.rank() :: group.size()]
        visits = [visit for _, visit in get_schedule_table(micro_batches, len(own), group.size())]

        def entering(index: int) -> list[int]:
            return [tokens * (len(stages[index].received_blocks) + 1), config.hidden_size]

        forward = (own[visit].index for visit in visits)
        backward = (own[-1 - visit].index + 1 for visit in visits)
        self._activations = deque(entering(index) for index in forward if index > 0)
        self._gradients = deque(entering(index) for index in backward if index < len(stages))

    def _communicate_shapes(
        self, _send_next: Any, _send_prev: Any, recv_prev: bool, recv_next: bool
    ) -> tuple[list[int] | None, list[int] | None]:
        return (
            self._activations.popleft() if recv_prev else None,
            self._gradients.popleft() if recv_next else None,
        )

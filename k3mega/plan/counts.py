"""What a rank does, as counts of FLOPs, bytes and calls. `speeds` turns counts into time.

Counts follow the code, and change with it. Speeds follow the hardware, and change only with a measurement.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from k3mega.config.limits import muon_batch_size
from k3mega.model_description.costs import FP32, Call, Work
from k3mega.plan.activations import offloaded_bytes
from k3mega.plan.arithmetic import is_forward_only, part_work
from k3mega.plan.buffers import Buffer, Share, largest_share
from k3mega.plan.calls import part_calls
from k3mega.plan.memory_traffic import part_memory_traffic
from k3mega.plan.parameters import Parameter
from k3mega.plan.setup import Part, Setup

_WITH_SMALL_OPERATIONS = 1.04  # the trace's memory traffic over that of `memory_traffic`
_NEWTON_SCHULZ_STEPS = 5
# From the trace of an update, which goes through its parameters one at a time.
_MUON_BYTES, _ADAMW_BYTES = 134, 50  # moved for each element, outside the products
_MUON_OPERATIONS = 8
_ADAMW_OPERATIONS = 3
_NEWTON_SCHULZ_OPERATIONS = 24
# The experimental update. Beside Newton-Schulz's five operations a step, a batch has three kernels, a sum and a copy.
_BATCH_OPERATIONS = 5 * _NEWTON_SCHULZ_STEPS + 5


@dataclass(frozen=True)
class Counts:
    """The arithmetic, memory traffic, host calls and offloading of some piece of a step."""

    works: tuple[Work, ...] = ()
    moved_bytes: float = 0
    """The bytes moved to and from the device's memory, outside the `works`."""
    calls: dict[Call, float] = field(default_factory=dict)
    offloaded_bytes: float = 0
    """The bytes copied to the host. As many come back."""

    @property
    def flops(self) -> float:
        return sum(work.total for work in self.works)


def part_counts(setup: Setup, part: Part) -> Counts:
    """Counts one part's forward and backward pass on one micro-batch, with recomputation."""
    calls, moved = part_calls(setup, part), list(part_memory_traffic(setup, part))
    if is_forward_only(setup, part):
        calls = {kind: count / 2 for kind, count in calls.items()}
        traffic = sum(each.forward for each in moved)
    else:
        traffic = sum(each.forward * each.forwards + each.backward for each in moved)
    return Counts(tuple(part_work(setup, part)), _WITH_SMALL_OPERATIONS * traffic, calls, offloaded_bytes(setup, part))


def gradient_counts(setup: Setup, buffers: list[Buffer]) -> Counts:
    """Counts the zeroing of the gradients before a step's passes and, by default, their scaling after them.

    It errs high on the experimental FP8 path, where the FFNs' products overwrite their gradients instead.
    """
    return Counts(moved_bytes=(1 if setup.experimental else 3) * FP32 * sum(buffer.size for buffer in buffers))


def _orthogonalised(setup: Setup, parameter: Parameter) -> Iterator[tuple[int, int, int]]:
    """Yields the rows, columns and number of the matrices in each call that `optim.muon` makes of Newton-Schulz."""
    tp = setup.layout.tp
    by_shape: Counter[tuple[int, int]] = Counter()
    for matrix in parameter.matrices:
        rows, columns = matrix.shape
        if matrix.head_rows and setup.optim.per_head:
            for head_rows in matrix.head_rows:
                by_shape[head_rows, columns] += rows // sum(matrix.head_rows) // (1 if matrix.split is None else tp)
        elif matrix.split is not None and tp > 1:
            yield rows, columns, 1  # each tensor-parallel rank gathers it, and repeats the work
        else:
            by_shape[rows, columns] += 1
    yield from ((*shape, number) for shape, number in by_shape.items())


def _batched_costs(setup: Setup, share: Share) -> tuple[int, float]:
    """Returns the bytes that `optim.batched_muon` moves for each element outside its products, and its operations."""
    by_shape: Counter[tuple[int, int]] = Counter()
    for parameter, count in share.matrices.items():
        for rows, columns, number in _orthogonalised(setup, parameter):
            by_shape[rows, columns] += count * number
    batches = sum(
        -(-number // muon_batch_size(number, rows * columns * setup.value_bytes))
        for (rows, columns), number in by_shape.items()
    )
    # The gradient is read three times, the momentum twice and the master once, and the last two are written. The
    # direction is written, the update is read, and a weight that is not its own master is written.
    element_bytes = 8 * FP32 + setup.value_bytes * (2 if setup.value_bytes == FP32 else 3)
    return element_bytes, batches * _BATCH_OPERATIONS


def update_counts(setup: Setup, buffers: list[Buffer]) -> Counts:
    """Counts the optimiser's update on the rank that owns the largest share of these buffers."""
    share = largest_share(setup, buffers)
    flops = product_bytes = 0.0
    operations = _ADAMW_OPERATIONS * sum(len(buffer.parameters) / buffer.ranks for buffer in buffers if not buffer.muon)
    for parameter, count in share.matrices.items():
        operations += count * _MUON_OPERATIONS
        for rows, columns, number in _orthogonalised(setup, parameter):
            # Each step has three products: A = X X^T, B = b A + c A A, and X = a X + B X.
            short, long = sorted((rows, columns))
            steps = count * number * _NEWTON_SCHULZ_STEPS
            flops += steps * 2 * short**2 * (2 * long + short)
            added_to = 0 if setup.experimental else long + short  # the default's last two products read their outputs
            product_bytes += steps * setup.value_bytes * short * (4 * long + 5 * short + added_to)
            operations += count * _NEWTON_SCHULZ_OPERATIONS
    element_bytes = _MUON_BYTES
    if setup.experimental:
        element_bytes, operations = _batched_costs(setup, share)
    muon_elements = sum(parameter.size * count for parameter, count in share.matrices.items())
    return Counts(
        (Work("gemm", flops, backward=0, dtype=setup.dtype, bytes=product_bytes),),
        element_bytes * muon_elements + _ADAMW_BYTES * (share.elements - muon_elements),
        {"update_operation": operations},
        share.movable_bytes if "optimiser" in setup.layout.offload else 0,
    )

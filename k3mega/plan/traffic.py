"""What a rank hands to the collectives. Tests hold these bytes equal to those counted on real ranks.

Token counts, the router's histogram and other whole numbers and scalars are left out.
"""

from collections.abc import Iterator

from k3mega.config.limits import ROW_ALIGNMENT
from k3mega.model_description.costs import FP8, FP32, Group, Message, gather_and_scatter
from k3mega.plan.arithmetic import forwards, has_own_fp8_product, product
from k3mega.plan.buffers import Buffer
from k3mega.plan.parameters import part_parameters
from k3mega.plan.setup import Part, Setup
from k3mega_kernels.fp8_rows import row_bytes


def _tensor(setup: Setup, part: Part) -> Iterator[Message]:
    """Yields a part's tensor-parallel collectives for one micro-batch, forward and backward."""
    model, tp, value = setup.model, setup.layout.tp, setup.value_bytes
    repeats = forwards(setup, part)
    backwards = not setup.warms_up_indexers  # no split linear has a backward pass then
    for parameter in part_parameters(setup, part):
        if parameter.role not in ("column", "row"):
            continue
        width = parameter.shape[parameter.role == "column"]
        gathered = setup.own_tokens * width * (FP8 if parameter.fp8 else value)
        scattered = setup.tokens * width * value
        gemm = (product(setup, part, parameter),)
        is_overlapped = setup.overlaps_tp and width == model.hidden_size and parameter.fp8 == setup.fp8
        inside = gemm if is_overlapped else ()
        if parameter.role == "column":
            yield Message("tp", "gather", gathered, repeats, inside)
            # Backward gathers the input again for the weight's gradient. Each product hides one transfer.
            yield Message("tp", "gather", gathered, parameter.is_trained, gemm)
            yield Message("tp", "scatter", scattered, backwards, gemm if parameter.is_trained else ())
        elif has_own_fp8_product(setup, parameter):
            yield Message("tp", "scatter", scattered, repeats)
            yield Message("tp", "gather", scattered / tp, backwards)  # the gradient is quantised after it arrives
        else:
            yield Message("tp", "scatter", scattered, repeats, inside)
            # In blockwise FP8 the gradient is gathered twice: quantised by rows, and by columns.
            is_twice = parameter.fp8 and setup.blockwise and parameter.is_trained
            yield Message("tp", "gather", gathered, 2 if is_twice else backwards, inside)
    if mixer := setup.mixer(part):
        yield from mixer.tp_messages(setup)
    if part == "embedding":
        yield from gather_and_scatter("tp", setup.stream_bytes, tp, 1)
    if part == "head":
        heads = 2 if model.mtp.enabled else 1
        yield from gather_and_scatter("tp", heads * setup.stream_bytes, tp, 1)
        yield Message("tp", "gather", heads * setup.tokens * 2 * FP32)


def expert_transfers(setup: Setup) -> list[list[Message]]:
    """Returns the hops of the tokens' four transfers: dispatch, combine, and the backward of combine and dispatch."""
    moe, layout = setup.model.moe, setup.layout
    chunks = max(1, layout.dispatch_chunks)
    width = moe.latent_size or setup.model.hidden_size
    summed = width * setup.value_bytes
    choices = moe.top_k * FP32  # a token's router weights, or its experts' numbers, which are of the same size
    sent = row_bytes(width) if "dispatch" in setup.quantised and layout.dispatcher == "alltoall" else summed
    sent, both = (size + -size % ROW_ALIGNMENT for size in (sent, choices))
    nodes = layout.ep // layout.ep_in_node
    hops: list[tuple[Group, int, int]] = [("ep_across", nodes, nodes), ("ep_within", layout.ep_in_node, layout.ep)]
    return [
        [
            Message(group, "all_to_all", setup.own_tokens / chunks * places * setup.reach(places) * row, chunks)
            for group, ranks, places in hops
            if ranks > 1
        ]
        for row in (sent + 2 * both, summed, sent, summed + choices)
    ]


def part_messages(setup: Setup, part: Part) -> Iterator[Message]:
    """Yields a part's messages for one micro-batch, forward and backward, apart from its `expert_transfers`."""
    if setup.layout.tp > 1:
        yield from _tensor(setup, part)
    if setup.layout.cp > 1 and (mixer := setup.mixer(part)):
        yield from mixer.cp_messages(setup)


def pipeline_message(setup: Setup, index: int) -> Message:
    """Returns what one micro-batch brings into the stage of that index. Its gradient is as large."""
    stages = setup.layout.stages
    terms = len(stages[index].received_blocks) + 1 if 0 < index < len(stages) else 0
    return Message("pp", "send", terms * setup.stream_bytes)


def buffer_messages(buffer: Buffer) -> tuple[Message, Message]:
    """Returns a buffer's two messages of a step: the gradients' sum, and the updated weights."""
    group: Group = "expert_dp" if buffer.of_experts else "dp"
    count = buffer.ranks > 1
    sums = Message(group, "sum" if buffer.muon else "scatter", buffer.size * FP32, count)
    return sums, Message(group, "gather", buffer.size / buffer.ranks * buffer.value_bytes, count)


def update_messages(setup: Setup, buffer: Buffer) -> Iterator[Message]:
    """Yields the other messages at a step's end, which no compute hides.

    They are the tied embedding's gradient, the sum of the gradients that tp replicates, and Muon's gathered matrices.
    """
    tied = sum(parameter.size for parameter in buffer.parameters if parameter.is_tied)
    yield Message("pp", "send", tied * FP32)
    if setup.layout.tp == 1:
        return
    yield Message("tp", "sum", FP32 * sum(parameter.size for parameter in buffer.parameters if parameter.is_replicated))
    gathered = sum(
        matrix.size // setup.layout.tp
        for parameter in buffer.parameters
        if buffer.muon and parameter.role in ("column", "row", "key_value")
        for matrix in parameter.matrices
        if not (matrix.head_rows and setup.optim.per_head)
    )
    element_bytes = setup.value_bytes if setup.experimental else FP32
    yield Message("tp", "gather", element_bytes * gathered / buffer.ranks)  # the mean over the ranks that own them

"""The calls that the host makes for one part and micro-batch, forward and backward. `speeds` says what each costs.

The counts of small operations were read from the trace. Their sum for a layer is within 10% of the trace's.
"""

from collections import Counter, defaultdict

from k3mega.config.limits import PIECE_BYTES, head_chunk_tokens
from k3mega.model_description.costs import Call, Calls, module_calls, operations
from k3mega.plan.activations import offloaded_bytes, remakes_input
from k3mega.plan.arithmetic import adds_to_fp32_gradient, forwards, has_own_fp8_product, product
from k3mega.plan.parameters import part_parameters
from k3mega.plan.setup import Part, Setup, is_sublayer
from k3mega.plan.traffic import expert_transfers, part_messages

_TENSORS_OFFLOADED_BY_A_SUBLAYER = 12


def _linears(setup: Setup, part: Part) -> Calls:
    """Counts the calls of a part's linear layers, and of their gradient accumulation."""
    parameters = part_parameters(setup, part)
    for each, count in Counter(parameters).items():
        if each.is_trained and (each.role == "vector" or not adds_to_fp32_gradient(setup, each)):
            yield "operation", count  # adds its gradient to the fp32 sum
        if each.role in ("vector", "key_value", "vocabulary"):
            continue
        repeats = product(setup, part, each).forwards
        products = count * (max(1, setup.layout.dispatch_chunks) if each.role == "expert" else 1)
        if each.fp8 and not setup.layout.keep_fp8_weights:
            yield "operation", products * max(2, repeats)  # quantises the weight for forward, and again for backward
        calls = products * module_calls(repeats)
        is_router = part == "moe" and each is parameters[0]
        if has_own_fp8_product(setup, each):
            yield "te_grouped_linear_fp8" if each.role == "expert" else "te_linear_fp8", calls
            if each.role == "column" and setup.layout.tp > 1:
                yield operations(2 * count, 0, repeats)  # gathers the scales too, and reorders them
        elif each.role != "expert" and (is_router or not setup.te_linears):
            yield "linear", calls
        elif each.role != "expert":
            yield "te_linear_fp8" if each.fp8 else "te_linear", calls
        elif setup.stacks_experts:
            yield "grouped_linear", calls
        else:
            yield "te_grouped_linear_fp8" if each.fp8 else "te_grouped_linear", calls / setup.local_experts
            yield "te_expert_fp8" if each.fp8 else "te_expert", calls


def _glu_calls(repeats: int, writes_fp8: bool) -> float:
    """Counts SiTU-GLU's calls. If it `writes_fp8`, both of its passes are parts of the products' calls."""
    return 0 if writes_fp8 else module_calls(repeats)


def _fused_routes(setup: Setup, chunks: int, hops: int) -> Calls:
    """Counts the operations of routing and token dispatch with the experimental fused kernels."""
    repeats = forwards(setup, "moe")
    yield operations(8, 10, repeats)  # the router, and sums of results and of gradients
    sorting = 6 if setup.fp8 else 5  # of rows by expert, and FP8's tiles
    yield operations(chunks * sorting, chunks * 3, repeats)
    if hops:
        yield operations(2 + chunks * 5, 0, repeats)  # counting the tokens for each node, rank and expert
        yield operations(chunks * hops * 10, chunks * hops * 5, repeats)
    yield operations(chunks * len(setup.quantised), chunks * len(setup.quantised), repeats)


def _routes(setup: Setup, chunks: int, hops: int) -> Calls:
    """Counts the operations of routing and token dispatch without the fused kernels."""
    repeats = forwards(setup, "moe")
    yield operations(13, 20, repeats)  # the router, and sums of results and of gradients
    sorting = 15 if setup.fp8 else 10  # of rows by expert, with FP8's padding
    yield operations(chunks * sorting, chunks * 3, repeats)
    if hops:
        yield operations(chunks * 38, 0, repeats)  # counting the tokens for each node, rank and expert
        yield operations(chunks * hops * 22, chunks * hops * 6, repeats)


def _moe(setup: Setup) -> Calls:
    """Counts a MoE layer's calls beside its linears: its norm, activations, routing and token dispatch."""
    moe, layout = setup.model.moe, setup.layout
    repeats = forwards(setup, "moe")
    chunks = max(1, layout.dispatch_chunks)
    hops = len(expert_transfers(setup)[0])
    yield setup.norm_calls(bool(moe.latent_size and moe.latent_norm))
    if moe.shared_experts:
        yield "glu", _glu_calls(repeats, setup.glu_writes_fp8)
    yield "glu", chunks * _glu_calls(forwards(setup, "moe", "experts"), setup.experts_glu_writes_fp8)
    if layout.recomputes("glu"):
        yield "glu", chunks / 2
    yield from (_fused_routes if setup.experimental_kernels else _routes)(setup, chunks, hops)
    if hops:
        yield "paired_layer", layout.pair_passes


def _host_copies(setup: Setup, part: Part) -> Calls:
    """Counts the copies that offloading makes of a part's saved tensors."""
    if offloaded := offloaded_bytes(setup, part):
        # In FP8 each expert's rows are a tensor of their own, with another for their scales.
        by_expert = 2 * setup.local_experts if part == "moe" and setup.fp8 and "experts" in setup.layout.offload else 0
        tensors = 1 if setup.layout.recompute == "full" else _TENSORS_OFFLOADED_BY_A_SUBLAYER + by_expert
        yield "host_copy", min(tensors, 2) if setup.experimental else tensors + offloaded / PIECE_BYTES


def _all_calls(setup: Setup, part: Part) -> Calls:
    yield from _linears(setup, part)
    yield from _host_copies(setup, part)
    yield "operation", sum(message.count for message in part_messages(setup, part))
    if is_sublayer(part) or part == "head":
        is_fused = setup.experimental_kernels and setup.model.attn_res_block
        yield operations(*((1, 3) if is_fused else (4, 10)), forwards(setup, part))  # AttnRes, and the running sum
    if remakes_input(setup, part):
        yield "operation", 1 + (setup.fp8 and not setup.te_linears)  # the site again, and the FP8 copy of its result
    if mixer := setup.mixer(part):
        yield from mixer.host_calls(setup)
    match part:
        case "moe":
            yield from _moe(setup)
        case "dense":
            yield "glu", _glu_calls(forwards(setup, part), setup.glu_writes_fp8)
        case "head":
            chunk = head_chunk_tokens(setup.model.vocab_size // setup.layout.tp, setup.gpu)
            yield "operation", 12 + 12 * -(-setup.tokens * (1 + setup.model.mtp.enabled) // chunk)
        case "embedding" | "mtp_merge":
            yield "operation", 12


def part_calls(setup: Setup, part: Part) -> dict[Call, float]:
    """Counts a part's calls by kind."""
    calls: dict[Call, float] = defaultdict(float)
    for kind, count in _all_calls(setup, part):
        calls[kind] += count
    return {kind: count for kind, count in calls.items() if count}

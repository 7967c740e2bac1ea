"""The bytes that a part moves to and from memory, outside its products and KDA's kernels, whose rates cover their own.

Counts follow the GPU code, with each kernel charged once for each argument, as the trace does. Tests hold them to it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from k3mega.model_description.costs import FP8, FP32, SUM, Moved
from k3mega.plan.activations import offloaded_bytes, remakes_input
from k3mega.plan.arithmetic import adds_to_fp32_gradient, forwards, has_own_fp8_product, product
from k3mega.plan.parameters import part_parameters
from k3mega.plan.setup import Part, Setup, is_sublayer
from k3mega.plan.traffic import expert_transfers

_STAGED = 0.75  # of the experimental offloader's bytes, the share that is first joined in one buffer


def _site(setup: Setup, part: Part) -> Iterator[Moved]:
    """Yields the traffic of AttnRes at the mean depth, or of a norm, and of the addition to the running sum."""
    model, stream = setup.model, setup.stream_bytes
    blocks = (model.snapshots_before(model.layers) + 1) / 2 if model.attn_res_block else 0
    yield Moved((blocks + 2) * stream, (1.75 * blocks + (5 if blocks else 3)) * stream, forwards(setup, part))
    if remakes_input(setup, part):  # backward runs the site again, and quantises its result by columns
        quantising = 1 + FP8 / setup.value_bytes if setup.fp8 and not setup.te_linears else 0
        yield Moved(0, (blocks + 2 + quantising) * stream)
    if setup.experimental_kernels and blocks:  # the site's kernels read the branch, and add to the gradient
        yield Moved((SUM if setup.layout.recompute == "full" else 2) * stream, stream)
    else:
        yield Moved(SUM * stream, SUM * stream)


def _around_products(setup: Setup, part: Part) -> Iterator[Moved]:
    """Yields the traffic around the matrix products: quantising, adapters' sums and gradient accumulation."""
    layout, value = setup.layout, setup.value_bytes
    quantising = value + 2 * FP8  # one read, and a copy by rows and one by columns
    parameters = part_parameters(setup, part)
    has_shared_copy = False
    for each, count in Counter(each for each in parameters if each.role != "vector").items():
        work = product(setup, part, each)
        outputs, inputs = each.shape
        calls = max(1, layout.dispatch_chunks) if each.role == "expert" else 1
        if has_own_fp8_product(setup, each):
            # A column linear quantises only its own tokens. The linears that read the sublayer's input share one copy.
            is_shared = each.role in ("column", "whole") and inputs == setup.model.hidden_size
            into = quantising / (layout.tp if each.role == "column" else 1)
            if is_shared and has_shared_copy:
                into = 0
            has_shared_copy |= is_shared
            rows = count * calls * work.rows
            stacked = setup.local_experts if each.role == "expert" else 1
            yield Moved(rows * stacked * inputs * into, rows * outputs * quantising, work.forwards)
            if setup.te and each.role == "column" and each.is_trained and layout.tp > 1:
                yield Moved(0, rows * inputs * 2 * FP8)  # the gathered copies by columns are joined into one matrix
        elif each.fp8:
            # A rank quantises only its own share of what it gathers, and then reorders the columns' copy.
            gathered = quantising / layout.tp + (2 if layout.tp > 1 and setup.blockwise else 0)
            into, out_of = (gathered if each.role == role else quantising for role in ("column", "row"))
            rows = count * calls * work.rows
            yield Moved(rows * inputs * into, rows * outputs * out_of, work.forwards)
        if setup.overlaps_tp and each.role in ("column", "row") and setup.model.hidden_size in each.shape:
            is_bulk = each.is_trained or each.role == "row"
            # These pass through Transformer Engine's buffers.
            yield Moved(2 * setup.stream_bytes, 5 * setup.stream_bytes if is_bulk else 0, work.forwards)
        if has_own_fp8_product(setup, each) and not layout.keep_fp8_weights:  # each product makes the one copy it needs
            copying = count * calls * each.size * (value + FP8)
            yield Moved(copying, copying, work.forwards)
        elif each.fp8 and not layout.keep_fp8_weights:
            copying = count * calls * each.size * quantising
            yield Moved(copying, copying if work.forwards == 1 else 0, work.forwards)
        if each.is_adapter:
            wide = count * calls * work.rows * each.size / setup.lora_qat.lora.rank * value
            wide /= len(each.matrices) if each.role != "expert" else 1
            if inputs == setup.lora_qat.lora.rank:  # the Bs of fused weights are joined first, and parted in backward
                joining = 2 * wide if each.role == "column" else 0
                yield Moved(SUM * wide + joining, joining, work.forwards)
            elif each.role in ("row", "expert"):  # the input has a second gradient
                yield Moved(0, SUM * wide)
        elif each.role == "expert" and (each.is_packed or setup.lora_qat.qat):
            made = calls * (each.bytes(setup) + each.size * value)
            yield Moved(made, made, work.forwards)
        if not each.is_trained:
            continue
        if each.role == "expert" and setup.lora_qat.qat and not each.is_adapter:
            yield Moved(0, count * calls * each.size * (value + 2 * FP32))  # each chunk's is added to the fp32 sum
        elif not adds_to_fp32_gradient(setup, each):
            yield Moved(0, each.size * (value + 2 * FP32))  # added to the fp32 sum
        # Autograd adds up the chunks' gradients, even where those are only Transformer Engine's placeholders.
        if not has_own_fp8_product(setup, each):
            yield Moved(0, count * each.size * SUM * value * (calls - 1))
    readers = sum(each.shape[1] == setup.model.hidden_size for each in parameters if each.role in ("column", "whole"))
    yield Moved(0, max(0, readers - 1) * SUM * setup.stream_bytes)


def _glu(setup: Setup, values: float, is_quantised: bool, repeats: int, writes_fp8: bool) -> Moved:
    """Returns SiTU-GLU's traffic.

    If it `writes_fp8`, it runs inside the products' quantising, which reads its inputs in place of its results.
    """
    value = setup.value_bytes
    rounding = 2 * (value + FP8) if is_quantised and repeats == 1 else 0
    if writes_fp8:
        saved = FP8 if rounding else value
        return Moved(values * (value + rounding), values * (2 * saved - value), repeats)
    return Moved(values * (3 * value + rounding), values * (5 * value + rounding), repeats)


def _moe(setup: Setup) -> Iterator[Moved]:
    """Yields a MoE layer's traffic beside its products: the router, the activations, and permuting tokens."""
    moe, value = setup.model.moe, setup.value_bytes
    repeats = forwards(setup, "moe")
    width = (moe.latent_size or setup.model.hidden_size) * value
    logits = setup.own_tokens * moe.experts * FP32
    yield Moved(logits, 4 * logits, repeats)
    shared = setup.tokens * moe.shared_width / setup.layout.tp
    yield _glu(setup, shared, "ffn" in setup.quantised, repeats, setup.glu_writes_fp8)
    rows = setup.expert_rows
    again = forwards(setup, "moe", "experts")
    writes_fp8 = setup.experts_glu_writes_fp8
    glu = _glu(setup, rows * moe.expert_width, "experts" in setup.quantised, again, writes_fp8)
    if setup.experts_glu_is_in_product:  # nothing is read back, not even the result that quantising was charged for
        glu = replace(glu, forward=-rows * moe.expert_width * value)
    yield glu
    # FP8 experts gather their rows as they quantise them. If they are recomputed, the rows must have arrived in FP8.
    arrive_in_fp8 = "dispatch" in setup.quantised and setup.layout.ep > 1
    gathers_rows = setup.experimental and setup.fp8 and not setup.lora_qat.changes_experts
    gathers_rows &= arrive_in_fp8 or not setup.layout.recomputes("experts")
    if setup.layout.recomputes("experts") and "experts" in setup.quantised and not gathers_rows:
        rounding = rows * width * (1 + FP8 / value)
        yield Moved(rounding, rounding)
    if setup.lora_qat.changes_experts:  # gate and up are joined, and QAT rounds both inputs and weighs the result
        rounding = rows * (4 * width + 2 * moe.expert_width * value) if setup.lora_qat.qat else 0
        yield Moved(4 * rows * moe.expert_width * value + rounding, SUM * rows * width + rounding, again)
    if setup.layout.recomputes("glu") and writes_fp8:  # backward makes the copy by columns, and forward does not
        yield Moved(0, rows * moe.expert_width * 2 * (FP8 if "experts" in setup.quantised else value))
    elif setup.layout.recomputes("glu"):
        yield Moved(0, rows * moe.expert_width * value * (4 if setup.fp8 else 3))  # in FP8 the result is read once more
    copies = 2 * ((0 if gathers_rows else rows) + setup.own_tokens) * width  # to the rows, and their sums
    # What leaves for the experts is gathered before each hop and read after it. What returns is summed after each.
    sent = (sum(hop.count * hop.bytes for hop in hops) * setup.imbalance for hops in expert_transfers(setup))
    dispatch, combine, combine_backward, dispatch_backward = sent
    norm = setup.own_tokens * width if moe.latent_norm else 0
    joining = SUM * setup.stream_bytes if moe.shared_experts else 0
    yield Moved(
        copies + 2.6 * dispatch + 2 * combine + 2 * norm + joining,
        copies + 2.6 * combine_backward + 2 * dispatch_backward + 3 * norm,
        repeats,
    )


def _vocabulary(setup: Setup, part: Part) -> Iterator[Moved]:
    """Yields the traffic of the embedding, or of the head and its logits."""
    model, value = setup.model, setup.value_bytes
    vocab_size = model.vocab_size // setup.layout.tp
    (table,) = part_parameters(setup, part)
    trained = table.size if table.is_trained else 0
    yield Moved(0, trained * (2 * value + 2 * FP32))  # the weight's gradient, and its sum
    if part == "head":
        tokens = setup.tokens * (2 if model.mtp.enabled else 1)
        logits = tokens * vocab_size * value * (3 if setup.layout.tp > 1 else 2)
        yield Moved(logits + trained * (2 * FP32 + 2 * value), 6 * tokens * model.hidden_size * value)


def part_memory_traffic(setup: Setup, part: Part) -> Iterator[Moved]:
    """Yields a part's memory traffic for one micro-batch, forward and backward."""
    if part in ("embedding", "head"):
        yield from _vocabulary(setup, part)
        return
    yield from _around_products(setup, part)
    if is_sublayer(part):
        yield from _site(setup, part)
        offloaded = offloaded_bytes(setup, part)
        is_staged = setup.experimental and setup.layout.recompute != "full"
        yield Moved(offloaded * (1 + 2 * _STAGED if is_staged else 1), offloaded)
    if part == "dense":
        values = setup.tokens * setup.model.dense_width / setup.layout.tp
        yield _glu(setup, values, "ffn" in setup.quantised, forwards(setup, part), setup.glu_writes_fp8)
    elif part == "moe":
        yield from _moe(setup)
    elif mixer := setup.mixer(part):
        yield from mixer.memory_traffic(setup)

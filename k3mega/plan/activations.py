"""The bytes that each part of a stage holds for one micro-batch.

Counts are in values for each token, and follow the modules line by line. A mixer states its own.
Transformer Engine keeps a linear's input as PyTorch does, but in FP8 each linear keeps its own one-byte copy.
"""

from functools import cache

from k3mega.config.limits import head_chunk_tokens
from k3mega.config.stages import Stage
from k3mega.model_description.costs import FP8, FP32, Footprint
from k3mega.plan.arithmetic import is_forward_only
from k3mega.plan.parameters import part_parameters
from k3mega.plan.setup import Part, Setup, is_sublayer
from k3mega_kernels.fp8_rows import BLOCK, row_bytes
from k3mega_kernels.mxfp4 import VALUES_AT_ONCE

INDEX = 8


def remakes_input(setup: Setup, part: Part) -> bool:
    """Whether backward makes this part's input again from the running sum, so that it is neither kept nor offloaded."""
    return is_sublayer(part) and setup.remakes_input("attention" if setup.mixer(part) else "ffn")


def _gathered(setup: Setup) -> int:
    """Returns the bytes that a tensor-parallel linear needs in backward: the gathered input and its gradient."""
    return 2 * setup.stream_bytes * setup.layout.tp if setup.layout.tp > 1 else setup.stream_bytes


def _glu(setup: Setup, values: float, is_quantised: bool) -> Footprint:
    """Returns SiTU-GLU's bytes, from its input to the next product's. PyTorch's version has six temporaries in fp32."""
    value = setup.value_bytes
    is_quantised = is_quantised and setup.layout.recompute != "full"
    temporaries = 0 if setup.gpu else FP32 * (4 if value == FP32 else 8)
    kept = 2 * (FP8 if is_quantised else value)
    working = 2 * value * (2 if is_quantised else 1)
    return Footprint(values * (kept + setup.product_input_bytes), values * (working + temporaries))


def _dense(setup: Setup) -> Footprint:
    glu = _glu(setup, setup.tokens * setup.model.dense_width / setup.layout.tp, "ffn" in setup.quantised)
    return Footprint(setup.input_bytes("ffn", 1, False) + glu.kept, glu.working)


def _tuned_experts(setup: Setup, rows: float, width: int) -> tuple[float, float]:
    """Returns two sizes for experts under LoRA or QAT: the extra bytes kept for backward, and the temporaries.

    The temporaries include the unpacked or rounded weights of a few experts at a time.
    """
    moe, lora_qat, value = setup.model.moe, setup.lora_qat, setup.value_bytes
    kept = rows * (width + moe.expert_width) * (value - setup.product_input_bytes)
    rounded_inputs = width if lora_qat.qat else 0
    kept += rows * value * (rounded_inputs + 3 * lora_qat.lora.rank)
    size = width * moe.expert_width
    experts_at_once = min(setup.local_experts, max(1, VALUES_AT_ONCE // size))
    piece = experts_at_once * size if lora_qat.qat or lora_qat.lora.pack_experts else 0
    # On CPU the codes are looked up as 64-bit indices.
    return kept, piece * (value if setup.gpu else INDEX + 2 * FP32) + rows * width * value


def _moe(setup: Setup) -> Footprint:
    """Returns the bytes of a MoE layer: its router, shared experts, routed experts and dispatch buffers."""
    moe, layout, value = setup.model.moe, setup.layout, setup.value_bytes
    width = moe.latent_size or setup.model.hidden_size
    rows = setup.expert_rows
    chunks = max(1, layout.dispatch_chunks)
    shared = _glu(setup, setup.tokens * moe.shared_width / layout.tp, "ffn" in setup.quantised)
    outer = setup.input_bytes("ffn", bool(moe.latent_size) + bool(moe.shared_experts), True)
    arrived = setup.own_tokens * layout.ep * setup.reach(layout.ep) * setup.imbalance
    indices = rows * 3 * FP32 + (setup.own_tokens * 2 * INDEX + arrived * FP32) * moe.top_k
    outer += setup.own_tokens * moe.experts * FP32 + indices
    norm_input = value if moe.latent_norm else 0
    after = setup.own_tokens * (moe.latent_size or 0) * (norm_input + setup.product_input_bytes)
    again = layout.recomputes("experts")
    routed = _glu(setup, rows * moe.expert_width, "experts" in setup.quantised and not again)
    remade = rows * moe.expert_width * setup.product_input_bytes if layout.recomputes("glu") else 0
    if again:
        is_quantised = "experts" in setup.quantised
        kept = rows * (row_bytes(width) if is_quantised else width * value)
        copies = (value if is_quantised else 0) + (FP8 if setup.fp8 else 0)
        working = (routed.kept + routed.working + rows * width * copies) / chunks
    else:
        kept = rows * width * setup.product_input_bytes + routed.kept - remade
        working = routed.working / chunks
    if setup.fp8 and setup.experimental and not setup.lora_qat.changes_experts:
        # The FP8 copies by columns have room for each expert's rows to end in a partly filled tile.
        padding = setup.local_experts * BLOCK * FP8
        if not again:
            kept += padding * chunks * (width + (0 if layout.recomputes("glu") else moe.expert_width))
        working += padding * (width + 2 * moe.expert_width) * (2 if again else 1)
    if setup.lora_qat.changes_experts:
        more_kept, temporaries = _tuned_experts(setup, rows, width)
        working += temporaries
        if again:
            working += more_kept / chunks
        else:
            kept += more_kept
    # The rows' gradient, and what has arrived or is leaving.
    dispatch = (rows / chunks + (arrived if layout.ep > 1 else 0)) * width * value
    kept_by_all = outer + after + shared.kept + kept
    return Footprint(kept_by_all, max(working - after, shared.working), dispatch, core=kept, indices=indices)


def _head(setup: Setup) -> Footprint:
    """Returns the bytes of the output head, which computes the loss over one chunk of tokens at a time."""
    model, value = setup.model, setup.value_bytes
    vocabulary = model.vocab_size // setup.layout.tp
    tokens = setup.tokens * (2 if model.mtp.enabled else 1)
    chunk = min(tokens, head_chunk_tokens(vocabulary, setup.gpu))
    hidden = tokens * model.hidden_size * value
    # Forward makes both gradients and keeps them. It sums the weight's in fp32, and rounds that at the end.
    weight = vocabulary * model.hidden_size if part_parameters(setup, "head")[0].is_trained else 0
    logits = chunk * vocabulary * value
    if value != FP32:
        logits = max(0, logits - weight * value) if setup.gpu else 3 * logits
    return Footprint(hidden + weight * value + setup.stream_bytes, hidden + weight * FP32, logits=logits)


def temporary_fp8_weights(setup: Setup, part: Part) -> int:
    """Returns the bytes of a pass's temporary FP8 weights, by rows and by columns, or 0 if they last the step."""
    chunks = max(1, setup.layout.dispatch_chunks)
    parameters = part_parameters(setup, part)
    copies = sum(each.size * (chunks if each.role == "expert" else 1) for each in parameters if each.fp8)
    return 0 if setup.layout.keep_fp8_weights else 2 * copies


@cache
def footprint(setup: Setup, part: Part) -> Footprint:
    """Returns the bytes that a part holds, without the running sum that it reads."""
    if part == "head":
        return _head(setup)
    if part == "mtp_merge":
        merged = 2 * setup.input_bytes(part, 1, False) + temporary_fp8_weights(setup, part)
        return Footprint(2 * setup.stream_bytes + merged, 2 * setup.stream_bytes)
    # Transformer Engine adds weight gradients straight into the sums. PyTorch makes each one first.
    largest = max((parameter.size for parameter in part_parameters(setup, part) if parameter.is_trained), default=0)
    weight_gradient = 0 if setup.te and is_sublayer(part) else largest * setup.value_bytes
    if part == "embedding":
        return Footprint(0, weight_gradient + _gathered(setup) / 2)
    mixer = setup.mixer(part)
    body = mixer.footprint(setup) if mixer else {"dense": _dense, "moe": _moe}[part](setup)
    working = max(body.working, _gathered(setup) - body.dispatch, weight_gradient)
    working += temporary_fp8_weights(setup, part)
    if remakes_input(setup, part):
        working += setup.stream_bytes
    if is_forward_only(setup, part):  # at most, it holds for a moment what it would otherwise keep
        return Footprint(0, max(body.kept, working), body.dispatch)
    if setup.layout.recompute == "full":
        return Footprint(body.decisions, body.kept - body.decisions + working, body.dispatch)
    offload = setup.layout.offload
    outer, core = ("attention", "kda") if mixer else ("ffn", "experts")
    offloaded = body.kept - body.core - body.indices if outer in offload else 0
    if core in offload:
        offloaded += body.core
    return Footprint(body.kept, working, body.dispatch, offloaded=offloaded)


def resident_bytes(setup: Setup) -> float:
    """Returns the bytes that the mixers hold for a whole phase, such as those of CUDA graphs."""
    return sum(mixer.resident_bytes(setup) for mixer in map(setup.mixer, dict.fromkeys(setup.all_parts)) if mixer)


def saved_sum_bytes(setup: Setup) -> int:
    """Returns the bytes of the running sum that a sublayer saves for backward. The indexers' warm-up saves none."""
    return 0 if setup.warms_up_indexers else setup.stream_bytes


def _offloaded_sum(setup: Setup) -> int:
    return saved_sum_bytes(setup) if "sums" in setup.layout.offload else 0


def offloaded_bytes(setup: Setup, part: Part) -> float:
    """Returns the bytes that a part keeps on the host, with the running sum."""
    return footprint(setup, part).offloaded + (_offloaded_sum(setup) if is_sublayer(part) else 0)


def sum_kept_with_blocks(setup: Setup, stage: Stage) -> float:
    """Returns the bytes that `offloaded_bytes` counts for a stage, but that stay on the device.

    A running sum that arrives in one message with AttnRes blocks shares their memory, and stays with them.
    """
    return _offloaded_sum(setup) if stage.received_blocks and stage.layers else 0

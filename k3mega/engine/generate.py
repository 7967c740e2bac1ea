"""Samples text in one process. The model and its cache are those of the modelling file that exports carry."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from k3mega.base.errors import UserError
from k3mega.checkpoint.derived import read_whole
from k3mega.checkpoint.stored_model import StoredModel
from k3mega.checkpoint.weights import open_weights
from k3mega.config.counts import total_parameters
from k3mega.config.weights import released_weights
from k3mega.data.tokenizer import Tokenizer
from k3mega.hf.config import MXFP8_INPUTS, text_config
from k3mega.hf.forms import check_modelling_file_has
from k3mega.hf.modeling_k3 import KimiK3LinearForCausalLM, KimiK3TextConfig
from k3mega.runtime.process import device, has_gpu
from k3mega_kernels.mxfp4 import reference as mxfp4

_PROMPT_PIECE = 2048


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    seed: int


def _check_room(size: int) -> None:
    """Before a terabyte is downloaded."""
    room = torch.cuda.mem_get_info()[1] if has_gpu() else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > room:
        raise UserError(
            f"The model takes {size / 1e9:,.0f} GB, and there are {room / 1e9:,.0f} here. "
            "Export it, and serve it with an engine that spreads it over several GPUs."
        )


def load_model(stored: StoredModel) -> KimiK3LinearForCausalLM:
    """In bf16 on a GPU, and fp32 on CPU."""
    check_modelling_file_has(stored.architecture, "generate")
    dtype = torch.bfloat16 if has_gpu() else torch.float32
    _check_room(total_parameters(stored.architecture) * dtype.itemsize)
    listed = list(released_weights(stored.architecture))
    weights = open_weights(stored, streaming=True)
    with torch.device("meta"):
        model = KimiK3LinearForCausalLM(
            KimiK3TextConfig(**text_config(stored.architecture), **{MXFP8_INPUTS: bool(stored.tuning.qat)})
        )
    tensors = {
        each.name: read_whole(weights, each.name, each.shape, torch.float32 if each.fp32 else dtype).to(device())
        for each in listed
    }
    for each in listed if stored.tuning.qat else []:
        if each.is_routed_expert:
            tensors[each.name] = mxfp4.dequantise(*mxfp4.quantise(tensors[each.name])).to(dtype)
    model.load_state_dict(tensors, assign=True)
    return model.eval()


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """From the fewest likeliest tokens whose probabilities reach `top_p`."""
    if not logits.isfinite().all():
        raise UserError("The model's logits are not finite, so its weights are damaged. Use an earlier checkpoint.")
    if sampling.temperature == 0:
        return int(logits.argmax())
    scaled = (logits.double() - logits.max()) / sampling.temperature
    probabilities, order = scaled.softmax(0).sort(descending=True, stable=True)
    needed = probabilities.cumsum(0) - probabilities < sampling.top_p
    return int(order[torch.multinomial(probabilities * needed, 1, generator=generator)])


@torch.inference_mode()
def sample(model: KimiK3LinearForCausalLM, prompt: list[int], vocab_size: int, sampling: Sampling) -> Iterator[int]:
    """Tokens without end. Rows of the head from `vocab_size` on are padding, and never chosen."""
    generator = torch.Generator().manual_seed(sampling.seed)
    new, cache = prompt, None
    while True:
        for piece in torch.tensor([new], device=model.device).split(_PROMPT_PIECE, dim=1):
            output = model(piece, cache=cache, use_cache=True, logits_to_keep=1)
            cache = output.cache
        new = [choose(output.logits[0, -1, :vocab_size].cpu(), sampling, generator)]
        yield new[0]


def as_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """What `tokens` add to the prompt, in pieces that never cut a character."""
    # A token's text may depend on those before it, as a leading space does.
    ids = prompt[-8:]
    text = tokenizer.decode(ids)
    shown = len(text)
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        whole = max(shown, len(text.rstrip("\N{REPLACEMENT CHARACTER}")))
        yield text[shown:whole]
        shown = whole
    yield text[shown:]

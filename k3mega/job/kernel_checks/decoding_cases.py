"""Cases for decoding's kernels outside the token mixers: the router, the routed experts, and the sampler."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from k3mega.config.model import ModelConfig, MoeConfig
from k3mega.model.builder import BackendOps
from k3mega.model.kernel_case import Case, Inputs
from k3mega.model_description.lora_qat import LoraAndQat
from k3mega_kernels.decode_experts.reference import ExpertRows, Matrices
from k3mega_kernels.mxfp4 import reference as mxfp4
from k3mega_kernels.routing.reference import route
from k3mega_kernels.sampling.reference import Rows, hashed, sample

_TOKENS = 19  # an expert that all of them choose has more than one tile of rows
_OWN_EXPERTS = range(1, 4)


def router_case(moe: MoeConfig, ops: BackendOps, random: Inputs) -> Case:
    """Returns the case of the kernel that chooses and weighs experts. It compares each token's weight of each."""
    bias = random(moe.experts, dtype=torch.float32) / 10

    @torch.no_grad()
    def run(kernel: Callable[..., tuple[Tensor, Tensor]], logits: Tensor) -> Tensor:
        weights, chosen = kernel(logits, bias, moe.top_k, moe.routed_scale)
        return torch.zeros_like(logits).scatter_(1, chosen, weights)

    assert ops.route
    logits = random(_TOKENS, moe.experts, dtype=torch.float32)
    return Case("decoding's router", partial(run, ops.route), partial(run, route), [logits], [])


def _matrices(random: Inputs, lora_qat: LoraAndQat, outputs: int, inputs: int) -> Matrices:
    """Returns random matrices for `_OWN_EXPERTS`, stored as a run with these settings stores them."""
    count = len(_OWN_EXPERTS)
    lora = lora_qat.lora
    stored = random(count, outputs, inputs) * inputs**-0.5
    scales = None
    if lora.pack_experts:
        stored, scales = (x.unflatten(0, (count, -1)) for x in mxfp4.quantise(stored.flatten(0, 1)))
    low_rank = None
    if lora_qat.qat and lora.rank:
        a, b = random(count, lora.rank, inputs) * inputs**-0.5, random(count, outputs, lora.rank) / lora.rank
        low_rank = mxfp4.LowRank(a, b, lora.scale)
    return Matrices(stored, scales, low_rank, lora_qat.qat)


def experts_case(model: ModelConfig, ops: BackendOps, random: Inputs, lora_qat: LoraAndQat) -> Case:
    """Returns the case of two products in a row, as in an expert.

    Every token chooses the rank's first expert, and none its last. Some choose an expert of another rank.
    """
    width, inner = model.moe.latent_size or model.hidden_size, model.moe.expert_width
    up, down = _matrices(random, lora_qat, inner, width), _matrices(random, lora_qat, width, inner)
    tokens, weights = random(_TOKENS, width), random(_TOKENS, 2, dtype=torch.float32)
    chosen = torch.tensor([[(1, 2), (0, 1), (4, 1)][token % 3] for token in range(_TOKENS)], device=tokens.device)

    @torch.no_grad()
    def run(kind: Callable[..., ExpertRows], x: Tensor) -> Tensor:
        rows = kind(chosen, weights, _OWN_EXPERTS, False)
        hidden = rows.product(x.to(tokens.dtype), up) * rows.weights[:, None]
        return rows.sum(rows.product(hidden.to(tokens.dtype), down))

    assert ops.expert_rows
    return Case("decoding's experts", partial(run, ops.expert_rows), partial(run, ExpertRows), [tokens], [])


def sampler_cases(vocab_size: int, ops: BackendOps, random: Inputs) -> Iterator[Case]:
    """Yields the cases of the sampler's draws and of their log-probabilities.

    The rows are greedy, drawn at three temperatures, and only scored. The last ids are padding, and half of the others
    are forbidden.
    """
    temperatures = np.array([0, 0.5, 1, 2, 1], np.float32)
    rows = Rows(temperatures, hashed(np.arange(len(temperatures))), given=np.array([-1, -1, -1, -1, vocab_size // 2]))
    logits = 2 * random(len(temperatures), vocab_size, dtype=torch.float32)
    scores = logits.masked_fill(random(*logits.shape) < 0, -torch.inf)[:, : vocab_size - vocab_size // 8]

    def wrong_draws(kernel: Callable[..., tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        """Counts the ids that differ from the reference's, so that a single one shows as a large error."""
        return 1.0 + (kernel(x, scores, rows)[0] != sample(x, scores, rows)[0])

    def log_probs(kernel: Callable[..., tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        return kernel(x, scores, rows)[1]

    for run in (wrong_draws, log_probs):
        fast, reference = (torch.no_grad()(partial(run, kernel)) for kernel in (ops.sample, sample))
        yield Case("sampler", fast, reference, [logits], [])

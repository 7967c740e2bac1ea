"""What a whole AttnRes block moves and keeps, beside calling fla's fused mix at each of its 24 sites."""

from functools import partial

import pytest
import torch

from k3mega_kernels.attn_res import with_fla
from k3mega_kernels.attn_res.bank import Bank
from k3mega_kernels.attn_res.fused import FusedBank
from tests.support.interpreter import BytesMoved

# K3 gives each of the backward kernel's programs about 32 tokens. With 8, our partial sums weigh four times as much.
TOKENS, WIDTH = 8, 1024


def costs(empty_bank, blocks):
    """Bytes moved, forward and backward, and bytes saved beyond the inputs. Sublayers and their sums are left out."""

    def leaves(count, *shape, dtype=torch.bfloat16):
        return [torch.randn(shape, dtype=dtype).requires_grad_() for _ in range(count)]

    bank, sums, gains = leaves(blocks, TOKENS, WIDTH), leaves(24, TOKENS, WIDTH), leaves(24, WIDTH)
    queries, saved = leaves(24, WIDTH, dtype=torch.float32), {}
    inputs = [*bank, *sums, *gains, *queries]

    def note(tensor):
        if tensor.shape != (WIDTH,):  # weights do not grow with the tokens
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with BytesMoved().counting() as moved:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            full = empty_bank().plus(*bank)
            outs = [full.mix_and_norm(*site, 1e-5) for site in zip(sums, queries, gains, strict=True)]
        torch.autograd.grad(outs, inputs, sums)
    return moved.total, sum(
        size for address, size in saved.items() if address not in map(torch.Tensor.data_ptr, inputs)
    )


@pytest.mark.parametrize("blocks", [1, 8])
def test_a_block_moves_at_most_three_fifths_of_flas_bytes(blocks):
    (moved, kept), (fla_moved, fla_kept) = (costs(b, blocks) for b in (FusedBank, partial(Bank, with_fla.mix_and_norm)))
    print(f"{blocks} blocks: moved {moved / fla_moved:.1%} of {fla_moved:,} bytes, kept {kept:,} against {fla_kept:,}")
    assert moved >= 24 * 2 * (blocks + 1) * TOKENS * WIDTH * 2, "each source is read at least twice"
    assert moved <= 0.6 * fla_moved
    assert 0 < kept <= fla_kept

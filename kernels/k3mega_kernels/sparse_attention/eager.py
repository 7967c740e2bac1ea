"""The products of sparse attention in PyTorch, on any device. `fused` has the same two names in Triton."""

import torch
from torch import Tensor

from k3mega_kernels.matmul import onednn_product, takes_onednn
from k3mega_kernels.precision import widened
from k3mega_kernels.sparse_attention.tiles import tile_size, tiles


def operand(x: Tensor) -> Tensor:
    """Returns `x` in the dtype that products take: its own on a GPU, and at least fp32 on CPU, where bf16 is slow."""
    return widened(x) if x.is_cpu else x


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """Returns the batched product a @ b in at least fp32. `a` is first given the dtype of `b`, an `operand`."""
    a = a.to(b.dtype)
    return torch.bmm(a, b) if b.itemsize >= 4 else torch.bmm(a, b, out_dtype=torch.float32)


def relu_product(a: Tensor, b: Tensor) -> Tensor:
    """Returns relu(a @ b) for two matrices. On a GPU, cuBLASLt applies the ReLU before it writes the product."""
    return torch.ops.aten._addmm_activation(b.new_zeros(b.shape[1]), a, b)


def index_scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """Computes `reference.index_scores` for B sequences, with no gradient.

    q: [B, T, J, D]. weights: [B, T, J]. keys: [B, S, D]. Returns [B, T, S] in at least fp32.
    """
    batch, queries, heads, _ = q.shape
    q = operand(q).flatten(1, 2)
    weights = operand(weights).reshape(-1, 1, heads)
    size = tile_size(q, 2 * batch * queries * heads, least=256)
    is_for_onednn = batch == 1 and takes_onednn(q, q.numel() * keys.shape[1])
    parts = []
    for tile in tiles(0, keys.shape[1], size):
        own_keys = operand(keys[:, tile]).mT
        if is_for_onednn and own_keys.shape[2] == size:  # it compiles a kernel for each shape, so not for the last tile
            active = onednn_product(q[0], own_keys[0], with_relu=True)
        elif batch == 1 and not q.is_cpu:
            active = relu_product(q[0], own_keys[0])
        else:
            active = torch.bmm(q, own_keys).relu_()
        parts.append(wide_product(weights, active.view(batch * queries, heads, -1)).view(batch, queries, -1))
    return torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]


class ChosenRows:
    """The K rows of a table that each of T queries has chosen, and the three products that they take part in.

    table: [S, W]. rows: [T, K], all within the table. The products have no gradient.
    """

    is_gathered = True
    """Whether the rows are copied to memory, which then limits how many queries a tile can have."""

    def __init__(self, table: Tensor, rows: Tensor) -> None:
        self._rows = rows.flatten().long()  # with int32, `index_add_` is six times slower on CPU
        self._gathered = operand(table.index_select(0, self._rows)).unflatten(0, rows.shape)

    def dots(self, x: Tensor) -> Tensor:
        """Returns the dot products of x, [T, H, C], with the rows' first C channels: [T, H, K] in at least fp32."""
        return wide_product(x, self._gathered[..., : x.shape[2]].mT)

    def mix(self, weights: Tensor, out: Tensor) -> None:
        """Writes to `out`, [T, H, C], the sums of the rows' first C channels with these weights, [T, H, K]."""
        out.copy_(torch.bmm(weights.to(self._gathered.dtype), self._gathered[..., : out.shape[2]]))

    def add_to_rows(self, total: Tensor, weights: Tensor, x: Tensor) -> None:
        """Adds x, [T, H, W], with these weights, [T, H, K], to the chosen rows of `total`, [S, W] in at least fp32."""
        total.index_add_(0, self._rows, wide_product(weights.mT, operand(x)).flatten(0, 1))

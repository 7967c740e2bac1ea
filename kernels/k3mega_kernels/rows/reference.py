import torch.nn.functional as F
from torch import Tensor


def sum_rows(x: Tensor, rows: Tensor) -> Tensor:
    """x: [N, D]. rows: [T, K], indices into x. Returns each K rows' sum, [T, D], rounded once."""
    if rows.shape[1] == 1:
        return x.index_select(0, rows[:, 0])
    return F.embedding_bag(rows, x.detach(), mode="sum")

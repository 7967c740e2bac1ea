"""The delta rule over a run of chunks, as batched matrix products, forward and backward.

A token *reads* the state S twice, with its query for the output and with its key for the error e = v - S^T k, and
*writes* beta k e^T to it. Let Gamma be the cumulative decay from the start of a chunk to each token. Readers are
multiplied by it and writers are divided by it, so that every product of the two carries just the decay between them:

    Q = Gamma q             K = Gamma k             W = beta k / Gamma
    A = lower(Q W^T)        L = strictly_lower(K W^T)
    E = (I + L)^-1 (V - K S)
    O = Q S + A E
    S' = Gamma[last] (S + W^T E)

Only the steps that touch S are sequential. Backward walks the state's gradient from the end, then replays the state
from the start, so no chunk's state is ever stored.

Shapes: N chunks, M = batch x heads, C tokens in a chunk, K key channels, V value channels. Inputs and gradients are
views of shape [N, batch, heads, C, ...], and everything else has one leading axis of N x M.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Gamma is kept times this, and S divided by it, so that neither Gamma nor its inverse nears the ends of fp32's range.
CENTRE = 2.0**58
LEAST_LOG_GAMMA = -81.0


class Documents:
    """Masks that say which tokens of each chunk belong to the same document."""

    def __init__(self, starts: Tensor, heads: int, dtype: torch.dtype) -> None:
        """Builds the masks from starts, [N, batch, C], which is true on a document's first token."""
        size = starts.shape[-1]
        self.broken: list[bool] = starts.flatten(1).any(1).tolist()
        self.any = any(self.broken)
        # 0 marks the document that the incoming state belongs to.
        number = (
            starts.cumsum(-1).repeat_interleave(heads, 1).view(-1, size, 1)
            if self.any
            else starts.new_zeros(1, size, 1)
        )
        visible = (number == number.mT).tril_()
        self.hidden = ~torch.cat([visible, visible.tril(-1)], dim=1)  # [.., 2C, C], for queries and then keys
        self.visible = visible.to(dtype)
        self.is_first = (number == 0).to(dtype)
        self.is_last = (number == number[:, -1:]).to(dtype)

    def log_gamma(self, log_decay: Tensor) -> Tensor:
        """Returns log Gamma, the log decay summed from the start of each token's chunk or document.

        Summing only within documents keeps their gradients exactly apart.
        """
        flat = log_decay.flatten(0, 2)
        return torch.bmm(self.visible.expand(len(flat), -1, -1), flat)


class Saved(NamedTuple):
    """The tensors that a segment's forward pass saves for backward."""

    gamma: Tensor
    attention: Tensor
    inverse: Tensor
    errors: Tensor
    first_state: Tensor


class Segment:
    """A run of chunks with its readers and writers, from which either pass can be computed."""

    def __init__(self, q: Tensor, k: Tensor, beta: Tensor, gamma: Tensor, documents: Documents) -> None:
        """Computes the readers and writers. `gamma` is Gamma times `CENTRE`."""
        self.q = q
        self.k = k
        self.beta = beta
        self.documents = documents
        self.grid = q.shape[:3]
        self.size = q.shape[3]
        self.gamma = gamma.view(q.shape)
        readers = q.new_empty(*self.grid, 2, *q.shape[3:])
        torch.mul(q, self.gamma, out=readers[:, :, :, 0])
        torch.mul(k, self.gamma, out=readers[:, :, :, 1])
        self.readers = readers.view(len(gamma), 2 * self.size, -1)
        self.writers = torch.div(k, self.gamma, out=torch.empty_like(self.gamma)).mul_(beta).view(gamma.shape)
        self.decay = gamma[:, -1, :, None] / CENTRE  # [.., K, 1]
        # Only a chunk's first document reads the state, and only its last one writes to it.
        self.state_readers, self.state_writers = self.readers, self.writers
        self.passes: list[Tensor | None] = [None] * len(q)
        if documents.any:
            self.state_readers = self.readers * documents.is_first.repeat(1, 2, 1)
            self.state_writers = self.writers * documents.is_last
            unbroken = self._by_step(documents.is_first[:, -1:])
            self.passes = [mask if broken else None for mask, broken in zip(unbroken, documents.broken, strict=True)]

    def _by_step(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.unflatten(0, (self.grid[0], -1)).unbind()

    def _steps(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """Lists, for each chunk in turn, its part of each tensor."""
        return list(zip(*map(self._by_step, tensors), strict=True))

    def _like_input(self, x: Tensor) -> Tensor:
        return x.unflatten(0, self.grid)

    @staticmethod
    def _advance(state: Tensor, passes: Tensor | None, writers: Tensor, errors: Tensor, decay: Tensor) -> None:
        (state if passes is None else state.mul_(passes)).baddbmm_(writers, errors).mul_(decay)

    def forward(self, v: Tensor, state: Tensor, out: Tensor) -> Saved:
        """Advances `state` [M, K, V] in place, and fills `out`."""
        size = self.size
        first_state = state.clone()
        scores = torch.bmm(self.readers, self.writers.mT).masked_fill_(self.documents.hidden, 0)
        attention, interference = scores.split(size, dim=1)
        identity = torch.eye(size, dtype=v.dtype).expand_as(interference)
        inverse = torch.linalg.solve_triangular(interference, identity, upper=False, unitriangular=True)

        # The state's reads are subtracted from [0; V].
        reads = v.new_empty(len(scores), 2 * size, v.shape[-1])
        reads[:, :size] = 0
        self._like_input(reads[:, size:]).copy_(v)
        errors = v.new_empty(len(scores), size, v.shape[-1])
        steps = self._steps(
            self.state_readers, reads, reads[:, size:], inverse, errors, self.state_writers.mT, self.decay
        )
        for (readers, read, residual, solve, error, writers, decay), passes in zip(steps, self.passes, strict=True):
            read.baddbmm_(readers, state, alpha=-1)
            torch.bmm(solve, residual, out=error)
            self._advance(state, passes, writers, error, decay)
        torch.sub(self._like_input(torch.bmm(attention, errors)), self._like_input(reads[:, :size]), out=out)
        return Saved(self.gamma.flatten(0, 2), attention.clone(), inverse, errors, first_state)

    def backward(self, d_out: Tensor, d_state: Tensor, saved: Saved, gradients: list[Tensor]) -> None:
        """Takes `d_state` back to the segment's start in place, and fills `gradients`.

        Those are the gradients of q, k, v, the log decay and beta.
        """
        d_q, d_k, d_v, d_log_decay, d_beta = gradients
        size = self.size
        documents = self.documents
        errors = saved.errors
        d_last_state = d_state.clone()
        d_reads = errors.new_empty(len(errors), 2 * size, errors.shape[-1])  # [dO; -dV]
        self._like_input(d_reads[:, :size]).copy_(d_out)
        d_writers = self._walk_back(d_reads, d_state, saved)
        torch.neg(self._like_input(d_reads[:, size:]), out=d_v)
        d_readers, last_state = self._replay(d_reads, saved)
        if documents.any:
            d_readers.mul_(documents.is_first.repeat(1, 2, 1))
            d_writers.mul_(documents.is_last)

        d_scores = torch.bmm(d_reads, errors.mT).masked_fill_(documents.hidden, 0)
        # A token's score with itself has no decay. Its two terms below would cancel, and leave only their rounding.
        diagonal = d_scores.diagonal(dim1=1, dim2=2)
        d_own_score = self._like_input(diagonal.clone()[..., None])
        diagonal.zero_()
        d_readers.baddbmm_(d_scores, self.writers)
        d_writers.baddbmm_(d_scores.mT, self.readers)
        (queries, keys), (d_queries, d_keys) = (x.split(size, dim=1) for x in (self.readers, d_readers))
        d_log_gamma = (d_queries * queries).addcmul_(d_keys, keys).addcmul_(d_writers, self.writers, value=-1)
        self._sum_over_later_tokens(d_log_gamma, last_state.mul_(d_last_state).sum(-1), d_log_decay)

        torch.mul(self._like_input(d_queries), self.gamma, out=d_q).addcmul_(self.k, d_own_score * self.beta)
        d_written = self._like_input(d_writers).div_(self.gamma).addcmul_(self.q, d_own_score)
        torch.mul(self._like_input(d_keys), self.gamma, out=d_k).addcmul_(d_written, self.beta)
        d_beta.copy_(d_written.mul_(self.k).sum(-1, keepdim=True))

    def _walk_back(self, d_reads: Tensor, d_state: Tensor, saved: Saved) -> Tensor:
        """Fills the keys' half of `d_reads`. Returns the writers' gradient through the state."""
        d_outputs, d_key_reads = d_reads.split(self.size, dim=1)
        d_values = torch.bmm(torch.bmm(saved.attention, saved.inverse).mT, d_outputs)
        solved_writers = torch.bmm(saved.inverse.mT, self.state_writers)
        d_writers = torch.empty_like(self.writers)
        steps = self._steps(
            self.decay, d_values, solved_writers, d_key_reads, saved.errors, d_writers, self.state_readers.mT, d_reads
        )
        transposed = d_state.mT
        for (decay, d_value, writers, d_key_read, error, d_writer, readers, d_read), passes in zip(
            reversed(steps), reversed(self.passes), strict=True
        ):
            torch.neg(d_value.baddbmm_(writers, d_state.mul_(decay)), out=d_key_read)
            torch.bmm(error, transposed, out=d_writer)
            (d_state if passes is None else d_state.mul_(passes)).baddbmm_(readers, d_read)
        return d_writers

    def _replay(self, d_reads: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
        """Returns the readers' gradient through the state, and the segment's last state."""
        state = saved.first_state.clone()
        d_readers = torch.empty_like(self.readers)
        steps = self._steps(d_reads, d_readers, self.state_writers.mT, saved.errors, self.decay)
        transposed = state.mT
        for (d_read, d_reader, writers, error, decay), passes in zip(steps, self.passes, strict=True):
            torch.bmm(d_read, transposed, out=d_reader)
            self._advance(state, passes, writers, error, decay)
        return d_readers, state

    def _sum_over_later_tokens(self, d_log_gamma: Tensor, beyond: Tensor, out: Tensor) -> None:
        """Writes the log decay's gradient to `out`, as the sum of `d_log_gamma` from each token on.

        A token's decay applies to every later token of its document. `beyond` [M, K] stands for those past the
        segment.
        """
        documents = self.documents
        chunks = self.grid[0]
        within = torch.bmm(documents.visible.mT.expand(len(d_log_gamma), -1, -1), d_log_gamma)
        # What each chunk hands to the one before: its first token's sum, unless that token starts a document.
        handed = (within[:, 0] * documents.is_first[:, 0]).view(chunks, *beyond.shape)
        handed = torch.cat([handed[1:], beyond[None]])
        if documents.any:
            # Chunk n gets what is handed to chunk m >= n, if no document starts after n and up to m.
            breaks = (1 - documents.is_first[:, -1, 0]).view(chunks, -1).cumsum(0).T
            reaches = (breaks[:, :, None] == breaks[:, None]).triu_().to(out.dtype)
            later = torch.bmm(reaches, handed.transpose(0, 1)).transpose(0, 1).reshape(*self.grid, 1, -1)
            torch.addcmul(self._like_input(within), later, self._like_input(documents.is_last), out=out)
        else:
            torch.add(self._like_input(within), handed.flip(0).cumsum(0).flip(0).view(*self.grid, 1, -1), out=out)

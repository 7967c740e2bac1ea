"""The delta rule in chunks of 16 tokens, as batched matrix products, with a hand-written backward.

A token *reads* the state S twice, with its query for the output and with its key for the error
e = v - S^T k, and *writes* beta k e^T to it. Within a chunk, with decays folded in:

    A = lower(Q W^T)    L = strictly_lower(K W^T)    W = beta K
    E = (I + L)^-1 (V - K S)
    O = Q S + A E
    S' = decay S + W^T E

Only the step from S to S' is sequential. Chunks are handled a segment at a time, so that temporaries stay
in cache and only one state for each segment is kept for backward.

Shapes: N chunks, M = batch x heads, C tokens in a chunk, K key channels, V value channels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega_kernels.kda.pairs import CHUNK, decayed_pairs
from k3mega_kernels.precision import widened

_SEGMENT_ELEMENTS = 1 << 18
# A decay of exp(-30) is invisible in fp32, and anything steeper would swamp the running sum.
_STEEPEST_LOG_DECAY = -30.0


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, starts: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes and returns what `reference.delta_rule` does."""
    length = q.shape[1]
    tensors = [widened(x) for x in (q, k, v, log_decay, beta[..., None])]
    if padding := -length % CHUNK:
        # Zero beta and zero log decay leave the state as it is.
        tensors = [F.pad(x, (0, 0, 0, 0, 0, padding)) for x in tensors]
        starts = F.pad(starts, (0, padding))
    outputs, state = _DeltaRule.apply(*tensors, starts, state)
    return (outputs[:, :length] if padding else outputs).to(v.dtype), state


def _by_chunk(x: Tensor) -> Tensor:
    """[B, T, H, D] as a view of shape [N, B, H, C, D]."""
    return x.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)


class _Segment:
    """Everything about a run of chunks that does not depend on the state. Leading axis: N x M."""

    def __init__(self, q: Tensor, k: Tensor, log_decay: Tensor, beta: Tensor, starts: Tensor) -> None:
        chunks, batch, heads = q.shape[:3]
        self.grid = (chunks, batch * heads)
        # 0 marks the document that the incoming state belongs to.
        document = starts.cumsum(-1)[:, :, None].expand(-1, -1, heads, -1).reshape(-1, CHUNK, 1)
        visible = (document == document.mT).tril_()
        self.hidden = ~torch.cat([visible, visible.tril(-1)], dim=1)  # [.., 2C, C]
        self.visible = visible.to(q.dtype)

        self.readers = torch.stack([q, k], dim=3).flatten(0, 2)  # [.., 2, C, K]
        self.beta = beta.reshape(-1, CHUNK, 1)
        self.writers = self.readers[:, 1] * self.beta
        # Summing within documents only keeps their gradients exactly apart.
        total_decay = self.visible @ log_decay.flatten(0, 2).clamp(min=_STEEPEST_LOG_DECAY)
        fade = total_decay.exp()
        self.pairs = decayed_pairs(self.readers, self.writers, total_decay, fade)

        self.fade_in = fade.mul_(document == 0)
        self.fade_out = (total_decay[:, -1:] - total_decay).clamp_(max=0).exp_()
        self.fade_out.mul_(document == document[:, -1:])
        self.state_readers = (self.readers * self.fade_in[:, None]).flatten(1, 2)  # [.., 2C, K]
        self.state_writers = self.writers * self.fade_out
        self.state_decay = self.fade_in[:, -1, :, None]  # [.., K, 1]

    def steps(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """For each chunk in turn, its part of each tensor."""
        return list(zip(*(x.unflatten(0, self.grid).unbind() for x in tensors), strict=True))

    def forward(self, v: Tensor, state: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Advances `state` [M, K, V] in place. Returns the outputs, and what backward needs."""
        attention, interference = self.pairs.scores().masked_fill_(self.hidden, 0).split(CHUNK, dim=1)
        identity = torch.eye(CHUNK, dtype=v.dtype, device=v.device).expand_as(interference)
        inverse = torch.linalg.solve_triangular(interference, identity, upper=False, unitriangular=True)
        errors = inverse @ v
        reads = v.new_empty(len(v), 2 * CHUNK, v.shape[-1])
        for readers, read, key_read, solve, error, decay, writers in self.steps(
            self.state_readers, reads, reads[:, CHUNK:], inverse, errors, self.state_decay,
            self.state_writers.mT,
        ):  # fmt: skip
            torch.bmm(readers, state, out=read)
            error.baddbmm_(solve, key_read, alpha=-1)
            state.mul_(decay).baddbmm_(writers, error)
        return torch.baddbmm(reads[:, :CHUNK], attention, errors), (attention.clone(), inverse, errors)

    def _replay_states(self, first: Tensor, errors: Tensor) -> Tensor:
        """The state on entering each chunk: [.., K, V]."""
        lanes = self.grid[1]
        states = first.new_empty(len(errors), *first.shape[1:])
        states[:lanes] = first
        torch.bmm(self.state_writers[:-lanes].mT, errors[:-lanes], out=states[lanes:])
        steps = self.steps(states, self.state_decay)
        for (state, decay), (following, _) in zip(steps, steps[1:], strict=False):  # noqa: RUF007
            following.addcmul_(state, decay)
        return states

    def backward(
        self, d_out: Tensor, d_state: Tensor, first: Tensor, saved: tuple[Tensor, ...]
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        """Returns the gradients of (q, k, v, log_decay, beta), and of the incoming state."""
        attention, inverse, errors = saved
        lanes = self.grid[1]
        states = self._replay_states(first, errors)
        queries, keys = self.state_readers.split(CHUNK, dim=1)

        # d_states[n] belongs to the state entering chunk n; one more entry holds the outgoing state's.
        d_states = states.new_empty(len(states) + lanes, *states.shape[1:])
        d_entering, d_leaving = d_states[:-lanes], d_states[lanes:]
        torch.bmm(queries.mT, d_out, out=d_entering)
        d_states[-lanes:] = d_state
        d_v = (attention @ inverse).mT @ d_out
        solved_writers = inverse.mT @ self.state_writers
        for d_value, writers, entering, leaving, decay, key in reversed(
            self.steps(d_v, solved_writers, d_entering, d_leaving, self.state_decay, keys.mT)
        ):
            d_value.baddbmm_(writers, leaving)
            entering.addcmul_(leaving, decay).baddbmm_(key, d_value, alpha=-1)

        d_reads = torch.cat([d_out, -d_v], dim=1)  # [.., 2C, V]
        d_readers, d_writers = self.pairs.backward((d_reads @ errors.mT).masked_fill_(self.hidden, 0))
        d_readers.addcmul_((d_reads @ states.mT).view_as(d_readers), self.fade_in[:, None])
        d_state_writers = errors @ d_leaving.mT
        d_writers.addcmul_(d_state_writers, self.fade_out)

        # Readers grow with exp(G) and writers with exp(-G); the last token's G also decays the whole state.
        d_q, d_k = d_readers.unbind(1)
        q, k = self.readers.unbind(1)
        d_total = (d_q * q).addcmul_(d_k, k).addcmul_(d_writers, self.writers, value=-1)
        d_total[:, -1] += d_state_writers.mul_(self.state_writers).sum(1)
        d_total[:, -1].addcmul_(states.mul_(d_leaving).sum(-1), self.state_decay[..., 0])

        d_beta = (d_writers * k).sum(-1, keepdim=True)
        d_k.addcmul_(d_writers, self.beta)
        return (d_q, d_k, d_v, self.visible.mT @ d_total, d_beta), d_states[:lanes]


def _segments(q: Tensor) -> list[slice]:
    """Ranges of chunks."""
    batch, length, heads, width = q.shape
    size = max(4, _SEGMENT_ELEMENTS // (batch * heads * CHUNK * width))
    return [slice(first, first + size) for first in range(0, length // CHUNK, size)]


def _segment(span: slice, q: Tensor, k: Tensor, log_decay: Tensor, beta: Tensor, starts: Tensor) -> _Segment:
    q, k, log_decay, beta = (_by_chunk(x)[span] for x in (q, k, log_decay, beta))
    return _Segment(q, k, log_decay, beta, starts.unflatten(1, (-1, CHUNK)).transpose(0, 1)[span])


def _store(target: Tensor, span: slice, values: Tensor) -> None:
    view = _by_chunk(target)[span]
    view.copy_(values.unflatten(0, view.shape[:3]))


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, starts: Tensor,
        initial: Tensor,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        outputs = v.new_empty(v.shape)
        final = initial.clone(memory_format=torch.contiguous_format)
        state = final.flatten(0, 1)
        kept: list[Tensor] = []
        for span in _segments(q):
            first = state.clone()
            segment = _segment(span, q, k, log_decay, beta, starts)
            out, saved = segment.forward(_by_chunk(v)[span].flatten(0, 2), state)
            _store(outputs, span, out)
            kept += [first, *saved]
        ctx.save_for_backward(q, k, log_decay, beta, starts, *kept)
        return outputs, final

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        q, k, log_decay, beta, starts, *kept = ctx.saved_tensors
        gradients = [x.new_empty(x.shape) for x in (q, k, d_outputs, log_decay, beta)]
        d_state = d_final.flatten(0, 1)
        for index, span in reversed(list(enumerate(_segments(q)))):
            first, *saved = kept[4 * index : 4 * index + 4]
            segment = _segment(span, q, k, log_decay, beta, starts)
            d_out = _by_chunk(d_outputs)[span].flatten(0, 2).contiguous()
            parts, d_state = segment.backward(d_out, d_state, first, tuple(saved))
            for gradient, part in zip(gradients, parts, strict=True):
                _store(gradient, span, part)
        if log_decay.min() < _STEEPEST_LOG_DECAY:
            gradients[3].masked_fill_(log_decay < _STEEPEST_LOG_DECAY, 0)
        return *gradients, None, d_state.view(d_final.shape)

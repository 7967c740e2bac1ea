"""Runs one pass of a replica: through the pipeline, the head, the sampler and any draft.

Every rank of the replica calls it with the same work, and gets the same results. Training's schedules are for rows of
one known size, so a pass goes through the stages by plain sends.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather_sequence
from torch import Tensor

from k3mega.inference.graphs import Forward, graphs_for
from k3mega.inference.logits_processor import LogitsProcessor
from k3mega.inference.request import NO_TOKEN, Request, Token
from k3mega.inference.sampling import Draw, Drawn, draw
from k3mega.model.cached.decode_batch import DecodeBatch, Piece
from k3mega.model.cached.store import SCRATCH_PAGE, SCRATCH_STATE, Store
from k3mega.model.rank_model import RankModel
from k3mega.model.specs import choose_ops
from k3mega.model_description.fp8 import ALIGNMENT
from k3mega.runtime.process import has_gpu
from k3mega_kernels.matmul import fp32_product

_LOGITS_AT_ONCE = 1 << 25
_FEW_TOKENS = 64  # a batch with a prompt in it is small up to this size


class Work(NamedTuple):
    """One sequence's share of a pass."""

    piece: Piece
    request: Request
    following: list[int]
    """The token after each of the piece's, or `NO_TOKEN` where that is to be drawn."""
    processor: LogitsProcessor | None = None


class Result(NamedTuple):
    """What a pass has computed for one `Work`."""

    tokens: dict[int, Token]
    """The tokens that were drawn, and with `scores_prompt` those that were given, by position."""
    drafts: dict[int, int]
    """The MTP layer's guess for the token after each drawn one, by the position of the guess."""
    routes: np.ndarray | None


def _draws_of(work: Work) -> Iterator[tuple[int, Draw]]:
    """Yields each token to draw or to score, with the offset in the piece of the token before it."""
    piece, request, following, processor = work
    if not request.scores_prompt and following[-1] != NO_TOKEN:
        return
    for offset, given in enumerate(following):
        position = piece.start + offset + 1
        if given == NO_TOKEN:
            # The first draw follows the last accepted token, so any later token of the piece is a draft.
            drafts = piece.tokens[following.index(NO_TOKEN) + 1 : offset + 1]
            yield offset, Draw(request, position, processor=processor, speculative=tuple(drafts))
        elif request.scores_prompt:
            yield offset, Draw(request, position, given)


class Extent(NamedTuple):
    """What decides the shapes of a pass. Replicas that share experts pad their passes to the largest of them all."""

    pieces: int
    tokens: int
    pages: int
    """The most cache pages that one piece has."""
    lengths: frozenset[int]
    """The numbers of tokens of the pieces that decode, and 0 if any piece is part of a prompt."""

    @classmethod
    def of(cls, pieces: list[Piece]) -> "Extent":
        lengths = frozenset(len(piece.tokens) if piece.is_stepped else 0 for piece in pieces)
        pages = max((len(piece.pages) for piece in pieces), default=0)
        return cls(len(pieces), sum(len(piece.tokens) for piece in pieces), pages, lengths)

    @classmethod
    def largest(cls, extents: list["Extent"]) -> "Extent":
        pieces, tokens, pages, lengths = zip(*extents, strict=True)
        return cls(max(pieces), max(tokens), max(pages), frozenset().union(*lengths))


@dataclass
class Launched:
    """A pass whose kernels have been launched, and whose results the host has not read yet."""

    works: list[Work]
    step: DecodeBatch
    routes: Tensor | None
    draws: dict[int, Draw] = field(default_factory=dict)
    """What the last stage draws, by the row of the batch."""
    work_of_row: dict[int, int] = field(default_factory=dict)
    drawn: list[Drawn] = field(default_factory=list)
    for_mtp: Tensor | None = None
    on_host: list[Drawn] | None = None
    copied: Any = None
    """The CUDA event after which `on_host` and `routes` have arrived."""

    def drawn_ids(self, places: list[int]) -> Tensor:
        """Returns the ids of these draws, on the device."""
        ids = [each.tensors[0] for each in self.drawn]
        return _select(torch.cat(ids) if len(ids) > 1 else ids[0], places)

    def start_copies_to_host(self) -> None:
        """Starts to copy the results, so that the host can read them without waiting for any later kernel."""
        self.on_host = [
            each._replace(tensors=[x.to("cpu", non_blocking=True) for x in each.tensors]) for each in self.drawn
        ]
        if self.routes is not None:
            self.routes = self.routes.to("cpu", non_blocking=True)
        if has_gpu():
            self.copied = torch.cuda.Event()
            self.copied.record()


def _select(x: Tensor, rows: Sequence[int]) -> Tensor:
    """Returns these rows of x, without making the host wait."""
    if list(rows) == list(range(rows[0], rows[0] + len(rows))):
        return x[rows[0] : rows[0] + len(rows)]
    return x.index_select(0, torch.tensor(rows).to(x.device, non_blocking=True))


def _by_row(rows: Iterable[int], drawn: list[Drawn]) -> dict[int, Token]:
    return dict(zip(rows, (token for each in drawn for token in each.tokens()), strict=True))


class Runner:
    """Runs passes of the model on a cache."""

    def __init__(
        self, model: RankModel, store: Store, vocab_size: int, speculates: bool, keeps_routes: bool, graphs: bool
    ) -> None:
        self._model = model
        self._store = store
        self._vocab_size = vocab_size
        self._speculates = speculates
        self._keeps_routes = keeps_routes
        layout = model.layout
        self.multiple = layout.tp * max(1, layout.dispatch_chunks) * (ALIGNMENT if model.backend.fp8 else 1)
        ops = choose_ops(model.backend, model.architecture, model.lora_qat)
        self._sample = ops.sample
        self._takes_small_batches = ops.expert_rows is not None
        self._graphs = graphs_for(model, self.backbone) if graphs else None

    def drop_graphs(self) -> None:
        """Drops the graphs, which hold the addresses of the weights and the cache, and keep NCCL's groups open."""
        if self._graphs:
            self._graphs.clear()

    def forward(
        self, pieces: list[Piece], extent: Extent, tokens: Tensor | None = None
    ) -> tuple[DecodeBatch, list[Tensor]]:
        """Takes the pieces through this rank's layers, from a graph if all of them only decode.

        `tokens`, if it is given, has the one token of each piece, on the device.
        """
        only_decodes = 0 not in extent.lengths
        is_small = self._takes_small_batches and (only_decodes or extent.tokens <= _FEW_TOKENS)
        if self._graphs and only_decodes and len(extent.lengths) == 1:
            (length,) = extent.lengths
            pad = Piece([0] * length, 0, (SCRATCH_STATE,) * length, [SCRATCH_PAGE])
            pads = [pad] * (self._graphs.padded(extent.pieces) - len(pieces))
            step = DecodeBatch(self._store, pieces + pads, self.multiple, is_small, extent.pages)
            run: Forward = self._graphs
        else:
            least = max(1, extent.tokens) if is_small else 1
            step = DecodeBatch(self._store, pieces, least + -least % self.multiple, is_small)
            run = self.backbone
        if tokens is not None:
            step.tokens[: len(tokens)] = tokens
        return step, run(step)

    def run(self, works: list[Work]) -> list[Result]:
        """Runs one pass, and gives every rank of the replica its results."""
        return self.finish(self.launch(works))

    def launch(self, works: list[Work], tokens: Tensor | None = None, extent: Extent | None = None) -> Launched:
        """Launches a pass up to its draws. The options are those of `forward`."""
        pieces = [work.piece for work in works]
        step, outputs = self.forward(pieces, extent or self._shared_extent(pieces), tokens)
        launched = Launched(works, step, self._routes(step) if self._keeps_routes else None)
        if self._model.stages[-1].post_process:
            for number, (work, first_row) in enumerate(zip(works, step.first_rows, strict=False)):
                for offset, each in _draws_of(work):
                    launched.draws[first_row + offset] = each
                    launched.work_of_row[first_row + offset] = number
            launched.drawn = self._draw(outputs[0], launched.draws)
            launched.for_mtp = outputs[1] if self._speculates else None
        return launched

    def finish(self, launched: Launched) -> list[Result]:
        """Waits for a pass's tokens, drafts after them if the engine speculates, and returns the results."""
        model = self._model
        pp = model.groups.pp
        if launched.copied:
            launched.copied.synchronize()
        shared: list[Any] = [self._tokens_and_drafts(launched) if model.stages[-1].post_process else None]
        if pp.size() > 1:
            dist.broadcast_object_list(shared, group=pp, group_src=pp.size() - 1)
        routes = None
        if launched.routes is not None:
            routes = launched.routes.cpu().numpy().astype(np.min_scalar_type(-model.architecture.moe.experts - 1))
        return [
            Result(tokens, drafts, None if routes is None else routes[first : first + len(work.piece.tokens)].copy())
            for (tokens, drafts), first, work in zip(shared[0], launched.step.first_rows, launched.works, strict=False)
        ]

    def _shared_extent(self, pieces: list[Piece]) -> Extent:
        """Returns the extent to which this pass is padded. Small batches need the same on ranks that share experts."""
        groups = self._model.groups
        own = Extent.of(pieces)
        if not (self._takes_small_batches and groups.ep.size() > 1 and groups.dp_cp.size() > 1):
            return own
        every: list[Any] = [None] * groups.dp_cp.size()
        dist.all_gather_object(every, own, group=groups.dp_cp)
        return Extent.largest(every)

    def backbone(self, step: DecodeBatch) -> list[Tensor]:
        """Runs this rank's pipeline stages, and returns the outputs of the last of them."""
        model = self._model
        pp = model.groups.pp
        for stage in model.stages:
            payload = None
            if not stage.pre_process:
                rows = (len(stage.stage.received_blocks) + 1) * len(step.tokens) // model.layout.tp
                payload = step.tokens.new_empty(rows, model.config.hidden_size, dtype=model.backend.dtype)
                dist.recv(payload, group=pp, group_src=(pp.rank() - 1) % pp.size())
            outputs = stage.decode(step, payload)
            if not stage.post_process:
                dist.send(outputs[0], group=pp, group_dst=(pp.rank() + 1) % pp.size())
        return outputs

    def _routes(self, step: DecodeBatch) -> Tensor:
        """Gathers the experts that each token chose, as [T, MoE layers, top_k]."""
        model = self._model
        if model.groups.mp.size() == 1 and step.routes:
            return torch.stack(step.routes, dim=1)
        layers = list(filter(model.architecture.is_moe, range(model.architecture.layers)))
        own = [layers.index(layer) for stage in model.stages for layer in stage.stage.layers if layer in layers]
        every = step.tokens.new_zeros(len(step.tokens), len(layers), model.architecture.moe.top_k, dtype=torch.int32)
        for place, experts in zip(own, step.routes, strict=True):
            every.chunk(model.layout.tp)[model.groups.tp.rank()][:, place] = experts
        if model.groups.mp.size() > 1:
            dist.all_reduce(every, group=model.groups.mp)
        return every

    def _tokens_and_drafts(self, launched: Launched) -> list[tuple[dict[int, Token], dict[int, int]]]:
        """Returns each work's tokens and drafts, as `Result` has them."""
        draws = launched.draws
        work_of_row = launched.work_of_row
        found: list[tuple[dict[int, Token], dict[int, int]]] = [({}, {}) for _ in launched.works]
        tokens = _by_row(draws, launched.on_host or launched.drawn)
        for row, token in tokens.items():
            found[work_of_row[row]][0][draws[row].position] = token
        if launched.for_mtp is not None:
            for row, draft in self._draft(launched.works, launched.step, launched.for_mtp, draws, tokens).items():
                found[work_of_row[row]][1][draws[row].position + 1] = draft.id
        return found

    def _draft(
        self, works: list[Work], step: DecodeBatch, hidden: Tensor, draws: dict[int, Draw], tokens: dict[int, Token]
    ) -> dict[int, Token]:
        """Runs the MTP layer, and returns by row its guess for the token after each one that was drawn."""
        following = np.zeros(len(step.tokens), np.int64)
        for work, first in zip(works, step.first_rows, strict=False):
            following[first : first + len(work.following)] = work.following
        following[list(tokens)] = [max(token.id, 0) for token in tokens.values()]
        ids = torch.from_numpy(following).to(hidden.device)
        further = self._model.stages[-1].draft(lambda _gain: hidden, ids, step)
        next_draws = {
            row: each._replace(position=each.position + 1, speculative=(*each.speculative, tokens[row].id))
            for row, each in draws.items()
            if each.given == NO_TOKEN and tokens[row].id != NO_TOKEN
        }
        drafts = _by_row(next_draws, self._draw(further, next_draws))
        return {row: draft for row, draft in drafts.items() if draft.id != NO_TOKEN}

    def _draw(self, hidden: Tensor, by_row: dict[int, Draw]) -> list[Drawn]:
        """Computes the logits of some rows of `hidden`, which is [T / tp, hidden], and draws a token from each."""
        tp = self._model.groups.tp
        head = self._model.stages[-1].output_layer.weight
        if by_row and tp.size() > 1:
            hidden = gather_sequence(hidden, group=tp)
        drawn = []
        for rows in batched(by_row, max(1, min(len(by_row), _LOGITS_AT_ONCE // self._model.architecture.vocab_size))):
            logits = fp32_product(_select(hidden, rows), head.T)
            if tp.size() > 1:
                logits = gather_sequence(logits.T.contiguous(), group=tp).T
            drawn.append(draw(logits, [by_row[row] for row in rows], self._vocab_size, self._sample))
        return drawn

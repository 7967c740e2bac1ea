"""Continuous batching for one replica: each pass takes every running answer's next token, and some prompt tokens.

Requests start in the order of their arrival, with two exceptions that keep one request from stalling the others:
- A long prompt, which needs more than one pass, leaves half of each pass to shorter ones.
- A group of requests that has one running waits behind the groups that have none.

When memory is short, snapshots are evicted first. Then the youngest request is preempted: it gives up its blocks, and
computes its tokens again later. Every rank of a replica has a scheduler, and all decide alike.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from k3mega.config.schema import EngineConfig
from k3mega.inference.blocks import Blocks
from k3mega.inference.grammar import GrammarCompiler
from k3mega.inference.logits_processor import LogitsProcessor, needs_processor
from k3mega.inference.prefix_cache import NOTHING, PrefixCache, Snapshot, key_of
from k3mega.inference.request import NO_TOKEN, Ending, Request, Token, Update
from k3mega.inference.runner import Result, Work
from k3mega.model.cached.decode_batch import Piece
from k3mega.model.cached.store import SCRATCH_STATE, Store

_LEAST_SHARED_TOKENS = 64  # a shorter common prefix is not worth a snapshot of its own
_BLOCKS_FOR_A_HIT = 2  # a snapshot's state and last page are held while they are copied
_FULL_CHUNK_DEPTH = 4096
_SMALLEST_CHUNK_SHARE = 1 / 8


@dataclass(eq=False)
class Sequence:
    """A request, with all that the scheduler knows of its progress."""

    number: int
    request: Request
    tokens: list[int]
    """The prompt, and the answer so far."""
    done: int = 0
    """How many of the tokens are in the cache."""
    states: list[int] = field(default_factory=list)
    """The cache block of its recurrent state. Speculation adds a second block, for the state after the draft."""
    pages: list[int] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)
    marks: dict[int, bytes] = field(default_factory=dict)
    """The keys of the snapshots that it is to leave, by their lengths."""
    draft: int | None = None
    cached_tokens: int = 0
    scored: dict[int, Token] = field(default_factory=dict)
    processor: LogitsProcessor | None = None
    key: bytes | None = None
    """While it waits, the prefix cache's key for all its tokens but the last."""
    is_long: bool = False
    """Whether it had more tokens to compute, when it started, than one pass takes."""
    ending: Ending | None = None
    """Why its answer has ended, while a pass that was launched ahead still has it."""

    @property
    def group(self) -> str | int:
        return self.request.group or self.number

    @property
    def is_in_long_prefill(self) -> bool:
        return self.is_long and self.done + 1 < len(self.tokens)

    @property
    def answered(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


class Scheduler:
    def __init__(self, store: Store, settings: EngineConfig, vocab_size: int, grammars: GrammarCompiler | None) -> None:
        self._settings = settings
        self._vocab_size = vocab_size
        self._grammars = grammars
        self._shape = store.shape
        self._is_on_gpu = store.pool.is_cuda
        self._step_tokens = settings.tokens_in_a_pass(store.shape.model.hidden_size, self._is_on_gpu)
        self.blocks = Blocks(store)
        self._cache = PrefixCache(self.blocks)
        self._states = 0
        """How many blocks of KDA states each sequence holds."""
        if store.shape.has_states:
            self._states = 2 if settings.speculate else 1
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._planned: list[tuple[Sequence, Piece]] = []
        self._ahead: list[tuple[Sequence, Piece]] = []
        """The pass after the planned one, if it was planned before that one's results were taken."""
        self.counts: Counter[str] = Counter()
        pages = self.blocks.total - self._states - _BLOCKS_FOR_A_HIT
        self.context = 0 if pages < 1 else min(settings.max_context, pages * self._shape.page_tokens)
        """The most tokens that a sequence may have, so that any can run alone."""

    def add(self, number: int, request: Request) -> None:
        self._waiting.append(Sequence(number, request, list(request.prompt)))

    def abort(self, number: int) -> None:
        self._waiting = deque(each for each in self._waiting if each.number != number)
        for sequence in [each for each in self._running if each.number == number]:
            self._end(sequence, "stop", self._planned)

    def weights_changed(self) -> None:
        """Empties the cache. Running answers keep their tokens, and compute them again with the new weights."""
        self._planned = []  # a pass that was launched ahead is dropped
        for sequence in [each for each in self._running if each.ending]:
            self._retire(sequence)
        while self._running:
            self._preempt()
        self._cache.clear()

    def load(self) -> Counter[str]:
        """Counts the running sequences, the blocks that they hold, and all blocks."""
        used_blocks = len(self._held_blocks())
        return Counter(running=len(self._running), used_blocks=used_blocks, blocks=self.blocks.total)

    def _held_blocks(self) -> set[int]:
        return set().union(*(each.states + each.pages for each in self._running))

    def plan(self) -> list[Work]:
        """Chooses the work of the next pass. `take` gets its results."""
        self._planned = []
        step_tokens = self._step_tokens
        reserved = step_tokens // 2 if any(each.is_in_long_prefill for each in self._running) else 0
        budget = step_tokens - reserved
        index = 0
        while index < len(self._running) or (budget and self._admit()):
            sequence = self._running[index]
            index += 1
            if sequence.is_in_long_prefill:
                continue
            piece = self._piece(sequence, budget)
            if not piece.tokens:
                continue
            if not self._grow(sequence, piece.start + len(piece.tokens)):
                break
            self._planned.append((sequence, piece))
            if piece.start + 1 < len(sequence.tokens):  # only prompts count against the budget
                budget -= len(piece.tokens)
        self._plan_long_prefills(budget + reserved)
        return [
            Work(piece, each.request, self._following(each, piece), each.processor) for each, piece in self._planned
        ]

    @property
    def has_planned_ahead(self) -> bool:
        """Whether the next results to `take` are those of `plan_ahead`, so that `plan` must not be called."""
        return bool(self._planned)

    def plan_ahead(self) -> dict[int, Work]:
        """Chooses the pass after the planned one, whose results are not known yet. Its tokens are placeholders.

        Returns each work by its sequence's place in the planned pass. It returns none unless all that the next pass
        would do is to draw one more token for the running answers.
        """
        only_draws = all(
            len(piece.tokens) == 1 and piece.start + 1 >= len(each.tokens) and not each.processor
            for each, piece in self._planned
        )
        if not only_draws or len(self._planned) < len(self._running) or any(self._candidates()):
            return {}
        going_on = {
            place: (each, piece._replace(tokens=[0], start=piece.start + 1))
            for place, (each, piece) in enumerate(self._planned)
            if not each.ending and each.answered + 1 < each.request.max_tokens
        }
        new_pages = sum(max(0, self._shape.pages(x.start + 1) - len(each.pages)) for each, x in going_on.values())
        if not self._make_room(new_pages):
            return {}
        self._ahead = list(going_on.values())
        for sequence, piece in self._ahead:
            self._grow(sequence, piece.start + 1)
        return {place: Work(piece, each.request, [NO_TOKEN]) for place, (each, piece) in going_on.items()}

    def _plan_long_prefills(self, budget: int) -> None:
        """Shares what is left of the pass equally among the long prompts. They already have their pages."""
        long_prefills = [each for each in self._running if each.is_in_long_prefill]
        for index, sequence in enumerate(long_prefills):
            tokens = min(math.ceil(budget / (len(long_prefills) - index)), self._largest_chunk(sequence))
            if tokens:
                self._planned.append((sequence, piece := self._piece(sequence, tokens)))
                budget -= len(piece.tokens)

    def _largest_chunk(self, sequence: Sequence) -> int:
        """Returns the most tokens of a long prompt that the next pass may take, since others wait for that pass.

        A chunk's attention costs more the deeper it lies in its prompt, so past `_FULL_CHUNK_DEPTH` chunks shrink.
        """
        share = max(_SMALLEST_CHUNK_SHARE, min(1, _FULL_CHUNK_DEPTH / max(sequence.done, 1)))
        if any(not each.answered for each, _ in self._planned if not each.is_long):
            share = _SMALLEST_CHUNK_SHARE  # a short request is waiting for its first token
        elif len(self._running) == 1 and self._is_on_gpu:
            share = 1  # a GPU needs large chunks to be busy
        return math.ceil(share * self._step_tokens)

    def _piece(self, sequence: Sequence, budget: int) -> Piece:
        """Returns a sequence's next tokens: up to `budget` of its prompt, or its last token and any draft."""
        start = sequence.done
        states = sequence.states or [SCRATCH_STATE] * 2
        if start + 1 < len(sequence.tokens):
            stop = min(start + budget, len(sequence.tokens), *sequence.marks)
            return Piece(sequence.tokens[start:stop], start, (states[0],), sequence.pages)
        tokens = sequence.tokens[start:] + ([] if sequence.draft is None else [sequence.draft])
        return Piece(tokens, start, tuple(states[: len(tokens)]), sequence.pages)

    @staticmethod
    def _following(sequence: Sequence, piece: Piece) -> list[int]:
        known = sequence.tokens[piece.start + 1 : piece.start + 1 + len(piece.tokens)]
        return known + [NO_TOKEN] * (len(piece.tokens) - len(known))

    def _make_room(self, blocks: int, hit: Snapshot = NOTHING) -> bool:
        """Returns whether `blocks` blocks are free, after evicting snapshots if that would be enough."""
        if blocks > self.blocks.free:
            held = self._held_blocks() | set(hit.blocks)
            while self.blocks.free < blocks <= self.blocks.total - len(held) and self._cache.evict():
                pass
        return blocks <= self.blocks.free

    def _grow(self, sequence: Sequence, length: int) -> bool:
        """Gives a sequence the pages for `length` tokens. Returns False if it was itself preempted to make room."""
        while len(sequence.pages) < self._shape.pages(length):
            if self._make_room(1):
                sequence.pages.append(self.blocks.take())
            elif self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        """Sends the youngest running sequence back to the front of the queue."""
        self._retire(sequence := self._running[-1])
        self._waiting.appendleft(sequence)
        self.counts["preemptions"] += 1
        return sequence

    def _candidates(self) -> Iterator[Sequence]:
        """Yields the waiting sequences that `engine.max_running` allows to start, in the order of their priority.

        A group with none running may start one even past that limit, so that one large group cannot keep others out.
        """
        running_groups = {each.group for each in self._running}
        if len(running_groups) < self._settings.max_running:
            yield from (each for each in self._waiting if each.group not in running_groups)
        if len(self._running) < self._settings.max_running:
            yield from (each for each in self._waiting if each.group in running_groups)

    def _admit(self) -> bool:
        """Starts one waiting sequence. Returns False if none can start."""
        if not self._waiting:
            return False
        coming = [mark for each in self._running for mark in each.marks.items()]
        long_prefills = [len(each.tokens) - each.done for each in self._running if each.is_in_long_prefill]
        for sequence in self._candidates():
            # The last token is always computed, since the next is drawn from its logits.
            key = sequence.key = sequence.key or key_of(sequence.tokens[:-1])
            may_hit = self._settings.prefix_cache and not (sequence.request.scores_prompt and not sequence.answered)
            hit = self._cache.longest_prefix(key) if may_hit else NOTHING
            if may_hit and any(length > hit.length and key.startswith(other) for length, other in coming):
                continue  # another request is about to leave a longer snapshot
            to_compute = len(sequence.tokens) - hit.length
            sequence.is_long = to_compute > self._step_tokens
            if sequence.is_long and any(2 * to_compute > left for left in long_prefills):
                continue  # it would gain little by sharing passes with that prompt, and would hold memory meanwhile
            if not self._start(sequence, hit):
                return False
            self._mark(sequence, key)
            sequence.key = None
            if not sequence.processor and needs_processor(sequence.request):
                sequence.processor = LogitsProcessor(
                    sequence.request, sequence.tokens, self._vocab_size, self._grammars
                )
            self._waiting.remove(sequence)
            self._running.append(sequence)
            return True
        return False

    def _start(self, sequence: Sequence, hit: Snapshot) -> bool:
        """Allocates a sequence's blocks, starting from `hit`. Returns False if there is no room.

        It takes the pages of all its tokens at once, so that a prompt is never given up halfway for a later one.
        """
        blocks = self.blocks
        whole = hit.pages[: hit.length // self._shape.page_tokens]
        blocks.share(hit.blocks)  # making room may evict it
        pages = self._shape.pages(len(sequence.tokens))
        if has_room := self._make_room(self._states + pages - len(whole), hit):
            blocks.share(whole)
            sequence.pages = [*whole, *map(blocks.copy_of, hit.pages[len(whole) :])]
            sequence.pages += [blocks.take() for _ in range(pages - len(sequence.pages))]
            if self._states:
                first = blocks.copy_of(*hit.states) if hit.states else blocks.zeros()
                sequence.states = [first, *(blocks.take() for _ in range(self._states - 1))]
            sequence.done = hit.length
            sequence.routes = list(hit.routes)
            if not sequence.answered:
                sequence.cached_tokens = hit.length
        blocks.release(hit.blocks)
        return has_room

    def _mark(self, sequence: Sequence, key: bytes) -> None:
        """Chooses where a sequence leaves snapshots.

        One is before its last token, for other samples of the prompt. One is where it parts from earlier prompts.
        """
        if not self._settings.prefix_cache:
            return
        shared = self._cache.common_tokens(key)
        lengths = [len(sequence.tokens) - 1]
        if shared - sequence.done >= _LEAST_SHARED_TOKENS:
            lengths.append(shared)
        sequence.marks = {length: key_of(sequence.tokens[:length]) for length in lengths if length > sequence.done}

    def _snapshot(self, sequence: Sequence, states: list[int]) -> Snapshot:
        pages = sequence.pages[: self._shape.pages(sequence.done)]
        return Snapshot(sequence.done, states, pages, tuple(sequence.routes))

    def _retire(self, sequence: Sequence) -> None:
        """Stops running a sequence. Its blocks stay as a snapshot, for the next turn or for its own return."""
        if self._settings.prefix_cache and sequence.done and sequence.ending != "not finite":
            self._cache.add(key_of(sequence.tokens[: sequence.done]), self._snapshot(sequence, sequence.states[:1]))
        self.blocks.release(sequence.states + sequence.pages)
        sequence.states = []
        sequence.pages = []
        sequence.marks = {}
        sequence.draft = None
        self._running.remove(sequence)

    def _end(self, sequence: Sequence, ending: Ending, launched: list[tuple[Sequence, Piece]]) -> None:
        """Retires a sequence whose answer has ended. If the `launched` pass has it, that waits for its results."""
        sequence.ending = sequence.ending or ending
        if not any(each is sequence for each, _ in launched):
            self._retire(sequence)

    def take(self, results: list[Result]) -> list[Update]:
        """Applies the results of the planned pass, and returns what the requests have gained."""
        updates = [self._advance(*planned, result) for planned, result in zip(self._planned, results, strict=True)]
        self._planned, self._ahead = self._ahead, []
        return [update for update in updates if update]

    def _advance(self, sequence: Sequence, piece: Piece, result: Result) -> Update | None:
        """Moves one sequence past its piece: accepts its tokens, checks its draft, and retires it if it has ended."""
        request = sequence.request
        is_first = not sequence.answered
        known = len(sequence.tokens)
        if request.scores_prompt and is_first:
            sequence.scored |= result.tokens
        update = Update(sequence.number, cached_tokens=sequence.cached_tokens)
        sequence.done = min(piece.start + len(piece.tokens), known)
        self.counts["computed_tokens"] += len(piece.tokens)
        if sequence.done == known and not sequence.ending:
            update.ending = self._extend(sequence, result.tokens[known], update)
            if sequence.draft is not None and not update.ending:
                self.counts["drafts"] += 1
                # After a rejection the first block still has the state before the draft, whose latent is overwritten.
                if sequence.draft == sequence.tokens[-1]:
                    self.counts["accepted_drafts"] += 1
                    sequence.done = known + 1
                    sequence.states.reverse()
                    update.ending = self._extend(sequence, result.tokens[known + 1], update)
            sequence.draft = result.drafts.get(len(sequence.tokens))
        if result.routes is not None:
            sequence.routes.append(result.routes[: sequence.done - piece.start])
        if sequence.ending:
            self._retire(sequence)
            return None
        if key := sequence.marks.pop(sequence.done, None):
            self._leave_snapshot(sequence, key)
        if not (update.tokens or update.ending):
            return None
        if request.scores_prompt and is_first:
            update.prompt = [sequence.scored[position] for position in range(1, known)]
        if update.ending:
            if sequence.routes:
                sequence.routes = [np.concatenate(sequence.routes)]
                update.routes = sequence.routes[0][request.routes_from : len(sequence.tokens) - 1].copy()
            self._end(sequence, update.ending, self._ahead)
        return update

    def _extend(self, sequence: Sequence, token: Token, update: Update) -> Ending | None:
        """Appends a drawn token, and returns why the answer ends with it, if it does."""
        if math.isnan(token.log_prob):
            return "not finite"
        if token.id == NO_TOKEN:
            return "grammar failed"
        if sequence.request.max_tokens:
            sequence.tokens.append(token.id)
            update.tokens.append(token)
            if token.id in sequence.request.stop_tokens:
                return "stop"
        return "length" if sequence.answered >= sequence.request.max_tokens else None

    def _leave_snapshot(self, sequence: Sequence, key: bytes) -> None:
        if key not in self._cache and self._make_room(len(sequence.states[:1])):
            states = list(map(self.blocks.copy_of, sequence.states[:1]))
            self._cache.add(key, self._snapshot(sequence, states))
            self.blocks.release(states)

"""The first rank runs the harness, and all ranks score the requests that it makes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch.distributed as dist

from k3mega.config.schema import EngineConfig, EvalConfig
from k3mega.evaluate.continuations import Continuation, score
from k3mega.evaluate.harness.generation import answer_questions
from k3mega.evaluate.harness.questions import Question
from k3mega.evaluate.harness.tasks import Tasks
from k3mega.evaluate.log_probs import row_width
from k3mega.hf.forms import CONTEXT
from k3mega.model.rank_model import RankModel
from k3mega.runtime.launch import on_first_rank
from k3mega.utils.console import say
from k3mega.utils.errors import UserError

_TOKENS_IN_A_CPU_PASS = 2048
_TOKENS_IN_A_GPU_PASS = 16_384
_GENERATE = "generate"


def _from_first_rank(message: Any = None) -> Any:
    shared = [message]
    dist.broadcast_object_list(shared)
    return shared[0]


class Harness:
    """Runs the benchmarks of `eval.tasks` on a model. Every rank makes one, and makes the same calls."""

    def __init__(
        self, settings: EvalConfig, load_tokenizer: Callable[[bool], Any], engine: EngineConfig | None = None
    ) -> None:
        self._settings = settings
        self._engine = engine or EngineConfig()
        self._tokenizer: Any = None

        def load() -> None:
            self._tokenizer = load_tokenizer(settings.trust_remote_code)
            self._tasks = Tasks(settings)

        on_first_rank(load)

    def run(
        self, model: RankModel, seq_len: int, made_progress: Callable[[], None] = lambda: None
    ) -> list[dict[str, Any]]:
        """Runs all tasks, and returns a row for each metric of each.

        `seq_len` matters only to a model that was built for rows of that one length.
        """
        is_fixed = model.config.k3_tp_overlap and model.layout.tp > 1
        context = self._settings.task_context or CONTEXT
        if is_fixed and context > seq_len:
            context = seq_len
            say(f"Benchmarks see at most {seq_len:,} tokens, since parallel.tp_overlap fixes the length of a row.")

        def answer(requests: list[Continuation]) -> list[tuple[float, bool]]:
            lengths = [len(each.tokens) - 1 for each in requests]
            layout = model.layout
            tokens = _TOKENS_IN_A_CPU_PASS if model.device.type == "cpu" else _TOKENS_IN_A_GPU_PASS
            wanted = tokens * layout.cp // layout.micro_batch_size
            width = row_width(model, max(*lengths, min(wanted, sum(lengths) // layout.sequence_multiple)))
            log_probs, is_greedy = score(model, requests, seq_len if is_fixed else width, made_progress)
            return list(zip(log_probs.tolist(), is_greedy.tolist(), strict=True))

        def ask_everyone(pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
            requests = [Continuation(np.array(before + after, np.int32), len(after)) for before, after in pairs]
            if (largest := max((each.tokens.max() for each in requests), default=0)) >= model.architecture.vocab_size:
                raise UserError(
                    f"eval.tasks: Their text has token id {largest}, which is outside the model's vocabulary."
                )
            return answer(_from_first_rank(requests)) if requests else []

        def generate(questions: list[Question]) -> list[str]:
            if not dist.get_rank():
                _from_first_rank(_GENERATE)
            return answer_questions(model, self._engine, questions, self._tokenizer, made_progress)

        def lead() -> list[dict[str, Any]]:
            try:
                rows = self._tasks.evaluate(self._tokenizer, context, ask_everyone, generate)
            except UserError:
                _from_first_rank(None)
                raise
            _from_first_rank(None)
            return rows

        while dist.get_rank() and (requests := _from_first_rank()):
            if requests != _GENERATE:
                answer(requests)
                continue
            with suppress(UserError):  # the first rank reports it
                generate([])
        return on_first_rank(lead)

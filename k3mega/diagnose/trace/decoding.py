"""The engine's passes on a traced rank: prompts beside answers, answers alone, answers with drafts, and none."""

from k3mega.engine.runner import Runner
from k3mega.model.cached.passes import CachedPass, Piece
from k3mega.model.cached.store import BlockShape, Store
from k3mega.model.rank_model import RankModel

_BLOCKS, _PROMPT, _CONTEXT = 8, 700, 5000


def decode_each_kind(model: RankModel) -> None:
    shape = BlockShape(model.architecture, model.layout.tp, model.backend.dtype)
    store = Store(shape, [layer for stage in model.stages for layer in stage.layer_numbers], _BLOCKS, model.device)
    runner, pages = Runner(model, store, 1, False, False, False), [2] * shape.pages(_CONTEXT + _PROMPT)
    prompt, answer = Piece([0] * _PROMPT, _CONTEXT, (3,), pages), Piece([0], _CONTEXT, (4,), pages)
    with model.decoding():
        for pieces in ([prompt, answer], [answer] * 3, [Piece([0, 0], _CONTEXT, (4, 5), pages)], []):
            outputs = runner.backbone(step := CachedPass(store, pieces, runner.multiple))
            if model.stages[-1].mtp_process:
                model.stages[-1].draft(lambda _gain, hidden=outputs[1]: hidden, step.tokens, step)

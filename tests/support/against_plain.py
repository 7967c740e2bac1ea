"""Holds k3mega's loss and gradients, in any layout, to the plain reference's."""

import pickle

import torch.distributed as dist

from k3mega.evaluate.logits import gather_gradients, gather_whole
from tests.support.models import as_batch, on_ranks
from tests.support.oracle import assert_close
from tests.support.plain_k3 import PlainK3
from tests.support.training import RoutingTape

_ANSWERS = {}  # the last one, since the next test often asks the same in another layout


def assert_matches_plain(architecture, rows, slow_decay=False, slack=1, **parallel):
    def run(model):
        weights, batch = gather_whole(model.boxes()), as_batch(model, rows)
        model.prepare_gradients()
        tape = RoutingTape(model, None)
        tape.begin(0, batch)
        targets, mtp_targets = batch.totals.weight, batch.totals.mtp_weight
        sums = model.backward(batch)
        dist.all_reduce(sums)
        loss, mtp_loss = sums.tolist()
        return weights, loss / targets, mtp_loss / mtp_targets, gather_gradients(model), tape.gather()

    weights, loss, mtp_loss, gradients, routing = on_ranks(run, architecture, slow_decay=slow_decay, **parallel)
    choices = {layer: chosen.cpu() for (_, layer), (chosen, _) in routing.items()}
    question = pickle.dumps(
        (
            architecture,
            rows,
            slow_decay,
            parallel.get("backend"),
            parallel.get("dtype"),
            [each.numpy() for each in choices.values()],
        )
    )
    if question not in _ANSWERS:
        _ANSWERS.clear()
        _ANSWERS[question] = _plain_results(architecture, weights, choices, rows)
    expected_loss, expected_mtp_loss, expected = _ANSWERS[question]
    assert abs(loss - expected_loss) <= 2e-5 * slack
    assert abs(mtp_loss - expected_mtp_loss) <= 2e-5 * slack
    assert_close(gradients, expected, 1e-3 * slack)


def _plain_results(architecture, weights, choices, rows):
    plain = PlainK3(architecture, weights, choices)
    loss, mtp_loss = plain.losses([document for row in rows for document in row])
    total = loss + architecture.mtp.loss_weight * mtp_loss
    if architecture.moe.balancing == "aux_loss":
        length = sum(map(len, rows[0]))
        targets = sum(len(document) - 1 for row in rows for document in row)
        total = total + plain.balance_loss(length) * length / targets
    return loss.item(), mtp_loss.item(), plain.gradients(total)

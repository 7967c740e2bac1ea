"""Holds k3mega's loss and gradients, in any layout, to the plain reference's."""

import torch.distributed as dist

from k3mega.evaluate.logits import gather_gradients, gather_whole
from tests.support.models import as_batch, on_ranks
from tests.support.oracle import assert_close
from tests.support.plain_k3 import PlainK3
from tests.support.training import RoutingTape


def assert_matches_plain(architecture, rows, slow_decay=False, slack=1, **parallel):
    def run(model):
        weights, batch = gather_whole(model.boxes()), as_batch(model, rows)
        model.prepare_gradients()
        tape = RoutingTape(model, None)
        tape.begin(0, batch)
        targets, mtp_targets = batch.targets
        sums = model.backward(batch.micro_batches, architecture.mtp.loss_weight * targets / mtp_targets)
        dist.all_reduce(sums)
        loss, mtp_loss = sums.tolist()
        return weights, loss / targets, mtp_loss / mtp_targets, gather_gradients(model), tape.gather()

    weights, loss, mtp_loss, gradients, routing = on_ranks(run, architecture, slow_decay=slow_decay, **parallel)
    plain = PlainK3(architecture, weights, {layer: chosen.cpu() for (_, layer), (chosen, _) in routing.items()})
    expected_loss, expected_mtp_loss = plain.losses([document for row in rows for document in row])
    assert abs(loss - expected_loss) <= 2e-5 * slack
    assert abs(mtp_loss - expected_mtp_loss) <= 2e-5 * slack
    if architecture.moe.balancing == "aux_loss":
        length = sum(map(len, rows[0]))
        targets = sum(len(document) - 1 for row in rows for document in row)
        expected_loss = expected_loss + plain.balance_loss(length) * length / targets
    expected = plain.gradients(expected_loss + architecture.mtp.loss_weight * expected_mtp_loss)
    assert_close(gradients, expected, 1e-3 * slack)

"""Passes that are replayed on CPU, or launched ahead, against those that run one at a time through the modules."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from k3mega.config.schema import EngineConfig
from k3mega.inference import graphs
from k3mega.inference.request import Penalties, Request
from k3mega.inference.scheduler import Scheduler
from k3mega.runtime.backend import Backend
from k3mega_kernels.decode_experts.reference import Matrices
from k3mega_kernels.recording import Recording, reads_values
from tests.support.decoding import (
    answer,
    assert_agrees_with_the_trainer,
    assert_same,
    engine_for,
    ids,
    random_requests,
    scores,
)
from tests.support.models import on_ranks, small_model
from tests.support.plain_lora_qat import lora_qat_of

SIZES = "layers=3 mla_layers=[1] vocab_size=8 mtp.enabled=true moe.latent_size=32 moe.expert_width=32"
MODEL = small_model(*SIZES.split())
LOOKING_AHEAD = Backend(experimental=True)


def counted(monkeypatch, owner, name):
    """Returns a list that gets the result of each call of that method."""
    results, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: results.append(method(*args)) or results[-1])
    return results


@torch.inference_mode()
def test_a_replay_computes_from_the_inputs_new_values_in_memory_that_it_reuses():
    @reads_values
    def rolled(x):
        return x.roll(int(x.argmax()))

    def function():
        y = x
        for _ in range(9):
            y = rolled((y * 2).tanh().view(2, 3).T.contiguous().flatten().add_(0.1))
            seen.append(y.view(6))
        y = y.clone()
        y[1:3] = x.topk(2).values
        return [y, seen[-5]]

    x, seen = torch.randn(6), []
    recording = Recording(function)
    assert all(map(torch.equal, recording.outputs, function()))
    for _ in range(3):
        x.copy_(torch.randn(6))
        recording.replay()
        assert all(map(torch.equal, recording.outputs, function()))
    with pytest.raises(RuntimeError, match="@reads_values"):
        Recording(lambda: [x * x.tolist()[0]])


@torch.inference_mode()
def test_a_replay_skips_only_what_is_constant_or_unread():
    calls = Counter()

    @reads_values
    def doubled(x, name):
        calls[name] += 1
        return 2 * x

    def function():
        doubled(x, "unread").add_(1)
        cache.add_(doubled(x, "cached"))
        return [doubled(weight, "overwritten").add_(x) * doubled(weight[0].exp(), "constant")]

    x, weight, cache = torch.ones(3), torch.randn(3), torch.zeros(3)
    recording = Recording(function, constants=[weight])
    x.fill_(5)
    recording.replay()
    assert calls == {"unread": 1, "constant": 1, "cached": 2, "overwritten": 2}
    assert cache.tolist() == [12] * 3 and torch.equal(recording.outputs[0], function()[0])


@torch.inference_mode()
def test_a_recordings_size_includes_what_it_derived_from_the_weights():
    x, weight = torch.ones(1, 512), torch.ones(512, 512, dtype=torch.bfloat16)
    recording = Recording(lambda: [x @ (weight.float() * 2)], constants=[weight])
    assert 2 * weight.nbytes < recording.nbytes < 3 * weight.nbytes


def test_recordings_keep_to_their_memory_and_are_dropped_with_their_weights(monkeypatch):
    monkeypatch.setattr(graphs, "_PASSES_BEFORE_RECORDING", 0)
    request = Request([1], 3)

    def run(model):
        engine = engine_for(model, prefix_cache=False)
        kept = engine._runner._graphs._by_shapes
        answer(engine, [request] * 2)
        (first,) = kept.values()
        monkeypatch.setattr(graphs, "_BYTES_OF_ALL_RECORDINGS", 1.5 * first.graph.nbytes)
        before = answer(engine, [request])
        assert [len(each.step.tokens) for each in kept.values()] == [1]
        for tensor in model.tensors():
            tensor.data.mul_(1.5)
        model.weights_were_loaded()
        after = answer(engine, [request])
        assert_same(after, answer(engine_for(model, cuda_graphs=False), [request]))
        assert not np.allclose(scores(after), scores(before))

    on_ranks(run, MODEL)


class PaddingAsOnAGpu(graphs.Graphs):
    """Pads each batch as for a CUDA graph, and notes its shapes where a GPU would replay."""

    def __call__(self, step):
        self._by_shapes[len(self._by_shapes)] = step.shapes
        return self._forward(step)


@pytest.mark.slow
@pytest.mark.parametrize("speculate", [False, True])
def test_replicas_that_share_experts_replay_the_same_shapes_in_the_same_passes(monkeypatch, speculate):
    """Or else one would capture a graph, which runs no collective, while the other waits in one."""
    monkeypatch.setattr("k3mega.inference.engine.why_no_graphs", lambda _: None)
    monkeypatch.setattr("k3mega.inference.runner.graphs_for", lambda _, forward: PaddingAsOnAGpu(forward))
    monkeypatch.setattr(PaddingAsOnAGpu, "clear", lambda _: None)
    requests = [Request([1] * 70, 9), Request([2], 2), Request([3, 4], 4), Request([5], 3), Request([6], 3)]

    def run(model):
        engine = engine_for(model, speculate=speculate)
        assert_agrees_with_the_trainer(model, requests, answer(engine, requests))
        every = [None] * model.layout.ranks
        torch.distributed.all_gather_object(every, list(engine._runner._graphs._by_shapes.values()))
        return every

    first, *others = on_ranks(run, MODEL, slow_decay=True, tp=2, dp=2, ep=4)
    assert len(set(first)) > 1 and others == [first] * 3


@pytest.mark.parametrize("speculate", [False, True])
def test_replayed_passes_give_the_same_bits(monkeypatch, speculate):
    requests = [Request([1, 2, 3], 14, seed=1), Request([4] * 40, 34, seed=2)]
    replays = counted(monkeypatch, Recording, "replay")

    def run(model):
        plain = answer(engine_for(model, speculate=speculate, cuda_graphs=False), requests)
        assert not replays
        replayed = answer(engine_for(model, speculate=speculate), requests)
        assert len(replays) > 2 and ids(replayed) == ids(plain) and np.array_equal(scores(replayed), scores(plain))
        assert all(np.array_equal(x.routes, y.routes) for x, y in zip(replayed, plain, strict=True))

    on_ranks(run, MODEL, slow_decay=True)


VARIANTS = {
    "rope": ("kda_per_mla=0 mla_layers=null mla.rope_base=10000 mla.q_rank=null", {}),
    "kimi linear": ("attn_res_block=null kda.gate_lower_bound=null activation.gate_cap=null moe.latent_size=null", {}),
    "full AttnRes and one expert": ("attn_res_block=1 attn_res_full=true moe.top_k=1 moe.balancing=sign_bias", {}),
    "sparse": ("mla.sparse.top_k=4", {}),
    "sparse, in bf16 and with lora": ("mla.sparse.top_k=4", {"dtype": torch.bfloat16, "lora_qat": lora_qat_of(rank=2)}),
    "bf16": ("", {"dtype": torch.bfloat16}),
    "lora": ("", {"lora_qat": lora_qat_of(rank=2)}),
    "qat": ("", {"lora_qat": lora_qat_of(qat=True)}),
    "packed, adapted and rounded": ("", {"lora_qat": lora_qat_of(qat=True, rank=2, pack_experts=True)}),
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_recording_serves_other_requests_of_any_kind_of_model(monkeypatch, variant):
    """The later requests have other blocks, positions and options, and one starts from the prefix cache."""
    monkeypatch.setattr(graphs, "_PASSES_BEFORE_RECORDING", 0)
    overrides, options = VARIANTS[variant]
    first = [Request([1, 2, 3], 2), Request([4, 5], 2)]
    later = [Request([1, 2, 6, 7], 4, seed=1, top_k=3), Request([7] * 9, 4, 0.5, penalties=Penalties(presence=1.0))]
    replays = counted(monkeypatch, Recording, "replay")

    def run(model):
        engines = engine_for(model, cuda_graphs=False), engine_for(model)
        plain, replayed = (answer(each, first) + answer(each, later) for each in engines)
        assert len(replays) > 3 and replayed[2].cached_tokens
        assert ids(replayed) == ids(plain) and np.array_equal(scores(replayed), scores(plain))
        assert all(np.array_equal(x.routes, y.routes) for x, y in zip(replayed, plain, strict=True))

    on_ranks(run, small_model(*SIZES.split(), *overrides.split()), slow_decay=True, **options)


def test_a_token_unpacks_only_the_experts_that_it_chose(monkeypatch):
    unpacked = counted(monkeypatch, Matrices, "of")

    def run(model):
        monkeypatch.setattr("k3mega.model.tuned_experts.Projection.matrices", None)  # it would unpack all
        answer(engine_for(model), [Request([1], 1)])
        assert len(unpacked) == 3 * MODEL.moe.top_k * 2 < 3 * MODEL.moe.experts * 2

    on_ranks(run, MODEL, lora_qat=lora_qat_of(rank=2, pack_experts=True))


def test_launching_ahead_changes_no_answer_and_no_snapshot(monkeypatch):
    stops = {"max_tokens": 20, "temperature": 1, "stop_tokens": frozenset([3])}
    requests = [replace(each, **stops) for each in random_requests(random.Random(2), 8, count=5, longest=20)]
    requests += [Request([5, 6], 30, alternatives=2), Request([7], 2, penalties=Penalties(frequency=1.0))]
    ahead = counted(monkeypatch, Scheduler, "plan_ahead")

    def run(model):
        engine = engine_for(model, max_running=3)
        first = answer(engine, requests)
        turns = [Request(x.prompt + own + [1], 3) for x, own in zip(requests, ids(first), strict=True)]
        return first + answer(engine, turns), sum(map(bool, ahead))

    plain, passes_ahead = on_ranks(run, MODEL, slow_decay=True)
    assert not passes_ahead
    found, passes_ahead = on_ranks(run, MODEL, slow_decay=True, backend=LOOKING_AHEAD)
    assert_same(found, plain)
    assert passes_ahead > 20 and {each.ending for each in found} == {"stop", "length"}
    assert all(np.array_equal(np.sort(x.routes), np.sort(y.routes)) for x, y in zip(found, plain, strict=True))
    # A pass that ran past a stop token has cached that token too.
    assert {x.cached_tokens - y.cached_tokens for x, y in zip(found, plain, strict=True)} == {0, 1}


def test_a_pass_that_was_launched_ahead_survives_an_abort_and_is_dropped_with_its_weights():
    request = Request([1, 2], 9)

    def run(model):
        engine = engine_for(model, blocks=12, prefix_cache=False)

        def steps(count):
            return [token for _ in range(count) for update in engine.step() for token in update.tokens]

        def interrupted():
            number = engine.submit(Request([4], 50))
            steps(3)
            assert engine.scheduler.has_planned_ahead
            engine.abort(number)
            engine.submit(request)
            early = steps(5)
            assert engine.scheduler.has_planned_ahead
            model.stages[0].output_layer.weight.data.neg_()
            model.weights_were_loaded()
            return early, steps(12)

        early, late = engine.lead(interrupted)
        assert engine.scheduler.blocks.free == engine.scheduler.blocks.total
        (expected,) = answer(engine, [Request(request.prompt + [token.id for token in early], 9 - len(early))])
        assert early and np.allclose(np.array([x[:2] for x in late]), [x[:2] for x in expected.tokens], atol=1e-4)

    on_ranks(run, MODEL, backend=LOOKING_AHEAD)


def test_a_narrow_model_reads_more_of_a_prompt_in_a_pass_on_a_gpu():
    default = EngineConfig().tokens_in_a_pass
    assert [default(width, True) for width in (64, 512, 1024, 2304, 7168)] == [32768, 32768, 16384, 4096, 2048]
    assert default(512, False) == 2048 and EngineConfig(step_tokens=9).tokens_in_a_pass(512, True) == 9

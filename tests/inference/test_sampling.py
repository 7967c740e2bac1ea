"""Drawing tokens, and showing them as text."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from k3mega.chat.streaming import UntilStop
from k3mega.data.tokenizer import ByteTokenizer
from k3mega.inference import sampling
from k3mega.inference.logits_processor import LogitsProcessor
from k3mega.inference.replies import Reply
from k3mega.inference.request import Penalties, Request, Token, Update
from k3mega.inference.sampling import Draw
from k3mega_kernels.sampling import eager, reference

LOGITS, COUNT = torch.tensor([0.1, 0.25, 0.15, 0.5]).log(), 20_000  # the last token is the head's padding


def draw(logits, draws, vocab_size):
    return sampling.draw(logits, draws, vocab_size).tokens()


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.2, 0.5, 0.3]),
        (1, 0.7, [0, 0.625, 0.375]),
        (1, 1e-60, [0, 1, 0]),
        (0.5, 1, [4 / 38, 25 / 38, 9 / 38]),
        (0, 1, [0, 1, 0]),
        (1e-300, 1, [0, 1, 0]),
        (1e300, 1, [1 / 3] * 3),
    ],
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_are_drawn_as_asked(temperature, top_p, expected, varied):
    places = [(number, 5) if varied == "seed" else (5, number) for number in range(COUNT)]
    draws = [Draw(Request([0], 1, temperature, top_p, seed), position) for seed, position in places]
    tokens = draw(LOGITS.expand(COUNT, -1), draws, vocab_size=3)
    counts = Counter(token.id for token in tokens)
    assert [counts[token] / COUNT for token in range(3)] == pytest.approx(expected, rel=0.06)
    if temperature in (0, 0.5, 1):
        assert tokens[0].log_prob == pytest.approx((LOGITS / (temperature or 1)).log_softmax(0)[tokens[0].id].item())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"top_k": 2}, [0, 0.625, 0.375]),
        ({"top_k": 99}, [0.2, 0.5, 0.3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0]),
        ({"min_p": 0.5}, [0, 0.625, 0.375]),
        ({"min_p": 0.5, "temperature": 0.5}, [0, 1, 0]),
    ],
)
def test_truncation_applies_only_to_the_request_that_asks(options, expected):
    draws = [Draw(Request([0], 1, seed=seed, **own), 5) for seed in range(4000) for own in (options, {})]
    ids = [token.id for token in draw(LOGITS.expand(len(draws), -1), draws, 3)]
    assert [ids[::2].count(token) / 4000 for token in range(3)] == pytest.approx(expected, rel=0.1)
    assert ids[1::2] == [token.id for token in draw(LOGITS.expand(4000, -1), draws[1::2], 3)]


def test_the_cpus_sampler_equals_the_reference_and_makes_noise_only_for_a_few_drawn_rows_at_a_time(monkeypatch):
    vocab_size, noisy_rows = 1000, []
    logits = 3 * torch.randn(40, vocab_size + 8, generator=torch.Generator().manual_seed(0))
    scores = logits[:, :vocab_size].masked_fill(torch.arange(vocab_size) % 3 == 0, -torch.inf)
    temperatures, given = np.array([0, 0.5, 1, 2, 1] * 8, np.float32), np.array([-1, -1, -1, -1, 6] * 8)
    rows = reference.Rows(temperatures, reference.hashed(np.arange(40)), given)

    def counted(streams, size):
        noisy_rows.append(len(streams))
        return reference.log_exponentials(streams, size)

    monkeypatch.setattr(eager, "log_exponentials", counted)
    monkeypatch.setattr(eager, "_VALUES_FOR_A_THREAD", 10 * vocab_size)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert all(map(torch.equal, eager.sample(logits, scores, rows), reference.sample(logits, scores, rows)))
    assert noisy_rows == [10, 10, 4]


def test_top_p_sorts_as_pytorch_does_with_ties_in_the_order_of_their_ids():
    scores = torch.randn(3, 500, generator=torch.Generator().manual_seed(0)).mul(40).round()
    probabilities = scores.softmax(1)  # with many ties, and many zeros
    expected = probabilities.sort(descending=True, stable=True)
    assert all(map(torch.equal, sampling._likeliest_first(probabilities), expected))


def test_penalties_follow_openais_and_transformers_formulas():
    from transformers import RepetitionPenaltyLogitsProcessor

    generator, prompt = torch.Generator().manual_seed(0), [0, 1]
    request = Request(prompt, 40, 0, penalties=Penalties(0.1, 0.4, 1.7, logit_bias=((2, 0.5), (3, -1.0))))
    tokens = list(prompt)
    processor = LogitsProcessor(request, tokens, 30, None)
    for _ in range(40):
        logits, draft = torch.randn(1, 30, generator=generator), len(tokens) % 7
        (found,) = draw(logits, [Draw(request, 0, processor=processor, speculative=(draft,))], 30)
        counts = torch.tensor([*tokens[2:], draft]).bincount(minlength=30)
        expected = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([[*tokens, draft]]), logits)[0]
        expected = expected - 0.1 * counts - 0.4 * (counts > 0) + torch.tensor([0, 0, 0.5, -1] + [0] * 26)
        assert found.id == expected.argmax()
        assert found.log_prob == pytest.approx(logits.log_softmax(1)[0, found.id].item())
        tokens.append(found.id)


def test_neighbouring_seeds_and_positions_draw_independently():
    draws = [Draw(Request([0], 1, seed=seed), position) for seed in range(100) for position in range(100)]
    grid = torch.tensor([token.id for token in draw(torch.zeros(len(draws), 2), draws, 2)]).view(100, 100)
    for first, second in ((grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]), (grid[1:, :-1], grid[:-1, 1:])):
        assert (first == second).float().mean() == pytest.approx(0.5, abs=0.02)


def test_text_streams_in_whole_characters():
    reply, ids = Reply(Request(list("你好你好".encode()), 7), ByteTokenizer().decode), [*"é你!".encode(), 0xE4]
    updates = [Update(0, [Token(x, 0)], ending="length" if x == 0xE4 and n > 2 else None) for n, x in enumerate(ids)]
    pieces = ["".join(delta.text for delta in reply.add(update)) for update in updates]
    assert pieces == ["", "é", "", "", "你", "!", "\N{REPLACEMENT CHARACTER}"]


@pytest.mark.parametrize("seed", range(3))
def test_stop_strings_cut_alike_however_the_text_arrives(seed):
    rng = random.Random(seed)
    for _ in range(200):
        text, *stops = ("".join(rng.choices("ab", k=size)) for size in (12, rng.randint(2, 6), rng.randint(2, 6)))
        end = next((n for n in range(13) if text[:n].endswith(tuple(stops))), None)
        expected = text if end is None else text[: end - max(len(x) for x in stops if text[:end].endswith(x))]
        until, size = UntilStop(stops), rng.randint(1, 12)
        assert "".join(until.add(text[n : n + size]) for n in range(0, 12, size)) + until.flush() == expected

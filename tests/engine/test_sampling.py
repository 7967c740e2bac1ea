"""Drawing tokens, and showing them as text."""

import random
from collections import Counter

import pytest
import torch

from k3mega.chat.streaming import UntilStop
from k3mega.data.tokenizer import ByteTokenizer
from k3mega.engine.replies import Reply
from k3mega.engine.request import Request, Token, Update
from k3mega.engine.sampling import Draw, draw

LOGITS, COUNT = torch.tensor([0.1, 0.25, 0.15, 0.5]).log(), 20_000  # the last word is the head's padding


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
    tokens = draw(LOGITS.expand(COUNT, -1), draws, words=3)
    counts = Counter(token.id for token in tokens)
    assert [counts[word] / COUNT for word in range(3)] == pytest.approx(expected, rel=0.06)
    if temperature in (0, 0.5, 1):
        assert tokens[0].log_prob == pytest.approx((LOGITS / (temperature or 1)).log_softmax(0)[tokens[0].id].item())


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

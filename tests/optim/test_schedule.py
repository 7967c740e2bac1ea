import pytest

from k3mega.config.schema import OptimConfig
from k3mega.optim.schedule import scheduled_rate


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "cosine"}, {50: 1.0, 100: 2.0, 325: 1.736396, 550: 1.1, 1000: 0.2, 1200: 0.2}),
        ({"schedule": "wsd"}, {50: 1.0, 100: 2.0, 550: 2.0, 800: 2.0, 900: 1.1, 1000: 0.2}),
        ({"schedule": "wsd", "warmup": 0, "decay": 0}, {1: 2.0, 1000: 2.0}),
        ({"warmup": 1}, {500: 1.0, 1000: 2.0}),
    ],
)
def test_rate_by_tokens(settings, expected):
    optim = OptimConfig(**{"lr": 2.0, "warmup": 0.1} | settings)
    assert {tokens: scheduled_rate(optim, tokens, 1000) for tokens in expected} == pytest.approx(expected)

import pytest


def seeds(quick, slow, long):
    """`make test` has those below `quick`, CI those below `slow`, and `make test-long` the rest."""
    marks = (
        [[]] * quick + [[pytest.mark.slow]] * (slow - quick) + [[pytest.mark.slow, pytest.mark.long]] * (long - slow)
    )
    return [pytest.param(seed, marks=own) for seed, own in enumerate(marks)]

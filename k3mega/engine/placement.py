"""Chooses each request's replica, so that it meets what the prefix cache has of it."""

import zlib
from collections import Counter, OrderedDict
from collections.abc import Sequence

from k3mega.engine.prefix_cache import key_of

_TOKENS_THAT_NAME_A_KIND, _MOST_IMBALANCE, _REMEMBERED = 64, 4, 1 << 14


class Placement:
    def __init__(self, replicas: int, room: int) -> None:
        """A replica works on `room` requests at once."""
        self._replicas, self._room = replicas, room
        self._known: OrderedDict[tuple[int, int], int] = OrderedDict()  # by length and checksum, the oldest first

    def remember(self, tokens: Sequence[int], replica: int) -> None:
        key = key_of(list(tokens))
        self._known[len(key), zlib.crc32(key)] = replica
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)

    def choose(self, prompt: list[int], loads: Counter[int]) -> int:
        """A conversation stays where it is until that replica is full. Prompts that only begin alike part sooner."""
        idlest = min(range(self._replicas), key=loads.__getitem__)
        if (earlier := self._of_an_earlier_turn(key_of(prompt))) is not None:
            return earlier if loads[earlier] < self._room or loads[idlest] >= self._room else idlest
        usual = zlib.crc32(key_of(prompt[:_TOKENS_THAT_NAME_A_KIND])) % self._replicas
        return usual if loads[usual] - loads[idlest] < _MOST_IMBALANCE else idlest

    def _of_an_earlier_turn(self, key: bytes) -> int | None:
        found, done, checksum = None, 0, 0
        for length in sorted({length for length, _ in self._known if length < len(key)}):
            checksum, done = zlib.crc32(key[done:length], checksum), length
            found = self._known.get((length, checksum), found)
        return found

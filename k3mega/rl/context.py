"""What a model sees of an episode that has outgrown its context. It does not import torch."""

from k3mega.envs.environment import Message

_NOTE = {"role": "user", "content": "[Earlier turns are left out here. What they did still stands.]"}


class Window:
    """The messages before the first reply, and the most recent turns."""

    def __init__(self) -> None:
        self._left_out = 0  # turns

    def of(self, messages: list[Message]) -> list[Message]:
        if not self._left_out:
            return messages
        replies = _replies(messages)
        return [*messages[: replies[0]], _NOTE, *messages[replies[self._left_out] :]]

    def narrow(self, messages: list[Message]) -> bool:
        """Leaves out the older half of the turns. False if only the last is left."""
        more = (len(_replies(messages)) - self._left_out) // 2
        self._left_out += more
        return more > 0


def _replies(messages: list[Message]) -> list[int]:
    return [place for place, message in enumerate(messages) if message["role"] == "assistant"]

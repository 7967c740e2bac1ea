"""A simulated office: chat channels, documents and mail. Its public methods are the agent's tools."""

from dataclasses import dataclass, field
from typing import Any

from k3mega.envs.environment import ToolError

AGENT = "assistant@office.example"


@dataclass
class Office:
    documents: dict[str, str]
    channels: dict[str, list[dict[str, Any]]]
    inbox: list[dict[str, Any]] = field(default_factory=list)
    sent: list[dict[str, Any]] = field(default_factory=list)
    day: int = 1

    @property
    def tools(self) -> list[Any]:
        return [self.read_mail, self.send_mail, self.read_chat, self.post_chat, self.read_document, self.write_document]

    async def read_mail(self) -> list[dict[str, Any]]:
        """Gives today's mail."""
        return [mail for mail in self.inbox if mail["day"] == self.day]

    async def send_mail(self, to: str, text: str) -> str:
        """Sends mail to one address."""
        self.sent.append({"day": self.day, "to": to.strip().lower(), "text": text})
        return "Sent."

    async def read_chat(self, channel: str) -> list[dict[str, Any]]:
        """Gives a channel's messages, the oldest first."""
        return _named(self.channels, channel.removeprefix("#"), "channel")

    async def post_chat(self, channel: str, text: str) -> str:
        """Posts in a channel."""
        (await self.read_chat(channel)).append({"day": self.day, "from": AGENT, "text": text})
        return "Posted."

    async def read_document(self, title: str) -> str:
        """Gives a document's text."""
        return _named(self.documents, title, "document")

    async def write_document(self, title: str, text: str) -> str:
        """Replaces a document's whole text."""
        _named(self.documents, title, "document")
        self.documents[title] = text
        return "Saved."


def _named[T](things: dict[str, T], name: str, kind: str) -> T:
    if name not in things:
        raise ToolError(f"There is no {kind} {name[:60]}. There are: {', '.join(things)}.")
    return things[name]

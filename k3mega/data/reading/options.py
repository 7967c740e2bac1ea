"""How the user asks for files to be read, and how each one then is."""

from dataclasses import dataclass
from typing import Literal

from k3mega.chat.shapes import KEYS

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]
FORMAT_NAMES: dict[Format, str] = {
    "text": "plain text",
    "jsonl": "JSON Lines",
    "json": "JSON",
    "csv": "CSV",
    "tsv": "tab-separated values with no quoting",
    "parquet": "Parquet",
    "arrow": "Arrow",
}


@dataclass(frozen=True)
class ReadOptions:
    field: str = "text"
    skip_bad: bool = False
    split_text: bool = False
    format: Format | None = None
    encoding: str | None = None
    chats: bool = False
    """Whether records are conversations, and so read whole."""
    tasks: bool = False
    """Whether records are an environment's tasks, which are read with every field."""

    @property
    def whole(self) -> bool:
        return self.chats or self.tasks

    @property
    def keys(self) -> frozenset[str]:
        """A record needs one of these."""
        return frozenset(KEYS if self.chats else [self.field])

    @property
    def wanted(self) -> str:
        return "messages" if self.chats else self.field


@dataclass(frozen=True)
class Reading:
    format: Format | None
    """None if the file is left out."""
    compression: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    remark: str | None = None
    """Why it is left out, or why it might have been read otherwise."""

    def __str__(self) -> str:
        if self.format is None:
            return str(self.remark)
        delimiter = f"separated by {self.delimiter!r}" if self.format == "csv" and self.delimiter != "," else None
        details = ", ".join(filter(None, (self.compression, self.encoding and self.encoding.upper(), delimiter)))
        return FORMAT_NAMES[self.format] + f" ({details})" * bool(details)

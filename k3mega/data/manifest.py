"""The record of a prepared folder: what went in, with which tokenizer, and what came out."""

import hashlib
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from k3mega.base.errors import DamagedError, UserError
from k3mega.base.files import read_json, write_atomically
from k3mega.data.reading.options import Format, Reading

FORMAT = 2
"""Format 1 has no `readings`, and told what a file is from its name alone."""
MANIFEST = "k3mega-data.json"
TOKENIZER_FOLDER = "tokenizer"


class TokenizerRecord(BaseModel):
    name: str
    identity: str
    """Equal for tokenizers that give the same ids, whatever their names."""
    vocab_size: int
    end_of_document: int


class InputRecord(BaseModel):
    path: str
    size: int
    modified_ns: int

    @property
    def looks(self) -> tuple[str, int]:
        """What a copy of the file shares with it."""
        return self.path.rpartition("/")[2], self.size


class Request(BaseModel):
    """Everything that decides the output."""

    tokenizer: TokenizerRecord
    inputs: list[InputRecord]
    field: str
    skip_bad: bool
    split_text: bool
    format: Format | None = None
    encoding: str | None = None


class ShardRecord(BaseModel):
    name: str
    """Of its `.bin` and `.idx` files."""
    documents: int
    tokens: int
    largest_id: int
    longest_document: int
    documents_by_length: dict[int, int]
    """How many have a length from this power of two up to the next. The `.idx` has each one's."""
    sha256: str
    """Of the `.bin`."""


class Tally(BaseModel):
    """Of the records of one input file."""

    records: int = 0
    chars: int = 0
    skipped: int = 0
    skipped_chars: int = 0
    first_problem: str | None = None

    def add(self, other: "Tally") -> None:
        for count in ("records", "chars", "skipped", "skipped_chars"):
            setattr(self, count, getattr(self, count) + getattr(other, count))
        self.first_problem = self.first_problem or other.first_problem


class Manifest(BaseModel):
    format: int = FORMAT
    complete: bool = False
    request: Request
    readings: list[Reading] = Field(default_factory=list)
    """One for each input."""
    tallies: dict[int, Tally] = Field(default_factory=dict)
    """By the number of the input. They are kept only with `skip_bad`."""
    shards: list[ShardRecord] = Field(default_factory=list)
    skipped: int = 0
    resume_at: tuple[int, int] = (0, 0)
    """The input file, and the count of its records, that the finished shards reach."""

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(shard.sha256 for shard in self.shards).encode()).hexdigest()[:16]

    @property
    def inputs_read(self) -> list[InputRecord]:
        readings = self.readings or [Reading("text")] * len(self.request.inputs)
        return [file for file, reading in zip(self.request.inputs, readings, strict=True) if reading.format]

    def save(self, folder: Path) -> None:
        write_atomically(folder / MANIFEST, self.model_dump_json(indent=1))


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        content = read_json(path)
        if isinstance(version := content.get("format"), int) and version > FORMAT:
            raise UserError(f"{path} has format {version}, and this k3mega reads up to {FORMAT}. Upgrade k3mega.")
        return Manifest.model_validate(content | {"format": version})
    except (DamagedError, ValidationError):
        raise DamagedError(f"{path} is damaged. Restore it, or run `k3mega prepare` again with --overwrite.") from None


def readable_manifest(folder: Path) -> Manifest | None:
    """For data that can be made again."""
    try:
        return read_manifest(folder)
    except DamagedError:
        return None

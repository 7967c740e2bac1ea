"""The record of a prepared folder: what went in, with which tokenizer, and what came out."""

import hashlib
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from k3mega.base.errors import UserError
from k3mega.base.files import read_json, write_atomically

FORMAT = 1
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


class Request(BaseModel):
    """Everything that decides the output."""

    tokenizer: TokenizerRecord
    inputs: list[InputRecord]
    field: str
    skip_bad: bool
    split_text: bool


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


class Manifest(BaseModel):
    format: int = FORMAT
    complete: bool = False
    request: Request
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

    def save(self, folder: Path) -> None:
        write_atomically(folder / MANIFEST, self.model_dump_json(indent=1))


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    content = read_json(path)
    if content.get("format") != FORMAT:
        raise UserError(f"{path} has format {content.get('format')}, and this k3mega reads {FORMAT}. Upgrade k3mega.")
    try:
        return Manifest.model_validate(content)
    except ValidationError:
        raise UserError(f"{path} is damaged. Prepare the data again, in a new folder.") from None

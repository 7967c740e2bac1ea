"""Streams documents out of text, JSON Lines and Parquet files, however they were saved."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from k3mega.base.errors import UserError

MAX_DOCUMENT_CHARS = 64 << 20
SPLIT_TEXT_CHARS = 1 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd")
_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LEADING_BLANK_LINES = re.compile(r"\A(?:[ \t]*\n)+")


@dataclass(frozen=True)
class ReadOptions:
    field: str = "text"
    skip_bad: bool = False
    split_text: bool = False


class Record(NamedTuple):
    """Not yet parsed, so that workers can share that work."""

    kind: Literal["text", "json", "row"]
    number: int
    """The line or row where it starts, from 1."""
    content: Any


class BadRecordError(UserError):
    def __init__(self, path: Path, kind: str, number: int, problem: str) -> None:
        super().__init__(path, kind, number, problem)

    def __str__(self) -> str:
        path, kind, number, problem = self.args
        place = f"{path}, {'row' if kind == 'row' else 'line'} {number}"
        return f"{place}: {problem}. Mend it, or leave such records out with `k3mega prepare --skip-bad`."


def read_records(path: Path, options: ReadOptions) -> Iterator[tuple[Record, int]]:
    """Each record, with how many bytes of the file have been read so far."""
    name = path.name.lower()
    suffix = Path(Path(name).stem if name.endswith(_COMPRESSED_SUFFIXES) else name).suffix
    try:
        with path.open("rb") as raw:
            if suffix == ".parquet":
                yield from _rows(raw, path, options.field)
                return
            size, text = path.stat().st_size, _decoded(_decompressed(raw))
            records = _lines(text, path) if suffix in _JSON_SUFFIXES else _whole(text, path, options.split_text)
            yield from ((record, size if raw.closed else raw.tell()) for record in records)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}. Restore the file, or leave it out.") from None


def parse(record: Record, path: Path, field: str) -> str:
    """The record's text, which may be empty."""
    kind, number, content = record

    def bad(problem: str, lines_in: int = 0) -> BadRecordError:
        return BadRecordError(path, kind, number + lines_in, problem)

    if kind != "row" and (found := _NOT_TEXT.search(content)):
        problem = "this is binary data, not text" if found[0] == "\0" else "this is neither UTF-8 nor UTF-16"
        raise bad(problem, content.count("\n", 0, found.start()))
    if kind == "text":
        return content
    if kind == "json":
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise bad(f"this is not one JSON object on one line ({getattr(error, 'msg', error)})") from None
        if not isinstance(fields, dict):
            raise bad("this is JSON, but not an object")
        if field not in fields:
            raise bad(f"there is no field '{field}'; --field can name one of {', '.join(list(fields)[:8])}")
        content = fields[field]
    if not isinstance(content, str):
        raise bad(f"the field '{field}' holds {'null' if content is None else type(content).__name__}, not text")
    if _SURROGATE.search(content):
        raise bad(f"the field '{field}' holds half of a surrogate pair")
    return content


def _decompressed(raw: BinaryIO) -> io.BufferedReader:
    magic = raw.read(4)
    raw.seek(0)
    stream: Any = raw
    if magic.startswith(_GZIP_MAGIC):
        stream = gzip.GzipFile(fileobj=raw)
    elif magic == _ZSTD_MAGIC:
        import pyarrow

        stream = pyarrow.CompressedInputStream(raw, "zstd")
    return io.BufferedReader(stream)


def _decoded(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Line ends become \\n. Bytes that do not decode become surrogates, which `parse` reports by line."""
    head = stream.peek(256)[:256]
    encoding = "utf-8-sig"
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in head:
        # With no mark, mostly-ASCII UTF-16 shows as zeros in every other byte.
        for name, letters, zeros in (
            ("utf-16-le", head[0::2], head[1::2]),
            ("utf-16-be", head[1::2], head[0::2]),
        ):
            if 0 not in letters and zeros.count(0) > len(zeros) / 2:
                encoding = name
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "surrogatepass")


def _too_large(place: str, fix: str) -> UserError:
    return UserError(f"{place} is over the limit of {MAX_DOCUMENT_CHARS:,} characters for one document. {fix}")


def _whole(text: io.TextIOWrapper, path: Path, split: bool) -> Iterator[Record]:
    """A text file is one document. It loses blank lines at both ends, and ends with one newline."""
    line = 1
    while content := text.read(SPLIT_TEXT_CHARS if split else MAX_DOCUMENT_CHARS + 1):
        if split:
            content += text.readline(SPLIT_TEXT_CHARS)
        elif len(content) > MAX_DOCUMENT_CHARS:
            raise _too_large(str(path), "`k3mega prepare --split-text` reads it as many documents.")
        body = _LEADING_BLANK_LINES.sub("", content)
        first = line + content.count("\n", 0, len(content) - len(body))
        last_line_end = body.find("\n", len(body.rstrip()))
        if body.strip():
            yield Record("text", first, body + "\n" if last_line_end < 0 else body[: last_line_end + 1])
        line += content.count("\n")


def _lines(text: io.TextIOWrapper, path: Path) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARS + 1), ""), 1):
        if len(line) > MAX_DOCUMENT_CHARS:
            raise _too_large(f"{path}, line {number}", "Split that record.")
        # Files joined end to end keep a byte-order mark at each joint.
        if line := line.lstrip("\ufeff").strip():
            yield Record("json", number, line)


def _rows(raw: BinaryIO, path: Path, field: str) -> Iterator[tuple[Record, int]]:
    from pyarrow import parquet

    table = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    if field not in table.schema_arrow.names:
        raise UserError(
            f"{path} has no column '{field}'. --field can name one of {', '.join(table.schema_arrow.names)}."
        )
    size, rows = path.stat().st_size, table.metadata.num_rows
    batches = table.iter_batches(batch_size=256, columns=[field], use_threads=False)
    for number, value in enumerate((value for batch in batches for value in batch.column(0).to_pylist()), 1):
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if isinstance(value, str) and len(value) > MAX_DOCUMENT_CHARS:
            raise _too_large(f"{path}, row {number}", "Split that record.")
        yield Record("row", number, value), size * number // rows

"""Streams the records of a file, and takes the text out of each."""

import csv
import io
import itertools
import json
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from k3mega.data.reading.inputs import InputFile
from k3mega.data.reading.options import Reading, ReadOptions
from k3mega.data.reading.streams import decoded, decompressed
from k3mega.utils.errors import UserError, first_line

MAX_DOCUMENT_CHARS = 64 << 20
MAX_BLANK_LINES = 1 << 20
SPLIT_TEXT_CHARS = 1 << 20
_SAMPLE_CHARS = 4096
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_CONTROL = re.compile("[\0-\x07\x0e-\x1a\x1c-\x1f]")  # not white space, and not what a terminal's log has
_SURROGATE = re.compile("[\ud800-\udfff]")
_BLANK = re.compile(r"[\s\ufeff,;|]*+")  # a row of empty cells too
_UNMARKED = "or UTF-16 or UTF-32 with no byte-order mark"
_NAME_THE_ENCODING = "If it is text, save it as UTF-8. Or name its encoding with `k3mega prepare --encoding`"


class Record(NamedTuple):
    """One record of a file. It is not yet parsed, so that workers can share that work."""

    kind: Literal["text", "json", "cell", "item", "row"]
    """A whole text, a line of JSON, a cell of CSV, an item of a JSON array, or a value in a binary table."""
    number: int
    """The line where it starts, or for the last two kinds its place, from 1."""
    content: Any
    problem: str | None = None

    @property
    def size(self) -> int:
        if isinstance(self.content, dict):
            return len(str(self.content))
        return len(self.content) + 1 if isinstance(self.content, str) else 1

    @property
    def place(self) -> str:
        return f"{self.kind if self.kind in ('row', 'item') else 'line'} {self.number}"


class BadRecordError(UserError):
    def __init__(self, file: str, kind: str, number: int, problem: str) -> None:
        super().__init__(file, kind, number, problem)

    @property
    def cause(self) -> str:
        _, kind, number, problem = self.args
        return f"{Record(kind, number, None).place}: {problem}"

    def __str__(self) -> str:
        return f"{self.args[0]}, {self.cause}. Mend it, or leave such records out with `k3mega prepare --skip-bad`."


@contextmanager
def read_errors(file: InputFile) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each decompressor, table reader and store has errors of its own
        cause = first_line(error).rstrip(".")
        raise UserError(f"{file} cannot be read: {cause}. Restore the file, or leave it out.") from None


def read_records(file: InputFile, reading: Reading, options: ReadOptions) -> Iterator[tuple[Record, int]]:
    """Yields each record, with how many bytes of the file have been read so far."""
    with read_errors(file), file.open() as raw:
        if reading.format in ("parquet", "arrow") and not reading.compression:
            yield from _rows(raw, file, reading, options)
            return
        stream = decompressed(raw)[0]
        if reading.format in ("parquet", "arrow"):  # their readers seek
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield from _rows(copy, file, reading, options)
            return
        text = decoded(stream, str(reading.encoding))
        match reading.format:
            case "text":
                records = _whole(text, file, options.split_text)
            case "jsonl":
                records = _json_lines(text, file)
            case "json":
                records = _json_items(text, file, options)
            case _:
                records = _cells(text, file, reading, options)
        yield from ((record, file.size if raw.closed else raw.tell()) for record in records)


def problem_with_text(text: str, encoding: str) -> tuple[str, int] | None:
    """Says why a text cannot be real text, and after how many line ends that shows. Returns None if it can."""
    if found := _NOT_TEXT.search(text):
        problem = f"this is binary data, {_UNMARKED}" if found[0] == "\0" else f"this is not valid {encoding.upper()}"
        return f"{problem}. {_NAME_THE_ENCODING}", text.count("\n", 0, found.start())
    if 3 * len(_CONTROL.findall(text, 0, _SAMPLE_CHARS)) > min(len(text), _SAMPLE_CHARS):
        return f"this is mostly control characters, {_UNMARKED}. {_NAME_THE_ENCODING}", 0
    return None


def _decoded(record: Record, file: str, encoding: str | None) -> Any:
    kind, number, content, problem = record

    def bad(problem: str, lines_in: int = 0) -> BadRecordError:
        return BadRecordError(file, kind, number + lines_in, problem)

    if problem:
        raise bad(problem)
    is_raw = kind in ("text", "json", "cell") and isinstance(content, str)
    if is_raw and (found := problem_with_text(content, str(encoding))):
        raise bad(*found)
    try:
        return json.loads(content) if kind == "json" else content
    except (ValueError, RecursionError) as error:
        raise bad(f"this is not one JSON object on one line ({getattr(error, 'msg', error)})") from None


def fields_of(record: Record, file: str, encoding: str | None, options: ReadOptions) -> dict[str, Any]:
    """Returns the columns of a record that was read whole. Those that `options` reads become plain JSON data."""
    bad = partial(BadRecordError, file, record.kind, record.number)
    if not isinstance(fields := _decoded(record, file, encoding), dict):
        raise bad(f"this is not an object with `{options.wanted}`")
    try:
        return fields | _as_json({key: x for key, x in fields.items() if options.reads(key)})
    except RecursionError:
        raise bad("it is nested too deeply") from None
    except ValueError as error:
        raise bad(str(error)) from None


def _as_json(value: Any) -> Any:
    if isinstance(value, str) and value.isascii():  # most values, which need no search for surrogates
        return value
    if isinstance(value, dict):
        return {_as_json(str(key)): _as_json(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str) and _SURROGATE.search(value):
        raise ValueError(f"it holds text that is not valid Unicode. {_NAME_THE_ENCODING}")
    if isinstance(value, float | Decimal):
        return None if math.isnan(value) else float(value)  # pandas writes NaN for what is missing
    return value if isinstance(value, str | int | None) else str(value)


def parse(record: Record, file: str, encoding: str | None, field: str) -> str:
    """Returns the record's text, which may be empty."""
    content = _decoded(record, file, encoding)
    bad = partial(BadRecordError, file, record.kind, record.number)
    if record.kind in ("text", "cell"):
        return content
    if record.kind == "json":
        content, problem = _field_of(content, field)
        if problem:
            raise bad(problem)
    if not isinstance(content, str):
        raise bad(f"the field '{field}' holds {'null' if content is None else type(content).__name__}, not text")
    if _SURROGATE.search(content):
        raise bad(f"the field '{field}' holds half of a surrogate pair")
    return content


def _field_of(fields: Any, field: str) -> tuple[Any, str | None]:
    """Returns a field's value and None, or else None and the problem."""
    if not isinstance(fields, dict):
        return None, "this is JSON, but not an object"
    if field not in fields:
        return None, f"there is no field '{field}'; --field can name one of {', '.join(list(fields)[:8])}"
    return fields[field], None


def _too_large(place: str, fix: str) -> UserError:
    return UserError(f"{place} is over the limit of {MAX_DOCUMENT_CHARS:,} characters for one document. {fix}")


def _too_blank(place: str) -> UserError:
    return UserError(
        f"{place} has a blank stretch over the limit of {MAX_BLANK_LINES:,} lines or {MAX_DOCUMENT_CHARS:,} "
        "characters. Leave the file out."
    )


def _pieces(read: Callable[[], str], file: InputFile) -> Iterator[str]:
    blank_chars = 0
    for piece in iter(read, ""):
        blank_chars = blank_chars + len(piece) if piece.isspace() else 0
        if blank_chars > MAX_DOCUMENT_CHARS:
            raise _too_blank(str(file))
        yield piece


def _whole(text: io.TextIOWrapper, file: InputFile, split: bool) -> Iterator[Record]:
    """Reads a text file as one document, without blank lines at its ends and with one last newline."""
    line = 1
    for content in _pieces(lambda: text.read(SPLIT_TEXT_CHARS if split else MAX_DOCUMENT_CHARS + 1), file):
        if split:
            content += text.readline(SPLIT_TEXT_CHARS)
        elif len(content) > MAX_DOCUMENT_CHARS:
            raise _too_large(str(file), "`k3mega prepare --split-text` reads it as many documents.")
        body = content[content.rfind("\n", 0, len(content) - len(content.lstrip(" \t\n"))) + 1 :]
        first = line + content.count("\n", 0, len(content) - len(body))
        last_line_end = body.find("\n", len(body.rstrip()))
        if body.strip():
            yield Record("text", first, body + "\n" if last_line_end < 0 else body[: last_line_end + 1])
        line += content.count("\n")


def _within_the_limit(value: Any, place: str) -> Any:
    if Record("item", 0, value).size > 1 + MAX_DOCUMENT_CHARS:
        raise _too_large(place, "Split that record.")
    return value


def _lines(text: io.TextIOWrapper, file: InputFile) -> Iterator[str]:
    blank_lines = blank_chars = 0
    for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARS + 1), ""), 1):
        blank_lines, blank_chars = (blank_lines + 1, blank_chars + len(line)) if _BLANK.fullmatch(line) else (0, 0)
        if blank_lines > MAX_BLANK_LINES or blank_chars > MAX_DOCUMENT_CHARS:
            raise _too_blank(f"{file}, before line {number:,},")
        if len(line) > MAX_DOCUMENT_CHARS:
            raise _too_large(f"{file}, line {number}", "Split that record.")
        yield line


def _json_lines(text: io.TextIOWrapper, file: InputFile) -> Iterator[Record]:
    for number, line in enumerate(_lines(text, file), 1):
        # Files joined end to end keep a byte-order mark at each joint.
        if line := line.lstrip("\ufeff").strip():
            yield Record("json", number, line)


def _json_items(text: io.TextIOWrapper, file: InputFile, options: ReadOptions) -> Iterator[Record]:
    """Yields the items of a JSON array, or objects that each take several lines."""
    import ijson

    # A first piece of its own shows which, and the parser then takes UTF-8.
    start = text.read(_SAMPLE_CHARS)
    pieces = (piece.encode() for source in ([start], _pieces(lambda: text.read(1 << 16), file)) for piece in source)
    prefix = "item" if start.lstrip().startswith("[") else ""
    for number, item in enumerate(ijson.items(ijson.from_iter(pieces), prefix, multiple_values=True), 1):
        value, problem = (item, None) if isinstance(item, str) or options.whole else _field_of(item, options.field)
        yield Record("item", number, _within_the_limit(value, f"{file}, item {number}"), problem)


def _holds_rows(row: list[str]) -> bool:
    """Whether a row of tab-separated values looks like several rows that a stray quote has joined."""
    lines = "\t".join(row).split("\n")
    return len(row) > 1 and len(lines) > 2 and all(x.count("\t") == len(row) - 1 and x[0] != "\t" for x in lines)


def _cells(text: io.TextIOWrapper, file: InputFile, reading: Reading, options: ReadOptions) -> Iterator[Record]:
    """Yields the rows of a CSV or TSV file."""
    csv.field_size_limit(MAX_DOCUMENT_CHARS)
    quoting: Any = csv.QUOTE_NONE if reading.format == "tsv" else csv.QUOTE_MINIMAL
    lines = _lines(text, file)
    delimiter = str(reading.delimiter)
    first = next(lines, "")
    # A header such as `prompt, answer` shows that the space belongs to the separator. Otherwise it is text.
    is_spaced = (
        options.whole and not options.keeps_spaces and 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    )
    rows = csv.reader(
        itertools.chain([first], lines), delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
    header: list[str] = []
    line = 1
    try:
        for row in rows:
            names = [cell.strip("\ufeff \t") for cell in row]
            if any(names) and not header:
                header = names
                if options.whole and (twice := next((x for x in names if x and names.count(x) > 1), None)):
                    raise UserError(f"{file} has two columns called {twice[:40]}. Rename one.")
            elif any(names) and len(row) != len(header):
                problem = f"this row has {len(row)} cells, and the header {len(header)}"
                yield Record("cell", line, "".join(row), problem)
            elif any(names) and names != header:  # files joined end to end repeat it
                if reading.delimiter == "\t" and not options.format and _holds_rows(row):
                    raise UserError(
                        f"{file}, line {line}: a quote starts here that takes in several whole rows. If quotes are "
                        "part of the text, add --format tsv, and otherwise --format csv."
                    )
                yield Record(
                    "cell",
                    line,
                    dict(zip(header, row, strict=True)) if options.whole else row[header.index(options.field)],
                )
            line = rows.line_num + 1
    except csv.Error as error:  # where the next row starts is then unknown, so it cannot be skipped
        literal = " If its quotes are part of the text, add --format tsv." if reading.delimiter == "\t" else ""
        raise UserError(f"{file}, line {line}: this row's quotes are broken ({error}). Mend it.{literal}") from None


def _without_gaps(value: Any, kind: Any) -> Any:
    """Removes the nulls with which a table gives every object the keys of all the others."""
    if hasattr(kind, "index_type"):  # a column of categories
        kind = kind.value_type
    if isinstance(value, dict):
        return {x.name: _without_gaps(value[x.name], x.type) for x in kind if value[x.name] is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: _without_gaps(each, kind.item_type) for key, each in value}
    if isinstance(value, list):
        return [_without_gaps(each, kind.value_type) for each in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError):
            return json.loads(value)
    if isinstance(value, float) and kind.bit_width < 64:  # widened, the 0.1 of a float32 is 0.10000000149011612
        return float(str(np.dtype(f"float{kind.bit_width}").type(value)))
    return value


def _leaf_types(kind: Any) -> Iterator[str]:
    if hasattr(kind, "index_type"):  # a column of categories
        kind = kind.value_type
    if not kind.num_fields:
        yield str(kind)
    for number in range(kind.num_fields):
        yield from _leaf_types(kind.field(number).type)


def _columns_to_load(schema: Any, options: ReadOptions) -> list[str]:
    """Returns the columns that are read, and for conversations the others that could be part of an example."""

    def is_checked(column: Any) -> bool:
        is_a_time = all(re.match("time|date|duration", leaf) for leaf in _leaf_types(column.type))
        return options.chats and not (is_a_time or options.columns.is_ignored(column.name))

    return [column.name for column in schema if options.reads(column.name) or is_checked(column)]


def _rows(raw: BinaryIO, file: InputFile, reading: Reading, options: ReadOptions) -> Iterator[tuple[Record, int]]:
    """Yields the rows of a Parquet or Arrow file, each with how many bytes have been read so far."""
    from pyarrow import ipc, parquet

    batches: Iterable[Any]
    if reading.format == "parquet":
        table = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        loaded = _columns_to_load(table.schema_arrow, options)
        batches = table.iter_batches(batch_size=256, columns=loaded, use_threads=False)
    else:
        is_a_stream = raw.read(6) != b"ARROW1"
        raw.seek(0)
        table = ipc.open_stream(raw) if is_a_stream else ipc.open_file(raw)
        names = table.schema.names
        loaded = _columns_to_load(table.schema, options)
        batches = table if is_a_stream else map(table.get_batch, range(table.num_record_batches))
    if not options.keys.intersection(names):
        if options.whole:
            raise UserError(f"{file}{options.lacking(names)}")
        raise UserError(f"{file} has no column '{options.field}'. --field can name one of {', '.join(names)}.")
    every_column = dict.fromkeys(names if options.chats else [])  # so that those not read can be listed

    def values(batch: Any) -> Iterable[Any]:
        if not options.whole:
            return batch.column(options.field).to_pylist()
        own = batch.select(loaded)
        return (every_column | _without_gaps(row, own.schema) for row in own.to_pylist())

    for number, value in enumerate((value for batch in batches for value in values(batch)), 1):
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        yield Record("row", number, _within_the_limit(value, f"{file}, row {number}")), min(raw.tell(), file.size)

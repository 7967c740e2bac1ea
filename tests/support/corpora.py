"""The same 300 documents, in the forms in which corpora are downloaded."""

import csv
import io
import json
from pathlib import Path

import pyarrow
from pyarrow import ipc, parquet

from k3mega.data.manifest import read_manifest
from tests.support.text import short_documents

TEXTS = [f'{n}: "{text}", café; 你好\n\tand a second line' for n, text in enumerate(short_documents(300))]
TABLE = pyarrow.table({"id": range(300), "text": TEXTS})
RECORDS = TABLE.to_pylist()
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()
CARD = "---\nlicense: mit\npretty_name: Some text\n---\n# Some text\n"


def as_csv(records=RECORDS, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), records[0], **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def as_parquet(table=TABLE, **options):
    parquet.write_table(table, sink := io.BytesIO(), row_group_size=64, **options)
    return sink.getvalue()


def as_arrow(kind=ipc.new_stream):
    with kind(sink := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=64)
    return sink.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def hub_files(table=TABLE):
    half = len(table) // 2
    return {
        "README.md": CARD,
        "LICENSE": "Anyone may use it.\n",
        ".gitattributes": "*.parquet filter=lfs\n",
        "dataset_infos.json": json.dumps({"default": {"features": {"text": {"dtype": "string"}}}}, indent=2),
        "some_text.py": "import datasets\n\nclass Text(datasets.GeneratorBasedBuilder): ...\n",
        "figure.png": b"\x89PNG\r\n\x1a\n\0\0",
        "data/train-00000-of-00003.parquet": as_parquet(table[:half]),
        "data/train-00001-of-00003.parquet": as_parquet(table[half:]),
        "data/train-00002-of-00003.parquet.part": as_parquet(table)[:999],
    }


def texts_in(folder="out"):
    """Of data prepared with the byte tokenizer."""
    shards = (Path(folder, f"{shard.name}.bin").read_bytes() for shard in read_manifest(Path(folder)).shards)
    return [text.encode("latin-1").decode() for text in b"".join(shards).decode("utf-16-le").split("\u0100")[:-1]]

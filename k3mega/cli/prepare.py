"""Tokenise text into Megatron .bin/.idx files.

Inputs are files, folders, globs and URLs, such as s3://bucket/folder or hf://datasets/owner/name. JSON Lines, JSON,
CSV, Parquet and Arrow files have a document in each record, and any other file is one text document. Formats and
compression are told from the content. A dataset's README and unfinished downloads are left out.
Run the same command again to finish a preparation that was interrupted.
"""

import argparse
from pathlib import Path

from k3mega.cli.arguments import positive
from k3mega.data.reading.options import FORMAT_NAMES, ReadOptions


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"'{name}' is not a text encoding that Python knows") from None
    return name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="a file, a folder, a glob or a URL")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--tokenizer", default="bytes", help="bytes (the default), a hub name or a folder")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")
    parser.add_argument("--field", default="text", help="the field or column that holds the text (default: text)")
    parser.add_argument("--format", choices=list(FORMAT_NAMES), help="of every file, where its content leaves doubt")
    parser.add_argument("--encoding", type=_encoding, help="of files with no byte-order mark, such as cp1252")
    parser.add_argument("--skip-bad", action="store_true", help="count broken records and leave them out")
    parser.add_argument("--split-text", action="store_true", help="cut text files into documents of about 1 MB")
    parser.add_argument("--workers", type=positive, help="processes to use (default: one for each core)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier preparation in DIR")


def run(arguments: argparse.Namespace) -> None:
    import shlex

    from k3mega.base.errors import UserError
    from k3mega.data.prepare import prepare
    from k3mega.data.reading.inputs import find_files, is_url
    from k3mega.data.tokenizer import load_tokenizer

    if is_url(str(arguments.out).replace(":/", "://", 1)):
        raise UserError("--out must be a folder that training can map into memory, not a URL.")
    files = find_files(arguments.inputs, arguments.out)
    tokenizer = load_tokenizer(arguments.tokenizer, arguments.trust_remote_code)
    options = ReadOptions(
        arguments.field, arguments.skip_bad, arguments.split_text, arguments.format, arguments.encoding
    )
    manifest = prepare(files, arguments.out, tokenizer, options, arguments.workers, arguments.overwrite)
    print(f"{manifest.documents:,} documents and {manifest.tokens:,} tokens, with fingerprint {manifest.fingerprint}.")
    if manifest.skipped:
        print(f"Skipped {manifest.skipped:,} bad records.")
    overrides = [f"data.path={arguments.out}"]
    if arguments.tokenizer != "bytes":
        overrides.append(f"model.vocab_size={tokenizer.vocab_size + -tokenizer.vocab_size % 128}")
    print(f"Train on it with: k3mega train {shlex.join(overrides)}")

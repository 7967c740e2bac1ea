"""Tokenise text into Megatron .bin/.idx files.

Inputs are files, folders and globs. A .jsonl, .ndjson or .json file has one JSON record a line, a .parquet
file one record a row, and any other file is one text document. gzip and zstd files are read as they are.
Run the same command again to finish a preparation that was interrupted.
"""

import argparse
from pathlib import Path

from k3mega.cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="a file, a folder or a glob")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--tokenizer", default="bytes", help="bytes (the default), a hub name or a folder")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")
    parser.add_argument("--field", default="text", help="the field or column that holds the text (default: text)")
    parser.add_argument("--skip-bad", action="store_true", help="count broken records and leave them out")
    parser.add_argument("--split-text", action="store_true", help="cut text files into documents of about 1 MB")
    parser.add_argument("--workers", type=positive, help="processes to use (default: one for each core)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier preparation in DIR")


def run(arguments: argparse.Namespace) -> None:
    import shlex

    from k3mega.data.inputs import find_files
    from k3mega.data.prepare import prepare
    from k3mega.data.readers import ReadOptions
    from k3mega.data.tokenizer import load_tokenizer

    files = find_files(arguments.inputs, arguments.out)
    tokenizer = load_tokenizer(arguments.tokenizer, arguments.trust_remote_code)
    options = ReadOptions(arguments.field, arguments.skip_bad, arguments.split_text)
    manifest = prepare(files, arguments.out, tokenizer, options, arguments.workers, arguments.overwrite)
    print(f"{manifest.documents:,} documents and {manifest.tokens:,} tokens, with fingerprint {manifest.fingerprint}.")
    if manifest.skipped:
        print(f"Skipped {manifest.skipped:,} bad records.")
    overrides = [f"data.path={arguments.out}"]
    if arguments.tokenizer != "bytes":
        overrides.append(f"model.vocab_size={tokenizer.vocab_size + -tokenizer.vocab_size % 128}")
    print(f"Train on it with: k3mega train {shlex.join(overrides)}")

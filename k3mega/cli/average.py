"""Write the mean of several models' weights as a Hugging Face folder.

The models must have one architecture and one tokenizer. It holds two copies of one weight in memory at a time.

  k3mega average runs/cool_a runs/cool_b --out mean --dtype fp32
"""

import argparse
from pathlib import Path

from k3mega.cli.export import add_folder_arguments, write_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", metavar="SOURCE", nargs="+", help="a run, a checkpoint, or a Hugging Face folder or hub name"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    add_folder_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    write_folder(arguments.sources, arguments)

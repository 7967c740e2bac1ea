"""Arguments that several commands share."""

import argparse


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def add_tokenizer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", metavar="NAME", help="for a SOURCE with none: bytes, a hub name or a folder")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")

"""Arguments that several commands share."""

import argparse


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive whole number")
    return int(text)


def add_tokenizer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", metavar="NAME", help="for a SOURCE with none: bytes, a hub name or a folder")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="key=value")
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        metavar="DIR",
        help="your own recipes: DIR/recipe/mine.yaml is recipe=mine",
    )


def overrides_of(arguments: argparse.Namespace) -> list[str]:
    """`--config-dir` is another spelling of `hydra.searchpath`."""
    from k3mega.config.compose import SEARCH_PATH, quoted

    folders = [quoted(SEARCH_PATH, arguments.config_dir)] if arguments.config_dir else []
    return [*folders, *arguments.overrides]

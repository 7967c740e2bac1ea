"""Show conversations as the model sees them, with the trained tokens marked.

Trained text is green on a terminal, and between ⟦ and ⟧ elsewhere. With --json each line is one object: `text`, `ids`,
and in `weights` the weight of predicting each id.

  k3mega render chats.jsonl --limit 3
  k3mega render chats.parquet --tokenizer my-tokenizer --json
"""

import argparse
import json
import re
import sys
from itertools import groupby, islice
from typing import TYPE_CHECKING

from k3mega.cli.arguments import add_reading_arguments, chat_settings, positive

if TYPE_CHECKING:
    from k3mega.chat.conversation import Rendered

# What could move a terminal's cursor, or pass for our own marks.
_NOT_SHOWN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f⟦⟧]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="FILE", nargs="+", help="a file, a folder, a glob or a URL")
    parser.add_argument("--json", action="store_true", help="print one object for each conversation")
    parser.add_argument("--limit", type=positive, metavar="N", help="stop after so many records")
    add_reading_arguments(parser)


def _marked(rendered: "Rendered", in_colour: bool) -> str:
    shown = ""
    for weight, segments in groupby(rendered.segments, lambda segment: segment.weight):
        text = _NOT_SHOWN.sub(lambda found: ascii(found[0])[1:-1], "".join(segment.text for segment in segments))
        if weight:
            text = (f"\x1b[32m{text}\x1b[0m" if in_colour else f"⟦{text}⟧") + f"⟦weight {weight:g}⟧" * (weight != 1)
        shown += text
    return shown


def run(arguments: argparse.Namespace) -> None:
    from k3mega.base.errors import UserError
    from k3mega.data.chats.rendering import Renderer
    from k3mega.data.reading.inputs import find_files
    from k3mega.data.reading.options import ReadOptions
    from k3mega.data.tokenizer import load_tokenizer

    files = find_files(arguments.inputs)
    renderer = Renderer(load_tokenizer(arguments.tokenizer, arguments.trust_remote_code), chat_settings(arguments))
    options, place = ReadOptions(format=arguments.format, encoding=arguments.encoding, chats=True), None
    for place, examples in islice(renderer.each_in(files, options), arguments.limit):
        for rendered in examples:
            ids, weights = rendered.ids, rendered.weights
            if arguments.json:
                print(json.dumps({"text": rendered.text, "ids": ids.tolist(), "weights": weights.tolist()}))
                continue
            trained = f"{(weights > 0).sum():,} trained" if weights.any() else "nothing to learn, so it is left out"
            print(f"--- {place}: {len(ids):,} tokens, {trained}\n{_marked(rendered, sys.stdout.isatty())}\n")
    if place is None:
        raise UserError(f"There is no conversation in {files[0]}. Give files that are not empty.")

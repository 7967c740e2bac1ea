"""Continue a prompt, with the recurrent cache. The text is printed as it comes.

It runs in one process, on a GPU if there is one, so the model must fit there.

  k3mega generate runs/tiny --prompt "def main(" --temperature 0.7
"""

import argparse
import math
import sys
from contextlib import redirect_stdout
from itertools import islice, takewhile

from k3mega.base.errors import UserError
from k3mega.cli.arguments import add_source, add_tokenizer_arguments, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the start of a document")
    parser.add_argument("--max-tokens", type=positive, default=200, metavar="N", help="to add (default: 200)")
    parser.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest token (default: 1)")
    parser.add_argument("--top-p", type=float, default=1.0, help="the share of probability to draw from (default: 1)")
    parser.add_argument("--seed", type=int, default=1, help="the same seed gives the same text (default: 1)")
    add_tokenizer_arguments(parser)


def _check(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.temperature < math.inf:
        raise UserError(f"--temperature {arguments.temperature} is not allowed. Give 0 or more.")
    if not 0 < arguments.top_p <= 1:
        raise UserError(f"--top-p {arguments.top_p} is not allowed. Give more than 0, and at most 1.")
    if not 0 <= arguments.seed < 2**63:
        raise UserError(f"--seed {arguments.seed} is not allowed. Give a number from 0 up to 2^63.")
    if arguments.prompt.encode(errors="replace").decode() != arguments.prompt:
        raise UserError("--prompt holds bytes that are not UTF-8. Convert it.")


def run(arguments: argparse.Namespace) -> None:
    from k3mega.checkpoint.stored_model import find_model
    from k3mega.checkpoint.stored_tokenizer import find_tokenizer

    _check(arguments)
    with redirect_stdout(sys.stderr):  # only the text goes to a pipe
        stored = find_model(arguments.source, arguments.base)
        found = find_tokenizer(stored, arguments.tokenizer, arguments.trust_remote_code)
        tokenizer = found.load(arguments.trust_remote_code)
        if tokenizer is None:
            raise UserError(
                f"{arguments.source} has no tokenizer. Add --tokenizer with the one that it was trained with."
            )
        prompt = [int(token) for token in tokenizer.encode([arguments.prompt])[0]]
        if not prompt:
            raise UserError("--prompt is empty, and the model has no token that starts a document. Give some text.")
        if max(prompt) >= stored.architecture.vocab_size:
            raise UserError(f"--prompt has token id {max(prompt)}, outside the model's vocabulary. Change the prompt.")

        from k3mega.engine.generate import Sampling, as_text, load_model, sample

        model = load_model(stored)
    sampling = Sampling(arguments.temperature, arguments.top_p, arguments.seed)
    tokens = islice(sample(model, prompt, tokenizer.vocab_size, sampling), arguments.max_tokens)
    print(arguments.prompt, end="", flush=True)
    for piece in as_text(tokenizer, prompt, takewhile(lambda token: token != tokenizer.end_of_document, tokens)):
        print(piece, end="", flush=True)
    print()

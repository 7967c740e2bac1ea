"""Write a model as a Hugging Face folder, for transformers, vLLM, SGLang and llama.cpp.

It runs in one CPU process, and holds one weight in memory at a time. A Kimi Linear model is written for stock
transformers, unless --layout nested or --quantize is given.

  k3mega export runs/tiny tiny-hf
  k3mega export runs/k3/checkpoints/step_00001000 k3-hf --quantize mxfp4
"""

import argparse
from pathlib import Path

from k3mega.cli.arguments import add_tokenizer_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a run, a checkpoint, or a Hugging Face folder or hub name")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument(
        "--layout", choices=["nested", "flat"], help="nested, as the release is, or the text model alone"
    )
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16", help="of the weights (default: bf16)")
    parser.add_argument("--quantize", choices=["mxfp4"], help="pack the routed experts, as the release does")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")
    add_tokenizer_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from k3mega.checkpoint.stored_model import find_model
    from k3mega.checkpoint.stored_tokenizer import find_tokenizer
    from k3mega.export.destination import check_destination

    stored = find_model(arguments.source)
    check_destination(arguments.out, stored.folder, arguments.overwrite)
    tokenizer = find_tokenizer(stored, arguments.tokenizer, arguments.trust_remote_code)

    from k3mega.export.folder import export

    export(
        stored,
        tokenizer,
        arguments.out,
        form=arguments.layout,
        dtype=arguments.dtype,
        quantised=bool(arguments.quantize),
        overwrite=arguments.overwrite,
    )

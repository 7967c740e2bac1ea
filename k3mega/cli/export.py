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
    add_folder_arguments(parser)


def add_folder_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--layout", choices=["nested", "flat"], help="nested, as the release is, or the text model alone"
    )
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16", help="of the weights (default: bf16)")
    parser.add_argument("--quantize", choices=["mxfp4"], help="pack the routed experts, as the release does")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")
    add_tokenizer_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    write_folder([arguments.source], arguments)


def write_folder(names: list[str], arguments: argparse.Namespace) -> None:
    from k3mega.checkpoint.stored_model import find_model
    from k3mega.checkpoint.stored_tokenizer import find_tokenizer
    from k3mega.export.destination import check_destination

    sources = list(map(find_model, names))
    check_destination(arguments.out, [source.folder for source in sources], arguments.overwrite)
    tokenizers = [find_tokenizer(source, arguments.tokenizer, arguments.trust_remote_code) for source in sources]

    from k3mega.export.average import check_alike
    from k3mega.export.folder import export

    if len(sources) > 1:
        check_alike(sources, tokenizers, arguments.trust_remote_code)
    export(
        sources,
        next((each for each in tokenizers if each.origin), tokenizers[0]),
        arguments.out,
        form=arguments.layout,
        dtype=arguments.dtype,
        quantised=bool(arguments.quantize),
        overwrite=arguments.overwrite,
    )

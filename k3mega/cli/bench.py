"""Time k3mega beside a peer, taking turns in one process.

step   one AdamW step of a 13-layer Kimi Linear, beside transformers' with the same weights and data
kda    the delta rule, forward and backward, beside transformers' chunked fallback
"""

import argparse
import importlib
import json
import os
from typing import Any

from k3mega.cli.arguments import positive

_NAMES = ("step", "kda")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", choices=_NAMES, help=" or ".join(_NAMES))
    parser.add_argument("--json", action="store_true", help="print one object; `speedup` is the peer's time over ours")
    parser.add_argument("--rounds", type=positive, default=5, help="timed turns for each side (default: 5)")


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def run(arguments: argparse.Namespace) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from k3mega.runtime.process import prepare_process

    prepare_process()
    result = importlib.import_module(f"k3mega.diagnose.bench_{arguments.name}").bench(arguments.rounds)
    if arguments.json:
        print(json.dumps(result))
        return
    for key, value in result.items():
        if isinstance(value, list):
            print(f"{key}:")
            for row in value:
                print("  " + "  ".join(f"{column} {_shown(cell):<8}" for column, cell in row.items()))
        else:
            print(f"{key}: {_shown(value)}")

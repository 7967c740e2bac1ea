"""Time k3mega beside the fastest installed peer, and against this machine's measured ceilings.

Both sides take turns in one process. Kernels run forward and backward.

  step        one AdamW step of a 13-layer Kimi Linear, beside transformers' with the same weights and data
  sft         that model on chats, beside TRL's SFTTrainer, in trained tokens a second; two steps to a round
  rl          that model on prompts, beside TRL's GRPOTrainer: sampling, scoring and the update
  slice       four layers at K3's width on a GPU, or the tiny model on CPU; it has no peer
  kda         the delta rule
  attn_res    the depth mix and its norm, over a whole block
  glu         SiTU-GLU with the router's weight
  attention   MLA's causal attention
  experts     the grouped GEMM
  conv        KDA's short convolution
  norm        RMSNorm
  overlap     the share of expert traffic that two CPU ranks hide on a slow link; it needs root and iproute2
  offload     the share of the copies to the host and back that a GPU hides, in the layers of `slice`
  prepare     `k3mega prepare` with GPT-2's tokenizer, which it downloads; one round
  save        how long a checkpoint holds up training, beside waiting for it; it writes in this folder
  decode      a token from the cache, and the cache's bytes, by length, beside a model that is all MLA
  serve       the engine on the model of `step`, beside transformers' generate and with --llama-cpp that
  clients     200 clients at `k3mega serve`, some leaving in mid-stream; two minutes to a round
  tasks       lm-evaluation-harness on the model of `step`, beside its own run of that model in transformers
  scale       data, checkpoints, exports and metrics on stand-ins of K3's size; one round; it writes 5 GB in this folder
"""

import argparse
import importlib
import json
import os
from pathlib import Path
from typing import Any

from k3mega.base.errors import UserError
from k3mega.cli.arguments import positive

_KERNELS = ("attn_res", "glu", "attention", "experts", "conv", "norm")
NAMES = (
    "step",
    "sft",
    "rl",
    "slice",
    "kda",
    *_KERNELS,
    "overlap",
    "offload",
    "prepare",
    "save",
    "decode",
    "tasks",
    "scale",
    "serve",
    "clients",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", choices=NAMES, help="one of those above")
    parser.add_argument("--json", action="store_true", help="print one object; `speedup` is the peer's time over ours")
    parser.add_argument("--rounds", type=positive, default=5, help="timed turns for each side (default: 5)")
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="DIR", help="for `serve`: what `make llama-cpp-release` built"
    )


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def run(arguments: argparse.Namespace) -> None:
    if arguments.llama_cpp and arguments.name != "serve":
        raise UserError("--llama-cpp is for `bench serve`. Remove it.")
    peers = {"llama_cpp": arguments.llama_cpp.resolve()} if arguments.llama_cpp else {}
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if arguments.name != "prepare":  # a child's peak memory would start from this process's
        from k3mega.job.process import prepare_process

        prepare_process()
    module = "kernels" if arguments.name in _KERNELS else arguments.name
    result = importlib.import_module(f"k3mega.diagnose.bench_{module}").bench(arguments.name, arguments.rounds, **peers)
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

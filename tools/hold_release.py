"""Writes what a release offers and stores, for `tests/releases` to hold later ones to.

    python tools/hold_release.py tests/fixtures/releases/COMMIT

Run it with the release installed, and never again for the same folder.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from k3mega.cli.main import _COMMANDS
from k3mega.config.compose import GROUPS, compose
from k3mega.config.run_dir import run_dir
from k3mega.config.schema import Config
from k3mega.config.search_path import shipped_options
from k3mega.config.tree import as_tree, describe_settings, flatten

ROOT = Path(__file__).resolve().parents[1]
RUN = [
    "model.hidden_size=16",
    "model.layers=2",
    "model.attn_res_block=1",
    "model.dense_width=16",
    "model.kda.heads=2",
    "model.kda.head_dim=8",
    "model.mla.heads=2",
    "model.mla.q_rank=8",
    "model.mla.kv_rank=8",
    "model.mla.key_dim=4",
    "model.mla.shared_key_dim=4",
    "model.mla.value_dim=8",
    "model.moe.experts=4",
    "model.moe.expert_width=8",
    "model.moe.latent_size=8",
    "model.mtp.enabled=true",
    "optim.lr=2e-2",
    "data.path=prepared",
    "eval.tokens=256",
    "curriculum.phases.short={seq_len:32,batch_tokens:128,tokens:384}",
    "curriculum.phases.long={seq_len:64,batch_tokens:256,tokens:1280}",
    "eval.retrieval_samples=1",
    "run.dir=run",
]
EXPERIMENTS = (
    "seed=2",
    "optim=adamw optim.lr=1e-3",
    "ablation=[no_attn_res,swiglu]",
    "model=half_tiny model.mtp.enabled=true",
    "data.path=my_text/ precision=bf16",
    "data.sources.a.path=x data.sources.b={path:y,weight:3}",
    "curriculum.seq_len=512 curriculum.batch_tokens=4096",
    "recipe=tiny_1m curriculum.phases.ctx_8k.tokens=65536",
    "parallel.tp=2 parallel.recompute=full train.stop_after=3 checkpoint.every=1 logging.mlflow=false cluster=h200",
)


def _arguments(module: Any) -> dict[str, Any]:
    parser = argparse.ArgumentParser()
    module.add_arguments(parser)
    found, position = {}, 0
    for action in parser._actions:
        takes = {"values": action.nargs, "required": action.required, "choices": list(action.choices or [])}
        position += not action.option_strings
        for name in action.option_strings or [f"argument {position}"]:
            found[name] = takes | {"default": action.default}
    return found


def interface() -> dict[str, Any]:
    """Everything that a user's script may name."""
    recipes = [f"recipe={name}" for name in shipped_options("recipe")]
    site = (ROOT / "slurm/site.sh").read_text()
    return {
        "commands": {name: _arguments(module) for name, module in _COMMANDS.items()},
        "settings": {setting.key: list(setting.choices) for setting in describe_settings(Config)},
        "defaults": flatten(as_tree(compose([]))),
        "groups": {group: shipped_options(group) for group in (*GROUPS, "ablation")},
        "scripts": sorted(path.name for path in ROOT.glob("slurm/*.sh")),
        "site_settings": dict(re.findall(r"\$\{(K3_\w+):=(.*?)\}", site)),
        "run_folders": {line: str(run_dir(compose(line.split()))) for line in (*recipes, *EXPERIMENTS)},
    }


def _k3mega(*arguments: str) -> None:
    # MLflow would record the user's name.
    subprocess.run([sys.executable, "-m", "k3mega", *arguments], check=True, env=os.environ | {"LOGNAME": "k3mega"})


def _store(out: Path) -> None:
    """In the current folder, with relative paths, so that a copy works anywhere."""
    rng = np.random.default_rng(0)
    words = ["delta", "rule", "gate", "latent", "router", "expert", "block", "residual", "query", "key", "value"]
    words += ["state", "chunk", "token"]
    texts = (" ".join(rng.choice(words, rng.integers(1, 30))) for _ in range(120))
    Path("text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    save_file({"input_ids": rng.integers(256, size=(1, 24))}, "ids.safetensors")
    _k3mega("prepare", "text.jsonl", "--out", "prepared")
    _k3mega("train", *RUN, "parallel.ep=2", "train.stop_after=5")
    _k3mega("eval", "run")
    _k3mega("export", "run", "export", "--dtype", "fp32")
    _k3mega("logits", "run", "--ids", "ids.safetensors", "--out", "logits.safetensors")
    shutil.copytree(".", out, ignore=shutil.ignore_patterns(".lock", "*.png"))
    _k3mega("train", *RUN, "parallel.ep=2")
    shutil.copy("run/metrics.jsonl", out / "finished.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a folder that does not exist yet")
    out = parser.parse_args().out.resolve()
    if out.exists():
        parser.error(f"{out} exists, and what a release stored never changes.")
    with tempfile.TemporaryDirectory(prefix="k3mega-") as folder, chdir(folder):
        _store(out)
    (out / "overrides.json").write_text(json.dumps(RUN, indent=1) + "\n")
    (out / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")


if __name__ == "__main__":
    main()

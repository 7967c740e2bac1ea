"""Unmodified llama.cpp converts and runs our exports. `make test-llama-cpp` builds it and runs these."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.folders import export, tensors_in
from tests.support.program import REPOSITORY, k3mega, metrics
from tests.support.text import short_documents, write_jsonl

BUILD = REPOSITORY / ".venv/llama.cpp"
SOURCE = BUILD / "vendor/llama.cpp"
TEXT = "def main(argv=None):\n    return 'naïve café, 你好' if argv else 12345  # " + " ".join(short_documents(3))


@pytest.fixture(autouse=True)
def _on_the_path(monkeypatch):
    for folder in (BUILD / "python", SOURCE / "gguf-py"):
        monkeypatch.syspath_prepend(folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    data = [
        f"data.path={write_jsonl(folder / 'in.jsonl', short_documents(2000))}",
        "data.tokenizer=openai-community/gpt2",
    ]
    batch = ["curriculum.seq_len=64", "curriculum.batch_tokens=256", "curriculum.tokens=15360", "eval.tokens=256"]
    model = ["model.vocab_size=50304", "model.norm_eps=1e-6"]
    k3mega("train", *data, *batch, *model, "logging.mlflow=false", f"run.dir={folder}/run")
    assert metrics(folder / "run")[-1]["loss"] < 7
    return folder / "run"


def convert(folder):
    command = [sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", "model.gguf"]
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return Path("model.gguf")


def test_llama_cpp_gives_the_trainers_logits_and_text(run):
    from llama_cpp import Llama

    assert "Note" not in k3mega("export", run, "out", "--dtype", "fp32").out
    # The cache's default is fp16, and type 0 is fp32.
    llama = Llama(str(convert("out")), logits_all=True, type_k=0, type_v=0, flash_attn=False, verbose=False)
    ids = llama.tokenize(TEXT.encode(), add_bos=False)
    assert ids == AutoTokenizer.from_pretrained("out", trust_remote_code=False)(TEXT).input_ids
    llama.eval(ids)
    save_file({"input_ids": torch.tensor([ids])}, "ids.safetensors")
    k3mega("logits", run, "--ids", "ids.safetensors", "--out", "logits.safetensors")
    difference = np.abs(llama.scores[: len(ids)] - load_file("logits.safetensors")["logits"][0].numpy()).max()
    print(f"Largest difference over {len(ids)} tokens: {difference:.1e}")
    assert difference <= 1e-3

    llama.reset()
    text = llama("def main(", max_tokens=12, temperature=0, repeat_penalty=1)["choices"][0]["text"]
    ours = k3mega("generate", run, "--prompt", "def main(", "--max-tokens", 12, "--temperature", 0).out
    assert text and ours == f"def main({text}\n"


def test_mxfp4_experts_reach_llama_cpp_with_the_same_values(run):
    from gguf import GGMLQuantizationType, GGUFReader, dequantize
    from llama_cpp import Llama

    path = convert(export(run, "--quantize", "mxfp4"))
    ours = tensors_in(export("out", "--dtype", "fp32", "--layout", "flat", out="unpacked"))
    (theirs,) = (tensor for tensor in GGUFReader(path).tensors if tensor.name == "blk.1.ffn_down_exps.weight")
    expected = torch.stack([ours[f"model.layers.1.block_sparse_moe.experts.{n}.w2.weight"] for n in range(8)])
    assert theirs.tensor_type == GGMLQuantizationType.MXFP4
    assert np.array_equal(dequantize(theirs.data, theirs.tensor_type), expected.numpy())
    assert Llama(str(path), verbose=False)("def main(", max_tokens=4, temperature=0)["choices"][0]["text"]

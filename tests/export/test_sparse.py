"""Sparse models in K3.1's format, and the commands that take such a model."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from k3mega.config.compose import compose
from k3mega.export.engines import engine_notes
from k3mega.hf.config import read_architecture, text_config
from k3mega.hf.forms import choose_form, folder_config
from k3mega.model_description.weights import layer_weights
from k3mega.utils.errors import UserError
from tests.support.chats import PACKABLE, sft_run
from tests.support.folders import (
    KIMI_LINEAR,
    assert_identical,
    edit_json,
    export,
    in_transformers,
    tensors_in,
    write_folder,
)
from tests.support.models import SMALL, small_run
from tests.support.plain_k3 import PlainK3
from tests.support.program import at_once, k3mega, metrics, refused_at_once
from tests.support.rl_runs import rl_run
from tests.support.server import serving
from tests.support.sparse import SPARSE

pytestmark = pytest.mark.usefixtures("_private_module_cache")

MODEL = [*SMALL, *PACKABLE, "model.layers=3", "model.kda_per_mla=1", *(f"model.{each}" for each in SPARSE[:3])]
IDS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))
K31 = {
    "dsa_layers": [*range(4, 93, 4), 93],
    "index_topk": 2048,
    "index_num_heads": 32,
    "index_head_dim": 128,
    "index_rope_dim": 0,
    "index_k_norm_type": "layernorm",
    "indexer_use_fp8": False,
    "index_topk_freq": 1,
    "index_skip_topk_offset": 1,
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("sparse")):
        write_folder(compose(MODEL).model)
        export("source", "--dtype", "fp32", "--tokenizer", "bytes", out="base")
    return folder / "base"


def trainers_logits(source, *overrides):
    save_file({"input_ids": IDS}, "ids.safetensors")
    outcome = k3mega("logits", source, "--ids", "ids.safetensors", "--out", "logits.safetensors", *overrides)
    return load_file("logits.safetensors")["logits"], outcome.out + outcome.err


def gap(model, expected):
    with torch.no_grad():
        return (model(input_ids=IDS).logits - expected).abs().max()


def indexers_in(folder):
    return {name: x for name, x in tensors_in(folder).items() if ".indexer." in name}


def test_k3_sparse_has_k31s_configuration_and_tensors():
    model = compose(["recipe=k3_sparse"]).model
    config = folder_config(model, "nested", "bfloat16", False, {})
    assert (config["model_type"], config["architectures"]) == ("kimi_k31", ["KimiK31ForConditionalGeneration"])
    assert config["text_config"]["dsa_config"] == K31
    shapes = {"wq_b.weight": (4096, 1536), "wk.weight": (128, 7168), "weights_proj.weight": (32, 7168)}
    shapes |= {"k_norm.weight": (128,), "k_norm.bias": (128,)}
    dense = compose(["recipe=k3"]).model
    for layer in range(93):
        new = set(layer_weights(model, layer).values()) - set(layer_weights(dense, layer).values())
        expected = shapes if layer + 1 in K31["dsa_layers"] else {}
        assert {(x.name, x.shape, x.fp32) for x in new} == {
            (f"self_attn.indexer.{name}", shape, False) for name, shape in expected.items()
        }
    Path("config.json").write_text(json.dumps(config))
    assert text_config(read_architecture(Path())) == text_config(model)


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ([], "nested"),
        *(pytest.param(each, "flat", marks=pytest.mark.slow) for each in (["model.mla.q_rank=null"], KIMI_LINEAR)),
    ],
)
def test_it_comes_back_bit_for_bit_and_the_modelling_file_attends_sparsely(settings, layout):
    model = compose([*MODEL, *settings]).model
    weights = write_folder(model)
    out = export("source", "--dtype", "fp32", "--layout", layout)
    assert_identical(tensors_in(export(out, "--dtype", "fp32", "--layout", "flat", out="again")), weights)
    assert text_config(read_architecture(out)) == text_config(model)
    expected = torch.stack([PlainK3(model, weights).logits(row) for row in IDS])
    assert gap(in_transformers(out), expected) < 1e-4


@pytest.mark.slow
def test_the_modelling_file_gives_the_trainers_logits_with_its_cache_and_with_padding(base):
    expected, _ = trainers_logits(base)
    model = in_transformers(base)
    assert gap(model, expected) < 1e-4
    padded = torch.stack([torch.cat([IDS[0, :7], IDS[0, :33]]), IDS[1]])
    real = torch.arange(40) >= torch.tensor([[7], [0]])
    cache, logits = None, []
    for start, end in ((0, 11), (11, 30), *((at, at + 1) for at in range(30, 40))):
        out = model(padded[:, start:end], real[:, :end], cache, use_cache=True)
        cache = out.cache
        logits.append(out.logits)
    first, second = torch.cat(logits, dim=1)
    assert (first[7:] - expected[0, :33]).abs().max() < 1e-4 and (second - expected[1]).abs().max() < 1e-4


@pytest.mark.slow
def test_an_override_makes_it_dense_and_a_dense_model_never_gains_indexers_in_silence(base):
    dense, _ = trainers_logits(base, "model.mla.sparse.top_k=null")
    assert gap(in_transformers(base), dense) > 0.1
    write_folder(compose([*MODEL, "model.mla.sparse.top_k=null"]).model, "dense")
    gained, printed = trainers_logits("dense", "model.mla.sparse.top_k=40")
    assert (gained - dense).abs().max() < 1e-4 and "Warning: dense has dense attention" in printed


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"index_rope_dim": 64}, "rotary positions in the indexers"),
        ({"index_k_norm_type": "rmsnorm"}, "index_k_norm_type"),
        ({"index_topk_freq": 4}, "share their choice"),
        ({"dsa_layers": [3]}, "every MLA layer"),
        ({"dsa_layers": "all"}, "every MLA layer"),
        ({"index_num_heads": None}, "lacks the key 'dsa_config.index_num_heads'"),
        ({"index_topk": 0}, "top_k=0 is not allowed"),
        ({"index_topk": True}, "whole number"),
        ({"index_kpool": 4}, "index_kpool"),
    ],
)
def test_indexers_other_than_k31s_are_refused_by_name(changes, words):
    config = text_config(compose(MODEL).model)
    Path("config.json").write_text(json.dumps(config | {"dsa_config": config["dsa_config"] | changes}))
    with pytest.raises(UserError, match=words):
        read_architecture(Path())


def test_indexers_that_the_configuration_does_not_describe_are_refused(base):
    shutil.copytree(base.parent / "source", "source")
    edit_json("source/config.json", dsa_config=None)
    assert "unexpected: model.layers.1.self_attn.indexer.k_norm.bias" in refused_at_once("export", "source", "out")


def test_the_notes_say_what_engines_make_of_sparse_attention():
    def notes(*overrides):
        model = compose(["recipe=k3_sparse", *overrides]).model
        return " ".join(engine_notes(model, choose_form(model, None, False), False, False))

    assert "refuses" not in notes() and "in FP8" in notes()
    assert "llama.cpp refuses sparse attention" in notes("model.mla.q_rank=null")
    assert "cannot serve" not in notes() and "may refuse" not in notes()
    assert "may refuse" in notes("model.mla.sparse.top_k=64")
    assert notes("model.mla.sparse.head_dim=64").count("cannot serve model.mla.sparse.head_dim=64") == 2


@pytest.mark.slow
@pytest.mark.parametrize("freezes", [True, pytest.param(False, marks=pytest.mark.long)])
def test_fine_tuning_leaves_the_indexers_unless_it_is_asked_to_train_them(freezes, base):
    asked = [] if freezes else ["optim.freeze_indexers=false"]
    k3mega(*sft_run(f"init.from={base}", "train.stop_after=1", *asked))
    k3mega(*sft_run(f"init.from={base}", "train.stop_after=2", *asked))
    before, after = tensors_in(base), tensors_in(export("run", "--dtype", "fp32"))
    unchanged = {name for name in before if before[name].equal(after[name]) and "correction_bias" not in name}
    assert {name for name in unchanged if "self_attn." in name} == (indexers_in(base).keys() if freezes else set())
    assert ("indexer_loss" in metrics()[-1]) != freezes


@pytest.mark.slow
@pytest.mark.long
def test_an_adapter_leaves_the_indexers_and_gives_the_same_logits_merged_and_in_peft(base):
    k3mega(*sft_run(f"init.from={base}", "lora.rank=3", "optim.lr=0.03", "optim.warmup=0", "train.stop_after=2"))
    expected, _ = trainers_logits("run")
    assert gap(in_transformers(base), expected) > 0.02
    merged = export("run", "--dtype", "fp32")
    assert gap(in_transformers(merged), expected) < 1e-4
    assert_identical(indexers_in(merged), indexers_in(base))
    adapter = export("run", "--adapter", out="adapter")
    assert gap(PeftModel.from_pretrained(in_transformers(base), adapter), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.long
def test_rl_trains_on_what_its_engine_sampled_and_leaves_the_indexers(base):
    k3mega(*rl_run(f"init.from={base}", "model.vocab_size=272"))
    assert all(line["logprob_gap"] < 1e-4 and "indexer_loss" not in line for line in metrics())
    assert_identical(indexers_in(out := export("run", "--dtype", "fp32")), indexers_in(base))
    assert any(not x.equal(tensors_in(base)[name]) for name, x in tensors_in(out).items())


@pytest.mark.slow
@pytest.mark.long
def test_eval_average_compare_and_generate_take_a_sparse_run(corpus):
    run = small_run(corpus, *MODEL, "checkpoint.every=1", "curriculum.tokens=1024", "eval.retrieval_samples=0")
    k3mega(*run)
    k3mega(*run, "model.mla.sparse.top_k=null", "run.dir=dense")
    k3mega("eval", "run", "logging.mlflow=false", "run.dir=scores")
    (report,) = Path("scores").glob("eval*/*.json")
    assert json.loads(report.read_text())["loss"] == pytest.approx(metrics()[-1]["val_loss"], abs=1e-6)
    assert "top_k" in at_once("compare", "run", "dense").out

    first, second = sorted(Path("run/checkpoints").iterdir())
    k3mega("average", first, second, "--out", "mean", "--dtype", "fp32")
    each = [indexers_in(export(source, "--dtype", "fp32", out=source.name)) for source in (first, second)]
    assert all(x.allclose((each[0][name] + each[1][name]) / 2) for name, x in indexers_in("mean").items())
    assert "dsa_config" in refused_at_once("average", "run", "dense", "--out", "mixed")

    prompt = "def test_sparse_attention("
    printed = k3mega("generate", "mean", "--prompt", prompt, "--max-tokens", 8, "--temperature", 0).out
    ids = in_transformers("mean").generate(torch.tensor([list(prompt.encode())]), max_new_tokens=8, do_sample=False)
    assert bytes(ids[0, len(prompt) :].tolist()).decode(errors="replace") in printed


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("top_k", "announced"), [("5", "medium"), ("null", "high")])
def test_the_server_announces_the_medium_effort_to_a_sparse_model_only(top_k, announced, base):
    k3mega(*sft_run(f"init.from={base}", f"model.mla.sparse.top_k={top_k}", "train.stop_after=1"))
    with serving("run") as (_, plain):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "return_token_ids": True}
        reply = plain.post("/v1/chat/completions", json=body | {"reasoning_effort": "medium"}).json()
    (choice,) = reply["choices"]
    assert f"thinking_effort={announced}`".encode() in bytes(x for x in choice["prompt_token_ids"] if x < 256)

"""Whatever changes between two starts works, is announced, or is refused."""

import json
import os
import random
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from k3mega.config.schema import Config
from k3mega.config.stored import stored_config
from k3mega.config.tree import as_tree, describe_settings, flatten
from tests.support.corpora import hub_files, write_files
from tests.support.models import small_run
from tests.support.program import Running, at_once, k3mega, metrics, refused_at_once
from tests.support.seeds import seeds
from tests.support.text import short_documents, write_jsonl

TRAIN = small_run(
    "text", "checkpoint.every=2", "curriculum.batch_tokens=256", "curriculum.tokens=1536", "eval.retrieval_samples=0"
)


def history(run="run"):
    return {line["step"]: (line["data_hash"], line["lr"], line["loss"]) for line in metrics(run)}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A run on raw text after four of its six steps, beside the same run undisturbed."""
    with chdir(folder := tmp_path_factory.mktemp("stopped")):
        write_files("text", hub_files())
        k3mega(*TRAIN, "train.stop_after=4")
        k3mega(*TRAIN, "run.dir=whole")
    return folder


@pytest.fixture
def _copy(stopped):
    shutil.copytree(stopped, ".", dirs_exist_ok=True)


# They decide where and how a step is worked out, or what is recorded, and never what is learnt.
HARMLESS = (
    *("parallel.", "cluster.", "kernels.", "engine.", "backend", "data.loader", "data.trust_remote_code"),
    "data.share_prefixes",
    "init.trust_remote_code",
    *("run.", "train.", "checkpoint.", "logging."),
)
OTHER_VALUES = {
    "data.path": "text/data",
    "data.tokenizer": "bytes",
    "init.from": "whole",
    "name": "other",
    "optim.betas": "[0.5,0.6]",
    "eval.task_dir": "text",
    "ablation": "swiglu",
    "data.skip_steps": "[5]",
    "eval.tasks": None,
    "quantise": "[ffn]",
}


def another_value(setting, value, rng):
    if setting.key in OTHER_VALUES:
        return OTHER_VALUES[setting.key]
    if setting.choices:
        return rng.choice([choice for choice in setting.choices if choice != value] or [None])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value * 2 + 64 * (not value) if isinstance(value, int) else value * rng.uniform(0.5, 0.9) + 0.01
    return "[0.3]" if "depths" in setting.key else "[64]" if "lengths" in setting.key else 64


@pytest.mark.slow
def test_every_setting(stopped, monkeypatch):
    monkeypatch.chdir(stopped)
    now, rng, silent = flatten(as_tree(stored_config(Path("run")))), random.Random(0), []
    settings = [each for each in describe_settings(Config) if each.key in now and not each.key.startswith(HARMLESS)]
    for setting in settings:
        if (value := another_value(setting, now[setting.key], rng)) is None:
            continue
        outcome = at_once("train", "--resume", "run", f"{setting.key}={value}", "--check", 1)
        assert outcome.code in (0, 2), outcome.err
        if outcome.code == 0 and f"{setting.key}: was " not in outcome.err:
            silent.append(setting.key)
    assert len(settings) > 80 and not silent


def rewrite(path, change):
    Path(path).write_bytes(change(Path(path).read_bytes()))


NEWEST = "run/checkpoints/step_00000004"
# What is done, and then what the resume must say. None: the run goes on exactly as if undisturbed.
FILE_CHANGES = {
    "touch the text": (lambda: [os.utime(path) for path in Path("text/data").iterdir()], None),
    "edit the README": (lambda: rewrite("text/README.md", lambda old: old + b"More.\n"), None),
    "delete the prepared tokens": (lambda: shutil.rmtree("run/data"), None),
    "delete the cursors": (lambda: shutil.rmtree("run/cursors"), None),
    "delete the settings": (lambda: Path("run/config.yaml").unlink(), None),
    "delete the log": (lambda: Path("run/train.log").unlink(), None),
    "delete the metrics": (lambda: Path("run/metrics.jsonl").unlink(), None),
    "tear the metrics": (lambda: rewrite("run/metrics.jsonl", lambda old: old + b'{"step": 5, "lo'), None),
    "delete an old checkpoint": (lambda: shutil.rmtree("run/checkpoints/step_00000002"), None),
    "delete the newest checkpoint": (lambda: shutil.rmtree(NEWEST), "no checkpoint has them"),
    "delete all checkpoints": (lambda: shutil.rmtree("run/checkpoints"), "no checkpoint has them"),
    "damage the newest checkpoint": (lambda: rewrite(f"{NEWEST}/blocks.npy", lambda old: old[:-1]), "damaged"),
    "renumber the newest checkpoint": (lambda: Path(NEWEST).rename("run/checkpoints/step_9"), "as checkpoints/step_0"),
    "add a file": (lambda: write_jsonl(Path("text/data/more.jsonl"), ["more"]), "is lost if its content changes"),
    "take a file away": (lambda: min(Path("text/data").iterdir()).unlink(), "is lost if its content changes"),
    "delete the text": (lambda: shutil.rmtree("text"), "text does not exist"),
    "cut the prepared tokens": (
        lambda: rewrite(*Path("run/data").glob("*/*.bin"), lambda old: old[:-2]),
        None,
    ),
}


REFUSED = {"renumber the newest checkpoint", "add a file", "take a file away", "delete the text"}


def must_be_refused(changes):
    # Metrics with neither settings nor a checkpoint beside them may be another program's.
    only_metrics_left = {"delete the settings", "delete all checkpoints"} <= {
        *changes
    } and "delete the metrics" not in changes
    return only_metrics_left or not REFUSED.isdisjoint(changes)


def resumed_after(changes):
    """Returns what the resume says. Unless it must be refused, it must train exactly as the undisturbed run did."""
    for change in changes:
        FILE_CHANGES[change][0]()
    outcome = Running(*TRAIN).wait()
    assert "Traceback" not in outcome.err and outcome.code == (2 if must_be_refused(changes) else 0), outcome.err
    if outcome.code == 0:
        assert history().items() <= history("whole").items() and 6 in history()
    return outcome.out + outcome.err


@pytest.mark.slow
@pytest.mark.usefixtures("_copy")
@pytest.mark.parametrize("change", FILE_CHANGES)
def test_each_thing_that_people_do_to_files(change):
    assert (FILE_CHANGES[change][1] or "Finished") in resumed_after([change])


@pytest.mark.usefixtures("_copy")
@pytest.mark.parametrize("seed", seeds(quick=2, slow=6, long=20))
def test_several_of_them_at_once(seed):
    rng = random.Random(seed)
    harmless = [change for change, (_, expected) in FILE_CHANGES.items() if not expected]
    to_checkpoints = list(FILE_CHANGES)[9:13]
    resumed_after([to_checkpoints[seed % len(to_checkpoints)], *rng.sample(harmless[:7], 3)])


@pytest.mark.usefixtures("_copy")
def test_a_source_keeps_its_place_under_a_new_name_and_beside_a_new_one():
    write_jsonl(Path("more.jsonl"), short_documents(50, seed=1))
    sources = "data.path=null", "data.sources.web.path=text", "data.sources.more={path:more.jsonl,weight:0}"
    out = k3mega(*TRAIN, *sources, "train.stop_after=5").out
    assert "web has the text of what was main" in out and "more is new" in out
    assert "main has the text of what was web" in k3mega(*TRAIN).out
    assert history() == history("whole")
    assert json.loads(k3mega("documents", 5, "run.dir=run", "--json").out)["data_hash"] == history()[5][0]


def test_text_that_comes_back_inside_a_new_source_is_announced_and_not_called_held_out(stopped):
    shutil.copytree(stopped, ".", dirs_exist_ok=True)
    write_jsonl(Path("text/data/more.jsonl"), short_documents(50, seed=1))
    out = k3mega(*TRAIN, "data.path=null", "data.sources.all.path=text").out
    assert "shares files with the source main" in out and "held out" not in out
    assert not json.loads(Path("run/eval/step_00000006.json").read_text())["sources"][0]["held_out"]


@pytest.mark.usefixtures("_copy")
def test_a_longer_run_says_how_its_rate_moves_and_how_to_keep_its_warm_up():
    wsd = "optim.schedule=wsd", "optim.warmup=0.1", "curriculum.tokens=5120", "run.dir=wsd"
    k3mega(*TRAIN, *wsd, "train.stop_after=4")
    said = at_once(*TRAIN, *wsd, "curriculum.tokens=51200", "--check", 1).err
    assert "learning rate: was 0.006, is now 0.0015" in said and "add optim.warmup_tokens=512." in said
    out = k3mega(*TRAIN, *wsd, "curriculum.tokens=51200", "optim.warmup_tokens=512", "train.stop_after=5").out
    assert [line["lr"] for line in metrics("wsd")] == pytest.approx([0.003, *[0.006] * 4])
    assert "| lr 0.006 |" in out and "learning rate: was" not in out


@pytest.mark.slow
def test_a_harder_mixture_is_learnt_from():
    rng = random.Random(0)
    write_jsonl(Path("easy.jsonl"), ["a" * 200] * 99)
    write_jsonl(Path("hard.jsonl"), ["".join(rng.choices("bcdefghijklmnopqrstuvwxyz", k=200)) for _ in range(99)])
    sources = "data.path=null", "data.sources.easy.path=easy.jsonl", "data.sources.hard.path=hard.jsonl"
    train = *TRAIN, *sources, "curriculum.tokens=8192", "optim.lr=0.05", "checkpoint.every=0"
    k3mega(*train, "data.sources.hard.weight=0", "train.stop_after=24")
    k3mega(*train, "data.sources.easy.weight=0")
    before, after = metrics()[:24], metrics()[24:]
    assert after[0]["loss"] > 3 * sorted(line["loss"] for line in before)[12]
    assert not any(line["skipped"] for line in after) and after[-1]["loss"] < after[0]["loss"]


@pytest.mark.usefixtures("_copy")
def test_a_checkpoint_in_the_wrong_place_is_not_passed_over():
    for number, place in enumerate(("", "step_00000004", "checkpoints/best")):
        shutil.copytree(NEWEST, f"new{number}/{place}")
        assert "as checkpoints/step_00000004" in refused_at_once(*TRAIN, f"run.dir=new{number}", "--check", 1)


@pytest.mark.usefixtures("_copy")
def test_the_log_tells_the_whole_story():
    assert Running(*TRAIN, "seed=2").wait().code == 2
    k3mega(*TRAIN, "optim.lr=1e-3")
    log = Path("run/train.log").read_text()
    story = [
        "Started on",
        "Reading 2 files as Parquet",
        "Source main: 300 documents",
        "on 1 rank",
        "step 1/6",
        "step_00000002 in",
        "Stopped after step 4",
        "Failed on",
        "if seed changes",
        "optim.lr: was 0.006, is now 0.001",
        "Resuming from step 4",
        "It stands 1,024 tokens",
        "Finished",
    ]
    for expected in story:
        log = log[log.index(expected) :]

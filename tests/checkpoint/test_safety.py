"""A run is never lost: crashes, damage, a full disk and untrusted files."""

import errno
import json
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.metadata import TensorProperties

from k3mega.checkpoint import saver, store
from k3mega.checkpoint.derived import read_whole
from k3mega.checkpoint.reader import CheckpointReader
from k3mega.checkpoint.stored_model import find_model
from k3mega.checkpoint.table import Table
from k3mega.evaluate.logits import gather_whole
from k3mega.runtime.launch import launch
from tests.support.models import small_run
from tests.support.program import REPOSITORY, Running, k3mega, losses, metrics, refused, steps_logged, wait_for
from tests.support.training import optimiser_state, with_trainer

NEWEST = Path("run/checkpoints/step_00000004")


@pytest.fixture
def train(corpus):
    return small_run(corpus, "model.layers=2", "checkpoint.every=2", "eval.retrieval_samples=0")


def names():
    return sorted(path.name.removeprefix("step_0000000") for path in Path("run/checkpoints").iterdir())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def harm_block(checkpoint, key):
    block = Table.load(checkpoint).blocks(key)[-1]
    content = bytearray((checkpoint / block.file).read_bytes())
    content[block.start + block.length // 2] ^= 1
    (checkpoint / block.file).write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [("__0_0.distcp", flip_a_bit), ("blocks.npy", Path.unlink), ("k3mega.json", lambda path: os.truncate(path, 100))],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(name, harm, train):
    k3mega(*train, "train.stop_after=4")
    expected = losses()
    harm(NEWEST / name)
    out = k3mega(*train, "train.stop_after=4").out
    assert f"{NEWEST / name} is damaged" in out and "Resuming from step 2" in out
    assert losses() == expected and names() == ["2", "4", "4.damaged"]


def test_with_no_whole_checkpoint_the_run_does_not_quietly_start_again(train):
    k3mega(*train, "train.stop_after=2")
    harm_block(Path("run/checkpoints/step_00000002"), "weights/lm_head.weight")
    assert "No checkpoint of this run is whole" in refused(*train)
    assert "is damaged" in refused("eval", "run")
    assert len(metrics()) == 2 and names() == ["2"]


def test_a_failed_read_is_not_taken_for_damage(train, monkeypatch):
    k3mega(*train, "train.stop_after=4")

    def stale(_paths):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(store, "checksums", stale)
    outcome = Running(*train).wait()
    assert outcome.code == 1 and "cannot read a checkpoint" in outcome.err and names() == ["2", "4"]


def test_damage_that_one_rank_meets_turns_all_back_and_stops_no_export_that_does_not_need_it(train):
    k3mega(*(arguments := [*train, "parallel.dp=2", "train.stop_after=4"]))
    expected = losses()
    harm_block(NEWEST, "exp_avg/lm_head.weight")
    (NEWEST / ".metadata").unlink()
    assert ".metadata is damaged or missing. Only other" in k3mega("export", "run", "out").err
    assert "Resuming from step 2" in k3mega(*arguments, "train.stop_after=5").out
    assert losses()[:4] == expected and "4.damaged" in names()


def in_format_1(checkpoint):
    """The first release's checkpoints have only PyTorch's table."""
    manifest = json.loads((checkpoint / store.MANIFEST).read_text()) | {"format": 1}
    (checkpoint / "blocks.npy").unlink(missing_ok=True)
    manifest["files"] = store.checksums([*checkpoint.glob("*.distcp"), checkpoint / ".metadata"])
    (checkpoint / store.MANIFEST).write_text(json.dumps(manifest | {"crc": store._own_crc(manifest)}))


def test_loading_runs_no_code(train):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    k3mega(*train, "train.stop_after=4")
    (NEWEST / "common.pt").write_bytes(pickle.dumps(Trap()))  # megatron-core's own loader would unpickle it
    (NEWEST / ".metadata").write_bytes(pickle.dumps(Trap()))
    k3mega(*train, "train.stop_after=5", "checkpoint.keep=9")
    in_format_1(NEWEST)
    assert "it would call posix.mkdir" in refused("eval", NEWEST)
    assert not Path("sprung").exists()


def test_format_1_with_the_strides_that_a_newer_torch_stores_resumes_and_is_checked_whole(train, monkeypatch):
    state = TensorProperties.__getstate__
    with monkeypatch.context() as patch:
        patch.setattr(TensorProperties, "__getstate__", lambda self: (*state(self)[:5], (1,)))
        k3mega(*train, "train.stop_after=4")
    expected = losses()
    for checkpoint in Path("run/checkpoints").iterdir():
        in_format_1(checkpoint)
    flip_a_bit(NEWEST / "__0_0.distcp")
    assert "Resuming from step 2" in k3mega(*train, "train.stop_after=4").out and losses() == expected


def test_a_write_that_fails_on_one_rank_harms_no_earlier_checkpoint(train, monkeypatch):
    arguments = [*train, "parallel.dp=2", "checkpoint.keep=1"]
    k3mega(*arguments, "train.stop_after=2")
    save = saver.save_blocks

    def with_no_room(path, boxes, rank):
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        return save(path, boxes, rank)

    with monkeypatch.context() as patch:
        patch.setattr(saver, "save_blocks", with_no_room)
        assert "File too large. The earlier ones are whole" in refused(*arguments)
    assert "2" in names() and "4" not in names()
    assert "Resuming from step 2" in k3mega(*arguments).out and names() == ["8"]


def test_training_goes_on_during_a_save_which_holds_the_step_it_began_at(train, monkeypatch):
    k3mega(*train, "run.dir=plain")
    save = saver.save_blocks

    def once_training_has_moved_on(path, *others):
        wait_for(lambda: steps_logged() >= 3)
        return save(path, *others)

    with monkeypatch.context() as patch:
        patch.setattr(saver, "save_blocks", once_training_has_moved_on)
        k3mega(*train, "train.stop_after=3")
    Path("run/checkpoints/step_00000003").rename("elsewhere")
    k3mega(*train)
    assert losses() == losses("plain")


def test_checkpoints_by_the_clock_and_phase_ends_stay(train):
    phases = [f"curriculum.phases.{name}={{seq_len: 16, batch_tokens: 16, tokens: 48}}" for name in "ab"]
    arguments = [each for each in train if not each.startswith("curriculum.")]
    k3mega(*arguments, *phases, "checkpoint.every=0", "checkpoint.every_minutes=1e-9", "checkpoint.keep=2")
    assert names() == ["3", "5", "6"]


@pytest.mark.slow
@pytest.mark.long
def test_twenty_kills_change_no_bit(train):
    arguments = [*train, "parallel.dp=2", "parallel.ep=2", "precision=bf16", "curriculum.tokens=51200"]
    k3mega(*arguments, "run.dir=undisturbed")
    rng, inside_a_save = random.Random(0), 0
    for kill in range(20):
        running, goal = Running(*arguments), steps_logged() + rng.randint(0, 2)
        wait_for(lambda goal=goal: steps_logged() > goal or rng.random() < 0.002)
        if kill % 2:
            wait_for(lambda: list(Path("run/checkpoints").glob("*.partial/*")))
        else:
            time.sleep(rng.uniform(0, 0.1))
        os.kill(running.process.pid, signal.SIGKILL)
        assert running.wait().code == -signal.SIGKILL
        inside_a_save += bool(list(Path("run").glob("checkpoints/*.partial")))
    k3mega(*arguments)
    assert inside_a_save >= 5 and losses() == losses("undisturbed")

    def state(trainer):
        return optimiser_state(trainer.optimiser) | gather_whole(trainer.model.boxes())

    actual, expected = (with_trainer([*arguments, f"run.dir={name}"], state) for name in ("run", "undisturbed"))
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def test_megatron_core_reads_a_checkpoint_as_we_do(trained):
    from megatron.core import dist_checkpointing

    folder, name = find_model(trained).folder, "model.embed_tokens.weight"

    def both():
        ours = read_whole(CheckpointReader(folder), name, (272, 32), torch.float32)
        wanted = dist_checkpointing.ShardedTensor.from_rank_offsets(f"weights/{name}", torch.zeros(272, 32))
        return ours, dist_checkpointing.load({"it": wanted}, str(folder))["it"]

    ours, theirs = launch(both, 1, isolate=True)
    assert torch.equal(ours, theirs) and ours.std() > 0


def test_a_table_that_is_used_again_names_the_new_values(train):
    from torch.distributed import checkpoint as dcp

    k3mega(*train, "train.stop_after=4")

    def both():
        theirs = {"weights/lm_head.weight": torch.zeros(272, 32)}
        dcp.load(theirs, checkpoint_id=NEWEST)
        return theirs.popitem()[1], read_whole(CheckpointReader(NEWEST), "lm_head.weight", (272, 32), torch.float32)

    assert torch.equal(*launch(both, 1, isolate=True))


@pytest.mark.slow
def test_a_few_faults_of_the_soak():
    done = subprocess.run(
        [sys.executable, REPOSITORY / "tools/soak.py", "--faults", "8"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(json.loads(done.stdout.splitlines()[-1])["faults"].values()) >= 8

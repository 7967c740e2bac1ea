"""Runs that share prefixes learn what the same runs do with `data.share_prefixes=false`."""

import pytest

from k3mega.config.compose import compose
from tests.support.chats import PACKABLE
from tests.support.folders import write_folder
from tests.support.models import SMALL
from tests.support.program import k3mega, metrics, refused
from tests.support.rl_runs import rl_run

MODEL = compose([*SMALL, "model.layers=2", *PACKABLE]).model
RUN = ("init.from=source", "optim.lr=1e-3", "rl.steps=2", "curriculum.seq_len=384", "env.held_out=0")
DISTILL = "method=distill distill.teachers.a={from:teacher}"
slow = pytest.mark.slow
long = (pytest.mark.slow, pytest.mark.long)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param("rl.objective=gspo rl.kl_weight=0.1", marks=slow),
        # Each of the four ranks computes a prompt, so it takes more samples to save half.
        pytest.param(f"{DISTILL} parallel.cp=2 parallel.dp=2 rl.samples=6", marks=long),
        pytest.param(DISTILL, marks=long),
        pytest.param("parallel.dp=2 parallel.ep=2 lora.rank=2 rl.kl_weight=0.1", marks=long),
    ],
)
def test_sharing_changes_no_count_and_no_update_and_a_run_may_take_it_up_when_it_resumes(changes):
    write_folder(MODEL)
    write_folder(MODEL.model_copy(update={"layers": 3}), "teacher")
    arguments = rl_run(*RUN, *changes.split())
    assert "refixes" not in k3mega(*arguments, "data.share_prefixes=false", "run.dir=separate").out
    k3mega(*arguments, "data.share_prefixes=false", "train.stop_after=1")
    assert "Prefixes are shared" in k3mega(*arguments).out

    separate, shared = metrics("separate")[1], metrics()[1]
    assert shared["shared_prefix_saving"] > 0.5 and "shared_prefix_saving" not in separate
    for name in ("data_hash", "tokens", "pads", "trained_tokens", "reward"):
        assert shared[name] == separate[name], name
    for name in ("loss", "grad_norm", "max_expert_load", *(key for key in separate if key.startswith("objective/"))):
        assert shared[name] == pytest.approx(separate[name], rel=1e-4, abs=1e-6), name


def test_asking_for_it_where_it_cannot_apply_is_refused():
    assert "because the loss of" in refused("train", "data.share_prefixes=true", "model.moe.balancing=aux_loss")

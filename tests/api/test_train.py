"""`k3mega.api` inside a user's program."""

import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from k3mega import api
from tests.support.models import small_run
from tests.support.oracle import K3_SMALL, KIMI_LINEAR_SMALL
from tests.support.program import (
    PROGRAM,
    REPOSITORY,
    Running,
    in_a_process,
    k3mega,
    losses,
    metrics,
    refused,
    steps_logged,
)

TWO_PHASES = [f"curriculum.phases.{name}={{seq_len: 32, batch_tokens: 128, tokens: 256}}" for name in "ab"]


@pytest.fixture
def overrides(corpus):
    return small_run(corpus, "model.layers=2", "curriculum.tokens=2048", "eval.retrieval_samples=0")[1:]


def without(overrides, prefix):
    return [each for each in overrides if not each.startswith(prefix)]


class Counter(api.Callback):
    name = "counter"

    def __init__(self):
        self.state, self.calls = {"steps": 0}, []

    def start(self):
        self.calls.append("start")

    def after_step(self, metrics):
        self.state["steps"] += 1
        metrics["counted"] = torch.tensor(self.state["steps"])

    def close(self):
        self.calls.append("close")


class Noise(api.ExampleSource):
    def example(self, index):
        return api.Example(np.random.default_rng(index).integers(256, size=5 + index % 90))


def test_the_docs_name_all_that_is_public():
    page = (REPOSITORY / "docs/api.md").read_text()
    assert [name for name in api.__all__ if f"`{name}" not in page] == []
    assert (REPOSITORY / "k3mega/py.typed").exists()


@pytest.mark.slow
def test_one_program_trains_again_and_again_as_the_command_does(overrides):
    k3mega("train", *overrides, "run.dir=command")

    def program():
        torch.set_num_threads(4)
        torch.rand(2000, 2000).exp_()  # OpenMP's threads are now running, and ranks are forked all the same
        handler = signal.getsignal(signal.SIGTERM)
        with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
            api.train([*overrides, "parallel.dp=2", "run.dir=two"])
        torch.set_num_threads(1)
        with pytest.raises(api.DivergedError):
            api.train([*overrides, "optim.lr=1e30", "optim.warmup=0", "train.max_skipped_steps=1", "run.dir=bad"])
        thread = threading.Thread(target=api.train, args=([*overrides, "train.stop_after=2"],))
        thread.start()
        thread.join()
        assert len(metrics()) == 2 and api.train(overrides) == Path("run")
        assert signal.getsignal(signal.SIGTERM) == handler and not torch.distributed.is_initialized()

    in_a_process(program)
    assert losses() == losses("command")
    assert dict(losses("two")) == pytest.approx(dict(losses()), abs=1e-4)


def test_a_callbacks_state_is_saved_under_its_name_and_not_its_classs(overrides):
    phased = [*without(overrides, "curriculum."), *TWO_PHASES]

    def program():
        api.train([*phased, "train.stop_after=3"], callbacks=[first := Counter()])
        assert first.calls == ["start", "close"] * 2
        api.train(phased, callbacks=[type("Renamed", (Counter,), {})()])

    in_a_process(program)
    assert [line["counted"] for line in metrics()] == [1, 2, 3, 4]
    saved = json.loads(Path("run/checkpoints/step_00000004/k3mega.json").read_text())
    assert saved["state"]["callbacks"]["counter"] == {"steps": 4}


def test_a_callback_on_one_rank_saves_and_ends_the_run_for_good(overrides):
    class Impatient(api.Callback):
        first_rank_only = True

        def after_step(self, metrics):
            {1: self.run.request_save, 3: self.run.request_stop}.get(metrics["step"], lambda: None)()

    outcome = in_a_process(lambda: api.train([*overrides, "parallel.dp=2"], callbacks=[Impatient()]) and None)
    assert sorted(path.name[-1] for path in Path("run/checkpoints").iterdir()) == ["1", "3"]
    assert Path("run/outcome").read_text() == "done\n" and "A callback stopped the run after step 3" in outcome.out


def test_ctrl_c_saves_and_then_reaches_the_program(overrides):
    class Interrupting(api.Callback):
        def before_step(self):
            os.kill(os.getpid(), signal.SIGINT)

    def program():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            api.train(overrides, callbacks=[Interrupting()])
        assert Path("run/checkpoints/step_00000001").exists()
        api.train(overrides)

    in_a_process(program)
    assert len(metrics()) == 4


def test_a_run_does_not_carry_on_without_its_own_source_but_a_branch_may(overrides):
    own = without(overrides, "data.path")
    in_a_process(lambda: api.train([*own, "train.stop_after=2"], source=Noise()) and None)
    assert "val_loss" not in metrics()[-1]
    assert "trained with the source Noise" in refused("train", "--resume", "run")
    out = k3mega("train", *overrides, "init.from=run", "init.branch=true", "run.dir=branch").out
    assert "its data starts from the beginning" in out and len(metrics("branch")) == 2


def test_a_source_that_forbids_reading_ahead_sees_every_update(overrides):
    class Live(api.BatchSource):
        may_read_ahead = False

        def next_batch(self, phase, rows, seq_len):
            logged.append(len(metrics()))
            return api.GlobalBatch.of([[api.Example(np.arange(seq_len))]] * rows)

        def state(self):
            return {}

        def restore(self, state):
            pass

    def program():
        api.train(without(overrides, "data.path"), source=Live())
        assert logged == [0, 1, 2, 3]

    logged = []
    in_a_process(program)


def source_of(example):
    return type("Mine", (api.ExampleSource,), {"example": lambda _, index: example(index)})()


def objective_of(losses, **attributes):
    return type("Mine", (api.Objective,), {"losses": lambda _, predictions: losses(predictions), **attributes})()


def callback_of(after_step, **attributes):
    return type("Mine", (api.Callback,), {"after_step": after_step, **attributes})()


MISTAKES = {
    "outside the model's vocabulary of 272": {"source": source_of(lambda _: api.Example([1, 272]))},
    "gave a list. Return an Example": {"source": source_of(lambda _: [1, 2])},
    "give it weight 0": {"source": source_of(lambda _: api.Example([1, -100]))},
    "need the same extras": {"source": source_of(lambda n: api.Example([1, 2], extras={"a": [1, 1]} if n else {}))},
    "one value for each token": {"objective": objective_of(lambda x: -x.log_probs.mean())},
    "have no gradient": {"objective": objective_of(lambda x: -x.log_probs.detach())},
    "its metric_names are": {"objective": objective_of(lambda x: -x.log_probs, metric_names=("forgotten",))},
    "no `name` to save it under": {"callbacks": [callback_of(lambda self, _: self.state.update(a=1))]},
    "The state of a cannot be saved": {"callbacks": [callback_of(lambda self, _: self.state.update(a={1}), name="a")]},
    "added a set to the metrics": {"callbacks": [callback_of(lambda _, metrics: metrics.update(a={1}))]},
    "under the name counter": {"callbacks": [Counter(), Counter()]},
    "was given the class Counter": {"callbacks": [Counter]},
}


def test_each_mistake_in_a_users_part_is_named(overrides):
    def program():
        for words, parts in MISTAKES.items():
            with pytest.raises(api.UserError, match=words):
                api.train(without(overrides, "data.path") if "source" in parts else overrides, **parts)
        for words, wrong in {"cannot apply": overrides, "Add run.dir=": [], "a list of strings": "seed=1"}.items():
            with pytest.raises(api.UserError, match=words):
                api.train(wrong, source=Noise())

    in_a_process(program)


def test_a_source_that_differs_between_ranks_is_refused(overrides):
    def example(index):
        """Only the first rank's examples share a prefix, so the ranks' micro-batches differ in number and size."""
        return api.Example(np.random.default_rng(index * torch.distributed.get_rank()).integers(9, size=32))

    arguments = [*without(overrides, "data.path"), "parallel.tp=2", "data.share_prefixes=true"]
    outcome = Running(program=lambda _: api.train(arguments, source=source_of(example))).wait()
    assert "UserError: The source gave different batches on different ranks" in outcome.err and metrics() == []


def assert_scores_as_the_oracle(model, folder):
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"]
    wanted = expected["logits"][:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].numpy()
    found = model.log_probs([ids[0], ids[1][:1], ids[1][:30], *[ids[1]] * 12])
    np.testing.assert_allclose(
        np.concatenate(found), np.concatenate([wanted[0], wanted[1][:29], *[wanted[1]] * 12]), atol=1e-3
    )


def test_two_loaded_models_score_side_by_side_and_training_goes_on_beside_them(overrides):
    def program():
        first, second = api.load(K3_SMALL), api.load(KIMI_LINEAR_SMALL)
        trained = api.load(api.train([*overrides, "train.stop_after=1"]))
        assert_scores_as_the_oracle(first, K3_SMALL)
        assert_scores_as_the_oracle(second, KIMI_LINEAR_SMALL)
        assert trained.encode("aé") == [97, 195, 169] and trained.log_probs([]) == []
        with pytest.raises(api.UserError, match="has no tokenizer"):
            first.encode("a")
        with pytest.raises(api.UserError, match="Document 1 has token id 128"):
            first.log_probs([[1], [128]])

    in_a_process(program)


@pytest.mark.slow
def test_a_model_of_another_layout_loaded_during_training_disturbs_nothing(overrides):
    class Teacher(api.Callback):
        def start(self):
            self.model = api.load(K3_SMALL, ["parallel.cp=2", "parallel.ep=2", "parallel.pp=2"])

        def after_step(self, metrics):
            assert_scores_as_the_oracle(self.model, K3_SMALL)
            metrics["own"] = self.run.log_probs([list(b"import os")])[0]

    layout = [*overrides, "parallel.tp=2", "parallel.dp=2", "train.stop_after=2"]
    k3mega("train", *layout, "run.dir=alone")

    def program():
        api.train(layout, callbacks=[Teacher()])
        np.testing.assert_allclose(api.load("run").log_probs([list(b"import os")])[0], metrics()[-1]["own"], atol=1e-4)

    in_a_process(program)
    assert losses() == losses("alone")


def test_a_callback_keeps_its_loaded_model_and_starts_each_run_with_its_first_state(overrides):
    class Teacher(api.Callback):
        name, state, model = "teacher", {"steps": 0}, None

        def after_step(self, metrics):
            self.model = self.model or api.load(K3_SMALL)
            self.model.log_probs([[1, 2, 3]])
            self.state["steps"] += 1

    def program():
        teacher = Teacher()
        for name in "ab":
            api.train([*without(overrides, "curriculum."), *TWO_PHASES, f"run.dir={name}"], callbacks=[teacher])
            assert teacher.state == {"steps": 4}

    in_a_process(program)


def test_scoring_that_could_race_or_hang_is_refused(overrides):
    class Probe(api.Callback):
        first_rank_only = True

        def after_step(self, metrics):
            self.run.log_probs([[1, 2]])

    def program():
        with pytest.raises(api.UserError, match="first_rank_only = False"):
            api.train([*overrides, "parallel.dp=2", "run.dir=two"], callbacks=[Probe()])
        teacher = api.load(K3_SMALL)
        scored = source_of(lambda _: api.Example([1, 2], extras={"teacher": [0, *teacher.log_probs([[1, 2]])[0]]}))
        with pytest.raises(api.UserError, match="may_read_ahead = False"):
            api.train(without(overrides, "data.path"), source=scored)

    in_a_process(program)


def test_bad_validation_examples_are_refused_before_the_first_step(overrides):
    bad = {"token id 300": api.Example([1, 300]), "gave a list": [1, 2], "weight above 0": api.Example([1, 2], [0, 0])}

    def program():
        for words, example in bad.items():
            source = Noise()
            source.validation_examples = lambda example=example: [example]
            with pytest.raises(api.UserError, match=words):
                api.train(without(overrides, "data.path"), source=source)

    in_a_process(program)
    assert not steps_logged()


@pytest.mark.parametrize(
    ("inner", "words"), [("{_target_: nope.X}", "cannot be imported"), ("{_target_: z_loss.ZLoss, wait: 1}", "wait")]
)
def test_an_arguments_own_target_is_checked_before_the_queue(inner, words):
    arguments = ["--config-dir", REPOSITORY / "examples", "recipe=reversals", f"objective.weight={inner}"]
    assert words in refused("train", *arguments, "--check", 1)


@pytest.mark.slow
def test_a_callbacks_module_may_import_megatron_at_its_top(overrides):
    """It needs a new interpreter, since this one has imported megatron-core through k3mega."""
    Path("early.py").write_text(
        "from megatron.core import parallel_state\nfrom k3mega.api import Callback\nclass Early(Callback): pass\n"
    )
    own = [*overrides, "train.stop_after=2"]
    subprocess.run([PROGRAM, "train", *own, "callbacks.early._target_=early.Early"], check=True)
    k3mega("train", *own, "run.dir=plain")
    assert losses() == losses("plain")

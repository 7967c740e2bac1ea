import json
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

from k3mega.config.compose import compose
from k3mega.config.tree import as_yaml
from k3mega.job.settings import load_config
from k3mega.job.train.sweep import members
from tests.support.chats import write_lines
from tests.support.models import small_run
from tests.support.program import REPOSITORY, Running, k3mega, metrics, refused

BRIEF = ["model.layers=2", "curriculum.tokens=1024", "eval.retrieval_samples=0"]


@pytest.mark.slow
def test_a_sweep_skips_resumes_and_is_grouped_in_mlflow(corpus):
    sweep = [*small_run(corpus, *BRIEF, "logging.mlflow=true", "ablation=none,[swiglu,no_attn_res]", "seed=1,2"), "-m"]
    finished = Path("run/ablation=none,seed=2")
    k3mega(*small_run(corpus, *BRIEF, "seed=2", f"run.dir='{finished}'"))
    before = (finished / "metrics.jsonl").stat().st_mtime_ns
    k3mega(*sweep, "train.stop_after=1")
    shutil.move("run", "moved")
    out = k3mega(*sweep, "run.dir=moved").out
    assert out.count("is skipped") == 1 and out.count("Resuming from step 1") == 3
    assert Path("moved", finished.name, "metrics.jsonl").stat().st_mtime_ns == before

    client = MlflowClient(f"sqlite:///{Path('moved/mlflow.db').resolve()}")
    runs = {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("k3mega").experiment_id])
    }
    parent = runs.pop("moved").info.run_id
    assert set(runs) == {f"ablation={name},seed={n}" for name in ("none", "swiglu+no_attn_res") for n in (1, 2)}
    for name, run in runs.items():
        assert run.data.tags["mlflow.parentRunId"] == parent and run.info.status == "FINISHED"
        assert run.data.metrics["loss/val_loss"] == metrics(f"moved/{name}")[-1]["val_loss"]
    rows = json.loads(k3mega("compare", "moved", "--json").out)["rows"]
    assert [(row["run"], row["seeds"]) for row in rows] == [("baseline", [1, 2]), ("no_attn_res+swiglu", [1, 2])]


def test_a_diverged_run_does_not_stop_the_sweep_and_a_changed_one_is_not_skipped():
    write_lines("text.jsonl", [{"text": f"Document {n}. " * 8} for n in range(100)])
    sweep = [
        *small_run("text.jsonl", *BRIEF, "optim.lr=1e30,1e-3", "optim.warmup=0", "train.max_skipped_steps=1"),
        "-m",
    ]
    outcome = Running(*sweep).wait()
    assert outcome.code == 3 and "1 of 2 runs diverged" in outcome.err
    assert "val_loss" in metrics("run/optim.lr=0.001")[-1] and outcome.out.count("Preparing") == 1
    assert "optim.lr=1e+30 (diverged at step" in k3mega("compare", "run").out
    assert "optim.momentum: was 0.95, is now 0.9" in refused(*sweep, "optim.momentum=0.9")
    assert "curriculum.tokens: was 1024, is now 2048" in refused(*sweep, "curriculum.tokens=2048")

    grown = [*sweep[1:-1], "seed=1,2", "optim.lr=1e-3,1e-2", "checkpoint.keep=1"]
    assert sorted(Path(compose(job).run.dir).name for job, _ in members(grown)) == [
        "optim.lr=0.001",
        "optim.lr=0.001,seed=2",
        "optim.lr=0.01,seed=1",
        "optim.lr=0.01,seed=2",
    ]


def test_one_job_of_a_sweep_has_the_folder_that_it_has_in_the_whole(corpus):
    sweep = ["model.scale=3.3e4,7e4", "optim.lr=1e-3,1e-2", f"data.path={corpus}", "run.dir=ladder"]
    alone = k3mega("train", "-m", "--job", 3, *sweep, "train.deadline=1e12", "--check", 1)
    assert alone.out.strip() == str(load_config(list(members(sweep))[2][0])[1].resolve())
    assert alone.out.strip().endswith("model.scale=70000.0,optim.lr=0.001") and "Job 3 of 4." in alone.err
    assert "Add -m" in refused("train", "--job", 1)


def folders_of(sweep):
    """Of its jobs, which are then made to look started."""
    jobs = [load_config(job)[:2] for job, _ in members([*sweep.split(), "run.dir=d"])]
    for config, folder in jobs:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.yaml").write_text("# k3mega run folder, format 1.\n" + as_yaml(config))
    return [str(folder.relative_to("d")) for _, folder in jobs]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("optim.lr=1,2", "optim.lr=1 seed=1,2 eval.every=7 parallel.dp=2", ["optim.lr=1", "seed=2"]),
        ("optim.lr=1,2", "optim.lr=1 parallel.dp=1,2", ["parallel.dp=1", "parallel.dp=2"]),
        ("init.from={} optim.lr=1,2", "init.from={} optim.lr=2 seed=1,2", ["optim.lr=2", "seed=2"]),
        ("ablation=none,swiglu", "ablation=swiglu", ["ablation=swiglu"]),
        ("seed=2,3", "seed=4", ["seed=4"]),
        ("seed=2,3", "", ["baseline"]),
        (
            "ablation=none,no_attn_res",
            "ablation=none,no_attn_res model.attn_res_block=1,3",
            [*(f"ablation=none,model.attn_res_block={size}" for size in (1, 3)), "ablation=no_attn_res"],
        ),
        (
            "seed=1,2",
            "ablation=none,sign_bias model.moe.sign_step=0.001,0.1",
            ["seed=1", *(f"ablation=sign_bias,model.moe.sign_step={step}" for step in (0.001, 0.1))],
        ),
    ],
)
def test_a_changed_sweep_trains_only_what_is_new(before, after, expected):
    source = REPOSITORY / "tests/fixtures/k3-small"
    folders_of(before.format(source))
    assert folders_of(after.format(source)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("parallel.dp=1,2", "would share runs/tiny"),
        ("seed=1,1 run.dir=a", "only once"),
        ("--check 1", "ablate.sh"),
        ("seed=1,2 --job 3", "only 2 jobs, so there is no job 3"),
        ("seed=range(0)", "no jobs"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused(arguments, message):
    assert message in refused("train", "-m", *arguments.split())

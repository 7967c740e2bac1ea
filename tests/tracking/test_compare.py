import json
from pathlib import Path

import pytest

from k3mega.config.compose import compose
from k3mega.config.tree import as_yaml
from k3mega.evaluate.report import save_report
from tests.support.program import k3mega, refused


def write_run(name, val_loss, *overrides, steps=2):
    """A run of two steps, as training leaves it."""
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    config = compose(["curriculum.tokens=4096", f"run.dir={folder}", *overrides])
    (folder / "config.yaml").write_text("# k3mega run folder, format 1.\n" + as_yaml(config))
    lines = [{"step": n, "tokens": 2048 * n, "seq_len": 256, "loss": 5.0 - n, "tokens_per_s": 10.0 * n} for n in (1, 2)]
    lines[1] |= {"val_loss": val_loss, "by_layer/gradient_norm": [1.0, None, 0.5]}
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines[:steps]) + '{"step": 3')


def compared(*arguments):
    return {row["run"]: row for row in json.loads(k3mega("compare", "--json", *arguments).out)["rows"]}


def test_seeds_share_a_row_and_are_compared_in_pairs():
    for seed, loss in enumerate([2.0, 3.0, 4.0]):
        write_run(f"z{seed}", loss, f"seed={seed}", f"checkpoint.every={seed}")
        write_run(f"a{seed}", loss + 0.1 * (seed + 1), f"seed={seed}", "ablation=no_latent")
    write_run("early", 0.0, "seed=9", steps=1)
    write_run("not started", 0.0, "seed=8", steps=0)
    rows = compared("runs", "runs/z0", "--metric", "by_layer/gradient_norm", "--metric", "tokens_per_s")
    assert list(rows) == ["baseline", "no_latent", "baseline (stopped at step 1)"]
    baseline, ablated, early = rows.values()
    assert baseline["seeds"] == [0, 1, 2] and baseline["val_loss"] == {"mean": 3.0, "sd": 1.0}
    assert ablated["val_loss_minus_first"] == pytest.approx({"mean": 0.2, "sd": 0.1})
    assert (baseline["train_loss"]["mean"], baseline["tokens_per_s"], early["val_loss"]) == (3.0, 15.0, None)
    assert baseline["parameters"] == json.loads(k3mega("plan", "--json").out)["parameters"] != ablated["parameters"]
    assert 6 < baseline["flops_per_token"] / baseline["parameters"]["active"] < 7
    assert Path("compare.png").read_bytes().startswith(b"\x89PNG")
    assert "+0.2000 ± 0.1000" in k3mega("compare", "runs").out and Path("runs/compare.png").exists()


def test_rows_are_named_by_what_differs_and_a_diverged_seed_is_not_averaged_away():
    write_run("a", 1.0, "model.attn_res_block=1")
    write_run("b", 1.0, "model.attn_res_block=2")
    write_run("b again", 1.0, "model.attn_res_block=2")
    write_run("c", 1.0, "ablation=no_attn_res")
    write_run("d", None, "ablation=no_attn_res", "seed=2")
    rows = compared("runs")
    assert list(rows) == ["model.attn_res_block=1", "model.attn_res_block=2", "no_attn_res"]
    assert rows["model.attn_res_block=2"]["val_loss"] == {"mean": 1.0, "sd": None}
    assert rows["no_attn_res"]["val_loss"] is None


def test_a_balancing_rules_setting_names_only_the_runs_that_use_it():
    write_run("a", 1.0)
    write_run("a again", 2.0, "seed=2", "model.moe.sign_step=0.01")
    write_run("b", 1.0, "ablation=aux_loss")
    for step in (0.001, 0.01):
        write_run(f"c{step}", 1.0, "ablation=sign_bias", f"model.moe.sign_step={step}")
    rows = compared("runs")
    assert list(rows) == ["baseline", "aux_loss", *(f"sign_bias model.moe.sign_step={n}" for n in (0.001, 0.01))]
    assert rows["baseline"]["val_loss"]["mean"] == 1.5


def test_rows_that_differ_in_much_are_named_by_a_folder_of_their_own():
    for seed in (1, 2):
        write_run(f"a/seed={seed}", 1.0, f"seed={seed}")
        write_run(f"b/seed={seed}", 1.0, f"seed={seed}", "model=narrow")
        write_run(f"b/half {seed}", 1.0, f"seed={seed}", "model=half_tiny")
    assert list(compared("runs")) == ["runs/a", "runs/b/half 1", "runs/b/seed=1"]


def test_mistakes_are_named():
    assert "nowhere is not a folder" in refused("compare", "nowhere")
    assert "holds no run" in refused("compare", ".")
    write_run("a", 1.0)
    assert "Try val_loss" in refused("compare", "runs", "--metric", "valloss")
    assert "cannot be written" in refused("compare", "runs", "--out", "curves.what")
    write_run("b", 1.0, "seed=2")
    for name, length in (("a", 256), ("b", 2048)):
        save_report(Path("runs", name, "eval/step_00000002.json"), {"step": 2, "seq_len": length, "loss": 1.0})
    assert "runs/b at 2,048 tokens" in refused("compare", "runs", "--metric", "eval")
    log = Path("runs/b/metrics.jsonl")
    whole = log.read_text()
    log.write_text(whole.replace("4096", '"4096"', 1))
    assert "Step 2 of runs/b/metrics.jsonl is damaged" in k3mega("compare", "runs").err
    with Path("runs/a/config.yaml").open("a") as file:
        file.write("{")
    assert "config.yaml cannot be read" in refused("compare", "runs")


def test_scores_stay_with_their_model_and_their_settings():
    def report(value, **others):
        return {"step": 2, "loss": None, "tasks": [{"task": "toy", "metric": "acc", "value": value}]} | others

    write_run("a", 1.0)
    save_report(Path("runs/a/eval/step_00000002_eval_1.json"), report(0.5, model="a", is_of_this_run=True))
    save_report(Path("runs/a/eval/step_00000002_eval_2.json"), report(1.0, model="a", task_settings="task_limit=1"))
    save_report(Path("runs/a/eval/step_00000009_eval_1.json"), report(0.7, model="mean", is_of_this_run=False))
    rows = json.loads(k3mega("compare", "--json", "runs").out)["benchmarks"]
    assert {row["model"]: {key: x["mean"] for key, x in row["scores"].items()} for row in rows} == {
        "baseline": {"toy/acc": 0.5, "toy/acc (task_limit=1)": 1.0},
        "mean": {"toy/acc": 0.7},
    }


def test_branches_from_different_steps_of_one_run_are_not_repeats():
    for step in (4, 16):
        write_run(str(step), 1.0, "init.from=stable", "init.branch=true")
        settings = Path("runs", str(step), "config.yaml")
        settings.write_text(settings.read_text().replace("    step: 0\n", f"    step: {step}\n"))
    assert sorted(compared("runs")) == ["init.parent.step=16", "init.parent.step=4"]

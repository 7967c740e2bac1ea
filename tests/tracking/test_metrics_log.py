"""Damage to `metrics.jsonl` costs only the lines that it touches."""

import random
from pathlib import Path

import pytest

from k3mega.tracking import metrics_log
from k3mega.tracking.metrics_log import METRICS, encode, last_line, read_metrics, rewind
from tests.support.models import small_run
from tests.support.program import k3mega

LOG = Path(METRICS)


def steps_in(folder="."):
    return [line["step"] for line, _ in read_metrics(Path(folder))]


@pytest.mark.parametrize("seed", range(60))
def test_a_resume_keeps_every_whole_line_up_to_its_step(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(metrics_log, "_TAIL_BYTES", rng.choice([7, 100, 10**6]))
    lines = {step: encode({"step": step, "pad": "x" * rng.randrange(150)}).encode() for step in range(1, 13)}
    harmed = rng.sample(sorted(lines), rng.randrange(4))
    for step in harmed:
        cut = lines[step][: rng.randrange(len(lines[step]) - 2)]
        lines[step] = rng.choice([cut, cut + b"\n", bytes(40), b"\xff\n", b"[1]\n", b"[" * 5000 + b"\n"])
    content = b"".join(lines.values())
    LOG.write_bytes(content.removesuffix(b"\n") if rng.random() < 0.3 else content)
    whole, resumed = [step for step in lines if step not in harmed], rng.randint(1, 12)
    assert last_line(Path())["step"] == whole[-1]
    rewind(Path(), resumed)
    with LOG.open("a") as file:
        file.write(encode({"step": resumed + 1}))
    assert steps_in() == [*(step for step in whole if step <= resumed), resumed + 1]


def test_a_start_reads_only_the_end(monkeypatch):
    LOG.write_text("".join(encode({"step": step}) for step in range(1, 10_001)))
    parsed, parse = [], metrics_log._parsed
    monkeypatch.setattr(metrics_log, "_TAIL_BYTES", 100)
    monkeypatch.setattr(metrics_log, "_parsed", lambda line: parsed.append(line) or parse(line))
    rewind(Path(), 9990)
    assert last_line(Path()) == {"step": 9990} and len(parsed) < 100


def test_a_run_with_a_damaged_second_line_warns_and_keeps_the_rest(corpus):
    k3mega(*small_run(corpus, "eval.retrieval_samples=0"), "train.stop_after=6")
    (log := "run" / LOG).write_text(log.read_text().replace('{"step": 2,', "\0\0\0"))
    Path("run/mlflow.json").write_text("{")
    Path("run/cursors/step_00000006.json").write_text("")
    assert "has a damaged line after step 1" in k3mega("train", "--resume", "run").err
    assert steps_in("run") == [1, 3, 4, 5, 6, 7, 8] and "\0\0\0" in log.read_text()
    assert "has a damaged line" in k3mega("compare", "run").err

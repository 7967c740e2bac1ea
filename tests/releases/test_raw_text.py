"""What the first release made of a folder with a README and a CSV, which it read as two plain documents."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.corpora import texts_in
from tests.support.program import REPOSITORY, k3mega, metrics, refused


@pytest.fixture
def train():
    shutil.copytree(REPOSITORY / "tests/fixtures/raw-text", ".", dirs_exist_ok=True)
    return ["train", *json.loads(Path("overrides.json").read_text())]


def hashes(path):
    return [json.loads(line)["data_hash"] for line in Path(path).read_text().splitlines()]


def as_if_prepared_here(folder):
    path = Path(folder, "k3mega-data.json")
    manifest = json.loads(path.read_text())
    for record in manifest["request"]["inputs"]:
        file = Path("corpus", Path(record["path"]).name)
        record |= {"path": str(file.resolve()), "modified_ns": file.stat().st_mtime_ns}
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize("has_moved", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_run_resumes_on_its_own_tokens_with_a_warning(train, has_moved):
    if not has_moved:
        as_if_prepared_here(*Path("run/data").iterdir())
    out = k3mega(*train).out
    assert "Warning: The source main keeps the tokens in run/data/" in out and "corpus/README.md, corpus/a.csv" in out
    assert hashes("run/metrics.jsonl") == hashes("finished.jsonl") and len(list(Path("run/data").iterdir())) == 1


@pytest.mark.slow
def test_it_cools_down_on_them_from_its_own_rate(train):
    k3mega(*train, "init.from=run", "init.branch=true", "init.cooldown_tokens=256", "run.dir=cool")
    assert hashes("cool/metrics.jsonl") == hashes("finished.jsonl")[2:]
    assert metrics("cool")[0]["lr"] == pytest.approx((metrics()[-1]["lr"] + 0.002) / 2)


@pytest.mark.usefixtures("train")
def test_its_half_finished_preparation_is_not_continued():
    as_if_prepared_here("half")
    before = Path("half/shard_00000.bin").read_bytes()
    message = refused("prepare", "corpus", "--out", "half")
    assert "README.md is left out" in message and "--overwrite" in message
    assert Path("half/shard_00000.bin").read_bytes() == before
    k3mega("prepare", "corpus", "--out", "half", "--overwrite")
    assert len(texts_in("half")) == 40

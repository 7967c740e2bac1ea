"""A run's conversations: named columns, held-out files, what is left out, advice that works, and earlier data."""

import json
import os
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from k3mega.config.compose import compose
from k3mega.data import prepare
from k3mega.data.chats import rendering
from k3mega.data.earlier_chats import refuse_misread_chats
from k3mega.data.locate import UsedData, prepare_datasets
from k3mega.data.manifest import MANIFEST
from k3mega.data.mixture import Mixture
from k3mega.data.places import check_places
from k3mega.model_description.phases import resolve_phases
from k3mega.utils.errors import UserError
from tests.support.chats import exchange, rendered, sft_run, short_chats, write_lines
from tests.support.program import REPOSITORY, at_once, k3mega, refused, refused_at_once

PAIRS = [{"q": f"{number}?", "a": "yes", "topic": "t"} for number in range(5)]


def check(*overrides):
    return ["train", "--check", "1", *sft_run(*overrides)[1:]]


def datasets_of(*overrides, kept=UsedData()):  # noqa: B008
    config = compose(list(overrides))
    return config, prepare_datasets(config.data, Path("run"), kept, chat=config.chat_in_use)


def test_the_advice_for_other_columns_works_in_each_command():
    write_lines("chats.jsonl", PAIRS)
    assert "--columns prompt=NAME and --columns completion=NAME" in refused_at_once("render", "chats.jsonl")
    message = refused_at_once(*check())
    assert "data.columns.prompt=NAME and data.columns.completion=NAME" in message and " --" not in message

    flags = ["--columns", "prompt=q", "--columns", "completion=a"]
    assert rendered("chats.jsonl", *flags)[0] == rendered(write_lines("plain.jsonl", [exchange("0?", "yes")]))[0]
    for outcome in (
        at_once("render", "chats.jsonl", *flags),
        at_once(*check("data.columns.prompt=q", "data.columns.completion=a")),
        k3mega("prepare", "chats.jsonl", "--out", "out", "--workers", 1, *flags),
    ):
        assert outcome.code == 0 and (outcome.out + outcome.err).count("These columns are not read: `topic`.") == 1
    assert "system=sys names a column that no" in refused_at_once("render", "chats.jsonl", "--columns", "system=sys")


def test_skipping_is_suggested_only_if_something_would_be_left():
    bad = exchange("Q", "A", odd=1)
    write_lines("all.jsonl", [bad, bad])
    assert "--skip-bad" not in refused_at_once("render", "all.jsonl")
    assert "--skip-bad" not in refused("prepare", "all.jsonl", "--out", "out", "--workers", 1)
    assert "--skip-bad" in refused_at_once("render", write_lines("some.jsonl", [bad, exchange("Q", "A")]))


@pytest.mark.parametrize(
    ("records", "override", "words"),
    [
        ([exchange("long" * 99, "A")] * 3, "seed=0", "Every conversation of the source main is longer"),
        ([exchange("Q", "A") | {"label": False}], "seed=0", "No conversation has anything to learn"),
        ([*short_chats(1100), exchange("Q", "A", odd=1)], "seed=0", "line 1101"),
        ([{"text": "some text " * 9}], "data.epochs=null", "every source is plain text"),
        ([{"text": "some text " * 9}], "data.epochs=1", "no source has any"),
        (short_chats(3), "data.validation_path=long.jsonl", "data.validation_path: Every conversation"),
        (short_chats(3), "data.validation_path=./chats.jsonl", "All of its files are in the validation_path"),
        (short_chats(3), "data.validation_path=text.txt", "only one holds conversations"),
    ],
)
def test_the_check_refuses_a_job_that_would_fail_at_once(records, override, words):
    write_lines("chats.jsonl", records)
    write_lines("long.jsonl", [exchange("long" * 99, "A")])
    Path("text.txt").write_text("some text " * 9)
    assert words in refused_at_once(*check(override))


def test_a_folders_test_split_and_rows_marked_as_bad_are_left_out_and_counted():
    Path("set").mkdir()
    write_lines("set/train.jsonl", [*short_chats(4), *[{"prompt": "Q", "completion": "A", "label": False}] * 2])
    write_lines("set/chats_test.jsonl", short_chats(3))
    config, datasets = datasets_of("method=sft", "data.path=set")
    split = Mixture(config, datasets, resolve_phases(config)).splits["main"]
    assert len(split.facts) == 4 and "2 conversations are marked as bad" in split.left_out(4096)[0]
    assert "Leaving out 1 file (named like a test split" in at_once("render", "set").err
    assert len(rendered("set/chats_test.jsonl")) == 3


@pytest.mark.parametrize("method", ["sft", "pretrain"])
def test_a_validation_path_is_scored_whole_and_never_trained_on(method):
    Path("set").mkdir()
    for name, letter, count in (("all", "%", 60), ("own", "#", 3)):
        texts = [letter * 20] * count
        write_lines(f"set/{name}.jsonl", [exchange("Q", x) if method == "sft" else {"text": x} for x in texts])
    settings = [f"method={method}", "data.path=set", "curriculum.seq_len=2048", "curriculum.batch_tokens=2048"]
    config, datasets = datasets_of(*settings, "data.validation_path=set/own.jsonl")
    mixture = Mixture(config, datasets, phases := resolve_phases(config))
    rows = mixture.held_out(phases[0].name)[0].rows(2048, 1 << 20)
    assert [sum(int((row.tokens[0] == ord(letter)).sum()) for row in rows) for letter in "#%"] == [60, 0]
    split = mixture.splits["main"]
    if method == "sft":
        assert len(split.training) == len(split.facts) == 60
    else:
        assert sorted(split.training(np.arange(split.training_items)).tolist()) == [[n, 0, 21] for n in range(60)]
    with pytest.raises(UserError, match="a validation_path makes it 0"):
        check_places(compose(settings), {"main": datasets[0].fingerprint}, mixture.state())


def test_a_sweep_prepares_its_data_once_unless_the_request_differs_or_the_copy_is_damaged(capsys):
    write_lines("chats.jsonl", short_chats(8))
    write_lines("held_out.jsonl", short_chats(3))

    def open_run(name, *overrides):
        """Returns the run's dataset, and how many preparations that took."""
        config = compose(["method=sft", "data.path=chats.jsonl", "data.validation_path=held_out.jsonl", *overrides])
        (dataset,) = prepare_datasets(config.data, Path("sweep", name), chat=config.chat_in_use, sweep=Path("sweep"))
        return dataset, capsys.readouterr().out.count("Preparing")

    first, preparations = open_run("a")
    assert preparations == 2
    second, preparations = open_run("b")
    assert (second.manifest, second.validation.manifest, preparations) == (first.manifest, first.validation.manifest, 0)
    shutil.rmtree("sweep/a")
    assert open_run("b")[1] == 0 and open_run("c", "chat.thinking=false")[1] == 2
    (second.folder / "shard_00000.bin").write_bytes(b"")
    mended, preparations = open_run("d")
    assert (mended.fingerprint, preparations) == (first.fingerprint, 1)


def open_in_sweep(name):
    config = compose(["method=sft", "data.path=chats.jsonl"])
    (dataset,) = prepare_datasets(config.data, Path("sweep", name), chat=config.chat_in_use, sweep=Path("sweep"))
    return dataset


@pytest.mark.parametrize("harm", ["prepared otherwise", "index cut short"])
def test_a_sweep_passes_over_a_folder_that_no_longer_holds_what_its_name_says(harm):
    write_lines("chats.jsonl", short_chats(8))
    first = open_in_sweep("a")
    if harm == "prepared otherwise":
        k3mega("prepare", "chats.jsonl", "--no-thinking", "--overwrite", "--out", str(first.folder))
    else:
        os.truncate(first.folder / "shard_00000.idx", 40)
    assert open_in_sweep("b").fingerprint == first.fingerprint


def test_a_sweep_copies_its_data_on_a_file_system_without_links_or_permissions(monkeypatch, capsys):
    write_lines("chats.jsonl", short_chats(8))
    for function in ("link", "chmod"):
        monkeypatch.setattr(os, function, Mock(side_effect=PermissionError))
    first, second = ({x.name: x.read_bytes() for x in open_in_sweep(name).folder.glob("[!.]*")} for name in "ab")
    assert first == second and capsys.readouterr().out.count("Preparing") == 1


def test_what_the_earlier_reader_prepared_wrongly_serves_only_the_run_that_began_on_it(monkeypatch):
    write_lines("chats.jsonl", [exchange("Q", "<think>T</think>A")] * 3)
    settings, describe = ("method=sft", "data.path=chats.jsonl"), prepare.describe_request
    with monkeypatch.context() as earlier:
        earlier.setattr(rendering, "DATASET", rendering.Rules())
        earlier.setattr("k3mega.data.manifest.CHAT_FORMAT", 3)
        for module in ("prepare", "locate"):
            earlier.setattr(
                f"k3mega.data.{module}.describe_request", lambda *x: describe(*x).model_copy(update={"columns": None})
            )
        (old,) = datasets_of(*settings)[1]
    assert json.loads((old.folder / MANIFEST).read_text())["format"] == 3

    (new,) = datasets_of(*settings)[1]
    assert new.manifest.tokens == old.manifest.tokens - 3 * len("<think></think>")
    Path("chats.jsonl").touch()  # as a copy of the run's files would be
    kept = UsedData({"main": old.fingerprint}, (Path("run"),))
    assert datasets_of(*settings, kept=kept)[1][0].folder == old.folder
    with pytest.raises(UserError, match=re.escape("if data.columns changes")):
        datasets_of(*settings, "data.columns.label=none", kept=kept)
    assert "Today its files give other tokens" in refused(*sft_run(f"data.path={old.folder}", "curriculum.seq_len=512"))
    assert "--overwrite" in refused_at_once("prepare", "chats.jsonl", "--out", old.folder)


def test_the_last_releases_prepared_chats_open_unless_their_files_show_a_misreading():
    stored = REPOSITORY / "tests/fixtures/releases/ab4d2fc"
    shutil.copytree(stored / "prepared-chats", "old")
    (dataset,) = datasets_of("method=sft", "data.path=old")[1]
    refuse_misread_chats(dataset, Path(), False)  # its files are gone

    dataset.manifest.request.inputs[0].path = shutil.copy(stored / "chats.jsonl", "chats.jsonl")
    refuse_misread_chats(dataset, Path(), False)  # they give the same tokens today
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace('"role"', '"rank"', 1))
    with pytest.raises(UserError, match="Today its files are refused"):
        refuse_misread_chats(dataset, Path(), False)

"""Hugging Face tokenizers, made here so that the tests need no download."""

import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from k3mega.checkpoint.stored_tokenizer import StoredTokenizer
from k3mega.config.compose import compose
from k3mega.data.corpus import Corpus
from k3mega.data.locate import prepare_datasets
from k3mega.data.tokenizer import load_tokenizer
from tests.support.models import SMALL
from tests.support.program import k3mega, refused
from tests.support.text import bpe, short_documents, write_jsonl

DOCUMENTS = [*short_documents(200), "It says [EOS] in the middle, and 你好."]
# The interface of Kimi's tokenizer: tiktoken behind code of its own, and special tokens parsed unless asked not to.
KIMI_LIKE = """
import tiktoken
from transformers import PreTrainedTokenizer

class KimiLikeTokenizer(PreTrainedTokenizer):
    def __init__(self, **kwargs):
        ranks = {bytes([byte]): byte for byte in range(256)} | {b"in": 256}
        self.model = tiktoken.Encoding("x", pat_str=r"\\S+|\\s+", mergeable_ranks=ranks, special_tokens={"[EOS]": 257})
        super().__init__(**kwargs)
    vocab_size = 258
    def get_vocab(self):
        return {str(number): number for number in range(257)} | {"[EOS]": 257}
    def _convert_token_to_id(self, token):
        return self.get_vocab()[token]
    def encode(self, text, allow_special_tokens=True):
        return self.model.encode(text, allowed_special="all" if allow_special_tokens else set(), disallowed_special=())
    def decode(self, ids):
        return self.model.decode(ids)
    def save_vocabulary(self, folder, filename_prefix=None):
        return ()
"""


@pytest.fixture(autouse=True)
def _one_thread_and_a_private_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    write_jsonl(Path("in.jsonl"), DOCUMENTS)


def stored():
    corpus = Corpus(*prepare_datasets(compose(["data.path=out"]).data, Path()), 10**6)
    lengths = corpus.lengths(np.arange(corpus.documents))
    return [corpus.read([(document, 0, int(length))])[0].tolist() for document, length in enumerate(lengths)]


def assert_round_trip(tokenizer):
    documents, end = stored(), tokenizer.eos_token_id
    assert [tokenizer.decode(ids[:-1]) for ids in documents] == DOCUMENTS
    assert all(ids[-1] == end and end not in ids[:-1] for ids in documents)


def test_a_tokenizer_gives_whole_documents_and_keeps_spelt_specials_as_text():
    assert "model.vocab_size=512" in k3mega("prepare", "in.jsonl", "--out", "out", "--tokenizer", bpe("bpe")).out
    assert_round_trip(AutoTokenizer.from_pretrained("out/tokenizer"))
    assert "Set model.vocab_size=512" in refused("train", *SMALL, "data.path=out")
    assert "its tokenizer was bpe" in refused("prepare", "in.jsonl", "--out", "out", "--tokenizer", bpe("other", 380))


def test_a_tokenizer_with_code_of_its_own_runs_only_when_trusted():
    Path("kimi").mkdir()
    Path("kimi/tokenization_kimi.py").write_text(f"open('ran', 'w').close()\n{KIMI_LIKE}")
    settings = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.KimiLikeTokenizer", None]}, "eos_token": "[EOS]"}
    Path("kimi/tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "KimiLikeTokenizer"}))
    command = ("prepare", "in.jsonl", "--out", "out", "--tokenizer", "kimi")
    assert "--trust-remote-code" in refused(*command) and not Path("ran").exists()
    k3mega(*command, "--trust-remote-code")
    assert_round_trip(AutoTokenizer.from_pretrained("out/tokenizer", trust_remote_code=True))


SPELT = "was <s>9</s> now 7, <pad> a</s>a"
SPECIALS = ["<pad>", "</s>", "<unk>", "<s>"]


def of_kind(kind):
    """Each can match the special tokens through its ordinary vocabulary, and puts `<s>` before a text."""
    letters = sorted(set(SPELT + "".join(DOCUMENTS)) - {" "} | {"▁"})
    pieces = [*SPECIALS, *letters, "</", "s>"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(
        {
            "Unigram": lambda: models.Unigram([(piece, -9.0 * (piece not in SPECIALS)) for piece in pieces], 2),
            "BPE": lambda: models.BPE(vocabulary, [("<", "/"), ("s", ">"), ("</", "s>")], unk_token="<unk>"),
            "WordLevel": lambda: models.WordLevel(vocabulary, "<unk>"),
        }[kind]()
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit() if kind == "WordLevel" else pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    named = dict(zip(("pad_token", "eos_token", "unk_token", "bos_token"), SPECIALS, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(kind)
    return kind


@pytest.mark.parametrize("kind", ["Unigram", "BPE", "WordLevel"])
def test_text_stays_text_with_every_kind_of_model(kind):
    ours, theirs = load_tokenizer(of_kind(kind)), AutoTokenizer.from_pretrained(kind)
    (ids,) = ours.encode([SPELT])
    assert not {0, 1, 3} & set(ids) and (kind == "WordLevel" or ours.decode(ids) == SPELT)
    assert ours.encode(DOCUMENTS) == theirs(DOCUMENTS, add_special_tokens=False)["input_ids"]


def assert_the_export_gives_the_ids_of_training(name):
    ours = load_tokenizer(str(name))
    ours.save(Path("of_the_run"))
    assert AutoTokenizer.from_pretrained("of_the_run")("a b")["input_ids"] != ours.encode(["a b"])[0]
    Path("exported").mkdir()
    StoredTokenizer.of_training(Path("of_the_run"), ours.end_of_document).save(Path("exported"))
    exported = AutoTokenizer.from_pretrained("exported")
    assert exported(DOCUMENTS[:-1])["input_ids"] == ours.encode(DOCUMENTS[:-1])
    assert exported.eos_token_id == ours.end_of_document or exported.sep_token_id == ours.end_of_document
    assert load_tokenizer("exported").identity == ours.identity


def test_an_export_adds_no_token_that_training_never_saw():
    assert_the_export_gives_the_ids_of_training(of_kind("BPE"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.long),
        "google-bert/bert-base-cased",
    ],
)
def test_published_tokenizers(name):
    """It downloads them."""
    ours, theirs = load_tokenizer(name), AutoTokenizer.from_pretrained(name)
    (ids,) = ours.encode([f"{SPELT} {' '.join(theirs.all_special_tokens)}"])
    assert not set(theirs.all_special_ids) - {theirs.unk_token_id} & set(ids)
    assert ours.encode(DOCUMENTS) == theirs(DOCUMENTS, add_special_tokens=False)["input_ids"]
    assert_the_export_gives_the_ids_of_training(name)

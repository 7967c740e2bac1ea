"""Hugging Face tokenizers, made here so that the tests need no download."""

import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from k3mega.config.compose import compose
from k3mega.data.corpus import Corpus
from k3mega.data.datasets import prepare_datasets
from tests.support.models import SMALL
from tests.support.program import k3mega, refused
from tests.support.text import short_documents, write_jsonl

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


def bpe(folder, size=400):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(DOCUMENTS, size, special_tokens=["[EOS]"], show_progress=False)
    trained.enable_truncation(8)  # as some published tokenizers have it
    PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="[EOS]").save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _one_thread_and_a_private_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    write_jsonl(Path("in.jsonl"), DOCUMENTS)


def stored():
    corpus = Corpus(*prepare_datasets(compose(["data.path=out"]).data, Path()), 10**6)
    lengths = corpus.lengths(np.arange(corpus.documents))
    return [corpus.read(document, 0, int(length)).tolist() for document, length in enumerate(lengths)]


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

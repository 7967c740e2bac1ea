"""A very long document gives the tokens that it would in one piece, in bounded memory."""

import random
import resource
import subprocess
from pathlib import Path

import pytest
from tokenizers import SentencePieceBPETokenizer, SentencePieceUnigramTokenizer, Tokenizer

from k3mega.data import long_text
from k3mega.data.manifest import read_manifest
from k3mega.data.reading.inputs import standard_library
from tests.support.program import PROGRAM
from tests.support.text import bpe, short_documents


@pytest.mark.parametrize("kind", ["bytes", SentencePieceBPETokenizer, SentencePieceUnigramTokenizer])
def test_pieces_give_the_ids_of_the_whole(kind, monkeypatch):
    if kind == "bytes":
        tokenizer = Tokenizer.from_file(f"{bpe('bpe')}/tokenizer.json")
        tokenizer.no_truncation()
    else:
        tokenizer = kind()
        unknown = {"unk_token": "<unk>", "special_tokens": ["<unk>"]} if "Unigram" in kind.__name__ else {}
        tokenizer.train_from_iterator(short_documents(200), 400, show_progress=False, **unknown)
    sizes = []

    def encode(texts):
        sizes.extend(map(len, texts))
        return [tokenizer.encode(text).ids for text in texts]

    monkeypatch.setattr(long_text, "PIECE_CHARS", 500)
    monkeypatch.setattr(long_text, "_CONTEXT_CHARS", 100)
    code = "".join(path.read_text()[:9000] for path in random.Random(0).sample(standard_library(), 5))
    for text in (code, "".join(code.split()), "你好、世界。" * 999):
        assert long_text.in_pieces(text, encode).tolist() == tokenizer.encode(text).ids
    assert max(sizes) <= 1100


@pytest.mark.slow
@pytest.mark.long
def test_thirty_million_characters_under_a_memory_cap():
    text = " ".join(short_documents(2000))
    Path("a.txt").write_text((text * 200)[:30_000_000])
    command = [PROGRAM, "prepare", "a.txt", "--out", "out", "--tokenizer", bpe("bpe")]
    subprocess.run(
        command, check=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (3_500_000_000,) * 2)
    )
    assert read_manifest(Path("out")).documents == 1

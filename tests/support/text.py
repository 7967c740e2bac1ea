"""Real text for tests, and preparing it."""

import json
import random

from k3mega.data.prepare import prepare
from k3mega.data.reading.inputs import InputFile, standard_library
from k3mega.data.reading.options import ReadOptions
from k3mega.data.tokenizer import ByteTokenizer


def short_documents(count, seed=0):
    rng = random.Random(seed)
    text = " ".join(" ".join(path.read_text().split()) for path in standard_library()[:20])
    starts = (rng.randrange(len(text) - 400) for _ in range(count))
    return [text[start : start + rng.choice([1, 2, 7, 37, 51, 130, 400])].strip() or "x" for start in starts]


def write_jsonl(path, documents):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


def prepare_documents(documents, folder):
    folder.mkdir(exist_ok=True)
    prepare(
        [InputFile.at(write_jsonl(folder / "input.jsonl", documents))],
        folder / "prepared",
        ByteTokenizer(),
        ReadOptions(),
        1,
    )
    return folder / "prepared"


def bpe(folder, size=400):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(short_documents(200), size, special_tokens=["[EOS]"], show_progress=False)
    trained.enable_truncation(8)  # as some published tokenizers have it
    PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="[EOS]").save_pretrained(folder)
    return folder

"""Real text for tests, and preparing it."""

import json
import random

from k3mega.data.inputs import standard_library
from k3mega.data.prepare import prepare
from k3mega.data.readers import ReadOptions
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
    prepare([write_jsonl(folder / "input.jsonl", documents)], folder / "prepared", ByteTokenizer(), ReadOptions(), 1)
    return folder / "prepared"

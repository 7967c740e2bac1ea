"""What rendering reuses from one conversation to the next."""

import numpy as np

from k3mega.chat.conversation import Options
from k3mega.chat.k3_format import K3Format
from k3mega.chat.shapes import read_record
from k3mega.data.tokenizer import ByteTokenizer

BYTES = K3Format(ByteTokenizer())


def render(weight=1.0):
    call = {"name": "f", "arguments": {"a": "argument"}}
    reply = {"role": "assistant", "content": "reply", "reasoning": "thought", "tool_calls": [call], "weight": weight}
    record = {"messages": [{"role": "user", "content": "question"}, reply]}
    (rendered,) = BYTES.render(read_record(record, Options(thinking_effort=None)).conversation)
    return rendered


def test_tags_are_made_once_and_their_ids_need_no_conversion():
    first, second = render(), render()
    made_again = {new.text for old, new in zip(first.segments, second.segments, strict=True) if new is not old}
    assert made_again == {"question", "thought", "reply", "argument", "<|end_of_msg|>"}
    assert all(new is old and new.dtype == np.int64 for old, new in zip(first.pieces, second.pieces, strict=True))


def test_a_weight_of_minus_zero_is_stored_as_zero():
    assert not np.signbit(render(-0.0).weights).any()

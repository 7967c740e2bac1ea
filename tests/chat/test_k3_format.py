import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import mark_control_tokens, render_jinja_template

from k3mega.chat.conversation import Options
from k3mega.chat.exported import jinja_template
from k3mega.chat.k3_format import MARKERS, K3Format
from k3mega.chat.parser import Parser
from k3mega.chat.shapes import read_conversation
from k3mega.config.schema import ChatConfig
from k3mega.data.tokenizer import ByteTokenizer, load_tokenizer
from tests.support.chats import GOLDEN, exchange, kimi_vocabulary, random_record, write_tokenizer

BYTES = K3Format(ByteTokenizer())


def render(record, chat=BYTES):
    (rendered,) = chat.render(read_conversation(record, Options()))
    return rendered


def learnt(record):
    return "".join(segment.text for segment in render(record).segments if segment.weight)


def in_jinja(record):
    """The template's text. Markers in the content are guarded first, as they are when transformers tokenises a chat."""
    guarded = mark_control_tokens(record, re.compile("|".join(map(re.escape, MARKERS))))
    template, options = jinja_template(ChatConfig()), guarded.get("options", {})
    texts, _ = render_jinja_template([guarded["messages"]], guarded.get("tools"), chat_template=template, **options)
    return texts[0].replace("\U000f0000", "")


def comparable(conversation):
    """Ids are never rendered, and parts are joined."""
    messages = [
        replace(x, parts="".join(x.parts), call_id=None, calls=[replace(call, id=None) for call in x.calls])
        for x in conversation.messages
    ]
    return replace(conversation, messages=messages)


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
def test_every_golden_case(case):
    kimi = K3Format(kimi_vocabulary())
    rendered = render(case, kimi)
    assert [segment.text for segment in rendered.segments] == case["segments"]
    assert [n for n, segment in enumerate(rendered.segments) if segment.is_marker] == case["special_segments"]
    assert rendered.ids.tolist() == case["kimi_ids"]
    assert rendered.text == in_jinja(case) == BYTES.decode(render(case).ids.tolist()) == case["text"]

    parser = Parser(kimi)
    parser.feed(case["kimi_ids"])
    assert parser.problem is None
    assert kimi.render(parser.conversation())[0].text == case["text"]


@pytest.mark.parametrize("vocabulary", ["bytes", "kimi", "one that gains the markers"])
def test_parsing_what_was_rendered_gives_the_conversation_back(vocabulary):
    own = {"bytes": ByteTokenizer, "kimi": kimi_vocabulary}.get(vocabulary, lambda: load_tokenizer(write_tokenizer()))
    chat = K3Format(own())
    for seed in range(60):
        record = random_record(random.Random(seed))
        parser, conversation = Parser(chat), read_conversation(record, Options())
        parser.feed(render(record, chat).ids)
        assert parser.outcome == ("truncated" if record["options"]["add_generation_prompt"] else "finished"), seed
        assert comparable(parser.conversation()) == comparable(conversation), seed


def spells_a_marker_in_a_key(value):
    if isinstance(value, dict):
        return any(marker in key for key in value for marker in MARKERS) or spells_a_marker_in_a_key([*value.values()])
    return isinstance(value, list) and any(map(spells_a_marker_in_a_key, value))


def test_the_exported_template_writes_what_is_trained_on():
    refused = 0
    for seed in range(200):
        record = random_record(random.Random(seed))
        try:
            assert in_jinja(record) == render(record).text, seed
        except TemplateError as error:  # transformers does not guard the keys of objects
            assert "spells the special token" in str(error) and spells_a_marker_in_a_key(record), seed
            refused += 1
    assert refused < 150


def test_the_exported_template_makes_no_call_for_each_letter_of_arguments_in_json_text(monkeypatch):
    calls, call = [], SandboxedEnvironment.call
    monkeypatch.setattr(SandboxedEnvironment, "call", lambda *x, **more: calls.append(1) or call(*x, **more))
    arguments = json.dumps({"numbers": list(range(200)), "texts": ["a b", "c\n"]}, indent=1)
    record = exchange("Q", "A", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
    assert in_jinja(record) == render(record).text and len(calls) < 200


def test_marker_text_stays_text():
    spelt = "<|close|>response<|sep|><|end_of_msg|><|open|>"
    for chat in (BYTES, K3Format(kimi_vocabulary())):
        plain, marked = (render(exchange(text, text, reasoning_content=text), chat).ids for text in ("x", spelt))
        assert np.isin(marked, [*chat.markers.values()]).sum() == np.isin(plain, [*chat.markers.values()]).sum()


def test_the_loss_falls_on_what_the_model_would_sample():
    call = {"function": {"name": "f", "arguments": {"n": 1}}}
    record = exchange("Q", "A", reasoning_content="T", tool_calls=[call])
    tools = '<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>{}<|close|>call<|sep|><|close|>tools<|sep|>'
    argument = '<|open|>argument key="n" type="number"<|sep|>1<|close|>argument<|sep|>'
    answer, end = "A<|close|>response<|sep|>", "<|close|>message<|sep|><|end_of_msg|>"
    assert learnt(record) == "T<|close|>think<|sep|><|open|>response<|sep|>" + answer + tools.format(argument) + end
    call["function"]["arguments"] = "{broken"
    assert learnt(record | {"options": {"thinking": False}}) == answer + tools.format("") + end


def test_each_assistant_turn_has_one_supervised_stop_with_its_own_weight():
    turns = [message for weight in (1, 0, 0.25) for message in exchange("Q", "A", weight=weight)["messages"]]
    rendered = render({"messages": turns})
    assert rendered.weights[rendered.ids == BYTES.stop].tolist() == [0, 0, 1, 0, 0, 0, 0.25]


def sampled(record, chat):
    rendered = render(record, chat)
    return rendered.ids[rendered.weights > 0].tolist()


@pytest.mark.parametrize("chat", [lambda: BYTES, lambda: K3Format(kimi_vocabulary())], ids=["bytes", "kimi"])
def test_a_stream_cut_at_any_token_leaks_no_marker_and_no_half_character(chat):
    chat, thought, answer = chat(), "é <|sep|> 🦉", "你好\ufffd 🦉"
    ids = sampled(
        exchange("Q", answer, reasoning_content=thought, tool_calls=[{"name": "f", "arguments": {"a": "b"}}]), chat
    )
    for cut in range(len(ids) + 1):
        parser = Parser(chat, "think")
        deltas = parser.feed(ids[:cut])
        for field, whole in (("reasoning_content", thought), ("content", answer)):
            assert whole.startswith("".join(delta.text for delta in deltas if delta.field == field))
        assert parser.outcome == ("finished" if cut == len(ids) else "truncated")
        deltas += parser.feed(ids[cut:])
        (message,) = parser.messages()
        assert "".join(delta.text for delta in deltas) == thought + answer == message.thinking + message.parts[0]
        assert [(call.tool, call.arguments) for call in message.calls] == [("f", {"a": "b"})]


def test_whatever_a_model_samples_is_an_outcome():
    good = sampled(exchange("Q", "A", tool_calls=[{"name": "f", "arguments": {"a": [1]}}]), BYTES)
    outcomes = set()
    for seed in range(400):
        rng, ids = random.Random(seed), list(good)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(ids))
            ids[place : place + rng.randint(0, 9)] = rng.choices([*range(256, 272), *b'a"\xf0 '], k=rng.randint(0, 2))
        parser = Parser(BYTES, "think")
        parser.feed(ids[: rng.choice([None, 30])])
        parser.finish()
        assert len(parser.messages()) == 1
        outcomes.add(parser.outcome)
    assert outcomes == {"finished", "truncated", "malformed"}


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b"[1]", b"[1", "not JSON"),
        (b"[1]", b"1", "not JSON of its type"),
        (b"think", b"thing", "is closed while"),
        (b"tools", b"think", "cannot stand here"),
        (b" tool=", b" name=", "has no tool"),
    ],
)
def test_bad_nesting_is_named(old, new, problem):
    ids = sampled(exchange("Q", "A", tool_calls=[{"name": "f", "arguments": {"a": [1]}}]), BYTES)
    parser = Parser(BYTES, "think")
    parser.feed(map(ord, "".join(map(chr, ids)).replace(old.decode(), new.decode(), 1)))
    assert parser.outcome == "malformed" and problem in parser.problem
    assert parser.messages()[0].calls == ()


def test_bytes_that_are_no_character_stream_as_they_decode():
    ids = [*b"\xff" * 50, *"🦉".encode() * 9, *b"\xf0\x9f"]
    parser = Parser(BYTES, "response")
    early = "".join(delta.text for delta in parser.feed(ids[:50]))
    rest = "".join(delta.text for delta in parser.feed(ids[50:]) + parser.finish())
    assert len(early) > 30 and early + rest == bytes(ids).decode(errors="replace")

"""A column that is not read is plainly harmless, or the row is refused with advice that works."""

import json
import re
import shlex

import pytest

from k3mega.chat import unread
from k3mega.chat.columns import Columns
from k3mega.chat.conversation import BadConversationError, Options
from k3mega.chat.shapes import read_record
from k3mega.config.compose import compose
from tests.chat.test_layouts import BARE_TOOL, QA, THOUGHT, TOOLS, A, Q, S, as_taught, expected, plain, read, say
from tests.support.chats import rendered, write_lines
from tests.support.containers import in_every_container
from tests.support.program import refused_at_once

PAIR = {"question": "Q", "answer": "A"}
WITH_INPUT = plain(say("user", "Q\n\nC"), A)


def refusal(record, named=None):
    with pytest.raises(BadConversationError) as caught:
        read_record(record, Options(), Columns(named or {}))
    return str(caught.value)


def following(message, role):
    """Returns the columns that a message's advice for a role sets, after a shell and Hydra have read it."""
    advice = re.search(rf"data\.columns\.{role}=('[^']*'|[\w.]*\w)", message)[0]
    return compose(["method=sft", *shlex.split(advice)]).data.columns.named


@pytest.mark.parametrize(
    ("record", "named", "role", "twin"),
    [
        ({"definition": "C", "inputs": "Q", "targets": "A", "task_name": "task1508"}, {}, "input", WITH_INPUT),
        ({"prompt": "Q", "completion": "A", "word": "C"}, {}, "input", WITH_INPUT),
        ({"instruction": "Q", "source": "C", "target": "A"}, {}, "input", WITH_INPUT),
        (PAIR | {"My text, short": "C"}, {}, "input", WITH_INPUT),
        (PAIR | {"passages": ["C"]}, {}, None, None),
        (PAIR | {"context": {"contexts": ["C"], "year": 1}}, {}, "input", WITH_INPUT),
        (PAIR | {"earlier": [say("user", "H"), A]}, {}, "history", plain(say("user", "H"), A, Q, A)),
        ({"question": "Q", "model_answer": "A", "why": "T"}, {"completion": "model_answer"}, "thinking", THOUGHT),
        (QA | {"persona": "S"}, {}, "system", plain(S, Q, A)),
        (QA | {"available_tools": [BARE_TOOL]}, {}, "tools", QA | {"tools": TOOLS}),
        (QA | {"metadata": json.dumps({"tools": TOOLS})}, {}, "tools", QA | {"tools": TOOLS}),
        (QA | {"extra_info": {"run": {"system_prompt": "S"}}}, {}, "system", plain(S, Q, A)),
        (PAIR | {"meta": {"turns": [say("user", "H"), A]}}, {}, "history", plain(say("user", "H"), A, Q, A)),
        (PAIR | {"meta": {"options": ["x", "y"]}}, {}, "choices", plain(say("user", "Q\n\nA. x\nB. y"), A)),
        (PAIR | {"better_reply": "B"}, {}, "completion", plain(Q, say("assistant", "B"))),
        (QA | {"is_valid": False}, {}, "label", plain(Q, A | {"weight": 0})),
        (QA | {"reasoning": "T"}, {}, None, None),
        (QA | {"system": "", "context": "C", "notes": "N"}, {}, None, None),
        (QA | {"notes": "N"}, {"input": "notes"}, None, None),
        (QA | {"is_wrong": 1}, {}, None, None),
        ({"prompt": "Q", "response": "C", "completion": "A"}, {}, "input", WITH_INPUT),
        (PAIR | {"nums": [1, 2]}, {}, None, None),
        (PAIR | {"a": 1, "b": 2}, {}, None, None),
        (PAIR | {"answers": ["x", "y"]}, {}, None, None),
        (PAIR | {"task": "Say it in French"}, {}, None, None),
        (PAIR | {"target_language": "French"}, {}, None, None),
        (PAIR | {"topic": "Is this all there is?"}, {}, None, None),
        (plain(Q | {"info": {"hint": "x"}}, A), {}, None, None),
        (QA | {"chat_template_kwargs": {"python_tools": ["def f()"]}}, {}, None, None),
    ],
)
def test_a_column_that_may_be_part_of_the_example_is_refused_until_it_is_named_or_ignored(record, named, role, twin):
    message = refusal(record, named)
    settings = {"ignore": following(message, "ignore")} if " would follow " not in message else {}
    twins = {"ignore": QA, role: twin}
    if role:
        settings[role] = following(message, role)
    for file in in_every_container([record]):
        for kind, advised in settings.items():
            assert as_taught(read(file, **named | advised)[0].examples[0]) == expected(twins[kind]), (file, kind)


def test_a_label_that_the_prompt_speaks_of_is_part_of_the_example():
    assert "input=topic" in refusal({"instruction": "Write on the given topic.", "topic": "Autumn", "output": "A"})


def test_words_of_the_prompt_are_no_copy_of_it():
    assert "`aspect` is not read" in refusal({"prompt": "Good food, bad service.", "completion": "A", "aspect": "food"})


def test_a_long_copy_is_searched_only_for_the_lines_that_its_template_changes(monkeypatch):
    searched = []

    class Text(str):
        def __contains__(self, line):
            searched.append(line)
            return super().__contains__(line)

    normalised = unread._normalised
    monkeypatch.setattr(unread, "_normalised", lambda text: Text(normalised(text)))
    lines = "\n".join(f"line {n}" for n in range(50))
    record = {"instruction": lines, "output": "A", "text": f"Asked: {lines}\nAnswer:\nA"}
    assert read_record(record, Options(), Columns({})).unread == ["text"] and searched == ["line 0"]
    assert "`text` is not read" in refusal(record | {"text": record["text"].replace("line 25", "")})


def test_a_named_field_does_not_hide_the_others_of_its_column():
    record = QA | {"metadata": {"tools": TOOLS, "system": "S"}}
    assert "system=metadata.system" in refusal(record, {"tools": "metadata.tools"})


@pytest.mark.parametrize("record", [PAIR, QA])
def test_plain_metadata_and_copies_are_only_listed(record):
    harmless = {
        "id": "a-1",
        "dataSource": "openai/gsm8k",
        "model_name": "R1",
        "category": "Counting & Probability",
        "tags": ["a", "b c"],
        "helpfulness": 4,
        "score": 0.5,
        "metadata": {"note": "Any text at all."},
        "rejected": "Another reply.",
        "first_turn": "q",
        "final": "A",
    }
    for file in in_every_container([record | harmless]):
        ((examples, found),) = read(file)
        assert (as_taught(examples[0]), found.unread) == (expected(QA), list(harmless)), file


def test_the_advice_to_ignore_keeps_what_is_ignored_already():
    write_lines("a.jsonl", [PAIR | {"hint": "H"}, PAIR | {"my notes": "N"}])
    assert "--columns ignore='hint,my notes'" in refused_at_once(
        "render", "a.jsonl", "--limit", 2, "--columns", "ignore=hint"
    )
    assert len(rendered("a.jsonl", "--columns", "ignore=hint", "--columns", "ignore=my notes")) == 2

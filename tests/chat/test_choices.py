"""A multiple-choice question is asked with lettered choices, and its answer is the letter."""

import re

import pytest

from k3mega.chat.columns import Columns
from k3mega.chat.conversation import Options
from k3mega.chat.shapes import read_record
from k3mega.envs.task_files import prompt_of
from k3mega.utils.errors import UserError
from tests.chat.test_layouts import as_taught, expected, plain, read, say
from tests.chat.test_unread import following, refusal
from tests.envs.test_task_files import tasks_of
from tests.support.chats import write_lines
from tests.support.containers import in_every_container

Q, TEXTS = "Name the subject?", ["x", "y", "z"]
ASKED = f"{Q}\n\nA. x\nB. y\nC. z"
LABELLED = {"text": TEXTS, "label": ["A", "B", "C"]}
SECOND_IS_RIGHT = {
    "MMLU": {"question": Q, "subject": "high_school_geography", "choices": TEXTS, "answer": 1},
    "MMLU-Pro": {"question": Q, "options": TEXTS, "answer": "B", "answer_index": 1, "cot_content": "", "src": "a-b"},
    "ARC": {"id": "M_1", "question": Q, "choices": LABELLED, "answerKey": "B"},
    "ARC with numbers": {"question": Q, "choices": LABELLED | {"label": ["1", "2", "3"]}, "answerKey": "2"},
    "OpenBookQA": {"question_stem": Q, "choices": LABELLED, "answerKey": "B"},
    "CommonsenseQA": {"question": Q, "question_concept": "name", "choices": LABELLED, "answerKey": "B"},
    "HellaSwag": {
        "activity_label": "Naming",
        "ctx_a": "Name",
        "ctx_b": "the",
        "ctx": Q,
        "endings": TEXTS,
        "label": "1",
    },
    "MedQA": {"question": Q, "answer": "y", "options": dict(zip("ABC", TEXTS, strict=True)), "answer_idx": "B"},
    "CMMLU": {"Question": Q, "A": "x", "B": "y", "C": "z", "Answer": "B"},
    "AQuA": {"question": Q, "options": ["A)x", "B)y", "C)z"], "correct": "B"},
    "the answer's text": {"prompt": Q, "choices": TEXTS, "answer": "y"},
    "choices that the prompt has": {"question": ASKED, "choices": TEXTS, "answer": 1},
}


def texts_of(record, named=None):
    return ["".join(x.parts) for x in read_record(record, Options(), Columns(named or {})).conversation.messages]


@pytest.mark.parametrize("case", SECOND_IS_RIGHT)
def test_chats_and_tasks_get_lettered_choices_and_the_letter_in_every_container(case):
    twin = expected(plain(say("user", ASKED), say("assistant", "B")))
    for file in in_every_container([SECOND_IS_RIGHT[case]]):
        assert as_taught(read(file)[0].examples[0]) == twin, file
        assert [(prompt_of(task), task["answer"]) for task in tasks_of(file)] == [(ASKED, "B")], file


@pytest.mark.parametrize(
    "record",
    [
        {"options": TEXTS, "answer": 1},
        {"opa": "x", "opb": "y", "opc": "z", "cop": 1},
        {"option1": "x", "option2": "y", "answer": "1"},
        {"choices": ["1", "2", "3"], "answer": "1"},
    ],
)
def test_an_index_whose_base_is_unknown_is_refused_with_advice_that_works(record):
    message = refusal(record := record | {"question": Q})
    assert [texts_of(record, following(message, f"index_from_{base}"))[-1] for base in (0, 1)] == ["B", "A"]


def test_numbers_as_choices():
    assert texts_of({"question": Q, "choices": ["1", "2", "3"], "answer": 1})[-1] == "B"
    assert texts_of({"question": Q, "choices": [10, 20], "answer": 20})[-1] == "B"


def test_a_file_that_counts_from_1_is_not_read_as_mmlu():
    write_lines("a.jsonl", [{"question": Q, "choices": TEXTS, "answer": number} for number in (1, 3)])
    with pytest.raises(UserError, match="index_from_1=answer"):
        tasks_of("a.jsonl")
    assert [task["answer"] for task in tasks_of("a.jsonl", columns={"index_from_1": "answer"})] == ["A", "C"]


def test_a_reply_that_explains_its_choice_is_learnt_as_it_is():
    assert texts_of({"question": Q, "choices": TEXTS, "answerKey": "B", "response": "So B."}) == [ASKED, "So B."]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"choices": ["B", "A", "O"], "answer": "A"}, "the label of one choice and the text of another"),
        ({"choices": ["x", None, "y", "z"], "answer": 2}, "`choices` is not read"),
        ({"choices": TEXTS, "answer": "w"}, "none of its choices"),
        ({"question": f"{Q}\nA. y\nB. x", "choices": ["x", "y"], "answer": 0}, "other letters"),
    ],
)
def test_an_answer_that_could_be_misread_is_refused(record, words):
    assert words in refusal({"question": Q} | record)


def test_no_pattern_is_compiled_for_each_question(monkeypatch):
    def read_with(texts):
        for question in (Q, f"{Q} A. {texts[0]} B. {texts[1]}"):
            read_record({"question": question, "choices": texts, "answer": 1}, Options(), Columns({}))

    read_with(["x", "y"])
    compiled = []
    compile_pattern = re._compiler.compile
    monkeypatch.setattr(re._compiler, "compile", lambda *given: compiled.append(given) or compile_pattern(*given))
    read_with(["an unseen text", "another one"])
    assert not compiled

"""Reads a multiple-choice question: its choices go into the prompt with letters, and its answer becomes a letter."""

import re
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from k3mega.chat.columns import ANSWER_KEYS, Cell, Row
from k3mega.chat.conversation import BadConversationError, Message
from k3mega.chat.values import is_empty, parsed_if_printed, plain_number

ONE_CHOICE = re.compile(r"(?i:(?:op|option|choice|answer)[ _]?([a-j])|(?:option|choice|ending|sol)[ _]?(\d))|([A-J])")
"""The name of a column that holds one choice, such as `A`, `opa` or `option1`."""
_INDEX_ROLES = ("index_from_0", "index_from_1")
_COUNTED_FROM_0 = {("choices", "answer"), ("endings", "label")}
"""The columns of MMLU and of HellaSwag. Elsewhere, datasets differ in whether they count from 0 or from 1."""
_SAY_THE_LETTER = "give each row an `answerKey` with the right letter"


def _text(value: Any) -> str:
    return plain_number(value) if isinstance(value, float) else str(value).strip()


def _lettered(letter: str) -> str:
    """Returns a pattern for a letter that labels what follows, as in `A. `, `A)` and `(A)`."""
    return rf"(?:\({letter}\)|{letter}\)|{letter}[.:](?=\s))\s*"


def _has_choice(question: str, letter: str, text: str) -> bool:
    """Whether a question has the text right after its letter. A pattern with the text would compile for each row."""
    return any(question.startswith(text, label.end()) for label in re.finditer(_lettered(letter), question))


def labelled_choices(value: Any) -> dict[str, Any] | None:
    """Returns the choices that a cell holds, each under its own label or else its letter. Other values give None."""
    value = parsed_if_printed(value)
    if isinstance(value, dict) and value.keys() == {"label", "text"}:  # ARC's
        labels = value["label"]
        texts = value["text"]
        are_paired = isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts)
        value = dict(zip(map(str, labels), texts, strict=True)) if are_paired else None
    elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
        for label, text in (("label", "text"), ("key", "value")):
            if all(isinstance(each, dict) and each.keys() == {label, text} for each in value):
                value = {str(each[label]): each[text] for each in value}
                break
        else:
            value = dict(zip(ascii_uppercase, value, strict=False))
    if not isinstance(value, dict) or not all(len(label) == 1 for label in value):
        return None
    choices = dict(sorted(value.items()))
    while choices and is_empty(choices[max(choices)]):  # a gap further up would move the later choices' letters
        choices.popitem()
    are_texts = all(isinstance(each, str | int | float) for each in choices.values())
    return choices if are_texts and 2 <= len(choices) <= len(ascii_uppercase) else None


def _take_choices(row: Row) -> Cell | None:
    """Takes the choices from the column that has them all, or else from one column for each."""
    for cell in row.candidates("choices"):
        if choices := labelled_choices(cell.value):
            return Cell(row.mark_read(cell, "choices").column, choices)
    if "choices" in row.columns.named or not row.filled(*ANSWER_KEYS) + _named_answers(row):
        return None
    found = [(x, Cell(column, row.fields[column])) for column in row.unread() if (x := ONE_CHOICE.fullmatch(column))]
    found.sort(key=lambda pair: pair[1].column.lower())
    # The number in `option1` does not say how the answer counts, so such columns get letters.
    labels = [(x[1] or x[3] or letter).upper() for (x, _), letter in zip(found, ascii_uppercase, strict=False)]
    choices = labelled_choices({label: cell.value for label, (_, cell) in zip(labels, found, strict=False)})
    if not choices or labels != list(ascii_uppercase[: len(found)]):
        return None
    for _, cell in found:
        row.mark_read(cell, "choices")
    return Cell(found[0][1].column, choices)


def _texts(choices: dict[str, Any]) -> dict[str, str]:
    """Returns each choice's text by its letter. If all texts start with their letter, as AQuA's do, it is removed."""
    texts = dict(zip(ascii_uppercase, map(_text, choices.values()), strict=False))
    bare = {letter: re.sub(f"^{_lettered(letter)}", "", text) for letter, text in texts.items()}
    return bare if all(bare[letter] != texts[letter] for letter in texts) else texts


def with_choices(row: Row, asked: list[Message]) -> list[Message]:
    """Adds a row's choices to the last message, one to a line, unless it has them with their letters already."""
    if not (asked and asked[-1].role == "user" and (cell := _take_choices(row))):
        return asked
    row.choices = cell
    texts = _texts(cell.value)
    question = "".join(asked[-1].parts)
    if all(_has_choice(question, letter, text) for letter, text in texts.items()):
        return asked
    if all(re.search(f"^{_lettered(x)}", question, re.MULTILINE) and text in question for x, text in texts.items()):
        raise BadConversationError(
            f"its prompt gives the choices other letters than `{cell.column}` does. Remove them from the prompt, or "
            f"put `{cell.column}` in the same order"
        )
    lines = "\n".join(f"{letter}. {text}" for letter, text in texts.items())
    return [*asked[:-1], replace(asked[-1], parts=(f"{question.rstrip()}\n\n{lines}",))]


def _named_answers(row: Row, roles: tuple[str, ...] = (*_INDEX_ROLES, "answer", "completion")) -> list[Cell]:
    return [cell for role in roles if role in row.columns.by_role for cell in row.candidates(role)]


def _letter_of_a_number(row: Row, choices: Cell, cell: Cell) -> str:
    """Returns the letter for an answer that is a whole number, which may be an index or the text of a choice."""
    number = int(_text(cell.value))
    letters = ascii_uppercase[: len(choices.value)]
    base = next((base for base, role in enumerate(_INDEX_ROLES) if cell in _named_answers(row, (role,))), None)
    if base is None:
        name = cell.column.lower()
        pairs = zip(letters, choices.value.values(), strict=True)
        is_named_an_index = name in ("answer_index", "answer_idx")
        # MMLU's index is a number, so it cannot be taken for a choice such as "2", which is text.
        equal = [x for x, each in pairs if each == cell.value and not is_named_an_index]
        if len(equal) == 1 and not 0 <= number <= len(letters):
            return equal[0]
        is_from_0 = is_named_an_index or (choices.column.lower(), name) in _COUNTED_FROM_0
        if is_from_0 and 0 <= number < len(letters) and (not equal or letters[number] in equal):
            return letters[number]
        from_0, from_1 = (row.columns.advice(role, cell.column) for role in _INDEX_ROLES)
        raise BadConversationError(
            f"its `{cell.column}` is {number}, which does not show which of its {len(letters)} choices is right. If "
            f"the first choice is 0, add {from_0}, and if it is 1, add {from_1}. If it is no index, {_SAY_THE_LETTER}"
        )
    if not 0 <= number - base < len(letters):
        raise BadConversationError(f"its `{cell.column}` is {number}, and {len(letters)} choices count from {base}")
    return letters[number - base]


def _letter(row: Row, choices: Cell, cell: Cell) -> str | None:
    """Returns the letter of the choice that a cell names by its label, its text or its index, or else None."""
    given = _text(cell.value)
    texts = _texts(choices.value)
    labels = dict(zip(map(str.upper, choices.value), texts, strict=True))
    by_label = None if _named_answers(row, _INDEX_ROLES) else labels.get(given.strip("().").upper())
    if not by_label and re.fullmatch(r"-?\d{1,18}", given):
        return _letter_of_a_number(row, choices, cell)
    by_text = [x for x, text in texts.items() if re.fullmatch(f"(?:{_lettered(x)})?{re.escape(text)}", given)]
    if by_label and by_text and by_label not in by_text and cell.column.lower() not in ("answerkey", "answer_idx"):
        raise BadConversationError(
            f"its `{cell.column}` is {given[:40]!r}, which is the label of one choice and the text of another. To say "
            f"which is meant, {_SAY_THE_LETTER}"
        )
    return by_label or next(iter(by_text), None)


def take_letter(row: Row, role: str) -> Cell | None:
    """Takes the answer to a row's choices, as a letter. `role` is `answer` in a task, and `completion` in a chat.

    It returns None if the row has no choices or no answer, or if a chat has a reply in words to learn instead.
    """
    if not row.choices:
        return None
    keys = [cell for cell in row.filled(*ANSWER_KEYS) if str(cell.value).lower() not in ("true", "false")]
    replies = [cell for cell in row.candidates(role) if cell not in keys]
    is_a_chat = role == "completion"
    if not (cells := _named_answers(row) or (replies + keys if is_a_chat else keys + replies)):
        return None
    cell = cells[0]
    if isinstance(cell.value, list) and len(cell.value) == 1:  # AGIEval's
        cell = Cell(cell.column, cell.value[0])
    if letter := _letter(row, row.choices, cell):
        return Cell(row.mark_read(cell, role).column, letter)
    are_letters = isinstance(cell.value, str) and set(cell.value) <= {*_texts(row.choices.value), ",", " "}
    if cell in row.candidates(role) and (are_letters or (is_a_chat and " " in str(cell.value).strip())):
        return None  # several right letters, or a reply that explains its choice
    raise BadConversationError(
        f"its `{cell.column}` is {str(cell.value)[:40]!r}, which is none of its choices. Name the column with the "
        f"right one in {row.columns.advice(role)}, or {_SAY_THE_LETTER}"
    )

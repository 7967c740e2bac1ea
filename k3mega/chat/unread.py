"""Decides which of a row's unread columns are harmless, and refuses the row for any other.

The rule is closed: a column that could hold part of the example is refused unless something shows that it does not.
So a dataset with a name that nobody foresaw stops with advice, and is never trained on with a part missing.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from k3mega.chat.choices import ONE_CHOICE, labelled_choices
from k3mega.chat.columns import USUAL_NAMES, Cell, Row
from k3mega.chat.conversation import BadConversationError, Message
from k3mega.chat.values import as_flag, is_empty, parsed_if_printed

_METADATA = {
    *("meta", "metadata", "extra_info", "license", "remarks", "openai_moderation", "detoxify_moderation"),
    *(
        "parallel_tool_calls",
        "skip_prompt_formatting",
        "synthetic",
        "redacted",
        "used_in_training",
        "original_question",
    ),
    *("is_reasoning_complete", "correctness_math_verify", "correctness_llama", "finish_reasons"),  # OpenR1's
    *("activity_label", "question_concept", "meta_info", "metamap_phrases"),  # HellaSwag's, CommonsenseQA's and MedQA's
    "error_message",  # OpenMathInstruct's
}
"""Columns that describe a row. Their fields are still searched for parts of the example."""
_ROLES_OF_FIELDS = {
    name: role for role in ("tools", "system", "choices", "messages", "history", "input") for name in USUAL_NAMES[role]
}
"""The names by which a field inside another column is known to be part of an example."""
_OTHER_REPLIES = {
    *("answer", "final_answer", "expected_answer", "reference_answer", "ground_truth", "solution"),
    *("chosen", "rejected", "generations", "predicted_answer", "answerkey"),
}
"""Columns with another reply than the one that was read. A `response` is not among them: it may be there to grade."""
_WORKING = {*USUAL_NAMES["thinking"], "explanation", "rationale", "equation", "formula", "reward_model", "cot_content"}
"""Columns that show how to reach an answer. They are no part of a task, though they may be part of a reply."""
_PARTS_OF_A_PROMPT = {*USUAL_NAMES["prompt"], *USUAL_NAMES["input"], *USUAL_NAMES["system"], "ctx_a", "ctx_b"}
_LABEL_WORDS = {
    *("id", "ids", "uid", "uuid", "idx", "index", "hash", "url", "date", "timestamp", "created", "updated"),
    *("source", "origin", "dataset", "subset", "split", "version", "model", "generator", "author"),
    *("category", "subcategory", "type", "task", "topic", "subject", "domain", "subfield", "ability", "tag", "tags"),
    *("lang", "language", "langdetect", "level", "difficulty", "quality", "license", "src"),
}
"""The last word in the name of a column that labels a row, as in `task_id` and `dataSource`."""
_MAY_BE_ASKED_ABOUT = ("topic", "subject", "language", "url")
"""Labels that are part of the example if its prompt speaks of them, as in "Write a poem on the given topic"."""
_IDENTIFIER = re.compile(r"[!-~]{1,300}")
_FEW_WORDS = re.compile(r"(\S{1,24} ){0,4}\S{1,24}(?<![.?!\u3002\uff1f\uff01])")  # and no sentence
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?|nan|on|off", re.IGNORECASE)  # as CSV has it; Nemotron's switch
_FLAGS = ("true", "false", "yes", "no")
_CHOICES = re.compile(rf"choices|options|endings|[a-e]|{ONE_CHOICE.pattern}")
_NAMED_AS_WORKING = re.compile(r"rationale|reasoning|explanation|^exp$", re.IGNORECASE)
_NAMED_AS_A_SYSTEM_MESSAGE = re.compile("sys|persona|character|role|prompt|instruction", re.IGNORECASE)
_NAMED_AS_A_REPLY = re.compile("answer|assistant|completion|output|reply|response|solution", re.IGNORECASE)
_EPISODE = {"format", "task", "env", "sample", "reward", "ending"}
"""The columns by which a line that `k3mega rollout` wrote is known."""


@lru_cache(1024)
def _is_named_as_a_label(column: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)]
    words = [word for word in words if word not in ("name", "at")]  # `model_name`, `created_at`
    return bool(words) and words[-1] in _LABEL_WORDS and words[0] not in ("target", "tgt", "to", "output")


def _are_objects_with(value: Any, *keys: str) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(isinstance(each, dict) and each.keys() & keys for each in items)


def _are_messages(value: Any) -> bool:
    return _are_objects_with(value, "role", "from") and _are_objects_with(value, "content", "value", "tool_calls")


def _are_tools(value: Any) -> bool:
    return isinstance(value, list) and _are_objects_with(value, "function", "parameters", "input_schema")


def _parts_inside(row: Row, cell: Cell, depth: int = 4) -> Iterator[Cell]:
    """Yields the unread fields of an object that are named or filled as a part of an example is, such as its tools."""
    for key, value in cell.value.items() if depth and isinstance(cell.value, dict) else ():
        inner = Cell(f"{cell.column}.{key}", parsed_if_printed(value))
        if row.is_settled(inner.column):
            continue
        if str(key).lower() in _ROLES_OF_FIELDS or _are_messages(inner.value) or _are_tools(inner.value):
            yield inner
        else:
            yield from _parts_inside(row, inner, depth - 1)


def _is_asked_about(row: Row, column: str) -> bool:
    """Whether a prompt speaks of a column, as "the given topic" does."""
    pattern = rf"\b(the|this|given|following|provided|specified) {re.escape(column)}\b"
    return bool(row.prompt and _is_a_pair(row) and re.search(pattern, str(row.prompt.value), re.IGNORECASE))


def _leaves(value: Any) -> Iterator[Any]:
    """Yields the single values inside lists and objects, apart from empty ones and the roles of messages."""
    if isinstance(value, dict):
        value = [each for key, each in value.items() if key not in ("role", "from")]
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif not is_empty(value):
        yield value


def _normalised(text: str) -> str:
    return " ".join(text.casefold().split())


def _is_a_label(row: Row, column: str, leaves: list[Any]) -> bool:
    """Whether a column is both named and filled like a label of the row."""
    if not _is_named_as_a_label(column) or (column.lower() == "source" and row.lookup("target")):
        return False
    may_be_asked_about = column.lower() in _MAY_BE_ASKED_ABOUT and not row.choices and _is_asked_about(row, column)
    if may_be_asked_about and row.prompt and str(leaves[0]).lower() not in str(row.prompt.value).lower():
        return False
    # Beside a pair, these two names are also common for the input and for the instruction.
    may_have_words = not (_is_a_pair(row) and column.lower() in ("source", "task"))
    return all(_IDENTIFIER.fullmatch(x) or (may_have_words and _FEW_WORDS.fullmatch(x)) for x in map(str, leaves))


def _is_a_pair(row: Row) -> bool:
    return row.prompt is not None and row.prompt.column.lower() not in USUAL_NAMES["messages"]


def _lines(texts: Iterable[str]) -> set[str]:
    return {_normalised(line) for text in texts for line in text.splitlines()} - {""}


def _is_a_copy(row: Row, name: str, leaves: list[Any], messages: Sequence[Message]) -> bool:
    """Whether a column only repeats the example.

    It must repeat whole lines, since a few words of the prompt may be the ones that it asks about. Only a column that
    is named as a part of a prompt may be any piece of it.
    """
    if not all(isinstance(leaf, str) for leaf in leaves):
        return False
    asked = [part for message in messages if message.role != "assistant" for part in message.parts]
    replies = [text for x in messages if x.role == "assistant" for text in (x.thinking, *x.parts) if text]
    is_a_question = _is_a_pair(row) and row.prompt and row.prompt.column.lower() != "prompt"
    if _CHOICES.fullmatch(name) and is_a_question and not row.choices:
        return False  # a question that happens to name its choices does not give them their letters
    if _CHOICES.fullmatch(name) or name in _PARTS_OF_A_PROMPT:
        whole = _normalised(" ".join(asked))
        if all(_normalised(leaf) in whole for leaf in leaves):
            return True
    if name == "text" and replies:  # Alpaca's, which is the whole example in a template
        whole = _normalised(" ".join(leaves))
        # A search for every line would take quadratic time, and most are whole lines there too.
        if all(line in whole for line in _lines(asked + replies) - _lines(leaves)):
            return True
    return _lines(leaves) <= _lines(asked) or set(map(_normalised, leaves)) <= set(map(_normalised, asked + replies))


def _is_a_flag(cell: Cell) -> bool:
    """Whether a cell is true or false. Only a name such as `is_valid` shows that a 0 or a 1 is."""
    is_a_word = isinstance(cell.value, bool | str) and str(cell.value).lower() in _FLAGS
    return is_a_word or (cell.column.lower().startswith("is_") and as_flag(cell.value) is not None)


def _is_a_known_label(row: Row, name: str, value: Any) -> bool:
    """Whether a column is harmless in the layout of a popular dataset, though its name could mean more elsewhere."""
    match name:
        case "title":  # SQuAD's, of the article from which the context comes
            return row.has_read("input") and row.prompt is not None and row.prompt.column.lower() == "question"
        case "constraints":  # Tulu 3's, which the messages state
            return row.prompt is None and isinstance(value, list)
        case "mask":  # Daring-Anteater's, which names the role that is not learnt
            return value == "User"
        case "label":  # Infinity-Instruct's topics
            return isinstance(value, dict) and all(isinstance(x, str) and as_flag(x) is None for x in _leaves(value))
    return False


def _is_harmless(row: Row, cell: Cell, messages: Sequence[Message], is_a_task: bool) -> bool:
    name = cell.column.lower()
    value = cell.value
    if name in _OTHER_REPLIES:
        return True
    is_asked_about = name in ("equation", "formula") and _is_asked_about(row, name)
    if is_asked_about and not re.search(r"\d", "".join(messages[-1].parts)):  # as in "Solve the equation."
        return False
    is_harmless_by_name = name in _METADATA or (is_a_task and name in _WORKING) or _is_a_known_label(row, name, value)
    if is_harmless_by_name and not (_are_messages(value) or _are_tools(value)):
        return True
    if name in USUAL_NAMES["completion"] and row.columns.by_role.keys() & {"completion", "answer"}:
        return True  # the user has chosen another
    leaves = list(_leaves(value))
    if not _CHOICES.fullmatch(name):
        if _is_a_flag(cell):
            return is_a_task  # in a conversation it may mark the row as bad
        if not isinstance(value, str | bytes | list | dict) or (isinstance(value, str) and _NUMBER.fullmatch(value)):
            return True
    return not leaves or _is_a_label(row, cell.column, leaves) or _is_a_copy(row, name, leaves, messages)


def _doubtful_cells(row: Row, messages: Sequence[Message], is_a_task: bool, used: Collection[str]) -> Iterator[Cell]:
    """Yields the columns, and the fields inside harmless or partly read ones, that could be part of the example."""
    unread = row.unread()
    for column, value in row.fields.items():
        if column in used or row.is_settled(column) or column.lower() in row.columns.declined:
            continue
        cell = Cell(column, parsed_if_printed(value))
        if column in unread and not _is_harmless(row, cell, messages, is_a_task):
            yield cell
            continue
        for inner in _parts_inside(row, cell):
            name = inner.column.rpartition(".")[2].lower()
            leaves = list(_leaves(inner.value))
            if any(isinstance(x, str) for x in leaves) and not _is_a_copy(row, name, leaves, messages):
                yield inner


def _free_roles(row: Row, cell: Cell, messages: Sequence[Message], is_a_task: bool) -> list[str]:
    """Returns the roles that a column could take, given what it holds and which roles other columns have."""
    value = cell.value
    roles = []
    is_a_pair = _is_a_pair(row)
    items = value if isinstance(value, list) else [value]
    if all(isinstance(each, str) for each in items):
        roles += ["input"] if is_a_pair and row.prompt and isinstance(parsed_if_printed(row.prompt.value), str) else []
        roles += ["completion"] if messages[-1].role == "user" and not is_a_task else []
        roles += ["aliases"] if isinstance(value, list) and row.has_read("answer") else []
    if isinstance(value, str):
        may_instruct = len(value.split()) > 2 or _NAMED_AS_A_SYSTEM_MESSAGE.search(cell.column)
        roles += ["system"] if may_instruct and messages[0].role != "system" else []
        if row.has_read("completion") and not is_a_task:
            # Working that is given as an input would put the answer into the prompt.
            roles = ["thinking"] if _NAMED_AS_WORKING.search(cell.column) else [*roles, "thinking"]
    elif _are_objects_with(value, "role", "from"):
        roles += ["history"] if is_a_pair else []
    elif _are_tools(items):
        roles += [] if is_a_task else ["tools"]
    # A column that has a role by its name, and is still unread, has no place in this layout.
    roles = [role for role in roles if not row.has_read(role) and cell.column not in dict(row.candidates(role))]
    may_be_a_reply = isinstance(value, str) and _NAMED_AS_A_REPLY.search(cell.column)
    if may_be_a_reply and row.has_read("completion") and "completion" not in row.columns.named:
        roles.append("completion")  # it may be a better reply than the one that was found by its name
    return roles


def _remedy(row: Row, cell: Cell, messages: Sequence[Message], is_a_task: bool) -> str:
    """Says how to make a column part of the example."""
    advice = row.columns.advice
    column = cell.column
    is_a_list = isinstance(cell.value, list | dict) and labelled_choices(cell.value) is not None
    could_be_choices = is_a_list and not row.choices and (is_a_task or _is_a_pair(row))
    if _CHOICES.fullmatch(column.rpartition(".")[2].lower()):
        if could_be_choices:
            return f"If `{column[:40]}` holds a question's choices, add {advice('choices', column)}"
        return (
            "If it holds a question's choices, give them as a list in `choices`, with the right letter in `answerKey`"
        )
    if _is_a_flag(cell):
        return f"If false marks a bad row, add {advice('label', column)}, and if true does, rename the column to `skip`"
    roles = _free_roles(row, cell, messages, is_a_task)
    if could_be_choices:
        roles.append("choices")
    if roles:
        return f"If `{column[:40]}` belongs to it, add {' or '.join(advice(role, column) for role in roles)}"
    return f"If `{column[:40]}` belongs to it, write it into the {'prompt' if is_a_task else 'messages or the prompt'}"


def refuse_unread(row: Row, messages: Sequence[Message], is_a_task: bool = False, used: Collection[str] = ()) -> None:
    """Refuses a row if a column that was not read could be part of `messages`. Its reader needs the `used` ones."""
    if row.fields.keys() >= _EPISODE:
        return
    if not (doubtful := list(_doubtful_cells(row, messages, is_a_task, used))):
        return
    names = [cell.column for cell in doubtful]
    listed = ", ".join(f"`{name[:40]}`" for name in names)
    remedies = dict.fromkeys(_remedy(row, cell, messages, is_a_task) for cell in doubtful[:3])
    raise BadConversationError(
        f"{listed} {'are' if len(names) > 1 else 'is'} not read, and may be part of the "
        f"{'task' if is_a_task else 'example'}. {'. '.join(remedies)}. To go on without "
        f"{'them' if len(names) > 1 else 'it'}, add {row.columns.advice_to_ignore(*names)}"
    )

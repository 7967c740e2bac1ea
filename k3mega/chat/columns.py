"""Finds the column of a record that has each role, and keeps account of the columns that were not read."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from k3mega.chat.conversation import BadConversationError
from k3mega.chat.values import from_json_or_python, is_empty
from k3mega.config.columns import IGNORE, NO_COLUMN

USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "inputs", "user", "question_stem", "ctx"),
    "input": ("input", "context", "passage"),
    "completion": (
        *("completion", "output", "response", "answer", "solution", "target", "targets", "assistant"),
        *("attempt", "deepseek_attempt", "generated_solution", "model_answer", "answers.text"),
    ),
    "chosen": ("chosen", "chosen_response", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
    "system": (
        *("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
        "chat_template_kwargs.custom_instructions",
    ),
    "thinking": (
        *("reasoning_content", "reasoning", "thinking", "complex_cot", "model_reasoning"),
        *("thinking_trajectories", "deepseek_thinking_trajectory", "gemini_thinking_trajectory"),
    ),
    "history": ("history", "chat_history", "prev_messages"),
    "choices": ("choices", "options", "endings"),
    "tools": ("tools", "functions", "chat_template_kwargs.xml_tools"),
    "answer": (
        *("answer", "reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer"),
        *("answers", "target", "solution", "output", "response", "completion"),
    ),
    "aliases": ("answer_aliases", "golden_answers", "possible_answers"),
    "rubric": ("rubric", "rubrics"),
}
"""For each role, the columns that have it unless the user names another. Case does not matter."""
ANSWER_KEYS = (
    *("answerkey", "answer_idx", "answer_index", "answer", "correct_answer", "correct_option"),
    *("cop", "gold", "correct", "label"),
)
"""The columns that may say which of a question's choices is right. The first that holds something is read."""
LABELS = ("label", "kto_tag")
WEIGHTS = ("weight", "weights", "train", "loss", "loss_mask", "loss_scale", "loss_weight")
GOOD_IF_TRUE = (
    *WEIGHTS,
    *("keep", "desirable", "accepted", "is_safe"),
    *("correct", "is_correct", "verified", "passed", "success", "resolved"),
    *("correctness", "correctness_count", "is_verified", "is_accepted", "is_success", "is_resolved"),
)
BAD_IF_TRUE = ("rejected", "deleted", "skip", "ignore", "exclude", "bad", "is_bad", "toxic")
MEDIA = {
    **dict.fromkeys(("image", "images", "image_url", "image_path"), "a picture"),
    **dict.fromkeys(("video", "videos", "video_url", "video_path"), "a video"),
    **dict.fromkeys(("audio", "audios", "audio_url", "audio_path"), "a sound"),
}
STORIES = ("body", "story", "article", "paragraph")
"""Columns with the text that a `question` is about."""
_OTHERS = (*STORIES, *ANSWER_KEYS, "answers", "chat_template_kwargs", "enable_thinking", "finish_reason")
_KNOWN = frozenset().union(*USUAL_NAMES.values(), LABELS, GOOD_IF_TRUE, BAD_IF_TRUE, MEDIA, _OTHERS)


def _for_hydra(name: str) -> str:
    """Quotes a column's name if an override would otherwise read it as something else."""
    return name if re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII) else json.dumps(name, ensure_ascii=False)


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named."""

    named: Mapping[str, str] = field(default_factory=dict)
    """The name of the column for each role. Under `ignore` there may be several, joined by commas."""
    setting: str = "data.columns."
    """How the running command spells the setting, up to the role."""

    def advice(self, role: str, name: str = "NAME") -> str:
        """Returns the flag or setting that gives a column a role, as it is typed in a shell."""
        return self._as_typed(role, name if self._is_a_flag else _for_hydra(name))

    def advice_to_ignore(self, *columns: str) -> str:
        """Returns the flag or setting that ignores these columns, and those that are ignored already."""
        names = [*filter(None, self.named.get(IGNORE, "").split(",")), *columns]
        return self._as_typed(IGNORE, ",".join(names) if self._is_a_flag else f"[{','.join(map(_for_hydra, names))}]")

    @property
    def _is_a_flag(self) -> bool:
        return self.setting.startswith("--")

    def _as_typed(self, role: str, value: str) -> str:
        return f"{self.setting}{role}={shlex.quote(value)}"

    def is_ignored(self, column: str) -> bool:
        return IGNORE in self.named and f",{column.lower()}," in f",{self.named[IGNORE].lower()},"

    @cached_property
    def by_role(self) -> dict[str, str]:
        """The columns that the user wants read."""
        return {role: name for role, name in self.named.items() if role != IGNORE and name != NO_COLUMN}

    @cached_property
    def names(self) -> frozenset[str]:
        """The columns that the user wants read, in lower case. A dotted name gives its outer column too."""
        names = {name.lower() for name in self.by_role.values()}
        return frozenset(names | {name.partition(".")[0] for name in names})

    @cached_property
    def declined(self) -> frozenset[str]:
        """The usual names of the roles that the user has set to `none`."""
        usual = USUAL_NAMES | {"label": (*LABELS, *GOOD_IF_TRUE, *BAD_IF_TRUE)}
        return frozenset(
            name for role, given in self.named.items() if given == NO_COLUMN for name in usual.get(role, ())
        )

    def describe_unread(self, unread: Iterable[str]) -> str | None:
        """Lists each column that was not read once, or returns None if there is none."""
        if not (names := ", ".join(f"`{name[:40]}`" for name in dict.fromkeys(unread))):
            return None
        return f"These columns are not read: {names}. If one has a role, name it with {self.advice('ROLE')}."

    def may_read(self, column: str) -> bool:
        """Whether some layout could give the column a role."""
        return column.lower() in self.names or (column.lower() in _KNOWN and not self.is_ignored(column))


class Cell(NamedTuple):
    """One column's name, and its value in a record."""

    column: str
    value: Any


class Row:
    """One record, from which a layout takes its columns."""

    def __init__(self, fields: dict[str, Any], columns: Columns, is_all_text: bool = False) -> None:
        self.fields = fields
        self.columns = columns
        self._is_all_text = is_all_text
        self.prompt: Cell | None = None
        """The column that a layout took as the prompt. A whole conversation has none."""
        self.choices: Cell | None = None
        """The choices that were added to the prompt, by their labels."""
        self._roles_read: set[str] = set()
        self._cells_read: set[str] = set()
        self._taken: set[str] = set()
        self._by_name: dict[str, list[str]] = {}
        for column in fields:
            self._by_name.setdefault(column.lower(), []).append(column)

    def lookup(self, name: str) -> list[Cell]:
        """Returns the columns of that name, even empty ones. `a.b` is the field `b` of the column `a`."""
        if name.lower() in self._by_name or "." not in name:
            return [Cell(column, self.fields[column]) for column in self._by_name.get(name.lower(), [])]
        outer, _, inner = name.rpartition(".")
        found = []
        for column, value in self.lookup(outer):
            with suppress(ValueError):
                holder = from_json_or_python(value) if isinstance(value, str) else value
                if isinstance(holder, dict) and inner in holder:
                    found.append(Cell(f"{column}.{inner}", holder[inner]))
        return found

    def filled(self, *names: str) -> list[Cell]:
        """Returns the columns of these names that hold something, unless the user has given them a role."""
        free = [name for name in names if (name in self._by_name or "." in name) and name not in self.columns.names]
        cells = [cell for name in free for cell in self.lookup(name)]
        return [cell for cell in cells if not is_empty(cell.value) and self._is_free(cell.column)]

    def _is_free(self, column: str) -> bool:
        outer = column.partition(".")[0]
        return not (column in self._taken or self.columns.is_ignored(column) or self.columns.is_ignored(outer))

    def candidates(self, role: str) -> list[Cell]:
        """Returns the columns that hold something and may have the role."""
        if (name := self.columns.named.get(role)) is None:
            return self.filled(*USUAL_NAMES[role])
        cells = [] if name == NO_COLUMN else self.lookup(name)
        exact = [cell for cell in cells if cell.column == name]
        return [cell for cell in exact or cells if not is_empty(cell.value)]

    def is_blank(self, role: str) -> bool:
        """Whether a column of the role has empty text, which is how CSV writes a missing value."""
        names = [self.columns.named[role]] if role in self.columns.named else USUAL_NAMES[role]
        # SQuAD has an empty list of answers for a question that cannot be answered.
        blanks: tuple[Any, ...] = ("", []) if role in ("completion", "chosen", "rejected") else ("",)
        return any(cell.value in blanks for name in names for cell in self.lookup(name))

    def may_be_printed(self, cell: Cell) -> bool:
        """Whether a cell's text may stand for a list, because its file, as in CSV, can hold nothing but text."""
        return self._is_all_text and cell.column in self.fields

    def has_read(self, role: str) -> bool:
        """Whether a column has been read in that role."""
        return role in self._roles_read

    def is_settled(self, column: str) -> bool:
        """Whether a column, or a field such as `a.b`, has been read as a whole or is ignored."""
        return column in self._cells_read or self.columns.is_ignored(column)

    def mark_read(self, cell: Cell, role: str = "") -> Cell:
        """Notes that a cell has been read, and returns it."""
        self._roles_read.add(role)
        self._cells_read.add(cell.column)
        self._taken.add(cell.column if cell.column in self.fields else cell.column.partition(".")[0])
        return cell

    def take(self, role: str, first_wins: bool = False) -> Cell | None:
        """Returns the column with the role. Unless `first_wins`, several that differ are refused."""
        if not (cells := self.candidates(role)):
            return None
        first = cells[0]
        if not first_wins and (other := next((cell for cell in cells if cell.value != first.value), None)):
            choices = " or ".join(self.columns.advice(role, cell.column) for cell in (first, other))
            raise BadConversationError(f"both `{first.column}` and `{other.column}` could be its {role}. Add {choices}")
        return self.mark_read(first, role)

    def unread(self) -> list[str]:
        """Returns the columns that nothing has taken, apart from ignored ones and empty ones of a known name."""
        return [
            column
            for column, value in self.fields.items()
            if column and column not in self._taken and column.lower() not in self.columns.declined
            if not (self.columns.is_ignored(column) or (is_empty(value) and self.columns.may_read(column)))
        ]

    def lacks(self, what: str, *roles: str) -> BadConversationError:
        """Makes the error for a record in which no column has one of these roles."""
        shown = [column[:40] + (" (null)" if value is None else "") for column, value in self.fields.items()]
        names = ", ".join(shown[:12]) or "no fields"
        advice = " and ".join(map(self.columns.advice, roles))
        return BadConversationError(f"it has no {what}. It has {names}. If others hold that text, add {advice}")

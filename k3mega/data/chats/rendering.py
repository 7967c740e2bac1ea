"""Renders a file's records as conversations."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from k3mega.chat.columns import Row
from k3mega.chat.conversation import BadConversationError, Options, Rendered
from k3mega.chat.k3_format import MARKERS, K3Format
from k3mega.chat.layouts import has_a_layout, undecided_preference
from k3mega.chat.messages import DATASET, Rules
from k3mega.chat.own_template import OwnTemplate
from k3mega.chat.preferences import PreferenceKind, PreferenceRecord, kind_of_preferences, read_preference
from k3mega.chat.shapes import DatasetRecord, read_record
from k3mega.config.schema import ChatConfig
from k3mega.data.chats.files import WEIGHT
from k3mega.data.manifest import ChatRecord
from k3mega.data.reading.formats import examine
from k3mega.data.reading.inputs import InputFile
from k3mega.data.reading.options import ReadOptions
from k3mega.data.reading.records import BadRecordError, fields_of, read_records
from k3mega.data.reading.whole import WholeRecord
from k3mega.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from k3mega.utils.errors import UserError

_FILES_TRIED = 32
_RECORDS_TRIED = 32
Omission = Literal["marked as bad", "nothing to learn", "identical replies"]


class RenderedRecord(NamedTuple):
    """A record as it was read, and its token ids."""

    examples: list[Rendered]
    """The record's tokenised examples. A pair has its chosen and then its rejected conversation."""
    read: DatasetRecord | PreferenceRecord

    @property
    def omission(self) -> Omission | None:
        """Why the record is left out of training, or None if it is not."""
        if self.read.is_marked_bad:
            return "marked as bad"
        are_learnt = [example.weights.any() for example in self.examples]
        if not isinstance(self.read, PreferenceRecord):
            return None if any(are_learnt) else "nothing to learn"
        if not all(are_learnt):
            return "nothing to learn"
        first, *others = (example.ids for example in self.examples)
        return "identical replies" if others and np.array_equal(first, others[0]) else None

    def documents(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the token ids and the loss weights of each document that is stored for the record."""
        if self.omission:
            return []
        examples = [(example.ids, example.weights.astype(WEIGHT)) for example in self.examples]
        if not isinstance(self.read, PreferenceRecord):
            return [(ids, weights) for ids, weights in examples if weights.any()]
        ids, weights = map(np.concatenate, zip(*examples, strict=True))
        return [(ids, weights)]


class Renderer:
    """Turns a record into token ids and loss weights, in K3's chat format or the tokenizer's own template."""

    def __init__(self, tokenizer: Tokenizer, settings: ChatConfig, preferences: PreferenceKind | None = None) -> None:
        """Sets up the chat format. `preferences` is the records' kind of preference data, if they have one."""
        self.preferences = preferences
        has_markers = all(tokenizer.id_of(marker) is not None for marker in MARKERS)
        self.format: K3Format | OwnTemplate = K3Format(tokenizer)
        if settings.format == "template" or (settings.format == "auto" and tokenizer.has_template and not has_markers):
            if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.has_template):
                raise UserError(f"The tokenizer {tokenizer.name} has no chat template. Leave chat.format at auto.")
            self.format = OwnTemplate(tokenizer.as_transformers_has_it(), tokenizer.name)
        self._rules = DATASET
        if isinstance(own := self.format, OwnTemplate):
            # A template with no place for thinking or calls expects them in the text, tags and all.
            self._rules = Rules(is_dataset=True, thinking_tags=own.keeps_thinking, call_tags=own.keeps_calls)
        self._defaults = Options(settings.thinking, settings.thinking_effort)
        markers = self.format.markers if isinstance(self.format, K3Format) else {}
        self.record = ChatRecord(
            settings=settings.model_copy(update={"format": self.format.name}),
            template=self.format.identity,
            stop=self.format.stop,
            gained={marker: number for marker, number in markers.items() if number >= tokenizer.vocab_size},
        )

    def read(self, record: WholeRecord) -> DatasetRecord | PreferenceRecord:
        """Reads a record without tokenising it."""
        how = self._defaults, record.columns, self._rules, record.is_all_text
        with record.blamed():
            if self.preferences:
                return read_preference(record.fields, self.preferences, *how)
            return read_record(record.fields, *how)

    def __call__(self, record: WholeRecord) -> RenderedRecord:
        read = self.read(record)
        with record.blamed():
            if isinstance(read, DatasetRecord):
                return RenderedRecord(self.format.render(read.conversation), read)
            examples = self.format.render(*read.conversations)
            if len(examples) > len(read.conversations):
                raise BadConversationError(
                    "a reply has several turns, and the tokenizer's chat template rewrites the earlier ones, so they "
                    "are not one sequence. chat.format=k3 trains in K3's format"
                )
            return RenderedRecord(examples, read)


def _first_records(files: list[InputFile], options: ReadOptions) -> Iterator[dict[str, Any]]:
    """Yields the columns of the first records of the largest files. It leaves every fault to the reader."""
    for file in sorted(files, key=lambda file: -file.size)[:_FILES_TRIED]:
        with suppress(UserError):
            finding = examine(file, options)
            if finding.fault or finding.reading.format == "text":
                continue
            yield dict.fromkeys(finding.fields or ())
            for record, _ in islice(read_records(file, finding.reading, options), _RECORDS_TRIED):
                with suppress(BadRecordError):
                    yield fields_of(record, str(file), finding.reading.encoding, options)


def first_fields(files: list[InputFile], options: ReadOptions) -> set[str]:
    """Returns the names of the first records' columns."""
    return {name for record in _first_records(files, options) for name in record}


def preference_kind(files: list[InputFile], options: ReadOptions) -> PreferenceKind:
    """Returns the kind of preference data that the files are meant as, going by their first records."""
    return kind_of_preferences(first_fields(files, options), options.columns)


def only_fit_for_preferences(files: list[InputFile], options: ReadOptions) -> bool:
    """Whether the first records are pairs that fine-tuning would refuse, or the user has named a pair's columns."""
    if options.columns.by_role.keys() & {"chosen", "rejected"}:
        return True
    rows = [Row(record, options.columns) for record in _first_records(files, options) if any(record.values())]
    return bool(rows) and 2 * sum(undecided_preference(row) is not None for row in rows) > len(rows)


def preferences_asked_for(files: list[InputFile], options: ReadOptions) -> PreferenceKind | None:
    """Returns the kind of preference data that `prepare` and `render` read, or None for plain conversations."""
    is_meant = options.preferences or only_fit_for_preferences(files, options)
    return preference_kind(files, options) if is_meant else None


def holds_chats(files: list[InputFile], options: ReadOptions, even_beside_text: bool) -> bool:
    """Whether the files' records are conversations. A dataset may have each conversation as text too."""
    fields = first_fields(files, options)
    return has_a_layout(fields) and (even_beside_text or options.field not in fields)

"""From a file's records to rendered conversations. It does not import torch."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from k3mega.base.errors import UserError
from k3mega.chat.conversation import BadConversationError, Options, Rendered
from k3mega.chat.k3_format import MARKERS, K3Format
from k3mega.chat.own_template import OwnTemplate
from k3mega.chat.shapes import KEYS, read_conversation
from k3mega.config.schema import ChatConfig
from k3mega.data.manifest import ChatRecord
from k3mega.data.reading.formats import examine
from k3mega.data.reading.inputs import InputFile
from k3mega.data.reading.options import ReadOptions
from k3mega.data.reading.records import BadRecordError, Record, fields_of, read_records
from k3mega.data.reading.survey import survey
from k3mega.data.tokenizer import HuggingFaceTokenizer, Tokenizer

_FILES_TRIED, _RECORDS_TRIED = 32, 32


class Renderer:
    def __init__(self, tokenizer: Tokenizer, settings: ChatConfig) -> None:
        has_markers = all(tokenizer.id_of(marker) is not None for marker in MARKERS)
        self.format: K3Format | OwnTemplate = K3Format(tokenizer)
        if settings.format == "template" or (settings.format == "auto" and tokenizer.has_template and not has_markers):
            if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.has_template):
                raise UserError(f"The tokenizer {tokenizer.name} has no chat template. Leave chat.format at auto.")
            self.format = OwnTemplate(tokenizer.as_transformers_has_it(), tokenizer.name)
        self._defaults = Options(settings.thinking, settings.thinking_effort)
        markers = self.format.markers if isinstance(self.format, K3Format) else {}
        self.record = ChatRecord(
            settings=settings.model_copy(update={"format": self.format.name}),
            template=self.format.identity,
            stop=self.format.stop,
            gained={marker: number for marker, number in markers.items() if number >= tokenizer.vocab_size},
        )

    def __call__(self, record: Record, file: str, encoding: str | None) -> list[Rendered]:
        fields = fields_of(record, file, encoding)
        try:
            examples = self.format.render(read_conversation(fields, self._defaults))
        except BadConversationError as error:
            problem = str(error)
        except RecursionError:
            problem = "it is nested too deeply"
        else:
            return examples
        raise BadRecordError(file, record.kind, record.number, problem)

    def each_in(self, files: list[InputFile], options: ReadOptions) -> Iterator[tuple[str, list[Rendered]]]:
        """With the place of each record."""
        for file, reading in zip(files, survey(files, options), strict=True):
            for record, _ in read_records(file, reading, options) if reading.format else ():
                yield f"{file}, {record.place}", self(record, str(file), reading.encoding)


def first_fields(files: list[InputFile], options: ReadOptions) -> set[str]:
    """That the first records have, of a conversation's and the one with text. It leaves every fault to the reader."""
    found: set[str] = set()
    for file in sorted(files, key=lambda file: -file.size)[:_FILES_TRIED]:
        with suppress(UserError):
            finding = examine(file, options)
            if finding.fault or finding.reading.format == "text":
                continue
            for record, _ in islice(read_records(file, finding.reading, options), _RECORDS_TRIED):
                with suppress(BadRecordError):
                    fields = fields_of(record, str(file), finding.reading.encoding)
                    found |= {key for key in fields if fields[key] is not None}
    return found


def holds_chats(files: list[InputFile], options: ReadOptions, even_beside_text: bool) -> bool:
    """`options` are for chats. A dataset may have each conversation as text too."""
    fields = first_fields(files, options)
    return bool(fields.intersection(KEYS)) and (even_beside_text or options.field not in fields)

"""Turns `data.*` settings into datasets. Text is prepared under the run's folder, once."""

import glob
import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from k3mega.chat.columns import Columns
from k3mega.chat.preferences import PreferenceKind
from k3mega.config.schema import ChatConfig, DataConfig
from k3mega.data.chats.rendering import Renderer, only_fit_for_preferences, preference_kind
from k3mega.data.chats.toy import toy_records, write_records
from k3mega.data.checked import CheckedFacts
from k3mega.data.datasets import Dataset, is_prepared, open_prepared, tokenizer_of
from k3mega.data.manifest import MANIFEST, Manifest, document_noun, readable_manifest
from k3mega.data.prepare import (
    describe_request,
    how_rules_have_changed,
    meant_as_chats,
    missing_shard,
    only_fit_for_chats,
    prepare,
)
from k3mega.data.reading.inputs import InputFile, find_files, is_url, standard_library
from k3mega.data.reading.options import ReadOptions
from k3mega.data.reading.streams import COMPRESSIONS
from k3mega.data.reading.survey import survey
from k3mega.data.tokenizer import Tokenizer
from k3mega.utils.console import say
from k3mega.utils.errors import UserError
from k3mega.utils.files import flush_to_disk

_FOLDER = "data"
_CHATS = ReadOptions(chats=True)
_VALIDATION = "validation_path"
_CHECKED = f"{_FOLDER}/.checked"


@dataclass(frozen=True)
class UsedData:
    """The fingerprints of the data that a run has trained on, and the folders that may still hold a prepared copy."""

    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """The fingerprint of each source's tokens."""
    runs: tuple[Path, ...] = ()
    """The run's own folder, and a branch's parent's."""

    def manifests(self) -> dict[Path, Manifest]:
        """Returns, by folder, the manifests of the prepared data that the run has trained on and still holds."""
        found = {
            path.parent: readable_manifest(path.parent)
            for run in self.runs
            for path in run.glob(f"{_FOLDER}/[!.]*/{MANIFEST}")
        }
        wanted = self.fingerprints.values()
        return {folder: each for folder, each in found.items() if each and each.complete and each.fingerprint in wanted}

    def of(self, name: str) -> tuple[Path, Manifest] | None:
        """Returns the folder and manifest of one source's tokens, if the run still holds them."""
        wanted = self.fingerprints.get(name)
        return next((pair for pair in self.manifests().items() if pair[1].fingerprint == wanted), None)


_NOTHING = UsedData()


@dataclass(frozen=True)
class Unprepared:
    """A source whose files still have to be tokenised."""

    name: str
    files: list[InputFile]
    options: ReadOptions
    tokenizer: Tokenizer
    folder: Path
    renderer: Renderer | None = None
    """What renders the records, if they are conversations."""
    setting: str = "path"
    """Which of the source's settings names the files."""


@contextmanager
def blaming(data: DataConfig, name: str, setting: str = "path") -> Iterator[None]:
    """Adds the source's setting to errors, and names the command that takes any flags they suggest."""
    try:
        yield
    except UserError as error:
        message = f"{f'data.sources.{name}' if data.sources else 'data'}.{setting}: {error}"
        if re.search(r" --(format|field|encoding|skip-bad|split-text)", message):
            message += " Flags are for `k3mega prepare`: run that first, and train on the folder that it writes."
        raise UserError(message) from None


def _is_prepared(path: str | None) -> bool:
    return path is not None and not is_url(path) and is_prepared(Path(path).expanduser())


def has_raw_text(data: DataConfig) -> bool:
    return not data.mock and not all(map(_is_prepared, data.paths.values()))


def check_paths(data: DataConfig, run_dir: Path, kept: UsedData) -> None:
    """Refuses a source that is missing or cannot be trained on. It is quick enough for every rank to do."""
    for name, path in data.paths.items():
        if not path or data.mock or is_url(path):
            continue
        with blaming(data, name):
            if not _is_prepared(path):
                _files_of(name, path, run_dir, kept)
    for name, path in data.validation_paths.items():
        if not (is_url(path) or _is_prepared(path)):
            with blaming(data, name, _VALIDATION):
                _files_of(name, path, run_dir, _NOTHING)


def _was_read_otherwise(manifest: Manifest) -> bool:
    """Whether an earlier release read some of the files in a way that today's reader does not."""
    return manifest.has_earlier_chats or any(
        reading.compression not in (None, *COMPRESSIONS) or str(reading.encoding).endswith(("-le", "-be"))
        for reading in manifest.readings
    )


def _needs_sft(path: str) -> UserError:
    return UserError(f"{path} holds conversations. Add method=sft.")


def _needs_dpo(path: str) -> UserError:
    return UserError(f"{path} holds preference data. Add method=dpo.")


def _check_kind(dataset: Dataset, path: str, chat: ChatConfig | None, preferences: bool) -> None:
    """Refuses prepared data that the run's method cannot read."""
    if dataset.preferences and not preferences:
        raise _needs_dpo(path)
    if preferences and not dataset.preferences:
        raise UserError(
            f"{path} was not prepared as preference data, which method=dpo needs. Give the files themselves, or "
            "prepare them with `k3mega prepare --preferences`."
        )
    if dataset.chat and not chat:
        raise _needs_sft(path)


def _way_on(folder: Path) -> str:
    return f"To carry on with the tokens that the run has prepared, give {folder} as the path."


def _files_of(name: str, path: str, run_dir: Path, kept: UsedData) -> list[InputFile]:
    try:
        files = find_files([path], run_dir)
    except UserError as error:
        raise UserError(f"{error} {_way_on(own[0])}" if (own := kept.of(name)) else str(error)) from None
    if is_url(path) and any(file.name == MANIFEST for file in files):
        raise UserError(f"{path} is prepared data, which training maps into memory. Copy it to a file system.")
    return files


def _already_prepared(text: Unprepared, kept: UsedData) -> tuple[Path, Manifest] | None:
    """Finds tokens that were prepared from these files.

    A run never prepares the same files by other rules than it began with.
    """
    request = describe_request(text.files, text.tokenizer, text.options, text.renderer)
    inputs = request.inputs
    candidates = kept.manifests()
    if (manifest := readable_manifest(text.folder)) and manifest.complete:
        candidates |= {text.folder: manifest}
    read = None
    for folder, manifest in candidates.items():
        if (manifest.request.tokenizer.identity, manifest.request.chat) != (text.tokenizer.identity, request.chat):
            continue
        if (manifest.request.columns or {}, manifest.request.preferences) != (
            request.columns or {},
            request.preferences,
        ):
            continue
        is_same = manifest.request.inputs == inputs
        is_a_copy = [file.looks for file in manifest.request.inputs] == [file.looks for file in inputs]
        if (
            manifest.format == 1
            and is_a_copy
            and (how := how_rules_have_changed(text.files, text.tokenizer, text.options))
        ):
            say(
                f"Warning: The source {text.name} keeps the tokens in {folder}, but {how}. "
                "A new run, or a new name under data.sources with data from `k3mega prepare`, would take that up."
            )
            return folder, manifest
        if is_same or (is_a_copy and _was_read_otherwise(manifest)):
            return folder, manifest
        read = read or [
            file for file, reading in zip(inputs, survey(text.files, text.options), strict=True) if reading.format
        ]
        if manifest.inputs_read == read:
            return folder, manifest
    if (own := kept.of(text.name)) and (was := own[1].request.chat) and request.chat and was != request.chat:
        raise UserError(
            f"The run's place in the source {text.name} is lost if its chat settings or template change, and it had "
            f"{was.settings}. Change them back, or choose another run.dir."
        )
    if (own := kept.of(text.name)) and (named := own[1].request.columns or {}) != (request.columns or {}):
        raise UserError(
            f"The run's place in the source {text.name} is lost if data.columns changes, and it had "
            f"{named or 'none set'}. Change it back, or choose another run.dir."
        )
    if read and (own := kept.of(text.name)):
        before, now = ({file.looks for file in files} for files in (own[1].inputs_read, read))
        if before != now and dict(before).keys() & dict(now).keys():
            raise UserError(
                f"The run's place in the source {text.name} is lost if its content changes, and {min(before ^ now)[0]} "
                f"is new, gone or of another size. {_way_on(own[0])} New text needs a new name under data.sources."
            )
    return None


def _kept_as(folder: Path, kept: UsedData) -> tuple[Path, Manifest] | None:
    places = (place for place in (folder, *kept.manifests()) if place.name == folder.name)
    return next(((x, manifest) for x in places if (manifest := readable_manifest(x)) and manifest.complete), None)


def _without_held_out(files: list[InputFile], validation_path: str, run_dir: Path) -> list[InputFile]:
    """Removes the files of the `validation_path`, which may lie in the folder that is trained on."""
    held_out = {file.location for file in find_files([validation_path], run_dir)}
    if not (others := [file for file in files if file.location not in held_out]):
        raise UserError(f"All of its files are in the validation_path, {validation_path}. Name other files there.")
    return others


def _locate_text(
    data: DataConfig,
    name: str,
    path: str | None,
    run_dir: Path,
    kept: UsedData,
    checked: CheckedFacts,
    chat: ChatConfig | None,
    preferences: bool,
) -> Dataset | Unprepared:
    """Returns the tokens that were prepared from a source's raw files, or else what is needed to prepare them."""
    tokenizer = tokenizer_of(data)
    if path is None and chat:
        renderer = Renderer(tokenizer, chat, "pairs" if preferences else None)
        digest = hashlib.sha256(renderer.record.model_dump_json().encode()).hexdigest()[:8]
        folder = run_dir / _FOLDER / f"{'toy-pairs' if preferences else 'toy'}-{tokenizer.identity}-{digest}"
        if found := _kept_as(folder, kept):
            return Dataset.of_manifest(name, *found, checked)
        return Unprepared(name, [], _CHATS, tokenizer, folder, renderer)
    if path is None:
        # A run keeps its copy, so that it still resumes after Python is upgraded.
        folder = run_dir / _FOLDER / f"stdlib-{tokenizer.identity}"
        if found := _kept_as(folder, kept):
            return Dataset.of_manifest(name, *found, checked)
        return Unprepared(
            name, list(map(InputFile.at, standard_library())), ReadOptions(format="text"), tokenizer, folder
        )
    files = _files_of(name, path, run_dir, kept)
    if path == data.paths[name] and (held_out := data.validation_paths.get(name)):
        files = _without_held_out(files, held_out, run_dir)
    options = ReadOptions()
    own = None
    as_chats = replace(_CHATS, columns=Columns(data.columns.named), preferences=preferences)
    began_with = kept.of(name)
    if chat and preferences:
        options = as_chats
        own = Renderer(tokenizer, chat, preference_kind(files, as_chats))
    elif chat and (began_with[1].request.chat if began_with else meant_as_chats(files, as_chats)):
        options = as_chats
        own = Renderer(tokenizer, chat)
    elif not (chat or kept.of(name)) and only_fit_for_chats(files, options):
        raise _needs_dpo(path) if only_fit_for_preferences(files, as_chats) else _needs_sft(path)
    request = describe_request(files, tokenizer, options, own).model_dump_json(exclude_none=True)
    folder = run_dir / _FOLDER / f"{name}-{hashlib.sha256(request.encode()).hexdigest()[:8]}"
    text = Unprepared(name, files, options, tokenizer, folder, own)
    return Dataset.of_manifest(name, *found, checked) if (found := _already_prepared(text, kept)) else text


def locate(
    data: DataConfig,
    run_dir: Path,
    kept: UsedData = _NOTHING,
    as_trained: bool = False,
    may_write: bool = False,
    chat: ChatConfig | None = None,
    preferences: bool = False,
) -> list[Dataset | Unprepared]:
    """Finds each source's prepared data, or the files to prepare it from.

    With `as_trained`, kept tokens stand for their source whatever has become of its files.

    With `chat`, a source may hold conversations. With `preferences` too, every source must hold preference data.
    """
    located: list[Dataset | Unprepared] = []
    checked = CheckedFacts(run_dir / _CHECKED, may_write)
    for name, path in data.paths.items():
        with blaming(data, name):
            if data.mock:
                located.append(Dataset(name, run_dir, (), "mock", None, checked))
            elif as_trained and (own := kept.of(name)):
                located.append(Dataset.of_manifest(name, *own, checked))
            elif path and _is_prepared(path):
                located.append(open_prepared(name, Path(path).expanduser(), checked))
            else:
                located.append(_locate_text(data, name, path, run_dir, kept, checked, chat, preferences))
            if isinstance(found := located[-1], Dataset) and not data.mock:
                _check_kind(found, str(path), chat, preferences)
    if len(kinds := {_preferences_in(found): found.name for found in located}) > 1:
        raise UserError(
            f"The source {kinds['pairs']} holds pairs, and {kinds['unpaired']} unpaired answers. A run trains on one "
            "kind. Write each pair as two answers with a `label`, or train on one source after the other."
        )
    return located


def locate_validation(
    data: DataConfig,
    run_dir: Path,
    sources: list[Dataset | Unprepared],
    chat: ChatConfig | None,
    may_write: bool = False,
) -> list[Dataset | Unprepared]:
    """Finds the separate validation data of those `sources` that have some, by the source's name."""
    by_name = {source.name: source for source in sources}
    located: list[Dataset | Unprepared] = []
    checked = CheckedFacts(run_dir / _CHECKED, may_write)
    for name, path in data.validation_paths.items():
        with blaming(data, name, _VALIDATION):
            found: Dataset | Unprepared
            kind = _preferences_in(by_name[name])
            if _is_prepared(path):
                if Path(path).expanduser().resolve() == Path(str(data.paths[name])).expanduser().resolve():
                    raise UserError("It is the data that is trained on. Name other data.")
                found = open_prepared(name, Path(path).expanduser(), checked)
            else:
                found = _locate_text(data, name, path, run_dir, _NOTHING, checked, chat, kind is not None)
            if holds_conversations(found) != holds_conversations(by_name[name]):
                raise UserError(f"Of {path} and {data.paths[name]}, only one holds conversations. Give the same kind.")
            if (own := _preferences_in(found)) != kind:
                raise UserError(
                    f"{path} holds {document_noun(own)}s, and {data.paths[name]} {document_noun(kind)}s. Give the same "
                    "kind."
                )
            located.append(replace(found, setting=_VALIDATION) if isinstance(found, Unprepared) else found)
    return located


def holds_conversations(found: Dataset | Unprepared) -> bool:
    return bool(found.chat if isinstance(found, Dataset) else found.renderer)


def _preferences_in(found: Dataset | Unprepared) -> PreferenceKind | None:
    if isinstance(found, Dataset):
        return found.preferences
    return found.renderer.preferences if found.renderer else None


def _prepared_in_sweep(sweep: Path, text: Unprepared) -> tuple[Path, Manifest] | None:
    """Finds a folder that another run prepared from the same files, in the same way."""
    request = describe_request(text.files, text.tokenizer, text.options, text.renderer)
    for folder in sorted(sweep.glob(f"*/{_FOLDER}/{glob.escape(text.folder.name)}")):
        manifest = readable_manifest(folder)
        if not (manifest and manifest.complete and manifest.request == request) or missing_shard(folder, manifest):
            continue
        if manifest.format == request.version and not _was_read_otherwise(manifest):
            return folder, manifest
    return None


def _prepared(data: DataConfig, run_dir: Path, found: Dataset | Unprepared, sweep: Path | None) -> Dataset:
    if isinstance(found, Dataset):
        return found
    checked = CheckedFacts(run_dir / _CHECKED, True)
    is_held_out = found.setting == _VALIDATION
    text = data.validation_paths[found.name] if is_held_out else data.text_of(found.name, bool(found.renderer))
    if sweep and (other := _prepared_in_sweep(sweep, found)):
        folder, manifest = other
        say(f"Taking {text} as it was prepared in {folder}.")
        _link_folder(folder, found.folder)
        return Dataset.of_manifest(found.name, found.folder, manifest, checked)
    say(f"Preparing {text} with the {found.tokenizer.name} tokenizer.")
    with blaming(data, found.name, found.setting):
        begun = readable_manifest(found.folder)
        is_stale = begun is None or begun.format == 1
        if not (files := found.files):
            toy = run_dir / _FOLDER / "toy.jsonl"
            write_records(toy, toy_records(_preferences_in(found) is not None))
            files = [InputFile.at(toy)]
            is_stale = True
        manifest = prepare(files, found.folder, found.tokenizer, found.options, None, is_stale, found.renderer)
    return Dataset.of_manifest(found.name, found.folder, manifest, checked)


def prepare_datasets(
    data: DataConfig,
    run_dir: Path,
    kept: UsedData = _NOTHING,
    as_trained: bool = False,
    chat: ChatConfig | None = None,
    preferences: bool = False,
    sweep: Path | None = None,
) -> list[Dataset]:
    """Returns each source's data, with its own held-out data if it has any.

    It prepares what is not yet prepared, unless another run in the `sweep`'s folder has.
    """
    located = locate(data, run_dir, kept, as_trained, may_write=not as_trained, chat=chat, preferences=preferences)
    validation = locate_validation(data, run_dir, located, chat, may_write=not as_trained)
    held_out = {found.name: _prepared(data, run_dir, found, sweep) for found in validation}
    return [replace(_prepared(data, run_dir, found, sweep), validation=held_out.get(found.name)) for found in located]


def _link(source: Path, target: Path) -> None:
    """Links or copies a file, or all but a folder's hidden files. It sets no permissions, which a mount may refuse."""
    if source.is_dir():
        target.mkdir(parents=True)
        for path in source.iterdir():
            if not path.name.startswith("."):
                _link(path, target / path.name)
        return
    try:
        os.link(source, target)
    except OSError:  # another file system, another owner, or no hard links
        shutil.copyfile(source, target)
        flush_to_disk(target)


def _link_folder(source: Path, target: Path) -> None:
    """Replaces `target` with a copy of a prepared folder. Its files are hard links where they can be."""
    staging = target.with_name(f".{target.name}")
    for leftover in (staging, target):
        shutil.rmtree(leftover, ignore_errors=True)
    _link(source, staging)
    staging.rename(target)


def adopt(dataset: Dataset, run_dir: Path, parent: Path) -> Dataset:
    """Links the tokens that a branch's parent prepared into the branch's folder, so that it can outlive its parent."""
    if dataset.manifest is None or dataset.folder.parent != parent / _FOLDER:
        return dataset
    own = run_dir / _FOLDER / dataset.folder.name
    if not (manifest := readable_manifest(own)) or manifest.fingerprint != dataset.fingerprint:
        _link_folder(dataset.folder, own)
    adopted = Dataset.of_manifest(dataset.name, own, dataset.manifest, dataset.checked)
    return replace(adopted, validation=dataset.validation)

"""A SOURCE: a run folder, one checkpoint, or a Hugging Face folder or hub name. It does not import torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from k3mega.base.console import say
from k3mega.base.errors import UserError
from k3mega.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore, open_checkpoint
from k3mega.checkpoint.tuning_record import TuningRecord
from k3mega.config.model import ModelConfig
from k3mega.hf import hub
from k3mega.hf.config import read_architecture, rounds_inputs


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    architecture: ModelConfig
    is_checkpoint: bool
    hub_name: str | None = None
    """With one, the folder may hold only `config.json` so far: checking a run should not download a terabyte."""
    tuning: TuningRecord = field(default_factory=TuningRecord)
    base_name: str | None = None
    """Where the base of its adapter is now, if the user has said."""

    def fetch(self, patterns: tuple[str, ...]) -> None:
        if self.hub_name:
            hub.download(self.hub_name, patterns, commit=self.folder.name)


def of_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    tuning = TuningRecord.model_validate(checkpoint.state.get("tuning", {}))
    return StoredModel(checkpoint.path, checkpoint.architecture, is_checkpoint=True, tuning=tuning)


def _of_folder(folder: Path, hub_name: str | None = None) -> StoredModel:
    architecture, tuning = read_architecture(folder), TuningRecord(qat="mxfp4" if rounds_inputs(folder) else None)
    return StoredModel(folder, architecture, is_checkpoint=False, hub_name=hub_name, tuning=tuning)


def find_model(name: str, base: str | None = None) -> StoredModel:
    found = _find(name)
    if base and not found.tuning.lora.rank:
        raise UserError(f"--base is for a LoRA run, and {found.folder} holds all its weights. Leave it out.")
    return replace(found, base_name=base)


def _find(name: str) -> StoredModel:
    path = Path(name).expanduser()
    if hub.is_hub_name(str(name)):
        return _of_folder(hub.download(name, ("config.json",)), name)
    if (path / "config.json").is_file():
        return _of_folder(path)
    if (path / "adapter_config.json").is_file():
        raise UserError(f"{name} is an adapter for peft. Give the run that it came from, or a merged export.")
    checkpoint = open_checkpoint(path) if (path / MANIFEST).is_file() else CheckpointStore(path).newest()
    for later in CheckpointStore(path).paths():
        if checkpoint is None or later.name > checkpoint.path.name:
            say(f"Warning: {later / MANIFEST} is damaged or missing.")
    if checkpoint is None:
        cause = "holds no config.json and no checkpoint" if path.exists() else "does not exist"
        raise UserError(
            f"{name} {cause}. Give a run folder, one of its checkpoints, or a Hugging Face folder or hub name."
        )
    return of_checkpoint(checkpoint)

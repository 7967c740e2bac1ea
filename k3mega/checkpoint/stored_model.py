"""A SOURCE: a run folder, one checkpoint, or a Hugging Face folder or hub name. It does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from k3mega.base.console import say
from k3mega.base.errors import UserError
from k3mega.checkpoint.store import MANIFEST, CheckpointStore, open_checkpoint
from k3mega.config.model import ModelConfig
from k3mega.hf import hub
from k3mega.hf.config import read_architecture


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    architecture: ModelConfig
    is_checkpoint: bool
    hub_name: str | None = None
    """With one, the folder may hold only `config.json` so far: checking a run should not download a terabyte."""

    def fetch(self, patterns: tuple[str, ...]) -> None:
        if self.hub_name:
            hub.download(self.hub_name, patterns, commit=self.folder.name)


def find_model(name: str) -> StoredModel:
    path = Path(name).expanduser()
    if hub.is_hub_name(str(name)):
        folder = hub.download(name, ("config.json",))
        return StoredModel(folder, read_architecture(folder), is_checkpoint=False, hub_name=name)
    if (path / "config.json").is_file():
        return StoredModel(path, read_architecture(path), is_checkpoint=False)
    checkpoint = open_checkpoint(path) if (path / MANIFEST).is_file() else CheckpointStore(path).newest()
    for later in CheckpointStore(path).paths():
        if checkpoint is None or later.name > checkpoint.path.name:
            say(f"Warning: {later / MANIFEST} is damaged or missing.")
    if checkpoint is None:
        cause = "holds no config.json and no checkpoint" if path.exists() else "does not exist"
        raise UserError(
            f"{name} {cause}. Give a run folder, one of its checkpoints, or a Hugging Face folder or hub name."
        )
    return StoredModel(checkpoint.path, checkpoint.architecture, is_checkpoint=True)

"""A SOURCE: a run folder, one checkpoint, or a Hugging Face folder. It does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from k3mega.checkpoint.hf.config import read_architecture
from k3mega.checkpoint.store import MANIFEST, CheckpointStore, open_checkpoint
from k3mega.config.errors import UserError
from k3mega.config.model import ModelConfig
from k3mega.runtime.console import say


@dataclass(frozen=True)
class Source:
    folder: Path
    architecture: ModelConfig
    is_checkpoint: bool


def find_source(name: str) -> Source:
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return Source(path, read_architecture(path), is_checkpoint=False)
    checkpoint = open_checkpoint(path) if (path / MANIFEST).is_file() else CheckpointStore(path).newest()
    for later in CheckpointStore(path).paths():
        if checkpoint is None or later.name > checkpoint.path.name:
            say(f"Warning: {later / MANIFEST} is damaged or missing.")
    if checkpoint is None:
        cause = "holds no config.json and no checkpoint" if path.exists() else "does not exist"
        raise UserError(f"{name} {cause}. Give a run folder, one of its checkpoints, or a Hugging Face folder.")
    return Source(checkpoint.path, checkpoint.architecture, is_checkpoint=True)

"""The checkpoints of a run: their folders and manifests. It does not import torch."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from k3mega.config.errors import UserError
from k3mega.config.files import flush_to_disk, read_json
from k3mega.config.model import ModelConfig

FORMAT = 1
MANIFEST = "k3mega.json"
_PARTIAL = ".partial"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    architecture: ModelConfig
    state: dict[str, Any]
    """Whatever the trainer saved beside the tensors."""


def open_checkpoint(path: Path) -> Checkpoint:
    manifest = read_json(path / MANIFEST)
    if manifest.get("format") != FORMAT:
        raise UserError(
            f"{path} has checkpoint format {manifest.get('format')}, and this k3mega reads {FORMAT}. Upgrade k3mega."
        )
    try:
        return Checkpoint(path, ModelConfig.model_validate(manifest["model"]), manifest["state"])
    except (KeyError, ValidationError):
        raise UserError(f"{path / MANIFEST} is damaged. Restore it, or move that checkpoint away.") from None


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step_"))


class CheckpointStore:
    """A checkpoint is written under another name and renamed once whole, so a crash leaves no torn one."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def paths(self) -> list[Path]:
        """Oldest first."""
        complete = (path for path in self.folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name))
        return sorted(complete, key=_step)

    def newest(self) -> Checkpoint | None:
        paths = self.paths()
        return open_checkpoint(paths[-1]) if paths else None

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}"

    def before(self, step: int) -> Path | None:
        return max((path for path in self.paths() if _step(path) < step), key=_step, default=None)

    def staging(self, step: int) -> Path:
        return self.path(step).with_suffix(_PARTIAL)

    def begin(self, step: int) -> None:
        for leftover in self.folder.glob(f"*{_PARTIAL}"):
            shutil.rmtree(leftover)
        self.staging(step).mkdir(parents=True)

    def commit(self, step: int, architecture: ModelConfig, state: dict[str, Any], keep: int) -> None:
        staging = self.staging(step)
        manifest = {"format": FORMAT, "model": architecture.model_dump(mode="json"), "state": state}
        (staging / MANIFEST).write_text(json.dumps(manifest, indent=1))
        for path in (*staging.glob("*.json"), staging):
            flush_to_disk(path)
        staging.rename(self.path(step))
        flush_to_disk(self.folder)
        for old in self.paths()[:-keep]:
            shutil.rmtree(old.rename(old.with_suffix(_PARTIAL)))

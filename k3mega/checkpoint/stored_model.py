"""A SOURCE: a run folder, one checkpoint, or a Hugging Face folder or hub name."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from k3mega.checkpoint.lora_qat_record import LoraQatRecord
from k3mega.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore, open_checkpoint
from k3mega.config.model import ModelConfig
from k3mega.config.target import targets_in
from k3mega.hf import hub
from k3mega.hf.config import read_architecture, rounds_inputs
from k3mega.utils.console import say
from k3mega.utils.errors import UserError
from k3mega.utils.targets import add_module_folders


@dataclass(frozen=True)
class StoredModel:
    folder: Path
    architecture: ModelConfig
    is_checkpoint: bool
    hub_name: str | None = None
    """The model's name on the Hub, if it comes from there.

    The folder may then hold only `config.json` so far: checking a run should not download a terabyte.
    """
    lora_qat: LoraQatRecord = field(default_factory=LoraQatRecord)
    base_name: str | None = None
    """Where the base of its adapter is now, if the user has said."""

    def fetch(self, patterns: tuple[str, ...]) -> None:
        if self.hub_name:
            hub.download(self.hub_name, patterns, commit=self.folder.name)


def of_checkpoint(checkpoint: Checkpoint) -> StoredModel:
    lora_qat = LoraQatRecord.model_validate(checkpoint.state.get("tuning", {}))
    return StoredModel(checkpoint.path, checkpoint.architecture, is_checkpoint=True, lora_qat=lora_qat)


def _of_folder(folder: Path, hub_name: str | None = None) -> StoredModel:
    architecture = read_architecture(folder)
    lora_qat = LoraQatRecord(qat="mxfp4" if rounds_inputs(folder) else None)
    return StoredModel(folder, architecture, is_checkpoint=False, hub_name=hub_name, lora_qat=lora_qat)


def allow_its_classes(stored: StoredModel, trust_remote_code: bool, own: ModelConfig | None = None) -> None:
    """Refuses a model that names classes unless the user trusts it, since building that model would run their code.

    A class that the user's `own` settings name too, with the same arguments, needs no permission. A trusted model's
    classes are also looked for in the folders that its run had.
    """
    named_by_user = dict(targets_in(own, "model.")) if own else {}
    for key, target in targets_in(stored.architecture, "model."):
        if target == named_by_user.get(key):
            continue
        if not trust_remote_code:
            raise UserError(
                f"{stored.folder} has {key}._target_={target.target!r:.200}, and loading it would run that code. If "
                "you trust it, add --trust-remote-code. For `train` that is init.trust_remote_code=true, and in "
                f"Python trust_remote_code=True.{_refused_even_with_trust(stored.architecture)}"
            )
        settings = open_checkpoint(stored.folder).state.get("settings") or {}
        add_module_folders(settings.get("run", {}).get("module_dirs", ()))


def _refused_even_with_trust(model: ModelConfig) -> str:
    """Names the commands that cannot take this model at all, so that nobody runs a stranger's code for nothing."""
    if model.mixer:
        return (
            " Even then, a model with a mixer of its own cannot generate text (`generate`, `serve`, `rollout` and RL) "
            "or be exported (`export` and `average`)."
        )
    if model.activation.custom:
        return " Even then, a model with an activation of its own cannot be exported (`export` and `average`)."
    return ""


def find_model(
    name: str, base: str | None = None, *, trust_remote_code: bool = False, own: ModelConfig | None = None
) -> StoredModel:
    """Opens a SOURCE in order to build its model. `allow_its_classes` explains the last two arguments."""
    found = locate_model(name)
    allow_its_classes(found, trust_remote_code, own)
    if base and not found.lora_qat.lora.rank:
        raise UserError(f"--base is for a LoRA run, and {found.folder} holds all its weights. Leave it out.")
    return replace(found, base_name=base)


def locate_model(name: str) -> StoredModel:
    """Opens a SOURCE with no check of trust, for a caller that reads only its files or its settings."""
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

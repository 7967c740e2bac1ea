"""A run, checked and ready to start. Nothing here imports torch, so mistakes show at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from k3mega.base.errors import UserError
from k3mega.checkpoint.progress import Progress
from k3mega.checkpoint.store import Checkpoint, CheckpointStore, open_checkpoint
from k3mega.checkpoint.stored_model import StoredModel, find_model
from k3mega.checkpoint.stored_tokenizer import check_stored_tokenizer
from k3mega.config.compose import compose
from k3mega.config.curriculum import Phase, resolve_phases
from k3mega.config.layout import launched_ranks
from k3mega.config.run_dir import run_dir
from k3mega.config.schema import Config
from k3mega.config.tree import describe_changes, differences
from k3mega.data.datasets import Dataset, check_resumable, check_vocabulary, locate, shared_tokenizer


@dataclass(frozen=True)
class Job:
    config: Config
    folder: Path
    phases: tuple[Phase, ...]
    initial_weights: StoredModel | None
    """None once the run has a checkpoint of its own."""
    sweep: Path | None = None
    """The folder of the sweep that it is a part of, which holds their one MLflow database."""
    notices: tuple[str, ...] = ()
    """Where it does not do as the settings say."""

    @property
    def store(self) -> CheckpointStore:
        return CheckpointStore(self.folder)

    def checkpoint_of(self, progress: Progress) -> Path | None:
        """What a phase that starts at `progress` loads. A branch's first is its parent's."""
        if not progress.step:
            return None
        own = self.store.path(progress.step)
        return self.initial_weights.folder if self.initial_weights and not own.exists() else own

    def latest_checkpoint(self) -> Checkpoint | None:
        parent = self.initial_weights if self.config.init.branch else None
        return self.store.newest() or (open_checkpoint(parent.folder) if parent else None)

    def next_phase(self, progress: Progress) -> Phase | None:
        """None if there is nothing left to do."""
        stop = self.config.train.stop_after
        if stop is not None and progress.step >= stop:
            return None
        return next((phase for phase in self.phases if progress.tokens < phase.end), None)


def load_config(overrides: Sequence[str]) -> tuple[Config, Path, StoredModel | None]:
    """With `init.from` the architecture is the source's, or on a resume the checkpoint's."""
    config = compose(overrides)
    folder = run_dir(config)
    if config.init.source is None:
        return config, folder, None
    start = Path(config.init.source).expanduser().resolve()
    if folder.resolve() == (start.parent.parent if start.parent.name == "checkpoints" else start):
        raise UserError(f"init.from is this run's own, in run.dir {folder}. Give the new run another run.dir.")
    stored = None
    if checkpoint := CheckpointStore(folder).newest():
        architecture = checkpoint.architecture
    else:
        try:
            stored = find_model(config.init.source)
        except UserError as error:
            raise UserError(f"init.from: {error}") from None
        architecture = stored.architecture
    if config.model == architecture:  # the parent's own overrides, `model=` among them
        return config, folder, stored
    return compose(overrides, architecture), folder, stored


def _lossy_options_in_force(config: Config, folder: Path) -> tuple[Config, tuple[str, ...]]:
    """A recipe may gain one while a run of it is under way, and must not change how that run learns."""
    allowed: Sequence[str] = config.quantise
    if config.precision != "fp8":
        allowed, reason = (), "it needs precision=fp8"
    elif allowed and (checkpoint := CheckpointStore(folder).newest()):
        allowed = checkpoint.state.get("quantise", ())
        reason = "the run began without it. To take it up, branch with init.from= and init.branch=true"
    kept = tuple(kind for kind in config.quantise if kind in allowed)
    notices = tuple(f"quantise=[{kind}] stays off: {reason}." for kind in config.quantise if kind not in kept)
    return config.model_copy(update={"quantise": kept}), notices


def load_job(overrides: Sequence[str], ranks: int | None = None, sweep: Path | None = None) -> Job:
    """`ranks` stands for a launcher's count, to check a job before it is launched."""
    config, folder, stored = load_config(overrides)
    if config.run.needs_dir and config.run.dir is None:
        raise UserError(f"recipe={config.name} needs a folder that every node can reach. Add run.dir=PATH.")
    if config.init.branch and stored and not stored.is_checkpoint:
        raise UserError(f"init.branch=true needs a checkpoint, and {stored.folder} has only weights. Remove it.")
    config, notices = _lossy_options_in_force(config, folder)
    job = Job(config, folder, resolve_phases(config, ranks or launched_ranks()), stored, sweep, notices)
    if config.run.needs_dir and not (config.data.path or config.data.sources or config.data.mock):
        raise UserError(f"recipe={config.name} needs data. Add data.path=PATH, or data.mock=true for random tokens.")
    locate(config.data, folder)
    if config.data.loader == "dali" and not (find_spec("nvidia") and find_spec("nvidia.dali")):
        raise UserError("data.loader=dali needs NVIDIA DALI. Install k3mega's `dali` extra, or use data.loader=torch.")
    if config.eval.seq_len is not None:
        raise UserError("eval.seq_len is for `k3mega eval`. Training validates at each phase's length. Remove it.")
    if checkpoint := job.latest_checkpoint():
        _check_same_model(config, checkpoint)
    return job


def _check_same_model(config: Config, checkpoint: Checkpoint) -> None:
    changes = differences(checkpoint.architecture, config.model, "model.")
    if checkpoint.state["optimiser"] != config.optim.name:
        changes["optim"] = (checkpoint.state["optimiser"], config.optim.name)
    if changes:
        fix = "Change them back, or start from its weights with init.from= and another run.dir."
        raise UserError(f"{checkpoint.path} cannot resume with these changes:\n{describe_changes(changes)}\n{fix}")


def starting_progress(job: Job, datasets: list[Dataset]) -> Progress:
    """Also checks the data against the model, and against what the run has trained on so far."""
    check_vocabulary(datasets, job.config.model.vocab_size)
    tokenizer = shared_tokenizer(job.config.data, datasets)
    checkpoint = job.latest_checkpoint()
    if checkpoint is None:
        if tokenizer and job.initial_weights:
            check_stored_tokenizer(job.initial_weights, tokenizer)
        stored = tokenizer.model_dump() if tokenizer else None
        return Progress(job.config.optim.name, stored, quantise=list(job.config.quantise))
    progress = Progress(**checkpoint.state)
    if job.initial_weights:  # a branch begins here
        progress.quantise = list(job.config.quantise)
    if tokenizer and progress.tokenizer and progress.tokenizer["identity"] != tokenizer.identity:
        raise UserError(
            f"{checkpoint.path} was trained with the tokenizer {progress.tokenizer['name']}, and the data has "
            f"{tokenizer.name}. Prepare it with the same tokenizer, or choose another run.dir."
        )
    check_resumable(job.config, datasets, progress.data)
    return progress

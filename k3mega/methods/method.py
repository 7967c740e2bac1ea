"""`Method`: all that differs between pre-training, fine-tuning, preference training, RL and distillation.

A job calls its method's hooks in the order in which they stand below. Most run before torch is loaded, so that a
mistake shows at once on a login node. A method therefore imports what needs torch inside `open_source` and `build`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from k3mega.batch.source import BatchSource
from k3mega.checkpoint.progress import Progress
from k3mega.checkpoint.store import Checkpoint, CheckpointStore
from k3mega.checkpoint.stored_model import StoredModel
from k3mega.checkpoint.stored_tokenizer import StoredTokenizer
from k3mega.config.curriculum import Phase
from k3mega.config.schema import Config
from k3mega.data.datasets import Dataset
from k3mega.data.locate import UsedData
from k3mega.data.places import Places
from k3mega.objectives.objective import Objective
from k3mega.train.callback import Callback

if TYPE_CHECKING:
    from k3mega.model.rank_model import RankModel
    from k3mega.optim.optimiser import Optimiser
    from k3mega.train.reference import FrozenModel


class TrainingJob(Protocol):
    """What a method may ask of its job. `job.train.job.Job` implements it."""

    @property
    def config(self) -> Config:
        """The run's settings."""

    @property
    def folder(self) -> Path:
        """The run's folder."""

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The phases of its curriculum, in order."""

    @property
    def initial_weights(self) -> StoredModel | None:
        """The weights that `init.from` names, until the run has a checkpoint of its own."""

    @property
    def store(self) -> CheckpointStore:
        """The run's checkpoints."""

    @property
    def source_name(self) -> str | None:
        """The name of its batch source, unless its batches come from the datasets of `data.*`."""

    def latest_checkpoint(self) -> Checkpoint | None:
        """Returns the checkpoint that the run would resume from."""

    def read_positions(self) -> Places:
        """Returns how far the run has read each dataset."""

    def used_data(self) -> UsedData:
        """Returns the fingerprints of the data that the run has read, and the folders that may hold prepared copies."""

    def tokenizer(self, progress: Progress) -> StoredTokenizer:
        """Returns the tokenizer that the run's folder keeps."""


class WarmStart(ABC):
    """A short run that is trained first, inside the main run's folder, to give the main run its initial weights.

    It is a separate run, and has nothing to do with the warm-up of the learning rate.
    """

    folder: Path
    description: str

    @abstractmethod
    def write_inputs(self) -> None:
        """Writes the files that it trains on, unless they exist. Only the first rank calls it."""

    @abstractmethod
    def settings(self, first_phase: Phase) -> Config:
        """Returns its settings, given the first phase of the main run."""


class DataBudget(ABC):
    """Works out a run's length in tokens from its data, in place of `curriculum.tokens`."""

    @abstractmethod
    def recorded(self, job: TrainingJob) -> int | None:
        """Returns the budget that the run's checkpoint records, if that still holds. It reads no data."""

    @abstractmethod
    def count(self, job: TrainingJob, datasets: list[Dataset]) -> int:
        """Counts the budget, including the tokens that the run has already seen."""


@dataclass(frozen=True)
class RankSetup:
    """What one rank has built for a phase by the time that it calls `Method.build`."""

    job: TrainingJob
    phase: Phase
    progress: Progress
    model: "RankModel"
    optimiser: "Optimiser"
    made_progress: Callable[[], None]
    """Tells the watchdog that the rank is not hung."""
    source: BatchSource | None
    """The user's own batch source, or else the one from `Method.open_source`."""
    objective: Objective | None
    """The user's own objective, which takes the place of the method's."""
    load_reference: Callable[["RankSetup"], "FrozenModel"]

    @cached_property
    def reference(self) -> "FrozenModel":
        """The weights that the run began with, frozen. They are loaded on first use, which must be on every rank."""
        return self.load_reference(self)


class MethodParts(NamedTuple):
    """What a method gives the training loop."""

    source: BatchSource
    objective: Objective
    callbacks: list[Callback]
    """The method's callbacks. They run before validation and the user's callbacks, so those see their metrics."""


class Method(ABC):
    """A way of training, for one run's settings. It holds no state, and is cheap to make."""

    source_name: str | None = None
    """A name for its batch source, unless that reads `data.*`. A run resumes only with a source of the same name."""
    objective_name: str | None = None
    """A name for its objective, unless that is next-token prediction. A run resumes only with the same name."""
    renders_chats_in_training = False
    """Whether it tokenises conversations as it trains. It then takes the chat settings of its initial weights."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def warm_start(self, run_folder: Path) -> WarmStart | None:
        """Returns the run that must be trained first, if the settings ask for one."""
        return None

    def data_budget(self) -> DataBudget | None:
        """Returns what counts the run's length, if that follows from its data."""
        return None

    @abstractmethod
    def check_settings(self, job: TrainingJob) -> None:
        """Raises a `UserError` for settings that the method cannot train with."""

    def notices(self, job: TrainingJob) -> Iterator[str]:
        """Yields what the user should be told when the run starts."""
        yield from ()

    def check_datasets(self, job: TrainingJob, with_conversations: Collection[str]) -> None:
        """Raises a `UserError` for the wrong kind of data, given the names of the datasets that hold conversations."""
        return None

    def prepare(self, progress: Progress) -> None:
        """Checks the method's other inputs against the run so far, and records in `progress` what checkpoints need."""
        return None

    def open_source(
        self, job: TrainingJob, datasets: list[Dataset], phase: Phase, progress: Progress
    ) -> BatchSource | None:
        """Opens a batch source that needs no model, at the place in `progress`. It runs before the model is built."""
        return None

    @abstractmethod
    def build(self, setup: RankSetup) -> MethodParts:
        """Returns the batch source, the objective and the callbacks. Every rank calls it, once for each phase."""

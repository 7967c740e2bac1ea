"""An evaluation of a SOURCE, checked and ready to run. It does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3mega.base.errors import UserError
from k3mega.checkpoint.store import open_checkpoint
from k3mega.checkpoint.stored_model import StoredModel, find_model
from k3mega.checkpoint.stored_tokenizer import check_stored_tokenizer
from k3mega.config.compose import compose, key_of
from k3mega.config.curriculum import resolve_phases
from k3mega.config.fp8 import check_fp8_shapes
from k3mega.config.layout import Layout, launched_ranks, resolve_layout
from k3mega.config.schema import Config, DataConfig, ParallelConfig
from k3mega.data.cursor_log import record_before
from k3mega.data.datasets import Dataset, check_vocabulary, prepare_datasets, shared_tokenizer
from k3mega.job.settings import with_lossy_options_among


@dataclass(frozen=True)
class EvalJob:
    config: Config
    stored: StoredModel
    step: int
    folder: Path
    """Where the results go: the SOURCE's own run, if it has one."""
    layout: Layout
    seq_len: int
    weights: dict[str, float]

    def prepare_data(self) -> list[Dataset]:
        """Only one process of a job may call it."""
        datasets = prepare_datasets(self.config.data, self.folder)
        check_vocabulary(datasets, self.config.model.vocab_size)
        now = shared_tokenizer(self.config.data, datasets)
        if now:
            check_stored_tokenizer(self.stored, now)
        return datasets


def load_eval_job(name: str, overrides: Sequence[str]) -> EvalJob:
    """A run's checkpoint is evaluated on that run's data and at its phase's length, unless overrides say otherwise."""
    stored = find_model(name)
    state: dict[str, Any] = open_checkpoint(stored.folder).state if stored.is_checkpoint else {"step": 0, "tokens": 0}
    run = stored.folder.parent.parent
    record = record_before(run, state["step"]) if stored.is_checkpoint else None
    keys = set(map(key_of, overrides))
    names_data = "data" in keys or any(key.startswith(("data.path", "data.sources", "data.mock")) for key in keys)
    inherited: dict[str, Any] = {}
    if record and record.source and not names_data:
        raise UserError(f"{run} took its data from {record.source}, which only training may run. Add data.path=.")
    if record:
        inherited = {group: getattr(record.config, group) for group in ("data", "curriculum", "eval", "logging")}
        if other_data := bool(keys & {"data", "data.path", "data.mock"}):
            unnamed: dict[str, Any] = {"path": None, "sources": {}, "mock": False}
            inherited["data"] = record.config.data.model_copy(update=unnamed)
    else:
        other_data = True
        if not names_data:
            raise UserError(f"{stored.folder} does not say what data it was trained on. Add data.path=.")
        if "recipe" not in keys:
            inherited["data"] = DataConfig()
    config = compose([*overrides, "model.mtp.enabled=false"], stored.architecture, **inherited)
    if stored.is_checkpoint and "quantise" not in keys:  # a recipe's, which the run may have begun without
        config = with_lossy_options_among(config, state.get("quantise", ()))

    curriculum = config.curriculum
    if other_data:
        unweighted = {name: phase.model_copy(update={"weights": {}}) for name, phase in curriculum.phases.items()}
        curriculum = curriculum.model_copy(update={"phases": unweighted})
    # Only the phases' lengths and weights matter here, not whether their batches suit this layout or precision.
    plain = {"parallel": ParallelConfig(), "precision": None, "curriculum": curriculum}
    phases = resolve_phases(config.model_copy(update=plain))
    phase = next((phase for phase in phases if state["tokens"] <= phase.end), phases[-1])
    seq_len = config.eval.seq_len or phase.seq_len
    layout = resolve_layout(config.model, config.parallel, None, launched_ranks(), node=config.cluster.gpus_per_node)
    if seq_len % (layout.tp * layout.cp) or seq_len // layout.cp < config.model.kda.conv_width * (layout.cp > 1):
        raise UserError(f"Sequences of {seq_len} cannot be split over {layout}. Change eval.seq_len or the layout.")
    if config.precision == "fp8":
        check_fp8_shapes(config.model, layout, seq_len)
    longest = max(config.eval.retrieval_lengths or [0])
    if longest > seq_len and "eval.retrieval_lengths" in keys:
        raise UserError(f"eval.retrieval_lengths passes the sequence length, {seq_len}. Add eval.seq_len={longest}.")
    default = run if record else Path("runs", f"eval-{stored.folder.resolve().name}")
    folder = Path(config.run.dir).expanduser() if config.run.dir else default
    return EvalJob(config, stored, state["step"], folder, layout, seq_len, phase.weights)

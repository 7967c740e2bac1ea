"""How far a run has come when it starts, and whether its data fits that. It does not import torch."""

from k3mega.base.console import say
from k3mega.base.errors import UserError
from k3mega.checkpoint.progress import Progress
from k3mega.checkpoint.stored_tokenizer import check_stored_tokenizer
from k3mega.data.datasets import Dataset, check_resumable, check_vocabulary, shared_tokenizer
from k3mega.data.manifest import TokenizerRecord
from k3mega.data.tokenizer import load_tokenizer
from k3mega.job.training import Job


def _tokenizer(job: Job, datasets: list[Dataset]) -> TokenizerRecord | None:
    data = job.config.data
    if job.plugins.source and data.tokenizer:
        return TokenizerRecord.model_validate(load_tokenizer(data.tokenizer), from_attributes=True)
    return shared_tokenizer(data, datasets)


def _begin_branch(job: Job, progress: Progress) -> None:
    names = job.plugins.names()
    if progress.source != names["source"]:
        say("The branch has another source than its parent, so its data starts from the beginning.")
        progress.data = {}
    if (progress.source, progress.objective) != (names["source"], names["objective"]):
        progress.recent = {}  # the old losses say nothing of spikes in the new ones
    progress.source, progress.objective = names["source"], names["objective"]
    progress.quantise = list(job.config.quantise)


def starting_progress(job: Job, datasets: list[Dataset]) -> Progress:
    """Also checks the data against the model, and against what the run has trained on so far."""
    check_vocabulary(datasets, job.config.model.vocab_size)
    tokenizer = _tokenizer(job, datasets)
    checkpoint = job.latest_checkpoint()
    if checkpoint is None:
        if tokenizer and job.initial_weights:
            check_stored_tokenizer(job.initial_weights, tokenizer)
        record = tokenizer.model_dump() if tokenizer else None
        return Progress(job.config.optim.name, record, quantise=list(job.config.quantise), **job.plugins.names())
    progress = Progress(**checkpoint.state)
    if job.initial_weights:
        _begin_branch(job, progress)
    if tokenizer and progress.tokenizer and progress.tokenizer["identity"] != tokenizer.identity:
        raise UserError(
            f"{checkpoint.path} was trained with the tokenizer {progress.tokenizer['name']}, and the data has "
            f"{tokenizer.name}. Prepare it with the same tokenizer, or choose another run.dir."
        )
    check_resumable(job.config, datasets, progress.data)
    return progress

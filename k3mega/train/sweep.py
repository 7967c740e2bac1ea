"""The jobs of `k3mega train -m`, checked and ready to start. It does not import torch."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from k3mega.config.compose import compose, expand_sweep, quoted
from k3mega.config.errors import UserError
from k3mega.config.run_dir import experiment_differences
from k3mega.train.folder import stored_config
from k3mega.train.job import Job


def members(overrides: Sequence[str]) -> Iterator[tuple[list[str], Path | None]]:
    """Each job's overrides, and the sweep's folder. With a run.dir, each job gets a folder of its own inside it."""
    for marked in expand_sweep(overrides):
        job, swept = [text for text, _ in marked], [text for text, varies in marked if varies]
        name = ",".join(re.sub(r"[^\w=.+-]", "_", re.sub(r"[][']", "", text).replace(",", "+")) for text in swept)
        if name and "run.dir=" not in name and (parent := compose(job).run.dir):
            yield [*job, quoted("run.dir", str(Path(parent, name)))], Path(parent).expanduser()
        else:
            yield job, None


def is_finished(job: Job) -> bool:
    checkpoint = job.store.newest()
    return checkpoint is not None and checkpoint.state["tokens"] >= job.phases[-1].end


def check_sweep(jobs: list[Job]) -> None:
    """A run that is skipped must be the run that was asked for."""
    for folder, count in Counter(job.folder for job in jobs).items():
        if count > 1:
            raise UserError(
                f"{count} jobs of the sweep would share {folder}. Add run.dir=DIR, and give each value only once."
            )
    for job in filter(is_finished, jobs):
        if changes := experiment_differences(stored_config(job.folder), job.config):
            lines = [f"  {key}: was {old}, is now {new}" for key, (old, new) in changes.items()]
            fix = "Change them back, or give this sweep another run.dir."
            raise UserError("\n".join([f"{job.folder} has finished with other settings:", *lines, fix]))

"""Refuses a run that the plan says cannot fit."""

from collections.abc import Iterable

from k3mega.base.errors import UserError
from k3mega.config.curriculum import Phase
from k3mega.config.schema import Config
from k3mega.plan.estimate import Estimate
from k3mega.plan.memory import GIB
from k3mega.plan.setup import set_up


def refuse_what_cannot_fit(config: Config, phases: Iterable[Phase]) -> None:
    estimates = {phase.name: Estimate(set_up(config, phase)) for phase in phases}
    if problems := [
        f"Phase {name} would need {each.worst.total / GIB:,.1f} GiB on pipeline rank {each.worst.pipeline_rank}, "
        f"and a GPU here has {config.cluster.memory_gib:.1f}."
        for name, each in estimates.items()
        if not each.fits_device
    ] + [
        f"Phase {name} would offload {each.host_bytes / GIB:,.1f} GiB on a node, which has "
        f"{config.cluster.host_memory_gib:.1f}."
        for name, each in estimates.items()
        if not each.fits_host
    ]:
        fix = (
            "That is a prediction: `k3mega plan` with the same overrides shows it, and with --search finds layouts "
            "that fit. To try anyway, add train.check_memory=false."
        )
        raise UserError("\n".join([*problems, fix]))

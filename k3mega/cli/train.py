"""Train a model, or carry on with the run in run.dir.

Settings are Hydra overrides:

  k3mega train                                   a tiny K3 on the Python standard library
  k3mega train data.path=my_text/ optim=adamw    your own text, with AdamW alone
  k3mega train parallel.pp=2 parallel.ep=2       four ranks, started by k3mega
  k3mega train -m optim.lr=1e-3,3e-3             one run for each value
  k3mega train recipe=k3 --cfg job               print every setting, and do not train

The groups are recipe=, model=, optim= and curriculum=. docs/settings.md describes every setting.
"""

import argparse
import re
import signal
from pathlib import Path

from k3mega.cli.arguments import positive
from k3mega.runtime.signals import catch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="key=value")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of key=a,b values")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the settings and exit")
    parser.add_argument(
        "--check", type=positive, metavar="RANKS", help="check the run for this many ranks, print its folder and exit"
    )
    parser.add_argument("--resolve", action="store_true", help="accepted for Hydra's sake: --cfg always resolves")


def _sweep(overrides: list[str]) -> list[list[str]]:
    """With a run.dir, each job gets a folder of its own inside it."""
    from k3mega.config.compose import compose, expand_sweep, quoted

    jobs = []
    for marked in expand_sweep(overrides):
        job = [text for text, _ in marked]
        name = re.sub(r"[^\w=,.+-]", "_", ",".join(text for text, swept in marked if swept))
        if name and "run.dir=" not in name and (parent := compose(job).run.dir):
            job.append(quoted("run.dir", str(Path(parent, name))))
        jobs.append(job)
    return jobs


def run(arguments: argparse.Namespace) -> None:
    # SLURM may send this at any moment, also while torch is being imported.
    catch(signal.SIGUSR1)
    from k3mega.config.tree import as_yaml
    from k3mega.runtime.console import say
    from k3mega.train.job import load_config, load_job

    sweep = _sweep(arguments.overrides) if arguments.multirun else [arguments.overrides]
    if arguments.cfg:
        say("---\n".join(as_yaml(load_config(overrides)[0]) for overrides in sweep).rstrip())
        return
    jobs = [load_job(overrides, arguments.check) for overrides in sweep]
    if arguments.check:
        say("\n".join(str(job.folder.resolve()) for job in jobs))
        return

    from k3mega.runtime.process import prepare_process

    prepare_process()
    from k3mega.train.run import carry_out, check_machine

    for job in jobs:
        check_machine(job)
    for job in jobs:
        if carry_out(job):
            break

"""Train a model, or carry on with the run in run.dir.

Settings are Hydra overrides:

  k3mega train                                   a tiny K3 on the Python standard library
  k3mega train data.path=my_text/ optim=adamw    your own text, with AdamW alone
  k3mega train parallel.pp=2 run.dir=runs/pp     two ranks, started by k3mega
  k3mega train ablation=no_attn_res              without one of K3's mechanisms
  k3mega train -m seed=1,2,3 run.dir=runs/seeds  one run for each value
  k3mega train recipe=k3 --cfg job               print every setting, and do not train

The groups are recipe=, model=, optim=, curriculum=, cluster= and ablation=. docs/settings.md describes every setting.
"""

import argparse
import signal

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


def run(arguments: argparse.Namespace) -> None:
    # SLURM may send this at any moment, also while torch is being imported.
    catch(signal.SIGUSR1)
    from k3mega.base.console import say
    from k3mega.base.errors import UserError
    from k3mega.config.tree import as_yaml
    from k3mega.job.sweep import check_sweep, members
    from k3mega.job.training import load_config, load_job

    if arguments.multirun and arguments.check:
        raise UserError(
            "-m cannot go with --check, which slurm/pretrain.sh uses. On SLURM, sweep with slurm/ablate.sh."
        )
    sweep = list(members(arguments.overrides)) if arguments.multirun else [(arguments.overrides, None)]
    if arguments.cfg:
        say("---\n".join(as_yaml(load_config(overrides)[0]) for overrides, _ in sweep).rstrip())
        return
    jobs = [load_job(overrides, arguments.check, folder) for overrides, folder in sweep]
    if arguments.check:
        say(str(jobs[0].folder.resolve()))
        return
    if arguments.multirun:
        check_sweep(jobs)

    from k3mega.runtime.process import prepare_process

    prepare_process()
    from k3mega.job.run import carry_out, check_machine
    from k3mega.job.sweep_run import carry_out_all
    from k3mega.runtime.blame import noticing_lost_peers
    from k3mega.runtime.timeouts import outlast

    for job in jobs:
        check_machine(job)
        outlast(job.config.train.hang_seconds)
    with noticing_lost_peers():
        if arguments.multirun:
            carry_out_all(jobs)
        else:
            carry_out(jobs[0])

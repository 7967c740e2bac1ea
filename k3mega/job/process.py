"""Readies this process for a command. Call it once the settings are checked, and before importing what computes."""

from k3mega.config.schema import Config


def prepare_process(*configs: Config) -> None:
    """`configs` are those of the jobs that are to run on this machine's devices, if any are."""
    from k3mega.runtime.gpus import refuse_hidden_gpus
    from k3mega.runtime.process import set_up_libraries
    from k3mega.runtime.timeouts import outlast

    set_up_libraries()
    for config in configs:
        refuse_hidden_gpus()
        outlast(config.train.hang_seconds)

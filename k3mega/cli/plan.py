"""Check a configuration, and show its parameters, phases and pipeline stages.

It takes the overrides of `k3mega train`, and does not import torch.
"""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="key=value")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from k3mega.config.curriculum import resolve_phases
    from k3mega.plan.summary import describe, plan
    from k3mega.train.job import load_config

    config, _, _ = load_config(arguments.overrides)
    result = plan(config, resolve_phases(config))
    print(json.dumps(result) if arguments.json else describe(result))

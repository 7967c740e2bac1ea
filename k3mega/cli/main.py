"""Dispatch, and the one place where errors become exit codes."""

import argparse
import os
import sys
from collections.abc import Sequence

from k3mega.cli import bench, doctor, logits, plan, prepare, train
from k3mega.config.errors import ReportedError

_COMMANDS = {"train": train, "prepare": prepare, "plan": plan, "logits": logits, "doctor": doctor, "bench": bench}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="k3mega", description="Pre-train the Kimi K3 architecture on megatron-core.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = str(module.__doc__).splitlines()[0]
        command = commands.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    if argv and argv[0] in _COMMANDS:
        # Overrides may stand before, between and after the flags.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv or ["--help"])


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    try:
        return arguments.run(arguments) or 0
    except ReportedError as error:
        print(f"k3mega: error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("k3mega: interrupted", file=sys.stderr)
        return 130

"""The `k3mega` command: it runs a subcommand, and is the one place where errors become exit codes."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from k3mega.cli import (
    average,
    bench,
    compare,
    doctor,
    documents,
    evaluate,
    export,
    generate,
    logits,
    plan,
    prepare,
    render,
    rollout,
    serve,
    train,
)
from k3mega.runtime.collector import note_our_program
from k3mega.utils.errors import ReportedError, explaining_shortages

_COMMANDS = {
    "train": train,
    "prepare": prepare,
    "render": render,
    "plan": plan,
    "eval": evaluate,
    "compare": compare,
    "documents": documents,
    "logits": logits,
    "export": export,
    "average": average,
    "generate": generate,
    "serve": serve,
    "rollout": rollout,
    "doctor": doctor,
    "bench": bench,
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from k3mega.runtime.versions import commit, package_versions

        number = package_versions().get("k3mega", "(not installed)")
        revision = commit()
        print(f"k3mega {number}" + (f" ({revision})" if revision else ""))
        parser.exit()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="k3mega",
        description="Pre-train, fine-tune, reinforce and serve the Kimi K3 architecture on megatron-core.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version, and exit")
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


def _run(arguments: argparse.Namespace) -> int:
    """Runs the subcommand, and returns its exit code."""
    try:
        with explaining_shortages():
            return arguments.run(arguments) or 0
    except ReportedError as error:
        with suppress(OSError):  # the output may go to the disk that is full
            print(f"k3mega: error: {error}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("k3mega: interrupted", file=sys.stderr)
        return 130
    except Exception:  # it is shown as Python would, but the process group must be dealt with first
        traceback.print_exc()
        return 1


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if argv is None:
        note_our_program()
        argv = sys.argv[1:]
    code = _run(_parse(argv))
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        if code:
            # An orderly exit could wait for peers that are stuck in a collective, and hide the failure.
            for stream in (sys.stderr, sys.stdout):
                with suppress(OSError):
                    stream.flush()
            os._exit(code)
        distributed.destroy_process_group()
    return code

"""Print the documents of one training step.

  k3mega documents 120 run.dir=runs/tiny    the step on which the loss spiked
  k3mega documents 1 data.path=my_text/     what a run that has not started will see

Give the overrides of `k3mega train`. Once a run has started, `run.dir` is enough: its own recorded settings are used.
"""

import argparse
import json

from k3mega.cli.arguments import add_overrides, overrides_of, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="STEP", type=positive, help="counted from 1, as in metrics.jsonl")
    add_overrides(parser)
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the tokenizer run its own code")


def run(arguments: argparse.Namespace) -> None:
    import sys
    from contextlib import redirect_stdout

    from k3mega.data.cursor_log import DataRecord, record_before
    from k3mega.job.settings import load_config
    from k3mega.utils.errors import UserError

    config, folder, _ = load_config(overrides_of(arguments))
    record = record_before(folder, arguments.step)
    if record is None and all(override.startswith("run.dir=") for override in arguments.overrides) and config.run.dir:
        raise UserError(f"No run has started in {folder}. Check run.dir, or add the overrides that it will have.")

    if (record.config if record else config).method_traits.runs_episodes:
        raise UserError(
            "The run learns from episodes. metrics.jsonl has each step's `tasks`, and episodes/ some whole."
        )
    if source := record.source if record else config.source.get("_target_"):
        raise UserError(f"The run takes its data from {source}, which only training may run. Ask that for the batch.")

    from k3mega.job.train.documents import step_documents

    with redirect_stdout(sys.stderr):
        found = step_documents(folder, record or DataRecord(config), arguments.step, arguments.trust_remote_code)
    if arguments.json:
        print(json.dumps(found))
        return
    logged = found["logged_data_hash"]
    if logged is None:
        verdict = "the run has not logged this step"
    elif logged == found["data_hash"]:
        verdict = "as the run logged"
    else:
        verdict = f"but the run logged {logged}, so the data has changed"
    print(f"Step {found['step']}, phase {found['phase']}: data_hash {found['data_hash']}, {verdict}.")
    for each in found["documents"]:
        print(
            "\n--- sequence {sequence}: {source}, document {document}, tokens {start} to {stop}\n{text}".format(**each)
        )

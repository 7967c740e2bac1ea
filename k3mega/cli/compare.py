"""Set runs side by side: one table, with mean and spread over seeds, and their curves.

  k3mega train -m ablation=none,no_attn_res seed=1,2,3 run.dir=runs/depth
  k3mega compare runs/depth --metric val_loss --metric by_layer/gradient_norm

Runs that differ only in their seed share a row. docs/ablations.md explains the columns.
"""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="a run, or a folder with runs in it")
    parser.add_argument(
        "--metric",
        action="append",
        metavar="KEY",
        help="a key of metrics.jsonl, or `eval`, to draw and to add to the table (default: loss and val_loss)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="the picture (default: compare.png, inside DIR if there is only one)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from k3mega.tracking.compare.curves import draw
    from k3mega.tracking.compare.runs import check_metrics, find_runs, into_variants
    from k3mega.tracking.compare.table import as_text, tabulate

    folders, metrics = arguments.folders, list(dict.fromkeys(arguments.metric or []))
    variants = into_variants(find_runs(folders))
    check_metrics(variants, metrics)
    out = arguments.out or (folders[0] if len(folders) == 1 else Path()) / "compare.png"
    rows = tabulate(variants, metrics)
    if not arguments.json:
        print(as_text(rows))
    draw(variants, metrics or ["loss", "val_loss"], out)
    print(json.dumps({"rows": rows, "picture": str(out)}) if arguments.json else f"Curves: {out}")

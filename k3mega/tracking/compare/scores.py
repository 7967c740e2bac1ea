"""The table of benchmark scores: of runs, and of models that were only evaluated, such as averages."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from k3mega.evaluate.report import Report, task_metrics
from k3mega.tracking.compare.runs import Run, Variant, reports_in
from k3mega.tracking.compare.table import cell, markdown, spread


def _of_run(run: Run) -> dict[str, float]:
    """Those of its last step that has any, whether training or `k3mega eval` worked them out."""
    found = [(line["step"], {key: line[key] for key in line if key.startswith("task/")}) for line in run.lines]
    found += [(report["step"], task_metrics(report.get("tasks", []))) for report in reports_in(run.folder)]
    last = max((step for step, scores in found if scores), default=0)
    return {"step": last} | {key: value for step, scores in found if step == last for key, value in scores.items()}


def _of_evaluations(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    by_model: dict[str, list[Report]] = {}
    for report in reports_in(folder):
        by_model.setdefault(report.get("model", str(folder)), []).append(report)
    for model, reports in by_model.items():
        scores = {key: value for report in reports for key, value in task_metrics(report.get("tasks", [])).items()}
        yield model, {"step": reports[-1]["step"]} | scores


def tabulate_scores(variants: list[Variant], evaluations: list[Path]) -> list[dict[str, Any]]:
    models = [(variant.label, list(map(_of_run, variant.runs))) for variant in variants]
    models += [(model, [scores]) for folder in evaluations for model, scores in _of_evaluations(folder)]
    rows = []
    for label, seeds in models:
        if keys := [key for key in seeds[0] if key != "step"]:
            scores = {key.removeprefix("task/"): spread(seed.get(key) for seed in seeds) for key in keys}
            rows.append({"model": label, "step": seeds[0]["step"], "scores": scores})
    return rows


def scores_as_text(rows: list[dict[str, Any]]) -> str:
    columns = dict.fromkeys(key for row in rows for key in row["scores"])
    return markdown(
        [
            {"Model": row["model"], "Step": f"{row['step']:,}"} | {key: cell(row["scores"].get(key)) for key in columns}
            for row in rows
        ]
    )

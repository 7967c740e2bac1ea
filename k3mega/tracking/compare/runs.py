"""Finds runs, and gathers those that differ only in their seed."""

import difflib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from k3mega.config import ablations
from k3mega.config.curriculum import last_token
from k3mega.config.effects import NOT_COMPARED, settings_in_use, unread
from k3mega.config.scale import derived_settings
from k3mega.config.schema import Config
from k3mega.config.search_path import SearchPath, shipped_options
from k3mega.config.stored import is_run_folder, stored_config
from k3mega.evaluate import report as eval_report
from k3mega.tracking.compare.steps import Steps, read_ending, read_steps
from k3mega.utils.errors import UserError
from k3mega.utils.targets import add_module_folders

EVAL = "eval"
"""The name that stands, as a metric, for the run's newest evaluation."""
_GRIDS = ("attn_res_weights", "expert_load")


@cache
def _set_by_ablation(name: str) -> frozenset[str]:
    """Returns the settings that one of k3mega's ablations sets. A user's own may no longer be found, and gives none."""
    return frozenset(ablations.settings_of(name, SearchPath()) if name in shipped_options("ablation") else ())


@dataclass(frozen=True)
class Run:
    """One run's folder, settings and recorded steps."""

    folder: Path
    config: Config
    steps: Steps

    @cached_property
    def settings(self) -> dict[str, Any]:
        return settings_in_use(self.config, without=NOT_COMPARED)

    @cached_property
    def implied(self) -> set[str]:
        """The settings that its label need not give, since an ablation sets them or nothing reads them."""
        ablated = {key for name in self.config.ablation for key in _set_by_ablation(name)}
        return {"ablation", *ablated, *unread(self.config)}

    @property
    def departures(self) -> tuple[bool, int]:
        """Whether it has an ablation, and how many classes of the user's own. The baseline has the least."""
        return bool(self.config.ablation), sum(key.endswith("._target_") for key in self.settings)

    @property
    def has_diverged(self) -> bool:
        return self.steps.skipped_at_the_end >= self.config.train.max_skipped_steps

    @property
    def is_finished(self) -> bool:
        last = self.steps.last
        return last["tokens"] + last.get("pads", 0) >= last_token(self.config) and not self.has_diverged

    @property
    def ending(self) -> str:
        """The end of its label, which says where an unfinished run stopped."""
        if self.is_finished:
            return ""
        return f" ({'diverged' if self.has_diverged else 'stopped'} at step {self.steps.last['step']})"

    @cached_property
    def evaluation(self) -> eval_report.Report | None:
        """The run's newest evaluation that has a loss."""
        return next((report for report in reversed(self.reports) if report["loss"] is not None), None)

    @cached_property
    def reports(self) -> list[eval_report.Report]:
        """The run's own evaluations, oldest first. Its folder may also hold other models'."""
        return [report for report in reports_in(self.folder) if report.get("is_of_this_run", True)]


def load_own_mixer(config: Config, trust_remote_code: bool) -> bool:
    """Lets the class of a run's own mixer be found, if it is trusted. Returns whether the model can now be counted."""
    if config.model.mixer and trust_remote_code:
        add_module_folders([*config.run.module_dirs, str(Path.cwd())])
    return trust_remote_code or not config.model.mixer


def reports_in(folder: Path) -> list[eval_report.Report]:
    """Returns the evaluations in a folder, oldest first."""

    def age(path: Path) -> list[int]:
        return [int(part) for part in path.stem.split("_") if part.isdigit()]

    paths = sorted((folder / eval_report.FOLDER).glob("step_*.json"), key=age)
    return [report for path in paths if (report := eval_report.read_report(path))]


@dataclass(frozen=True)
class Variant:
    """The runs that differ only in their seed, which share one row and one curve."""

    label: str
    runs: list[Run]


def _result_folders(top: Path) -> Iterator[Path]:
    for folder, inner, _ in os.walk(top):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        if is_run_folder(Path(folder)) or any(Path(folder, eval_report.FOLDER).glob("step_*.json")):
            yield Path(folder)
            # A sweep may lie inside a run, but not among these.
            inner[:] = [name for name in inner if name not in ("checkpoints", "data", "mlflow-artifacts", "warm_start")]


def find_results(tops: list[Path], metrics: list[str] | None) -> tuple[list[Run], list[Path]]:
    """Returns the runs under `tops`, and the folders there that hold only evaluations.

    It keeps the history of `metrics`, beside the usual ones. With None it reads only how each run ended.
    """
    folders: dict[Path, Path] = {}
    for top in tops:
        if not (found := list(_result_folders(top))):
            cause = "holds no run of k3mega" if top.is_dir() else "is not a folder"
            raise UserError(f"{top} {cause}. Give the run.dir of a run or a sweep.")
        folders |= {folder.resolve(): folder for folder in found}
    runs = [
        Run(folder, stored_config(folder), read_ending(folder) if metrics is None else read_steps(folder, metrics))
        for folder in folders.values()
        if is_run_folder(folder)
    ]
    evaluations = [folder for folder in folders.values() if not is_run_folder(folder)]
    for run in runs:
        if not run.steps.last:
            print(f"Warning: {run.folder} has taken no step, and is left out.", file=sys.stderr)
    if not evaluations and not any(run.steps.last for run in runs):
        raise UserError("No run has taken a step yet, so there is nothing to compare.")
    return [run for run in runs if run.steps.last], evaluations


def _differences(run: Run, everyone: list[Run]) -> dict[str, Any]:
    """Returns the settings in which `run` differs from any other run."""
    # Beside a baseline, `model.mixer.layers=kda` would read as "has KDA", though it is only the default.
    mixers = [other.config.model.mixer for other in everyone]
    unsaid = {"model.mixer.layers"} if all(mixer.layers == "kda" for mixer in mixers if mixer) else set()
    unsaid |= derived_settings(run.config)
    return {
        key: value
        for key, value in run.settings.items()
        if key not in run.implied | unsaid
        and any(other.settings.get(key) != value for other in everyone if key not in other.implied)
    }


def _place(group: list[Run], everyone: list[Run]) -> str:
    """Returns the folder that holds these runs and no others, or else the first run's folder."""
    shared = Path(os.path.commonpath([run.folder.absolute() for run in group]))
    is_theirs = sum(run.folder.absolute().is_relative_to(shared) for run in everyone) == len(group)
    return os.path.relpath(shared if is_theirs else group[0].folder)


def label_parts(run: Run, settings: dict[str, Any]) -> list[str]:
    """Returns the parts of a label: the run's ablations, and then each of `settings` as an override."""
    parts = ["+".join(run.config.ablation)] if run.config.ablation else []
    return parts + [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    ]


def _label(group: list[Run], everyone: list[Run]) -> str:
    run = group[0]
    parts = label_parts(run, _differences(run, everyone))
    # For another recipe altogether, or a campaign, the folders say more than the settings.
    if len(parts) > 6 or any(other.config.init.cooldown_tokens for other in everyone):
        parts = [_place(group, everyone)]
    return " ".join(parts or ["baseline"]) + run.ending


def into_variants(runs: list[Run]) -> list[Variant]:
    """Groups the runs that differ only in their seed.

    The finished baseline comes first. A run that stopped early is never averaged with one that did not.
    """
    groups: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in runs:
        groups[json.dumps(run.settings, sort_keys=True), run.ending].append(run)
    variants = []
    for group in sorted(groups.values(), key=lambda group: (not group[0].is_finished, group[0].departures)):
        by_seed: dict[int, Run] = {}
        for run in group:
            if (twin := by_seed.setdefault(run.config.seed, run)) is not run:
                print(f"Warning: {run.folder} repeats {twin.folder}, seed and all, and is left out.", file=sys.stderr)
        variants.append(Variant(_label(group, runs), [by_seed[n] for n in sorted(by_seed)]))
    return variants


def check_metrics(variants: list[Variant], metrics: list[str]) -> None:
    """Refuses a metric that no run has, and evaluations of different sequence lengths."""
    runs = [run for variant in variants for run in variant.runs]
    known = {key for run in runs for key in run.steps.keys}
    known = (known - set(_GRIDS)) | ({EVAL} if any(run.evaluation for run in runs) else set())
    lengths = {run.evaluation["seq_len"]: run.folder for run in runs if EVAL in metrics and run.evaluation}
    if len(lengths) > 1:
        listed = ", ".join(f"{folder} at {length:,} tokens" for length, folder in lengths.items())
        raise UserError(f"The newest evaluations differ: {listed}. Run `k3mega eval` on each with one eval.seq_len.")
    for metric in metrics:
        if metric not in known:
            close = difflib.get_close_matches(metric, known, 3) or sorted(known)
            raise UserError(f"No run has a --metric {metric} that can be drawn. Try {', '.join(close)}.")

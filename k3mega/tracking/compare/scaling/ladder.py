"""Sorts runs into a ladder: a curve for each variant, and on it a rung for each size.

It leaves out the runs that cannot be fitted, and refuses runs whose losses cannot be compared.
"""

import json
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from k3mega.config.curriculum import last_token, phases_in_any_layout
from k3mega.config.effects import EXECUTION
from k3mega.config.scale import SCALE, SIZE_SETTINGS, derived_settings
from k3mega.config.schema import Config
from k3mega.data.cursor_log import record_before
from k3mega.data.places import fingerprints
from k3mega.model_description.counts import active_parameters
from k3mega.model_description.flops import flops_per_token
from k3mega.tracking.compare.runs import Run, label_parts, load_own_mixer
from k3mega.utils.errors import UserError

LR = "optim.lr"
_MOST_SKIPPED = 0.05
_OF_A_SIZE = (*SIZE_SETTINGS, SCALE, "model.mla_layers", "curriculum.", "optim.warmup_tokens")
"""Prefixes of the settings that are expected to change from one size to the next."""


@dataclass(frozen=True)
class Budget:
    """How much a run trains."""

    compute: float
    """The FLOPs of all its forward and backward passes."""
    parameters: int
    """The number of active parameters."""
    tokens: int

    @classmethod
    def of(cls, config: Config, trust_remote_code: bool) -> "Budget":
        if not load_own_mixer(config, trust_remote_code):
            raise UserError("Counting the compute of a run's own mixer runs its code. Add --trust-remote-code.")
        compute = sum(
            (phase.end - phase.start) * flops_per_token(config.model, config.data.longest_document(phase.seq_len))
            for phase in phases_in_any_layout(config)
        )
        return cls(compute, active_parameters(config.model), last_token(config))


@dataclass
class Rung:
    """The runs of one variant at one size."""

    size: Hashable
    """The key of this size. It is the same on every curve, even where an ablation changes the budget."""
    budget: Budget
    losses: dict[float, dict[int, float]]
    """The final validation losses, by learning rate and then by seed."""
    diverged: set[float] = field(default_factory=set)
    """The learning rates at which a seed diverged. They are not in `losses`: the other seeds' mean would flatter."""

    @cached_property
    def means(self) -> dict[float, float]:
        """The mean loss over seeds, by rising learning rate."""
        return {rate: statistics.fmean(self.losses[rate].values()) for rate in sorted(self.losses)}

    @property
    def lowest(self) -> float:
        """The learning rate of the grid that has the lowest mean loss."""
        return min(self.means, key=self.means.__getitem__)


@dataclass(frozen=True)
class Curve:
    """One variant's rungs, by rising compute."""

    label: str
    rungs: list[Rung]


@dataclass(frozen=True)
class Ladder:
    """The curves of a sweep. The first is the baseline, with which the others are compared."""

    curves: list[Curve]
    largest: Run
    """A run of the baseline's largest size."""
    notes: list[str]


def is_from_scratch(config: Config) -> bool:
    """Returns whether a run pre-trains from random weights, so that its own compute is all that its model has had."""
    return not config.method_traits.is_post_training and config.init.source is None


def changes_results(key: str) -> bool:
    """Returns whether a setting of a variant, other than its size and its learning rate, changes what it learns."""
    return key != LR and not key.startswith((*EXECUTION, *_OF_A_SIZE))


def _loss(run: Run) -> float | None:
    """Returns the final validation loss, or None if the run diverged."""
    return None if run.has_diverged else run.steps.last["val_loss"]


def _share_skipped(run: Run) -> float:
    return run.steps.skipped / max(1, run.steps.last["step"])


def _why_left_out(run: Run) -> str | None:
    if not is_from_scratch(run.config):
        return "Runs that do not pre-train from random weights"
    if run.has_diverged:
        return None  # it shows that its learning rate is too high
    if not run.is_finished:
        return "Unfinished runs"
    return None if "val_loss" in run.steps.last else "Runs with no final validation loss"


def _some(runs: list[Run]) -> str:
    return str(runs[0].folder) + (f" and {len(runs) - 1} more" if len(runs) > 1 else "")


def _what_the_loss_measures(run: Run) -> dict[str, Any]:
    """Returns what must be the same in two runs for their validation losses to be comparable."""
    config = run.config
    record = record_before(run.folder, run.steps.last["step"] + 1)
    data = record.config.data if record else config.data  # the record's paths are absolute
    places = record.cursors if record and not record.source else None
    # A fingerprint covers the text and the tokenizer, wherever the files lie and whatever has become of them since.
    text = fingerprints(places) if places else [data.paths, data.tokenizer, data.mock]
    last_phase = phases_in_any_layout(config)[-1]
    return {
        "data or tokenizer": config.source or text,
        "mixture of sources": last_phase.weights,
        "held-out data": [data.validation_paths, data.validation_fraction],
        "longest document": data.longest_document(last_phase.seq_len),
        "eval.tokens": config.eval.tokens,
        "objective": config.objective,
    }


def _check_comparable(runs: list[Run]) -> None:
    """Refuses runs with different data, tokenizers or validation. A diverged run has no loss, and so may be skipped."""
    measured = [(run, _what_the_loss_measures(run)) for run in runs if _loss(run) is not None]
    for run, ours in measured:
        first, theirs = measured[0]
        if what := next((what for what in ours if ours[what] != theirs[what]), None):
            raise UserError(
                f"The losses cannot be fitted together, because the runs differ in their {what}: {first.folder} has "
                f"{json.dumps(theirs[what])}, and {run.folder} has {json.dumps(ours[what])}. Fit each group by itself."
            )


def _by_size(runs: list[Run]) -> dict[Hashable, list[Run]]:
    """Groups runs by their `model.scale`, or else by width and depth. If they have one model, it groups by tokens."""
    sizes: list[Hashable] = [
        run.config.model.scale or (run.config.model.hidden_size, run.config.model.layers) for run in runs
    ]
    if len(set(sizes)) == 1:
        sizes = [last_token(run.config) for run in runs]
    groups = defaultdict(list)
    for size, run in zip(sizes, runs, strict=True):
        groups[size].append(run)
    return groups


def _varying(runs: Iterable[Run]) -> set[str]:
    """Returns the settings that differ between these runs, other than by an ablation.

    Paths of data do not count, since the same text may lie in two places.
    """
    runs = list(runs)
    keys = {key for run in runs for key in run.settings if key != LR and not key.startswith(EXECUTION)}

    def varies(key: str) -> bool:
        values = [run.settings.get(key) for run in runs if key not in run.implied]
        return any(value != values[0] for value in values)

    return {
        key for key in keys if not (key.startswith("data.") and key.endswith(("path", "tokenizer"))) and varies(key)
    }


def _labels(by_size: dict[Hashable, list[Run]]) -> dict[tuple[str, Hashable], list[Run]]:
    """Groups the runs by their curve's label and their size.

    A curve is named by its ablations, and by the settings that were swept at one size. Settings that change only from
    one size to the next belong to the ladder. Where a swept value is the family's own, one run serves two curves.
    """
    swept = sorted(set().union(*map(_varying, by_size.values())))

    def is_at_every_size(key: str, value: Any) -> bool:
        return all(any(run.settings.get(key) == value for run in runs) for runs in by_size.values())

    def label(run: Run, settings: dict[str, Any]) -> str:
        return " ".join(label_parts(run, settings)) or "baseline"

    named = []
    for size, runs in by_size.items():
        for run in runs:
            own = {key: run.settings[key] for key in swept if key in run.settings and key not in run.implied}
            # A value that follows the scale is another at each size, and would split its curve.
            derived = derived_settings(run.config) if own else set()
            own = {key: value for key, value in own.items() if key not in derived or is_at_every_size(key, value)}
            named.append((size, run, own, derived))

    curves = {label(run, own): own.keys() for _, run, own, _ in named}
    groups = defaultdict(list)
    for size, run, own, derived in named:
        for name, keys in curves.items():
            if own.keys() - derived <= keys <= own.keys() and name == label(run, {key: own[key] for key in keys}):
                groups[name, size].append(run)
    return groups


def _rung(size: Hashable, runs: list[Run], trust_remote_code: bool, notes: list[str]) -> Rung:
    rung = Rung(size, Budget.of(runs[0].config, trust_remote_code), {})
    rung.diverged = {run.config.optim.lr for run in runs if _loss(run) is None}
    for run in runs:
        if (loss := _loss(run)) is not None and run.config.optim.lr not in rung.diverged:
            by_seed = rung.losses.setdefault(run.config.optim.lr, {})
            if run.config.seed in by_seed:
                notes.append(f"{run.folder} repeats another run, seed and all, and is left out.")
            by_seed.setdefault(run.config.seed, loss)
    return rung


def _usable(runs: list[Run], notes: list[str]) -> list[Run]:
    """Returns the runs that a fit can use, and notes what is wrong with the others."""
    by_reason = defaultdict(list)
    for run in runs:
        by_reason[_why_left_out(run)].append(run)
    usable = by_reason.pop(None, [])
    notes += [f"{reason} are left out: {_some(found)}." for reason, found in by_reason.items()]
    if diverged := [run for run in usable if _loss(run) is None]:
        notes.append(f"Runs diverged: {_some(diverged)}. At their sizes, no seed of those learning rates is used.")
    if len(diverged) == len(usable):
        raise UserError(" ".join(["No run has a final validation loss that can be fitted.", *notes]))
    if repeating := [run for run in usable if any(k.startswith("epoch/") and n for k, n in run.steps.last.items())]:
        notes.append(f"Runs repeated their data, which bends the law of the loss: {_some(repeating)}.")
    if skipping := [run for run in usable if _loss(run) is not None and _share_skipped(run) > _MOST_SKIPPED]:
        notes.append(
            f"Runs skipped over {_MOST_SKIPPED:.0%} of their steps as spikes, which raises their loss: "
            f"{_some(skipping)}. In a short run, optim.grad_spike=null avoids that."
        )
    return usable


def read_ladder(runs: list[Run], trust_remote_code: bool = False) -> Ladder:
    """Sorts runs into curves. The baseline has the fewest `departures`, and of several such it is the first found."""
    notes: list[str] = []
    runs = _usable(runs, notes)
    _check_comparable(runs)
    by_label: dict[str, list[tuple[Rung, Run]]] = defaultdict(list)
    for (label, size), group in _labels(_by_size(runs)).items():
        rung = _rung(size, group, trust_remote_code, notes)
        if not rung.losses:
            notes.append(f"{label} diverged at every learning rate with {rung.budget.parameters:,} active parameters.")
        elif any(rung.budget == other.budget for other, _ in by_label[label]):
            notes.append(f"Runs of a size that the ladder already has are left out: {_some(group)}.")
        else:
            by_label[label].append((rung, group[0]))
    if not by_label:
        raise UserError(" ".join(notes))
    for label, pairs in by_label.items():
        pairs.sort(key=lambda pair: pair[0].budget.compute)
        if odd := sorted(filter(changes_results, _varying(run for _, run in pairs))):
            notes.append(f"The sizes of {label} also differ in {', '.join(odd)}. Its laws include that effect.")
    labels = sorted(by_label, key=lambda label: (by_label[label][0][1].departures, label != "baseline"))
    curves = [Curve(label, [rung for rung, _ in by_label[label]]) for label in labels]
    return Ladder(curves, by_label[labels[0]][-1][1], notes)

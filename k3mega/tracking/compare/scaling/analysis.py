"""Fits each curve of a ladder, compares the curves, predicts larger runs, and notes what the points cannot support."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from k3mega.tracking.compare.scaling.bootstrap import (
    CONFIDENCE,
    LEAST_FREEDOM,
    REPLICATES,
    Bootstrap,
    Estimate,
    estimate,
)
from k3mega.tracking.compare.scaling.ladder import Curve, Rung
from k3mega.tracking.compare.scaling.laws import Law, best_learning_rate, fit_loss_law, fit_power_law
from k3mega.tracking.compare.scaling.target import Target

FORMAT = 1
_LEAST_SIZES = 3
_LEAST_SPAN = 4
"""A law needs its largest size to have this many times the compute of its smallest."""
_COARSE_GRID = 0.01
"""A grid is too coarse if its parabola dips below the lowest measured loss by more than this share."""
_SMALL_STEP = 1e-6
_MOST_GAIN = 1e6
"""The largest gain that is reported. A nearly flat law turns any difference of loss into a huge, meaningless factor."""

Edge = Literal["lowest", "highest", "only"]


@dataclass(frozen=True)
class Optimum:
    """Samples [B] of a rung's best learning rate, and of the loss at that rate."""

    rung: Rung
    rate: np.ndarray
    loss: np.ndarray

    @classmethod
    def of(cls, rung: Rung, mean_losses: np.ndarray) -> "Optimum":
        """Finds the optimum of each sample of `mean_losses` [B, R].

        The loss follows a replicate's noise to first order. The replicate's own minimum would pick whichever rate had
        the best luck, so nearly all replicates would lie below the observed loss, and so would their interval.
        """
        rates = np.array(list(rung.means))
        rate, _ = best_learning_rate(rates, mean_losses)
        _, nearby = best_learning_rate(rates, mean_losses[0] + _SMALL_STEP * (mean_losses - mean_losses[0]))
        return cls(rung, rate, nearby[0] + (nearby - nearby[0]) / _SMALL_STEP)

    @property
    def edge(self) -> Edge | None:
        """Which end of the grid the best learning rate is at. The true one may then lie anywhere beyond it."""
        rates = list(self.rung.means)
        if len(rates) == 1:
            return "only"
        return "lowest" if self.rung.lowest == rates[0] else "highest" if self.rung.lowest == rates[-1] else None


@dataclass(frozen=True)
class Fit:
    """Samples of a law, and the range of compute that it was fitted on."""

    law: Law
    least: float
    most: float
    has_intervals: bool

    def at(self, compute: float) -> Estimate:
        return estimate(self.law.at(np.array([compute]))[:, 0], self.has_intervals)

    def extrapolation(self, compute: float) -> float:
        """Returns the factor by which `compute` lies outside the fitted range, or 1 if it is inside."""
        return max(1, compute / self.most, self.least / compute)


@dataclass(frozen=True)
class FittedCurve:
    """A curve's optima, and those of its two laws that the points support."""

    label: str
    optima: list[Optimum]
    rate: Fit | None
    loss: Fit | None


def _computes(optima: list[Optimum]) -> np.ndarray:
    return np.array([optimum.rung.budget.compute for optimum in optima])


def _why_no_fit(optima: list[Optimum], kind_of_size: str) -> str | None:
    if len(optima) < _LEAST_SIZES:
        return f"it needs {_LEAST_SIZES} {kind_of_size}, and has {len(optima)}"
    if (span := _computes(optima)[-1] / _computes(optima)[0]) < _LEAST_SPAN:
        return f"the largest size has only {span:.2g} times the compute of the smallest, and needs {_LEAST_SPAN}"
    return None


class Analysis:
    """The fits of a ladder, whose first curve is the baseline. `report` returns them as plain data."""

    def __init__(
        self,
        curves: list[Curve],
        targets: Sequence[Target] = (),
        notes: Sequence[str] = (),
        replicates: int = REPLICATES,
        seed: int = 0,
    ) -> None:
        self.targets = targets
        self._notes = list(notes)
        self._bootstrap = Bootstrap([rung for curve in curves for rung in curve.rungs], replicates, seed)
        self.curves = [self._fit(curve) for curve in curves]
        self._gains = [None, *map(self._gain, self.curves[1:])]
        self._sizes = [list(map(self._describe_size, curve.rungs)) for curve in curves]
        for target in targets:
            self._note_extrapolation(target)
        if not self._bootstrap.knows_seed_noise:
            self._notes.append(
                "There are too few seeds to measure their noise, so a law has intervals only if its sizes outnumber "
                f"its parameters by {LEAST_FREEDOM}. Run a second seed at two sizes or more."
            )

    def _fit(self, curve: Curve) -> FittedCurve:
        optima = [Optimum.of(rung, self._bootstrap.mean_losses(rung)) for rung in curve.rungs]
        if all(optimum.edge == "only" and not optimum.rung.diverged for optimum in optima):
            self._notes.append(f"{curve.label} has one learning rate at each size, so its losses may not be its best.")
        else:
            for optimum in optima:
                self._note_grid(curve.label, optimum)
        return FittedCurve(
            curve.label, optima, self._fit_rate(curve.label, optima), self._fit_loss(curve.label, optima)
        )

    def _note_grid(self, label: str, optimum: Optimum) -> None:
        rung = optimum.rung
        where = f"{label} with {rung.budget.parameters:,} active parameters"
        if len({frozenset(by_seed) for by_seed in rung.losses.values()}) > 1:
            self._notes.append(
                f"For {where}, the learning rates do not all have the same seeds, so a lucky seed may have decided "
                "which is best. Run the missing ones."
            )
        if optimum.edge:
            advice = {"lowest": "Add a lower one", "highest": "Add a higher one", "only": "Add others"}[optimum.edge]
            if optimum.edge != "lowest" and (unstable := [rate for rate in rung.diverged if rate > rung.lowest]):
                advice = f"{min(unstable):g} diverged, so add one in between"
            self._notes.append(
                f"For {where}, the best learning rate, {rung.lowest:g}, is at the grid's edge. {advice}. Until then, "
                "this size is left out of the learning rate's law, and its loss may be too high."
            )
        elif optimum.loss[0] < (1 - _COARSE_GRID) * rung.means[rung.lowest]:
            self._notes.append(
                f"For {where}, the grid is coarse: the best loss, {optimum.loss[0]:.4f}, is interpolated, and the "
                f"lowest that was measured is {rung.means[rung.lowest]:.4f}. "
                f"Add a learning rate near {optimum.rate[0]:.2g}."
            )

    def _as_fit(self, law: Law, compute: np.ndarray, parameters: int) -> Fit:
        has_intervals = self._bootstrap.knows_seed_noise or len(compute) - parameters >= LEAST_FREEDOM
        return Fit(law, float(compute[0]), float(compute[-1]), has_intervals)

    def _fit_rate(self, label: str, optima: list[Optimum]) -> Fit | None:
        optima = [optimum for optimum in optima if not optimum.edge]
        if reason := _why_no_fit(optima, "sizes whose best learning rate lies inside the grid"):
            self._notes.append(f"The learning rate of {label} has no fit: {reason}.")
            return None
        compute = _computes(optima)
        log_rates = np.log(np.stack([optimum.rate for optimum in optima], 1))
        fitted = np.log(fit_power_law(compute, log_rates[:1]).at(compute)[0])
        return self._as_fit(fit_power_law(compute, self._bootstrap.with_scatter(log_rates, fitted, 2)), compute, 2)

    def _fit_loss(self, label: str, optima: list[Optimum]) -> Fit | None:
        reason = _why_no_fit(optima, "sizes")
        if not reason and optima[-1].loss[0] >= min(optimum.loss[0] for optimum in optima[:-1]):
            reason = "the largest size is no better than a smaller one"
        if reason:
            self._notes.append(f"The loss of {label} has no fit: {reason}.")
            return None
        if any(larger.loss[0] >= smaller.loss[0] for smaller, larger in pairwise(optima)):
            self._notes.append(f"The loss of {label} does not fall from each size to the next, so its law fits badly.")
        compute = _computes(optima)
        losses = np.stack([optimum.loss for optimum in optima], 1)
        observed = fit_loss_law(compute, losses[:1])
        has_floor = bool(observed.floor[0] > 0)
        if not has_floor:
            self._notes.append(
                f"The loss of {label} does not level off over these sizes, so its law has no floor. Real losses have "
                "one, and the further the law is extrapolated, the more it will promise too much."
            )
        elif len(optima) == _LEAST_SIZES:
            self._notes.append(
                f"The loss of {label} has three sizes for a law with three terms, so nothing tests the law's form, and "
                "its intervals cover only the seeds' noise. Add a fourth size."
            )
        losses = self._bootstrap.with_scatter(losses, observed.at(compute)[0], 3 if has_floor else 2)
        return self._as_fit(fit_loss_law(compute, losses), compute, 3)

    def _gain(self, curve: FittedCurve) -> dict[str, Any] | None:
        """Returns how many times a curve's compute the baseline needs for the same loss: the geometric mean over sizes.

        At each size, the difference from the baseline's loss is read off the baseline's law as a change in compute.
        Whatever a size's rounding does to both curves then cancels.
        """
        baseline = self.curves[0]
        by_size = {optimum.rung.size: optimum for optimum in baseline.optima}
        ours = [optimum for optimum in curve.optima if optimum.rung.size in by_size]
        if not (baseline.loss and ours):
            reason = f"it shares no size with {baseline.label}" if baseline.loss else f"{baseline.label} has no law"
            self._notes.append(f"{curve.label} has no compute-equivalent gain: {reason}.")
            return None
        theirs = [by_size[optimum.rung.size] for optimum in ours]
        differences = np.stack([own.loss - other.loss for own, other in zip(ours, theirs, strict=True)], 1)
        law = baseline.loss.law
        log_needed = law.log_compute_for(law.at(_computes(theirs)) + differences)
        if not np.isfinite(log_needed[0]).all():
            self._notes.append(f"{curve.label} has no finite gain: by its law, {baseline.label} never gets as low.")
            return None
        log_gains = log_needed - np.log(_computes(ours))
        if np.abs(log_gains[0]).max() > np.log(_MOST_GAIN):
            self._notes.append(
                f"{curve.label} has no compute-equivalent gain: its loss is so far from that of {baseline.label} that "
                f"the law would have to reach over {_MOST_GAIN:,.0f} times beyond it."
            )
            return None
        widened = self._bootstrap.with_scatter(log_gains, np.full(len(ours), log_gains[0].mean()), 1)
        has_interval = self._bootstrap.knows_seed_noise or (baseline.loss.has_intervals and len(ours) > LEAST_FREEDOM)
        with np.errstate(over="ignore"):
            gains = np.exp(widened.mean(1))
        return {
            **estimate(gains, has_interval),
            "by_size": np.exp(log_gains[0]).tolist(),
            "extrapolation": max(map(baseline.loss.extrapolation, np.exp(log_needed[0]).tolist())),
        }

    def _note_extrapolation(self, target: Target) -> None:
        self._notes += target.notes
        fits = [fit for curve in self.curves for fit in (curve.rate, curve.loss) if fit]
        compute = target.budget.compute
        if far := [fit for fit in fits if fit.extrapolation(compute) > fit.most / fit.least]:
            fit = max(far, key=lambda fit: fit.extrapolation(compute))
            self._notes.append(
                f"{target.name} lies {fit.extrapolation(compute):.3g} times beyond the fitted compute, which itself "
                f"spans only {fit.most / fit.least:.3g} times. Take the prediction as a guess, and add sizes nearer to "
                "it: the intervals assume that the laws keep their form."
            )

    def _describe_size(self, rung: Rung) -> dict[str, Any]:
        optimum = Optimum.of(rung, self._bootstrap.mean_losses(rung, alone=True))
        is_noise_known = self._bootstrap.knows_seed_noise
        return asdict(rung.budget) | {
            "grid": [{"lr": rate, "loss": mean, "seeds": len(rung.losses[rate])} for rate, mean in rung.means.items()],
            "diverged": sorted(rung.diverged),
            "edge": optimum.edge,
            "lr": estimate(optimum.rate, is_noise_known and not optimum.edge),
            "loss": estimate(optimum.loss, is_noise_known),
        }

    def report(self) -> dict[str, Any]:
        """Returns every figure as plain data, which `--json` prints. docs/scaling.md lists the keys."""
        curves = [
            {
                "run": curve.label,
                "sizes": sizes,
                "lr_law": _describe_law(curve.rate),
                "loss_law": _describe_law(curve.loss),
                "gain": gain,
            }
            for curve, sizes, gain in zip(self.curves, self._sizes, self._gains, strict=True)
        ]
        predictions = [
            {"target": target.name, "run": curve.label, **asdict(target.budget)}
            | {"lr": _predict(curve.rate, target), "loss": _predict(curve.loss, target)}
            for target in self.targets
            for curve in self.curves
        ]
        return {
            "format": FORMAT,
            "confidence": CONFIDENCE,
            "curves": curves,
            "predictions": predictions,
            "warnings": self._notes,
        }


def _describe_law(fit: Fit | None) -> dict[str, Any] | None:
    if fit is None:
        return None
    parameters = {
        name: estimate(getattr(fit.law, name), fit.has_intervals) for name in ("floor", "coefficient", "exponent")
    }
    return {**parameters, "unit": fit.law.unit}


def _predict(fit: Fit | None, target: Target) -> dict[str, Any] | None:
    compute = target.budget.compute
    return {**fit.at(compute), "extrapolation": fit.extrapolation(compute)} if fit else None

"""The fits of a scaling ladder: the best learning rate of one size, and the two laws across sizes.

Every function fits many sets of losses at once, since the bootstrap needs thousands. B counts those sets, R the
learning rates of a size, and S the sizes.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize.elementwise import find_minimum

_EXPONENTS = np.geomspace(1e-3, 2, 48)


def best_learning_rate(rates: np.ndarray, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the best learning rate [B] and its loss [B], from rising `rates` [R] and their `losses` [B, R].

    The rate is the minimum of a parabola, in the rate's logarithm, through the lowest loss and its two neighbours.
    Where training becomes unstable the loss shoots up. Such a neighbour moves the rate to the safe side, but makes the
    parabola dip far below the truth. So the loss is read from a parabola that is centred on the lower neighbour, if
    that one is flatter.

    If the lowest loss is at an end of the grid, that point is returned.
    """
    lowest = losses.argmin(1)
    rate = rates[lowest]
    loss = losses.min(1)
    rows = np.flatnonzero((lowest > 0) & (lowest < len(rates) - 1))
    lowest = lowest[rows]
    neighbour = np.where(losses[rows, lowest - 1] <= losses[rows, lowest + 1], lowest - 1, lowest + 1)

    x = np.log(rates)
    slopes = np.diff(losses, axis=1) / np.diff(x)
    # Of the parabola through each point and its neighbours. The ends have none, and a cap has no minimum.
    curvatures = np.full(losses.shape, np.inf)
    curvatures[:, 1:-1] = np.diff(slopes, axis=1) / (x[2:] - x[:-2])
    curvatures[curvatures <= 0] = np.inf
    own_curvature = curvatures[rows, lowest]
    flatter_curvature = np.minimum(own_curvature, curvatures[rows, neighbour])
    step = x[neighbour] - x[lowest]
    rise = losses[rows, neighbour] - loss[rows]

    def distance_to_minimum(curvature: np.ndarray) -> np.ndarray:
        """Returns how far from the lowest point, towards its neighbour, a parabola through both has its minimum."""
        return step * np.maximum(0, 1 - rise / (curvature * step**2)) / 2

    rate[rows] *= np.exp(distance_to_minimum(own_curvature))
    loss[rows] -= flatter_curvature * distance_to_minimum(flatter_curvature) ** 2
    return rate, loss


@dataclass(frozen=True)
class Law:
    """B curves of the form `floor + coefficient * (compute / unit) ** exponent`."""

    floor: np.ndarray
    coefficient: np.ndarray
    exponent: np.ndarray
    unit: float
    """The compute of the largest size, in FLOPs."""

    def at(self, compute: np.ndarray) -> np.ndarray:
        """Returns each curve's values [B, S] at `compute` [S]."""
        with np.errstate(over="ignore", divide="ignore"):  # the wildest replicates may give 0 or infinity
            log_power = np.log(self.coefficient[:, None]) + self.exponent[:, None] * np.log(compute / self.unit)
            return self.floor[:, None] + np.exp(log_power)

    def log_compute_for(self, values: np.ndarray) -> np.ndarray:
        """Returns the logarithm of the compute at which falling curves reach `values` [B, S]. It may be infinite."""
        with np.errstate(divide="ignore"):
            above_floor = np.log(np.maximum(values - self.floor[:, None], 0)) - np.log(self.coefficient[:, None])
        return np.log(self.unit) + above_floor / self.exponent[:, None]


def fit_power_law(compute: np.ndarray, log_values: np.ndarray) -> Law:
    """Fits a law with no floor to `log_values` [B, S], as a straight line against the logarithm of `compute` [S]."""
    unit = float(compute.max())
    exponent, intercept = np.polyfit(np.log(compute / unit), log_values.T, 1)
    with np.errstate(over="ignore"):
        return Law(np.zeros_like(exponent), np.exp(intercept), exponent, unit)


def _linear_part(terms: np.ndarray, losses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits `floor + coefficient * terms` to `losses` along the last axis. Returns both, and the squared error.

    The coefficient stays positive, and the floor at 0 or above.
    """
    centred = terms - terms.mean(-1, keepdims=True)
    coefficient = np.maximum((centred * losses).sum(-1) / (centred**2).sum(-1), 1e-12)
    floor = losses.mean(-1) - coefficient * terms.mean(-1)
    coefficient = np.where(floor < 0, np.maximum((terms * losses).sum(-1) / (terms**2).sum(-1), 1e-12), coefficient)
    floor = np.maximum(floor, 0)
    return floor, coefficient, ((floor[..., None] + coefficient[..., None] * terms - losses) ** 2).sum(-1)


def fit_loss_law(compute: np.ndarray, losses: np.ndarray) -> Law:
    """Fits a falling law with a floor to `losses` [B, S], by least squares.

    For a given exponent the fit is linear. So only the exponent is searched: on a grid, which cannot be caught in a
    local minimum, and then between the best grid point's neighbours.
    """
    unit = float(compute.max())

    def terms(steepness: np.ndarray) -> np.ndarray:
        return (compute / unit) ** -steepness[..., None]

    def error(steepness: np.ndarray, *columns: np.ndarray) -> np.ndarray:
        return _linear_part(terms(steepness), np.stack(columns, -1))[2]

    best = _linear_part(terms(_EXPONENTS), losses[:, None])[2].argmin(1)
    middle = np.clip(best, 1, len(_EXPONENTS) - 2)
    bracket = _EXPONENTS[middle - 1], _EXPONENTS[middle], _EXPONENTS[middle + 1]
    found = find_minimum(error, bracket, args=tuple(losses.T), tolerances={"xrtol": 1e-5})
    steepness = np.where(found.success, found.x, _EXPONENTS[best])  # at an end of the grid there is no bracket
    floor, coefficient, _ = _linear_part(terms(steepness), losses)
    return Law(floor, coefficient, -steepness, unit)

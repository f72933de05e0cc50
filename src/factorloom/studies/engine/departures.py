"""Each study's departure from the shared loadings, delta ~ N(0, d), with d learned by column.

Study s gives u = phi + delta the likelihood exp(B_s u - A_s u^2 / 2). With c_s = 1 / (1 + A_s d),
integrating over delta leaves phi the likelihood of A = sum c_s A_s and B = sum c_s B_s, and

    u | phi ~ N(c_s (phi + d B_s), c_s d).

The model follows Roy, Lavine, Herring and Dunson (2021), perturbed factor analysis.
"""

from dataclasses import replace

import numpy as np

from factorloom.studies.engine.expectation import Sums
from factorloom.studies.engine.state import MOST_DEPARTURE, Columns
from factorloom.studies.engine.sweep import ColumnUpdate

# A departure under this share of the mean squared loading changes no conclusion.
LEAST_DEPARTURE = 0.02


class DeparturePosterior:
    """The posterior of the columns' departures. Arrays are such columns x studies x features."""

    def __init__(self, columns: Columns, sums: list[Sums], tau: np.ndarray) -> None:
        self.columns, self.sums, self.tau = columns, sums, tau
        self.places = places = columns.departing
        self.d = columns.departure[places]
        self.grams = np.array([part.moments_seen[np.ix_(places, places)] for part in sums])
        self.precision = np.einsum("skk,sj->ksj", self.grams, tau)
        self.c = 1 / (1 + self.precision * self.d[:, None, None])
        self.precision *= self.c  # c_s A_s
        self.target = np.empty_like(self.c)  # c_s B_s

    def sweep(self, loadings: np.ndarray, update: ColumnUpdate) -> None:
        """Update these columns in `loadings`, in sequence and given the others."""
        columns, places, n = self.columns, self.places, self.columns.n_shared
        local = loadings[places] + columns.departures[:, 0].swapaxes(0, 1).copy()
        loadings[places] = 0
        for study, (part, own) in enumerate(zip(self.sums, columns.own_spans, strict=True)):
            gram = part.moments_seen[places]
            others = gram[:, :n] @ loadings[:n] + gram[:, n:] @ loadings[own]
            self.target[:, study] = part.cross[places] - others
        for k, (target, c) in enumerate(zip(self.target, self.c, strict=True)):
            local[:, k] = 0
            target -= (self.grams[:, k, None] @ local)[:, 0]
            target *= self.tau * c
            loadings[places[k]] = update(places[k], target.sum(axis=0))
            local[:, k] = c * loadings[places[k]] + self.d[k] * target

    def finish(self, columns: Columns, overhead: float) -> Columns:
        """`columns`, whose phi is up to date, with their departures, their cost, and the next d."""
        departures, cost = np.empty_like(columns.departures), columns.cost.copy()
        following = np.zeros(len(columns))
        for k, (place, d) in enumerate(zip(self.places, self.d, strict=True)):
            precision, c = self.precision[k], self.c[k]
            mean, variance = columns.loadings[place], columns.variances[place]
            slope = self.target[k] - precision * mean
            departures[k] = d * slope, (c * c - 1) * variance + d * c
            following[place], excess = _next_variance(slope, precision, mean, variance, d, overhead)
            if following[place]:
                logs = np.log(c, dtype=np.float32).sum(dtype=float)
                cost[place] += (d * excess - logs) / 2 + overhead
        return replace(columns, cost=cost, departures=departures).with_departure(following)


def needed_departure(
    columns: Columns, sums: list[Sums], tau: np.ndarray, overhead: float
) -> np.ndarray:
    """Each column's d, after a score test of those that have none. `sums` are these columns'."""
    n, departure = columns.n_shared, columns.departure.copy()
    slopes = np.empty((n, *tau.shape))
    for study, part in enumerate(sums):
        slopes[:, study] = part.cross[:n] - part.moments[:n] @ columns.in_study(study)[0]
    powers = np.array([part.moments.diagonal()[:n] for part in sums]).T
    for k in np.flatnonzero(departure[:n] == 0):
        a = columns.strengths[k, :, None]
        slope, precision = slopes[k] * (a * tau), a * a * powers[k, :, None] * tau
        mean, variance = columns.loadings[k], columns.variances[k]
        departure[k], _ = _next_variance(slope, precision, mean, variance, 0, overhead)
    return departure


def _next_variance(
    slope: np.ndarray,
    precision: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    d: float,
    overhead: float,
) -> tuple[float, float]:
    """One column's next d by Fisher scoring, or zero; and twice the log evidence's derivative in d.

    `slope` is E delta / d, and `precision` is c_s A_s. The derivative is E (delta / d)^2 - 1 / d.
    """
    doubt = precision * variance
    taken = np.einsum("sj,sj->j", precision, doubt)
    excess = np.vdot(slope, slope) + taken.sum() - precision.sum()
    # phi takes up part of what the studies could say of d.
    total = np.vdot(precision, precision)
    spared = 2 * np.vdot(precision * precision, doubt) - taken @ taken
    information = max(total - spared, total / 4, 1e-12) / 2
    found, power = d + excess / 2 / information, (mean @ mean + variance.sum()) / len(mean)
    # Departures need four times the evidence to start that they need to stay.
    bar = 0.5 if d else 2
    is_needed = (
        found > bar * LEAST_DEPARTURE * power and found**2 * information > 2 * bar * overhead
    )
    return min(found, MOST_DEPARTURE * power) * is_needed, excess

"""How well a fit predicts each training sample, and how well each factor replicates."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betainccinv, expit, logit

from factorloom.studies.engine.least_squares import row_chunks
from factorloom.studies.engine.state import FEWEST_FOR_STRENGTH, Columns
from factorloom.studies.fitted import Fitted
from factorloom.studies.outliers import ALARM

# A factor replicates if its loadings in two halves of the samples correlate at least this well.
REPLICATES = 0.5
# Halves of fewer degrees of freedom than this, together, cannot show that.
FEWEST_TO_REPLICATE = 10
# A column with this share of its variance in one sample says nothing of the other samples.
ALL_ONE_SAMPLE = 0.9
# Leaving a value out divides its error by 1 - h, so the leverage h is bounded.
MOST_LEVERAGE = 0.9
BY_SAMPLE = -1


@dataclass(frozen=True)
class Diagnostics:
    scores: list[np.ndarray]  # each study's samples x its columns, those set aside included
    log_likelihood: np.ndarray  # samples
    held_out: np.ndarray  # samples: the same, had each been left out of the fit
    replication: np.ndarray  # columns
    between_studies: np.ndarray  # columns: whether the halves were made of whole studies
    carrier: np.ndarray  # columns: the row of the one sample that carries it, or -1
    carried: np.ndarray  # columns: the largest share of its variance that one sample has

    @classmethod
    def of(cls, fitted: Fitted) -> "Diagnostics":
        training, data, columns = fitted.training, fitted.data, fitted.solution.columns
        halves = _halves(columns, data.sizes)
        slopes = np.zeros((2, 2, *columns.loadings.shape), np.float32)
        likelihood, optimism = np.zeros((2, len(training.encoded)))
        is_fitted = np.zeros(len(likelihood), bool)
        is_fitted[training.rows] = True
        scores = []
        for number, rows in enumerate(training.samples.groups.values()):
            study, gaussian = _Study(fitted, number), fitted.gaussian(number)
            own = columns.of_study(number)
            scores.append(np.empty((len(rows), len(own))))
            for chunk in row_chunks(len(rows), data.n_features):
                some = rows[chunk]
                values = training.values(some, training.kept)
                scores[-1][chunk], likelihood[some], noise = gaussian.condition(
                    values, training.believed[some]
                )
                used = slice(None) if is_fitted[some].all() else is_fitted[some]
                f = scores[-1][chunk][used].astype(np.float32)
                noise = np.divide(
                    noise[used], data.scale * training.units[number], dtype=np.float32
                )
                residual = f @ study.loadings + noise
                slopes[:, :, own] += study.slopes(f, residual, halves[own, number])
                optimism[some[used]] = study.optimism(f, residual, noise)

        draws = (columns.strengths > 0) @ data.free_sizes
        noise_share = (data.sizes @ fitted.solution.fitted_noise / data.sizes.sum()).clip(max=1)
        replication = _agreement(slopes[0], slopes[1], columns, noise_share.astype(np.float32))
        replication[draws < FEWEST_TO_REPLICATE] = np.nan
        carrier, carried = _largest_scores(fitted, scores, is_fitted)
        carrier[carried <= _largest_share(draws)] = -1
        between = (halves != BY_SAMPLE).any(axis=1)
        return cls(
            scores, likelihood, likelihood - optimism, replication, between, carrier, carried
        )

    def take(self, order: np.ndarray, columns: Columns) -> "Diagnostics":
        """For some of `columns`, in an order that keeps each with its owner's."""
        scores = []
        for study, own in enumerate(self.scores):
            places = columns.of_study(study)
            scores.append(own[:, places.searchsorted(order[np.isin(order, places)])])
        by_column = ("replication", "between_studies", "carrier", "carried")
        return replace(self, scores=scores, **{x: getattr(self, x)[order] for x in by_column})


class _Study:
    """One study's fit, in the engine's units. Single precision is ample, and twice as fast.

    Its methods take rows: their scores f, their residuals r from the design, and their noise e.
    """

    def __init__(self, fitted: Fitted, study: int) -> None:
        data, solution, columns = fitted.data, fitted.solution, fitted.solution.columns
        (loadings, variances), measured = columns.in_study(study), data.measured[study]
        self.loadings = loadings.astype(np.float32)
        self.tau = (measured / solution.fitted_noise[study]).astype(np.float32)
        self.new_tau = (measured / solution.noise[study]).astype(np.float32)
        self.strengths = columns.strengths[columns.of_study(study), study, None].astype(np.float32)
        # A value's leverage is the design's, plus sum_k f_k^2 Var L_k tau.
        self.loading_leverage = variances.clip(max=1e6).astype(np.float32) * self.tau
        self.design_leverage = (data.leverage[study] / data.observed[study].clip(1)).astype(
            np.float32
        )
        # A score is made of the same values, so their noise alone gives E f r = V L.
        inner = np.eye(len(loadings)) + self.loadings * self.tau @ self.loadings.T
        self.noise_bias = np.linalg.inv(inner).astype(np.float32) @ self.loadings

    def slopes(self, f: np.ndarray, residual: np.ndarray, halves: np.ndarray) -> np.ndarray:
        """(B, A) x halves x columns x features: B / A is a feature's slope on a factor alone."""
        first = np.where(halves == BY_SAMPLE, np.arange(len(f))[:, None] % 2, halves)
        inside = np.array([first.T == 0, first.T == 1], np.float32)
        parts, weights = inside * f.T, self.strengths * self.tau
        found = np.empty((2, 2, *self.loadings.shape), np.float32)
        found[0] = parts @ residual - inside.sum(axis=2, keepdims=True) * self.noise_bias
        found[1] = np.vecdot(parts, parts)[..., None] * self.strengths
        found *= weights
        return found

    def optimism(self, f: np.ndarray, residual: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """How much lower each row's log-likelihood would be, had the fit not seen it.

        With h a value's leverage, its prediction would be m = r - e / (1 - h). The row's scores
        would then shrink by the t that minimises sum tau (r - t m)^2 + t^2 f'f.
        """
        free = (1 - self.design_leverage) - (f * f) @ self.loading_leverage
        predicted = residual - noise / np.maximum(free, 1 - MOST_LEVERAGE, out=free)
        pairs = (noise, noise), (residual, residual), (residual, predicted), (predicted, predicted)
        left, total, cross, power = ((a * b) @ self.new_tau for a, b in pairs)
        prior = np.vecdot(f, f)
        return (total - cross.clip(0) ** 2 / (power + prior + 1e-20) - left - prior).clip(0) / 2


def _largest_scores(
    fitted: Fitted, scores: list[np.ndarray], is_fitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the row with the largest score, and its share of their sum of squares."""
    columns = fitted.solution.columns
    total, most = np.zeros((2, len(columns)))
    carrier = np.zeros(len(columns), int)
    for study, rows in enumerate(fitted.training.samples.groups.values()):
        own = columns.of_study(study)
        power = (scores[study] * columns.strengths[own, study]) ** 2 * is_fitted[rows, None]
        total[own] += power.sum(axis=0)
        higher = power.max(axis=0) > most[own]
        carrier[own[higher]] = rows[power.argmax(axis=0)[higher]]
        most[own] = np.maximum(most[own], power.max(axis=0))
    return carrier, most / (total + 1e-30)


def _halves(columns: Columns, sizes: np.ndarray) -> np.ndarray:
    """Columns x studies: the half, 0 or 1, that a study is in, or BY_SAMPLE if it is in both."""
    order = np.argsort(-sizes, kind="stable")
    large_enough = ((columns.strengths > 0) & (sizes > FEWEST_FOR_STRENGTH))[:, order]
    # Dealt 0, 1, 1, 0, ... from the largest down, the halves come out about even.
    halves = np.empty(large_enough.shape, int)
    halves[:, order] = large_enough.cumsum(axis=1) // 2 % 2
    halves[large_enough.sum(axis=1) < 2] = BY_SAMPLE
    return halves


def _agreement(
    linear: np.ndarray, precision: np.ndarray, columns: Columns, noise_share: np.ndarray
) -> np.ndarray:
    """The correlation, about zero, between each column's loadings in the two halves.

    Features are weighted by how likely one half alone makes their loading, and then the other.
    A sparse factor is thus judged on its own features, without choosing them for agreeing.
    """
    seen = (precision > 0).all(axis=0)
    estimates = seen * linear / (precision + np.float32(1e-20))
    odds = logit(columns.inclusion.mean(axis=1).clip(1e-6, 1 - 1e-6)).astype(np.float32)[:, None]
    weights = expit(odds + (estimates * linear * noise_share - 1) / 2)
    mixed, *own = (
        np.vecdot(weights, estimates[a] * estimates[b]) for a, b in ((0, 1), (0, 0), (1, 1))
    )
    return (
        (mixed / (np.sqrt(own[0]) * np.sqrt(own[1]) + 1e-30)).mean(axis=0, dtype=float).clip(0, 1)
    )


def _largest_share(draws: np.ndarray) -> np.ndarray:
    """The share of a factor's variance above which one sample carries it: over half, and more
    than chance gives the largest of so many normal draws."""
    draws = draws.clip(2)
    return np.maximum(betainccinv(0.5, (draws - 1) / 2, ALARM / draws), 0.5)

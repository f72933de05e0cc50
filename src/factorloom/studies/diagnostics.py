"""How well a fit predicts each training sample, and how well each factor replicates."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betainccinv, expit, logit

from factorloom.studies.engine.least_squares import row_chunks
from factorloom.studies.engine.state import Columns
from factorloom.studies.engine.strengths import FEWEST_FOR_STRENGTH
from factorloom.studies.fitted import Fitted
from factorloom.studies.outliers import ALARM

# A factor replicates if its loadings in two halves of the samples correlate at least this well.
REPLICATES = 0.5
# Halves of fewer degrees of freedom than this, together, cannot show that.
FEWEST_TO_REPLICATE = 10
# A column that one sample has this much of says nothing of any other.
ALL_ONE_SAMPLE = 0.9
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
        training, solution, data = fitted.training, fitted.solution, fitted.data
        columns = solution.columns
        halves = _halves(columns, data.sizes)
        # In each half, a loading is B / A, the slope of the feature on that factor alone.
        target, precision = np.zeros((2, 2, *columns.loadings.shape), np.float32)
        total, most, carrier = *np.zeros((2, len(columns))), np.zeros(len(columns), int)
        likelihood, held_out = np.zeros((2, len(training.encoded)))
        is_fitted = np.zeros(len(likelihood), bool)
        is_fitted[training.rows] = True
        scores = []
        for study, rows in enumerate(training.samples.groups.values()):
            gaussian, own = fitted.gaussian(study), columns.of_study(study)
            loadings, variances = (
                x.clip(max=1e6).astype(np.float32) for x in columns.in_study(study)
            )
            tau = (data.measured[study] / solution.fitted_noise[study]).astype(np.float32)
            strengths, parts = columns.strengths[own, study, None].astype(np.float32), []
            # A score is made of the same values, so their noise alone gives E f x = V L.
            inner = np.eye(len(own)) + loadings * tau @ loadings.T
            echo, weights = np.linalg.inv(inner).astype(np.float32) @ loadings, strengths * tau
            for chunk in row_chunks(len(rows), data.n_features):
                some = rows[chunk]
                found = gaussian.condition(
                    training.values(some, training.kept), training.encoded[some]
                )
                parts.append(found.scores)
                f = (found.scores * is_fitted[some, None]).astype(np.float32)
                noise = np.divide(found.noise, data.scale * training.units[study], dtype=np.float32)

                first = np.where(
                    halves[own, study] == BY_SAMPLE,
                    np.arange(len(f))[:, None] % 2,
                    halves[own, study],
                )
                signal = f @ loadings
                signal += noise
                for half in (0, 1):
                    inside = (first == half) & is_fitted[some, None]
                    part = f * inside
                    cross = part.T @ signal - inside.sum(axis=0, dtype=np.float32)[:, None] * echo
                    target[half, own] += cross * weights
                    precision[half, own] += np.vecdot(part.T, part.T)[:, None] * strengths * weights

                # Left out, a value's residual would be e / (1 - h), with h its leverage.
                free = (f * f) @ (variances * -tau)
                free += (1 - data.leverage[study] / data.observed[study].clip(1)).astype(np.float32)
                free[~is_fitted[some]] = 1
                growth = 1 / np.square(np.maximum(free, 1 - MOST_LEVERAGE, out=free), out=free) - 1
                lost = (np.square(noise, out=noise) * growth) @ (1 / solution.noise[study]).astype(
                    np.float32
                )
                likelihood[some], held_out[some] = (
                    found.log_likelihood,
                    found.log_likelihood - lost / 2,
                )

                power = (f * strengths.T) ** 2
                total[own] += power.sum(axis=0)
                higher = power.max(axis=0) > most[own]
                carrier[own[higher]] = some[power.argmax(axis=0)[higher]]
                most[own] = np.maximum(most[own], power.max(axis=0))
            scores.append(np.vstack(parts))
        draws = (columns.strengths > 0) @ data.free_sizes
        carrier[most <= _largest_share(draws) * total] = -1
        noise_share = (
            (data.sizes @ solution.fitted_noise / data.sizes.sum()).clip(max=1).astype(np.float32)
        )
        between = (halves != BY_SAMPLE).any(axis=1)
        return cls(
            scores,
            likelihood,
            held_out,
            np.where(
                draws < FEWEST_TO_REPLICATE,
                np.nan,
                _agreement(target, precision, columns, noise_share),
            ),
            between,
            carrier,
            most / (total + 1e-30),
        )

    def take(self, order: np.ndarray, columns: Columns) -> "Diagnostics":
        """For some of `columns`, in an order that keeps each with its owner's."""
        scores = []
        for study, own in enumerate(self.scores):
            places = columns.of_study(study)
            scores.append(own[:, places.searchsorted(order[np.isin(order, places)])])
        by_column = ("replication", "between_studies", "carrier", "carried")
        return replace(self, scores=scores, **{x: getattr(self, x)[order] for x in by_column})


def _halves(columns: Columns, sizes: np.ndarray) -> np.ndarray:
    """Columns x studies: the half, 0 or 1, that a study is in, or BY_SAMPLE if it is in both."""
    order = np.argsort(-sizes, kind="stable")
    telling = ((columns.strengths > 0) & (sizes > FEWEST_FOR_STRENGTH))[:, order]
    # Dealt 0, 1, 1, 0, ... from the largest down, the halves come out about even.
    halves = np.empty(telling.shape, int)
    halves[:, order] = telling.cumsum(axis=1) // 2 % 2
    halves[telling.sum(axis=1) < 2] = BY_SAMPLE
    return halves


def _agreement(
    target: np.ndarray, precision: np.ndarray, columns: Columns, noise_share: np.ndarray
) -> np.ndarray:
    """The correlation, about zero, between each column's loadings in the two halves.

    Features are weighted by how likely one half alone makes their loading, and then the other.
    A sparse factor is so judged on its own features, without choosing them for agreeing.
    """
    seen = (precision > 0).all(axis=0)
    estimates = seen * target / (precision + np.float32(1e-20))
    odds = logit(columns.inclusion.mean(axis=1).clip(1e-6, 1 - 1e-6)).astype(np.float32)[:, None]
    weights = expit(odds + (estimates * target * noise_share - 1) / 2)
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

"""An outcome of the samples: how it is coded, regressed on the factors, and scored.

Each likelihood is a function from coefficients to its logarithm, gradient and information, so that
one Newton loop serves all three. Cross-validation calls them hundreds of times.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

from factorloom.errors import InputError, name_some
from factorloom.labels import label_text
from factorloom.studies.design import distinct_labels
from factorloom.studies.effects.moderation import benjamini_hochberg

Likelihood = Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]

# A prior standard deviation of 5, for one standard deviation of a predictor, changes nothing that
# the data determine, and keeps coefficients finite where they separate the outcome.
WEAK_PENALTY = 1 / 5**2
# By convention, the least from which an outcome is modelled at all.
FEWEST_SAMPLES, FEWEST_EVENTS = 10, 3
METRICS = {"survival": "concordance", "binary": "AUC", "continuous": "R2"}
_EFFECTS = {"survival": "hazard ratio", "binary": "odds ratio", "continuous": "difference"}
_EVENT_WORDS = {
    **dict.fromkeys(["1", "true", "yes", "dead", "died", "death", "deceased", "event"], 1.0),
    **dict.fromkeys(["0", "false", "no", "alive", "living", "censored"], 0.0),
}
_REFERENCE_WORDS = {
    "control", "normal", "healthy", "benign", "negative", "absent", "alive", "living",
}  # fmt: skip


@dataclass(frozen=True)
class Outcome:
    """`value` is a time, a measurement, or 0 and 1; NaN where it is not known."""

    name: str
    kind: Literal["survival", "binary", "continuous"]
    value: np.ndarray
    event: np.ndarray
    description: str

    @property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.value)


def survival(time: pd.Series, event: pd.Series) -> Outcome:
    """Right-censored times. A sample that lacks either value has an unknown outcome."""
    days = pd.to_numeric(time, errors="coerce").to_numpy(float, na_value=np.nan)
    if (wrong := time.notna().to_numpy() & ~(np.isfinite(days) & (days >= 0))).any():
        raise InputError(
            f"The time {time.name!r} must be a number, zero or more, but is "
            f"{name_some(time[wrong], 1)} for the sample {name_some(time.index[wrong], 1)}."
        )
    # cBioPortal writes "1:DECEASED".
    words = event.dropna().astype(object).map(lambda x: label_text(x).lower().split(":")[0].strip())
    if unknown := sorted(set(words) - set(_EVENT_WORDS)):
        raise InputError(
            f"The event {event.name!r} has the value {name_some(unknown)}. Code it as 1 (or dead) "
            "where the event happened and 0 (or alive) where the time is censored."
        )
    happened = np.full(len(event), np.nan)
    happened[event.notna().to_numpy()] = words.map(_EVENT_WORDS)
    days = np.where(np.isnan(happened), np.nan, days)
    happened = np.where(np.isnan(days), 0, happened)
    text = f"time to {event.name!r} ({happened.sum():,.0f} events), by Cox regression"
    return _checked(Outcome(str(time.name), "survival", days, happened, text))


def measurement(column: pd.Series) -> Outcome:
    """A binary outcome if the column has two values, and otherwise a continuous one."""
    name, present = str(column.name), column.notna().to_numpy()
    codes, levels = distinct_labels(column[present])
    values = np.full(len(column), np.nan)
    if len(levels) == 2:
        positive = int(str(levels[1]).lower() not in _REFERENCE_WORDS)
        values[present] = codes == positive
        case, reference = label_text(levels[positive]), label_text(levels[1 - positive])
        text = f"{case!r} against {reference!r}, by logistic regression"
        return _checked(Outcome(name, "binary", values, values == 1, text))
    values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if len(levels) < 2 or not np.isfinite(values[present]).all():
        found = name_some(levels if len(levels) < 6 else column[present & ~np.isfinite(values)])
        raise InputError(
            f"The outcome {name!r} must be finite numbers, or two labels, "
            f"but has {found or 'no value'}."
        )
    return _checked(Outcome(name, "continuous", values, present, "a number, by linear regression"))


def _checked(outcome: Outcome) -> Outcome:
    if not _can_fit(outcome, outcome.known, FEWEST_EVENTS) or outcome.known.sum() < FEWEST_SAMPLES:
        raise InputError(
            f"The outcome {outcome.name!r} is known for {outcome.known.sum()} samples, with too "
            f"little to learn from. It needs {FEWEST_SAMPLES} samples, and {FEWEST_EVENTS} events "
            "or samples of each kind."
        )
    return outcome


def _can_fit(outcome: Outcome, rows: np.ndarray, fewest: int = 1) -> bool:
    events, values = outcome.event[rows], outcome.value[rows]
    if outcome.kind == "survival":
        return bool(events.sum() >= fewest)
    if outcome.kind == "binary":
        return bool(min(events.sum(), (values == 0).sum()) >= fewest)
    return len(np.unique(values)) > 1


def _prepare(
    outcome: Outcome, rows: np.ndarray, predictors: np.ndarray, study: np.ndarray
) -> tuple[Likelihood, int, np.ndarray, np.ndarray]:
    """The likelihood in standardised predictors, its size, their means, and the way back to units.

    The predictors' coefficients come first. Each study has its own intercept, or baseline hazard.
    """
    mean, scale = predictors.mean(axis=0), predictors.std(axis=0)
    scale[scale < 1e-12 * np.abs(mean) + 1e-300] = 1
    design, y = (predictors - mean) / scale, outcome.value[rows]
    if outcome.kind == "survival":
        return cox(design, y, outcome.event[rows], study), len(mean), mean, 1 / scale
    design = np.column_stack([design, study[:, None] == np.unique(study)])
    if outcome.kind == "binary":
        return logistic(design, y), design.shape[1], mean, 1 / scale
    return linear(design, (y - y.mean()) / y.std()), design.shape[1], mean, y.std() / scale


def predict(
    outcome: Outcome,
    scores: np.ndarray,
    covariates: np.ndarray,
    study: np.ndarray,
    train: np.ndarray,
    test: np.ndarray,
) -> np.ndarray:
    """The test rows' linear predictor, without the study's own level, learned from `train`."""
    predictors = np.column_stack([scores, covariates])
    train = train[outcome.known[train]]
    if not _can_fit(outcome, train):
        return np.full(len(test), np.nan)
    if predictors.shape[1] == 0:
        return np.zeros(len(test))
    likelihood, size, mean, to_units = _prepare(outcome, train, predictors[train], study[train])
    beta = shrunken(likelihood, np.arange(size) < scores.shape[1])
    return (predictors[test] - mean) @ (beta[: len(mean)] * to_units)


def quality(outcome: Outcome, predicted: np.ndarray, study: np.ndarray, rows: np.ndarray) -> float:
    """Concordance, AUC or R², always within studies, so that their differences earn nothing."""
    rows = rows & outcome.known & ~np.isnan(predicted)
    predicted, y, study = predicted[rows], outcome.value[rows], study[rows]
    if outcome.kind != "continuous":
        time = y if outcome.kind == "survival" else 1 - y
        return concordance(predicted, time, outcome.event[rows], study)

    def spread(values: np.ndarray) -> float:
        means = np.bincount(study, values) / np.maximum(np.bincount(study), 1)
        return ((values - means[study]) ** 2).sum()

    return 1 - spread(y - predicted) / total if (total := spread(y)) else np.nan


def associate(
    outcome: Outcome, scores: pd.DataFrame, covariates: pd.DataFrame, study: np.ndarray
) -> pd.DataFrame:
    """Each term's effect, adjusted for the others: a factor's for one standard deviation of it."""
    terms = pd.concat([scores / scores.std().replace(0, 1), covariates], axis=1)
    if terms.shape[1] == 0:
        return pd.DataFrame()
    rows = outcome.known
    likelihood, size, mean, to_units = _prepare(outcome, rows, terms.to_numpy()[rows], study[rows])
    beta, covariance = maximise(likelihood, np.full(size, WEAK_PENALTY))
    beta = beta[: len(mean)] * to_units
    error = np.sqrt(covariance.diagonal()[: len(mean)]) * to_units
    is_linear = outcome.kind == "continuous"
    null = stats.t(max(rows.sum() - size, 1)) if is_linear else stats.norm
    p_values = 2 * null.sf(np.abs(beta / error))
    q_values = np.full(len(beta), np.nan)
    q_values[: scores.shape[1]] = benjamini_hochberg(p_values[: scores.shape[1]])
    interval = beta + np.outer([0, -1, 1], null.ppf(0.975) * error)
    effect, low, high = interval if is_linear else np.exp(np.clip(interval, -700, 700))
    return pd.DataFrame(
        {
            "outcome": outcome.name,
            "term": terms.columns,
            "measure": _EFFECTS[outcome.kind],
            "effect": effect,
            "ci_low": low,
            "ci_high": high,
            "p_value": p_values,
            "q_value": q_values,
        }
    )


def linear(design: np.ndarray, y: np.ndarray) -> Likelihood:
    """Gaussian errors, with the variance that least squares leaves."""
    gram, target = design.T @ design, design.T @ y
    best, _, rank, _ = np.linalg.lstsq(gram, target)
    variance = (y @ y - best @ target) / (len(y) - rank) if len(y) > rank else y.var()
    variance = max(variance, 1e-8 * y.var())

    def likelihood(beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value = beta @ (target - gram @ beta / 2)
        return value / variance, (target - gram @ beta) / variance, gram / variance

    return likelihood


def logistic(design: np.ndarray, y: np.ndarray) -> Likelihood:
    """sum y eta - log(1 + exp(eta)), where eta = design beta."""

    def likelihood(beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        eta = design @ beta
        probability = expit(eta)
        information = (design.T * (probability * (1 - probability))) @ design
        return y @ eta - np.logaddexp(0, eta).sum(), design.T @ (y - probability), information

    return likelihood


def cox(design: np.ndarray, time: np.ndarray, event: np.ndarray, strata: np.ndarray) -> Likelihood:
    """The partial likelihood, with a baseline hazard for each stratum and Efron's rule for ties."""
    parts = [
        _cox_stratum(design[rows], time[rows], event[rows] > 0)
        for rows in (strata == stratum for stratum in np.unique(strata[event > 0]))
    ]

    def likelihood(beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        values, gradients, informations = zip(*(part(beta) for part in parts), strict=True)
        return sum(values), np.sum(gradients, axis=0), np.sum(informations, axis=0)

    return likelihood


def _cox_stratum(design: np.ndarray, time: np.ndarray, event: np.ndarray) -> Likelihood:
    # Latest first, and at each time the censored first: every risk set is then a leading run.
    order = np.lexsort((event, -time))
    design, time, event = design[order] - design.mean(axis=0), time[order], event[order]
    deaths = np.flatnonzero(event)
    _, first, tie, size = np.unique(
        -time[deaths], return_index=True, return_inverse=True, return_counts=True
    )
    start, end = deaths[first][tie], (deaths[first] + size)[tie]
    past = (deaths - start) / size[tie]  # the share of a tie that Efron's rule takes as past
    with_ones = np.column_stack([np.ones(len(time)), design])

    def likelihood(beta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        # Efron: the sum over deaths of eta - log(risk set's sum - past * its tie's sum of exp eta).
        eta = design @ beta
        eta = np.maximum(eta - eta.max(), -600)
        risk = np.exp(eta)
        sums = np.zeros((len(time) + 1, with_ones.shape[1]))
        np.cumsum(with_ones * risk[:, None], axis=0, out=sums[1:])
        at_risk = past[:, None] * sums[start] + (1 - past[:, None]) * sums[end]
        total = at_risk[:, 0]
        means = at_risk[:, 1:] / total[:, None]
        steps = np.bincount(start, past / total, len(sums))
        steps += np.bincount(end, (1 - past) / total, len(sums))
        expected = risk * np.cumsum(steps[::-1])[::-1][1:]
        information = (design.T * expected) @ design - means.T @ means
        return eta[deaths].sum() - np.log(total).sum(), design.T @ (event - expected), information

    return likelihood


def maximise(
    likelihood: Likelihood, penalty: np.ndarray, start: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients at the mode under normal priors of these precisions, and their covariance.

    Newton's method, with each step halved until it does not lower the log posterior.
    """
    beta = np.zeros(len(penalty)) if start is None else start
    value, gradient, information = likelihood(beta)
    for _ in range(100):
        slope = gradient - penalty * beta
        step = np.linalg.solve(information + np.diag(penalty), slope)
        if step @ slope < 1e-10:
            break
        floor = value - penalty @ beta**2 / 2
        for _ in range(30):
            value, gradient, information = likelihood(beta + step)
            if value - penalty @ (beta + step) ** 2 / 2 >= floor - 1e-9:
                break
            step /= 2
        beta = beta + step
    return beta, np.linalg.inv(information + np.diag(penalty))


def shrunken(likelihood: Likelihood, shrink: np.ndarray) -> np.ndarray:
    """Coefficients under the ridge penalty, on those marked, of highest marginal likelihood.

    MacKay's update: the penalty is the number of well-determined coefficients over their squares.
    """
    beta, ridge = np.zeros(len(shrink)), 10.0
    for _ in range(30):
        beta, covariance = maximise(likelihood, np.where(shrink, ridge, WEAK_PENALTY), beta)
        determined = (1 - ridge * covariance.diagonal()[shrink]).sum()
        better = np.clip(determined / (beta[shrink] @ beta[shrink] + 1e-12), WEAK_PENALTY, 1e5)
        if not shrink.any() or abs(np.log(better / ridge)) < 0.01:
            break
        ridge = better
    return beta


def concordance(risk: np.ndarray, time: np.ndarray, event: np.ndarray, strata: np.ndarray) -> float:
    """Harrell's C over pairs from one stratum: how often the first to fail had the higher risk."""
    order = np.lexsort((event == 0, time, strata))
    time, died, strata = time[order], event[order] > 0, strata[order]
    rank = np.unique(risk[order], return_inverse=True)[1]
    # A death is compared with the rows from the end of its tie to the end of its stratum.
    changes = (np.diff(strata) != 0) | (np.diff(time) != 0) | (died[1:] != died[:-1])
    tie = np.concatenate([[0], np.cumsum(changes)])[: len(time)]
    low = np.searchsorted(tie, tie[died], side="right")
    high = np.searchsorted(strata, strata[died], side="right")
    pairs = (high - low).sum()
    own = rank[died]
    # Two counts that differ by the equal risks, so that those count a half.
    below = _count_below(rank, np.tile(low, 2), np.tile(high, 2), np.concatenate([own, own + 1]))
    return below / 2 / pairs if pairs else np.nan


def _count_below(ranks: np.ndarray, low: np.ndarray, high: np.ndarray, bound: np.ndarray) -> int:
    """The total, over queries, of `sum(ranks[low:high] < bound)`, one bit of the ranks a pass."""
    total = 0
    for bit in reversed(range(int(ranks.max(initial=0) + 1).bit_length())):
        is_zero = (ranks >> bit) & 1 == 0
        zeros = np.concatenate([[0], np.cumsum(is_zero)])
        above = (bound >> bit) & 1 == 1
        total += (zeros[high] - zeros[low])[above].sum()
        low, high = (np.where(above, zeros[-1] + e - zeros[e], zeros[e]) for e in (low, high))
        ranks = np.concatenate([ranks[is_zero], ranks[~is_zero]])
    return total

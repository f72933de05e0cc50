"""Shrinking each study's noise variances towards the feature's pooled one.

A variance has a scaled inverse chi-squared prior with `pull` degrees of freedom, centred on a
target that is the feature's level times the study's level.
"""

import numpy as np
from scipy.special import digamma, zeta

# As a share of the feature's residual variance. Without it, the likelihood can be unbounded.
NOISE_FLOOR = 1e-6
# The pulls allowed, and how much the log variances scatter under each.
_PULLS = np.geomspace(500, 2, 40)
_SCATTERS = zeta(2, _PULLS / 2)
USUAL_PULL = 10.0


def pooled(squares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Each feature's variance over all the studies."""
    return np.maximum(squares.sum(axis=0) / freedom.sum(axis=0).clip(1e-6), NOISE_FLOOR)


def refit_target(
    squares: np.ndarray, freedom: np.ndarray, target: np.ndarray, pull: np.ndarray, tiny: np.ndarray
) -> np.ndarray:
    """Move the studies' levels, then the features', towards their marginal-likelihood values."""
    if not tiny.all():
        weights = 1 / (squares + pull * target)
        change = ((weights * squares).sum(axis=1) + 1e-9) / (
            (weights * freedom * target).sum(axis=1) + 1e-9
        )
        target = target * change[:, None]
        target[tiny] = target[~tiny].mean(axis=0)
    weights = 1 / (squares + pull * target)
    change = (weights * squares).sum(axis=0) / ((weights * freedom * target).sum(axis=0) + 1e-30)
    target = target * np.maximum(change, NOISE_FLOOR / target.max(axis=0))
    return np.maximum(target, NOISE_FLOOR**2)


def estimate_pull(squares: np.ndarray, freedom: np.ndarray) -> float:
    """The prior's degrees of freedom, from how much more the log variances differ between
    studies than sampling explains."""
    usable = freedom >= 1.5
    usable &= usable.sum(axis=0) > 1
    spare = usable.sum() - usable.any(axis=0).sum() - usable.any(axis=1).sum() + 1
    if not usable.any() or spare < 2:
        return USUAL_PULL
    half = np.where(usable, freedom, 2.0) / 2
    logs = np.log(np.maximum(squares / 2, NOISE_FLOOR)) - digamma(half)
    sampling = 1 / half + 1 / (2 * half**2) + 1 / (6 * half**3)  # the trigamma function
    weights = usable / (sampling + 0.1)
    for axis in (1, 0, 1, 0):
        total = weights.sum(axis=axis, keepdims=True) + 1e-30
        logs = logs - (weights * logs).sum(axis=axis, keepdims=True) / total
    kept = weights * (1 - weights / total)
    excess = ((weights * logs**2).sum() - (kept * sampling).sum()) / kept.sum()
    return float(np.interp(excess, _SCATTERS, _PULLS))

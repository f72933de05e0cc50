"""The priors: a spike and slab on each loading, and an inverse gamma on each noise variance.

A loading has the likelihood exp(B phi - A phi^2 / 2) of equation (7). Here `precision` is A,
`linear` is B, `slab` and `spike` are the scales l1 and l0, and `rate` is zeta. The normal slab is
N(phi; 0, l1), and the non-local one (phi^2 / l1) N(phi; 0, l1).

A noise variance has `prior_df` degrees of freedom nu, and a scale t that is the feature's level
times the study's level.
"""

import numpy as np
from scipy.special import digamma, expit, zeta

# The papers' scales: 95% of the spike and of the slab lie on either side of phi^2 = 0.1.
SPIKE_VARIANCE = 0.0260
SLAB_VARIANCE = {"nonlocal": 0.2842, "normal": 0.8526}

# As a share of the feature's residual variance. Without it, the likelihood can be unbounded.
NOISE_FLOOR = 1e-6
# nu before it is estimated, and where too few studies leave it unknown: weak beside most studies.
DEFAULT_PRIOR_DF = 10.0
# The values that nu may take, and the variance of a log variance under each: trigamma(nu / 2).
_PRIOR_DFS = np.geomspace(500, 2, 40)
_LOG_VARIANCES = zeta(2, _PRIOR_DFS / 2)


class LoadingPosterior:
    """The posterior of columns x features loadings under a point-mass spike and a slab.

    With v = 1 / (A + 1 / l1) and z^2 = v B^2, the normal slab has the posterior N(v B, v).
    Each column's B depends on the columns before it, so `update` takes one at a time.
    `slab` and `rate` are columns x features, or columns x 1.
    """

    def __init__(
        self, precision: np.ndarray, slab: np.ndarray, rate: np.ndarray, non_local: bool
    ) -> None:
        self.non_local, self.spike_weight = non_local, 1 - rate
        self.v = 1 / (precision + 1 / slab)
        # (14)  BF = (v / l1)^(1/2) exp(z^2 / 2), times (1 + z^2) v / l1 if non-local.
        # The weights of spike and slab are both divided by exp(z^2 / 2), which would overflow.
        shrinkage = self.v / slab
        self.slab_weight = np.sqrt(shrinkage) * rate
        if non_local:
            self.slab_weight *= shrinkage
        self.linear, self.z2, self.total_weight = np.empty((3, *precision.shape))
        self.inclusion = np.empty_like(precision)

    def update(self, k: int, linear: np.ndarray) -> np.ndarray:
        """Give column k its B, and return its posterior means."""
        self.linear[k] = linear
        # (15)  E phi = g v B, times 1 + 2 / (1 + z^2) if non-local
        mean, weight = self.v[k] * linear, self.slab_weight[k]
        z2 = np.multiply(mean, linear, out=self.z2[k])
        if self.non_local:
            tilt = 1.0 + z2
            mean += (mean + mean) / tilt
            weight = weight * tilt
        # (14)  g = zeta BF / (1 - zeta + zeta BF)
        total = np.add(weight, self.spike_weight[k] * np.exp(-0.5 * z2), out=self.total_weight[k])
        return mean * np.divide(weight, total, out=self.inclusion[k])

    def second_moments(self) -> np.ndarray:
        # (15)  E phi^2 = g v (1 + z^2), or g v (5 + z^2 - 2 / (1 + z^2)) if non-local
        moments = self.z2 + 1
        if self.non_local:
            moments += 4 - 2 / moments
        moments *= self.v
        moments *= self.inclusion
        return moments

    def log_evidence(self) -> np.ndarray:
        """Each column's sum of log(1 - zeta + zeta BF)."""
        return np.log(self.total_weight).sum(axis=1) + self.z2.sum(axis=1) / 2


def mixture_density(
    loadings: np.ndarray, rate: np.ndarray, spike: float, slab: float, non_local: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The log density of the papers' mixture at each loading, and its inclusion probability."""
    # (3)  p(phi) = (1 - zeta) N(phi; 0, l0) + zeta slab(phi)
    squares = loadings**2
    in_spike = np.log1p(-rate) - (np.log(2 * np.pi * spike) + squares / spike) / 2
    in_slab = np.log(rate) - (np.log(2 * np.pi * slab) + squares / slab) / 2
    if non_local:
        in_slab += np.log(squares / slab + 1e-300)
    return np.logaddexp(in_spike, in_slab), expit(in_slab - in_spike)


def mixture_mode(
    precision: np.ndarray,
    linear: np.ndarray,
    inclusion: np.ndarray,
    spike: float,
    slab: float,
    non_local: bool,
) -> np.ndarray:
    """The loading that maximises the expected log-posterior, given its inclusion probability."""
    # (21)  A' = A + (1 - g) / l0 + g / l1
    #       phi = B / A', or (B + sign(B) sqrt(B^2 + 8 A' g)) / (2 A') if non-local
    total = precision + (1 - inclusion) / spike + inclusion / slab
    if not non_local:
        return linear / total
    return (linear + np.copysign(np.sqrt(linear**2 + 8 * total * inclusion), linear)) / (2 * total)


def pooled_variance(squares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Each feature's variance, from studies x features sums of squares and degrees of freedom."""
    return np.maximum(squares.sum(axis=0) / freedom.sum(axis=0).clip(1e-6), NOISE_FLOOR)


def update_prior_scale(
    squares: np.ndarray,
    freedom: np.ndarray,
    scale: np.ndarray,
    prior_df: np.ndarray,
    tiny: np.ndarray,
) -> np.ndarray:
    """One fixed-point step of t towards its maximum marginal likelihood.

    The studies' levels move first, then the features'. `tiny` studies take the others' mean.
    """
    # (18)  t *= sum w R / sum w n t,  with w = 1 / (R + nu t), over a study or over a feature
    if not tiny.all():
        weights = 1 / (squares + prior_df * scale)
        observed = (weights * squares).sum(axis=1) + 1e-9
        expected = (weights * freedom * scale).sum(axis=1) + 1e-9
        scale = scale * (observed / expected)[:, None]
        scale[tiny] = scale[~tiny].mean(axis=0)
    weights = 1 / (squares + prior_df * scale)
    change = (weights * squares).sum(axis=0) / ((weights * freedom * scale).sum(axis=0) + 1e-30)
    scale = scale * np.maximum(change, NOISE_FLOOR / scale.max(axis=0))
    return np.maximum(scale, NOISE_FLOOR**2)


def estimate_prior_df(squares: np.ndarray, freedom: np.ndarray) -> float:
    """nu by the method of moments, as in Smyth (2004).

    About a feature's and a study's level, a log variance from n degrees of freedom has the
    variance trigamma(n / 2) + trigamma(nu / 2).
    """
    usable = freedom >= 1.5
    usable &= usable.sum(axis=0) > 1
    residual_df = usable.sum() - usable.any(axis=0).sum() - usable.any(axis=1).sum() + 1
    if not usable.any() or residual_df < 2:
        return DEFAULT_PRIOR_DF
    half = np.where(usable, freedom, 2.0) / 2
    logs = np.log(np.maximum(squares / 2, NOISE_FLOOR)) - digamma(half)
    sampling = 1 / half + 1 / (2 * half**2) + 1 / (6 * half**3)  # trigamma, by its series
    weights = usable / (sampling + 0.1)  # inverse variances, were nu about 20
    # Alternate centring removes the two sets of levels.
    for axis in (1, 0, 1, 0):
        total = weights.sum(axis=axis, keepdims=True) + 1e-30
        logs = logs - (weights * logs).sum(axis=axis, keepdims=True) / total
    kept = weights * (1 - weights / total)
    excess = ((weights * logs**2).sum() - (kept * sampling).sum()) / kept.sum()
    return float(np.interp(excess, _LOG_VARIANCES, _PRIOR_DFS))

"""Spike-and-slab priors on one loading whose likelihood is exp(B phi - A phi^2 / 2).

`precision` is A, `target` is B, `slab` and `spike` are the scales l1 and l0, and `rate` is zeta.
The normal slab is N(phi; 0, l1), and the non-local one (phi^2 / l1) N(phi; 0, l1).
"""

import numpy as np
from scipy.special import expit

# The papers' scales: 95% of the spike and of the slab lie on either side of phi^2 = 0.1.
SPIKE_VARIANCE = 0.0260
SLAB_VARIANCE = {"nonlocal": 0.2842, "normal": 0.8526}


class LoadingPosterior:
    """The posterior of columns x features loadings under a point-mass spike and a slab.

    With v = 1 / (A + 1 / l1) and z^2 = v B^2, the normal slab has the posterior N(v B, v) and the
    Bayes factor (v / l1)^(1/2) exp(z^2 / 2). The non-local slab's is (1 + z^2) v / l1 times that.
    Each column's B depends on the columns before it, so `update` takes one at a time.
    `slab` and `rate` are columns x features, or columns x 1.
    """

    def __init__(
        self, precision: np.ndarray, slab: np.ndarray, rate: np.ndarray, non_local: bool
    ) -> None:
        self.non_local, self.spike_weight = non_local, 1 - rate
        self.v = 1 / (precision + 1 / slab)
        shrinkage = self.v / slab
        self.slab_weight = np.sqrt(shrinkage) * rate
        if non_local:
            self.slab_weight *= shrinkage
        # The weights leave out exp(z^2 / 2), which would overflow.
        self.target, self.z2, self.total_weight = np.empty((3, *precision.shape))
        self.inclusion = np.empty_like(precision)

    def update(self, k: int, target: np.ndarray) -> np.ndarray:
        """Give column k its B, and return its posterior means."""
        self.target[k] = target
        mean, weight = self.v[k] * target, self.slab_weight[k]
        z2 = np.multiply(mean, target, out=self.z2[k])
        if self.non_local:
            tilt = 1.0 + z2
            mean += (mean + mean) / tilt
            weight = weight * tilt
        total = np.add(weight, self.spike_weight[k] * np.exp(-0.5 * z2), out=self.total_weight[k])
        return mean * np.divide(weight, total, out=self.inclusion[k])

    def second_moments(self) -> np.ndarray:
        moments = self.z2 + 1
        if self.non_local:
            moments += 4 - 2 / moments
        moments *= self.v
        moments *= self.inclusion
        return moments

    def log_evidence(self) -> np.ndarray:
        """Each column's sum of log(1 - zeta + zeta x Bayes factor)."""
        return np.log(self.total_weight).sum(axis=1) + self.z2.sum(axis=1) / 2


def mixture_density(
    loadings: np.ndarray, rate: np.ndarray, spike: float, slab: float, non_local: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The log density of the papers' mixture at each loading, and its inclusion probability."""
    power = loadings**2
    in_spike = np.log1p(-rate) - (np.log(2 * np.pi * spike) + power / spike) / 2
    in_slab = np.log(rate) - (np.log(2 * np.pi * slab) + power / slab) / 2
    if non_local:
        in_slab += np.log(power / slab + 1e-300)
    return np.logaddexp(in_spike, in_slab), expit(in_slab - in_spike)


def mixture_mode(
    precision: np.ndarray,
    target: np.ndarray,
    inclusion: np.ndarray,
    spike: float,
    slab: float,
    non_local: bool,
) -> np.ndarray:
    """The loading that maximises the expected log-posterior, given its inclusion probability."""
    total = precision + (1 - inclusion) / spike + inclusion / slab
    if not non_local:
        return target / total
    return (target + np.copysign(np.sqrt(target**2 + 8 * total * inclusion), target)) / (2 * total)

"""Spike-and-slab priors on one loading whose likelihood is exp(B phi - A phi^2 / 2).

`precision` is A, `target` is B, `slab` and `spike` are the scales l1 and l0, and `rate` is zeta.
The normal slab is N(phi; 0, l1), and the non-local one (phi^2 / l1) N(phi; 0, l1).
"""

import numpy as np
from scipy.special import expit

# The papers' scales: 95% of the spike and of the slab lie on either side of phi^2 = 0.1.
SPIKE_VARIANCE = 0.0260
SLAB_VARIANCE = {"nonlocal": 0.2842, "normal": 0.8526}


def slab_posterior(
    precision: np.ndarray, target: np.ndarray, slab: float, non_local: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log Bayes factor of the slab against zero, and the slab's mean and second moment."""
    v = 1 / (precision + 1 / slab)
    m = v * target
    power = m * m + v
    if not non_local:
        return (np.log(v / slab) + m * target) / 2, m, power
    log_factor = (np.log(v * power * power / slab**3) + m * target) / 2
    tilt = 2 * v / power
    return log_factor, m + m * tilt, power + v * (4 - tilt)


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

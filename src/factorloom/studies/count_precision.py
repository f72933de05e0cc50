"""How precise each log count is: weights from the mean-variance relation, in the manner of voom.

For y = log(1 + count / s), where count / s has the mean m and a biological variance of phi m^2,

    var(y) = m / (s (1 + m)^2) + phi,

to first order. The first term is that of Poisson sampling.
"""

import numpy as np

# A gene's own phi is pulled towards the usual one, as if by this many samples.
PULL = 20
LEAST_DISPERSION = 1e-3
# A fit can run wild where a value is missing.
HIGHEST_LOG = 30


def count_precision(
    values: np.ndarray, size_factors: np.ndarray, fitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each value's precision over its gene's highest, and each gene's mean Poisson variance.

    `values` and `fitted` are samples x genes on the scale of y. `fitted` is the least-squares fit
    of the study means and covariates. A missing value gets the precision that it would have had.
    """
    # Under one count the formula falls to zero, but a zero is no precise measurement.
    means = np.expm1(np.fmax(fitted, np.log(2)).clip(max=HIGHEST_LOG))
    sampling = means / (1 + means) ** 2 / size_factors[:, None]
    poisson = sampling.mean(axis=0)
    freedom = (len(values) - np.isnan(values).sum(axis=0) - 1).clip(1)
    own = (np.nansum((values - fitted) ** 2, axis=0) / freedom - poisson).clip(0)
    # Only well counted genes show phi clearly.
    usual = max(np.median(own[poisson <= np.median(poisson)]), LEAST_DISPERSION)
    variances = sampling + (freedom * own + PULL * usual) / (freedom + PULL)
    return variances.min(axis=0) / variances, poisson

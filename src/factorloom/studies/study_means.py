"""The studies' means as `correct` removes them."""

import numpy as np

from factorloom.studies.engine.blocks import Data

FEWEST_FEATURES = 10
# A departure of more standard errors than this is judged on its own.
CLEAR_DEPARTURE = 3.0


def shrunk_means(means: np.ndarray, data: Data, imbalance: np.ndarray) -> np.ndarray:
    """Studies x features: what `correct` takes for the studies' means.

    Subtracting a noisy estimate would put its error into every sample of the study, where it
    passes for the effect of any covariate that is unbalanced over the studies. So each study's
    departure from the overall mean is shrunk by empirical Bayes (Johnson, Li and Rabinovic, 2007).
    """
    if len(data.sizes) == 1 or data.n_features < FEWEST_FEATURES:
        return means
    shares = data.sizes / data.sizes.sum()
    departures = (means - shares @ means) / data.scale
    # A study's mean is that of its samples, less the covariates' effects at their mean there.
    own = (data.squares + 4) / (data.freedom + 4) / data.counts.clip(1)
    errors = own * (1 - 2 * shares[:, None]) + shares**2 @ own
    for features, inverse in data.regression.inverses(data.weights):
        errors[:, features] += np.vecdot(imbalance @ inverse, imbalance).T
    centres = departures.mean(axis=1, keepdims=True)
    prior = (departures.var(axis=1) - errors.mean(axis=1)).clip(0)[:, None]
    # Where few features have a large departure, the variance of all would shrink theirs too far.
    prior = np.maximum(prior, (departures - centres) ** 2 - CLEAR_DEPARTURE**2 * errors)
    shrunk = centres + (departures - centres) * prior / (prior + errors)
    return shares @ means + shrunk * data.scale

"""Which of the fit's factors the tests can afford."""

import numpy as np

from factorloom.studies.effects.regression import Regression

# With fewer features, the effects cannot be regressed on the loadings.
FEWEST_FEATURES, FEATURES_PER_FACTOR, MOST_FACTORS = 100, 20, 50
# Factors may use this share of the residual degrees of freedom.
MOST_FREEDOM = 1 / 3
# Enough features to rank the factors.
RANKING_FEATURES = 2_000
MARGIN = 1.2


def hidden_scores(regression: Regression) -> np.ndarray:
    """The scores that the degrees of freedom allow: uncorrelated, and of unit variance."""
    given, studies = regression.given, regression.given.by_study
    assert given.scores is not None
    n_samples, basis = len(given.scores), regression.hypotheses.basis
    most = min(given.n_features // FEATURES_PER_FACTOR, MOST_FACTORS)
    if given.n_features < FEWEST_FEATURES:
        return given.scores[:, :0]
    scores = studies.centred(given.scores)
    scores -= basis @ (basis.T @ scores)
    freedom, scale = n_samples - len(studies) - basis.shape[1], np.abs(given.scores).max()
    if (subjects := given.by_subject) is None:
        scores, allowed = _orthonormal(scores, scale), int(min(most, MOST_FREEDOM * freedom))
        if scores.shape[1] > allowed:
            residuals = regression.weighted_residuals(RANKING_FEATURES)
            scores = _ranked(scores, residuals)[0][:, :allowed]
        return scores * np.sqrt(n_samples)

    # Scores that vary a little within subjects could explain all that lies between them, at no
    # cost in that stratum's degrees of freedom. So each stratum gets scores of its own.
    fixed = np.hstack([np.eye(len(studies))[studies.codes], basis])
    varying = _orthonormal(subjects.centred(fixed), 1.0)
    both = np.hstack([scores, regression.weighted_residuals(RANKING_FEATURES)])
    within, n_within = subjects.centred(both), n_samples - len(subjects) - varying.shape[1]
    strata = (
        (within - varying @ (varying.T @ within), n_within),
        (both - within, freedom - n_within),
    )
    found = []
    for part, count in strata:
        own, residuals = np.hsplit(part, [scores.shape[1]])
        own, shares = _ranked(_orthonormal(own, scale), residuals)
        # The fit takes each subject for a factor. A true one lies beyond the edge of the spectrum
        # of noise (Marchenko and Pastur), by a margin for unequal repeats.
        real = (shares * count > MARGIN * (1 + np.sqrt(count / residuals.shape[1])) ** 2).sum()
        found.append(own[:, : int(min(real, most / 2, MOST_FREEDOM * count))])
    return np.hstack(found) * np.sqrt(n_samples)


def _ranked(scores: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal scores, rotated, in falling order of their mean share of a feature's variance."""
    loadings = scores.T @ residuals / np.linalg.norm(residuals, axis=0).clip(1e-300)
    shares, rotation = np.linalg.eigh(loadings @ loadings.T / residuals.shape[1])
    return scores @ rotation[:, ::-1], shares[::-1]


def _orthonormal(columns: np.ndarray, scale: float) -> np.ndarray:
    """A basis of the columns, without the directions that are mere rounding beside `scale`."""
    squares, vectors = np.linalg.eigh(columns.T @ columns)
    kept = squares > 1e-10 * len(columns) * scale**2
    return columns @ (vectors[:, kept] / np.sqrt(squares[kept]))

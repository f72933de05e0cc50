"""Tables drawn from the model, with the truth behind them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from factorloom.errors import InputError


@dataclass(frozen=True)
class SimulatedStudies:
    """A table, and the parameters it was drawn from, laid out as FactorRegression reports them."""

    X: pd.DataFrame
    study: pd.Series
    covariates: pd.DataFrame
    loadings: pd.DataFrame
    specific_loadings: dict[str, pd.DataFrame]
    coef: pd.DataFrame
    study_means: pd.DataFrame
    noise_variance: pd.DataFrame
    scores: pd.DataFrame

    def loading_error(self, loadings: pd.DataFrame) -> float:
        """|Phi Phi' - truth| / |truth| in the Frobenius norm, which no rotation changes.

        Parameters
        ----------
        loadings : DataFrame, features x any number of factors

        Returns
        -------
        float
        """
        return covariance_error(loadings.to_numpy(), self.loadings.to_numpy())


def covariance_error(found: np.ndarray, true: np.ndarray) -> float:
    """The relative distance between two loading matrices' products, without forming them."""
    own, mixed, wanted = (
        ((a.T @ b) ** 2).sum() for a, b in ((found, found), (found, true), (true, true))
    )
    return float(np.sqrt(max(own - 2 * mixed + wanted, 0) / wanted))


def simulate_studies(
    n_samples: Sequence[int] = (100, 100, 100),
    n_features: int = 200,
    n_factors: int = 4,
    n_specific: int | Sequence[int] = 1,
    n_covariates: int = 2,
    *,
    density: float = 0.3,
    loading_range: tuple[float, float] | None = (0.6, 1.0),
    noise_range: tuple[float, float] = (0.2, 1.0),
    unit_spread: float = 0.0,
    missing: float = 0.0,
    random_state: int | None = 0,
) -> SimulatedStudies:
    """Draw a study for each entry of `n_samples`.

    The values follow FactorRegression's model. Study means are N(0, 1), and factors and covariates
    too. Half of the covariates' effects are N(0, 0.5^2), and the rest zero.

    Parameters
    ----------
    n_samples : list of int
        The size of each study.
    n_features, n_factors : int
        Features, and shared factors.
    n_specific : int or list of int
        Each study's own factors.
    n_covariates : int
    density : float
        The probability that a loading is not zero.
    loading_range : (float, float) or None
        Such a loading has a random sign and a size uniform in this range, or with None is
        N(0, 0.5^2).
    noise_range : (float, float)
        Noise variances are uniform in it.
    unit_spread : float
        Each feature's unit is 10 to a power uniform within this of zero.
    missing : float
        The share of the values that are removed at random.
    random_state : int or None

    Returns
    -------
    SimulatedStudies
        `X` (samples x features), `study` and `covariates` (samples x covariates); and the true
        `loadings` (features x factors), `specific_loadings` (by study), `coef` (features x
        covariates), `study_means` and `noise_variance` (features x studies) and `scores` (samples x
        factors).

    Examples
    --------
    >>> import factorloom as fl
    >>> data = fl.simulate_studies((50, 30), n_features=40, n_factors=2)
    >>> data.X.shape, data.loadings.shape
    ((80, 40), (40, 2))
    """
    rng = np.random.default_rng(random_state)
    sizes = np.atleast_1d(n_samples)
    ranks = np.atleast_1d(n_specific)
    if len(ranks) not in (1, len(sizes)):
        raise InputError(f"n_specific has {len(ranks)} entries for {len(sizes)} studies.")
    studies = pd.Index([f"study_{s + 1}" for s in range(len(sizes))], name="study")
    samples = pd.Index([f"sample_{i + 1}" for i in range(sizes.sum())], name="sample")
    features = pd.Index([f"feature_{j + 1}" for j in range(n_features)], name="feature")
    units = 10 ** rng.uniform(-unit_spread, unit_spread, (n_features, 1))

    def draw_loadings(rank: int) -> pd.DataFrame:
        shape = (n_features, rank)
        values = rng.normal(0, 0.5, shape)
        if loading_range is not None:
            values = np.sign(values) * rng.uniform(*loading_range, shape)
        values *= units * (rng.random(shape) < density)
        return pd.DataFrame(values, features, [f"factor_{k + 1}" for k in range(rank)])

    loadings = draw_loadings(n_factors)
    specific = dict(
        zip(studies, map(draw_loadings, np.broadcast_to(ranks, len(sizes))), strict=True)
    )
    names = [f"covariate_{c + 1}" for c in range(n_covariates)]
    shape = (n_features, n_covariates)
    coef = rng.normal(0, 0.5, shape) * (rng.random(shape) < 0.5) * units
    means = rng.normal(size=(n_features, len(sizes))) * units
    noise = rng.uniform(*noise_range, means.shape) * units**2
    covariates = rng.normal(size=(len(samples), n_covariates))
    scores = rng.normal(size=(len(samples), n_factors))

    values = rng.normal(size=(len(samples), n_features))
    for s, rows in enumerate(np.split(np.arange(len(samples)), np.cumsum(sizes)[:-1])):
        own = specific[studies[s]].to_numpy()
        causes = np.hstack(
            [covariates[rows], scores[rows], rng.normal(size=(len(rows), own.shape[1]))]
        )
        signal = causes @ np.hstack([coef, loadings.to_numpy(), own]).T
        values[rows] = values[rows] * np.sqrt(noise[:, s]) + means[:, s] + signal
    if missing:
        values[rng.random(values.shape) < missing] = np.nan
    return SimulatedStudies(
        pd.DataFrame(values, samples, features, copy=False),
        pd.Series(studies.repeat(sizes), samples, name="study"),
        pd.DataFrame(covariates, samples, names),
        loadings,
        specific,
        pd.DataFrame(coef, features, names),
        pd.DataFrame(means, features, studies),
        pd.DataFrame(noise, features, studies),
        pd.DataFrame(scores, samples, loadings.columns),
    )

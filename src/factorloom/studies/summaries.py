"""Tables that describe a finished fit."""

import numpy as np
import pandas as pd
from scipy.special import stdtr

from factorloom.studies.engine.blocks import Data
from factorloom.studies.engine.solve import Solution
from factorloom.studies.engine.state import SHARED
from factorloom.studies.fdr import benjamini_hochberg
from factorloom.studies.training import Training

SOURCES = ["covariates", "shared", "specific", "noise"]


def effect_table(coef: pd.DataFrame, training: Training) -> pd.DataFrame:
    """A row for each covariate and feature. The FDR is controlled within each covariate."""
    effects, freedom = coef.to_numpy(), training.data.freedom.sum(axis=0)
    errors = _effect_errors(training.data) / training.covariate_scales
    p_values = 2 * stdtr(freedom.clip(1e-3)[:, None], -np.abs(effects) / (errors + 1e-300))
    return pd.DataFrame(
        {
            "feature": np.tile(coef.index.to_numpy(), coef.shape[1]),
            "covariate": np.repeat(coef.columns.to_numpy(), len(coef)),
            "effect": effects.T.ravel(),
            "standard_error": errors.T.ravel(),
            "p_value": p_values.T.ravel(),
            "q_value": np.ravel([benjamini_hochberg(column) for column in p_values.T]),
        }
    )


def _effect_errors(data: Data) -> np.ndarray:
    """Features x standardised covariates: the effects' standard errors.

    They come from each feature's marginal variance in each study, factors included.
    """
    weights, freedom = data.weights, data.freedom
    overall = (weights * data.squares).sum(axis=0) / freedom.sum(axis=0).clip(1e-6)
    variances = (data.squares + 4 * overall / (weights + 1e-300)) / (freedom + 4)
    bread = np.linalg.inv(data.regression.information(weights))
    meat = data.regression.information(weights**2 * variances * data.measured)
    return np.sqrt((bread @ meat * bread).sum(axis=2).clip(0)) * data.scale[:, None]


def variance_shares(data: Data, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Each study's variance by each of SOURCES, and by shared factor.

    Shares are found for each feature and then averaged, so they do not depend on units.
    """
    effects, power = solution.coefficients[0, 1:], solution.loadings**2
    shared = power[solution.owner == SHARED]
    by_source, by_factor = [], []
    for study, scatter in enumerate(data.regression.scatters):
        counts = data.regression.counts[study]
        spread = (scatter * effects[:, None] * effects).sum(axis=(0, 1)) / (counts - 1).clip(1)
        specific = power[solution.owner == study].sum(axis=0)
        parts = np.array([spread.clip(0), shared.sum(axis=0), specific, solution.noise[study]])
        weights = data.measured[study] + 1e-300
        weights = weights / weights.sum() / parts.sum(axis=0)
        by_source.append(parts @ weights)
        by_factor.append(shared @ weights)
    return np.array(by_source), np.array(by_factor)

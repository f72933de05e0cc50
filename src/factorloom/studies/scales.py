"""Sequencing counts and raw intensities: recognising them, and putting them on a log scale."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from factorloom.errors import InputError

# Scores and genotypes have few features or small values, and intensities have no small values.
FEWEST_FEATURES, LEAST_HIGHEST, MOST_LOWEST = 100, 50, 20
# An instrument's intensities are large numbers, and span orders of magnitude.
LEAST_INTENSITY, LEAST_RANGE = 1e3, 100
# A gene is fitted if it has this count, at the usual depth, in this share of the samples and this
# many. Below that the log of a count depends on the depth, whatever the size factor.
WELL_COUNTED, SHARE_COUNTED, FEWEST_COUNTED = 10, 0.1, 3
TOO_SPARSE = "too few counts"


@dataclass(frozen=True)
class LogScale:
    """y = log(1 + x / s). For counts, s is the sample's median ratio to a reference sample.

    Its methods take one assay's samples x features.
    """

    # For counts, of the better counted half of the genes: the mean log(count + 1/2).
    reference: pd.Series | None
    logged: bool  # whether the table holds log(1 + x)

    @classmethod
    def learn(cls, values: np.ndarray, features: pd.Index, likelihood: str) -> "LogScale | None":
        """None if the values are to be fitted as they are."""
        if likelihood == "gaussian" or (likelihood == "auto" and len(features) < FEWEST_FEATURES):
            return None
        if likelihood == "intensities":
            return cls(None, False)
        some = values[:: max(len(values) // 20, 1)]
        with np.errstate(over="ignore"):
            logged = not _are_whole(some[0]) and _are_counts(np.expm1(some))
        if likelihood == "auto" and not logged and not _are_counts(some):
            return cls(None, False) if _are_intensities(some) else None
        scale = cls(None, logged)
        means = pd.DataFrame(np.log(scale._amounts(values) + 0.5), columns=features).mean()
        return cls(means[means >= means[means > np.log(1.5)].median()], logged)

    @property
    def kind(self) -> str:
        return "intensities" if self.reference is None else "counts"

    def size_factors(self, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`positions` are those of the reference's genes among the columns, or -1."""
        if self.reference is None:
            return np.ones(len(values))
        present = positions >= 0
        if not present.any():
            raise InputError(
                "No gene has enough counts to tell the samples' depths. If the values are not "
                'sequencing counts, pass likelihood="gaussian" or --likelihood gaussian.'
            )
        ratios = np.log(self._amounts(values[:, positions[present]]) + 0.5)
        ratios = pd.DataFrame(ratios - self.reference.to_numpy()[present])
        return np.exp(ratios.median(axis=1).fillna(0).to_numpy())

    def normalised(self, values: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
        return np.log1p(self._amounts(values) / size_factors[:, None])

    def as_given(self, values: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
        """The inverse of `normalised`."""
        amounts = np.expm1(values).clip(0) * size_factors[:, None]
        return np.log1p(amounts) if self.logged else amounts

    def _amounts(self, values: np.ndarray) -> np.ndarray:
        lowest, highest = (end.reduce(values, axis=None, initial=1) for end in (np.fmin, np.fmax))
        if lowest < 0 or (self.logged and highest > np.log(1e12)):
            expected = "log(1 + count)" if self.logged else self.kind
            raise InputError(
                f"The model takes {expected}, but the values run from {lowest:.3g} to "
                f"{highest:.3g}. Give them as they were given to the fit, or fit with "
                'likelihood="gaussian".'
            )
        return np.expm1(values, dtype=float) if self.logged else values.astype(float)


def too_sparse(normalised: np.ndarray) -> np.ndarray:
    n_samples = len(normalised)
    needed = min(max(SHARE_COUNTED * n_samples, FEWEST_COUNTED), n_samples / 2)
    return (normalised >= np.log1p(WELL_COUNTED)).sum(axis=0) < needed


def _are_whole(values: np.ndarray) -> bool:
    seen = values[~np.isnan(values)]
    return bool(np.isfinite(seen).all() and np.allclose(seen, seen.round(), rtol=1e-6, atol=1e-4))


def _are_counts(values: np.ndarray) -> bool:
    if not _are_whole(values[0]) or not _are_whole(values) or np.fmin.reduce(values, axis=None) < 0:
        return False
    positive = values[values > 0]
    return positive.max(initial=0) >= LEAST_HIGHEST and positive.min() <= MOST_LOWEST


def _are_intensities(values: np.ndarray) -> bool:
    if (
        not np.fmin.reduce(values, axis=None) >= 0
        or np.fmax.reduce(values, axis=None) < LEAST_INTENSITY
    ):
        return False
    low, middle, high = np.quantile(values[values > 0], [0.01, 0.5, 0.99])
    return bool(middle > LEAST_INTENSITY and high > LEAST_RANGE * low)

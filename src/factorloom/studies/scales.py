"""Sequencing counts and raw intensities: recognising them, and putting them on a log scale.

For y = log(1 + count / s), where count / s has the mean m and a biological variance of phi m^2,

    var(y) = m / (s (1 + m)^2) + phi,

to first order. The first term is that of Poisson sampling.
"""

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
HIGH_COUNT = 100
FEWEST_FOR_MEDIAN = 50  # genes
ROUNDING = 0.0051  # of a logarithm written with two decimals
MOST_CODES = 0.05  # the share of a table
TOO_SPARSE = "too few counts"


@dataclass(frozen=True)
class LogScale:
    """y = log(1 + x / s). For counts, s is the sample's median ratio to a reference sample.

    Its methods take one assay's samples x features.
    """

    # For counts, of the better counted half of the genes: the mean log(count + 1/2).
    reference: pd.Series | None
    logged: float  # 0 or, if the table holds a logarithm of 1 + x, the natural log of its base
    by_total: bool = False  # whether s is rather the ratio of totals, as sparse counts need

    @classmethod
    def learn(cls, values: np.ndarray, features: pd.Index, likelihood: str) -> "LogScale | None":
        """None if the values are to be fitted as they are."""
        if likelihood == "gaussian" or (likelihood == "auto" and len(features) < FEWEST_FEATURES):
            return None
        if likelihood == "intensities":
            return cls(None, 0)
        some = _without_codes(values[:: max(len(values) // 20, 1)])
        logged = _log_of_base(some)
        if likelihood == "auto" and not logged and not _are_counts(some):
            return cls(None, 0) if _are_intensities(some) else None
        counts = pd.DataFrame(cls(None, logged)._amounts(values), columns=features)
        means = np.log(counts + 0.5).mean()
        # A ratio of small counts is biased towards one.
        well_counted = means[
            means >= max(means[means > np.log(1.5)].median(), np.log(WELL_COUNTED))
        ]
        if len(well_counted) < min(FEWEST_FOR_MEDIAN, len(means) / 4):
            return cls(np.log(counts.mean().dropna() + 0.5), logged, by_total=True)
        return cls(well_counted, logged)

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
        counts = pd.DataFrame(self._amounts(values[:, positions[present]]))
        reference = self.reference.to_numpy()[present]
        if self.by_total:
            expected = counts.notna().to_numpy() @ (np.exp(reference) - 0.5)
            return (counts.sum(axis=1).to_numpy() + 0.5) / (expected + 0.5)
        return np.exp((np.log(counts + 0.5) - reference).median(axis=1).fillna(0).to_numpy())

    def normalised(self, values: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
        return np.log1p(self._amounts(values) / size_factors[:, None])

    def as_given(self, values: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
        """The inverse of `normalised`."""
        amounts = np.expm1(values).clip(0) * size_factors[:, None]
        return np.log1p(amounts) / self.logged if self.logged else amounts

    def check(self, values: np.ndarray) -> None:
        """Refuse new samples that have been logged where the fitted ones had not."""
        some = values[:: max(len(values) // 20, 1)]
        is_small = 0 < np.fmax.reduce(some, axis=None, initial=0) < LEAST_HIGHEST
        if not self.logged and is_small and (self.reference is None or _log_of_base(some)):
            raise InputError(
                f"The model takes {self.kind}, but these values look like their logarithms. "
                "Give them as they were given to the fit."
            )

    def _amounts(self, values: np.ndarray) -> np.ndarray:
        values = _without_codes(values)
        lowest, highest = (end.reduce(values, axis=None, initial=1) for end in (np.fmin, np.fmax))
        if lowest < 0 or highest * self.logged > np.log(1e12):
            expected = "log(1 + count)" if self.logged else self.kind
            raise InputError(
                f"The model takes {expected}, but the values run from {lowest:.3g} to "
                f"{highest:.3g}. Give them as they were given to the fit, or fit with "
                'likelihood="gaussian".'
            )
        return np.expm1(values * self.logged, dtype=float) if self.logged else values.astype(float)


def too_sparse(normalised: np.ndarray, smallest_group: float) -> np.ndarray:
    """A marker of a small group is kept, and so is one that is high in any three samples."""
    n_samples = len(normalised)
    needed = min(max(min(SHARE_COUNTED * n_samples, smallest_group), FEWEST_COUNTED), n_samples / 2)
    counted, high = ((normalised >= np.log1p(x)).sum(axis=0) for x in (WELL_COUNTED, HIGH_COUNT))
    return (counted < needed) & (high < FEWEST_COUNTED)


def _without_codes(values: np.ndarray) -> np.ndarray:
    """Missing in place of 999999 and of negatives, if those are a few whole numbers."""
    odd = (values < 0) | (values == 999_999)
    codes = np.unique(values[odd][:1000])
    if not len(codes) or len(codes) > 3 or (codes % 1).any() or odd.mean() > MOST_CODES:
        return values
    return np.where(np.isin(values, codes), np.nan, values)


def _log_of_base(values: np.ndarray) -> float:
    """log(b) if these are counts as log_b(1 + count), perhaps rounded; or else 0.

    The small counts show it, as their logarithms lie far apart.
    """
    if not np.fmin.reduce(values, axis=None) >= 0 or _are_whole(values):
        return 0
    highest = np.fmax.reduce(values, axis=None)
    for logged in np.log([np.e, 2, 10]):
        small = np.expm1(logged * values[(values > 0) & (values * logged < np.log1p(MOST_LOWEST))])
        off = np.abs(np.log1p(small) - np.log1p(small.round()))
        is_high = np.log1p(LEAST_HIGHEST) <= highest * logged < np.log(1e12)
        if is_high and len(np.unique(small.round())) > 2 and (off < ROUNDING * logged).all():
            return float(logged)
    return 0


def _are_whole(values: np.ndarray) -> bool:
    seen = values[~np.isnan(values)]
    return bool(np.isfinite(seen).all() and np.allclose(seen, seen.round(), rtol=1e-6, atol=1e-4))


def _are_counts(values: np.ndarray) -> bool:
    if not _are_whole(values[0]) or not _are_whole(values) or np.fmin.reduce(values, axis=None) < 0:
        return False
    positive = values[values > 0]
    return (
        positive.max(initial=0) >= LEAST_HIGHEST
        and len(np.unique(positive[positive <= MOST_LOWEST])) > 1
    )


def _are_intensities(values: np.ndarray) -> bool:
    if (
        not np.fmin.reduce(values, axis=None) >= 0
        or np.fmax.reduce(values, axis=None) < LEAST_INTENSITY
    ):
        return False
    low, middle, high = np.quantile(values[values > 0], [0.01, 0.5, 0.99])
    return bool(middle > LEAST_INTENSITY and high > LEAST_RANGE * low)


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


# Studies in the same unit differ by up to this factor, through their samples and their platform.
LEAST_UNIT = 1.75


def common_units(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Each study's unit, from the sizes of its factors and its noise over the usual ones.

    It is the noise's size if that is clearly not one, and the factors' is nearer to it than to one.
    """
    signal, level = np.log(signal), np.log(noise)
    return np.where(
        (abs(level) > np.log(LEAST_UNIT)) & (abs(signal - level) < abs(signal)), noise, 1
    )

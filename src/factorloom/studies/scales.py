"""Counts and raw intensities: recognising them, their log scale, and the variance of a count.

Equations O1 to O3 are in docs/studies-omics.md.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from factorloom.errors import InputError

# The bounds that tell one kind of table from another are conventions. Scores and genotypes have
# few features or only small values, while counts have both small and large ones.
FEWEST_FEATURES = 100
SMALL_COUNT, LARGE_COUNT = 20, 50
# An instrument's intensities have a median over 1,000, and span two orders of magnitude.
LEAST_INTENSITY, LEAST_RANGE = 1e3, 100
# No sequencing run yields this many reads of one gene.
IMPOSSIBLE_COUNT = 1e12
# Rows that are inspected to recognise a table.
INSPECTED_ROWS = 20
# The error of a logarithm that is written with two decimals.
ROUNDING = 0.0051
# Missing-value codes are a few distinct numbers, in a small share of a table.
MOST_CODES, MOST_CODED = 3, 0.05

# A gene is fitted if it has 10 counts, at the usual depth, in a tenth of the samples and at least
# three. Under about 10 the log of a count depends on the depth, whatever the size factor.
WELL_COUNTED, SHARE_COUNTED, FEWEST_COUNTED = 10, 0.1, 3
# Or ten times that count in any three samples.
HIGH_COUNT = 10 * WELL_COUNTED
TOO_SPARSE = "too few counts"
# The median of 50 log ratios with a deviation of 0.5 gives a size factor to about 9%.
FEWEST_FOR_MEDIAN = 50

# The prior degrees of freedom of a gene's dispersion. Empirical Bayes methods for counts
# conventionally take 10 to 20.
DISPERSION_PRIOR_DF = 20
# A biological coefficient of variation of 3%, which keeps the weights of large counts finite.
LEAST_DISPERSION = 1e-3
# Fitted logs are capped here, as an extrapolation to a missing value could overflow.
HIGHEST_LOG = 30

# Samples whose ratios are compared, and the fewest features that give a pair its quartiles.
COMPARED_ROWS, FEWEST_RATIOS = 10, 30
# In a gene with this share of zeros, a Poisson count is usually one or two.
SPARSE_SHARE = 0.2
# A tenth of the interquartile range holds at most 5% of a normal law, and 7% of Laplace's.
TIED_SHARE = 0.1

# Studies in the same unit differ through their samples and platforms. This bound lies just under a
# factor of two, the least change of unit that is common.
LEAST_UNIT = 1.75


@dataclass(frozen=True)
class LogScale:
    """y = log(1 + x / s) (O1). For counts s is the size factor (O2), and for intensities 1.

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
        some = _impossible_as_missing(_spaced_rows(values, INSPECTED_ROWS))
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
        # O2: s = median_j (count_j + 1/2) / reference_j, or the ratio of their totals.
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
        some = _spaced_rows(values, INSPECTED_ROWS)
        is_small = 0 < np.fmax.reduce(some, axis=None, initial=0) < LARGE_COUNT
        if not self.logged and is_small and (self.reference is None or _log_of_base(some)):
            raise InputError(
                f"The model takes {self.kind}, but these values look like their logarithms. "
                "Give them as they were given to the fit."
            )

    def _amounts(self, values: np.ndarray) -> np.ndarray:
        values = _impossible_as_missing(values)
        lowest, highest = (end.reduce(values, axis=None, initial=1) for end in (np.fmin, np.fmax))
        if lowest < 0 or highest * self.logged > np.log(IMPOSSIBLE_COUNT):
            expected = "log(1 + count)" if self.logged else self.kind
            raise InputError(
                f"The model takes {expected}, but the values run from {lowest:.3g} to "
                f"{highest:.3g}. Give them as they were given to the fit, or fit with "
                'likelihood="gaussian".'
            )
        return np.expm1(values * self.logged, dtype=float) if self.logged else values.astype(float)


def too_sparse(normalised: np.ndarray, smallest_group: float) -> np.ndarray:
    """The genes with too few counts to fit. A marker of the smallest group is not among them."""
    n_samples = len(normalised)
    needed = min(max(min(SHARE_COUNTED * n_samples, smallest_group), FEWEST_COUNTED), n_samples / 2)
    counted, high = ((normalised >= np.log1p(x)).sum(axis=0) for x in (WELL_COUNTED, HIGH_COUNT))
    return (counted < needed) & (high < FEWEST_COUNTED)


def undetected_marker(values: np.ndarray) -> float:
    """The number that may stand for "not detected": the least value if it recurs, or else zero.

    Software writes 1 in place of 0 so that logarithms can be taken.
    """
    least = np.fmin.reduce(values, axis=None)
    recurs = least > 0 and np.count_nonzero(values == least) >= FEWEST_COUNTED
    return float(least) if recurs else 0.0


def are_scaled_counts(values: np.ndarray) -> bool:
    """Whether these are CPM, FPKM or TPM, or log(1 + x) of them. Their zeros are counts of zero.

    With x_ij = count_ij / (depth_i length_j), the length cancels from the ratio of two samples.
    Sparse genes often have the same count in both, so their ratios pile up at one value. The ratios
    of measured amounts have a smooth distribution.
    """
    rows = _spaced_rows(values, COMPARED_ROWS)
    positive = rows[rows > 0]
    # Log intensities lie within a factor of ten, and rounding could tie their ratios.
    if not len(positive) or positive.max() < 10 * positive.min():
        return False
    sparse = rows[:, (rows == 0).mean(axis=0) >= SPARSE_SHARE]
    piled = []
    for first, second in pairwise(sparse):
        both = (first > 0) & (second > 0)
        ratios, n = np.sort(np.log(first[both] / second[both])), both.sum()
        if n >= FEWEST_RATIOS:
            window = (ratios[3 * n // 4] - ratios[n // 4]) / 10
            fullest = (np.searchsorted(ratios, ratios + window, "right") - np.arange(n)).max()
            # The second term is about two standard errors of the count in a window.
            piled.append(fullest > TIED_SHARE * n + np.sqrt(n) / 2)
    return sum(piled) > len(piled) / 2


def _spaced_rows(values: np.ndarray, about: int) -> np.ndarray:
    return values[:: max(len(values) // about, 1)]


def _impossible_as_missing(values: np.ndarray) -> np.ndarray:
    """NaN in place of 999999 and of negatives, if those are a few whole numbers.

    Unlike the outlier screen this needs no other samples, so it serves for one new sample too.
    """
    odd = (values < 0) | (values == 999_999)
    codes = np.unique(values[odd][:1000])
    if not len(codes) or len(codes) > MOST_CODES or (codes % 1).any() or odd.mean() > MOST_CODED:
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
        small = np.expm1(logged * values[(values > 0) & (values * logged < np.log1p(SMALL_COUNT))])
        off = np.abs(np.log1p(small) - np.log1p(small.round()))
        is_high = np.log1p(LARGE_COUNT) <= highest * logged < np.log(IMPOSSIBLE_COUNT)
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
        positive.max(initial=0) >= LARGE_COUNT
        and len(np.unique(positive[positive <= SMALL_COUNT])) > 1
    )


def _are_intensities(values: np.ndarray) -> bool:
    if (
        not np.fmin.reduce(values, axis=None) >= 0
        or np.fmax.reduce(values, axis=None) < LEAST_INTENSITY
    ):
        return False
    low, middle, high = np.quantile(values[values > 0], [0.01, 0.5, 0.99])
    return bool(middle > LEAST_INTENSITY and high > LEAST_RANGE * low)


def count_precision(
    values: np.ndarray, size_factors: np.ndarray, fitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each value's precision over its gene's highest, and each gene's mean Poisson variance.

    `values` and `fitted` are samples x genes on the scale of y. `fitted` is the least-squares fit
    of the study means and covariates. A missing value gets the precision that it would have had.
    """
    # O3: var(y) = m / (s (1 + m)^2) + phi, to first order. The first term is Poisson sampling.
    # Under one count the formula falls to zero, but a zero is no precise measurement.
    means = np.expm1(np.fmax(fitted, np.log(2)).clip(max=HIGHEST_LOG))
    sampling = means / (1 + means) ** 2 / size_factors[:, None]
    poisson = sampling.mean(axis=0)
    freedom = (len(values) - np.isnan(values).sum(axis=0) - 1).clip(1)
    own = (np.nansum((values - fitted) ** 2, axis=0) / freedom - poisson).clip(0)
    # Only well counted genes show phi clearly.
    usual = max(np.median(own[poisson <= np.median(poisson)]), LEAST_DISPERSION)
    dispersion = (freedom * own + DISPERSION_PRIOR_DF * usual) / (freedom + DISPERSION_PRIOR_DF)
    variances = sampling + dispersion
    return variances.min(axis=0) / variances, poisson


def common_units(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Each study's unit, from the standard deviations of its factors and noise over the usual ones.

    A change of unit multiplies both alike. So the unit is the noise's ratio if that is clearly not
    one and the factors' ratio is nearer to it than to one; otherwise it is one.
    """
    signal, level = np.log(signal), np.log(noise)
    return np.where(
        (abs(level) > np.log(LEAST_UNIT)) & (abs(signal - level) < abs(signal)), noise, 1
    )

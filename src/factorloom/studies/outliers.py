"""The screen before a fit: missing-value codes, bad samples, stray values and wild covariates.

It uses medians and small regressions, as the model itself would bend towards an outlier. Each rule
errs towards keeping data, since a rare subtype also lies far from the rest. The rules are listed in
docs/studies-omics.md, with equations O6 to O9.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np
from scipy import sparse, special

from factorloom.studies.engine.data import TINY_STUDY
from factorloom.studies.engine.least_squares import row_chunks

# The limits are conventions, and distances are in standard deviations. tests/studies/test_outliers
# holds the faults that they must catch, and the biology that they must spare.
ALARM = 1e-3  # each test's chance of a false alarm anywhere in a Gaussian table
FAR = 10  # real tails are heavier than Gaussian, so nothing nearer is stray
VERY_FAR = 50  # a lone value this far out would decide its feature's fit
GAP = 3  # times as far out as the next value, which leaves a gap as wide as all the rest
MODE_GAP = 20  # the same for several values together, which may be a gene's second mode
RECURRENT = 0.01  # the share of true stray values that are kept because their sample has others
FEW = 10  # fewer samples or features than this give no steady spread
PANEL = 256  # values that estimate a variance to sqrt(2 / 256), or 9%
REFERENCES = 24  # samples that predict another: more than most tables have strong factors
CLIP = 4  # beyond this, a few features would decide a whole sample's error
NOISY = 2.0  # times the usual error variance: the least that makes a sample bad
VERY_NOISY = 9.0  # the same: enough, however few samples show what is usual
LEAST_CODE = 100  # the floors and ceilings of scales and percentages repeat too, but lie within it

GAUSSIAN_MAD = 0.6745  # the median absolute deviation of a standard normal
MAD_EFFICIENCY = 0.37  # its efficiency, against the standard deviation
# A block of features is as wide as if the table had at most this many rows. Narrower ones are slow.
TALL = 30_000

Cells = tuple[np.ndarray, np.ndarray]  # row numbers and column numbers


@dataclass(frozen=True)
class Outliers:
    stray_values: Cells  # in row order, and none in a bad sample
    bad_samples: dict[int, str]  # row number: reason
    wild_covariates: Cells


def find_outliers(
    values: np.ndarray,
    groups: Sequence[np.ndarray],
    covariates: np.ndarray,
    censored: np.ndarray | None = None,
) -> Outliers:
    """Screen a samples x features table. `groups` holds each study's row numbers."""
    # Empty features and zero spreads give NaN, which passes no test.
    with np.errstate(all="ignore"):
        studies = _Studies(list(groups), covariates)
        wild = _wild_covariates(covariates)
        if censored is not None:
            values = values.astype(np.float32)
            values[censored] = np.nan
        coded = _coded_values(values, studies.groups)
        if coded.size:
            values = values.astype(np.float32, copy=censored is None)
            values[tuple(coded)] = np.nan
        bad, units = _bad_samples(values, studies)
        units[list(bad)] = np.nan
        rows, columns = np.hstack([coded, _stray_values(values, studies, units)])
    order = np.lexsort((columns, rows))
    order = order[~np.isin(rows[order], list(bad))]
    return Outliers((rows[order], columns[order]), bad, wild)


class _Studies:
    """Statistics within studies. A study of one or two samples has a median of NaN."""

    def __init__(self, groups: list[np.ndarray], covariates: np.ndarray) -> None:
        self.groups, self.covariates = groups, covariates
        self.sizes = np.array([len(rows) for rows in groups])
        order, starts = np.concatenate(groups), np.append(0, self.sizes.cumsum())
        self.codes = np.empty_like(order)
        self.codes[order] = np.arange(len(groups)).repeat(self.sizes)
        self.members = sparse.csr_array((np.ones(len(order), np.float32), order, starts))
        # Studies of one size are sorted in one call: their numbers, and at most PANEL rows of each.
        self.batches = []
        for size in set(self.sizes[self.sizes > TINY_STUDY]):
            alike = np.flatnonzero(self.sizes == size)
            self.batches.append((alike, order[starts[alike, None] + _subsample(size, PANEL)]))

    def medians(self, values: np.ndarray) -> np.ndarray:
        """A row for each study."""
        medians = np.full((len(self.sizes), *values.shape[1:]), np.nan, values.dtype)
        for studies, rows in self.batches:
            medians[studies] = _median(np.moveaxis(values[rows], 1, -1), least=TINY_STUDY + 1)
        return medians

    def means(self, values: np.ndarray) -> np.ndarray:
        """Studies x features, without the gaps."""
        means = self.members @ values / self.sizes[:, None].astype(values.dtype)
        if not np.isnan(means).any():
            return means
        seen = ~np.isnan(values)
        return self.members @ np.where(seen, values, 0) / (self.members @ seen).clip(1)

    def usual(self, spreads: np.ndarray) -> np.ndarray:
        """The median spread in each sample's study. A small study's is no less than the table's."""
        least = np.where(self.sizes < FEW, _median(spreads), 0)
        return np.maximum(self.medians(spreads), least)[self.codes]

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Departures from the study means, and zero in the gaps."""
        return _zero_gaps(values - self.means(values)[self.codes])

    def loo_residuals(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Some rows' leave-one-out residuals from the regression on studies and covariates."""
        # O6: e_i / (1 - h_i). It is taken as zero for a sample that alone sets an effect.
        design = self.centred(self.covariates.astype(float))
        design /= np.linalg.norm(design, axis=0).clip(1e-300)
        solved = design[rows] @ np.linalg.pinv(design.T @ design, 1e-10, hermitian=True)
        leverage = 1 / self.sizes[self.codes[rows]] + np.vecdot(solved, design[rows])
        values = self.centred(values)
        residuals = values[rows] - solved @ (design.T @ values)
        return residuals / np.where(leverage < 1 - 1e-6, 1 - leverage, np.inf)[:, None]


# Missing-value codes


def are_nines(values: np.ndarray) -> np.ndarray:
    """-9, -99, 999, 999.9 and the like. 9 and 99 are too often real."""
    short = 10 ** np.ceil(np.log10(np.fmax(abs(values), 0.1), dtype=float)) - abs(values)
    nines = (short == 1) | (abs(short - 0.1) < 1e-3) | (abs(short - 0.01) < 1e-3)
    return nines & ((values <= -9) | (values >= 999))


def _coded_values(values: np.ndarray, groups: list[np.ndarray], repeats: bool = True) -> np.ndarray:
    """2 x cells that hold a code: a far extreme that is all nines or, with `repeats`, common."""
    cells = [np.empty((2, 0), int)]
    low, high = (end.reduce(values, axis=None, initial=0) for end in (np.fmin, np.fmax))
    if low > -9 and high <= LEAST_CODE:
        return cells[0]
    # A study in larger units would hide the others' codes, so studies are also searched alone.
    studies = [rows for rows in groups if FEW <= len(rows) < len(values)][:FEW]
    found = [_far_extremes(values, rows) for rows in (np.arange(len(values)), *studies)]
    extremes, counts = np.hstack(found)
    codes, which = np.unique(extremes, return_inverse=True)
    counts = np.bincount(which, counts, len(codes))
    # A number that repeats by chance is a small share of all the far extremes.
    common = (abs(codes) > LEAST_CODE) & (counts >= max(3, counts.sum() / 10))
    codes = codes[are_nines(codes) | (common & repeats)]
    if not len(codes):
        return cells[0]
    for block in row_chunks(values.shape[1], len(values)):
        part = values[:, block]
        hits = np.isin(part, codes)
        rest = np.where(hits, np.nan, part)
        # Among whole numbers that surround it, 999 is as likely as any other.
        surrounded = (part > np.fmin.reduce(rest)) & (part < np.fmax.reduce(rest))
        is_whole = ~(rest > np.floor(rest)).any(axis=0)
        rows, columns = np.nonzero(hits & ~(surrounded & is_whole))
        cells.append(np.array([rows, block.start + columns]))
    return np.hstack(cells)


def _far_extremes(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The features' least and greatest values that stand apart; in a second row, their counts."""
    least, greatest = np.full((2, values.shape[1]), np.nan, values.dtype)
    for chunk in row_chunks(len(rows), values.shape[1]):
        _widen(least, greatest, values[rows[chunk]])
    found = [np.empty((2, 0))]
    for ends in (least, greatest):
        nines = are_nines(ends)
        candidates = np.flatnonzero(nines | ((abs(ends) > LEAST_CODE) & (ends % 1 == 0)))
        for columns in feature_chunks(values, candidates):
            part, end = values[:, columns][rows], ends[columns]
            hits = part == end
            rest = np.where(hits, np.nan, part)
            low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
            gap = np.minimum(abs(end - low), abs(end - high))
            far = (gap > GAP * (high - low)) & (nines[columns] | (high > low))
            far |= (end < 0) & (low >= 0)
            found.append(np.array([end[far], hits[:, far].sum(axis=0)]))
    return np.hstack(found)


# Bad samples


def _bad_samples(values: np.ndarray, studies: _Studies) -> tuple[dict[int, str], np.ndarray]:
    """The reason for each bad sample, and the robust standard deviation of each sample's study."""
    panel = values[:, _subsample(values.shape[1], PANEL)] if values.shape[1] > PANEL else values
    profiles, codes = studies.medians(panel), studies.codes
    some = _subsample(len(panel), PANEL)
    scale = _median(abs(panel[some] - profiles[codes[some]]).T).astype(np.float32)
    # A feature that is mostly ties says nothing of a sample's distance.
    varied = scale > 0
    if varied.sum() < FEW // 2:
        return {}, np.where(studies.sizes[codes] > TINY_STUDY, 1.0, np.nan)
    if not varied.all():
        panel, profiles, scale = (each[..., varied] for each in (panel, profiles, scale))

    # O8: z = (x - the study's median) / (the feature's scale * the study's unit).
    z, distances = np.empty(panel.shape, np.float32), np.empty(len(panel), np.float32)
    for rows in row_chunks(*panel.shape):
        z[rows] = panel[rows] - profiles[codes[rows]]
        z[rows] /= scale
        distances[rows] = _median(abs(z[rows]), least=FEW // 2)
    units = studies.usual(distances) / GAUSSIAN_MAD
    units[units == 0] = np.nan
    z /= units[:, None]

    rescaled = distances > FAR * units
    if _median(abs(profiles[codes[_subsample(len(z), FEW)]] / scale).ravel()) > CLIP:
        # Values lie well away from zero, so their ratio to the study's profile is a unit.
        rescaled |= _are_multiples(panel, profiles, codes) & (distances > units)
    flat = _are_flat(panel)
    gross = flat | rescaled
    if gross.sum() > max(len(z) / 10, 2):
        gross[:] = False  # So many with one fault are a batch.

    bad = np.union1d(np.flatnonzero(gross), _unpredictable(z, panel, profiles, gross, studies))
    if len(bad):
        # A sample stays if the covariates explain half of its distance.
        residuals = np.where(np.isnan(z[bad]), np.nan, studies.loo_residuals(z, bad))
        bad = bad[flat[bad] | (_median(abs(residuals)) > _median(abs(z[bad])) / 2)]
    return {int(row): _reason(panel[row], rescaled[row]) for row in bad}, units


def _are_multiples(panel: np.ndarray, profiles: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Samples that are over twice, or under half, their study's profile."""
    ratios = _by_rows(panel, lambda rows: _median(panel[rows] / profiles[codes[rows]], least=FEW))
    shifts = abs(np.log(ratios.clip(0)))
    # Where the ratio varies much among the rest, as intakes of food do, it is biology.
    is_steady = FAR * _median(shifts) / GAUSSIAN_MAD < np.log(2)
    return is_steady & (shifts > np.log(2))


def _are_flat(panel: np.ndarray) -> np.ndarray:
    """Rows of one value, unless the table holds scores, which one person can give alike."""
    flat = ~(abs(panel[:, 0] - panel[:, -1]) > 0)
    rows = panel[flat]
    is_constant = np.fmax.reduce(rows, 1) == np.fmin.reduce(rows, 1)
    flat[flat] = is_constant & ((~np.isnan(rows)).sum(axis=1) >= FEW)
    if flat.any() and not ((panel > np.floor(panel)) | (panel > LEAST_CODE)).any():
        flat[:] = False
    return flat


def _unpredictable(
    z: np.ndarray, panel: np.ndarray, profiles: np.ndarray, gross: np.ndarray, studies: _Studies
) -> np.ndarray:
    """The samples whose error of prediction from other samples is far above their study's."""
    seen = ~np.isnan(z)
    counts = seen.sum(axis=1)
    usable = (counts >= FEW) & ~gross
    if not usable.any():
        return np.flatnonzero(usable)
    z = _zero_gaps(z.clip(-CLIP, CLIP))
    errors = np.where(usable, _squared_errors(z, seen, counts, usable) / counts, np.nan)
    usual = studies.usual(errors)

    limits = np.full(len(z), _ratio_limit(abs(np.log(errors / usual))))
    noisy = np.flatnonzero(errors > NOISY * usual)
    if not len(noisy):
        return noisy
    limits[noisy[_have_lost_pattern(panel, profiles, noisy, studies)]] = NOISY
    limits *= 1 + np.pi / 2 / studies.sizes[studies.codes]  # the variance of the study's median
    # A mean of few squares is large by chance: its chi-square quantile is a limit too.
    rows = np.flatnonzero(errors > limits * usual)
    chance = special.chdtri(counts[rows], ALARM / len(z)) / counts[rows]
    most = np.maximum(limits[rows], chance) * usual[rows]
    alone = [
        _is_alone(z if seen[row].all() else z[:, seen[row]], row, limit)
        for row, limit in zip(rows.tolist(), most, strict=True)
    ]
    return rows[np.array(alone, bool)]


def _squared_errors(
    z: np.ndarray, seen: np.ndarray, counts: np.ndarray, usable: np.ndarray
) -> np.ndarray:
    """Each sample's sum of squared residuals from ridge regression on some reference samples."""
    # The most distant tenth are no references, or two with one fault would predict each other.
    rows = np.flatnonzero(usable)
    nearest = np.argsort(np.einsum("ij,ij->i", z, z)[rows] / counts[rows])
    rows = np.sort(rows[nearest[: len(rows) - len(rows) // 10]])
    chosen = rows[_subsample(len(rows), min(REFERENCES, z.shape[1] // 3))]
    references = z[chosen]
    # O9: the prediction is z R' (R R' + lambda I)^-1 R. A reference is predicted without itself.
    inverse = _ridge_inverse(references @ references.T).astype(z.dtype)
    weights = z @ (references.T @ inverse)
    weights[chosen] = np.eye(len(chosen)) - inverse / inverse.diagonal()[:, None]

    def squares(rows: slice) -> np.ndarray:
        residuals = (z[rows] - weights[rows] @ references) * seen[rows]
        return np.einsum("ij,ij->i", residuals, residuals)

    return _by_rows(z, squares)


def _ridge_inverse(gram: np.ndarray) -> np.ndarray:
    """The references are noisy themselves, so lambda is a quarter of their mean sum of squares."""
    return np.linalg.inv(gram + (np.trace(gram) / len(gram) / 4 + 1e-9) * np.eye(len(gram)))


def _ratio_limit(log_ratios: np.ndarray) -> float:
    """The ratio to the usual error that no sample should reach, if errors are log-normal."""
    spread, n = _median(log_ratios) / GAUSSIAN_MAD, len(log_ratios)
    if_known, if_estimated = np.exp(spread * _t_limit(np.array([np.inf, MAD_EFFICIENCY * n]), n))
    return max(if_known, min(if_estimated, VERY_NOISY), NOISY)


def _have_lost_pattern(
    panel: np.ndarray, profiles: np.ndarray, rows: np.ndarray, studies: _Studies
) -> np.ndarray:
    """Which of some samples lack their study's pattern of high and low features, as if shuffled."""
    # The agreement of signs about the study's middle runs from -1 to 1. It is needed for these
    # rows, and for those that give their studies' medians.
    needed = np.concatenate([rows, *(batch.ravel() for _, batch in studies.batches)])
    codes, values = studies.codes[needed], panel[needed]
    middle, seen = _median(profiles)[:, None], ~np.isnan(values - profiles[codes])
    agrees = ((values > middle[codes]) == (profiles > middle)[codes]) & seen
    counts, agreement = seen.sum(axis=1), np.full(len(panel), np.nan)
    agreement[needed] = 2 * agrees.sum(axis=1) / counts - 1
    expected = studies.medians(agreement)[studies.codes[rows]]
    margin = _t_limit(np.inf, len(panel)) / np.sqrt(counts[: len(rows)])
    return (expected > 1 / 2) & (agreement[rows] < np.minimum(expected / 2, expected - margin))


def _is_alone(z: np.ndarray, row: int, limit: float) -> bool:
    """Whether the samples most like this one fail to predict it.

    The nearest is not used, as it may share the fault. Two near neighbours make a subtype.
    """
    products, squares = z @ z[row], np.einsum("ij,ij->i", z, z)
    distances = squares - 2 * products + squares[row]
    distances[row] = np.inf
    nearest, second = np.argpartition(distances, 1)[:2]
    likeness = np.nan_to_num(products**2 / squares)
    likeness[[row, nearest]] = -1
    chosen = np.argsort(-likeness)[: min(REFERENCES, z.shape[1] // 3, len(z) - 2)]
    errors = z[row] - products[chosen] @ _ridge_inverse(z[chosen] @ z[chosen].T) @ z[chosen]
    return distances[second] > squares[row] / 2 and np.mean(errors**2) > limit


def _reason(sample: np.ndarray, rescaled: bool) -> str:
    sample = sample[~np.isnan(sample)]
    if sample.min() == sample.max():
        return "its values are all the same"
    if (sample == 0).mean() > 0.5:
        return "most of its values are zero"
    return "its values are on another scale" if rescaled else "it is unlike every other sample"


# Stray values and wild covariates


def _stray_values(values: np.ndarray, studies: _Studies, units: np.ndarray) -> np.ndarray:
    """2 x cells with a far value that neither a subtype nor the covariates explain.

    Samples whose unit is NaN are left out.
    """
    weights = np.nan_to_num(1 / units, posinf=0).astype(values.dtype)[:, None]
    found, suspects = [np.empty((2, 0), int)], _suspect_features(values, studies, weights)
    if not len(suspects):
        return found[0]

    def with_medians(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        part = np.where(weights > 0, values[:, columns], np.nan)
        return part, studies.medians(part)[studies.codes]

    usual = _usual_range(values)
    for chunk in feature_chunks(values, suspects):
        rows, at = _far_values(*with_medians(chunk), weights, studies.codes, values.size, usual)
        found.append(np.array([rows, chunk[at]]))
    cells = np.hstack(found)
    if not cells.size:
        return cells
    rows, columns = cells = cells[:, ~_are_recurrent(cells[0], cells[1], len(values))]
    unexplained = np.zeros(len(rows), bool)
    for chunk in feature_chunks(values, np.unique(columns)):
        here, residuals = np.isin(columns, chunk), np.subtract(*with_medians(chunk))
        samples, i = np.unique(rows[here], return_inverse=True)
        j = np.searchsorted(chunk, columns[here])
        left = studies.loo_residuals(residuals, samples)[i, j]
        unexplained[here] = abs(left) > abs(residuals[rows[here], j]) / 2
    return cells[:, unexplained]


def _suspect_features(values: np.ndarray, studies: _Studies, weights: np.ndarray) -> np.ndarray:
    """The features that may have a far value, from moments alone. Only these are then sorted.

    Far values inflate the standard deviation, but one of them still lies 5 deviations out, or has a
    third of the sum of squares, or else they make the feature lopsided.
    """
    n_used = int(np.count_nonzero(weights))
    if not n_used:
        return np.empty(0, int)
    least, greatest, squares = np.zeros((3, values.shape[1]))
    for block in row_chunks(values.shape[1], min(len(values), TALL)):
        part = values[:, block]
        if n_used < len(values):
            part = np.where(weights > 0, part, np.nan)
        means = studies.means(part)
        for rows in row_chunks(*part.shape):
            residuals = _zero_gaps(part[rows] - means[studies.codes[rows]])
            residuals *= weights[rows]
            _widen(least[block], greatest[block], residuals)
            squares[block] += np.einsum("ij,ij->j", residuals, residuals)
    reach = np.maximum(greatest, -least)
    # Among many thousands of samples, a Gaussian feature reaches 5 deviations too.
    deviations = max(5, float(_t_limit(np.inf, n_used)))
    is_far = reach**2 > squares * min(deviations**2 / n_used, 1 / 3)
    # The margin of a fifth allows for the mean's shift towards the far values.
    return np.flatnonzero(is_far | (reach > 0.8 * GAP * np.minimum(greatest, -least)))


def _far_values(
    values: np.ndarray,
    medians: np.ndarray,
    weights: np.ndarray,
    study: np.ndarray,
    n_tests: int,
    usual: tuple[float, float] = (0, 0),
) -> Cells:
    """Values beyond a gap, and too far for a t distribution or a log-normal tail.

    Within the `usual` range, only a lone and very far value counts.
    """
    residuals = (values - medians) * weights
    far = _beyond_gap(residuals)
    some = np.flatnonzero(far.any(axis=0))
    far, residuals, values, medians = (each[:, some] for each in (far, residuals, values, medians))

    # O7: |r| > max(FAR, the Bonferroni quantile of t) * the other residuals' standard deviation.
    rest = ~far & ~np.isnan(residuals)
    df = rest.sum(axis=0) - len(np.unique(study[rest.any(axis=1)]))
    squares = np.where(rest, residuals, 0) ** 2
    deviations = abs(residuals) / np.sqrt(squares.sum(axis=0) / df)
    # Zero is the floor of counts and intensities.
    far &= (deviations > np.maximum(_t_limit(df, n_tests), FAR)) & (values != 0)
    # A gene that is on in a few samples, as XIST may be, takes a value that other genes have.
    alone = (far.sum(axis=0) == 1) & (deviations > VERY_FAR)
    far &= alone | (values < usual[0]) | (values > usual[1])

    for j in np.flatnonzero(far.any(axis=0)):
        rows, others = np.flatnonzero(far[:, j]), rest[:, j]
        # A feature may be noisier in one study than in the rest.
        variances = np.bincount(study, squares[:, j]) / np.bincount(study, others)
        is_far_in_study = residuals[rows, j] ** 2 > FAR**2 * variances[study[rows]]
        ratios = values[:, j] / medians[:, j] if (medians[others, j] > 0).all() else values[:, j]
        far[rows, j] = is_far_in_study & ~_in_lognormal_tail(ratios[rows], ratios[others], n_tests)
    rows, columns = np.nonzero(far)
    return rows, some[columns]


def _beyond_gap(residuals: np.ndarray) -> np.ndarray:
    """In each tail of each feature, the values that a wide gap parts from the rest."""
    counts, features = (~np.isnan(residuals)).sum(axis=0), np.arange(residuals.shape[1])
    # More than a tenth of the values are a second mode, however far.
    most = np.maximum(counts // 10, np.where(counts >= FEW, 2, 1))
    depth = min(most.max() + 1, len(residuals))
    ordered, steps = np.sort(residuals, axis=0), np.arange(depth)[:, None]
    tails = -ordered[:depth], ordered[(counts - 1 - steps).clip(0), features]  # outermost first
    # The range of the bulk, which for a Gaussian is about 2.6 deviations.
    width = sum(tail[most.clip(max=depth - 1), features] for tail in tails)
    rank = steps[1:]
    gap = np.where(rank <= np.maximum(counts // 100, 2), GAP, MODE_GAP)
    far = np.zeros(residuals.shape, bool)
    for sign, tail in zip((-1, 1), tails, strict=True):
        apart = (tail[:-1] > np.maximum(gap * tail[1:], 2 * width)) & (rank <= most) & (width > 0)
        far |= sign * residuals >= np.where(apart, tail[:-1], np.inf).min(axis=0, initial=np.inf)
    return far


def _in_lognormal_tail(values: np.ndarray, others: np.ndarray, n_tests: int) -> np.ndarray:
    """Whether large values could come from the same log-normal as the other positive ones."""
    is_centred = others.min() < 0
    if is_centred:
        # A skewed variable that has been centred starts just below its least value.
        origin = others.min() - (np.median(others) - others.min()) / 10
        values, others = values - origin, others - origin
    positive = others[others > 0].astype(float)
    logs, n_levels = np.log(positive), len(np.unique(positive))
    if n_levels < 3:
        return values > 0
    # The log-likelihood ratio of the best normal to the best log-normal.
    normal_over_lognormal = len(logs) * (logs.mean() + np.log(logs.std() / positive.std()))
    # A positive variable is taken as log-normal unless that is refuted. A centred one must show it.
    most, df = (0, np.inf) if is_centred else (-np.log(ALARM), n_levels - 1)
    limit = logs.mean() + _t_limit(df, n_tests) * logs.std(ddof=1)
    return (values > others.max()) & (np.log(values) < limit) & (normal_over_lognormal < most)


def _are_recurrent(rows: np.ndarray, columns: np.ndarray, n_samples: int) -> np.ndarray:
    """Whether far values gather in the same samples, as a subtype's markers do.

    Errors fall at random, so the other far values of a sample, or of all a feature's far samples,
    have a Poisson count.
    """
    counts = np.bincount(rows, minlength=n_samples)
    # Clipped, so that a subtype's markers do not raise the rate that they are judged by.
    rate = counts.clip(max=2 * np.median(counts) + 2).mean()
    others = counts[rows] - 1
    together = special.gammainc(np.bincount(columns, others), np.bincount(columns) * rate)
    return np.minimum(special.gammainc(others, rate), together[columns]) < RECURRENT


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    """The central 98% of about 10,000 values, widened by a quarter on each side."""
    some = values[np.ix_(*(_subsample(length, 96) for length in values.shape))].ravel()
    low, high = np.quantile(np.nan_to_num(some, nan=np.fmin.reduce(some)), [0.01, 0.99])
    return low - (high - low) / 4, high + (high - low) / 4


def _wild_covariates(covariates: np.ndarray) -> Cells:
    """Codes and far values in the numeric covariates."""
    numeric = np.flatnonzero(((covariates != 0) & (covariates != 1)).any(axis=0))
    if not len(numeric):
        return numeric, numeric
    values = covariates[:, numeric].astype(float)
    wild = np.zeros(values.shape, bool)
    wild[tuple(_coded_values(values, [], repeats=False))] = True
    values[wild] = np.nan
    medians = np.broadcast_to(_median(values.T), values.shape)
    distances = abs(values - medians)
    if (distances > FAR * _median(distances.T)).any():
        wild[_far_values(values, medians, np.ones(1), np.zeros(len(wild), int), wild.size)] = True
    rows, columns = np.nonzero(wild)
    return rows, numeric[columns]


# Array helpers


def feature_chunks(values: np.ndarray, columns: np.ndarray) -> Iterator[np.ndarray]:
    """`row_chunks` for some of a table's columns."""
    return (columns[chunk] for chunk in row_chunks(len(columns), len(values)))


def _by_rows(table: np.ndarray, statistic: Callable[[slice], np.ndarray]) -> np.ndarray:
    """A number for each row, computed in chunks that stay in the processor's cache."""
    return np.concatenate([statistic(rows) for rows in row_chunks(*table.shape)])


def _widen(least: np.ndarray, greatest: np.ndarray, rows: np.ndarray) -> None:
    """Extend each feature's range, in place, to hold some more rows."""
    # NumPy pays for each row of a reduction, so short rows are first laid side by side.
    abreast = gcd(len(rows), 64) if rows.shape[1] < PANEL else 1
    rows = rows.reshape(len(rows) // abreast, -1)
    for end, bounds in ((np.fmin, least), (np.fmax, greatest)):
        end(bounds, end.reduce(end.reduce(rows).reshape(abreast, -1)), out=bounds)


def _zero_gaps(values: np.ndarray) -> np.ndarray:
    values[np.isnan(values)] = 0
    return values


def _subsample(length: int, most: int) -> np.ndarray:
    """Scattered positions. Steps of the golden ratio do not alias with any period in a table."""
    if length <= most:
        return np.arange(length)
    return np.unique((np.arange(most) * 0.6180339887 % 1 * length).astype(int))


def _median(values: np.ndarray, least: int = 1) -> np.ndarray:
    """`np.nanmedian` along the last axis by one sort. It is NaN for under `least` values."""
    ordered = np.array(values, order="C")
    ordered.sort()
    size = ordered.shape[-1]
    if size >= least and not np.isnan(ordered[..., -1]).any():
        return (ordered[..., (size - 1) // 2] + ordered[..., size // 2]) / 2
    count = (~np.isnan(ordered)).sum(axis=-1, keepdims=True)
    low, high = (np.take_along_axis(ordered, at // 2, -1) for at in (count - 1, count))
    return np.where(count >= least, (low + high) / 2, np.nan)[..., 0]


def _t_limit(df: np.ndarray | float, n_tests: int) -> np.ndarray:
    """The two-sided quantile of Student's t at ALARM, with Bonferroni's correction."""
    return -special.stdtrit(df, ALARM / 2 / n_tests)

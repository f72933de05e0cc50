"""The screen before a fit: stray values, bad samples and wild covariates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from factorloom.studies.engine.data import TINY_STUDY

ALARM = 1e-3  # each test's chance of a false alarm anywhere in a Gaussian table
FAR = 10  # deviations: real tails are heavier than Gaussian, so nothing nearer is stray
VERY_FAR = 50  # deviations: a lone value this far out would decide its feature's fit
GAP = 3  # times as far out as the next value, which leaves a gap as wide as all the rest
MODE_GAP = 20  # the same for several values together, which may be a gene's second mode
RECURRENT = 0.01  # the share of true slips given up, for falling in one sample as markers do
FEW = 10  # fewer samples or features than this give no steady spread
PANEL = 256  # features that judge a sample: enough to know its variance to a tenth
REFERENCES = 24  # samples that predict another: more than most tables have strong factors
CLIP = 4  # deviations: past this, a few features would decide a whole sample's fate
NOISY, HOPELESS = (
    2.0,
    9.0,
)  # times the usual residual variance: the least and, in few samples, enough
QUARTILE = 0.6745  # a Gaussian's median absolute deviation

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
        design = _Design(list(groups), covariates)
        wild = _wild_covariates(covariates)
        if censored is not None:
            values = values.astype(np.float32)
            values[censored] = np.nan
        coded = _coded(values, design.groups)
        if coded.size:
            values = values.astype(np.float32, copy=censored is None)
            values[tuple(coded)] = np.nan
        bad, units = _bad_samples(values, design)
        units[list(bad)] = np.nan
        rows, columns = np.hstack([coded, _slips(values, design, units)])
    order = np.lexsort((columns, rows))
    order = order[~np.isin(rows[order], list(bad))] if bad else order
    return Outliers((rows[order], columns[order]), bad, wild)


class _Design:
    """Statistics within studies. A study of one or two samples has no middle, and gives NaN."""

    def __init__(self, groups: list[np.ndarray], covariates: np.ndarray) -> None:
        self.groups, self.covariates = groups, covariates
        self.sizes = np.array([len(rows) for rows in groups])
        order, starts = np.concatenate(groups), np.append(0, self.sizes.cumsum())
        self.study = np.empty_like(order)
        self.study[order] = np.arange(len(groups)).repeat(self.sizes)
        self.members = sparse.csr_array((np.ones(len(order), np.float32), order, starts))
        # Studies of one size are sorted together.
        self.batches = [
            (
                alike := np.flatnonzero(self.sizes == size),
                order[starts[alike, None] + np.arange(size)],
            )
            for size in set(self.sizes[self.sizes > TINY_STUDY])
        ]

    def medians(self, values: np.ndarray) -> np.ndarray:
        medians = np.full((len(self.sizes), *values.shape[1:]), np.nan, values.dtype)
        for studies, rows in self.batches:
            some = values[rows[:, _some(rows.shape[1], PANEL)]]
            medians[studies] = _median(np.moveaxis(some, 1, -1), least=TINY_STUDY + 1)
        return medians[self.study]

    def levels(self, spreads: np.ndarray) -> np.ndarray:
        """The usual spread in each sample's study. A small study's may be low by chance."""
        own = self.medians(spreads)
        return np.maximum(own, _median(spreads) * (self.sizes[self.study] < FEW))

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Departures from the study means, and zero in the gaps."""
        means = self.members @ values / self.sizes[:, None].astype(values.dtype)
        if np.isnan(means).any():
            seen = ~np.isnan(values)
            values = np.where(seen, values, 0)
            means = self.members @ values / (self.members @ seen).clip(1)
            return (values - means[self.study]) * seen
        expanded = means[self.study]
        return np.subtract(values, expanded, out=expanded)

    def held_out(self, values: np.ndarray) -> np.ndarray:
        """Errors of regression on the other samples; zero for one that alone sets an effect."""
        columns = self.centred(self.covariates.astype(float))
        columns /= np.linalg.norm(columns, axis=0).clip(1e-300)
        solved = columns @ np.linalg.pinv(columns.T @ columns, 1e-10, hermitian=True)
        free = 1 - 1 / self.sizes[self.study] - np.einsum("ij,ij->i", solved, columns)
        values = self.centred(values)
        return (values - solved @ (columns.T @ values)) / np.where(free > 1e-6, free, np.inf)[
            :, None
        ]


def _some(length: int, most: int) -> np.ndarray:
    """Scattered positions. Steps of the golden ratio keep time with no pattern in the table."""
    if length <= most:
        return np.arange(length)
    return np.unique((np.arange(most) * 0.6180339887 % 1 * length).astype(int))


def _median(values: np.ndarray, least: int = 1) -> np.ndarray:
    """Along the last axis, without the gaps. Many times as fast as `np.nanmedian`."""
    ordered = np.array(values, order="C")
    ordered.sort()
    size = ordered.shape[-1]
    if size >= least and not np.isnan(ordered[..., -1]).any():
        return (ordered[..., (size - 1) // 2] + ordered[..., size // 2]) / 2
    count = (ordered == ordered).sum(axis=-1, keepdims=True)
    low, high = (np.take_along_axis(ordered, at // 2, -1) for at in (count - 1, count))
    return np.where(count >= least, (low + high) / 2, np.nan)[..., 0]


def feature_chunks(values: np.ndarray, columns: np.ndarray) -> Iterator[np.ndarray]:
    size = max(500_000 // len(values), 16)
    return (columns[start : start + size] for start in range(0, len(columns), size))


def _t_limit(freedom: np.ndarray | float, n_tests: int) -> np.ndarray:
    return -special.stdtrit(freedom, ALARM / 2 / n_tests)


def are_nines(values: np.ndarray) -> np.ndarray:
    """-9, -99, 999, 999.9 and the like. 9 and 99 are too often real."""
    short = 10 ** np.ceil(np.log10(np.fmax(abs(values), 0.1), dtype=float)) - abs(values)
    nines = (short == 1) | (abs(short - 0.1) < 1e-3) | (abs(short - 0.01) < 1e-3)
    return nines & ((values <= -9) | (values >= 999))


def _coded(values: np.ndarray, groups: list[np.ndarray], repeats: bool = True) -> np.ndarray:
    """Rows above columns of codes: far extremes that are nines or, with `repeats`, common."""
    low, high = (end.reduce(values, axis=None, initial=0) for end in (np.fmin, np.fmax))
    cells = [np.empty((2, 0), int)]
    if low > -9 and high <= 100:
        return cells[0]
    # A study in larger units would hide the others' codes.
    studies = [own for own in groups if FEW <= len(own) < len(values)]
    found = [_far_extremes(values)] + [_far_extremes(values[own]) for own in studies[:FEW]]
    far, counts = np.hstack(found)
    codes, which = np.unique(far, return_inverse=True)
    counts = np.bincount(which, counts, len(codes))
    # Floors and ceilings repeat too, but lie within 100; chance repeats are a small share.
    common = (abs(codes) > 100) & (counts >= max(3, counts.sum() / 10))
    codes = codes[are_nines(codes) | (common & repeats)]
    for chunk in feature_chunks(values, np.arange(values.shape[1] if len(codes) else 0)):
        part = values[:, chunk[0] : chunk[-1] + 1]
        hits = np.isin(part, codes)
        rest = np.where(hits, np.nan, part)
        # Among whole numbers that surround it, 999 is as likely as any other.
        plausible = (part > np.fmin.reduce(rest)) & (part < np.fmax.reduce(rest))
        at, of = np.nonzero(hits & ~(plausible & ~(rest > np.floor(rest)).any(axis=0)))
        cells.append(np.array([at, chunk[of]]))
    return np.hstack(cells)


def _far_extremes(values: np.ndarray) -> np.ndarray:
    """The features' least and greatest values that stand apart, above how often each occurs."""
    found = [np.empty((2, 0))]
    for ends in (np.fmin.reduce(values), np.fmax.reduce(values)):
        nines = are_nines(ends)
        for chunk in feature_chunks(
            values, np.flatnonzero(nines | ((abs(ends) > 100) & (ends % 1 == 0)))
        ):
            part, end = values[:, chunk], ends[chunk]
            hits = part == end
            rest = np.where(hits, np.nan, part)
            low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
            gap = np.minimum(abs(end - low), abs(end - high))
            far = (gap > GAP * (high - low)) & (nines[chunk] | (high > low))
            far |= (end < 0) & (low >= 0)
            found.append(np.array([end[far], hits[:, far].sum(axis=0)]))
    return np.hstack(found)


def _slips(values: np.ndarray, design: _Design, units: np.ndarray) -> np.ndarray:
    """Rows above columns of the far values that neither the design nor a subtype explains."""
    used = np.flatnonzero(units > 0)
    found = [np.empty((2, 0), int)]
    weights = np.nan_to_num(1 / units, posinf=0).astype(values.dtype)[:, None]
    for chunk in feature_chunks(values, np.arange(values.shape[1] if len(used) else 0)):
        part = values[:, chunk[0] : chunk[-1] + 1]
        if len(used) < len(values):
            part = np.where(weights > 0, part, np.nan)
        residuals = design.centred(part)
        residuals *= weights
        up, down = residuals.max(axis=0), -residuals.min(axis=0)
        # Only a feature that is lopsided, or has a value at 5 deviations, is worth sorting.
        reach, squares = np.maximum(up, down), np.einsum("ij,ij->j", residuals, residuals)
        suspect = reach > 0.8 * GAP * np.minimum(up, down)
        suspect |= reach**2 > squares * min(25 / len(used), 1 / 3)
        if suspect.any():
            part = part[:, suspect]
            medians = design.medians(part)
            rows, columns = _far_values(
                part, medians, weights, design.study, values.size, _usual_range(values)
            )
            found.append(np.array([rows, chunk[suspect][columns]]))
    cells = np.hstack(found)
    if not cells.size:
        return cells
    cells = cells[:, ~_recurrent(cells[0], cells[1], len(values))]
    kept = np.zeros(cells.shape[1], bool)
    for chunk in feature_chunks(values, np.unique(cells[1])):
        here = np.isin(cells[1], chunk)
        at = cells[0, here], np.searchsorted(chunk, cells[1, here])
        part = np.where(weights > 0, values[:, chunk], np.nan)
        residuals = part - design.medians(part)
        kept[here] = abs(design.held_out(residuals)[at]) > abs(residuals[at]) / 2
    return cells[:, kept]


def _recurrent(rows: np.ndarray, columns: np.ndarray, n_samples: int) -> np.ndarray:
    """Whether a far value's sample, or its feature's far samples together, are far too often."""
    counts = np.bincount(rows, minlength=n_samples)
    # Clipped, so that a subtype's markers do not raise the rate that they are judged by.
    rate = counts.clip(max=2 * np.median(counts) + 2).mean()
    others = counts[rows] - 1
    together = special.gammainc(np.bincount(columns, others), np.bincount(columns) * rate)
    return np.minimum(special.gammainc(others, rate), together[columns]) < RECURRENT


def _far_values(
    values: np.ndarray,
    medians: np.ndarray,
    weights: np.ndarray,
    study: np.ndarray,
    n_tests: int,
    usual: tuple[float, float] = (0, 0),
) -> Cells:
    """Values beyond a gap, and too far for a t distribution or a log-normal tail."""
    residuals = (values - medians) * weights
    count = (residuals == residuals).sum(axis=0)
    most = np.maximum(count // 10, 1 + (count >= FEW))  # more than a tenth is a mode, however far
    rank = np.arange(1, min(most.max() + 1, len(values)))[:, None]
    rising, features = np.sort(residuals, axis=0), np.arange(len(count))
    steps = np.arange(len(rank) + 1)[:, None]
    tails = -rising[: len(steps)], rising[(count - 1 - steps).clip(0), features]
    # A Gaussian's outer tenths are over two deviations apart.
    width = sum(tail[most.clip(max=len(rank)), features] for tail in tails)
    gap = np.where(rank <= np.maximum(count // 100, 2), GAP, MODE_GAP)
    far = np.zeros(residuals.shape, bool)
    for sign, tail in zip((-1, 1), tails, strict=True):
        apart = (tail[:-1] > np.maximum(gap * tail[1:], 2 * width)) & (rank <= most) & (width > 0)
        far |= sign * residuals >= np.where(apart, tail[:-1], np.inf).min(axis=0, initial=np.inf)
    some = np.flatnonzero(far.any(axis=0))
    far, residuals, values, medians = (a[:, some] for a in (far, residuals, values, medians))
    rest = ~far & (residuals == residuals)
    freedom = rest.sum(axis=0) - len(np.unique(study[rest.any(axis=1)]))
    limit = np.maximum(_t_limit(freedom, n_tests), FAR)
    spread = np.sqrt((np.where(rest, residuals, 0) ** 2).sum(axis=0) / freedom)
    # Zero is the floor of counts and intensities.
    far &= (abs(residuals) > limit * spread) & (values != 0)
    # A gene that is on in a few samples, as XIST may be, takes a value that other genes have.
    alone = (far.sum(axis=0) == 1) & (abs(residuals) > VERY_FAR * spread)
    far &= alone | (values < usual[0]) | (values > usual[1])
    for column in np.flatnonzero(far.any(axis=0)):
        rows, others = np.flatnonzero(far[:, column]), rest[:, column]
        value, residual = values[:, column], residuals[:, column]
        # A feature may be noisier in one study than in the rest.
        squares = np.bincount(study, np.where(others, residual, 0) ** 2) / np.bincount(
            study, others
        )
        ratios = value / medians[:, column] if (medians[others, column] > 0).all() else value
        far[rows, column] = (residual[rows] ** 2 > FAR**2 * squares[study[rows]]) & ~_in_tail(
            ratios[rows], ratios[others], n_tests
        )
    rows, columns = np.nonzero(far)
    return rows, some[columns]


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    """That of a scatter of the values, less its ends, and a quarter as much again on each side."""
    some = values[np.ix_(*(_some(length, 4 * REFERENCES) for length in values.shape))].ravel()
    low, high = np.quantile(np.nan_to_num(some, nan=np.fmin.reduce(some)), [0.01, 0.99])
    return low - (high - low) / 4, high + (high - low) / 4


def _in_tail(values: np.ndarray, others: np.ndarray, n_tests: int) -> np.ndarray:
    """Whether large values could come from the same log-normal as the other positive ones."""
    centred = others.min() < 0
    if centred:
        # A skewed variable that has been centred starts just below its least value.
        origin = others.min() - (np.median(others) - others.min()) / FEW
        values, others = values - origin, others - origin
    positive = others[others > 0].astype(float)
    logs, n_levels = np.log(positive), len(np.unique(positive))
    if n_levels < 3:
        return values > 0
    log_odds_of_normal = len(logs) * (logs.mean() + np.log(logs.std() / positive.std()))
    # Only a positive variable has the benefit of the doubt about its shape and spread.
    odds_needed, freedom = (0, np.inf) if centred else (-np.log(ALARM), n_levels - 1)
    limit = logs.mean() + _t_limit(freedom, n_tests) * logs.std(ddof=1)
    return (values > others.max()) & (np.log(values) < limit) & (log_odds_of_normal < odds_needed)


def _wild_covariates(covariates: np.ndarray) -> Cells:
    numeric = np.flatnonzero(((covariates != 0) & (covariates != 1)).any(axis=0))
    if not len(numeric):
        return numeric, numeric
    values = covariates[:, numeric].astype(float)
    wild = np.zeros(values.shape, bool)
    wild[tuple(_coded(values, [], repeats=False))] = True
    values[wild] = np.nan
    medians = np.broadcast_to(_median(values.T), values.shape)
    distances = abs(values - medians)
    if (distances > FAR * _median(distances.T)).any():
        wild[_far_values(values, medians, np.ones(1), np.zeros(len(wild), int), wild.size)] = True
    rows, columns = np.nonzero(wild)
    return rows, numeric[columns]


def _bad_samples(values: np.ndarray, design: _Design) -> tuple[dict[int, str], np.ndarray]:
    """The reason for each bad sample, and the unit of each sample's study."""
    panel = values[:, _some(values.shape[1], PANEL)] if values.shape[1] > PANEL else values
    profiles = design.medians(panel)
    z = (panel - profiles).astype(np.float32)
    scale = _median(abs(z[_some(len(z), PANEL)]).T)
    # A feature that is mostly ties says nothing of a sample's distance.
    varied = scale > 0
    if varied.sum() < FEW // 2:
        return {}, np.where(design.sizes[design.study] > TINY_STUDY, 1.0, np.nan)
    if not varied.all():
        panel, profiles, z, scale = (a[..., varied] for a in (panel, profiles, z, scale))
    z /= scale
    typical = _median(abs(z), least=FEW // 2)
    units = design.levels(typical) / QUARTILE
    units[units == 0] = np.nan
    rescaled = typical > FAR * units
    if _median(abs(profiles[_some(len(z), FEW)] / scale).ravel()) > CLIP:
        # Values lie well away from zero, so their ratio to the study's profile is a unit.
        shift = abs(np.log(_median(panel / profiles, least=FEW).clip(0)))
        # Where that ratio varies much among the rest, as intakes of food do, it is biology.
        if FAR * _median(shift) / QUARTILE < np.log(NOISY):
            rescaled |= (shift > np.log(NOISY)) & (typical > units)
    z /= units[:, None]
    flat = _flat(panel)
    gross = flat | rescaled
    # So many with one fault are a batch.
    gross &= gross.sum() <= max(len(z) / 10, 2)

    rows = np.union1d(np.flatnonzero(gross), _unpredictable(z, panel, profiles, gross, design))
    if len(rows):
        errors = np.where(np.isnan(z[rows]), np.nan, design.held_out(z)[rows])
        rows = rows[flat[rows] | (_median(abs(errors)) > _median(abs(z[rows])) / 2)]
    return {int(row): _reason(panel[row], rescaled[row]) for row in rows}, units


def _flat(panel: np.ndarray) -> np.ndarray:
    """Rows of one value. Whole numbers may be scores, which one person can give alike."""
    flat = ~(abs(panel[:, 0] - panel[:, -1]) > 0)
    some = panel[flat]
    flat[flat] = (np.fmax.reduce(some, 1) == np.fmin.reduce(some, 1)) & (
        (some == some).sum(axis=1) >= FEW
    )
    return flat & (flat.any() and ((panel > np.floor(panel)) | (panel > 100)).any())


def _ratio_limit(distances: np.ndarray) -> float:
    """The ratio to the usual that no sample should reach, given the sizes of all the log ratios."""
    spread = _median(distances) / QUARTILE
    # The median deviation is 37% efficient, so few samples leave it in doubt.
    freedom = np.array([np.inf, 0.37 * len(distances)])
    sure, doubtful = np.exp(spread * _t_limit(freedom, len(distances)))
    return max(sure, min(doubtful, HOPELESS), NOISY)


def _unpredictable(
    z: np.ndarray, panel: np.ndarray, profiles: np.ndarray, gross: np.ndarray, design: _Design
) -> np.ndarray:
    """The samples whose held-out residual is far above their study's."""
    seen = z == z
    count, z = seen.sum(axis=1), z.clip(-CLIP, CLIP)
    z[~seen] = 0
    usable = (count >= FEW) & ~gross
    if not usable.any():
        return np.flatnonzero(usable)
    # The most distant tenth are no references, or two with one fault would predict each other.
    rows = np.flatnonzero(usable)
    nearest = np.argsort(np.einsum("ij,ij->i", z, z)[rows] / count[rows])
    errors = _errors(z, np.sort(rows[nearest[: len(rows) - len(rows) // 10]]))
    errors *= seen
    variance = np.where(usable, np.einsum("ij,ij->i", errors, errors) / count, np.nan)
    usual = design.levels(variance)
    limit = np.full(len(z), _ratio_limit(abs(np.log(variance / usual))))
    if (variance > NOISY * usual).any():
        # Less is asked of a sample that has also lost its study's pattern of high and low features.
        middle = _median(profiles[[rows[0] for rows in design.groups]])[design.study, None]
        agreement = 2 * (((panel > middle) == (profiles > middle)) & seen).sum(axis=1) / count - 1
        expected = design.medians(agreement)
        doubt = _t_limit(np.inf, len(z)) / np.sqrt(count)
        limit[(expected > 1 / 2) & (agreement < np.minimum(expected / 2, expected - doubt))] = NOISY
    limit *= 1 + np.pi / 2 / design.sizes[design.study]  # the variance of the study's median
    rows = np.flatnonzero(variance > limit * usual)
    limit = np.maximum(limit[rows], special.chdtri(count[rows], ALARM / len(z)) / count[rows])
    bounds = zip(rows.tolist(), limit * usual[rows], strict=True)
    return np.array([row for row, most in bounds if _is_alone(z[:, seen[row]], row, most)], int)


def _ridged(gram: np.ndarray) -> np.ndarray:
    """A reference has noise of its own, so its weight is held back."""
    return np.linalg.inv(gram + (np.trace(gram) / len(gram) / 4 + 1e-9) * np.eye(len(gram)))


def _errors(z: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Each sample's residuals from ridge regression on some of the others."""
    chosen = usable[_some(len(usable), min(REFERENCES, z.shape[1] // 3))]
    cross = z @ z[chosen].T
    inverse = _ridged(cross[chosen]).astype(z.dtype)
    weights = cross @ inverse
    # A reference is predicted without itself.
    weights[chosen] = np.eye(len(chosen)) - inverse / inverse.diagonal()[:, None]
    errors = weights @ z[chosen]
    return np.subtract(z, errors, out=errors)


def _is_alone(z: np.ndarray, row: int, limit: float) -> bool:
    """Whether the samples most like this one fail to explain it. The likest may share its fault."""
    products, squares = z @ z[row], np.einsum("ij,ij->i", z, z)
    distances = squares - 2 * products + squares[row]
    distances[row] = np.inf
    twin, second = np.argpartition(distances, 1)[:2]
    likeness = np.nan_to_num(products**2 / squares)
    likeness[[row, twin]] = -1
    chosen = np.argsort(-likeness)[: min(REFERENCES, z.shape[1] // 3, len(z) - 2)]
    errors = z[row] - products[chosen] @ _ridged(z[chosen] @ z[chosen].T) @ z[chosen]
    return distances[second] > squares[row] / 2 and np.mean(errors**2) > limit


def _reason(sample: np.ndarray, rescaled: bool) -> str:
    sample = sample[sample == sample]
    if sample.min() == sample.max():
        return "its values are all the same"
    if (sample == 0).mean() > 0.5:
        return "most of its values are zero"
    return "its values are on another scale" if rescaled else "it is unlike every other sample"

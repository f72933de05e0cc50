"""New loading columns, from the leading singular vectors of what a model leaves unexplained.

The start of a fit is this, applied to the model with no factors. The constants here only choose
which columns are proposed. EM then fits them, and drops those of negative evidence.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import eigh

from factorloom.studies.engine.data import Data
from factorloom.studies.engine.e_step import FactorPosterior
from factorloom.studies.engine.least_squares import subtract_product
from factorloom.studies.engine.state import SHARED, Columns, State

# Among fewer features, the noise and the other factors hide a new one until it is fitted with them.
FEW_FEATURES = 100
# Up to this many rows, or features, exact singular vectors cost no more than randomised ones.
EXACT_SIDE = 300
# A direction is a study's own if the others show under half its size, a quarter of its variance.
SPECIFIC_SHARE = 0.25
# The spectrum has no gap where an eigenvalue is at least this share of the one before.
NO_GAP = 0.75


def propose(
    data: Data, state: State, least: np.ndarray, most: np.ndarray, rng: np.random.Generator
) -> State:
    """Add the columns that the residuals show: at least `least` and at most `most`.

    Both bounds count the new shared columns, then each study's.
    """
    residuals = _Residuals.of(data, state)
    values, size = residuals.values, data.free_sizes.sum()
    new = []

    # Shared columns, from all studies together.
    n_shared, allowed, faint = 0, most[1:], values[:0]
    if most[0]:
        scores, faint, taken = _pooled_scores(data, residuals, most, rng)
        n_shared = len(scores)
        new.append(residuals.take_out(scores, SHARED))
        # A small assay's own factors lie below the noise of a large one.
        for view in range(data.views.count) if data.views.count > 1 else ():
            scores = _view_scores(residuals, data.views.codes == view, most[0] - n_shared, rng)
            n_shared += len(scores)
            new.append(residuals.take_out(scores, SHARED))
        # While shared factors are still turning up, the next would pass for every study's own.
        if 0 < max(n_shared, least[0]) < most[0]:
            allowed = taken

    # Each study's own, from what those leave.
    for study in np.flatnonzero(np.maximum(allowed, least[1:])).tolist():
        scores = _own_scores(
            data, residuals, study, least[study + 1], allowed[study], n_shared, rng
        )
        new.append(residuals.take_out(scores, study))

    # More shared ones if they are required, or else a faint one if none was clear.
    if n_shared < least[0]:
        new.append(residuals.take_out(_leading_scores(values, least[0] - n_shared, rng)[0], SHARED))
    elif most[0] and not n_shared:
        new.append(residuals.take_out(_faint_scores(values, faint, size), SHARED))

    columns, noise = state.columns.join(*new), state.noise.copy()
    if residuals.is_start:
        # Singular vectors overfit, so the noise keeps a fifth of its variance at least.
        for study, row in enumerate(noise):
            explained = (columns.in_study(study)[0] ** 2).sum(axis=0)
            row[:] = np.maximum(row - explained, 0.2 * row)
    return replace(state, columns=columns, noise=noise)


@dataclass(frozen=True)
class _Residuals:
    """Residuals of all studies, scaled so that their noise has a variance near one."""

    state: State
    values: np.ndarray  # rows x features
    spans: list[slice]  # each study's rows
    sizes: np.ndarray  # each study's degrees of freedom
    feature_scale: np.ndarray
    study_scale: np.ndarray
    observed: np.ndarray  # studies x features: the share of values observed
    noise: np.ndarray  # studies x features: the variance that the model expects of the values

    @classmethod
    def of(cls, data: Data, state: State) -> "_Residuals":
        sizes = data.free_sizes
        level = np.sqrt((state.noise / (sizes @ state.noise / sizes.sum())).mean(axis=1))
        scale = np.sqrt(sizes @ (state.noise / level[:, None] ** 2) / sizes.sum())
        n_rows = sum(len(block.values) for study in data.blocks for block in study)
        values = np.empty((n_rows, data.n_features), dtype=np.float32)
        spans, row = [], 0
        for study, blocks in enumerate(data.blocks):
            loadings, variances = state.columns.in_study(study)
            tau = data.measured[study] / state.noise[study]
            posterior = FactorPosterior(loadings, tau, variances)
            factor = data.measured[study] / (scale * level[study])
            first, offsets = row, state.study_offsets(study)
            for block in blocks:
                part = values[row : row + len(block.values)]
                part[:] = block.values
                if offsets is not None and offsets.any():
                    subtract_product(part, block.design, offsets)
                if len(loadings):
                    subtract_product(part, posterior.of_block(block, offsets)[0].T, loadings)
                part *= factor.astype(np.float32)
                if block.missing is not None:
                    part *= ~block.missing
                row += len(part)
            spans.append(slice(first, row))
        observed = data.counts / data.sizes[:, None]
        noise = observed * state.noise / np.outer(level, scale) ** 2
        return cls(state, values, spans, sizes, scale, level, observed, noise)

    @property
    def is_start(self) -> bool:
        """Whether the model has no factors yet, so that its noise is all of the variance."""
        return not len(self.state.columns)

    def take_out(self, scores: np.ndarray, owner: int) -> Columns:
        """Make rotated columns for some orthonormal scores, and subtract them from the values."""
        if not len(scores):
            return Columns.new(np.empty((0, self.values.shape[1])), owner, self.state)
        studies = np.arange(len(self.spans)) if owner == SHARED else np.array([owner])
        scores = scores.astype(np.float32)
        fitted = scores @ (self.values if owner == SHARED else self.values[self.spans[owner]])
        for study in studies:
            span = self.spans[study]
            part = scores[:, span] if owner == SHARED else scores
            seen = fitted * (self.observed[study] > 0)
            subtract_product(self.values[span], part.T, seen)
        weight = self.sizes[studies] / self.study_scale[studies] ** 2
        observed = (weight @ self.observed[studies] / weight.sum()).clip(0.05)
        loadings = fitted / observed * self.feature_scale / np.sqrt(weight.sum())
        # Noise adds about n to a squared singular value. Half goes here, and EM does the rest.
        power = (fitted**2).sum(axis=1, keepdims=True) + 1e-12
        loadings *= np.sqrt((1 - 0.5 * self.sizes[studies].sum() / power).clip(0.1))
        return Columns.new(varimax(loadings, 1e-3, 50) @ loadings, owner, self.state)


def _pooled_scores(
    data: Data, residuals: _Residuals, most: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From all studies together: the scores that are clearly shared, the next few below the edge,
    and how many directions turned out to be each study's own."""
    sizes, is_start = residuals.sizes, residuals.is_start
    # Features that some studies lack would make every factor look like one study's own.
    common = data.measured[~data.tiny].all(axis=0)
    used = common if 0.25 < common.mean() < 1 else slice(None)
    matrix = residuals.values[:, used]
    level = (sizes @ residuals.noise[:, used]).mean() / sizes.sum()
    limit = min(most.sum() + 2, *matrix.shape)
    guess = min(16 if is_start else 4, limit)
    edge = level * marchenko_pastur_edge(sizes.sum(), matrix.shape[1])
    scores, clear = _above_edge(matrix, edge, guess, limit, rng)
    if is_start:
        clear = _above_lower_edge(matrix, sizes.sum(), scores, clear)
    # Faint directions come out blended, with only some of the blends above the edge.
    power = np.append(((scores[: clear + 1] @ matrix) ** 2).sum(axis=1), 0)
    no_gap = clear and power[clear] > NO_GAP * power[clear - 1]
    pooled = scores[: clear + 2 if no_gap else clear]
    shared, taken = _shared_scores(pooled, residuals, matrix, most[1:])
    if no_gap and not is_start:
        strength = ((shared.astype(np.float32) @ matrix) ** 2).sum(axis=1)
        shared = shared[strength > (power[clear] + power[clear - 1]) / 2]
    return shared[: most[0]], scores[clear:][:4], taken


def _shared_scores(
    scores: np.ndarray, residuals: _Residuals, matrix: np.ndarray, room: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take out of the pooled scores each direction that one study has and the rest lack.

    Returns the scores that remain, and how many directions each study took.
    """
    taken = np.zeros_like(room)
    spans, sizes = residuals.spans, residuals.sizes
    if not len(scores) or not room.any():
        return scores, taken
    # Each row's coordinates along the pooled axes, where its noise has variance `level`.
    axes = scores.astype(np.float32) @ matrix
    lengths = np.linalg.norm(axes, axis=1).astype(float) + 1e-12
    coordinates = scores * lengths[:, None]
    grams = np.array([coordinates[:, span] @ coordinates[:, span].T for span in spans])
    totals = np.array([np.vdot(matrix[span], matrix[span]) for span in spans])
    spare = max(matrix.shape[1] - len(scores), 1)
    level = (totals - np.trace(grams, axis1=1, axis2=2)).clip(0) / spare
    # Axes fitted to these same rows draw in more than their share of the noise.
    drawn = level * (1 + matrix.shape[1] / sizes.sum())
    signal = grams - drawn[:, None, None] * np.eye(len(scores))
    weight = sizes / residuals.study_scale**2
    found = []
    for study in np.flatnonzero(room):
        others = weight.sum() - weight[study]
        if others <= 0:
            continue
        _, vectors = np.linalg.eigh(grams[study] / np.outer(lengths, lengths))
        for vector in vectors.T[::-1][: room[study]]:
            direction = vector / lengths
            power = signal @ direction @ direction
            inside, outside = power[study] / weight[study], (power.sum() - power[study]) / others
            if inside <= 0 or outside > SPECIFIC_SHARE * inside:
                break
            # Twice the log-likelihood ratio of "absent elsewhere" against "alike everywhere".
            seen = grams @ direction @ direction
            noise = drawn * (direction @ direction) + 1e-12
            alike = noise + weight * power.sum() / weight.sum()
            own = noise.copy()
            own[study] += power[study]
            ratio = sizes @ (np.log(alike / own) + seen * (1 / alike - 1 / own))
            # The direction was chosen among len(scores), and each gives chance about one.
            if ratio < 6 + len(scores):
                break
            found.append(vector)
            taken[study] += 1
    if not found:
        return scores, taken
    _, values, right = np.linalg.svd(np.array(found))
    rest = right[np.count_nonzero(values > 0.5) :]
    order = np.linalg.eigh(rest * lengths**2 @ rest.T)[1].T[::-1]
    return order @ rest @ scores, taken


def _view_scores(
    residuals: _Residuals, features: np.ndarray, most: int, rng: np.random.Generator
) -> np.ndarray:
    """The scores that stand above the noise among one view's features."""
    matrix, sizes = residuals.values[:, features], residuals.sizes
    if not (most := min(most, *matrix.shape)):
        return np.empty((0, len(matrix)))
    level = (sizes @ residuals.noise[:, features]).mean() / sizes.sum()
    edge = level * marchenko_pastur_edge(sizes.sum(), matrix.shape[1])
    scores, clear = _above_edge(matrix, edge, min(4, most), most, rng)
    return scores[:clear]


def _own_scores(
    data: Data,
    residuals: _Residuals,
    study: int,
    least: int,
    most: int,
    n_shared: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """One study's scores that stand above its noise, once `n_shared` have been taken out."""
    rows, sizes = residuals.values[residuals.spans[study]], residuals.sizes
    variance = np.einsum("ij,ij->j", rows, rows) / sizes[study] + 1e-12
    if residuals.is_start:
        noise = variance / _noise_left(n_shared, sizes.sum(), data.n_features)
    else:
        noise = np.maximum(variance, residuals.noise[study])
    rows = rows / np.sqrt(noise, dtype=np.float32)
    most = max(most, least)
    edge = marchenko_pastur_edge(sizes[study], data.measured[study].sum())
    scores, clear = _above_edge(rows, edge, max(least, min(4, most)), most, rng)
    count = max(clear, least)
    return scores[:count] if count else _faint_scores(rows, scores, sizes[study])


def _leading_scores(
    matrix: np.ndarray, rank: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The first left singular vectors (rank x rows) and squared singular values."""
    wide = matrix.shape[0] <= matrix.shape[1]
    short = matrix if wide else matrix.T
    if len(short) <= max(EXACT_SIDE, 8 * rank):
        wanted = max(len(short) - rank, 0), len(short) - 1
        gram = short @ short.T
        power, vectors = eigh(gram, lower=False, subset_by_index=wanted, check_finite=False)
    else:
        # Randomised subspace iteration (Halko, Martinsson and Tropp, 2011).
        basis = rng.standard_normal((len(short), rank + 4), dtype=np.float32)
        for _ in range(4):
            basis = np.linalg.qr(short @ (short.T @ basis))[0]
        image = (short.T @ basis).astype(float)
        power, vectors = np.linalg.eigh(image.T @ image)
        vectors = basis @ vectors
    power, vectors = power[::-1][:rank].clip(1e-12), vectors[:, ::-1][:, :rank].T
    if not wide:
        vectors = vectors.astype(np.float32) @ short / np.sqrt(power)[:, None]
    return vectors.astype(np.float32), power


def marchenko_pastur_edge(size: float, n_features: int) -> float:
    """The largest squared singular value of noise of unit variance."""
    # (28)  (sqrt(n) + sqrt(p))^2
    return (np.sqrt(size) + np.sqrt(n_features)) ** 2


def _above_edge(
    matrix: np.ndarray, edge: float, guess: int, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """At least `guess` leading scores, and how many have a squared singular value above `edge`."""
    rank = guess
    while True:
        scores, power = _leading_scores(matrix, rank, rng)
        clear = int(np.count_nonzero(power > edge))
        if clear < rank or rank >= most:
            return scores, min(clear, most)
        rank = min(2 * rank, most)


def _above_lower_edge(matrix: np.ndarray, size: float, scores: np.ndarray, clear: int) -> int:
    """Count again, against the noise that the clear directions leave, whose variances differ."""
    parts = (scores @ matrix) ** 2
    squares, power, before = np.einsum("ij,ij->j", matrix, matrix), parts.sum(axis=1), 0
    while before < clear < len(scores):
        left = (squares - parts[:clear].sum(axis=0)).clip(0)
        edge = (np.sqrt(left.max()) + np.sqrt(left.sum() / size)) ** 2
        standing = np.count_nonzero(power * _noise_left(clear, size, len(left)) > edge)
        before, clear = clear, max(clear, int(standing))
    return clear


def _noise_left(rank: int, size: float, n_features: int) -> float:
    """The share of the noise that is left once `rank` directions are taken out."""
    return max(1 - rank / size, 0.01) * max(1 - rank / n_features, 0.01)


def _faint_scores(matrix: np.ndarray, scores: np.ndarray, size: float) -> np.ndarray:
    """Scores of a sparse factor too faint to stand above the noise edge, or of none.

    Each of `scores` starts a few variational EM steps for one factor, with a spike and a normal
    slab. The best is returned if its ELBO is above that of noise.
    """
    n_features = matrix.shape[1]
    if n_features < FEW_FEATURES or not len(scores):
        return scores[:1]
    size = float(size)
    gain = np.sqrt(size * n_features / np.vdot(matrix, matrix))
    # For each start: zeta, the slab's variance over the error's, and the share of the factor's
    # variance that the data determine. They start as those of a factor that is sparse and faint.
    rate, slab, certainty = (np.full(len(scores), x, np.float32) for x in (0.03, 6.0, 0.8))
    for _ in range(8):
        z = (scores * (gain * np.sqrt(certainty))[:, None]) @ matrix
        # (14), (15)  with each feature's z-score as its B, and A = 1
        shrink = slab / (1 + slab)
        means = z * shrink[:, None]
        inclusion = np.exp(np.minimum(means * z / 2, 60)) * (rate / np.sqrt(1 + slab))[:, None]
        marginal = inclusion + (1 - rate)[:, None]
        inclusion /= marginal
        divergence = -size / 2 * np.log1p(-certainty)
        loadings, included = inclusion * means, inclusion.sum(axis=1)
        power = np.vecdot(loadings, means) + included * shrink
        # (17)
        rate = np.minimum(np.maximum(included, 1) / n_features, 0.5)
        slab = np.maximum(power / included, 1)
        # (4)
        scores = loadings @ matrix.T
        squared_length = np.vecdot(scores, scores) + 1e-20
        scores /= np.sqrt(squared_length)[:, None]
        signal = squared_length * gain**2 / size
        certainty = (signal / (signal + size + power)).clip(0.05, 0.99)
    evidence = np.log(marginal).sum(axis=1) - divergence
    best = evidence.argmax()
    return scores[best : best + int(evidence[best] > 0)]


def varimax(loadings: np.ndarray, tol: float = 1e-7, max_iter: int = 500) -> np.ndarray:
    """The orthogonal matrix R for which R @ loadings has the most varied squared loadings."""
    rotation = np.eye(len(loadings))
    if len(loadings) < 2:
        return rotation
    reached = 0.0
    for _ in range(max_iter):
        rotated = rotation @ loadings
        power = rotated * rotated
        power -= power.mean(axis=1, keepdims=True)
        left, values, right = np.linalg.svd((rotated * power) @ loadings.T)
        rotation = left @ right
        if values.sum() <= reached * (1 + tol):
            break
        reached = values.sum()
    return rotation


def joint_diagonaliser(covariances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A matrix B that makes each B C_s B' nearly diagonal, and is near the identity if many do.

    Damped quasi-Newton steps on sum_s w_s (log det diag D_s - log det D_s), with D_s = B C_s B'
    (Pham, 2001). The weights sum to one.
    """
    unmixing = identity = np.eye(covariances.shape[1])
    for _ in range(50):
        current = unmixing @ covariances @ unmixing.T
        variances = np.einsum("skk->sk", current)
        gradient = np.tensordot(weights, current / variances[:, :, None], 1) - identity
        hessian = (weights / variances.T) @ variances + 0.2  # damped
        step = (gradient.T - hessian.T * gradient) / (hessian * hessian.T - 1)
        unmixing = unmixing + step / max(1, 4 * abs(step).max()) @ unmixing
        if abs(step).max() < 5e-3:
            break
    return unmixing / np.sqrt(weights @ variances)[:, None]


def sparsest_mixture(column: np.ndarray, others: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The multiples of `others` whose addition brings most of a column within error of zero.

    Reweighted least squares under a Cauchy loss, whose width shrinks towards the errors.
    """
    multiples, mixed = np.zeros(len(others)), column
    ridge = 4 * np.eye(len(others))
    for width in np.geomspace(0.3, 0.001, 7) * np.sqrt(np.mean(column**2)):
        weighted = others / (mixed**2 + (width**2 + errors**2))
        multiples = np.linalg.solve(weighted @ others.T + ridge, -weighted @ column)
        mixed = column + multiples @ others
        if width < errors.min():
            break
    return multiples


def reflect_onto(direction: np.ndarray) -> tuple[np.ndarray, int]:
    """An orthogonal matrix whose row k is a unit vector (up to sign), and k.

    The other rows stay as near as they can to their own axes, and so keep their sparsity.
    """
    k = int(np.abs(direction).argmax())
    normal = direction / np.linalg.norm(direction)
    normal[k] += np.sign(normal[k])
    return np.eye(len(normal)) - 2 * np.outer(normal, normal) / (normal @ normal), k

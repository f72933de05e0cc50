"""Directions in a matrix of residuals that stand out from its noise."""

import numpy as np
from scipy.linalg import eigh

# Among fewer features, the noise and the other factors hide a new one until it is fitted with them.
FEW_FEATURES = 100
# Up to this many rows, or features, exact singular vectors cost no more than randomised ones.
EXACT_SIDE = 300


def leading_scores(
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


def noise_edge(size: float, n_features: int) -> float:
    """The largest squared singular value of noise of unit variance."""
    return (np.sqrt(size) + np.sqrt(n_features)) ** 2


def above_edge(
    matrix: np.ndarray, edge: float, guess: int, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """At least `guess` leading scores, and how many have a squared singular value above `edge`."""
    rank = guess
    while True:
        scores, power = leading_scores(matrix, rank, rng)
        clear = int(np.count_nonzero(power > edge))
        if clear < rank or rank >= most:
            return scores, min(clear, most)
        rank = min(2 * rank, most)


def above_lower_edge(matrix: np.ndarray, size: float, scores: np.ndarray, clear: int) -> int:
    """Count again, against the noise that the clear directions leave, whose variances differ."""
    parts = (scores @ matrix) ** 2
    squares, power, before = np.einsum("ij,ij->j", matrix, matrix), parts.sum(axis=1), 0
    while before < clear < len(scores):
        left = (squares - parts[:clear].sum(axis=0)).clip(0)
        edge = (np.sqrt(left.max()) + np.sqrt(left.sum() / size)) ** 2
        standing = np.count_nonzero(power * noise_left(clear, size, len(left)) > edge)
        before, clear = clear, max(clear, int(standing))
    return clear


def noise_left(rank: int, size: float, n_features: int) -> float:
    """The share of the noise that is left once `rank` directions are taken out."""
    return max(1 - rank / size, 0.01) * max(1 - rank / n_features, 0.01)


def faint_scores(matrix: np.ndarray, scores: np.ndarray, size: float) -> np.ndarray:
    """Scores of a sparse factor too faint to stand above the noise edge, or of none.

    Each of `scores` starts a one-factor fit with a spike and a normal slab, and the best is
    returned if its evidence is positive.
    """
    n_features = matrix.shape[1]
    if n_features < FEW_FEATURES or not len(scores):
        return scores[:1]
    size = float(size)
    gain = np.sqrt(size * n_features / np.vdot(matrix, matrix))
    # For each start: zeta, the slab's variance over the error's, and the share of the factor's
    # variance that the data determine.
    rate, spread, certainty = (np.full(len(scores), x, np.float32) for x in (0.03, 6.0, 0.8))
    for _ in range(8):
        z = (scores * (gain * np.sqrt(certainty))[:, None]) @ matrix
        shrink = spread / (1 + spread)
        means = z * shrink[:, None]
        inclusion = np.exp(np.minimum(means * z / 2, 60)) * (rate / np.sqrt(1 + spread))[:, None]
        marginal = inclusion + (1 - rate)[:, None]
        inclusion /= marginal
        divergence = -size / 2 * np.log1p(-certainty)
        loadings, included = inclusion * means, inclusion.sum(axis=1)
        power = np.vecdot(loadings, means) + included * shrink
        rate = np.minimum(np.maximum(included, 1) / n_features, 0.5)
        spread = np.maximum(power / included, 1)
        scores = loadings @ matrix.T
        squared_length = np.vecdot(scores, scores) + 1e-20
        scores /= np.sqrt(squared_length)[:, None]
        signal = squared_length * gain**2 / size
        certainty = (signal / (signal + size + power)).clip(0.05, 0.99)
    evidence = np.log(marginal).sum(axis=1) - divergence
    best = evidence.argmax()
    return scores[best : best + int(evidence[best] > 0)]

"""Features that duplicate others, found without a features x features matrix."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from factorloom.studies.outliers import ALARM, feature_chunks

COPY = 2e-4  # 1 - r^2 at |r| = 0.9999, as from rounding to a twentieth of a deviation
EXACT = 1e-10  # 1 - r^2 that single precision can leave between exact copies


def find_copies(
    residuals: Sequence[np.ndarray], freedom: float | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each feature, the first that it duplicates (itself if none), and the sign between them.

    `residuals` are blocks of rows, zero where missing. `freedom` is their degrees of freedom, as
    one number or one for each feature.
    """
    n_features = residuals[0].shape[1]
    source, sign = np.arange(n_features), np.ones(n_features, int)
    freedom = np.broadcast_to(freedom, n_features)
    chance = ALARM / n_features**2

    def beyond_chance(dimensions: np.ndarray) -> np.ndarray:
        return special.betainc((dimensions - 1).clip(1e-9) / 2, 0.5, COPY) < chance

    if not beyond_chance(freedom.max()):
        return source, sign
    rng = np.random.default_rng(0)
    sketch = np.zeros((n_features, 16), np.float32)
    for block in residuals:
        sketch += block.T @ rng.uniform(-1, 1, (len(block), 16)).astype(block.dtype)
    sketch /= np.sqrt(np.einsum("ij,ij->i", sketch, sketch)).clip(1e-30)[:, None]
    pairs = []
    # Six times in seven or more, 32 random planes do not part two copies, which then sort together.
    for planes in rng.standard_normal((4, 16, 32), np.float32):
        bits = np.packbits(sketch @ planes > 0).view(np.uint32)
        order = np.argsort(np.minimum(bits, ~bits) + abs(sketch[:, 0]).astype(float))
        ordered = sketch.take(order, axis=0)
        near = np.flatnonzero(abs(np.einsum("ij,ij->i", ordered[1:], ordered[:-1])) > 1 - 5 * COPY)
        pairs.append(np.sort([order[near], order[near + 1]], axis=0))
    if not any(pair.size for pair in pairs):
        return source, sign
    first, second = np.unique(np.hstack(pairs), axis=1)
    sums = np.zeros((4, len(first)))
    for block in residuals:
        for chunk in feature_chunks(block, np.arange(len(first))):
            a, b = block[:, first[chunk]].astype(float), block[:, second[chunk]].astype(float)
            sums[:, chunk] += [term.sum(axis=0) for term in (a * b, a * a, b * b, (a * a) ** 2)]
    product, squares, other_squares, fourths = sums
    dimensions = np.minimum(freedom[first], freedom[second])
    if sum(map(len, residuals)) >= freedom.max():
        # A feature that a few samples carry has few dimensions. Stand-in rows do not show this.
        dimensions = np.minimum(dimensions, 3 * squares**2 / fourths)
    # Features share factors, so a rounded match must be beyond chance in half the dimensions.
    tolerance = np.where(beyond_chance(dimensions / 2), COPY, EXACT)
    same = (1 - product**2 / squares / other_squares < tolerance) & beyond_chance(dimensions)
    links = sparse.coo_array((product[same], (first[same], second[same])), (n_features,) * 2)
    labels = connected_components(links, directed=False)[1]
    source = np.unique(labels, return_index=True)[1][labels]
    return source, np.where(np.einsum("ij,ij->i", sketch, sketch[source]) < 0, -1, 1)

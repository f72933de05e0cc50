"""False discovery rates."""

import numpy as np
from numpy.typing import ArrayLike


def benjamini_hochberg(p_values: ArrayLike) -> np.ndarray:
    """The q-value of each p-value in a vector. A missing one stays missing and is no test."""
    q_values = np.array(p_values, dtype=float)
    order = np.argsort(q_values)[: np.count_nonzero(~np.isnan(q_values))]
    ratios = q_values[order] * len(order) / np.arange(1, len(order) + 1)
    q_values[order] = np.minimum.accumulate(ratios[::-1])[::-1]
    return q_values

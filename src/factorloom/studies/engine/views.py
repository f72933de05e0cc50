"""Which assay each feature belongs to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Views:
    codes: np.ndarray  # features: 0, 1, ...

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes)

    @property
    def count(self) -> int:
        return len(self.sizes)

    @cached_property
    def members(self) -> np.ndarray:
        """Features x views: 1.0 or 0.0."""
        return np.eye(self.count)[self.codes]

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Rows x views, from rows x features."""
        return values.sum(axis=1, keepdims=True) if self.count == 1 else values @ self.members

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From rows x views, what broadcasts to rows x features."""
        return values if self.count == 1 else values[:, self.codes]

"""What the tests are given."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from factorloom.studies.design import Design
from factorloom.studies.effects.least_squares import Groups


@dataclass(frozen=True)
class Observations:
    """A table and all that is known of its samples. No array is written to.

    Codes run from zero and leave none out.
    """

    values: np.ndarray  # samples x features, on the fitted scale; NaN where missing or stray
    design: Design
    encoded: np.ndarray  # samples x the design's columns, in their own units
    studies: np.ndarray  # samples: codes
    weights: np.ndarray | None = None  # studies x features: inverse variances; 0 if unmeasured
    scores: np.ndarray | None = None  # samples x hidden factors
    limits: np.ndarray | None = None  # features: values at or under these are censored
    size_factors: np.ndarray | None = None  # samples, or samples x views
    are_counts: np.ndarray | None = None  # features; with size factors and no mask, all are
    subjects: np.ndarray | None = None  # samples: codes
    views: np.ndarray | None = None  # features: codes

    @property
    def n_features(self) -> int:
        return self.values.shape[1]

    @cached_property
    def by_study(self) -> Groups:
        return Groups(self.studies)

    @cached_property
    def by_subject(self) -> Groups | None:
        """None unless some subject has several samples."""
        if self.subjects is None or self.subjects.max() + 1 == len(self.subjects):
            return None
        return Groups(self.subjects)

    @cached_property
    def view_codes(self) -> np.ndarray:
        return np.zeros(self.n_features, dtype=int) if self.views is None else self.views

    @cached_property
    def counted(self) -> np.ndarray:
        if self.size_factors is None or self.are_counts is None:
            return np.full(self.n_features, self.size_factors is not None)
        return self.are_counts

    @cached_property
    def limited(self) -> np.ndarray:
        return np.zeros(self.n_features, bool) if self.limits is None else self.limits > -np.inf

    @cached_property
    def levels(self) -> np.ndarray:
        """The mean of a count or an intensity, with which its variance falls. NaN for the rest."""
        levels = np.full(self.n_features, np.nan)
        if (chosen := self.counted | self.limited).any():
            seen = self.values > (-np.inf if self.limits is None else self.limits)
            means = self.values.sum(axis=0, where=seen) / seen.sum(axis=0).clip(1)
            levels[chosen] = means[chosen]
        return levels

    def by_view(self, chosen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each view that has chosen features, and their positions."""
        for view in np.unique(self.view_codes[chosen]):
            yield view, np.flatnonzero(chosen & (self.view_codes == view))

"""The parameters that change during a fit, in standardised units."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

SHARED = -1


@dataclass(frozen=True)
class Columns:
    """Loading columns, each stored as a row. They are sorted by owner, the shared ones first."""

    owner: np.ndarray  # SHARED, or the number of the one study that has the column
    loadings: np.ndarray  # columns x features: Phi and the Lambdas, or their posterior means
    variances: np.ndarray  # columns x features: posterior variances, zero for point estimates
    inclusion: np.ndarray  # columns x features: the probability of the slab, gamma
    rate: np.ndarray  # the prior probability of the slab, zeta
    slab: np.ndarray  # the slab's scale, l1
    cost: np.ndarray  # what each column takes from the objective

    @classmethod
    def new(cls, loadings: np.ndarray, owner: np.ndarray | int) -> "Columns":
        count = len(loadings)
        power = loadings**2
        slab = (power**2).sum(axis=1) / (power.sum(axis=1) + 1e-12) / 3 + 1e-6
        return cls(
            np.broadcast_to(owner, count), loadings, np.zeros_like(loadings),
            np.ones_like(loadings), np.full(count, 0.5), slab, np.zeros(count),
        )  # fmt: skip

    def __len__(self) -> int:
        return len(self.owner)

    @property
    def n_shared(self) -> int:
        return int(np.count_nonzero(self.owner == SHARED))

    def take(self, which: np.ndarray) -> "Columns":
        return Columns(*(values[which] for values in vars(self).values()))

    def join(self, *others: "Columns") -> "Columns":
        fields = zip(*(vars(part).values() for part in (self, *others)), strict=True)
        joined = Columns(*map(np.concatenate, fields))
        return joined.take(np.argsort(joined.owner, kind="stable"))

    def of_study(self, study: int) -> np.ndarray:
        """The positions of the shared columns and the study's own."""
        return ((self.owner == SHARED) | (self.owner == study)).nonzero()[0]

    def own_spans(self, n_studies: int) -> list[slice]:
        """Where each study's own columns lie."""
        return [slice(*ends) for ends in pairwise(self.ranks(n_studies).cumsum().tolist())]

    def ranks(self, n_studies: int) -> np.ndarray:
        """The number of shared columns, then of each study's own."""
        return np.bincount(self.owner + 1, minlength=n_studies + 1)


@dataclass(frozen=True)
class State:
    columns: Columns
    noise: np.ndarray  # studies x features: 1 / tau
    noise_target: np.ndarray  # studies x features: what the noise is shrunk towards
    offsets: np.ndarray | None  # changes to the first regression's coefficients, if it is refitted

    def with_columns(self, columns: Columns) -> "State":
        return replace(self, columns=columns)

    def without(self, dropped: np.ndarray) -> "State":
        """Drop the marked columns, and hand half of their variance to the noise."""
        gone = self.columns.take(dropped)
        had = (gone.owner == SHARED) | (gone.owner == np.arange(len(self.noise))[:, None])
        noise = self.noise + had @ gone.loadings**2 / 2
        return replace(self, columns=self.columns.take(~dropped), noise=noise)

    def study_offsets(self, study: int) -> np.ndarray | None:
        return None if self.offsets is None else self.offsets[study]

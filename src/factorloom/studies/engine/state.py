"""The parameters that change during a fit, in standardised units.

In study s, column k has the loadings a_sk (phi_k + delta_sk) of equation (24): its strength there,
times the common loadings plus the study's perturbation of them. The papers' model has every a at
0 or 1, and no perturbations.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from factorloom.studies.engine.data import Views

SHARED = -1
# The prior variance d is at most this multiple of the mean of phi^2. Two studies' loadings then
# correlate 1 / (1 + 2), and beyond that they count as different factors.
MOST_PERTURBATION = 2.0
# A study with fewer degrees of freedom than this has every shared factor, at the usual strength:
# a variance from so few draws has a standard error of over 70%.
FEWEST_FOR_STRENGTH = 4


@dataclass(frozen=True)
class Columns:
    """Loading columns, each stored as a row. The shared come first, then each study's own."""

    is_shared: np.ndarray  # columns
    strengths: np.ndarray  # columns x studies: a, which is zero where the factor is not active
    loadings: np.ndarray  # columns x features: Phi and the Lambdas, or their posterior means
    variances: np.ndarray  # columns x features: posterior variances, zero for point estimates
    inclusion: np.ndarray  # columns x features: g, the posterior probability of the slab
    rate: np.ndarray  # columns x views: zeta, the prior probability of the slab
    slab: np.ndarray  # columns x views: l1, the slab's scale
    perturbation_variance: np.ndarray  # columns: d, the prior variance of delta
    penalty: np.ndarray  # columns: what each takes from the objective, equation (16)
    # Perturbed columns x 2 x studies x features: E delta, and what delta adds to the variances.
    perturbations: np.ndarray

    @classmethod
    def new(cls, loadings: np.ndarray, owner: np.ndarray | int, like: "State") -> "Columns":
        """Columns that are active in all studies, if `owner` is SHARED, or else in that one."""
        owners = np.broadcast_to(owner, len(loadings))[:, None]
        active = (owners == SHARED) | (owners == np.arange(len(like.noise)))
        return cls.active_in(loadings, owners[:, 0] == SHARED, active, like.columns.rate.shape[1])

    @classmethod
    def active_in(
        cls, loadings: np.ndarray, is_shared: np.ndarray, strengths: np.ndarray, n_views: int
    ) -> "Columns":
        """Columns with these strengths, and hyperparameters to start from."""
        count, squares = len(loadings), loadings**2
        # l1 by moments: whatever zeta is, a normal slab has E phi^4 / E phi^2 = 3 l1.
        slab = np.vecdot(squares, squares) / (squares.sum(axis=1) + 1e-12) / 3 + 1e-6
        return cls(
            is_shared=is_shared,
            strengths=strengths.astype(float),
            loadings=loadings,
            variances=np.zeros_like(loadings),
            inclusion=np.ones_like(loadings),
            rate=np.full((count, n_views), 0.5),
            slab=np.repeat(slab[:, None], n_views, axis=1),
            perturbation_variance=np.zeros(count),
            penalty=np.zeros(count),
            perturbations=np.empty((0, 2, strengths.shape[1], loadings.shape[1])),
        )

    @classmethod
    def none(cls, n_studies: int, views: Views) -> "Columns":
        loadings = np.empty((0, len(views.codes)))
        return cls.active_in(loadings, np.empty(0, bool), np.empty((0, n_studies)), views.count)

    def __len__(self) -> int:
        return len(self.is_shared)

    @cached_property
    def n_shared(self) -> int:
        return int(np.count_nonzero(self.is_shared))

    @cached_property
    def owner(self) -> np.ndarray:
        """For each column, SHARED or the number of the study that it is specific to."""
        return np.where(self.is_shared, SHARED, self.strengths.argmax(axis=1))

    @cached_property
    def ranks(self) -> np.ndarray:
        """The number of shared columns, then of each study's own."""
        return np.bincount(self.owner + 1, minlength=self.strengths.shape[1] + 1)

    @cached_property
    def own_spans(self) -> list[slice]:
        """Where each study's own columns lie."""
        return [slice(*ends) for ends in pairwise(self.ranks.cumsum().tolist())]

    @cached_property
    def is_uniform(self) -> bool:
        """Whether the shared columns have a strength of one in every study."""
        return bool((self.strengths[: self.n_shared] == 1).all())

    @cached_property
    def perturbed(self) -> np.ndarray:
        """The positions of the columns that have perturbations, all of which are shared."""
        return self.perturbation_variance.nonzero()[0]

    @property
    def is_plain(self) -> bool:
        """Whether this is the papers' model."""
        return self.is_uniform and not len(self.perturbed)

    @cached_property
    def _study_positions(self) -> list[np.ndarray]:
        shared = range(self.n_shared)
        return [np.array([*shared, *range(own.start, own.stop)], int) for own in self.own_spans]

    def of_study(self, study: int) -> np.ndarray:
        """The positions of the shared columns and the study's own."""
        return self._study_positions[study]

    def in_study(self, study: int) -> tuple[np.ndarray, np.ndarray]:
        """The means and variances of L_s, those columns' loadings in the study."""
        positions, n = self.of_study(study), self.n_shared
        loadings, variances = self.loadings[positions], self.variances[positions]
        # (24)  L_sk = a_sk (phi_k + delta_sk)
        if len(self.perturbed):
            loadings[self.perturbed] += self.perturbations[:, 0, study]
            variances[self.perturbed] += self.perturbations[:, 1, study]
        if not self.is_uniform:
            loadings[:n] *= self.strengths[:n, study, None]
            variances[:n] *= self.strengths[:n, study, None] ** 2
        return loadings, variances

    def take(self, which: np.ndarray) -> "Columns":
        chosen = np.arange(len(self))[which]
        perturbed = self.perturbed.searchsorted(chosen[self.perturbation_variance[chosen] > 0])
        by_column = {name: getattr(self, name)[chosen] for name in _FIELDS[:-1]}
        return Columns(**by_column, perturbations=self.perturbations[perturbed])

    def without(self, positions: np.ndarray | list[int] | int) -> "Columns":
        return self.take(np.delete(np.arange(len(self)), positions))

    def join(self, *others: "Columns") -> "Columns":
        parts = (self, *others)
        joined = Columns(*(np.concatenate([getattr(x, name) for x in parts]) for name in _FIELDS))
        return joined.take(np.argsort(joined.owner, kind="stable"))

    def with_perturbation_variance(self, variance: np.ndarray) -> "Columns":
        """With these values of d. Perturbations that were not there before start at zero."""
        now, before = variance > 0, self.perturbation_variance > 0
        if np.array_equal(now, before):
            return replace(self, perturbation_variance=variance)
        perturbations = np.zeros((np.count_nonzero(now), *self.perturbations.shape[1:]))
        perturbations[before[now]] = self.perturbations[now[before]]
        return replace(self, perturbation_variance=variance, perturbations=perturbations)

    def mixed(self, group: np.ndarray, mixing: np.ndarray) -> "Columns":
        """With the columns at `group` replaced by `mixing` times them, in every study.

        They come last among their owner's.
        """
        strengths = np.sqrt(mixing**2 @ self.strengths[group] ** 2)
        strengths /= np.linalg.norm(mixing, axis=1, keepdims=True)
        loadings, is_shared = mixing @ self.loadings[group], self.is_shared[group]
        new = Columns.active_in(loadings, is_shared, strengths.round(12), self.rate.shape[1])
        old = self.take(group)
        new = new.with_perturbation_variance(mixing**2 @ old.perturbation_variance)
        weights = mixing[np.ix_(new.perturbed, old.perturbed)]
        new.perturbations[:, 0] = np.tensordot(weights, old.perturbations[:, 0], 1)
        return self.without(group).join(new)


_FIELDS = [field.name for field in fields(Columns)]


@dataclass(frozen=True)
class State:
    """All the parameters: what one EM step takes, and returns."""

    columns: Columns
    noise: np.ndarray  # studies x features: 1 / tau
    noise_prior_scale: np.ndarray  # studies x features: t, which the noise is shrunk towards
    # Studies x (1 + covariates) x features: changes to `Data.coefficients`, if they are refitted.
    offsets: np.ndarray | None

    def with_columns(self, columns: Columns) -> "State":
        return replace(self, columns=columns)

    def without(self, dropped: np.ndarray) -> "State":
        """Drop the marked columns. Other columns or the noise will take up their variance, so
        the noise starts from half of it."""
        gone = self.columns.take(dropped)
        noise = self.noise + gone.strengths.T**2 @ gone.loadings**2 / 2
        return replace(self, columns=self.columns.take(~dropped), noise=noise)

    def study_offsets(self, study: int) -> np.ndarray | None:
        return None if self.offsets is None else self.offsets[study]


@dataclass(frozen=True)
class Ranks:
    """Bounds on the number of shared columns, then on each study's own."""

    least: np.ndarray
    most: np.ndarray

    @property
    def free(self) -> np.ndarray:
        return self.least < self.most

    def allow(self, columns: Columns) -> bool:
        ranks = columns.ranks
        return bool(((self.least <= ranks) & (ranks <= self.most)).all())

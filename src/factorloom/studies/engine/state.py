"""The parameters that change during a fit, in standardised units.

In study s, column k is a_ks (phi_k + delta_ks): its strength there, times the common loadings
plus the study's departure from them. The papers' model has every a at 0 or 1, and no departures.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
from scipy.special import gammaln

from factorloom.studies.engine.data import Views

SHARED = -1
# A column departs by at most this multiple of its mean squared loading, at which two studies'
# loadings correlate 1 / 3. Beyond that they are different factors.
MOST_DEPARTURE = 2.0


@dataclass(frozen=True)
class Columns:
    """Loading columns, each stored as a row. The shared come first, then each study's own."""

    is_shared: np.ndarray
    strengths: np.ndarray  # columns x studies: a, which is zero where the factor is not active
    loadings: np.ndarray  # columns x features: Phi and the Lambdas, or their posterior means
    variances: np.ndarray  # columns x features: posterior variances, zero for point estimates
    inclusion: np.ndarray  # columns x features: the probability of the slab, gamma
    rate: np.ndarray  # columns x views: the prior probability of the slab, zeta
    slab: np.ndarray  # columns x views: the slab's scale, l1
    departure: np.ndarray  # the prior variance of delta, d
    cost: np.ndarray  # what each column takes from the objective
    # Columns with a d x 2 x studies x features: E delta, and what delta adds to the variances.
    departures: np.ndarray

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
        count, power = len(loadings), loadings**2
        slab = np.vecdot(power, power) / (power.sum(axis=1) + 1e-12) / 3 + 1e-6
        return cls(
            is_shared, strengths.astype(float), loadings, np.zeros_like(loadings),
            np.ones_like(loadings), np.full((count, n_views), 0.5),
            np.repeat(slab[:, None], n_views, axis=1), np.zeros(count), np.zeros(count),
            np.empty((0, 2, strengths.shape[1], loadings.shape[1])),
        )  # fmt: skip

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
        """SHARED, or the number of the study whose own each column is."""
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
    def departing(self) -> np.ndarray:
        """The positions of the columns that have departures, all of which are shared."""
        return self.departure.nonzero()[0]

    @property
    def is_plain(self) -> bool:
        """Whether this is the papers' model."""
        return self.is_uniform and not len(self.departing)

    def of_study(self, study: int) -> np.ndarray:
        """The positions of the shared columns and the study's own."""
        own = self.own_spans[study]
        return _positions(self.n_shared, own.start, own.stop)

    def in_study(self, study: int) -> tuple[np.ndarray, np.ndarray]:
        """The means and variances of those columns' loadings in the study."""
        positions, n = self.of_study(study), self.n_shared
        loadings, variances = self.loadings[positions], self.variances[positions]
        if len(self.departing):
            loadings[self.departing] += self.departures[:, 0, study]
            variances[self.departing] += self.departures[:, 1, study]
        if not self.is_uniform:
            loadings[:n] *= self.strengths[:n, study, None]
            variances[:n] *= self.strengths[:n, study, None] ** 2
        return loadings, variances

    def take(self, which: np.ndarray) -> "Columns":
        chosen = np.arange(len(self))[which]
        departing = self.departing.searchsorted(chosen[self.departure[chosen] > 0])
        by_column = {name: getattr(self, name)[chosen] for name in _FIELDS[:-1]}
        return Columns(**by_column, departures=self.departures[departing])

    def join(self, *others: "Columns") -> "Columns":
        parts = (self, *others)
        joined = Columns(*(np.concatenate([getattr(x, name) for x in parts]) for name in _FIELDS))
        return joined.take(np.argsort(joined.owner, kind="stable"))

    def with_departure(self, departure: np.ndarray) -> "Columns":
        """With these prior variances. Departures that were not there before are zero."""
        if np.array_equal(departure > 0, self.departure > 0):
            return replace(self, departure=departure)
        departures = np.zeros((np.count_nonzero(departure), *self.departures.shape[1:]))
        departures[self.departure[departure > 0] > 0] = self.departures[
            departure[self.departing] > 0
        ]
        return replace(self, departure=departure, departures=departures)

    def mixed(self, group: np.ndarray, mixing: np.ndarray) -> "Columns":
        """With the columns at `group` made anew, as `mixing` times them in every study.

        They come last among their owner's.
        """
        strengths = np.sqrt(mixing**2 @ self.strengths[group] ** 2)
        strengths /= np.linalg.norm(mixing, axis=1, keepdims=True)
        loadings, is_shared = mixing @ self.loadings[group], self.is_shared[group]
        new = Columns.active_in(loadings, is_shared, strengths.round(12), self.rate.shape[1])
        old = self.take(group)
        new = new.with_departure(mixing**2 @ old.departure)
        weights = mixing[np.ix_(new.departing, old.departing)]
        new.departures[:, 0] = np.tensordot(weights, old.departures[:, 0], 1)
        return self.without(group).join(new)

    def without(self, positions: np.ndarray | list[int] | int) -> "Columns":
        return self.take(np.delete(np.arange(len(self)), positions))


@lru_cache(1024)
def _positions(n_shared: int, start: int, stop: int) -> np.ndarray:
    positions = np.r_[:n_shared, start:stop]
    positions.flags.writeable = False
    return positions


_FIELDS = [field.name for field in fields(Columns)]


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


# A study with fewer degrees of freedom than this has the usual strength, and is never left out.
FEWEST_FOR_STRENGTH = 4


def strength_cost(strengths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """What each row of shared strengths takes from the objective.

    Naming m active studies of S costs log S + log C(S, m), and free strengths cost as in BIC.
    """
    active, n_studies = strengths > 0, len(sizes)
    m = active.sum(axis=1)
    subsets = gammaln(n_studies + 1) - gammaln(m + 1) - gammaln(n_studies - m + 1)
    is_free = (active & (strengths != 1)).any(axis=1)
    return (m < n_studies) * (np.log(n_studies) + subsets) + is_free * _freeing_cost(active, sizes)


def _freeing_cost(active: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return active @ np.log(sizes.clip(1)) / 2 + 2


def rescaled(
    columns: Columns, moments: list[np.ndarray], sizes: np.ndarray, may_differ: bool
) -> Columns:
    """The same fit to the data, with factors of unit variance (parameter expansion).

    A factor times its strength has the sum of squares M_s = a_s^2 G_s. One variance for all
    studies is sum M / sum n. One for each, r_s times that, gains sum n_s (r_s - 1 - log r_s) / 2.
    """
    n, active = columns.n_shared, columns.strengths > 0
    power = np.zeros_like(columns.strengths)
    for study, moment in enumerate(moments):
        power[columns.of_study(study), study] = moment.diagonal()
    power *= columns.strengths**2
    variance = (power.sum(axis=1) + 1e-9) / (active @ sizes + 1e-9)
    strengths, cost = active.astype(float), columns.cost.copy()
    if may_differ:
        ratio = power[:n] / sizes.clip(1) / variance[:n, None]
        ratio = np.where(active[:n] & (sizes >= FEWEST_FOR_STRENGTH), ratio.clip(1e-8), 1)
        is_free = (ratio - 1 - np.log(ratio)) @ sizes / 2 > _freeing_cost(active[:n], sizes)
        if is_free.any() or not columns.is_uniform:
            strengths[:n] *= np.where(is_free[:, None], np.sqrt(ratio), 1)
            cost[:n] += strength_cost(strengths[:n], sizes)
    root = np.sqrt(variance)
    growth = np.column_stack([root, variance])[columns.departing, :, None, None]
    return replace(
        columns,
        strengths=strengths,
        loadings=columns.loadings * root[:, None],
        variances=columns.variances * variance[:, None],
        slab=columns.slab * variance[:, None],
        departure=columns.departure * variance,
        departures=columns.departures * growth,
        cost=cost,
    )

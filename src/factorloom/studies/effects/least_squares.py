"""Weighted least squares for many features at once, each with weights of its own.

The design is a mean for each of many groups, and a few dense columns x. The groups' block of the
information matrix is diagonal, so it is eliminated (T1), and time is linear in their number.
A penalty of 1 / lambda makes the means random, with lambda times the variance of the noise.
Features are on the last axis, which has length one where they all have the same weights.

The engine's regression has one weight for each study and feature. The tests also need a weight for
each value, each feature's rank, and random means.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

# For each sample. Keeps an effect at zero, with a huge error, where gaps leave it undetermined.
RIDGE = 1e-11
# A pivot under this many ridges marks a column that the others determine.
DEPENDENT = 1e4
# Up to this many groups are summed by a dense product, and more by a sparse one.
FEW_GROUPS = 12
# Bounds on lambda = tau^2 / sigma^2, which stand for pooled and for fixed means.
LEAST_RATIO, MOST_RATIO = 1e-9, 1e3
# The relative step of a numerical derivative in lambda.
STEP = 1e-3


class Groups:
    """Sums and means over groups of samples."""

    def __init__(self, codes: np.ndarray) -> None:
        self.codes, self.sizes = codes, np.bincount(codes)
        self.indicator: np.ndarray | sparse.csr_array
        if len(self.sizes) <= FEW_GROUPS:
            self.indicator = (codes == np.arange(len(self.sizes))[:, None]).astype(float)
        else:
            self.indicator = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))

    def __len__(self) -> int:
        return len(self.sizes)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return self.indicator @ values

    def means(self, values: np.ndarray) -> np.ndarray:
        return self.sums(values) / self.sizes[:, None]

    def centred(self, values: np.ndarray) -> np.ndarray:
        return values - self.means(values)[self.codes]

    @cached_property
    def rows(self) -> list[slice | np.ndarray]:
        """Of each group; as slices, which copy nothing, where they can be."""
        parts = np.split(np.argsort(self.codes, kind="stable"), np.cumsum(self.sizes)[:-1])
        return [slice(x[0], x[-1] + 1) if x[-1] - x[0] < len(x) else x for x in parts]


@dataclass(frozen=True)
class Centred:
    """Values about their groups' means, which every fit with weights by group starts from."""

    means: np.ndarray  # groups x features
    parts: list[np.ndarray]  # each group's rows
    squares: np.ndarray  # groups x features

    @classmethod
    def of(cls, groups: Groups, values: np.ndarray) -> "Centred":
        means = groups.means(values)
        parts = [values[rows] - mean for rows, mean in zip(groups.rows, means, strict=True)]
        return cls(means, parts, np.array([np.einsum("ij,ij->j", part, part) for part in parts]))


@dataclass(frozen=True)
class GroupedDesign:
    """A mean for each group, and dense columns."""

    groups: Groups
    dense: np.ndarray  # samples x columns, each of about unit variance

    @cached_property
    def centred(self) -> Centred:
        return Centred.of(self.groups, self.dense)

    @cached_property
    def scatters(self) -> np.ndarray:
        """Groups x columns x columns."""
        return np.array([part.T @ part for part in self.centred.parts])


@dataclass(frozen=True)
class Combinations:
    """Linear combinations of the coefficients, one in each row."""

    dense: np.ndarray
    groups: np.ndarray | sparse.csr_array | None = None  # None if their means play no part


class Information:
    """The information matrix of each feature, with the groups' means eliminated.

    `weights` are samples x features, or groups x features if `by_group`. `totals` are t,
    `centres` are m, and `root` is the Cholesky factor of S.
    """

    def __init__(
        self,
        design: GroupedDesign,
        weights: np.ndarray,
        by_group: bool = False,
        penalty: np.ndarray | float = 0.0,
    ) -> None:
        groups, dense = design.groups, design.dense
        ridge, width = RIDGE * len(dense), dense.shape[1]
        self.design, self.weights, self.by_group = design, weights, by_group
        # T1: t_g = sum w + penalty,  m_g = sum w x / t_g,  S = sum w x x' - sum_g t_g m_g m_g'.
        self.sums = weights * groups.sizes[:, None] if by_group else groups.sums(weights)
        self.totals = np.maximum(self.sums + penalty, ridge)
        if by_group:
            self.centres = design.centred.means[:, :, None]
            matrix = (design.scatters.reshape(len(groups), -1).T @ weights).reshape(
                width, width, -1
            )
        else:
            self.centres = np.empty((len(groups), width, weights.shape[1]))
            matrix = np.zeros((width, width, weights.shape[1]))
            for k, column in enumerate(dense.T):
                self.centres[:, k] = (groups.indicator * column) @ weights / self.totals
                matrix[k:, k] = (dense[:, k:].T * column) @ weights
            matrix -= _cross_products(self.centres * np.sqrt(self.totals)[:, None])
        self.root = _cholesky(matrix, ridge)
        pivots = np.diagonal(self.root) ** 2
        self.dense_rank = (pivots > DEPENDENT * ridge).sum(axis=1)
        self.rank = self.dense_rank + (self.sums > 0).sum(axis=0)
        if not by_group:
            # Rounding can leave a pivot where there are too few values for one.
            self.rank = np.minimum(self.rank, np.count_nonzero(weights, axis=0))

    def solve(self, values: np.ndarray) -> "LeastSquaresFit":
        """Under weights by sample. `values` must be finite, also where their weight is zero."""
        groups = self.design.groups
        means = groups.sums(values * self.weights) / self.totals
        # T1: S slopes = sum w x (y - its group's weighted mean).
        products = self.design.dense.T @ ((values - means[groups.codes]) * self.weights)
        return LeastSquaresFit(self, values, means, self._slopes(products))

    def solve_by_group(
        self, values: np.ndarray, centred: Centred
    ) -> tuple["LeastSquaresFit", np.ndarray]:
        """Also each group's sum of squared residuals, with no second pass over the values."""
        pairs = zip(self.design.centred.parts, centred.parts, strict=True)
        products = np.array([dense.T @ part for dense, part in pairs])
        slopes = self._slopes(np.einsum("gkf,gf->kf", products, self.weights))
        explained = np.einsum("gkf,kf->gf", 2 * products - self.design.scatters @ slopes, slopes)
        squares = np.maximum(centred.squares - explained, 1e-15 * centred.squares)
        return LeastSquaresFit(self, values, centred.means, slopes), squares

    def _slopes(self, products: np.ndarray) -> np.ndarray:
        return _backward_solve(self.root, _forward_solve(self.root, products[None])[0])

    def directions(self, combinations: Combinations) -> np.ndarray:
        """u: each combination's weights on the slopes, once the groups' means are eliminated."""
        directions = combinations.dense[:, :, None]
        if combinations.groups is None:
            return directions
        shifts = combinations.groups @ self.centres.reshape(len(self.centres), -1)
        return directions - shifts.reshape(len(directions), *self.centres.shape[1:])

    def variances(self, combinations: Combinations) -> np.ndarray:
        """Of each combination, for noise of unit variance."""
        # T2: u' S^-1 u + sum_g l_g^2 / t_g.
        whitened = _forward_solve(self.root, self.directions(combinations))
        variances = np.einsum("tkf,tkf->tf", whitened, whitened)
        if combinations.groups is None:
            return variances
        return variances + combinations.groups**2 @ (1 / self.totals)


@dataclass(frozen=True)
class LeastSquaresFit:
    """The coefficients of every feature."""

    information: Information
    values: np.ndarray  # samples x features
    means: np.ndarray  # groups x features: of the values
    slopes: np.ndarray  # dense columns x features

    @cached_property
    def intercepts(self) -> np.ndarray:
        """Groups x features."""
        return self.means - np.einsum("gkf,kf->gf", self.information.centres, self.slopes)

    @cached_property
    def residuals(self) -> np.ndarray:
        return self.residuals_of(slice(None))

    def residuals_of(self, features: slice) -> np.ndarray:
        design = self.information.design
        fitted = design.dense @ self.slopes[:, features]
        fitted += self.intercepts[:, features][design.groups.codes]
        return np.subtract(self.values[:, features], fitted, out=fitted)

    def effects(self, combinations: Combinations) -> np.ndarray:
        directions = self.information.directions(combinations)
        effects = np.einsum("tkf,kf->tf", directions, self.slopes)
        return (
            effects if combinations.groups is None else effects + combinations.groups @ self.means
        )

    def wald(self, combinations: Combinations, huge: float) -> tuple[np.ndarray, np.ndarray]:
        """e' V^-1 e for the effects e, and how many of them have a variance under `huge`.

        Combinations of the groups' means must be each later group less the first.
        """
        information, effects = self.information, self.effects(combinations)
        whitened = _forward_solve(information.root, information.directions(combinations))
        if combinations.groups is None:
            root = _cholesky(_cross_products(whitened.transpose(1, 0, 2)), 1 / huge**2)
            rank = (np.diagonal(root) ** 2 < huge).sum(axis=1)
            return (_forward_solve(root, effects[None])[0] ** 2).sum(axis=0), rank
        # V is diag(1 / t) + U S^-1 U', but for a common level. Woodbury's identity inverts it.
        totals = information.totals[:, None]
        effects, whitened = (_about_mean(each, totals) for each in (effects[:, None], whitened))
        root = _cholesky(_cross_products(whitened), 1.0)
        taken = _forward_solve(root, (whitened * effects).sum(axis=0)[None])
        statistic = (effects**2).sum(axis=(0, 1)) - (taken**2).sum(axis=(0, 1))
        return statistic.clip(0), (information.sums > 0).sum(axis=0) - 1


def _about_mean(later: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """With a first row of zeros, about the weighted mean, and times the root of the weights."""
    rows = np.concatenate([np.zeros_like(later[:1]), later])
    return (rows - (rows * totals).sum(axis=0) / totals.sum(axis=0)) * np.sqrt(totals)


def _cross_products(rows: np.ndarray) -> np.ndarray:
    """A' A for each feature, from rows x columns x features."""
    if rows.shape[0] * rows.shape[1] < 100:
        return np.einsum("gkf,glf->klf", rows, rows)
    stacked = np.ascontiguousarray(rows.transpose(2, 0, 1))
    return (stacked.transpose(0, 2, 1) @ stacked).transpose(1, 2, 0)


def _cholesky(matrix: np.ndarray, ridge: float) -> np.ndarray:
    """The lower root of each matrix plus a ridge. LAPACK would take them one at a time."""
    root = np.zeros(matrix.shape)
    for k in range(len(matrix)):
        column = matrix[k:, k] - np.einsum("ilf,lf->if", root[k:, :k], root[k, :k])
        column[0] = np.maximum(column[0], 0) + ridge
        root[k:, k] = column / np.sqrt(column[0])
    return root


def _forward_solve(root: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """root^-1 r, for each r in rows x columns x features."""
    found = np.empty((*rows.shape[:2], max(rows.shape[2], root.shape[2])))
    for k in range(len(root)):
        found[:, k] = (rows[:, k] - np.einsum("tlf,lf->tf", found[:, :k], root[k, :k])) / root[k, k]
    return found


def _backward_solve(root: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """root'^-1 v, for columns x features."""
    return _forward_solve(root[::-1, ::-1].transpose(1, 0, 2), vector[None, ::-1])[0, ::-1]


@dataclass(frozen=True)
class MixedFit:
    """Generalised least squares with a random mean for each subject, and each feature's lambda.

    The variances come from two mean squares (Henderson's third method). That within subjects is the
    residual one with the subjects' means fixed, and that between them is what those means explain.
    """

    solution: LeastSquaresFit
    squares: np.ndarray  # (within, between) x features: sums of squares
    df: np.ndarray  # (within, between) x features
    ratio: np.ndarray  # lambda
    repeats: np.ndarray  # k

    @classmethod
    def of(cls, design: GroupedDesign, values: np.ndarray, weights: np.ndarray) -> "MixedFit":
        values = values - (weights * values).sum(axis=0) / weights.sum(axis=0).clip(1e-300)
        fixed = Information(design, weights)
        pooled = Information(design, weights, penalty=1 / LEAST_RATIO)
        within, total = (
            (weights * each.solve(values).residuals ** 2).sum(axis=0) for each in (fixed, pooled)
        )
        squares = np.array([within, (total - within).clip(0)])
        df = np.array([(weights > 0).sum(axis=0) - fixed.rank, fixed.rank - pooled.dense_rank])
        # T12: E within = sigma^2,  E between = sigma^2 + k tau^2,  k = tr Z' W (I - H) Z / df.
        taken = _forward_solve(pooled.root, pooled.centres * pooled.totals[:, None])
        trace = weights.sum(axis=0) - (taken**2).sum(axis=(0, 1))
        repeats = np.where(df[1] > 0, trace / df[1].clip(1), 1).clip(1e-6)
        noise, between = squares / df.clip(1)
        ratio = (between / noise.clip(1e-300 + 1e-12 * between) - 1) / repeats
        ratio = np.where(df[0] > 0, ratio, 0).clip(LEAST_RATIO, MOST_RATIO)
        solution = Information(design, weights, penalty=1 / ratio).solve(values)
        return cls(solution, squares, df.astype(float), ratio, repeats)

    def parts(self, effects: Combinations, variances: np.ndarray) -> np.ndarray:
        """The effects' multiples of the two mean squares. `variances` are a + b lambda."""
        # T13: a sigma^2 + b tau^2 = (a - b / k) within + (b / k) between; b is found as a slope.
        information, step = self.solution.information, STEP * (self.ratio + 1 / self.repeats)
        moved = Information(
            information.design, information.weights, penalty=1 / (self.ratio + step)
        )
        slope = ((moved.variances(effects) - variances) / step).clip(0)
        # The bound holds exactly, and guards against the error of the derivative.
        least = variances / (1 + self.ratio * information.sums.max(axis=0))
        between = slope / self.repeats
        return np.array([np.maximum(variances - slope * self.ratio, least) - between, between])

"""The table as EM sees it: standardised residuals, in blocks of one study's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from factorloom.studies.engine.least_squares import Regression, row_chunks, subtract_product
from factorloom.studies.engine.priors import NOISE_FLOOR

# A study this small cannot estimate noise variances, or factors, of its own.
TINY_STUDY = 2
# With more design columns than this, inverting an information matrix for each feature would cost
# more than an EM step. All features then weigh the studies alike, and share one.
MOST_FOR_OWN_WEIGHTS = 12
# The regression's weights are variances shrunk with these degrees of freedom, so that they are
# nearly independent of the residuals that they weigh.
WEIGHTS_PRIOR_DF = 20.0


@dataclass(frozen=True)
class Views:
    """Which assay each feature is of."""

    codes: np.ndarray  # features: 0, 1, ...

    @classmethod
    def of(cls, labels: np.ndarray) -> "Views":
        return cls(np.unique(labels, return_inverse=True)[1])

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

    def by_feature(self, values: np.ndarray) -> np.ndarray:
        """From rows x views, what broadcasts to rows x features."""
        return values if self.count == 1 else values[:, self.codes]


@dataclass(frozen=True)
class Block:
    """Rows of one study. Complete rows may be fewer stand-ins with the same cross-products."""

    values: np.ndarray  # rows x features, zero where missing
    design: np.ndarray  # rows x (1 + covariates)
    missing: np.ndarray | None  # rows x features
    count: int  # the samples that these rows stand for

    @cached_property
    def squares(self) -> np.ndarray:
        return np.einsum("ij,ij->j", self.values, self.values)

    @cached_property
    def design_cross(self) -> np.ndarray:
        return self.design.T @ self.values

    def residual(self, offsets: np.ndarray | None) -> np.ndarray:
        if offsets is None or not offsets.any():
            return self.values
        residual = np.dot(self.design, offsets)
        np.subtract(self.values, residual, out=residual)
        if self.missing is not None:
            residual *= ~self.missing
        return residual

    def take(self, features: np.ndarray) -> "Block":
        missing = None if self.missing is None else self.missing.take(features, axis=1)
        return Block(self.values.take(features, axis=1), self.design, missing, self.count)


@dataclass(frozen=True)
class Data:
    """Residuals from a first regression, each feature divided by its pooled deviation."""

    blocks: list[list[Block]]  # for each study
    regression: Regression
    sizes: np.ndarray  # samples in each study
    observed: np.ndarray  # studies x features: the values that are not missing
    measured: np.ndarray  # studies x features: whether the study says anything of the feature
    squares: np.ndarray  # studies x features: sums of squared residuals
    leverage: np.ndarray  # studies x features: degrees of freedom that the regression used
    weights: np.ndarray  # studies x features: the regression's inverse variances
    coefficients: np.ndarray  # studies x (1 + covariates) x features, in units of `scale`
    scale: np.ndarray  # features
    views: Views
    # For a working response, studies x features or one number: c of equation (12), which is the
    # share of the samples' information that is left; and what the sums of squares leave out.
    coverage: np.ndarray = field(default_factory=lambda: np.ones((1, 1)))
    extra_squares: np.ndarray | float = 0.0
    least_noise: np.ndarray | float = NOISE_FLOOR / 100

    @property
    def n_features(self) -> int:
        return len(self.scale)

    @cached_property
    def has_gaps(self) -> bool:
        return any(block.missing is not None for study in self.blocks for block in study)

    @property
    def tiny(self) -> np.ndarray:
        return self.sizes <= TINY_STUDY

    @cached_property
    def counts(self) -> np.ndarray:
        return self.regression.counts * self.measured

    @cached_property
    def freedom(self) -> np.ndarray:
        """Studies x features: residual degrees of freedom."""
        return _freedom(self.counts, self.leverage, self.coverage)

    @cached_property
    def free_sizes(self) -> np.ndarray:
        """Each study's samples less the degrees of freedom that its typical feature lost."""
        used = (self.leverage * self.measured).sum(axis=1) / self.measured.sum(axis=1).clip(1)
        return np.maximum(self.sizes - used.clip(1), 0)

    def take(self, features: np.ndarray) -> "Data":
        """A copy for some of the features."""
        by_feature = {
            name: value.take(features, axis=-1)
            for name in _BY_FEATURE
            if np.size(value := getattr(self, name)) > 1
        }
        return replace(
            self,
            blocks=[[block.take(features) for block in study] for study in self.blocks],
            regression=self.regression.take(features),
            views=Views.of(self.views.codes[features]),
            **by_feature,
        )


# The fields whose last axis is the features, where they are not one number for all.
_BY_FEATURE = (
    "observed", "measured", "squares", "leverage", "weights", "coefficients", "scale", "coverage",
    "extra_squares", "least_noise",
)  # fmt: skip


def prepare(
    tables: list[np.ndarray],
    designs: list[np.ndarray],
    views: Views,
    measured: np.ndarray | None = None,
    coverage: np.ndarray | None = None,
    least_variance: np.ndarray | float = 0.0,
) -> Data:
    """Regress, standardise and cut into blocks. `tables`, one for each study, are overwritten.

    The last three arguments are for a working response, whose noise is the table's over c.
    """
    missing = [gaps if (gaps := np.isnan(table)).any() else None for table in tables]
    regression = Regression.of(designs, missing, tables[0].shape[1])
    counts, width = regression.counts, designs[0].shape[1]
    measured = find_measured(tables, counts) if measured is None else measured
    coverage = np.ones((1, 1)) if coverage is None else coverage
    coefficients = np.zeros((len(tables), width, counts.shape[1]))
    for table, gaps in zip(tables, missing, strict=True):
        if gaps is not None:
            np.copyto(table, 0.0, where=gaps)

    # The second round weighs each study by its precision, so a noisy one cannot swamp the rest.
    weights = measured.astype(float)
    for is_last in (False, True) if width > 1 and len(tables) > 1 else (True,):
        change, squares = _regress(tables, designs, missing, regression, weights)
        coefficients += change
        squares *= measured
        leverage = regression.leverage(weights)
        freedom = coverage * _freedom(counts * measured, leverage, coverage)
        observed = squares * coverage**2
        pooled = observed.sum(axis=0) / freedom.sum(axis=0).clip(1e-6)
        # A feature that the design explains exactly keeps a small positive variance.
        pooled = np.maximum(pooled, 1e-20 * np.einsum("scj,scj->j", coefficients, coefficients))
        pooled = np.maximum(pooled, least_variance)
        if is_last:
            break
        variances = _study_variances(observed / pooled, freedom) / coverage
        if width > MOST_FOR_OWN_WEIGHTS:
            variances = np.median(variances, axis=1, keepdims=True)
        weights = measured / variances

    scale = np.sqrt(pooled)
    blocks = []
    for table, design, gaps, kept in zip(tables, designs, missing, measured, strict=True):
        table *= kept / scale
        blocks.append(_cut(table, design, None if gaps is None else gaps & kept))
    sizes = np.array([len(table) for table in tables])
    coefficients /= scale
    return Data(
        blocks, regression, sizes, counts, measured, squares / pooled, leverage, weights,
        coefficients, scale, views, coverage,
    )  # fmt: skip


def with_residuals(data: Data, tables: list[np.ndarray], designs: list[np.ndarray]) -> Data:
    """`data` for other residuals with no gaps. They are regressed again, in place."""
    change, squares = _regress(tables, designs, [None] * len(tables), data.regression, data.weights)
    for table, kept in zip(tables, data.measured, strict=True):
        table[:, ~kept] = 0
    return replace(
        data,
        blocks=[_complete_blocks(*study) for study in zip(tables, designs, strict=True)],
        squares=squares * data.measured,
        coefficients=data.coefficients + change,
    )


def _freedom(counts: np.ndarray, leverage: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Residual degrees of freedom: n - leverage / c, if gaps fall at random.

    The bound is for gaps that cover whole levels of a covariate, whose effects then cost nothing.
    """
    return np.maximum(counts - leverage / coverage, (counts - leverage) / 2).clip(0)


def _regress(
    tables: list[np.ndarray],
    designs: list[np.ndarray],
    missing: Sequence[np.ndarray | None],
    regression: Regression,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Leave the residuals in `tables`, and return the coefficients and the sums of squares."""
    products = np.array([design.T @ table for design, table in zip(designs, tables, strict=True)])
    coefficients = regression.solve(products, weights)
    for table, design, gaps, own in zip(tables, designs, missing, coefficients, strict=True):
        subtract_product(table, design, own)
        if gaps is not None:
            table *= ~gaps
    return coefficients, np.array([np.einsum("ij,ij->j", table, table) for table in tables])


def find_measured(tables: list[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """A feature that is constant in one study, as absent genes often are, is no evidence there."""
    varies = np.array([np.fmax.reduce(table) > np.fmin.reduce(table) for table in tables])
    return (counts > 0) & (varies | (counts <= TINY_STUDY))


def _study_variances(squares: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """Each study's variances, shrunk towards its level times the feature's."""
    level = (squares.sum(axis=1) + 1) / (freedom.sum(axis=1) + 1)
    prior = level[:, None] * (squares / level[:, None]).sum(axis=0) / freedom.sum(axis=0).clip(1)
    return np.maximum((squares + WEIGHTS_PRIOR_DF * prior) / (freedom + WEIGHTS_PRIOR_DF), 1e-8)


def _cut(table: np.ndarray, design: np.ndarray, missing: np.ndarray | None) -> list[Block]:
    """One study's blocks. Complete rows share one posterior covariance, so they are kept apart
    unless they are too few to repay a copy of the table."""
    if missing is None or not missing.any():
        return _complete_blocks(table, design)
    has_gap = missing.any(axis=1)
    blocks = []
    if has_gap.mean() < 0.9:
        blocks += _complete_blocks(table[~has_gap], design[~has_gap])
        table, design, missing = table[has_gap], design[has_gap], missing[has_gap]
    for rows in row_chunks(*table.shape):
        blocks.append(Block(table[rows], design[rows], missing[rows], len(table[rows])))
    return blocks


def _complete_blocks(table: np.ndarray, design: np.ndarray) -> list[Block]:
    blocks = [
        Block(table[rows], design[rows], None, len(table[rows]))
        for rows in row_chunks(*table.shape)
    ]
    is_tall = len(table) >= 2 * (table.shape[1] + design.shape[1])
    return [_compressed(blocks)] if is_tall else blocks


def _compressed(blocks: list[Block]) -> Block:
    """As many stand-in rows as there are columns, with the blocks' cross-products."""
    width = blocks[0].design.shape[1]
    joined = (np.hstack([block.design, block.values]) for block in blocks)
    eigenvalues, vectors = np.linalg.eigh(sum(rows.T @ rows for rows in joined))
    root = np.sqrt(eigenvalues.clip(0))[:, None] * vectors.T
    count = sum(block.count for block in blocks)
    return Block(root[:, width:].copy(), root[:, :width].copy(), None, count)

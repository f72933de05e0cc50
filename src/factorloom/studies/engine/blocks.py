"""The table as the fitting loop sees it: standardised residuals, in blocks of one study's rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from factorloom.studies.engine.least_squares import Regression, row_chunks, subtract_product

# A study this small cannot estimate noise variances, or factors, of its own.
TINY_STUDY = 2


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


@dataclass(frozen=True)
class Data:
    """Residuals from a first regression, each feature divided by its pooled deviation."""

    blocks: list[list[Block]]  # for each study
    regression: Regression
    whole_regression: Regression  # as it would be with no value missing
    sizes: np.ndarray  # samples in each study
    measured: np.ndarray  # studies x features: whether the study says anything of the feature
    squares: np.ndarray  # studies x features: sums of squared residuals
    leverage: np.ndarray  # studies x features: degrees of freedom that the regression used
    weights: np.ndarray  # studies x features: the regression's inverse variances
    coefficients: np.ndarray  # studies x (1 + covariates) x features, in units of `scale`
    scale: np.ndarray  # features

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
        return np.maximum(self.counts - self.leverage, 0)

    @cached_property
    def free_sizes(self) -> np.ndarray:
        """Each study's samples less the degrees of freedom that its typical feature lost."""
        used = (self.leverage * self.measured).sum(axis=1) / self.measured.sum(axis=1).clip(1)
        return np.maximum(self.sizes - used.clip(1), 0)


def prepare(tables: list[np.ndarray], designs: list[np.ndarray]) -> Data:
    """Regress, standardise and cut into blocks. `tables`, one for each study, are overwritten."""
    missing = [gaps if (gaps := np.isnan(table)).any() else None for table in tables]
    regression = Regression.of(designs, missing, tables[0].shape[1])
    counts = regression.counts
    measured = _measured(tables, counts)
    coefficients = np.zeros((len(tables), designs[0].shape[1], counts.shape[1]))
    squares = np.zeros_like(counts)
    for table, gaps in zip(tables, missing, strict=True):
        if gaps is not None:
            np.copyto(table, 0.0, where=gaps)

    # The second pass weighs each study by its own variance, so a noisy one cannot swamp the rest.
    weights = measured.astype(float)
    for is_last in (False, True) if designs[0].shape[1] > 1 and len(tables) > 1 else (True,):
        products = np.array([d.T @ table for d, table in zip(designs, tables, strict=True)])
        change = regression.solve(products, weights)
        coefficients += change
        for s, (table, design, gaps) in enumerate(zip(tables, designs, missing, strict=True)):
            subtract_product(table, design, change[s])
            if gaps is not None:
                table *= ~gaps
            squares[s] = np.einsum("ij,ij->j", table, table) * measured[s]
        leverage = regression.leverage(weights)
        freedom = np.maximum(counts * measured - leverage, 0)
        pooled = squares.sum(axis=0) / freedom.sum(axis=0).clip(1e-6)
        # A feature that the design explains exactly keeps a small positive variance.
        pooled = np.maximum(pooled, 1e-20 * (coefficients**2).max(axis=(0, 1)))
        if not is_last:
            weights = measured / _study_variances(squares / pooled, freedom)

    scale = np.sqrt(pooled)
    blocks = []
    for table, design, gaps, kept in zip(tables, designs, missing, measured, strict=True):
        table *= kept / scale
        blocks.append(_cut(table, design, None if gaps is None else gaps & kept))
    whole = Regression.of(designs, [None] * len(designs), len(scale))
    sizes = np.array([len(table) for table in tables])
    return Data(
        blocks, regression, whole, sizes, measured, squares / pooled, leverage, weights,
        coefficients / scale, scale,
    )  # fmt: skip


def _measured(tables: list[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """A feature that is constant in one study, as absent genes often are, is no evidence there."""
    varies = np.array([np.fmax.reduce(table) > np.fmin.reduce(table) for table in tables])
    return (counts > 0) & (varies | (counts <= TINY_STUDY))


def _study_variances(squares: np.ndarray, freedom: np.ndarray, pull: float = 20.0) -> np.ndarray:
    """Each study's variances, pulled towards its overall level so that the weights are steady."""
    level = (squares.sum(axis=1) + 1) / (freedom.sum(axis=1) + 1)
    target = level[:, None] * (squares / level[:, None]).sum(axis=0) / freedom.sum(axis=0).clip(1)
    return np.maximum((squares + pull * target) / (freedom + pull), 1e-8)


def _cut(table: np.ndarray, design: np.ndarray, missing: np.ndarray | None) -> list[Block]:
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


def _compressed(blocks: list[Block], scale: np.ndarray | float = 1.0) -> Block:
    """As many stand-in rows as there are columns, with the blocks' cross-products."""
    width = blocks[0].design.shape[1]
    joined = (np.hstack([block.design, block.values]) for block in blocks)
    eigenvalues, vectors = np.linalg.eigh(sum(rows.T @ rows for rows in joined))
    root = np.sqrt(eigenvalues.clip(0))[:, None] * vectors.T
    count = sum(block.count for block in blocks)
    return Block(root[:, width:] * scale, root[:, :width].copy(), None, count)


def without_gaps(data: Data) -> Data:
    """A quick stand-in for a tall table with gaps, from which to start its fit.

    Zeros in the gaps, and the rest scaled up to make good, leave the covariances between features
    unbiased when values are missing at random. Only the noise grows.
    """
    coverage = (data.counts / data.sizes[:, None]).clip(0.05)
    blocks = [
        _compressed(study, 1 / share) for study, share in zip(data.blocks, coverage, strict=True)
    ]
    return replace(
        data,
        blocks=[[block] for block in blocks],
        regression=data.whole_regression,
        squares=np.array([block.squares for block in blocks]),
    )

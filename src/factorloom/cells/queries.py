"""What a fitted FISHFactor answers from its own results, for any points, cells or genes."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from factorloom.cells.fitting.shared import Shared
from factorloom.cells.passes.arrays import Floats
from factorloom.cells.results.anatomy import radii_at
from factorloom.cells.results.atlas import Atlas, require_columns
from factorloom.cells.results.fitted import FittedBlock, Located, Rows
from factorloom.cells.results.images import FactorImages, factor_images
from factorloom.cells.results.tables import cluster_genes
from factorloom.cells.results.uncertainty import factor_sd
from factorloom.io.molecules.reader import read_molecules
from factorloom.io.molecules.stream import Molecules
from factorloom.io.tables.labels import encode_labels

SCALE_NAMES = ["output_scale", "length_scale", "depth_scale"]


class Queries:
    """These methods are FISHFactor's, which sets the attributes that they read."""

    dimensions: int
    n_jobs: int | None
    n_factors_: int
    weights_: pd.DataFrame
    weights_sd_: pd.DataFrame
    factors_: pd.DataFrame
    profiles_: pd.DataFrame
    _atlas: Atlas
    _shared: Shared
    _gene_shares: Floats

    def factors_at(self, points: pd.DataFrame | Molecules) -> pd.DataFrame:
        """The factors at rows of cell, x, y, [z]. Each has mean 1 over its cell.

        Outside the cell they fade to nearly 0. Rows of a skipped cell, or of none, are NaN.
        """
        return self._by_factor(points, lambda b, at, _: b.factors_within(at) * b.fade(at)[:, None])

    def factors_sd_at(self, points: pd.DataFrame | Molecules) -> pd.DataFrame:
        """The posterior standard deviations of `factors_at`, given the weights."""

        def answer(block: FittedBlock, at: Located, rows: Rows) -> Floats:
            grids = np.zeros(block.factors.shape, np.float32)
            for cell in np.unique(at.cell):
                grids[cell] = factor_sd(block, cell, self._shared, self._gene_shares)
            return at.interpolate(grids, block.shape) * block.fade(at)[:, None]

        return self._by_factor(points, answer)

    def factor_probabilities(self, molecules: pd.DataFrame | Molecules) -> pd.DataFrame:
        """For rows of cell, gene, x, y, [z]: the probability that each came from each factor."""
        table, weights, gene = self._with_weights(molecules)

        def answer(block: FittedBlock, at: Located, rows: Rows) -> Floats:
            parts = weights[gene[rows]] * block.factors_within(at)
            return parts / parts.sum(axis=1, keepdims=True)

        return self._by_factor(table, answer)

    def log_density(self, molecules: pd.DataFrame | Molecules) -> pd.Series:
        """For each molecule, the log density of its position given its gene and fitted cell.

        The density is per unit area (or volume) of the input. A gene that the model does not
        hold has the mean weights.
        """
        table, weights, gene = self._with_weights(molecules)

        def answer(block: FittedBlock, at: Located, rows: Rows) -> Floats:
            return block.log_density(at, weights.take(gene[rows], axis=0))

        values = self._atlas.evaluate(table, self.dimensions, 1, answer, self.n_jobs)
        return pd.Series(values[:, 0], table.index, name="log_density")

    def score(self, molecules: pd.DataFrame | Molecules, y: None = None) -> float:
        """The mean of `log_density`."""
        return float(self.log_density(molecules).mean())

    def radii_at(self, points: pd.DataFrame | Molecules) -> pd.Series:
        """Where rows of cell, x and y lie along `profiles_`, or NaN where that is unknown."""
        check_is_fitted(self)
        table, radii = _as_table(points), self.profiles_.index
        values = self._atlas.evaluate(
            table, 2, 1, lambda b, at, _: radii_at(b, at, radii[0] < 0), self.n_jobs
        )
        return pd.Series(values[:, 0], table.index, name=radii.name)

    def factor_images(self, cell: object, pixels: int = 100) -> FactorImages:
        """One cell's factors as images in the input's coordinates, `pixels` on the long side."""
        check_is_fitted(self)
        return factor_images(*self._atlas.find(cell), pixels)

    def cell_scales(self) -> pd.DataFrame:
        """The Gaussian process's scales for each cell and factor, as in `factors_`."""
        check_is_fitted(self)
        cells, log_scales = self._atlas.log_scales()
        index = pd.MultiIndex.from_product([cells, self.factors_.index])
        values = np.exp(log_scales).reshape(len(index), -1)
        return pd.DataFrame(values, index, SCALE_NAMES[: self.dimensions])

    def gene_clusters(self, n_clusters: int | None = None) -> pd.Series:
        """Clusters of genes with like weights, by default as many as factors."""
        check_is_fitted(self)
        return cluster_genes(self.weights_, self.weights_sd_, n_clusters or self.n_factors_)

    def _by_factor(self, points: pd.DataFrame | Molecules, answer: Any) -> pd.DataFrame:
        check_is_fitted(self)
        table = _as_table(points)
        values = self._atlas.evaluate(table, self.dimensions, self.n_factors_, answer, self.n_jobs)
        return pd.DataFrame(values, table.index, self.weights_.columns, copy=False)

    def _with_weights(self, molecules: Any) -> tuple[pd.DataFrame, Floats, Rows]:
        """The table, the weights with a last row for unknown genes, and each molecule's row."""
        check_is_fitted(self)
        table, prior = _as_table(molecules), self._shared.pseudocounts
        require_columns(table, ["gene"])
        codes, labels = encode_labels(table["gene"])
        rows = np.append(self.weights_.index.get_indexer(labels), -1)[codes]
        return table, np.vstack([self._shared.weights, prior / prior.sum()]), rows


def _as_table(points: Any) -> pd.DataFrame:
    return points if isinstance(points, pd.DataFrame) else read_molecules(points).to_pandas()

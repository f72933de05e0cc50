"""FISHFactor as users call it: settings, labels and checks around the fitting loop."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import asdict, replace
from os import PathLike
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from factorloom.backend import Backend, Checkpoints, open_backend
from factorloom.cells import saving
from factorloom.cells.differential import gene_tests
from factorloom.cells.differential.comparison import Comparison, compare_groups, shares_by_sample
from factorloom.cells.fitted.anatomy import FactorImages, describe_factors, factor_images, radii_at
from factorloom.cells.fitted.cells import (
    Atlas,
    FittedBlock,
    Located,
    Rows,
    factor_sd,
    require_columns,
    weight_sd,
)
from factorloom.cells.fitted.final_pass import (
    Swept,
    Totals,
    cell_tables,
    cluster_genes,
    describe_fit,
    example_molecules,
    gene_table,
    sweep,
    why_unsettled,
)
from factorloom.cells.fitted.spillover import measure_spillover, spillover_notes
from factorloom.cells.geometry.blocks import Block, Geometry
from factorloom.cells.kernels.arrays import Floats, check_gpu
from factorloom.cells.model.fit import Learned, choose_rank, learn, learn_followed
from factorloom.cells.model.parameters import Shared
from factorloom.cells.model.start import embed_genes, first_weights
from factorloom.cells.model.weights import posterior
from factorloom.cells.settings import check_settings
from factorloom.cells.store import (
    CellStore,
    Selection,
    cell_filter,
    check_panels,
    learning_blocks,
    open_store,
)
from factorloom.codes import chosen_labels, encode_labels
from factorloom.errors import InputError
from factorloom.io.molecules.reader import Molecules, read_molecules
from factorloom.parallel import Mapper, seed_of
from factorloom.tissue.estimator import Spillover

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


class Questions(BaseEstimator):
    """These methods are FISHFactor's, which sets the attributes that they read."""

    dimensions: int
    genes: Collection[str] | None
    min_mean_count: float
    min_molecules: int
    n_jobs: int | None
    device: str
    random_state: int | None
    spillover: str | Spillover
    weights_: pd.DataFrame
    _shared: Shared

    def test_genes(
        self, molecules: Any, *, outlines: Any = None, cells: Any = None
    ) -> pd.DataFrame:
        """Which genes have a pattern: `factorloom.test_genes` with this model's settings."""
        check_settings(**self.get_params())
        with self._store(molecules, outlines, self._selection(cells)) as store:
            geometry = learning_blocks(store)[0]
            return gene_tests.table_of_tests(store, geometry, None)

    def compare(
        self,
        molecules: Any,
        by: str,
        replicate: str | None = None,
        covariates: Sequence[str] | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Test whether each gene's weights differ between groups of cells.

        Parameters
        ----------
        molecules : the fitted ones or others. For a sheet of cells, see `read_molecules`.
        by : the column that holds each cell's group.
        replicate : the column that holds its sample, which is then the unit. Samples with cells
            in several groups are paired. Without it, cells are the unit.
        covariates : columns to adjust for, such as a batch.
        **options : `reference`, `outlines` and `cells`, as `comparison` takes them.

        Returns
        -------
        DataFrame with a row for each gene
            `gene`, `p_value`, `q_value`, and `shift_factor_1`, ...: the weights of `group`, less
            those of `reference`. Of several groups, it is the one that differs most.
        """
        found = self.comparison(molecules, by, replicate, covariates, **options)
        for caution in found.cautions:
            warnings.warn(caution, UserWarning, stacklevel=2)
        return found.table

    def group_weights(
        self, molecules: Any, by: str, replicate: str | None = None, **options: Any
    ) -> pd.DataFrame:
        """(group, gene) x factors: each group's weights, shrunk to `weights_`. See `compare`."""
        return self.comparison(molecules, by, replicate, **options).weights

    def comparison(
        self,
        molecules: Any,
        by: str,
        replicate: str | None = None,
        covariates: Sequence[str] | None = None,
        *,
        reference: object = None,
        outlines: Any = None,
        cells: Any = None,
    ) -> Comparison:
        """`compare`, `group_weights` and the samples' shares, from one pass over the molecules.

        `reference` is by default the first group in sorted order. `cells` is as in `fit`.
        """
        with self._store(molecules, outlines, self._fitted_selection(cells)) as store:
            design = (by, replicate, () if covariates is None else covariates, reference)
            return compare_groups(store, self._shared, self.weights_.columns, *design)

    def sample_shares(
        self, molecules: Any, by: str = "sample", *, outlines: Any = None, cells: Any = None
    ) -> pd.DataFrame:
        """Each sample's own weights, not shrunk; NaN where it has no molecule of a gene.

        The columns are (factor, gene), so `shares["factor_1"]` is samples x genes, as
        `FactorRegression` takes it.
        """
        with self._store(molecules, outlines, self._fitted_selection(cells)) as store:
            return shares_by_sample(store, self._shared, self.weights_.columns, by)

    def _selection(self, cells: Any) -> Selection:
        least = self.min_mean_count, self.min_molecules
        chosen = chosen_labels(self.genes), *least, self.dimensions, cell_filter(cells)
        return Selection(*chosen, device=self.device)

    def _fitted_selection(self, cells: Any) -> Selection:
        check_is_fitted(self)
        genes, n_factors = self.weights_.index, self.weights_.shape[1]
        return replace(
            self._selection(cells), genes=genes, keep_absent_genes=True, n_factors=n_factors
        )

    @contextmanager
    def _store(self, molecules: Any, outlines: Any, selection: Selection) -> Iterator[CellStore]:
        source = read_molecules(molecules, outlines=outlines)
        saved, seed = getattr(self, "_spillover", None), seed_of(self.random_state)
        with open_backend(self.n_jobs) as backend:
            on_cpu = replace(selection, device="cpu")
            yield open_store(source, on_cpu, backend, self.spillover, seed, saved)


class FISHFactor(Queries, Questions):
    """Subcellular patterns, and the genes that follow them, from single molecules.

    The molecules of gene d in cell m are a Poisson process whose intensity is proportional to
    `sum_k w_dk z_mk(position)`. The factors z are non-negative Gaussian processes of each cell's
    own, and all cells share the weights w (Walter, Stegle and Velten, 2023).

    Parameters
    ----------
    n_factors : int or "auto"
        "auto" chooses on held-out molecules. One factor means no gene-specific pattern.
    dimensions : 2 or 3
        3 uses z, whether continuous or in planes, in its own units.
    smoothness : 0.5, 1.5 or 2.5
        Of the Matérn kernel.
    spillover : "auto", "keep" or a Spillover
        "auto" first removes the molecules that spilled in from cells of other types, and "keep"
        fits all. A fitted `Spillover` lends its types, such as those that it was given.
    genes : labels, optional
        Fit only these.
    min_mean_count : float
        Leave out genes with fewer molecules a cell on average. The paper used 30. By default
        all stay, as the prior of the weights keeps rare genes in check.
    min_molecules : int
        Skip cells with fewer.
    max_factors : int
        The most that "auto" tries.
    max_iter, tol
        Learning stops when the weights' root mean square change in a round stays under `tol`.
    n_jobs : int, optional
        Threads; by default all that the process may use. The result does not depend on it.
    device : "cpu" or "cuda"
        "cuda" needs the `gpu` extra and an NVIDIA GPU.
    random_state : int or None

    Attributes
    ----------
    n_factors_ : int
    weights_, weights_sd_ : DataFrame, genes x factors
        The share of a gene's molecules from each factor, and its posterior standard deviation.
    genes_ : DataFrame
        Each gene's molecules, leading factor, cluster, and whether its weights are well determined.
    cells_ : DataFrame
        Each fitted cell's molecules, area, share of each factor, and `fit`: the mean
        leave-one-out log density of its molecules, over that of an even spread. In tissue, also
        its `type` and `foreign_share`.
    types_ : DataFrame or None
        In tissue, each cell type's cells, foreign share and markers.
    skipped_cells_ : Series
        Why each other cell was not fitted.
    factors_ : DataFrame
        Each factor's `pattern` in a word, whether it still shows `spillover` from neighbouring
        cells (missing if unchecked), its `share` of all molecules, and its typical scales.
    profiles_ : DataFrame, radii x factors
        Each factor's mean from the nucleus's middle (-1), past its edge (0), to the membrane (1);
        without nuclei, from the cell's middle (0) to its edge (1).
    examples_ : DataFrame
        The molecules of a few typical cells, which the report draws.
    rank_evidence_ : DataFrame or None
        The held-out gain of each number of factors that "auto" tried.
    n_read_, dropped_, notes_
        Molecules read, those left out by reason, and sentences on how the input was used.
    converged_, n_iter_

    Examples
    --------
    >>> from factorloom import FISHFactor, simulate_cells
    >>> FISHFactor(3).fit(simulate_cells(10).molecules).weights_.shape
    (100, 3)
    """

    genes_: pd.DataFrame

    def __init__(
        self,
        n_factors: int | Literal["auto"] = "auto",
        *,
        dimensions: int = 2,
        smoothness: float = 1.5,
        spillover: Literal["auto", "keep"] | Spillover = "auto",
        genes: Collection[str] | None = None,
        min_mean_count: float = 0.0,
        min_molecules: int = 10,
        max_factors: int = 12,
        max_iter: int = 300,
        tol: float = 1e-3,
        n_jobs: int | None = None,
        device: Literal["cpu", "cuda"] = "cpu",
        random_state: int | None = 0,
    ) -> None:
        self.n_factors = n_factors
        self.dimensions = dimensions
        self.smoothness = smoothness
        self.spillover = spillover
        self.genes = genes
        self.min_mean_count = min_mean_count
        self.min_molecules = min_molecules
        self.max_factors = max_factors
        self.max_iter = max_iter
        self.tol = tol
        self.n_jobs = n_jobs
        self.device = device
        self.random_state = random_state

    def fit(
        self,
        molecules: Any,
        y: None = None,
        *,
        outlines: Any = None,
        cells: Any = None,
        work_dir: str | PathLike[str] | None = None,
        scheduler: Any = None,
        test_genes: bool = False,
    ) -> "FISHFactor":
        """Learn the weights, and the factors of every cell.

        Parameters
        ----------
        molecules : DataFrame of x, y, [z], gene and cell, or whatever `read_molecules` takes.
        outlines : of cells and nuclei, as `read_outlines` takes them.
        cells : labels, or a function, optional
            Fit only these. A function takes the table of cells, with their types, and returns a
            boolean for each, as in `lambda cells: cells["type"] == "type_1"`.
        work_dir : path, optional
            A folder for one fit's finished work, from which the same call resumes. Delete it once
            the model is saved.
        scheduler : Dask client or address, optional. Its workers fit the cells.
        test_genes : add the results of `test_genes` to `genes_`; from a sample of a slide's cells.
        """
        check_settings(**self.get_params())
        source = read_molecules(molecules, outlines=outlines)
        selection = self._selection(cells)
        if self.n_factors != "auto":
            selection = replace(selection, n_factors=self.n_factors)
        seed = seed_of(self.random_state)
        with self._backend(scheduler, work_dir) as backend:
            store = open_store(source, selection, backend, self.spillover, seed)
            settings = self.get_params(deep=False) | {"random_state": seed}
            settings |= dict.fromkeys(["n_jobs", "genes", "spillover"])
            checkpoints = Checkpoints.open(
                backend.folder, "cells", lambda: (store.fingerprint(), settings)
            )
            geometry, blocks = learning_blocks(store)
            if self.n_factors != 1:
                check_panels(store, blocks)
            start, evidence = checkpoints.remember(
                "start", lambda: self._start(blocks, len(store.genes), seed, backend.run)
            )
            learned = checkpoints.remember(
                "learned", lambda: self._learn(blocks, start, backend.run)
            )
            swept = sweep(store, geometry, learned.shared, blocks, learned.states, checkpoints)
            tests = gene_tests.sampled_tests(store, geometry) if test_genes else None
        self.n_iter_, self.converged_ = learned.n_rounds, learned.converged
        order = self._keep_weights(learned.shared, swept.totals, store.genes)
        self._keep_cells(source, store, geometry, swept, order)
        self._describe(blocks, store)
        self._keep_evidence(evidence, start.weights.shape[1])
        if tests is not None:
            self.genes_ = gene_tests.with_tests(self.genes_, tests)
            self.notes_ += gene_tests.sample_notes(tests, len(self.cells_))
        if not self.converged_:
            message = why_unsettled(self.n_iter_, self.max_iter)
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def project(
        self,
        molecules: Any,
        *,
        outlines: Any = None,
        cells: Any = None,
        work_dir: str | PathLike[str] | None = None,
        scheduler: Any = None,
    ) -> "FISHFactor":
        """A model with the same weights, and factors fitted to other cells. See `fit`."""
        check_is_fitted(self)
        source = read_molecules(molecules, outlines=outlines)
        selection, shared = self._fitted_selection(cells), self._shared
        seed = seed_of(self.random_state)
        with self._backend(scheduler, work_dir) as backend:
            store = open_store(source, selection, backend, self.spillover, seed, self._spillover)
            checkpoints = Checkpoints.open(
                backend.folder, "cells", lambda: (store.fingerprint(), asdict(shared))
            )
            geometry, blocks = learning_blocks(store)
            swept = sweep(store, geometry, shared, blocks, [None] * len(blocks), checkpoints)
        other = copy(self)
        untested = self.genes_.drop(columns=list(gene_tests.JOINED), errors="ignore")
        other.genes_ = untested.assign(molecules=swept.totals.gene_counts)
        other._keep_cells(source, store, geometry, swept, np.arange(self.n_factors_))
        other._describe(blocks, store)
        other.notes_.append("These cells were projected: the weights are those of an earlier fit.")
        return other

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to one HDF5 file. An earlier file is replaced only by a whole one."""
        check_is_fitted(self)
        saving.save(self, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "FISHFactor":
        return saving.load(cls, path)

    def _backend(self, scheduler: Any, work_dir: Any) -> AbstractContextManager[Backend]:
        if self.device == "cuda":
            check_gpu()
        return open_backend(self.n_jobs, scheduler, work_dir)

    def _start(
        self, blocks: list[Block], n_genes: int, seed: int, run: Mapper
    ) -> tuple[Shared, dict[str, Any] | None]:
        """Where learning starts and, as plain data, the evidence for its number of factors."""
        if self.n_factors == "auto":
            most = min(self.max_factors, n_genes)
            shared, evidence = choose_rank(
                blocks, n_genes, most, self.smoothness, seed, run, self.device
            )
            return shared, evidence.to_dict("tight")
        if self.n_factors > n_genes:
            raise InputError(
                f"There are more factors ({self.n_factors}) than genes ({n_genes}). Ask for fewer "
                "factors, or keep more genes."
            )
        embedding = embed_genes(blocks, n_genes, self.n_factors - 1, run)
        weights = first_weights(embedding, self.n_factors, seed)
        return Shared.around(weights, self.dimensions, self.smoothness), None

    def _learn(self, blocks: list[Block], start: Shared, run: Mapper) -> Learned:
        def learn_from(shared: Shared) -> Learned:
            return learn(blocks, shared, run, self.max_iter, self.tol, self.device)

        return learn_followed(learn_from, start) if self.n_factors == "auto" else learn_from(start)

    def _keep_evidence(self, evidence: dict[str, Any] | None, n_tried: int) -> None:
        self.rank_evidence_ = None
        if evidence is not None:
            trials = pd.DataFrame.from_dict(evidence, "tight")
            self.rank_evidence_ = trials.assign(chosen=trials.index == self.n_factors_)
        if self.n_factors_ < n_tried:
            self.notes_.append(
                f"Held-out molecules favoured {n_tried} factors, but genes went on to follow only "
                f"{self.n_factors_}."
            )

    def _keep_weights(self, shared: Shared, totals: Totals, genes: pd.Index) -> Rows:
        """The final weights, from every cell's votes. Returns the factors by falling share."""
        weights, pseudocounts = posterior(totals.tally, shared.weights)
        shared = replace(shared, weights=weights, pseudocounts=pseudocounts)
        order = np.argsort(-totals.gene_counts @ weights, kind="stable")
        names = [f"factor_{k + 1}" for k in range(len(order))]
        self._shared, self.n_factors_ = shared.reordered(order), len(order)
        self._gene_shares = totals.gene_counts / totals.gene_counts.sum()
        self.weights_ = pd.DataFrame(self._shared.weights, genes, names)
        self.weights_sd_ = pd.DataFrame(weight_sd(totals.tally, shared)[:, order], genes, names)
        self.genes_ = gene_table(self.weights_, self.weights_sd_, totals.gene_counts)
        return order

    def _keep_cells(
        self, source: Molecules, store: CellStore, geometry: Geometry, swept: Swept, order: Rows
    ) -> None:
        self._atlas = Atlas.of(swept.blocks, order, store.cells.index)
        shares = pd.DataFrame(swept.shares[:, order], swept.cells.index, self.weights_.columns)
        self.cells_, self.skipped_cells_ = cell_tables(
            store, swept.cells, shares, self.min_molecules
        )
        self.factors_ = pd.DataFrame(
            np.exp(self._shared.log_scales),
            self.weights_.columns.rename("factor"),
            SCALE_NAMES[: self.dimensions],
        )
        counts = swept.totals.gene_counts
        self.factors_.insert(0, "share", counts @ self._shared.weights / counts.sum())
        self._spillover, self.types_ = store.spillover, store.types
        self.n_read_, self.formats_ = source.n_read, source.formats
        self.dropped_, self.notes_ = describe_fit(source, store, geometry, swept, self.dimensions)

    def _describe(self, blocks: list[Block], store: CellStore) -> None:
        """What the learning blocks, which are a fair sample of the cells, say of each factor."""
        factors, names = self.factors_.index, self._atlas.names
        profiles, patterns = describe_factors(self._atlas, len(blocks))
        spillover = measure_spillover(blocks, names, self.cells_, self.weights_, store.share_chosen)
        self.profiles_ = profiles.set_axis(self.weights_.columns, axis=1)
        self.factors_ = patterns.join(spillover).set_axis(factors).join(self.factors_)
        self.notes_ += spillover_notes(self.factors_)
        self.examples_ = example_molecules(blocks, names, self.weights_.index)

"""FISHFactor as users call it: settings, labels and checks around the steps of the fit."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import asdict, replace
from os import PathLike
from typing import Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from factorloom.backend import Backend, Checkpoints, Scheduler, open_backend
from factorloom.cells import saving
from factorloom.cells.arrays import Floats, check_gpu
from factorloom.cells.differential import gene_tests, pairs, states
from factorloom.cells.differential.comparison import Comparison, compare_groups, shares_by_sample
from factorloom.cells.differential.groups import Question
from factorloom.cells.fitted.anatomy import FactorImages, factor_images, radii_at
from factorloom.cells.fitted.cells import FittedBlock, Located, Rows, require_columns
from factorloom.cells.fitted.final_pass import (
    SCALE_NAMES,
    CellResults,
    GeneResults,
    cell_results,
    cluster_genes,
    final_pass,
    gene_results,
    rank_evidence,
    why_not_converged,
)
from factorloom.cells.model.fit import learn
from factorloom.cells.model.prior import GlobalParams
from factorloom.cells.model.start import choose_start
from factorloom.cells.settings import FitSettings, check_settings
from factorloom.cells.store import (
    CellChoice,
    CellStore,
    OutlineInput,
    Selection,
    cell_filter,
    check_panels,
    learning_blocks,
    open_store,
)
from factorloom.codes import chosen_labels, encode_labels
from factorloom.io.molecules.reader import Molecules, MoleculesLike, read_molecules
from factorloom.parallel import seed_of
from factorloom.tissue.estimator import Spillover


class FISHFactor(BaseEstimator):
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
    merge_repeats : "auto", True or False
        Whether close detections of one gene count as one molecule. "auto" merges them where they
        look like repeated detections, and True also where they look like foci.
    genes : labels, optional
        Fit only these.
    min_mean_count : float
        Leave out genes with fewer molecules a cell on average. The paper used 30. By default
        all stay, as the prior of the weights keeps rare genes in check.
    min_molecules : int
        Skip cells with fewer.
    max_factors : int
        The most that "auto" tries.
    max_iter : int
        The most iterations of learning.
    tol : float
        Learning stops when the weights' root mean square change in an iteration stays under this.
    n_jobs : int, optional
        Threads; by default all that the process may use. The result does not depend on it.
    device : "cpu" or "cuda"
        "cuda" needs the `gpu` extra and an NVIDIA GPU.
    random_state : int or None
        Seeds the start, the held-out molecules and the removal of spill-over.

    Attributes
    ----------
    n_factors_ : int
    weights_, weights_sd_ : DataFrame, genes x factors
        The share of a gene's molecules from each factor, and its posterior standard deviation.
    genes_ : DataFrame
        Each gene's molecules, leading factor, cluster, and whether its weights are well determined.
        With `test_genes`, also the columns of `factorloom.test_genes`.
    genes_by_type_ : DataFrame or None
        With `test_genes`, in tissue: those columns for each gene in each cell type.
    cells_ : DataFrame
        Each fitted cell's molecules, area, share of each factor, and `fit`: the mean
        leave-one-out log density of its molecules, over that of an even spread; and measures of
        its shape, such as `elongation`. In tissue, also its `type` and `foreign_share`.
    types_ : DataFrame or None
        In tissue, each cell type's cells, foreign share and markers.
    skipped_cells_ : Series
        Why each other cell was not fitted.
    factors_ : DataFrame
        Each factor's `pattern` in a word, its `difference` from others of that word, whether it
        still shows `spillover` from neighbouring cells (missing if unchecked), its `share` of all
        molecules, and its typical scales.
    profiles_ : DataFrame, radii x factors
        Each factor's mean from the nucleus's middle (-1), past its edge (0), to the membrane (1);
        without nuclei, from the cell's middle (0) to its edge (1).
    examples_ : DataFrame
        The molecules of a few typical cells, which the report draws.
    rank_evidence_ : DataFrame or None
        The held-out gain of each number of factors that "auto" tried.
    objective_ : ndarray of shape (n_iter_,)
        In each iteration, the mean leave-one-out log density of the learning cells' molecules,
        over that of an even spread. It is empty in a model from a file of format 1.
    n_read_, dropped_, notes_
        Molecules read, those left out by reason, and sentences on how the input was used.
    converged_ : bool
    n_iter_ : int

    Examples
    --------
    >>> import factorloom as fl
    >>> molecules = fl.simulate_cells(5, 20, molecules=500).molecules
    >>> model = fl.FISHFactor(3).fit(molecules)
    >>> model.weights_.shape
    (20, 3)
    >>> bool(model.objective_[-1] > model.objective_[0])
    True
    """

    genes_: pd.DataFrame
    _params: GlobalParams

    def __init__(
        self,
        n_factors: int | Literal["auto"] = "auto",
        *,
        dimensions: int = 2,
        smoothness: float = 1.5,
        spillover: Literal["auto", "keep"] | Spillover = "auto",
        merge_repeats: Literal["auto"] | bool = "auto",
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
        self.merge_repeats = merge_repeats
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
        molecules: MoleculesLike,
        y: None = None,
        *,
        outlines: OutlineInput = None,
        cells: CellChoice = None,
        work_dir: str | PathLike[str] | None = None,
        scheduler: Scheduler = None,
        test_genes: bool = False,
    ) -> Self:
        """Learn the weights, and the factors of every cell.

        Parameters
        ----------
        molecules : DataFrame, or whatever `read_molecules` takes
            A row for each molecule: x, y, [z], gene and cell.
        y : None
            Ignored, as by scikit-learn's unsupervised estimators.
        outlines : optional
            Of cells and nuclei, as `read_outlines` takes them.
        cells : labels, or a function, optional
            Fit only these. A function takes the table of cells, with their types, and returns a
            boolean for each, as in `lambda cells: cells["type"] == "type_1"`.
        work_dir : path, optional
            A folder for one fit's finished work, from which the same call resumes. Delete it once
            the model is saved.
        scheduler : Dask client or address, optional
            Its workers fit the cells.
        test_genes : bool
            Add the results of `test_genes` to `genes_`; from a sample of a slide's cells.

        Returns
        -------
        FISHFactor
            This model, fitted.

        Examples
        --------
        >>> import factorloom as fl
        >>> cells = fl.simulate_cells(5, 20, molecules=500)
        >>> model = fl.FISHFactor(3).fit(cells.molecules, outlines=cells.outlines)
        >>> len(model.cells_)
        5
        """
        settings = self._settings()
        source = read_molecules(molecules, outlines=outlines)
        selection = self._selection(cells)
        if self.n_factors != "auto":
            selection = replace(selection, n_factors=self.n_factors)

        with self._backend(scheduler, work_dir) as backend:
            store = open_store(source, selection, backend, self.spillover, settings.seed)
            checkpoints = Checkpoints.open(
                backend.folder, "cells", lambda: (store.fingerprint(), asdict(settings))
            )
            imaging, blocks = learning_blocks(store)
            if self.n_factors != 1:
                check_panels(store, blocks)
            start = checkpoints.remember(
                "start", lambda: choose_start(blocks, len(store.genes), settings, backend.run)
            )
            learned = checkpoints.remember(
                "learned", lambda: learn(blocks, start.params, settings, backend.run)
            )
            final = final_pass(
                store, imaging, learned.params, blocks, learned.posteriors, checkpoints
            )
            tests, by_type = (
                gene_tests.sampled_tests(store, imaging) if test_genes else (None, None)
            )

        genes = gene_results(final.totals, learned.params, store.genes)
        self._keep_genes(genes)
        self._keep_cells(
            cell_results(source, store, imaging, blocks, final, self._params, genes.factor_order)
        )
        self.objective_ = learned.objective
        self.n_iter_ = len(learned.objective)
        self.converged_ = learned.converged
        self.rank_evidence_, rank_notes = rank_evidence(start, self.n_factors_)
        self.notes_ += rank_notes
        if self.n_factors_ == 1 and gene_tests.one_gene_a_cell(self.examples_):
            self.genes_["well_determined"] = False
        self.genes_by_type_ = by_type
        if tests is not None:
            self.genes_ = gene_tests.with_tests(self.genes_, tests)
            self.notes_ += gene_tests.sample_notes(tests, len(self.cells_))
        if not self.converged_:
            message = why_not_converged(self.n_iter_, self.max_iter)
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def project(
        self,
        molecules: MoleculesLike,
        *,
        outlines: OutlineInput = None,
        cells: CellChoice = None,
        work_dir: str | PathLike[str] | None = None,
        scheduler: Scheduler = None,
    ) -> Self:
        """Fit the factors of other cells, with this model's weights.

        Parameters
        ----------
        molecules, outlines, cells, work_dir, scheduler
            As in `fit`.

        Returns
        -------
        FISHFactor
            A new model, of those cells. This one is left as it is.

        Examples
        --------
        >>> import factorloom as fl
        >>> molecules = fl.simulate_cells(5, 20, molecules=500).molecules
        >>> model = fl.FISHFactor(3).fit(molecules, cells=["cell_1", "cell_2", "cell_3"])
        >>> list(model.project(molecules, cells=["cell_4", "cell_5"]).cells_.index)
        ['cell_4', 'cell_5']
        """
        selection = self._fitted_selection(cells)
        source = read_molecules(molecules, outlines=outlines)
        seed = seed_of(self.random_state)
        with self._backend(scheduler, work_dir) as backend:
            store = open_store(source, selection, backend, self.spillover, seed, self._spillover)
            checkpoints = Checkpoints.open(
                backend.folder, "cells", lambda: (store.fingerprint(), asdict(self._params))
            )
            imaging, blocks = learning_blocks(store)
            final = final_pass(
                store, imaging, self._params, blocks, [None] * len(blocks), checkpoints
            )

        other = copy(self)
        untested = gene_tests.without_tests(self.genes_)
        other.genes_by_type_ = None
        other.genes_ = untested.assign(molecules=final.totals.gene_counts)
        same_order = np.arange(self.n_factors_)
        other._keep_cells(
            cell_results(source, store, imaging, blocks, final, self._params, same_order)
        )
        other.notes_.append("These cells were projected: the weights are those of an earlier fit.")
        return other

    def factors_at(self, points: pd.DataFrame | Molecules) -> pd.DataFrame:
        """The factors at any points of the fitted cells. Each has mean 1 over its cell.

        Parameters
        ----------
        points : DataFrame or Molecules
            Rows of cell, x, y and, for a fit in 3-D, z.

        Returns
        -------
        DataFrame, points x factors
            Outside the cell they fade to nearly 0. Rows of a skipped cell, or of none, are NaN.

        Examples
        --------
        >>> import factorloom as fl
        >>> molecules = fl.simulate_cells(5, 20, molecules=500).molecules
        >>> fl.FISHFactor(3).fit(molecules).factors_at(molecules[:10]).shape
        (10, 3)
        """
        return self._by_factor(points, lambda block, at, _: block.factors_at(at))

    def factors_sd_at(self, points: pd.DataFrame | Molecules) -> pd.DataFrame:
        """The posterior standard deviations of `factors_at`, given the weights.

        Parameters
        ----------
        points : DataFrame or Molecules
            As in `factors_at`.

        Returns
        -------
        DataFrame, points x factors
        """
        return self._by_factor(
            points, lambda block, at, _: block.factors_sd_at(at, self._params, self._gene_shares)
        )

    def factor_probabilities(self, molecules: pd.DataFrame | Molecules) -> pd.DataFrame:
        """The probability that each molecule came from each factor.

        Parameters
        ----------
        molecules : DataFrame or Molecules
            Rows of cell, gene, x, y, [z].

        Returns
        -------
        DataFrame, molecules x factors
            Each row sums to 1.
        """
        table = _as_table(molecules)
        weights, gene = self._weights_of(table)
        return self._by_factor(
            table, lambda block, at, rows: block.factor_probabilities(at, weights[gene[rows]])
        )

    def log_density(self, molecules: pd.DataFrame | Molecules) -> pd.Series:
        """The log density of each molecule's position, given its gene and fitted cell.

        Parameters
        ----------
        molecules : DataFrame or Molecules
            Rows of cell, gene, x, y, [z]. A gene that the model lacks has the mean weights.

        Returns
        -------
        Series, a value for each molecule
            The density is per unit area (or volume) of the input.

        Examples
        --------
        >>> import factorloom as fl
        >>> molecules = fl.simulate_cells(5, 20, molecules=500).molecules
        >>> model = fl.FISHFactor(3).fit(molecules[::2])
        >>> round(model.log_density(molecules[1::2]).mean())
        -5
        """
        table = _as_table(molecules)
        weights, gene = self._weights_of(table)

        def answer(block: FittedBlock, at: Located, rows: Rows) -> Floats:
            return block.log_density(at, weights.take(gene[rows], axis=0))

        values = self._fitted_cells.evaluate(table, self.dimensions, 1, answer, self.n_jobs)
        return pd.Series(values[:, 0], table.index, name="log_density")

    def score(self, molecules: pd.DataFrame | Molecules, y: None = None) -> float:
        """The mean of `log_density`.

        Parameters
        ----------
        molecules : DataFrame or Molecules
            As in `log_density`; usually held out of the fit.
        y : None
            Ignored.

        Returns
        -------
        float
        """
        return float(self.log_density(molecules).mean())

    def radii_at(self, points: pd.DataFrame | Molecules) -> pd.Series:
        """Where points lie along `profiles_`.

        Parameters
        ----------
        points : DataFrame or Molecules
            Rows of cell, x and y.

        Returns
        -------
        Series, a value for each point
            In the units of the index of `profiles_`, and NaN where unknown.
        """
        check_is_fitted(self)
        table = _as_table(points)
        radii = self.profiles_.index
        values = self._fitted_cells.evaluate(
            table, 2, 1, lambda block, at, _: radii_at(block, at, nuclear=radii[0] < 0), self.n_jobs
        )
        return pd.Series(values[:, 0], table.index, name=radii.name)

    def factor_images(self, cell: object, pixels: int = 100) -> FactorImages:
        """One cell's factors as images, in the input's coordinates.

        Parameters
        ----------
        cell : label
            Of a fitted cell.
        pixels : int
            Along the image's long side.

        Returns
        -------
        FactorImages
            Its `values` are (factors, y, x), and NaN outside the cell.
        """
        check_is_fitted(self)
        return factor_images(*self._fitted_cells.find(cell), pixels)

    def cell_scales(self) -> pd.DataFrame:
        """Each cell's own scales of the Gaussian processes.

        Returns
        -------
        DataFrame, (cell, factor) x scales
            The scales are as in `factors_`.
        """
        check_is_fitted(self)
        cells, log_scales = self._fitted_cells.log_scales()
        index = pd.MultiIndex.from_product([cells, self.factors_.index])
        values = np.exp(log_scales).reshape(len(index), -1)
        return pd.DataFrame(values, index, SCALE_NAMES[: self.dimensions])

    def gene_clusters(self, n_clusters: int | None = None) -> pd.Series:
        """Clusters of genes with like weights, by Ward's method.

        Parameters
        ----------
        n_clusters : int, optional
            By default as many as factors.

        Returns
        -------
        Series, a value for each gene
            Clusters are numbered from 1, in the order of their leading factors.
        """
        check_is_fitted(self)
        return cluster_genes(self.weights_, self.weights_sd_, n_clusters or self.n_factors_)

    def test_genes(
        self,
        molecules: MoleculesLike,
        *,
        outlines: OutlineInput = None,
        by: str | None = None,
        against: Literal["auto", "others", "even"] = "auto",
        cells: CellChoice = None,
    ) -> pd.DataFrame:
        """Where each gene lies: `factorloom.test_genes` with this model's settings.

        Parameters
        ----------
        molecules, outlines, cells
            As in `fit`. The model need not be fitted.
        by, against
            As in `factorloom.test_genes`.

        Returns
        -------
        DataFrame, a row for each gene
            As from `factorloom.test_genes`.
        """
        check_settings(**self.get_params())
        with self._store(molecules, outlines, self._selection(cells)) as store:
            return gene_tests.table_of_tests(store, by, against)

    def compare(
        self,
        molecules: MoleculesLike,
        by: str,
        replicate: str | None = None,
        covariates: Sequence[str] | None = None,
        *,
        reference: object = None,
        continuous: bool | None = None,
        outlines: OutlineInput = None,
        cells: CellChoice = None,
        work_dir: str | PathLike[str] | None = None,
        scheduler: Scheduler = None,
    ) -> pd.DataFrame:
        """Test whether each gene's weights differ between groups of cells, or along a predictor.

        Parameters
        ----------
        molecules : DataFrame, or whatever `read_molecules` takes
            The fitted ones or others. For a sheet of cells, see `read_molecules`.
        by : str
            The column that holds each cell's group or a number, such as a dose. It may also be a
            column of `cells_`, such as "area", or "distance_to:TYPE".
        replicate : str, optional
            The column that holds its sample, which is then the unit, or "cell". Samples with cells
            in several groups are paired. By default it is `sample`, if a group has several.
        covariates : list of str, optional
            Columns to adjust for, such as a batch.
        reference : label, optional
            The group that the others are compared with; by default the first in sorted order.
        continuous : bool, optional
            Whether to test for a slope. By default, numbers that look like codes are groups.
        outlines, cells, scheduler
            As in `fit`.
        work_dir : path, optional
            A folder that a cluster's workers share. A comparison does not resume.

        Returns
        -------
        DataFrame, a row for each gene
            `gene`, `p_value`, `q_value`, and `shift_factor_1`, ...: the weights of `group`, less
            those of `reference`. Of several groups, it is the one that differs most clearly.
            The change that all genes share is in `comparison(...).overall`.

        Examples
        --------
        >>> import factorloom as fl
        >>> molecules = fl.simulate_cells(8, 20, molecules=300).molecules
        >>> molecules["mouse"] = molecules["cell"].cat.codes // 2
        >>> molecules["treated"] = molecules["mouse"] >= 2
        >>> model = fl.FISHFactor(3).fit(molecules)
        >>> table = model.compare(molecules, by="treated", replicate="mouse")
        >>> list(table.columns[:4])
        ['gene', 'p_value', 'q_value', 'shift_factor_1']
        """
        found = self.comparison(
            molecules,
            by,
            replicate,
            covariates,
            reference=reference,
            continuous=continuous,
            outlines=outlines,
            cells=cells,
            work_dir=work_dir,
            scheduler=scheduler,
        )
        for caution in found.cautions:
            warnings.warn(caution, UserWarning, stacklevel=2)
        return found.table

    def group_weights(
        self,
        molecules: MoleculesLike,
        by: str,
        replicate: str | None = None,
        *,
        covariates: Sequence[str] | None = None,
        reference: object = None,
        continuous: bool | None = None,
        outlines: OutlineInput = None,
        cells: CellChoice = None,
        work_dir: str | PathLike[str] | None = None,
        scheduler: Scheduler = None,
    ) -> pd.DataFrame:
        """Each group's weights, shrunk to `weights_`.

        Parameters
        ----------
        molecules, by, replicate, covariates, reference, continuous, outlines, cells
            As in `compare`.
        work_dir, scheduler
            As in `compare`.

        Returns
        -------
        DataFrame, (group, gene) x factors
        """
        found = self.comparison(
            molecules,
            by,
            replicate,
            covariates,
            reference=reference,
            continuous=continuous,
            outlines=outlines,
            cells=cells,
            work_dir=work_dir,
            scheduler=scheduler,
        )
        return found.weights

    def comparison(
        self,
        molecules: MoleculesLike,
        by: str,
        replicate: str | None = None,
        covariates: Sequence[str] | None = None,
        *,
        reference: object = None,
        continuous: bool | None = None,
        outlines: OutlineInput = None,
        cells: CellChoice = None,
        work_dir: str | PathLike[str] | None = None,
        scheduler: Scheduler = None,
    ) -> Comparison:
        """`compare`, `group_weights` and the change that all genes share, from one pass.

        Parameters
        ----------
        molecules, by, replicate, covariates, reference, continuous, outlines, cells
            As in `compare`.
        work_dir, scheduler
            As in `compare`.

        Returns
        -------
        Comparison
            With the `table` of `compare`, the `weights` of `group_weights`, `overall` and `shares`.
        """
        covariates = () if covariates is None else covariates
        question = Question(by, replicate, covariates, reference, continuous)
        # A distance may be to cells that are not chosen, so those are read too.
        read, choose = (None, cell_filter(cells)) if question.distances else (cells, None)
        selection = self._fitted_selection(read)
        with self._store(molecules, outlines, selection, scheduler, work_dir) as store:
            factors = self.weights_.columns
            return compare_groups(store, self._params, factors, self.cells_, question, choose)

    def sample_shares(
        self,
        molecules: MoleculesLike,
        by: str = "sample",
        *,
        outlines: OutlineInput = None,
        cells: CellChoice = None,
    ) -> pd.DataFrame:
        """Each sample's own weights, not shrunk.

        Parameters
        ----------
        molecules, outlines, cells
            As in `compare`.
        by : str
            The column that holds each cell's sample.

        Returns
        -------
        DataFrame, samples x (factor, gene)
            NaN where a sample has no molecule of a gene. `shares["factor_1"]` is samples x genes,
            as `FactorRegression` takes it.
        """
        with self._store(molecules, outlines, self._fitted_selection(cells)) as store:
            return shares_by_sample(store, self._params, self.weights_.columns, by)

    def gene_pairs(
        self,
        molecules: MoleculesLike,
        radius: pairs.Radius = "auto",
        *,
        genes: Collection[str] | None = None,
        outlines: OutlineInput = None,
        cells: CellChoice = None,
    ) -> pd.DataFrame:
        """Test whether two genes lie together more closely than their factors explain.

        Parameters
        ----------
        molecules, outlines, cells
            As in `compare`.
        radius : float or "auto"
            The distance in the plane up to which two molecules are close, in the input's units.
            "auto" is, in each cell, the radius that holds two other molecules on average.
        genes : labels, optional
            Test only the pairs among these. The other genes still serve for comparison.

        Returns
        -------
        DataFrame, a row for each pair of genes
            `gene_1`, `gene_2`, the `observed` and `expected` close pairs of molecules, their
            `ratio`, `p_value` and `q_value`. `attrs["radius"]` is the cells' median radius.
            Detections within `attrs["same_spot"]` may be misreads, and are not counted.

        Examples
        --------
        >>> import factorloom as fl
        >>> molecules = fl.simulate_cells(5, 20, molecules=500).molecules
        >>> table = fl.FISHFactor(3).fit(molecules).gene_pairs(molecules)
        >>> len(table), int((table["q_value"] < 0.05).sum())
        (190, 0)
        """
        with self._store(molecules, outlines, self._fitted_selection(cells)) as store:
            return pairs.gene_pairs(store, self._params, radius, genes)

    def cell_gene_scores(
        self, molecules: MoleculesLike, *, outlines: OutlineInput = None, cells: CellChoice = None
    ) -> pd.DataFrame:
        """Where each gene lies in each cell: its weights there, shrunk to those in all cells.

        Parameters
        ----------
        molecules, outlines, cells
            As in `compare`.

        Returns
        -------
        DataFrame, a row for each cell and gene with molecules
            `cell`, `gene`, `molecules`, the weights `factor_1`, ..., and their posterior standard
            deviations `factor_1_sd`, ...

        Examples
        --------
        >>> import factorloom as fl
        >>> molecules = fl.simulate_cells(5, 20, molecules=500).molecules
        >>> list(fl.FISHFactor(2).fit(molecules).cell_gene_scores(molecules).columns)
        ['cell', 'gene', 'molecules', 'factor_1', 'factor_2', 'factor_1_sd', 'factor_2_sd']
        """
        with self._store(molecules, outlines, self._fitted_selection(cells)) as store:
            return states.cell_gene_scores(store, self._params, self.weights_sd_)

    def cell_variation(
        self, molecules: MoleculesLike, *, outlines: OutlineInput = None, cells: CellChoice = None
    ) -> states.CellVariation:
        """`cell_gene_scores`, each gene's variation between cells, and an embedding of the cells.

        Parameters
        ----------
        molecules, outlines, cells
            As in `compare`.

        Returns
        -------
        CellVariation
            With the `scores`, the table of `genes`, and the `embedding`.
        """
        with self._store(molecules, outlines, self._fitted_selection(cells)) as store:
            seed = seed_of(self.random_state)
            return states.cell_variation(store, self._params, self.weights_sd_, seed)

    def find_states(
        self,
        molecules: MoleculesLike,
        n_states: int | Literal["auto"] = "auto",
        *,
        outlines: OutlineInput = None,
        cells: CellChoice = None,
    ) -> pd.Series:
        """Groups of cells, not known beforehand, whose weights differ.

        Parameters
        ----------
        molecules, outlines, cells
            As in `compare`.
        n_states : int or "auto"
            "auto" gives one state unless the cells fall into distinct groups.

        Returns
        -------
        Series, a value for each cell
            `state_1`, ..., from the commonest to the rarest.

        Examples
        --------
        >>> import factorloom as fl
        >>> molecules = fl.simulate_cells(5, 20, molecules=500).molecules
        >>> fl.FISHFactor(3).fit(molecules).find_states(molecules).nunique()
        1
        """
        return self.cell_states(molecules, n_states, outlines=outlines, cells=cells).states

    def cell_states(
        self,
        molecules: MoleculesLike,
        n_states: int | Literal["auto"] = "auto",
        *,
        outlines: OutlineInput = None,
        cells: CellChoice = None,
    ) -> states.CellStates:
        """`find_states`, with each cell's probabilities and each state's weights.

        Parameters
        ----------
        molecules, n_states, outlines, cells
            As in `find_states`.

        Returns
        -------
        CellStates
            With the `states`, their `probabilities` and `weights`, and the `genes` that differ.
        """
        with self._store(molecules, outlines, self._fitted_selection(cells)) as store:
            factors, seed = self.weights_.columns, seed_of(self.random_state)
            return states.find_states(store, self._params, factors, n_states, seed)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to one HDF5 file.

        Parameters
        ----------
        path : path
            An earlier file there is replaced only by a whole one.

        Examples
        --------
        >>> import factorloom as fl
        >>> model = fl.FISHFactor(3).fit(fl.simulate_cells(5, 20, molecules=500).molecules)
        >>> model.save("model.h5")
        >>> fl.load("model.h5").weights_.equals(model.weights_)
        True
        """
        check_is_fitted(self)
        saved = saving.SavedModel(
            settings=self.get_params(deep=False),
            results={name: getattr(self, name) for name in saving.RESULTS.values()},
            params=self._params,
            gene_shares=self._gene_shares,
            fitted_cells=self._fitted_cells,
            spillover=self._spillover,
        )
        saving.save(saved, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Open a model that `save` wrote. `factorloom.load` opens models of any kind.

        Parameters
        ----------
        path : path

        Returns
        -------
        FISHFactor
        """
        saved = saving.load(path)
        model = cls(**saved.settings)
        for name, value in saved.results.items():
            setattr(model, name, value)
        model._params = saved.params
        model._gene_shares = saved.gene_shares
        model._fitted_cells = saved.fitted_cells
        model._spillover = saved.spillover
        return model

    def _settings(self) -> FitSettings:
        check_settings(**self.get_params())
        return FitSettings(
            n_factors=self.n_factors,
            max_factors=self.max_factors,
            dimensions=self.dimensions,
            smoothness=self.smoothness,
            max_iter=self.max_iter,
            tol=self.tol,
            device=self.device,
            seed=seed_of(self.random_state),
        )

    def _selection(self, cells: CellChoice) -> Selection:
        return Selection(
            genes=chosen_labels(self.genes),
            min_mean_count=self.min_mean_count,
            min_molecules=self.min_molecules,
            dimensions=self.dimensions,
            cells=cell_filter(cells),
            device=self.device,
            merge_repeats=self.merge_repeats,
        )

    def _fitted_selection(self, cells: CellChoice) -> Selection:
        check_is_fitted(self)
        return replace(
            self._selection(cells),
            genes=self.weights_.index,
            keep_absent_genes=True,
            n_factors=self.n_factors_,
        )

    def _backend(
        self, scheduler: Scheduler, work_dir: str | PathLike[str] | None
    ) -> AbstractContextManager[Backend]:
        if self.device == "cuda":
            check_gpu()
        return open_backend(self.n_jobs, scheduler, work_dir)

    @contextmanager
    def _store(
        self,
        molecules: MoleculesLike,
        outlines: OutlineInput,
        selection: Selection,
        scheduler: Scheduler = None,
        work_dir: str | PathLike[str] | None = None,
    ) -> Iterator[CellStore]:
        """The molecules for a test or a comparison, which run on the CPU."""
        source = read_molecules(molecules, outlines=outlines)
        on_cpu = replace(selection, device="cpu")
        saved = getattr(self, "_spillover", None)
        with open_backend(self.n_jobs, scheduler, work_dir) as backend:
            yield open_store(
                source, on_cpu, backend, self.spillover, seed_of(self.random_state), saved
            )

    def _keep_genes(self, results: GeneResults) -> None:
        self.n_factors_ = len(results.factor_order)
        self.weights_ = results.weights
        self.weights_sd_ = results.weights_sd
        self.genes_ = results.genes
        self._params = results.params
        self._gene_shares = results.gene_shares

    def _keep_cells(self, results: CellResults) -> None:
        self.cells_ = results.cells
        self.skipped_cells_ = results.skipped_cells
        self.types_ = results.types
        self.factors_ = results.factors
        self.profiles_ = results.profiles
        self.examples_ = results.examples
        self.n_read_ = results.n_read
        self.formats_ = results.formats
        self.dropped_ = results.dropped
        self.notes_: list[str] = results.notes
        self._fitted_cells = results.fitted_cells
        self._spillover = results.spillover

    def _by_factor(
        self,
        points: pd.DataFrame | Molecules,
        answer: Callable[[FittedBlock, Located, Rows], Floats],
    ) -> pd.DataFrame:
        check_is_fitted(self)
        table = _as_table(points)
        values = self._fitted_cells.evaluate(
            table, self.dimensions, self.n_factors_, answer, self.n_jobs
        )
        return pd.DataFrame(values, table.index, self.weights_.columns, copy=False)

    def _weights_of(self, molecules: pd.DataFrame) -> tuple[Floats, Rows]:
        """The weights, with the prior's mean last for unknown genes, and each molecule's row."""
        check_is_fitted(self)
        require_columns(molecules, ["gene"])
        codes, labels = encode_labels(molecules["gene"])
        rows = np.append(self.weights_.index.get_indexer(labels), -1)[codes]
        prior = self._params.pseudocounts
        return np.vstack([self._params.weights, prior / prior.sum()]), rows


def _as_table(points: pd.DataFrame | Molecules) -> pd.DataFrame:
    return points if isinstance(points, pd.DataFrame) else read_molecules(points).to_pandas()

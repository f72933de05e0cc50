"""Spillover as users call it: settings, labels and checks around the model."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted

from factorloom.backend import Scheduler, open_backend
from factorloom.codes import encode_labels, normalise_labels
from factorloom.errors import InputError, name_some
from factorloom.io.model_file import fill, from_tree, open_model, read_tree, to_tree, write_model
from factorloom.io.molecules.reader import MoleculesLike, read_molecules
from factorloom.io.molecules.sources import GivenOutlines
from factorloom.io.studies.columns import find_columns
from factorloom.labels import NO_LABEL
from factorloom.parallel import in_background, seed_of
from factorloom.streaming import HeldMolecules, hold
from factorloom.tissue import cleaning
from factorloom.tissue.cleaning import MOST_TYPES, SectionModel, model_section
from factorloom.tissue.origins import given_table
from factorloom.tissue.results import SectionOrigins, summarise, write_molecules

Place = str | PathLike[str]
GivenTypes: TypeAlias = str | Mapping | pd.Series

# `counts_` has sparse columns where it would have more entries than this.
MOST_DENSE = 50_000_000


class Spillover(BaseEstimator):
    """Which molecules in a tissue's cells came from other cells, and the counts without them.

    A molecule is native if it comes from a cell of the type that holds it. Its probability of that
    follows from its gene, its neighbours' genes and its place in the cell.

    Parameters
    ----------
    n_types : int or "auto"
        "auto" keeps the types that predict their cells better than the others do.
    n_jobs : int, optional
        Threads; by default all that the process may use. The result does not depend on it.
    random_state : int or None

    Attributes
    ----------
    counts_ : DataFrame, cells x genes
        Whole numbers: each cell's native molecules, and those that clearly came from it.
        Its columns are sparse above 50 million entries.
    count_matrix_ : scipy.sparse.csr_array
        The same, with the rows of `cells_` and the columns `genes_`.
    cells_ : DataFrame
        Each cell's `type` and expected `foreign_share`; its `molecules`, those `removed` and
        `received`, and the number `cleaned` that results.
    types_ : DataFrame
        Each type's cells, mean foreign share and markers, and the types that count as the same.
    profiles_ : DataFrame, types x genes
        Each gene's share of a type's native molecules.
    uncleaned_counts_ : DataFrame, types x genes
        The molecules in each type's cells, as segmented.
    flows_ : DataFrame, types x origins
        The molecules removed from each type's cells, by their likeliest type or as ambient.
    examples_ : DataFrame
        The molecules of a few neighbouring cells, which the report draws.
    judged_ : bool
        False if the input is too sparse to tell types apart. The counts are then as segmented.
    n_read_, dropped_, notes_
        Molecules read, those left out by reason, and sentences on how the input was used.

    Examples
    --------
    >>> import factorloom as fl
    >>> tissue = fl.simulate_tissue(300)
    >>> fl.Spillover().fit(tissue.molecules).profiles_.shape
    (8, 300)
    """

    _model: SectionModel

    def __init__(
        self,
        n_types: int | Literal["auto"] = "auto",
        *,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.n_types = n_types
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(
        self,
        molecules: MoleculesLike,
        outlines: GivenOutlines | None = None,
        types: GivenTypes | None = None,
        *,
        write_to: Place | None = None,
        work_dir: Place | None = None,
        scheduler: Scheduler = None,
    ) -> "Spillover":
        """Find the cell types and the spill-over between them, and clean the counts.

        Parameters
        ----------
        molecules : DataFrame of x, y, [z], gene, cell, [in_nucleus]; or what `read_molecules`
            takes. Leave in the molecules that lie in no cell.
        outlines : of cells and nuclei, as `read_outlines` takes them.
        types : the name of a column, or a Series or dict by cell, optional
            Known cell types. A cell without one gets the likeliest, or a new one. So does a cell
            whose genes contradict its label, but only for the cleaning: see `cleaned_as`.
        write_to : path, optional. A Parquet file for every molecule and its origin.
        work_dir, scheduler : as in `FISHFactor.fit`.

        Returns
        -------
        The model itself.
        """
        return self._clean(molecules, outlines, types, None, write_to, work_dir, scheduler)

    def project(
        self,
        molecules: MoleculesLike,
        *,
        outlines: GivenOutlines | None = None,
        write_to: Place | None = None,
        work_dir: Place | None = None,
        scheduler: Scheduler = None,
    ) -> "Spillover":
        """Clean another section with these types, and any that only it has.

        Parameters
        ----------
        molecules, outlines, write_to, work_dir, scheduler : as in `fit`.

        Returns
        -------
        Spillover
            A new model, with the other section's counts and cells.

        Examples
        --------
        >>> import factorloom as fl
        >>> molecules = fl.simulate_tissue(400).molecules
        >>> left = molecules["x"] < molecules["x"].median()
        >>> right = fl.Spillover().fit(molecules[left]).project(molecules[~left])
        >>> right.counts_.shape[1]
        300
        """
        check_is_fitted(self)
        return clone(self)._clean(
            molecules, outlines, None, self._model, write_to, work_dir, scheduler
        )

    def origins(
        self, molecules: MoleculesLike, *, outlines: GivenOutlines | None = None
    ) -> pd.DataFrame:
        """Where each molecule came from: the fitted ones, or another section's as in `project`.

        Parameters
        ----------
        molecules, outlines : as in `fit`.

        Returns
        -------
        DataFrame with a row for each row of the input, in its order
            `native`: the probability that it comes from a cell of the type that holds it; 0 if
            none does. `type`: its likeliest type; missing if it is ambient. `cell`: the holder if
            it is native, or else the neighbour that it clearly came from; missing if there is none.
            Unassigned molecules get one too, but are never in `counts_`.

        Examples
        --------
        >>> import factorloom as fl
        >>> molecules = fl.simulate_tissue(200).molecules
        >>> list(fl.Spillover().fit(molecules).origins(molecules))
        ['native', 'type', 'cell']
        """
        check_is_fitted(self)
        source = read_molecules(molecules, outlines=outlines)
        with open_backend(self.n_jobs) as backend:
            held = hold(source, backend, unassigned=True, numbered=True)
            found = model_section(held, seed_of(self.random_state), saved=self._model)
            table = SectionOrigins.of(held, *found).by_input_row()
        return table.set_axis(molecules.index) if isinstance(molecules, pd.DataFrame) else table

    @cached_property
    def counts_(self) -> pd.DataFrame:
        matrix, labels = self.count_matrix_, (self.cells_.index, self.genes_)
        if len(self.cells_) * len(self.genes_) > MOST_DENSE:
            return pd.DataFrame.sparse.from_spmatrix(matrix, *labels)
        return pd.DataFrame(matrix.toarray(), *labels)

    def save(self, path: Place) -> None:
        """Write the model to one HDF5 file. An earlier file is replaced only by a whole one."""
        check_is_fitted(self)
        labelled = self._model.labels is not None
        cells = cleaning.own_columns(
            self.cells_, [*cleaning.CELL_COLUMNS, *["cleaned_as"] * labelled]
        )
        tree = {
            "settings": to_tree(self, cleaning.SETTINGS),
            "results": to_tree(self, cleaning.RESULTS) | {"cells": cells},
            "counts": to_tree(self.count_matrix_, cleaning.COUNTS),
            "spillover": cleaning.model_to_tree(self._model),
        }
        write_model(path, cleaning.KIND, tree)

    @classmethod
    def load(cls, path: Place) -> "Spillover":
        """Open a file that `save` wrote."""
        with open_model(path, cleaning.KIND) as root:
            tree = read_tree(root)
            model = cls(**from_tree(tree["settings"], cleaning.SETTINGS))
            fill(model, tree["results"], cleaning.RESULTS)
            arrays = tuple(from_tree(tree["counts"], cleaning.COUNTS).values())
            model.count_matrix_ = sparse.csr_array(arrays, (len(model.cells_), len(model.genes_)))
            model._model = cleaning.model_from_tree(tree["spillover"])
        return model

    def _wanted_types(self) -> int | None:
        if self.n_types == "auto":
            return None
        if not isinstance(self.n_types, Integral) or not 1 <= self.n_types <= MOST_TYPES:
            raise InputError(
                f'n_types must be "auto" or a whole number from 1 to {MOST_TYPES}, not '
                f"{self.n_types!r}."
            )
        return int(self.n_types)

    def _clean(
        self,
        molecules: MoleculesLike,
        outlines: GivenOutlines | None,
        types: GivenTypes | None,
        saved: SectionModel | None,
        write_to: Place | None,
        work_dir: Place | None,
        scheduler: Scheduler,
    ) -> "Spillover":
        n_types, seed = self._wanted_types(), seed_of(self.random_state)
        if n_types and types is not None:
            raise InputError("Give types or a number of them as n_types, not both.")
        source = read_molecules(molecules, outlines=outlines)
        inputs = [each.path.resolve() for each in source.sources if each.path]
        if write_to and Path(write_to).expanduser().resolve() in inputs:
            raise InputError(f"{write_to} is an input. Give write_to another path.")
        with open_backend(self.n_jobs, scheduler, work_dir) as backend:
            held = hold(source, backend, unassigned=True, numbered=write_to is not None)
            labels = None if types is None else _labels(held, types)
            wanted = n_types if saved is None else None
            model, section = model_section(held, seed, n_types=wanted, labels=labels, saved=saved)
            judged = SectionOrigins.of(held, model, section)
            with in_background(self.n_jobs, 1) as start:
                if write_to:
                    start(write_molecules, judged, write_to)
                summary = summarise(judged)
        with suppress(AttributeError):
            del self.counts_
        self._model, self.judged_ = model, model.judged
        self.count_matrix_, self.genes_ = summary.counts, held.gene_names
        self.cells_, self.flows_, self.examples_ = summary.cells, summary.flows, summary.examples
        self.uncleaned_counts_, self.profiles_ = summary.uncleaned, model.profiles()
        self.types_ = model.describe(self.cells_["type"], self.cells_["foreign_share"])
        self.n_read_, self.formats_ = source.n_read, source.formats
        lost = int(self.cells_["removed"].sum() - self.cells_["received"].sum())
        self.dropped_ = source.dropped | ({"spill-over": lost} if lost else {})
        self.notes_ = [*source.notes, *model.notes]
        if labels is not None and model.parameters is not None:
            self.notes_ += _label_notes(labels.codes, judged.cell_types, model.parameters.alike)
        return self


def _labels(held: HeldMolecules, types: GivenTypes) -> pd.Categorical:
    """The type that the user gave each of the held cells."""
    cells = given_table(held)
    if isinstance(types, str):
        column = cells[find_columns([types], list(cells), "the types")[0]]
    elif isinstance(types, Mapping | pd.Series):
        column = pd.Series(types)
        if len(column) == held.source.n_rows != len(cells):
            raise InputError(
                "types has a value for each molecule. Give one for each cell, indexed by the "
                "cells, or the name of the column."
            )
        column = column.set_axis(normalise_labels(column.index))
        if not column.index.is_unique:
            repeated = name_some(column.index[column.index.duplicated()].unique())
            raise InputError(f"types has several values for {repeated}. Give one for each cell.")
        if not column.index.isin(cells.index).any():
            raise InputError(
                f"types names no cell of the input: it has {name_some(column.index, 3)}, and the "
                f"cells are {name_some(cells.index, 3)}."
            )
        column = column.reindex(cells.index)
    else:
        raise InputError("types must be a column's name, or a Series or dict from cell to type.")
    codes, names = encode_labels(column)
    labels = pd.Categorical.from_codes(codes, names)
    used = names[np.unique(codes[codes >= 0])].difference(NO_LABEL)
    if not 0 < len(used) <= MOST_TYPES:
        raise InputError(
            f"The cells are given {len(used):,} types, and there must be from 1 to {MOST_TYPES}. "
            "Check that the column holds cell types."
        )
    return labels.set_categories(used.sort_values())


def _label_notes(given: np.ndarray, used: np.ndarray, alike: np.ndarray) -> list[str]:
    numbers = {
        "Cells without a type, which got the likeliest": (given < 0).sum(),
        "Cells whose genes contradict their type, and which were cleaned as another": (
            (given >= 0) & ~alike[given, used]
        ).sum(),
    }
    return [f"{what}: {number:,}." for what, number in numbers.items() if number]

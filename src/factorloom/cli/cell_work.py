"""The work of the `cells` commands, and the files and words in which they give its results."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.exceptions import ConvergenceWarning

import factorloom as fl
from factorloom.cells.differential.gene_tests import FDR, with_tests
from factorloom.cells.estimator import FISHFactor
from factorloom.cli.cell_inputs import as_options
from factorloom.cli.common import Texts, say, split_names
from factorloom.codes import encode_labels
from factorloom.errors import InputError, name_some
from factorloom.io.molecules.reader import Molecules
from factorloom.io.numbers import parse_numbers
from factorloom.io.studies.columns import find_columns
from factorloom.io.tables import open_table
from factorloom.io.writers import write_count_matrix, write_csv
from factorloom.labels import label_text
from factorloom.parallel import in_background
from factorloom.report import cell_words, tissue
from factorloom.report.comparison import comparison_findings
from factorloom.tissue.estimator import Spillover

Settings = dict[str, Any]  # an estimator's, by name

_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_GENE_HEADINGS = ("gene", "genes", "symbol", "gene_symbol", "gene_name", "name", "x")


@dataclass(frozen=True)
class Run:
    """A command's molecules, the rules of --where, and its folders for results and for work."""

    molecules: Molecules
    rules: Sequence[str]
    folder: Path
    work: Path

    def fit(
        self, settings: Settings, genes: Texts, patterned: bool, scheduler: str | None
    ) -> FISHFactor:
        genes = chosen_genes(genes)
        model = FISHFactor(genes=genes, **settings)
        model.set_params(spillover=_spillover(settings["spillover"]))
        tests = self._choose_patterned(model) if patterned else None
        where: Settings = {"cells": self._cells, "work_dir": self.work, "scheduler": scheduler}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # it is said below, with options
            model.fit(self.molecules, test_genes=not patterned, **where)
        if tests is not None:
            model.genes_ = with_tests(model.genes_, tests)
            model.notes_.append(f"Of {len(tests):,} genes, only those with a pattern were fitted.")
            write_csv(tests, self.folder / "gene_tests.csv", index=False)
        if absent := [gene for gene in genes or () if gene not in self.molecules.gene_names]:
            model.notes_.append(f"Chosen genes that the input lacks: {name_some(absent, 10)}.")
        self._write_fit(model)
        return model

    def find_pairs(self, model: FISHFactor) -> None:
        try:
            table = model.gene_pairs(self.molecules, cells=self._cells)
        except InputError as error:  # which must not cost the finished fit
            say(f"Warning: Pairs were not tested. {as_options(str(error))}", error=True)
            return
        seen = table[table["observed"] > 0].sort_values("p_value", kind="stable")
        write_csv(seen, self.folder / "gene_pairs.csv", index=False)
        say(
            f"Pairs of genes that lie together, at a false discovery rate of {FDR}: "
            f"{(seen['q_value'] < FDR).sum():,} of {len(table):,}."
        )

    def project(self, saved: Path, settings: Settings, scheduler: str | None) -> None:
        where: Settings = {"cells": self._cells, "work_dir": self.work, "scheduler": scheduler}
        self._write_fit(_load(saved, settings).project(self.molecules, **where))

    def compare(
        self, saved: Path, settings: Settings, design: Settings, scheduler: str | None
    ) -> None:
        model = _load(saved, settings)
        work = None if scheduler is None else self.work  # only a cluster needs a shared folder
        where: Settings = {"cells": self._cells, "work_dir": work, "scheduler": scheduler}
        found = model.comparison(self.molecules, **design, **where)
        table = found.table.sort_values("p_value", kind="stable")
        write_csv(table, self.folder / "comparison.csv", index=False)
        write_csv(found.overall, self.folder / "overall.csv", index=False)
        write_csv(found.weights, self.folder / "group_weights.csv")
        if found.shares is not None:
            for factor in model.weights_:
                write_csv(found.shares[factor], self.folder / f"shares_{factor}.csv")
        say(*map(as_options, found.notes + found.cautions), "", *comparison_findings(model, found))
        fl.write_comparison_report(model, found, self.folder / "report.html", file="comparison.csv")

    def clean(
        self, settings: Settings, types: str | None, saved: Path | None, scheduler: str | None
    ) -> None:
        unfinished = self.folder / "unfinished.parquet"
        where: Settings = {"write_to": unfinished, "work_dir": self.work, "scheduler": scheduler}
        if saved is None:
            model = Spillover(**settings).fit(self.molecules, types=types, **where)
        else:
            model = Spillover.load(saved).set_params(n_jobs=settings["n_jobs"])
            model = model.project(self.molecules, **where)
        cells, counts = model.cells_, model.count_matrix_
        if self.rules:
            # As in a fit, a rule on a column that the user gave means that column.
            given = [name.removesuffix("_given") for name in cells if name.endswith("_given")]
            names = {n: f"{n}_found" for n in given} | {f"{n}_given": n for n in given}
            chosen = chosen_cells(self.rules, cells.rename(columns=names))
            cells, counts = cells[chosen], counts[chosen]
            say(f"The counts and cells.csv hold the {len(cells):,} chosen cells.")
        unfinished.rename(self.folder / "molecules.parquet")
        tables = {"cells.csv": cells, "types.csv": model.types_, "profiles.csv": model.profiles_.T}
        with in_background(model.n_jobs, 2) as start:
            start(write_count_matrix, counts, cells.index, model.genes_, self.folder)
            start(self._save, model, tables)
            _tell(tissue.what_was_read(model), tissue.findings(model), tissue.cautions(model))
            fl.write_spillover_report(model, self.folder / "report.html")

    @property
    def _cells(self) -> Callable[[pd.DataFrame], np.ndarray] | None:
        """A function, since the cells' types are known only after the cleaning."""
        return partial(chosen_cells, self.rules) if self.rules else None

    def _choose_patterned(self, model: FISHFactor) -> pd.DataFrame:
        """Set the model's genes to those with a pattern, and return the tests of all."""
        tests = model.test_genes(self.molecules, cells=self._cells)
        chosen = tests.loc[tests["q_value"] < FDR, "gene"].tolist()
        if len(chosen) < 2:
            raise InputError(
                f"Of {len(tests):,} genes, {len(chosen)} have a pattern at a false discovery rate "
                f"of {FDR}, which is too few to fit. Leave out --patterned."
            )
        model.set_params(genes=chosen)
        return tests

    def _write_fit(self, model: FISHFactor) -> None:
        tables = {
            "weights.csv": model.weights_,
            "genes.csv": model.genes_.join([model.weights_, model.weights_sd_.add_suffix("_sd")]),
            "cells.csv": model.cells_,
            "factors.csv": model.factors_,
            "profiles.csv": model.profiles_,
            "skipped_cells.csv": model.skipped_cells_.to_frame(),
        }
        if model.types_ is not None:
            tables["types.csv"] = model.types_
        if model.genes_by_type_ is not None:
            tables["genes_by_type.csv"] = model.genes_by_type_.set_index("gene")
        # Drawing holds Python's lock, which writing hardly needs.
        with in_background(model.n_jobs, 1) as start:
            start(self._save, model, tables)
            read = cell_words.what_was_read(model)
            _tell(read, cell_words.findings(model), cell_words.cautions(model))
            fl.write_cell_report(model, self.folder / "report.html", files=tables)

    def _save(self, model: FISHFactor | Spillover, tables: Mapping[str, pd.DataFrame]) -> None:
        model.save(self.folder / "model.h5")
        for name, table in tables.items():
            write_csv(table, self.folder / name)


def _tell(read: list[str], findings: list[str], cautions: list[str]) -> None:
    say(*map(as_options, read), "", *findings)
    say(*(f"Warning: {as_options(text)}" for text in cautions), error=True)


def _load(path: Path, settings: Settings) -> FISHFactor:
    model = FISHFactor.load(path)
    return model.set_params(**settings | {"spillover": settings["spillover"] or model.spillover})


def _spillover(given: str) -> str | Spillover:
    if given.lower() in ("auto", "keep"):
        return given.lower()
    if not Path(given).exists():
        raise InputError(
            f"--spillover takes auto, keep or a model of `cells clean`, not {given!r}."
        )
    return Spillover.load(given)


def chosen_genes(given: Sequence[str] | None) -> list[str] | None:
    if not given:
        return None
    genes = []
    for text in given:
        is_file = re.search(r"(?i)\.(csv|tsv|txt|xlsx?|parquet|gz)$", text) or _exists(text)
        genes += _genes_in(Path(text)) if is_file else split_names([text])
    return list(dict.fromkeys(genes))


def _exists(text: str) -> bool:
    return "," not in text and Path(text).is_file()


def _genes_in(path: Path) -> list[str]:
    """A table's column of genes, or else its first column, which may have no heading."""
    table = open_table(path)
    names = [name.lower() for name in table.names]
    headed = [names.index(name) for name in _GENE_HEADINGS if name in names]
    position = headed[0] if headed else 0
    listed = [gene for rows in table.batches([position]) for gene in rows.columns[0].to_pylist()]
    if not headed:
        listed = [*(table.names[:1] if listed else table.names), *listed]
    return [label_text(gene) for gene in listed if gene and str(gene).strip()]


def chosen_cells(rules: Sequence[str], cells: pd.DataFrame) -> np.ndarray:
    """Whether each cell meets every rule."""
    table = cells.assign(cell=cells.index)
    for rule in rules:
        parts = re.fullmatch(r"(.+?)(!=|<=|>=|==?|<|>)(.*)", rule)
        if parts is None:
            raise InputError(f"--where takes a rule such as type=T,B or 'size>50', not {rule!r}.")
        name = find_columns([parts[1].strip()], list(table), "--where")[0]
        if parts[2] in _COMPARISONS:
            table = table[_compare(table[name], parts[2], parts[3])]
        else:
            known = cells.index.to_series() if name == "cell" else cells[name]
            table = table[_is_among(known, parts[3])[table.index] != (parts[2] == "!=")]
        if table.empty:
            raise InputError(f"No cell is left after --where {rule}.")
    return cells.index.isin(table.index)


def _compare(values: pd.Series, sign: str, text: str) -> pd.Series:
    rule = f"--where {values.name}{sign}{text}"
    limit = parse_numbers(pa.array([text]), lambda _: rule)[0]
    written = pa.array(values.astype("string").replace({"True": "1", "False": "0"}))
    numbers = parse_numbers(written, lambda at: f"{rule} needs numbers. Cell {values.index[at]!r}")
    return getattr(pd.Series(numbers, values.index), _COMPARISONS[sign])(limit)


def _is_among(values: pd.Series, text: str) -> pd.Series:
    codes, labels = encode_labels(values)
    # A label may itself hold a comma, as in "T cell, CD4".
    wanted = [text.strip()] if text.strip() in labels else split_names([text])
    if unknown := [label for label in wanted if label not in labels]:
        raise InputError(
            f"No cell has {name_some(unknown)} as its {values.name}. "
            f"There are {name_some(labels, 12)}."
        )
    return pd.Series(codes, values.index).isin(labels.get_indexer(wanted))

"""The work of the `cells` commands, and the files and words in which they give its results."""

import warnings
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from factorloom.cells.differential.comparison import Comparison
from factorloom.cells.differential.gene_tests import FDR, with_tests
from factorloom.cells.estimator import FISHFactor
from factorloom.cli.cell_inputs import as_options
from factorloom.cli.common import say
from factorloom.errors import InputError, name_some
from factorloom.io.molecules.reader import Molecules
from factorloom.io.writers import write_csv
from factorloom.parallel import helper_threads
from factorloom.report import cell_words as words
from factorloom.report.cells import write_cell_report
from factorloom.report.comparison import comparison_findings, write_comparison_report
from factorloom.tissue.estimator import Spillover


def fit(
    molecules: Molecules,
    settings: dict[str, Any],
    options: dict[str, Any],
    patterned: bool,
    folder: Path,
) -> None:
    """`settings` are those of `FISHFactor`, and `options` those of its `fit`."""
    model = FISHFactor(**settings | {"spillover": _spillover(settings["spillover"])})
    tests = _choose_patterned(model, molecules, options["cells"]) if patterned else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # `write_model` says it, with options
        model.fit(molecules, test_genes=not patterned, **options)
    if tests is not None:
        model.genes_ = with_tests(model.genes_, tests)
        model.notes_.append(f"Of {len(tests):,} genes, only those with a pattern were fitted.")
        write_csv(tests, folder / "gene_tests.csv", index=False)
    if absent := [gene for gene in settings["genes"] or () if gene not in molecules.gene_names]:
        model.notes_.append(f"Chosen genes that the input lacks: {name_some(absent, 10)}.")
    write_model(model, folder)


def load(path: Path, settings: dict[str, Any]) -> FISHFactor:
    model = FISHFactor.load(path)
    return model.set_params(**settings | {"spillover": settings["spillover"] or model.spillover})


def _spillover(given: str) -> Any:
    if given.lower() in ("auto", "keep"):
        return given.lower()
    if not Path(given).exists():
        raise InputError(
            f"--spillover takes auto, keep or a model of `cells clean`, not {given!r}."
        )
    return Spillover.load(given)


def write_model(model: FISHFactor, folder: Path) -> None:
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

    def write_files() -> None:
        model.save(folder / "model.h5")
        for name, table in tables.items():
            write_csv(table, folder / name)

    # Drawing holds Python's lock, which writing hardly needs.
    with helper_threads(model.n_jobs, 1) as pool:
        writing = pool.submit(write_files)
        try:
            say(*map(as_options, words.what_was_read(model)), "", *words.findings(model))
            say(*(f"Warning: {as_options(text)}" for text in words.cautions(model)), error=True)
            write_cell_report(model, folder / "report.html", files=tables)
        finally:
            writing.result()


def write_comparison(model: FISHFactor, found: Comparison, folder: Path) -> None:
    table = found.table.sort_values("p_value", kind="stable")
    write_csv(table, folder / "comparison.csv", index=False)
    write_csv(found.weights, folder / "group_weights.csv")
    if found.shares is not None:
        for factor in model.weights_:
            write_csv(found.shares[factor], folder / f"shares_{factor}.csv")
    say(*found.notes, *found.cautions, "", *comparison_findings(model, found))
    write_comparison_report(model, found, folder / "report.html", file="comparison.csv")


def _choose_patterned(model: FISHFactor, molecules: Molecules, cells: Any) -> pd.DataFrame:
    """Set the model's genes to those with a pattern, and return the tests of all."""
    tests = model.test_genes(molecules, cells=cells)
    chosen = tests.loc[tests["q_value"] < FDR, "gene"].tolist()
    if len(chosen) < 2:
        raise InputError(
            f"Of {len(tests):,} genes, {len(chosen)} have a pattern at a false discovery rate of "
            f"{FDR}, which is too few to fit. Leave out --patterned."
        )
    model.set_params(genes=chosen)
    return tests

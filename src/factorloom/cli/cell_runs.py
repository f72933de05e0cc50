"""What each `cells` command does around its work: check its folder, and open its molecules."""

import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from factorloom.cells.settings import MAX_FACTORS
from factorloom.cli.cell_choice import chosen_cells, chosen_genes
from factorloom.cli.cell_inputs import Inputs
from factorloom.cli.common import results_in, split_names
from factorloom.errors import InputError
from factorloom.io.molecules.outlines import read_outlines
from factorloom.io.molecules.reader import Molecules, read_molecules

_WORK = ".factorloom-work"
FILES = (
    "model.h5", "weights.csv", "genes.csv", "cells.csv", "factors.csv", "profiles.csv",
    "skipped_cells.csv", "types.csv", "gene_tests.csv", "report.html",
)  # fmt: skip
CLEAN_FILES = (
    "model.h5", "matrix.mtx.gz", "features.tsv.gz", "barcodes.tsv.gz",
    "molecules.parquet", "cells.csv", "types.csv",
    "profiles.csv", "report.html",
)  # fmt: skip
COMPARISON_FILES = (
    "comparison.csv", "group_weights.csv", "report.html",
    *(f"shares_factor_{k + 1}.csv" for k in range(MAX_FACTORS)),
)  # fmt: skip


def fit(
    inputs: Inputs,
    output: Path,
    settings: dict[str, Any],
    genes: list[str] | None,
    overwrite: bool,
    scheduler: str | None,
    work_dir: Path | None,
    patterned: bool,
) -> None:
    given = [*inputs.files, *(genes or ()), settings["spillover"]]
    with _folders(output, work_dir, overwrite, given) as (folder, work):
        molecules, settings = _open(inputs), settings | {"genes": chosen_genes(genes)}
        # Importing the model and the plots takes seconds, in which other threads decode.
        with _reading_ahead(molecules, settings):
            from factorloom.cli import cell_results
        options = {"cells": _cells(inputs), "work_dir": work, "scheduler": scheduler}
        cell_results.fit(molecules, settings, options, patterned, folder)


def clean(
    inputs: Inputs,
    output: Path,
    settings: dict[str, Any],
    types: str | None,
    saved: Path | None,
    overwrite: bool,
    scheduler: str | None,
    work_dir: Path | None,
) -> None:
    with _folders(output, work_dir, overwrite, [*inputs.files, saved], CLEAN_FILES) as (
        folder,
        work,
    ):
        molecules = _open(inputs)
        with molecules.reading_ahead(settings["n_jobs"], unassigned=True, numbered=True):
            from factorloom.cli import clean_results
        options = {"work_dir": work, "scheduler": scheduler}
        clean_results.clean(molecules, settings, options, types, saved, _cells(inputs), folder)


def project(
    saved: Path,
    inputs: Inputs,
    output: Path,
    settings: dict[str, Any],
    overwrite: bool,
    scheduler: str | None,
    work_dir: Path | None,
) -> None:
    with _folders(output, work_dir, overwrite, [saved, *inputs.files]) as (folder, work):
        molecules = _open(inputs)
        with _reading_ahead(molecules, settings):
            from factorloom.cli import cell_results
        model = cell_results.load(saved, settings)
        cells = _cells(inputs)
        projected = model.project(molecules, cells=cells, work_dir=work, scheduler=scheduler)
        cell_results.write_model(projected, folder)


def compare(
    saved: Path,
    inputs: Inputs,
    output: Path,
    design: dict[str, Any],
    settings: dict[str, Any],
    overwrite: bool,
) -> None:
    protected = [saved, *inputs.files]
    with results_in(output, COMPARISON_FILES, overwrite=overwrite, inputs=protected) as folder:
        molecules = _open(inputs)
        with _reading_ahead(molecules, settings):
            from factorloom.cli import cell_results
        model = cell_results.load(saved, settings)
        found = model.comparison(molecules, cells=_cells(inputs), **design)
        cell_results.write_comparison(model, found, folder)


def _open(inputs: Inputs) -> Molecules:
    columns = {}
    for pair in inputs.column or ():
        role, equals, name = pair.partition("=")
        if not equals:
            raise InputError(f"--column takes ROLE=NAME, as in gene=target, not {pair!r}.")
        columns[role.strip().lower()] = name.strip() or None
    outlines: Any = inputs.outlines or None
    if outlines and inputs.no_outlines:
        raise InputError("Give --outlines or --no-outlines, not both.")
    if inputs.nuclei or inputs.pixel_size:
        nuclei: list[Any] = inputs.nuclei or [None] * len(outlines or ())
        if not outlines or len(nuclei) != len(outlines):
            raise InputError("--pixel-size needs --outlines, and so does each --nuclei.")
        size = inputs.pixel_size and inputs.pixel_size.split(",")
        outlines = [
            read_outlines(cells, nuclei=inner, pixel_size=size)
            for cells, inner in zip(outlines, nuclei, strict=True)
        ]
    if outlines and len(outlines) == 1:
        outlines = outlines[0]
    return read_molecules(
        inputs.paths,
        outlines=False if inputs.no_outlines else outlines,
        cells=inputs.cells,
        columns=columns,
        min_quality=inputs.min_quality,
        keep_controls=inputs.keep_controls,
        unassigned=split_names(inputs.unassigned),
        trust_outlines=inputs.trust_outlines,
        file_names=inputs.file_names,
        encoding=inputs.encoding,
    )


def _reading_ahead(molecules: Molecules, settings: dict[str, Any]) -> AbstractContextManager[None]:
    return molecules.reading_ahead(settings["n_jobs"], unassigned=settings["spillover"] != "keep")


def _cells(inputs: Inputs) -> Callable[[pd.DataFrame], Any] | None:
    """A function, since the cells' types are known only after the cleaning."""
    rules = inputs.where
    return (lambda cells: cells.index.isin(chosen_cells(cells, rules))) if rules else None


@contextmanager
def _folders(
    output: Path,
    work_dir: Path | None,
    overwrite: bool,
    inputs: list[Any],
    files: Collection[str] = FILES,
) -> Iterator[tuple[Path, Path]]:
    """Where to write the results, and the work from which an interrupted run resumes."""
    # A fit and a cleaning both write model.h5 and cells.csv, so neither can replace the other.
    for other, sign in (("fit", "weights.csv"), ("cleaning", "matrix.mtx.gz")):
        if sign not in files and all((output / name).exists() for name in (sign, "model.h5")):
            raise InputError(f"{output} holds the results of a {other}. Choose another with -o.")
    work = (results := output.expanduser().resolve()) / _WORK
    if work_dir is not None:
        work = work_dir.expanduser() / f"{_WORK}-{zlib.crc32(bytes(results)):08x}"
    with results_in(output, files, overwrite=overwrite, inputs=inputs, work=work) as folder:
        yield folder, work

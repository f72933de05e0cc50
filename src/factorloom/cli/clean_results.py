"""The work of `cells clean`, and the files and words in which it gives its results."""

from pathlib import Path
from typing import Any

from factorloom.cli.cell_inputs import as_options
from factorloom.cli.common import say
from factorloom.io.molecules.reader import Molecules
from factorloom.io.writers import write_count_matrix, write_csv
from factorloom.parallel import helper_threads
from factorloom.report import tissue as report
from factorloom.tissue.estimator import Spillover


def clean(
    molecules: Molecules,
    settings: dict[str, Any],
    options: dict[str, Any],
    types: str | None,
    saved: Path | None,
    cells: Any,
    folder: Path,
) -> None:
    """`settings` are those of `Spillover`, and `options` those of its `fit` and `project`."""
    options = options | {"write_to": folder / "unfinished.parquet"}
    if saved is None:
        model = Spillover(**settings).fit(molecules, types=types, **options)
    else:
        model = Spillover.load(saved).set_params(n_jobs=settings["n_jobs"])
        model = model.project(molecules, **options)
    table, counts = model.cells_, model.count_matrix_
    if cells is not None:
        # As in a fit, a rule on a column that the user gave means that column.
        given = [name.removesuffix("_given") for name in table if name.endswith("_given")]
        names = {n: f"{n}_found" for n in given} | {f"{n}_given": n for n in given}
        chosen = cells(table.rename(columns=names))
        table, counts = table[chosen], counts[chosen]
        say(f"The counts and cells.csv hold the {len(table):,} chosen cells.")
    options["write_to"].rename(folder / "molecules.parquet")

    def write_tables() -> None:
        model.save(folder / "model.h5")
        write_csv(table, folder / "cells.csv")
        write_csv(model.types_, folder / "types.csv")
        write_csv(model.profiles_.T, folder / "profiles.csv")

    # Drawing holds Python's lock, which writing hardly needs.
    with helper_threads(model.n_jobs, 2) as pool:
        matrix = pool.submit(write_count_matrix, counts, table.index, model.genes_, folder)
        tables = pool.submit(write_tables)
        try:
            say(*map(as_options, report.what_was_read(model)), "", *report.findings(model))
            say(*(f"Warning: {text}" for text in report.cautions(model)), error=True)
            report.write_spillover_report(model, folder / "report.html")
        finally:
            matrix.result()
            tables.result()

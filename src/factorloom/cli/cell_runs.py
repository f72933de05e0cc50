"""What the `cells` commands do: read, then fit, project or compare, and write the results."""

import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from factorloom.cells.estimator import MAX_FACTORS, FISHFactor
from factorloom.cells.genes.gene_tests import FDR, with_tests
from factorloom.cli.cell_choice import chosen_cells, chosen_genes
from factorloom.cli.cell_inputs import Inputs, as_options
from factorloom.cli.common import say, split_names
from factorloom.errors import InputError, name_some
from factorloom.io.molecules.reader import Molecules, read_molecules
from factorloom.io.results.output import results_folder, work_folder, write_csv
from factorloom.report import cell_words as words
from factorloom.report.cells import write_cell_report
from factorloom.report.comparison import comparison_findings, write_comparison_report

FILES = (
    "model.h5", "weights.csv", "genes.csv", "cells.csv", "factors.csv", "profiles.csv",
    "skipped_cells.csv", "gene_tests.csv", "report.html",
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
    scheduler: str | None = None,
    work_dir: Path | None = None,
    patterned: bool = False,
) -> None:
    protected = [*inputs.files, *(genes or ())]
    with _folders(output, work_dir, overwrite, protected) as (folder, work):
        molecules, cells = read(inputs)
        wanted = chosen_genes(genes)
        model = FISHFactor(genes=wanted, **settings)
        tests = _choose_patterned(model, molecules, cells) if patterned else None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # `_write` says it, with options
            model.fit(
                molecules, cells=cells, work_dir=work, scheduler=scheduler, test_genes=not patterned
            )
        if tests is not None:
            model.genes_ = with_tests(model.genes_, tests)
            model.notes_.append(f"Of {len(tests):,} genes, only those with a pattern were fitted.")
            write_csv(tests, folder / "gene_tests.csv", index=False)
        if absent := [gene for gene in wanted or () if gene not in molecules.gene_names]:
            model.notes_.append(f"Chosen genes that the input lacks: {name_some(absent, 10)}.")
        _write(model, folder)
    say(f"Open {output / 'report.html'}")


def project(
    saved: Path,
    inputs: Inputs,
    output: Path,
    settings: dict[str, Any],
    overwrite: bool,
    scheduler: str | None = None,
    work_dir: Path | None = None,
) -> None:
    protected = [saved, *inputs.files]
    with _folders(output, work_dir, overwrite, protected) as (folder, work):
        model = FISHFactor.load(saved).set_params(**settings)
        molecules, cells = read(inputs)
        _write(model.project(molecules, cells=cells, work_dir=work, scheduler=scheduler), folder)
    say(f"Open {output / 'report.html'}")


def compare(
    saved: Path,
    inputs: Inputs,
    output: Path,
    design: dict[str, Any],
    threads: int | None,
    overwrite: bool,
) -> None:
    protected = [saved, *inputs.files]
    with results_folder(output, COMPARISON_FILES, overwrite=overwrite, inputs=protected) as folder:
        model = FISHFactor.load(saved).set_params(n_jobs=threads)
        molecules, cells = read(inputs)
        found = model.comparison(molecules, cells=cells, **design)
        table = found.table.sort_values("p_value", kind="stable")
        write_csv(table, folder / "comparison.csv", index=False)
        write_csv(found.weights, folder / "group_weights.csv")
        if found.shares is not None:
            for factor in model.weights_:
                write_csv(found.shares[factor], folder / f"shares_{factor}.csv")
        say(*found.notes, *found.cautions, "", *comparison_findings(model, found))
        write_comparison_report(model, found, folder / "report.html", file="comparison.csv")
    say(f"Open {output / 'report.html'}")


def _choose_patterned(
    model: FISHFactor, molecules: Molecules, cells: pd.Index | None
) -> pd.DataFrame:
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


def read(inputs: Inputs) -> tuple[Molecules, pd.Index | None]:
    """The molecules, and the cells that --where chose."""
    columns = {}
    for pair in inputs.column or ():
        role, equals, name = pair.partition("=")
        if not equals:
            raise InputError(f"--column takes ROLE=NAME, as in gene=target, not {pair!r}.")
        columns[role.strip().lower()] = name.strip() or None
    outlines: Any = inputs.outlines or None
    if outlines and inputs.no_outlines:
        raise InputError("Give --outlines or --no-outlines, not both.")
    if outlines and len(outlines) == 1:
        outlines = outlines[0]
    molecules = read_molecules(
        inputs.paths,
        outlines=False if inputs.no_outlines else outlines,
        cells=inputs.cells,
        columns=columns,
        min_quality=inputs.min_quality,
        keep_controls=inputs.keep_controls,
        unassigned=split_names(inputs.unassigned),
        trust_outlines=inputs.trust_outlines,
    )
    return molecules, chosen_cells(molecules.cell_table, inputs.where) if inputs.where else None


@contextmanager
def _folders(
    output: Path, work_dir: Path | None, overwrite: bool, inputs: list[Any]
) -> Iterator[tuple[Path, Path]]:
    """Where to write the results, and the work from which an interrupted run resumes."""
    with (
        work_folder(output, work_dir) as work,
        results_folder(output, FILES, overwrite=overwrite, inputs=inputs, resumable=True) as folder,
    ):
        try:
            yield folder, work
        except KeyboardInterrupt:
            say("Stopped. The same command resumes from what was finished.", error=True)
            raise


def _write(model: FISHFactor, folder: Path) -> None:
    # Saving mostly waits for the disk, and the report is drawn meanwhile.
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(model.save, folder / "model.h5")
        _write_tables_and_report(model, folder)
        saving.result()


def _write_tables_and_report(model: FISHFactor, folder: Path) -> None:
    tables = {
        "weights.csv": model.weights_,
        "genes.csv": model.genes_.join([model.weights_, model.weights_sd_.add_suffix("_sd")]),
        "cells.csv": model.cells_,
        "factors.csv": model.factors_,
        "profiles.csv": model.profiles_,
        "skipped_cells.csv": model.skipped_cells_.to_frame(),
    }
    for name, table in tables.items():
        write_csv(table, folder / name)
    say(*map(as_options, words.what_was_read(model)), "", *words.findings(model))
    say(*(f"Warning: {as_options(text)}" for text in words.cautions(model)), error=True)
    write_cell_report(model, folder / "report.html", files=tables)

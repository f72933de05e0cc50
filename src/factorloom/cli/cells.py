"""`factorloom cells`: the options of fit, clean, project and compare."""

import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from factorloom.cells.settings import MAX_FACTORS
from factorloom.cli.cell_inputs import Inputs, as_options
from factorloom.cli.common import (
    Output,
    Overwrite,
    SavedModel,
    Seed,
    Texts,
    command_group,
    count_or_auto,
    flag,
    grouped,
    option,
    results_in,
    split_names,
)
from factorloom.errors import InputError

if TYPE_CHECKING:
    from factorloom.cli.cell_work import Run

_WORK = ".factorloom-work"
FILES = (
    "model.h5", "weights.csv", "genes.csv", "cells.csv", "factors.csv", "profiles.csv",
    "skipped_cells.csv", "types.csv", "gene_tests.csv", "genes_by_type.csv", "gene_pairs.csv",
    "report.html",
)  # fmt: skip
CLEAN_FILES = (
    "model.h5", "matrix.mtx.gz", "features.tsv.gz", "barcodes.tsv.gz",
    "molecules.parquet", "cells.csv", "types.csv",
    "profiles.csv", "report.html",
)  # fmt: skip
COMPARISON_FILES = (
    "comparison.csv", "overall.csv", "group_weights.csv", "report.html",
    *(f"shares_factor_{k + 1}.csv" for k in range(MAX_FACTORS)),
)  # fmt: skip

app = command_group(
    "Find subcellular patterns in single molecules, and the genes that follow them."
)

Factors = Annotated[str, option("N", "The number of factors.", "--factors", "-k")]
Dimensions = Annotated[int, typer.Option(min=2, max=3, metavar="2|3", help="3 uses z as well.")]
Genes = Annotated[Texts, option("A,B|FILE", "Fit only these genes. A file has one on each line.")]
MinMeanCount = Annotated[
    float,
    typer.Option(
        min=0, metavar="X", help="Leave out genes with fewer molecules a cell on average."
    ),
]
MergeRepeats = Annotated[
    bool | None,
    typer.Option(
        "--merge-repeats/--keep-repeats",
        help="Count close detections of one gene as one. By default, unless they are foci.",
    ),
]
MinMolecules = Annotated[int, typer.Option(min=4, metavar="N", help="Skip cells with fewer.")]
MaxIter = Annotated[int, typer.Option(min=1, metavar="N", help="The most rounds of learning.")]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="By default, one for each CPU.")
]
Device = Annotated[str, option("cpu|cuda", "cuda fits on an NVIDIA GPU.")]
Scheduler = Annotated[str | None, option("ADDRESS", "Fit the cells on this Dask cluster.")]
WorkDir = Annotated[
    Path | None, option("DIR", "Where to keep unfinished work. By default, in the results' folder.")
]


_SPILLOVER = "auto removes molecules that spilled in from other cells, and keep fits them too. "
Spill = Annotated[
    str, option("auto|keep|MODEL", f"{_SPILLOVER}A model.h5 of `cells clean` lends its types.")
]
ModelsSpill = Annotated[str | None, option("auto|keep", f"{_SPILLOVER}By default, as in the fit.")]


@app.command(short_help="Learn the factors, and each gene's weights.")
@grouped
def fit(
    inputs: Inputs,
    output: Output,
    factors: Factors = "auto",
    dimensions: Dimensions = 2,
    spillover: Spill = "auto",
    merge_repeats: MergeRepeats = None,
    genes: Genes = None,
    patterned: Annotated[
        bool, flag("--patterned", "Test all genes first, and fit only those with a pattern.")
    ] = False,
    pairs: Annotated[
        bool, flag("--pairs", "Also test which pairs of genes lie together: gene_pairs.csv.")
    ] = False,
    min_mean_count: MinMeanCount = 0,
    min_molecules: MinMolecules = 10,
    max_iter: MaxIter = 300,
    threads: Threads = None,
    device: Device = "cpu",
    scheduler: Scheduler = None,
    work_dir: WorkDir = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Learn the factors of every cell and each gene's weights; write tables and a report."""
    settings = {
        "n_factors": count_or_auto(factors, "--factors"),
        "dimensions": dimensions,
        "merge_repeats": "auto" if merge_repeats is None else merge_repeats,
        "spillover": spillover,
        "min_mean_count": min_mean_count,
        "min_molecules": min_molecules,
        "max_iter": max_iter,
        "n_jobs": threads,
        "device": device,
        "random_state": seed,
    }
    others = [*(genes or ()), spillover]
    with _running(inputs, output, FILES, overwrite, others, work_dir) as start:
        run = start(threads, unassigned=spillover != "keep")
        model = run.fit(settings, genes, patterned, scheduler)
        if pairs:
            run.find_pairs(model)


@app.command(short_help="Remove spill-over from a tissue's counts.")
@grouped
def clean(
    inputs: Inputs,
    output: Output,
    types: Annotated[
        str | None, option("COLUMN", "Known cell types: a column of the molecules or of --cells.")
    ] = None,
    n_types: Annotated[str, option("N", "The number of cell types to find.")] = "auto",
    model: Annotated[
        Path | None, option("MODEL", "Use the types in the model.h5 of another section's cleaning.")
    ] = None,
    threads: Threads = None,
    scheduler: Scheduler = None,
    work_dir: WorkDir = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Find cell types and each molecule's origin; write cleaned counts, tables and a report.

    scanpy.read_10x_mtx(DIR) and Seurat's Read10X(DIR) open the counts. --where applies after the
    cleaning, which needs every neighbour.
    """
    wanted = count_or_auto(n_types, "--n-types")
    if (types is not None) + (wanted != "auto") + (model is not None) > 1:
        raise InputError("Give only one of --types, --n-types and --model.")
    settings = {"n_types": wanted, "n_jobs": threads, "random_state": seed}
    with _running(inputs, output, CLEAN_FILES, overwrite, [model], work_dir) as start:
        start(threads, unassigned=True, numbered=True).clean(settings, types, model, scheduler)


@app.command(short_help="Fit other cells with a saved model's weights.")
@grouped
def project(
    model: SavedModel,
    inputs: Inputs,
    output: Output,
    spillover: ModelsSpill = None,
    threads: Threads = None,
    device: Device = "cpu",
    scheduler: Scheduler = None,
    work_dir: WorkDir = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit the factors of other cells, keeping a saved model's genes and weights."""
    settings = {"n_jobs": threads, "device": device, "spillover": spillover}
    with _running(inputs, output, FILES, overwrite, [model], work_dir) as start:
        start(threads, unassigned=spillover != "keep").project(model, settings, scheduler)


@app.command(short_help="Test what changes between groups of cells, or along a predictor.")
@grouped
def compare(
    model: SavedModel,
    inputs: Inputs,
    output: Output,
    by: Annotated[
        str, option("COLUMN", "A condition, a cell type, a dose, area, or distance_to:TYPE.")
    ],
    replicate: Annotated[
        str | None,
        option("COLUMN", "The unit, or cell. By default sample, if a group has several."),
    ] = None,
    covariates: Annotated[Texts, option("A,B", "Columns to adjust for, such as a batch.")] = None,
    reference: Annotated[
        str | None, option("GROUP", "Shifts are against it. By default, the first in sorted order.")
    ] = None,
    continuous: Annotated[
        bool | None,
        typer.Option(
            "--continuous/--groups", help="How to take numbers. By default, codes are groups."
        ),
    ] = None,
    spillover: ModelsSpill = None,
    threads: Threads = None,
    scheduler: Scheduler = None,
    work_dir: WorkDir = None,
    overwrite: Overwrite = False,
) -> None:
    """Test each gene, and all together, for a change of position; write tables and a report.

    Columns stand in the table of molecules, or in the sheet given with --cells. In tissue, `type`
    holds the cell types that the fit found.
    """
    design = {
        "by": by,
        "replicate": replicate,
        "covariates": split_names(covariates),
        "reference": reference,
        "continuous": continuous,
    }
    settings = {"n_jobs": threads, "spillover": spillover}
    with _running(inputs, output, COMPARISON_FILES, overwrite, [model], work_dir) as start:
        start(threads, unassigned=spillover != "keep").compare(model, settings, design, scheduler)


@contextmanager
def _running(
    inputs: Inputs,
    output: Path,
    files: Collection[str],
    overwrite: bool,
    others: list[Path | str | None],
    work_dir: Path | None,
) -> Iterator[Callable[..., "Run"]]:
    """Claim the folder, sparing the inputs and `others`; yield a function that starts to read."""
    # A fit and a cleaning both write model.h5 and cells.csv, so neither can replace the other.
    for other, sign in (("fit", "weights.csv"), ("cleaning", "matrix.mtx.gz")):
        present = all((output / name).exists() for name in (sign, "model.h5"))
        if present and "model.h5" in files and sign not in files:
            raise InputError(f"{output} holds the results of a {other}. Choose another with -o.")
    results = output.expanduser().resolve()
    work = results / _WORK
    if work_dir is not None:
        work = work_dir.expanduser() / f"{_WORK}-{zlib.crc32(bytes(results)):08x}"
    if "model.h5" not in files:  # so that a comparison spares the work of an unfinished fit
        work = work.with_name(f"{work.name}-compare")

    def start(threads: int | None, **wanted: bool) -> "Run":
        molecules = inputs.open()
        # Importing the model and the plots takes seconds, in which other threads decode.
        with molecules.reading_ahead(threads, **wanted):
            from factorloom.cli.cell_work import Run
        return Run(molecules, inputs.where or [], folder, work)

    try:
        with results_in(output, files, overwrite, [*inputs.files, *others], work) as folder:
            yield start
    except InputError as error:
        error.args = (as_options(str(error)),)
        raise

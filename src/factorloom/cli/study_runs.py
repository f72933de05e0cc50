"""What each `studies` command does around its work: check its folder, and read its tables."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from factorloom.cli.common import results_in
from factorloom.cli.studies import Checks, Removal
from factorloom.io.studies.files import ANNDATA_SUFFIXES
from factorloom.io.studies.reader import read_studies
from factorloom.parallel import helper_threads

APPLY_FILES = (
    "scores.csv", "specific_scores.csv", "log_likelihood.csv", "corrected.csv", "report.html",
)  # fmt: skip
FIT_FILES = (
    "model.h5", "loadings.csv", "loadings_detail.csv", "covariate_effects.csv",
    "covariate_tests.csv", "factors.csv", "strengths.csv", "views.csv", "outliers.csv",
    "variance_explained.csv", "noise_variance.csv", "validation.csv", "prediction.csv",
    "associations.csv", "held_out_predictions.csv", *APPLY_FILES,
)  # fmt: skip


def fit(
    tables: Sequence[Path],
    output: Path,
    reading: dict[str, Any],
    settings: dict[str, Any],
    remove: Removal,
    checks: Checks | None,
    overwrite: bool,
) -> None:
    inputs = [*tables, reading["samples"]]
    with results_in(output, FIT_FILES, overwrite=overwrite, inputs=inputs) as folder:
        # The model and the plots are imported meanwhile, unless reading has imports of its own.
        imports = any(table.suffix.lower() in ANNDATA_SUFFIXES for table in tables)
        with helper_threads(1 if imports else None, 1) as pool:
            results = pool.submit(import_module, "factorloom.cli.study_results")
            data = read_studies(tables, outcomes=checks.columns if checks else (), **reading)
            work = results.result()
        work.fit(data, reading, settings, remove, checks, folder)


def apply(
    saved: Path,
    tables: Sequence[Path],
    output: Path,
    reading: dict[str, Any],
    remove: Removal,
    overwrite: bool,
) -> None:
    inputs = [saved, *tables, reading["samples"]]
    with results_in(output, APPLY_FILES, overwrite=overwrite, inputs=inputs) as folder:
        from factorloom.cli import study_results

        study_results.apply(saved, tables, reading, remove, folder)

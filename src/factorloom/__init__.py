"""Probabilistic factor models for biomedicine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from factorloom.cells.differential.gene_tests import test_genes as test_genes
    from factorloom.cells.estimator import FISHFactor as FISHFactor
    from factorloom.cells.simulate import simulate_cells as simulate_cells
    from factorloom.cells.simulate import simulate_painted as simulate_painted
    from factorloom.errors import InputError as InputError
    from factorloom.io.molecules.outlines import read_outlines as read_outlines
    from factorloom.io.molecules.reader import read_molecules as read_molecules
    from factorloom.io.studies.reader import read_studies as read_studies
    from factorloom.loading import load as load
    from factorloom.report.cells import write_cell_report as write_cell_report
    from factorloom.report.comparison import write_comparison_report as write_comparison_report
    from factorloom.report.studies import write_study_report as write_study_report
    from factorloom.report.tissue import write_spillover_report as write_spillover_report
    from factorloom.scverse import annotate_cells as annotate_cells
    from factorloom.scverse import annotate_spatialdata as annotate_spatialdata
    from factorloom.scverse import annotate_studies as annotate_studies
    from factorloom.scverse import cells_to_anndata as cells_to_anndata
    from factorloom.studies.estimator import FactorRegression as FactorRegression
    from factorloom.studies.simulate import simulate_studies as simulate_studies
    from factorloom.studies.validation import validate_studies as validate_studies
    from factorloom.tissue.estimator import Spillover as Spillover
    from factorloom.tissue.simulate import simulate_tissue as simulate_tissue

__version__ = "0.2.0"

# Names are imported on first use, so that `factorloom --help` answers at once.
_HOMES = {
    "FISHFactor": "cells.estimator",
    "FactorRegression": "studies.estimator",
    "Spillover": "tissue.estimator",
    "InputError": "errors",
    "load": "loading",
    "simulate_cells": "cells.simulate",
    "simulate_painted": "cells.simulate",
    "simulate_studies": "studies.simulate",
    "simulate_tissue": "tissue.simulate",
    "test_genes": "cells.differential.gene_tests",
    "read_molecules": "io.molecules.reader",
    "read_outlines": "io.molecules.outlines",
    "read_studies": "io.studies.reader",
    "validate_studies": "studies.validation",
    "annotate_cells": "scverse",
    "annotate_spatialdata": "scverse",
    "cells_to_anndata": "scverse",
    "annotate_studies": "scverse",
    "write_cell_report": "report.cells",
    "write_comparison_report": "report.comparison",
    "write_spillover_report": "report.tissue",
    "write_study_report": "report.studies",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""Opening a saved model of either kind."""

from os import PathLike
from typing import TYPE_CHECKING

from factorloom.io.results.model_file import model_kind

if TYPE_CHECKING:
    from factorloom.cells.estimator import FISHFactor
    from factorloom.studies.estimator import FactorRegression


def load(path: str | PathLike[str]) -> "FISHFactor | FactorRegression":
    """Open a model written by `save`. The file holds data only, so no code in it can run."""
    # Each half is imported only when needed: a study model should not wait for Numba.
    if model_kind(path) == "FISHFactor":
        from factorloom.cells.estimator import FISHFactor

        return FISHFactor.load(path)
    from factorloom.studies.estimator import FactorRegression

    return FactorRegression.load(path)

"""Opening a saved model of any kind."""

from os import PathLike
from typing import TYPE_CHECKING

from factorloom.io.model_file import model_kind

if TYPE_CHECKING:
    from factorloom.cells.estimator import FISHFactor
    from factorloom.studies.estimator import FactorRegression
    from factorloom.tissue.estimator import Spillover


def load(path: str | PathLike[str]) -> "FISHFactor | FactorRegression | Spillover":
    """Open a model written by `save`. The file holds data only, so no code in it can run.

    Parameters
    ----------
    path : a model file of this or any earlier release.

    Returns
    -------
    A fitted FISHFactor, Spillover or FactorRegression.

    Examples
    --------
    >>> import factorloom as fl
    >>> fl.FactorRegression(2).fit(fl.simulate_studies().X).save("model.h5")
    >>> fl.load("model.h5").n_factors_
    2
    """
    # Each model is imported only when needed: a study model should not wait for Numba.
    kind = model_kind(path)
    if kind == "Spillover":
        from factorloom.tissue.estimator import Spillover

        return Spillover.load(path)
    if kind == "FISHFactor":
        from factorloom.cells.estimator import FISHFactor

        return FISHFactor.load(path)
    from factorloom.studies.estimator import FactorRegression

    return FactorRegression.load(path)

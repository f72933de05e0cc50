"""Checking a model's settings, and turning them into the engine's."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from factorloom.errors import InputError, name_some
from factorloom.studies.design import label_text
from factorloom.studies.engine import priors
from factorloom.studies.engine.data import Data
from factorloom.studies.engine.point_estimates import Hyperparameters
from factorloom.studies.engine.solve import Settings
from factorloom.studies.engine.state import Ranks
from factorloom.studies.fitted import MOST_SEARCHED

if TYPE_CHECKING:
    from factorloom.studies.estimator import FactorRegression

CHOICES = {
    "prior": ("nonlocal", "normal", "flat"),
    "likelihood": ("auto", "gaussian", "counts", "intensities"),
    "inference": ("variational", "map", "ml"),
    "criterion": ("bic", "aic"),
    "outliers": ("auto", "keep"),
}
# The share of the degrees of freedom that "auto" gives the factors of counts or very wide tables.
MOST_FOR_COUNTS = 1 / 3
POSITIVE = (
    "tol", "loading_tol", "max_iter", "max_factors", "spike_variance", "inclusion_a",
    "inclusion_b", "noise_df", "noise_scale", "coef_variance",
)  # fmt: skip


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {name_some(choices)}, not {value!r}.")


def check_settings(model: "FactorRegression") -> None:
    for name, choices in CHOICES.items():
        check_choice(name, getattr(model, name), choices)
    if isinstance(model.detection_limits, str):
        check_choice("detection_limits, if it is text,", model.detection_limits, ("auto",))
    for name in (*POSITIVE, *(() if model.slab_variance is None else ("slab_variance",))):
        value = getattr(model, name)
        if not isinstance(value, Real) or not 0 < float(value) < np.inf:
            raise InputError(f"{name} must be a positive number, not {value!r}.")


def engine_settings(model: "FactorRegression") -> Settings:
    # The flat prior has no slab, so any variance serves.
    slab_variance = model.slab_variance or priors.SLAB_VARIANCE.get(model.prior, 1.0)
    hyperparameters = Hyperparameters(
        model.spike_variance, slab_variance, model.inclusion_a, model.inclusion_b,
        model.noise_df, model.noise_scale, model.coef_variance,
    )  # fmt: skip
    return Settings(
        model.prior, model.inference, model.criterion, hyperparameters,
        model.tol, model.loading_tol, int(model.max_iter),
    )  # fmt: skip


def rank_bounds(model: "FactorRegression", data: Data, studies: list[Any]) -> Ranks:
    """The least and most columns that the settings and the table's size allow each group."""
    specific = model.n_specific
    if isinstance(specific, Mapping):
        given = {label_text(study): rank for study, rank in specific.items()}
        texts = [label_text(study) for study in studies]
        if absent := [text for text in texts if text not in given]:
            raise InputError(
                f"n_specific has no entry for study {name_some(absent)} (it names "
                f"{name_some(given)}). Give every study a number, or 'auto'."
            )
        wanted = [given[text] for text in texts]
    else:
        wanted = [specific] * len(studies)

    p, sizes = data.n_features, data.free_sizes
    room = np.minimum(np.floor(np.r_[sizes.sum(), sizes * ~data.tiny] + 1e-6), p).astype(int)
    # Beyond this many factors, a covariance has more parameters than entries (Ledermann's bound).
    identified = int((2 * p + 1 - np.sqrt(8 * p + 1)) / 2)
    most = np.minimum(room - 1, min(int(model.max_factors), max(identified, 1))).clip(0)
    are_counts = any(scale and scale.kind == "counts" for scale in model.assays_.scales)
    if are_counts or (p > MOST_SEARCHED and model.inference == "variational"):
        # Among thousands of genes any direction between a few samples passes for a factor, and
        # leaves the noise nothing.
        most = np.minimum(most, (room * MOST_FOR_COUNTS).astype(int))
    if np.count_nonzero(sizes) < 2:
        most[1:] = 0
    least = np.zeros_like(most)
    for group, rank in enumerate([model.n_factors, *wanted]):
        name = "n_specific" if group else "n_factors"
        if isinstance(rank, str) and rank == "auto":
            continue
        if not isinstance(rank, Integral) or isinstance(rank, bool) or rank < 0:
            raise InputError(f"{name} must be 'auto' or a whole number, 0 or more, not {rank!r}.")
        is_ceiling = model.inference == "map" and model.prior != "flat"
        if rank > room[group] and not is_ceiling and not (group and data.tiny[group - 1]):
            where = f"study {str(studies[group - 1])!r}" if group else "the table"
            raise InputError(
                f"{name}={rank} is more than {where} can hold: with {p} feature(s) that vary and "
                f"its samples, the most is {room[group]}. Ask for fewer, or for 'auto'."
            )
        most[group] = min(int(rank), room[group])
        least[group] = 0 if is_ceiling else most[group]
    return Ranks(least, most)

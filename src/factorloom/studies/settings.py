"""FactorRegression's settings: checked, and turned into what the engine takes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from factorloom.errors import InputError, name_some
from factorloom.labels import label_text
from factorloom.studies.engine import priors
from factorloom.studies.engine.data import Data
from factorloom.studies.engine.point_estimates import Hyperparameters
from factorloom.studies.engine.solve import Settings
from factorloom.studies.engine.state import Ranks
from factorloom.studies.fitted import MOST_SEARCHED
from factorloom.studies.samples import Assays, ByFeature

Rank: TypeAlias = int | str  # a number of factors, or "auto"

CHOICES = {
    "prior": ("nonlocal", "normal", "flat"),
    "likelihood": ("auto", "gaussian", "counts", "intensities"),
    "inference": ("variational", "map", "ml"),
    "criterion": ("bic", "aic"),
    "outliers": ("auto", "keep"),
}
POSITIVE = (
    "tol", "loading_tol", "max_iter", "max_factors", "spike_variance", "inclusion_a",
    "inclusion_b", "noise_df", "noise_scale", "coef_variance",
)  # fmt: skip
# The share of the degrees of freedom that "auto" gives the factors of counts or very wide tables.
# Among thousands of genes any direction between a few samples passes for a factor, so most of them
# are reserved for the noise.
MOST_DF_SHARE = 1 / 3


@dataclass(frozen=True)
class FitSettings:
    """What a fit needs of the settings, once they are checked."""

    engine: Settings
    n_factors: Rank
    n_specific: Rank | Mapping[Hashable, Rank]
    max_factors: int
    detection_limits: ByFeature | None
    screens_outliers: bool

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "FitSettings":
        """From the estimator's `get_params()`."""
        _check(given)
        is_variational, limits = given["inference"] == "variational", given["detection_limits"]
        if not (is_variational or limits is None or isinstance(limits, str)):
            raise InputError('Values below a detection limit need inference="variational".')
        # The flat prior has no slab, so any variance serves.
        slab_variance = given["slab_variance"] or priors.SLAB_VARIANCE.get(given["prior"], 1.0)
        hyperparameters = Hyperparameters(
            given["spike_variance"], slab_variance, given["inclusion_a"], given["inclusion_b"],
            given["noise_df"], given["noise_scale"], given["coef_variance"],
        )  # fmt: skip
        engine = Settings(
            given["prior"], given["inference"], given["criterion"], hyperparameters,
            given["tol"], given["loading_tol"], int(given["max_iter"]),
        )  # fmt: skip
        return cls(
            engine,
            given["n_factors"],
            given["n_specific"],
            int(given["max_factors"]),
            detection_limits=limits if is_variational else None,
            screens_outliers=is_variational and given["outliers"] == "auto",
        )

    @property
    def is_variational(self) -> bool:
        return self.engine.inference == "variational"

    def rank_bounds(self, data: Data, studies: list[Hashable], assays: Assays) -> Ranks:
        """The least and most factors of each group: the shared ones, and then each study's own."""
        p, sizes = data.n_features, data.free_sizes
        room = np.minimum(np.floor(np.r_[sizes.sum(), sizes * ~data.tiny] + 1e-6), p).astype(int)
        # Ledermann's bound: beyond it, a covariance has more parameters than entries.
        identified = int((2 * p + 1 - np.sqrt(8 * p + 1)) / 2)
        most = np.minimum(room - 1, min(self.max_factors, max(identified, 1))).clip(0)
        has_counts = any(scale and scale.kind == "counts" for scale in assays.scales)
        if has_counts or (p > MOST_SEARCHED and self.is_variational):
            most = np.minimum(most, (room * MOST_DF_SHARE).astype(int))
        if np.count_nonzero(sizes) < 2:
            most[1:] = 0

        least = np.zeros_like(most)
        # In the papers' fit a number is the columns allowed, and the spike may empty some.
        is_ceiling = self.engine.inference == "map" and self.engine.prior != "flat"
        for group, rank in enumerate([self.n_factors, *self._specific_ranks(studies)]):
            name = "n_specific" if group else "n_factors"
            if isinstance(rank, str) and rank == "auto":
                continue
            if not isinstance(rank, Integral) or isinstance(rank, bool) or int(rank) < 0:
                raise InputError(
                    f"{name} must be 'auto' or a whole number, 0 or more, not {rank!r}."
                )
            if rank > room[group] and not is_ceiling and not (group and data.tiny[group - 1]):
                where = f"study {str(studies[group - 1])!r}" if group else "the table"
                raise InputError(
                    f"{name}={rank} is more than {where} can hold: with {p} feature(s) that vary "
                    f"and its samples, the most is {room[group]}. Ask for fewer, or for 'auto'."
                )
            most[group] = min(int(rank), room[group])
            least[group] = 0 if is_ceiling else most[group]
        return Ranks(least, most)

    def _specific_ranks(self, studies: list[Hashable]) -> list[Rank]:
        if not isinstance(self.n_specific, Mapping):
            return [self.n_specific] * len(studies)
        given = {label_text(study): rank for study, rank in self.n_specific.items()}
        texts = [label_text(study) for study in studies]
        if absent := [text for text in texts if text not in given]:
            raise InputError(
                f"n_specific has no entry for study {name_some(absent)} (it names "
                f"{name_some(given)}). Give every study a number, or 'auto'."
            )
        return [given[text] for text in texts]


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {name_some(choices)}, not {value!r}.")


def _check(given: Mapping[str, Any]) -> None:
    for name, choices in CHOICES.items():
        check_choice(name, given[name], choices)
    if isinstance(given["detection_limits"], str):
        check_choice("detection_limits, if it is text,", given["detection_limits"], ("auto",))
    optional = [] if given["slab_variance"] is None else ["slab_variance"]
    for name in (*POSITIVE, *optional):
        value = given[name]
        if not isinstance(value, Real) or not 0 < float(value) < np.inf:
            raise InputError(f"{name} must be a positive number, not {value!r}.")

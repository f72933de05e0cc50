"""FISHFactor's settings: those that learning takes, and what each may be."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Literal

from factorloom.errors import InputError

MAX_FACTORS = 40
# More factors than this need more molecules to learn from, and a finer tolerance.
USUAL_FACTORS = 3
# A hull with an inside needs three molecules, and holding one out a fourth.
FEWEST_MOLECULES = 4


@dataclass(frozen=True)
class FitSettings:
    """The estimator's settings of the same names, with the seed that `random_state` gave."""

    n_factors: int | Literal["auto"]
    max_factors: int
    dimensions: int
    smoothness: float
    max_iter: int
    tol: float
    device: str
    seed: int


def _whole(value: object, least: int, most: float = inf) -> bool:
    return isinstance(value, Integral) and least <= int(value) <= most


def _not_negative(value: object) -> bool:
    return isinstance(value, Real) and float(value) >= 0


_RULES: dict[str, tuple[Callable[[object], bool], str]] = {
    "n_factors": (
        lambda value: value == "auto" or _whole(value, 1, MAX_FACTORS),
        f'"auto" or a whole number from 1 to {MAX_FACTORS}',
    ),
    "max_factors": (lambda value: _whole(value, 1, MAX_FACTORS), f"from 1 to {MAX_FACTORS}"),
    "dimensions": (lambda value: value in (2, 3), "2 or 3"),
    "device": (lambda value: value in ("cpu", "cuda"), '"cpu" or "cuda"'),
    "merge_repeats": (lambda value: value in ("auto", True, False), '"auto", True or False'),
    "smoothness": (lambda value: value in (0.5, 1.5, 2.5), "0.5, 1.5 or 2.5"),
    "min_mean_count": (_not_negative, "a number of at least 0"),
    "min_molecules": (
        lambda value: _whole(value, FEWEST_MOLECULES),
        f"a whole number of at least {FEWEST_MOLECULES}",
    ),
    "max_iter": (lambda value: _whole(value, 1), "a whole number of at least 1"),
    "tol": (_not_negative, "a number of at least 0"),
    "n_jobs": (lambda value: value is None or isinstance(value, Integral), "a whole number"),
}


def check_settings(**settings: object) -> None:
    for name, value in settings.items():
        if name in _RULES and not _RULES[name][0](value):
            raise InputError(f"{name} must be {_RULES[name][1]}, not {value!r}.")

"""What the tests are given: the observations, and the hypotheses about them.

`read_contrasts` parses text such as "(dose[low]+dose[high])/2-dose[none]". `Hypotheses` scales the
columns and contrasts, and `Regressors` writes them as combinations of a design's coefficients.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

import numpy as np
from scipy import sparse

from factorloom.errors import InputError, name_some
from factorloom.studies.design import Design
from factorloom.studies.effects.least_squares import Combinations, GroupedDesign, Groups

NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)")
OPERATORS = "+-*/()"
# A covariate's levels take the studies' place as the eliminated groups if they are this many more.
# It changes the time alone: with fewer, weights that are constant in a group save more.
MORE_LEVELS = 5


@dataclass(frozen=True)
class Observations:
    """A table and all that is known of its samples. No array is written to.

    Codes run from zero and leave none out.
    """

    values: np.ndarray  # samples x features, on the fitted scale; NaN where missing or stray
    design: Design
    encoded: np.ndarray  # samples x the design's columns, in their own units
    studies: np.ndarray  # samples: codes
    weights: np.ndarray | None = None  # studies x features: inverse variances; 0 if unmeasured
    scores: np.ndarray | None = None  # samples x hidden factors
    limits: np.ndarray | None = None  # features: values at or under these are censored
    size_factors: np.ndarray | None = None  # samples, or samples x views
    are_counts: np.ndarray | None = None  # features; with size factors and no mask, all are
    subjects: np.ndarray | None = None  # samples: codes
    views: np.ndarray | None = None  # features: codes

    @property
    def n_features(self) -> int:
        return self.values.shape[1]

    @cached_property
    def by_study(self) -> Groups:
        return Groups(self.studies)

    @cached_property
    def by_subject(self) -> Groups | None:
        """None unless some subject has several samples."""
        if self.subjects is None or self.subjects.max() + 1 == len(self.subjects):
            return None
        return Groups(self.subjects)

    @cached_property
    def view_codes(self) -> np.ndarray:
        return np.zeros(self.n_features, dtype=int) if self.views is None else self.views

    @cached_property
    def counted(self) -> np.ndarray:
        """The features that are counts."""
        if self.size_factors is None or self.are_counts is None:
            return np.full(self.n_features, self.size_factors is not None)
        return self.are_counts

    @cached_property
    def limited(self) -> np.ndarray:
        """The features that have a detection limit."""
        return np.zeros(self.n_features, bool) if self.limits is None else self.limits > -np.inf

    @cached_property
    def levels(self) -> np.ndarray:
        """The mean of a count or an intensity, with which its variance falls. NaN for the rest."""
        levels = np.full(self.n_features, np.nan)
        if (chosen := self.counted | self.limited).any():
            seen = self.values > (-np.inf if self.limits is None else self.limits)
            means = self.values.sum(axis=0, where=seen) / seen.sum(axis=0).clip(1)
            levels[chosen] = means[chosen]
        return levels

    def by_view(self, chosen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each view that has chosen features, and their positions."""
        for view in np.unique(self.view_codes[chosen]):
            yield view, np.flatnonzero(chosen & (self.view_codes == view))


def read_contrasts(contrasts: str | Iterable[str] | None, design: Design) -> dict[str, np.ndarray]:
    """Each contrast's text, and its weights on the design's columns.

    A contrast adds and subtracts levels and columns, with brackets, and multiplies or divides them
    by numbers. A level is `covariate[level]`, or just the level if no other covariate has it.
    """
    if not isinstance(contrasts, Iterable) or isinstance(contrasts, str):
        contrasts = [] if contrasts is None else [contrasts]
    found = {}
    for text in contrasts:
        if not isinstance(text, str):
            raise InputError(f'A contrast is text, such as "treated-control", and not {text!r}.')
        if not design.levels:
            raise InputError(f"Contrast {text!r} needs covariates, and there are none.")
        # A column is tested in any case.
        if text.strip() not in design.columns:
            found[text.strip()] = _Parser(text.strip(), design).weights()
    return found


@dataclass(frozen=True)
class Hypotheses:
    """Effects, each tested alone: the encoded columns and then the contrasts.

    Each is scaled to have unit variance in a complete table of unit noise.
    """

    names: list[str]
    units: np.ndarray  # effects: what turns a scaled effect into the covariate's own units
    weights: np.ndarray  # effects x encoded columns: each effect, scaled, in terms of the columns
    terms: dict[str, np.ndarray]  # the effects of each covariate or interaction that has several
    shares: np.ndarray  # effects x studies: where each effect's variance comes from
    basis: np.ndarray  # samples x encoded columns: orthonormal, and centred in each study

    @classmethod
    def of(cls, given: Observations, contrasts: Mapping[str, np.ndarray]) -> "Hypotheses":
        columns, sources = given.design.columns, np.array(given.design.sources)
        weights = np.vstack([np.eye(len(columns)), *contrasts.values()])
        scales = given.encoded.std(axis=0)
        centred = given.by_study.centred(given.encoded / scales)
        inverse_root = np.linalg.inv(np.linalg.cholesky(centred.T @ centred)).T
        basis = centred @ inverse_root
        variances = given.by_study.sums((basis @ (weights / scales @ inverse_root).T) ** 2).T
        units = np.sqrt(variances.sum(axis=1, keepdims=True))
        terms = {name: np.flatnonzero(sources == name) for name in given.design.sources}
        return cls(
            [*columns, *contrasts], units[:, 0], weights / units,
            {name: rows for name, rows in terms.items() if len(rows) > 1},
            variances / units**2, basis,
        )  # fmt: skip

    def leverage(self, scores: np.ndarray) -> np.ndarray:
        """Each sample's, from the covariates and factors, in a complete table without weights."""
        return (self.basis**2).sum(axis=1) + (scores**2).sum(axis=1) / len(scores)


@dataclass(frozen=True)
class Regressors:
    """A design, and the hypotheses in terms of its coefficients. Hidden factors come last."""

    design: GroupedDesign
    effects: Combinations
    grouped_term: str | None = None  # the covariate whose levels are the groups
    n_factors: int = 0

    @classmethod
    def of(
        cls, given: Observations, hypotheses: Hypotheses, subjects: Groups | None = None
    ) -> "Regressors":
        """The groups are the subjects, if any, or else the studies or the levels of a covariate."""
        studies, weights = given.by_study, hypotheses.weights
        scales = given.encoded.std(axis=0)
        dense = (given.encoded - given.encoded.mean(axis=0)) / scales
        levels = {name: len(each or ()) for name, each in given.design.levels.items()}
        largest = max(levels, key=levels.__getitem__)
        if subjects is None and levels[largest] < len(studies) + MORE_LEVELS:
            return cls(GroupedDesign(studies, dense), Combinations(weights / scales))
        means = np.eye(len(studies))[studies.codes]
        if subjects is not None:
            effects = np.hstack([np.zeros((len(weights), len(studies))), weights / scales])
            return cls(GroupedDesign(subjects, np.hstack([means, dense])), Combinations(effects))
        own = np.array(given.design.sources) == largest
        groups = Groups((given.encoded[:, own] @ np.arange(1, levels[largest])).astype(int))
        on_groups = np.column_stack([-weights[:, own].sum(axis=1), weights[:, own]])
        on_dense = np.hstack(
            [np.zeros((len(weights), len(studies) - 1)), (weights / scales)[:, ~own]]
        )
        design = GroupedDesign(groups, np.hstack([means[:, 1:], dense[:, ~own]]))
        return cls(design, Combinations(on_dense, sparse.csr_array(on_groups)), largest)

    @property
    def scores(self) -> np.ndarray:
        return self.design.dense[:, self.design.dense.shape[1] - self.n_factors :]

    def with_factors(self, scores: np.ndarray) -> "Regressors":
        """`scores` have unit variance."""
        design = GroupedDesign(self.design.groups, np.hstack([self.design.dense, scores]))
        dense = np.hstack(
            [self.effects.dense, np.zeros((len(self.effects.dense), scores.shape[1]))]
        )
        return Regressors(
            design, replace(self.effects, dense=dense), self.grouped_term, scores.shape[1]
        )

    def less_factors(self, alpha: np.ndarray) -> "Regressors":
        """The adjusted effects, b - gamma . alpha (T8). `alpha` is effects x factors."""
        dense = np.hstack([self.effects.dense[:, : -self.n_factors], -alpha])
        return replace(self, effects=replace(self.effects, dense=dense))

    def term(self, name: str, rows: np.ndarray) -> Combinations:
        """The effects of one term, for a joint test."""
        dense = self.effects.dense[rows]
        if name != self.grouped_term or self.effects.groups is None:
            return Combinations(dense)
        # The test is the same at any scale, and is worked out for plain differences of means.
        groups = self.effects.groups[rows]
        scales = groups.diagonal(1)[:, None]
        return Combinations(dense / scales, sparse.csr_array(groups / scales))


@dataclass(frozen=True)
class _Name:
    position: int  # among the columns, and then the reference levels
    covariate: str
    is_column: bool


class _Parser:
    """Recursive descent. A value is a number, or weights on the columns and reference levels."""

    def __init__(self, text: str, design: Design) -> None:
        self.text, self.rest, self.design = text, text, design
        self.sources, self.compared = list(design.sources), set[str]()
        self.names = {
            name: _Name(k, source, True)
            for k, (name, source) in enumerate(zip(design.columns, self.sources, strict=True))
        }
        factors = {name: levels for name, levels in design.levels.items() if levels}
        uses = Counter(level for levels in factors.values() for level in levels)
        self.ambiguous = {level for level, count in uses.items() if count > 1} - set(self.names)
        for name, levels in factors.items():
            self.names[f"{name}[{levels[0]}]"] = _Name(len(self.sources), name, False)
            self.sources.append(name)
            for level in levels:
                position = self.names[f"{name}[{level}]"].position
                self.names.setdefault(level, _Name(position, name, False))

    def weights(self) -> np.ndarray:
        weights = self._sum()
        if self.rest:
            self._refuse(f"cannot be read from {self.rest!r} on.")
        if not weights.ndim:
            self._refuse("names no level. If the levels are numbers, give the covariate as text.")
        for name in sorted(self.compared):
            if abs(total := weights[np.array(self.sources) == name].sum()) > 1e-9:
                first, second = (self.design.levels[name] or [])[:2]
                self._refuse(
                    f"is no comparison: its weights on the levels of {name!r} sum to {total:.3g}, "
                    f'and must sum to zero, as in "{name}[{second}]-{name}[{first}]".'
                )
        weights = weights[: len(self.design.columns)]
        if np.abs(weights).max() < 1e-12:
            self._refuse("is zero: its terms cancel.")
        return weights

    def _sum(self) -> np.ndarray:
        total = self._product()
        while sign := self._take("+-"):
            term = self._product()
            if term.ndim != total.ndim:
                self._refuse("adds a number to a level. Numbers may only multiply or divide.")
            total = total + term if sign == "+" else total - term
        return total

    def _product(self) -> np.ndarray:
        value = self._factor()
        while operator := self._take("*/"):
            other = self._factor(is_number=operator == "/" or value.ndim > 0)
            if other.ndim and (value.ndim or operator == "/"):
                self._refuse("multiplies or divides by a level. Only numbers may do that.")
            if operator == "/" and other == 0:
                self._refuse("divides by zero.")
            value = np.asarray(value * other if operator == "*" else value / other)
        return value

    def _factor(self, is_number: bool = False) -> np.ndarray:
        self.rest = self.rest.lstrip()
        number, name = NUMBER.match(self.rest), self._longest_name()
        # Levels may be numbers themselves, as in "(1+2)/2-3".
        if number and (after := self._after(number[0]))[:1] in OPERATORS:
            scales = is_number or after.startswith("*")
            if not name or (name == number[0] and scales):
                self.rest = after
                return np.array(float(number[0]))
        if name:
            return self._level(name)
        if sign := self._take("+-"):
            return np.asarray(self._factor(is_number) * (1 if sign == "+" else -1))
        if self._take("("):
            value = self._sum()
            if not self._take(")"):
                self._refuse("lacks a closing bracket.")
            return value
        if not (word := re.split(r"[-+*/()]", self.rest)[0].strip()):
            self._refuse(
                "lacks a level" + (f" before {self.rest!r}." if self.rest else " at its end.")
            )
        known = [
            each
            for covariate, levels in self.design.levels.items()
            for each in ([f"{covariate}[{level}]" for level in levels] if levels else [covariate])
        ]
        self._refuse(
            f"names {word!r}, which is no level or column. There are {name_some(known, 12)}."
        )

    def _longest_name(self) -> str:
        """Levels may hold hyphens and spaces, so the text is matched against those that exist."""
        fitting = (
            name
            for name in self.names
            if self.rest.startswith(name) and self._after(name)[:1] in OPERATORS
        )
        return max(fitting, key=len, default="")

    def _level(self, text: str) -> np.ndarray:
        name = self.names[text]
        if text in self.ambiguous:
            self._refuse(
                f"names {text!r}, which is a level of several covariates. Say which, as in "
                f'"{name.covariate}[{text}]".'
            )
        if not name.is_column:
            self.compared.add(name.covariate)
        self.rest = self._after(text)
        return (np.arange(len(self.sources)) == name.position).astype(float)

    def _after(self, start: str) -> str:
        return self.rest[len(start) :].lstrip()

    def _take(self, choices: str) -> str:
        """The next character, which is consumed, if it is one of these."""
        found = self.rest[:1]
        if not found or found not in choices:
            return ""
        self.rest = self._after(found)
        return found

    def _refuse(self, reason: str) -> NoReturn:
        raise InputError(f"Contrast {self.text!r} {reason}")

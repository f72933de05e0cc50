"""Contrasts as users type them, such as "Ubi6-Ubi4" or "(dose[low]+dose[high])/2-dose[none]"."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from factorloom.errors import InputError, name_some
from factorloom.studies.design import Design

NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)")
OPERATORS = "+-*/()"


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

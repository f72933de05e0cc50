"""Study labels and covariates: matched to the samples, checked, and encoded as numbers."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations, product
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from factorloom.errors import InputError, name_some
from factorloom.labels import label_text

ONLY_STUDY = "all"
# Each level of a covariate is a column of the regression, and a fit's time grows with them.
MOST_LEVELS = 200
# Sums of squares overflow from about 1e150, and no measurement comes near.
LARGEST = 1e100

# What users may give: a row for each sample, and a label for each sample.
Table: TypeAlias = pd.DataFrame | pd.Series | ArrayLike
Labels: TypeAlias = pd.Series | pd.DataFrame | dict[Hashable, Hashable] | ArrayLike
Rows = TypeVar("Rows", pd.Series, pd.DataFrame)


def match_rows(values: Rows, samples: pd.Index, what: str) -> Rows:
    """Put a Series or DataFrame in the order of `samples`.

    Rows are matched by label, and spare ones are ignored. Position decides only where the labels
    do not match and one side has none of its own (it is numbered 0, 1, 2, ...).
    """
    if values.index.equals(samples):
        return values
    for labels, wanted in ((values.index, samples), (values.index.map(str), samples.map(str))):
        if wanted.isin(labels).all() and not (_numbered(samples) and len(values) != len(samples)):
            used = labels.isin(wanted)
            if labels[used].has_duplicates:
                twice = labels[used][labels[used].duplicated()].unique()
                raise InputError(f"The {what} list sample {name_some(twice)} more than once.")
            return values[used].set_axis(labels[used]).reindex(wanted).set_axis(samples)
    if _numbered(values.index) or _numbered(samples):
        return _in_order(values, samples, what)
    absent = samples[~samples.map(str).isin(values.index.map(str))]
    raise InputError(
        f"The {what} have no row for sample {name_some(absent)}. Rows are matched by label: "
        "index both tables by the same sample names."
    )


def _numbered(index: pd.Index) -> bool:
    return index.equals(pd.RangeIndex(len(index)))


def _in_order(values: Rows, samples: pd.Index, what: str) -> Rows:
    if len(values) != len(samples):
        raise InputError(
            f"The {what} have {len(values):,} rows for {len(samples):,} samples. "
            "Give one row for each sample."
        )
    return values.set_axis(samples)


def study_labels(study: Labels | None, samples: pd.Index, *, by_label: bool = True) -> pd.Series:
    """One label for each sample, from a vector, one label for all, or None for a single study."""
    if study is None or np.isscalar(study):
        return pd.Series(ONLY_STUDY if study is None else study, index=samples, name="study")
    return _labels(study, samples, by_label, "study")


def subject_codes(
    subject: Labels | None, samples: pd.Index, *, by_label: bool = True
) -> np.ndarray | None:
    """A number for the person, animal or line that each sample comes from, or None."""
    if subject is None:
        return None
    if np.isscalar(subject):
        raise InputError(f"subject takes a label for each sample, such as sheet[{subject!r}].")
    codes = distinct_labels(_labels(subject, samples, by_label, "subject"))[0]
    if not codes.any():
        raise InputError("All samples have the same subject. Leave subject out.")
    return codes


def _labels(given: Labels, samples: pd.Index, by_label: bool, what: str) -> pd.Series:
    if isinstance(given, pd.DataFrame) and given.shape[1] == 1:
        given = given.iloc[:, 0]
    if isinstance(given, np.ndarray) and given.shape[1:] == (1,):
        given = given[:, 0]
    if getattr(given, "ndim", 1) != 1:
        raise InputError(f"{what} must hold one label for each sample, in one column.")
    match = match_rows if by_label and isinstance(given, pd.Series | dict) else _in_order
    labels = match(pd.Series(given), samples, f"{what} labels")
    if labels.array.isna().any():
        raise InputError(
            f"Sample {name_some(samples[labels.isna()])} has no {what} label. "
            "Give it one, or leave the sample out."
        )
    return labels.rename(what if labels.name is None else labels.name)


def looks_like_labels(values: ArrayLike) -> bool:
    """Whether a vector sorts the samples into a few groups, by text or by whole numbers."""
    distinct = pd.Series(np.asarray(values).ravel()).infer_objects().dropna().drop_duplicates()
    is_whole = distinct.dtype.kind != "f" or (distinct % 1 == 0).all()
    return bool(is_whole) and 1 < len(distinct) <= np.asarray(values).size / 2


def covariate_table(
    covariates: Table | None,
    samples: pd.Index,
    *,
    by_label: bool = True,
    names: list[str] | None = None,
) -> pd.DataFrame:
    """A row for each sample and a column, named by text, for each covariate.

    Columns that come without names get `names`, if there are as many.
    """
    if covariates is None:
        return pd.DataFrame(index=samples)
    if isinstance(covariates, str):
        raise InputError(f"covariates takes the values, such as sheet[[{covariates!r}]].")
    table = pd.DataFrame(covariates).infer_objects()
    if _numbered(table.columns) and names and len(names) == table.shape[1]:
        table.columns = names
    elif _numbered(table.columns):
        table.columns = [f"covariate_{number + 1}" for number in range(table.shape[1])]
    table.columns = [str(name) for name in table.columns]
    if table.columns.has_duplicates:
        twice = table.columns[table.columns.duplicated()].unique()
        raise InputError(f"Covariate {name_some(twice)} is given twice. Keep one.")
    labelled = by_label and isinstance(covariates, pd.Series | pd.DataFrame)
    match = match_rows if labelled else _in_order
    return match(table, samples, "covariates")


def distinct_labels(labels: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Each row's position among the sorted distinct labels, and those labels.

    Labels with the same `label_text`, such as 7 and "7.0", are one.
    """
    codes, distinct = pd.factorize(labels, sort=True)
    firsts: dict[str, tuple[int, Hashable]] = {}
    merged = [firsts.setdefault(label_text(x), (len(firsts), x))[0] for x in distinct.tolist()]
    names = [name if isinstance(name, str | Real) else str(name) for _, name in firsts.values()]
    return np.array(merged, dtype=int)[codes], names


@dataclass(frozen=True)
class Design:
    """How covariates become numeric columns.

    `levels` maps each covariate to None, if it is a number, a boolean or a date, or else to its
    levels. The first is the reference, and each other gets a 0/1 column named `covariate[level]`.
    Each of `interactions` lists covariates, and adds the products of their columns, with names such
    as `sex[male]:age`.
    """

    levels: dict[str, list[str] | None]
    interactions: list[list[str]] = field(default_factory=list)

    @classmethod
    def learn(
        cls,
        table: pd.DataFrame,
        reference: Mapping[str, Hashable] | None = None,
        interactions: str | Iterable[str] | None = (),
    ) -> "Design":
        """Read the encoding off a table of covariates.

        Levels are sorted, or in a Categorical's order, but for one that `reference` puts first.
        An interaction is written "sex:treatment". One of three covariates brings those of two.
        """
        levels: dict[str, list[str] | None] = {}
        for name, column in table.items():
            if _complete(column).nunique() < 2:
                raise InputError(
                    f"Covariate {name!r} has the same value in every sample. Leave it out."
                )
            if pd.api.types.is_numeric_dtype(_dates_as_days(column)):
                levels[name] = None
                continue
            levels[name] = _levels(column)
        return cls(_with_references(levels, reference), _read_interactions(interactions, levels))

    @property
    def terms(self) -> list[list[str]]:
        """The covariates of each term: each alone, and then the interactions."""
        return [[name] for name in self.levels] + self.interactions

    @property
    def columns(self) -> list[str]:
        """The name of each encoded column."""
        return [column for term in self.terms for column in self._columns(term)]

    @property
    def sources(self) -> list[str]:
        """The covariate, or interaction, behind each encoded column."""
        return [":".join(term) for term in self.terms for _ in self._columns(term)]

    def involving(self, names: Iterable[str]) -> np.ndarray:
        """Which encoded columns depend on any of these covariates, through interactions too."""
        chosen = set(names)
        found = [bool(chosen & set(term)) for term in self.terms for _ in self._columns(term)]
        return np.array(found, dtype=bool)

    def _columns(self, term: list[str]) -> list[str]:
        each = (
            [name]
            if (levels := self.levels[name]) is None
            else [f"{name}[{x}]" for x in levels[1:]]
            for name in term
        )
        return [":".join(names) for names in product(*each)]

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Samples x encoded columns, in the covariates' own units and with no intercept."""
        if absent := [name for name in self.levels if name not in table]:
            raise InputError(
                f"The model was fitted with covariate {name_some(absent)}. "
                "Give it in covariates= for these samples too."
            )
        parts = {}
        for name, levels in self.levels.items():
            column = _complete(table[name])
            parts[name] = _indicators(column, levels) if levels else _numbers(column)[:, None]
        terms = (reduce(_products, (parts[name] for name in term)) for term in self.terms)
        return np.hstack([np.empty((len(table), 0)), *terms])

    def check_confounding(self, encoded: np.ndarray, study: pd.Series | None = None) -> None:
        """Refuse a covariate that the study, or the other covariates, determine."""
        if not encoded.size:
            return
        codes = np.zeros(len(encoded), dtype=int) if study is None else distinct_labels(study)[0]
        deviations = encoded.std(axis=0)
        scaled = (encoded - encoded.mean(axis=0)) / np.where(deviations > 0, deviations, 1)
        means = np.array([np.bincount(codes, column) for column in scaled.T]) / np.bincount(codes)
        within = scaled - means.T[codes]
        gram = within.T @ within / len(within)
        sources, root = self.sources, np.zeros_like(gram)
        for k, name in enumerate(sources):
            # Cholesky's pivot is the variance that the earlier columns leave.
            column = gram[k:, k] - root[k:, :k] @ root[k, :k]
            if column[0] > 1e-9:
                root[k:, k] = column / np.sqrt(column[0])
                continue
            if name not in self.levels:
                raise InputError(
                    f"Interaction {name!r} cannot be estimated: the studies and the other columns "
                    f"determine {self.columns[k]}, as when a combination of levels has no sample. "
                    "Leave the interaction out, or join the covariates into one."
                )
            weights = np.linalg.solve(gram[:k, :k], gram[:k, k])
            causes = [sources[i] for i in np.flatnonzero(np.abs(weights) > 1e-6)]
            causes = [cause for cause in dict.fromkeys(causes) if cause != name]
            if study is not None and (scaled[:, k] - scaled[:, :k] @ weights).std() > 1e-4:
                causes.insert(0, str(study.name or "study"))
            part = "" if sources.count(name) == 1 else f" (at least its part {self.columns[k]})"
            raise InputError(
                f"Covariate {name!r}{part} is fully determined by {name_some(causes)}, so "
                f"their effects cannot be told apart. Leave {name!r} out of the covariates."
            )


def _levels(column: pd.Series) -> list[str]:
    found = [label_text(level) for level in distinct_labels(column)[1]]
    has = f"has {len(found):,} different values ({name_some(found, 3)})"
    if len(found) > max(len(column) / 2, 4):
        raise InputError(
            f"Covariate {column.name!r} is not numeric and {has}. Convert it to numbers, or leave "
            "it out if it is an identifier. If it names people or animals, give it as the subject."
        )
    if len(found) > MOST_LEVELS:
        raise InputError(
            f"Covariate {column.name!r} {has}, and the limit is {MOST_LEVELS}. Give plates, "
            "batches or sites as the study (--study, or study=), and people or animals as the "
            "subject (--subject, or subject=). Neither has a limit."
        )
    return found


def _with_references(
    levels: dict[str, list[str] | None], reference: Mapping[str, Hashable] | None
) -> dict[str, list[str] | None]:
    if reference is None:
        return levels
    if not isinstance(reference, Mapping):
        raise InputError(
            'reference maps covariates to levels, such as {"condition": "control"}, and is not '
            f"{reference!r}."
        )
    levels = dict(levels)
    for name, level in reference.items():
        name, text = str(name), label_text(level)
        if name not in levels:
            raise InputError(
                f"A reference level is given for {name!r}, but the covariates are "
                f"{name_some(levels) or 'none'}."
            )
        if (known := levels[name]) is None:
            raise InputError(
                f"Covariate {name!r} is a number, and so has no reference level. If its values "
                "are labels, give them as text."
            )
        if text not in known:
            raise InputError(
                f"Covariate {name!r} has no level {text!r} to be the reference. It has "
                f"{name_some(known)}."
            )
        levels[name] = [text, *(other for other in known if other != text)]
    return levels


def _read_interactions(
    texts: str | Iterable[str] | None, levels: Mapping[str, object]
) -> list[list[str]]:
    if not isinstance(texts, Iterable) or isinstance(texts, str):
        texts = [] if texts is None else [texts]
    found: dict[frozenset[str], list[str]] = {}
    for text in texts:
        names = [name.strip() for name in text.split(":")] if isinstance(text, str) else []
        if len(set(names)) < max(len(names), 2):
            raise InputError(
                'An interaction joins different covariates with a colon, as in "sex:treatment". '
                f"{text!r} does not."
            )
        if unknown := [name for name in names if name not in levels]:
            raise InputError(
                f"Interaction {text!r} names {name_some(unknown)}, but the covariates are "
                f"{name_some(levels) or 'none'}."
            )
        for size in range(2, len(names) + 1):
            for term in combinations(names, size):
                found.setdefault(frozenset(term), list(term))
    if taken := [name for term in found.values() if (name := ":".join(term)) in levels]:
        raise InputError(f"Interaction {name_some(taken)} has a covariate's name. Rename that.")
    return sorted(found.values(), key=len)


def _products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first[:, :, None] * second[:, None]).reshape(len(first), -1)


def _complete(column: pd.Series) -> pd.Series:
    """The covariate, if it has no missing value."""
    if column.array.isna().any():
        raise InputError(
            f"Covariate {column.name!r} is missing for sample "
            f"{name_some(column.index[column.isna()].unique())}. Fill it in, or leave out those "
            "samples or the covariate."
        )
    return column


def _dates_as_days(column: pd.Series) -> pd.Series:
    """Dates as days since 1970, durations as days, and any other column as it is."""
    if pd.api.types.infer_dtype(column) in ("date", "datetime", "datetime64"):
        column = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
    return column / pd.Timedelta(days=1) if column.dtype.kind == "m" else column


def _numbers(column: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(_dates_as_days(column), errors="coerce")
    numbers = numbers.to_numpy(float, na_value=np.nan)
    if (bad := ~(np.abs(numbers) <= LARGEST)).any():
        message = (
            f"Covariate {column.name!r} must be a finite number, but is "
            f"{name_some(column[bad], 1)} for sample {name_some(column.index[bad], 1)}."
        )
        if np.isfinite(numbers[bad][0]):
            message += f" Sizes above {LARGEST:g} count as infinite."
        raise InputError(message)
    return numbers


def _indicators(column: pd.Series, levels: list[str]) -> np.ndarray:
    codes, found = distinct_labels(column)
    texts = [label_text(level) for level in found]
    if unknown := [text for text in texts if text not in levels]:
        raise InputError(
            f"Covariate {column.name!r} has the value {name_some(unknown)}, which the model was "
            f"not fitted with. It knows {name_some(levels)}."
        )
    return np.eye(len(levels))[[levels.index(text) for text in texts], 1:][codes]

"""A samples-by-features table with its study labels and covariates, checked and aligned."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array

from factorloom.errors import InputError, name_some
from factorloom.studies.design import (
    LARGEST,
    covariate_table,
    distinct_labels,
    label_text,
    study_labels,
)


@dataclass(frozen=True)
class Samples:
    values: np.ndarray  # samples x features; may be the caller's own array, so never written to
    index: pd.Index
    features: pd.Index
    labelled: bool  # whether the features came with names
    study: pd.Series
    covariates: pd.DataFrame

    @classmethod
    def read(
        cls, X: Any, study: Any, covariates: Any, least: int, names: list[str] | None = None
    ) -> "Samples":
        """`least` is the fewest samples allowed, and `names` are for covariates that have none."""
        if isinstance(X, pd.Series):
            X = X.to_frame().T.infer_objects()
        labelled = isinstance(X, pd.DataFrame)
        if labelled and isinstance(study, str) and study in X.columns:
            raise InputError(
                f"study takes the labels, not a column's name. Pass study=X[{study!r}], "
                "and drop that column from X."
            )
        if labelled:
            index, features, values = X.index, X.columns, _numbers(X)
        else:
            values = check_array(X, dtype=[np.float64, np.float32], ensure_all_finite=False)
            index = pd.RangeIndex(len(values))
            features = pd.Index([f"x{number}" for number in range(values.shape[1])])
        if len(index) < least or not len(features):
            raise InputError(
                f"The table has {len(index)} sample(s) and {len(features)} feature(s). "
                f"At least {least} sample(s), one in each row, and one feature are needed."
            )
        for what, labels in (("Sample", index), ("Feature", features)):
            if labels.has_duplicates:
                raise InputError(
                    f"{what} {name_some(labels[labels.duplicated()].unique())} appears more than "
                    f"once. Give each {what.lower()} a name of its own, or keep one of them."
                )
        _check_sizes(values, index, features)
        return cls(
            values, index, features, labelled,
            study_labels(study, index, by_label=labelled),
            covariate_table(covariates, index, by_label=labelled, names=names),
        )  # fmt: skip

    @cached_property
    def groups(self) -> dict[Any, np.ndarray]:
        """The row numbers of each study, in sorted order of the labels."""
        codes, labels = distinct_labels(self.study)
        rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        return dict(zip(labels, rows, strict=True))

    def positions(self, features: pd.Index) -> np.ndarray:
        """Where each of a model's features is in this table, or -1."""
        found = self.features.get_indexer(features)
        texts = self.features.map(label_text) if (found < 0).any() else None
        if texts is not None and texts.is_unique:
            found = texts.get_indexer(features.map(label_text))
        return found

    def take(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """A copy of some rows, with the features at `positions`; those at -1 are missing."""
        part = self.values[rows]
        if not np.array_equal(positions, np.arange(part.shape[1])):
            part = part.take(positions, axis=1)
            part[:, positions < 0] = np.nan
        return np.ascontiguousarray(part, dtype=float)


def _check_sizes(values: np.ndarray, index: pd.Index, features: pd.Index) -> None:
    # As doubles, since the limit is infinite in single precision.
    largest = np.float64(LARGEST)
    if not (beyond := (values > largest) | (values < -largest)).any():
        return
    row, column = np.unravel_index(beyond.argmax(), beyond.shape)
    value = values[row, column]
    size, advice = "infinite", "If it is the log of zero, add a constant first; or"
    if np.isfinite(value):
        size = f"{value:g}"
        advice = f"Sizes above {LARGEST:g} cannot be fitted. Change its units, or take logs; or"
    raise InputError(
        f"Feature {str(features[column])!r} is {size} in sample {str(index[row])!r} "
        f"({beyond.sum():,} such value(s) in all). {advice} make it a missing value."
    )


def _numbers(table: pd.DataFrame) -> np.ndarray:
    kinds = set(table.dtypes.to_numpy())
    odd = {kind for kind in kinds if kind.kind not in "biuf"}
    if not odd and all(isinstance(kind, np.dtype) for kind in kinds):
        return table.to_numpy(dtype=float)
    table, text = table.copy(deep=False), []
    for position in np.flatnonzero([kind in odd for kind in table.dtypes]):
        column = table.iloc[:, position]
        numbers = pd.to_numeric(column.astype(object), errors="coerce")
        if column.dtype.kind == "c" or (numbers.isna() & column.notna()).any():
            text.append(column.name)
        table.isetitem(position, numbers)
    if text:
        raise InputError(
            f"Column {name_some(text)} holds values that are not numbers. X takes features "
            "only: pass labels as study= or covariates=, and identifiers as the index."
        )
    return table.to_numpy(dtype=float, na_value=np.nan)

"""A table with its study labels and covariates, and how its features were measured."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_array

from factorloom.errors import InputError, name_some
from factorloom.labels import label_text
from factorloom.studies.censoring import find_limits, limits_of_gaps
from factorloom.studies.design import (
    LARGEST,
    Labels,
    Table,
    covariate_table,
    distinct_labels,
    study_labels,
)
from factorloom.studies.scales import (
    FEWEST_FEATURES,
    LogScale,
    are_scaled_counts,
    undetected_marker,
)

ONLY_VIEW = "all"

# A setting that is keyed by feature, or has one entry for each. It may also be a scalar.
ByFeature: TypeAlias = Mapping[str, Hashable] | pd.Series | ArrayLike


@dataclass(frozen=True)
class Samples:
    """A checked table, with a study label and covariates for each row."""

    values: np.ndarray  # samples x features; may be the caller's own array, so never written to
    index: pd.Index
    features: pd.Index
    labelled: bool  # whether the features came with names
    study: pd.Series
    covariates: pd.DataFrame

    @classmethod
    def read(
        cls,
        X: Table,
        study: Labels | None,
        covariates: Table | None,
        least: int,
        names: list[str] | None = None,
    ) -> "Samples":
        """`least` is the fewest samples allowed, and `names` are for covariates that have none."""
        if isinstance(X, pd.Series):
            X = X.to_frame().T.infer_objects()
        labelled = isinstance(X, pd.DataFrame)
        if isinstance(X, pd.DataFrame) and isinstance(study, str) and study in X.columns:
            raise InputError(
                f"study takes the labels, not a column's name. Pass study=X[{study!r}], "
                "and drop that column from X."
            )
        if isinstance(X, pd.DataFrame):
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
    def groups(self) -> dict[Hashable, np.ndarray]:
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


@dataclass(frozen=True)
class Assays:
    """How the features were measured: their views (one for each assay), scales and limits."""

    features: pd.Index
    labelled: bool  # whether the features came with names
    names: list[str]  # of the views
    codes: np.ndarray  # features: the number of each one's view
    scales: list[LogScale | None]  # for each view
    limits: np.ndarray | None  # features, on the fitted scale: values up to these are censored
    declared: np.ndarray  # features: whether the limit was given, and not inferred from the table
    censors_gaps: np.ndarray  # views: whether a missing value means "not detected"
    markers: np.ndarray  # features: the number that is written for "not detected", usually zero

    @classmethod
    def learn(
        cls, samples: Samples, views: ByFeature | None, likelihood: str, limits: ByFeature | None
    ) -> "Assays":
        """The last three arguments are FactorRegression's settings."""
        names, codes = _read_views(views, samples)
        is_auto = isinstance(limits, str)
        bounds = _declared_limits(None if is_auto else limits, samples)
        declared, markers = np.isfinite(bounds), np.zeros(len(bounds))
        censors_gaps, scales = np.zeros(len(names), bool), []
        for view in range(len(names)):
            own = slice(None) if len(names) == 1 else codes == view
            values = samples.values[:, own]
            if limits is not None and (found := _markers(values)) is not None:
                markers[own] = found
                values = np.where(values == found, 0, values)
            scale = LogScale.learn(values, samples.features[own], likelihood)
            scales.append(scale)
            if scale and scale.kind == "counts":
                bounds[own] = -np.inf
                continue
            if limits is not None and (found := _limits_of_zeros(values)) is not None:
                bounds[own] = np.where(declared[own], bounds[own], found)
            elif is_auto and (found := limits_of_gaps(values)) is not None:
                bounds[own] = found
                censors_gaps[view] = True
            if scale:
                bounds[own] = np.where(bounds[own] < 0, -np.inf, np.log1p(bounds[own].clip(0)))
        return cls(
            samples.features, samples.labelled, names, codes, scales,
            bounds if np.isfinite(bounds).any() else None, declared, censors_gaps, markers,
        )  # fmt: skip

    @property
    def likelihood(self) -> str:
        kinds = {scale.kind if scale else "gaussian" for scale in self.scales}
        return kinds.pop() if len(kinds) == 1 else "mixed"

    @property
    def have_units(self) -> bool:
        """Whether studies may differ in unit. Logs have none, and a limit is one number for all."""
        return not any(self.scales) and self.limits is None

    def locate(self, samples: Samples, features: pd.Index) -> np.ndarray:
        """Where some of the features are among the samples' columns, or -1."""
        if samples.labelled and self.labelled:
            return samples.positions(features)
        if len(samples.features) != len(self.features):
            raise InputError(
                f"X has {len(samples.features)} features, but FactorRegression is expecting "
                f"{len(self.features)} features as input."
            )
        return self.features.get_indexer(features)

    def normalised(self, samples: Samples) -> tuple[Samples, dict[int, np.ndarray]]:
        """The samples on the fitted scale, and their size factors in each view of counts."""
        is_plain = not (any(self.scales) or self.censors_gaps.any() or self.markers.any())
        if is_plain and len(self.names) == 1:
            return samples, {}
        values, size_factors = samples.values.astype(float), {}
        places = self.locate(samples, self.features)
        marked = (self.markers > 0) & (places >= 0)
        part = values[:, places[marked]]
        # The markers are compared in single precision, which a table may have passed through.
        is_marker = np.isclose(part, self.markers[marked], rtol=1e-7, atol=0)
        values[:, places[marked]] = np.where(is_marker, 0, part)
        views = [
            np.flatnonzero((self.codes == view) & (places >= 0)) for view in range(len(self.names))
        ]
        for features in views if len(views) > 1 else ():
            # A sample that has nothing but zeros in one assay lacks it.
            if len(features) >= FEWEST_FEATURES:
                failed = ~np.nan_to_num(values[:, places[features]]).any(axis=1)
                values[np.ix_(failed, places[features])] = np.nan
        for view, scale, own in self.log_views(samples):
            reference = self.features[:0] if scale.reference is None else scale.reference.index
            depths = np.ones(len(values))
            if not np.isnan(values[:, own]).all():
                depths = scale.size_factors(values, self.locate(samples, reference))
            values[:, own] = scale.normalised(values[:, own], depths)
            if scale.kind == "counts":
                size_factors[view] = depths
        for features in compress(views, self.censors_gaps):
            assert self.limits is not None
            part = values[:, places[features]]
            undetected = np.isnan(part) & ~np.isnan(part).all(axis=1, keepdims=True)
            values[:, places[features]] = np.where(undetected, self.limits[features], part)
        return replace(samples, values=values), size_factors

    def check_scale(self, samples: Samples) -> None:
        """Refuse new samples that are not on the scale that the fit was given."""
        for _, scale, own in self.log_views(samples):
            scale.check(samples.values[:, own])

    def log_views(self, samples: Samples) -> Iterator[tuple[int, LogScale, np.ndarray | slice]]:
        """Each view that is fitted on a log scale: its number, its scale and its columns."""
        for view, scale in enumerate(self.scales):
            if scale and len(self.names) == 1:
                yield view, scale, slice(None)
            elif scale:
                positions = self.locate(samples, self.features[self.codes == view])
                yield view, scale, positions[positions >= 0]


def _read_views(views: ByFeature | None, samples: Samples) -> tuple[list[str], np.ndarray]:
    """The names of the views, and the number of each feature's."""
    if views is None:
        return [ONLY_VIEW], np.zeros(len(samples.features), int)
    labels = _by_feature(views, samples, "views")
    if labels.isna().any():
        unnamed = name_some(samples.features[labels.isna()])
        raise InputError(f"views gives no assay for the feature {unnamed}.")
    codes, names = pd.factorize(labels.map(label_text))
    return list(names), codes


def _limits_of_zeros(values: np.ndarray) -> np.ndarray | None:
    """One assay's detection limits, or None unless its zeros mean "not detected"."""
    limits = find_limits(values)
    return None if limits is None or are_scaled_counts(values) else limits


def _markers(values: np.ndarray) -> np.ndarray | None:
    """Each feature's marker of undetected values, or None unless an assay has a positive one.

    The marker must stand apart from the other values, as zero must.
    """
    marker = undetected_marker(values)
    limits = _limits_of_zeros(values - marker) if marker else None
    return None if limits is None else np.where(np.isfinite(limits), marker, 0)


def _declared_limits(limits: ByFeature | None, samples: Samples) -> np.ndarray:
    """Each feature's stated limit, or -inf."""
    if limits is None or isinstance(limits, Real):
        return np.full(len(samples.features), -np.inf if limits is None else float(limits))
    given = _by_feature(limits, samples, "detection_limits")
    numbers = pd.to_numeric(given, errors="coerce")
    if (bad := numbers.isna() & given.notna()).any():
        raise InputError(f"detection_limits must be numbers, not {name_some(given[bad])}.")
    return numbers.fillna(-np.inf).to_numpy(float, copy=True)


def _by_feature(values: ByFeature, samples: Samples, what: str) -> pd.Series:
    """From a mapping by feature, which may leave some out, or from one value for each."""
    if not isinstance(values, Mapping | pd.Series):
        if np.shape(values) != samples.features.shape:
            raise InputError(
                f"{what} must have one entry for each feature, or be keyed by feature."
            )
        return pd.Series(values)
    given = pd.Series(values).rename(index=label_text)
    found = given[~given.index.duplicated()].reindex(samples.features.map(label_text))
    if len(given) and found.isna().all():
        raise InputError(f"{what} names none of the table's features: {name_some(given.index, 3)}.")
    return found

"""From checked samples to the engine's data: with what cannot be fitted set aside."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from factorloom.errors import InputError, name_some
from factorloom.studies.design import Design
from factorloom.studies.engine.data import Data, Views, prepare
from factorloom.studies.engine.e_step import Entries, WorkingResponse
from factorloom.studies.engine.least_squares import Regression
from factorloom.studies.outliers import Cells, find_outliers
from factorloom.studies.samples import Assays, Samples
from factorloom.studies.scales import TOO_SPARSE, count_precision, too_sparse

NO_CELLS = np.empty(0, int), np.empty(0, int)


@dataclass(frozen=True)
class Training:
    """The samples on the fitted scale, and which of their values the fit is to use."""

    given: np.ndarray  # the samples' values before they were put on that scale
    samples: Samples
    assays: Assays
    size_factors: dict[int, np.ndarray]  # for each assay of counts, one for each sample
    design: Design
    encoded: np.ndarray  # samples x covariate columns
    reasons: np.ndarray  # features: why each was set aside, or the empty text
    units: np.ndarray  # studies: what their values are divided by
    set_aside: dict[int, str] = field(default_factory=dict)  # the rows not fitted, and why
    strays: Cells = NO_CELLS  # the values not fitted
    wild: Cells = NO_CELLS  # the values of `encoded` that are outliers

    @classmethod
    def of(cls, samples: Samples, assays: Assays, design: Design, screens: bool) -> "Training":
        """From the samples as given. Outliers are looked for only if it `screens`."""
        given, (samples, size_factors) = samples.values, assays.normalised(samples)
        encoded, groups = design.encode(samples.covariates), list(samples.groups.values())
        design.check_confounding(encoded, samples.study if len(groups) > 1 else None)
        reasons, units = np.full(len(samples.features), "", object), np.ones(len(groups))
        training = cls(given, samples, assays, size_factors, design, encoded, reasons, units)
        if size_factors:
            # A gene may be expressed in the smallest group alone.
            ones = encoded[:, np.isin(encoded, (0, 1)).all(axis=0)].sum(axis=0)
            smallest = np.minimum(ones, len(encoded) - ones).min(initial=np.inf)
            is_count = np.isin(assays.codes, list(size_factors))
            reasons[is_count & too_sparse(samples.values, smallest)] = TOO_SPARSE
        if screens:
            training = training._without_outliers()
        if given is not samples.values:
            # A code such as -999 has no logarithm and is now missing, so it is listed as stray.
            coded = np.nonzero(np.isnan(samples.values) & ~np.isnan(given))
            rows, columns = np.hstack([coded, training.strays])
            training = replace(training, strays=(rows, columns))
        return replace(training, reasons=_reasons_to_set_aside(training))

    def _without_outliers(self) -> "Training":
        samples, limits = self.samples, self.limits
        values = (
            samples.values if len(self.kept) == len(self.reasons) else samples.values[:, self.kept]
        )
        censored = None if limits is None else values <= limits
        found = find_outliers(values, list(samples.groups.values()), self.encoded, censored)
        set_aside = dict(found.bad_samples)
        for row, column in zip(*found.wild_covariates, strict=True):
            name, value = self.design.columns[column], self.encoded[row, column]
            set_aside[int(row)] = f"its {name} of {value:.6g} is far from all others"
        for rows in samples.groups.values() if set_aside else ():
            # A study must keep a sample. Alone in it, an outlier moves only that study's mean.
            if all(row in set_aside for row in rows):
                del set_aside[rows[0]]
        rows, columns = found.stray_values
        training = replace(self, set_aside=set_aside, strays=(rows, self.kept[columns]))
        if set_aside:
            try:
                study = samples.study.iloc[training.rows] if len(samples.groups) > 1 else None
                self.design.check_confounding(self.encoded[training.rows], study)
            except InputError:
                # Without them, an effect that was asked for could not be estimated.
                return replace(training, set_aside={})
        return replace(training, wild=found.wild_covariates)

    @cached_property
    def believed(self) -> np.ndarray:
        """`encoded`, with each wild value at its column's mean."""
        encoded = self.encoded.copy()
        encoded[self.wild] = self.covariate_means[self.wild[1]]
        return encoded

    @cached_property
    def kept(self) -> np.ndarray:
        """The features that are fitted."""
        return np.flatnonzero(self.reasons == "")

    @cached_property
    def rows(self) -> np.ndarray:
        """The samples that are fitted."""
        return np.delete(np.arange(len(self.encoded)), list(self.set_aside))

    @cached_property
    def groups(self) -> list[np.ndarray]:
        """Those of each study."""
        groups, bad = self.samples.groups.values(), list(self.set_aside)
        return [rows[~np.isin(rows, bad)] if bad else rows for rows in groups]

    @property
    def limits(self) -> np.ndarray | None:
        return None if self.assays.limits is None else self.assays.limits[self.kept]

    @cached_property
    def covariate_means(self) -> np.ndarray:
        return self.encoded[self.rows].mean(axis=0)

    @cached_property
    def covariate_scales(self) -> np.ndarray:
        return self.encoded[self.rows].std(axis=0)

    @cached_property
    def designs(self) -> list[np.ndarray]:
        """For each study, a column of ones and the standardised covariates."""
        standard = (self.encoded - self.covariate_means) / self.covariate_scales
        standard = np.column_stack([np.ones(len(standard)), standard])
        return [standard[rows] for rows in self.groups]

    @property
    def imbalance(self) -> np.ndarray:
        """Studies x covariates: each study's mean of the standardised covariates."""
        return np.array([design[:, 1:].mean(axis=0) for design in self.designs])

    def values(self, rows: np.ndarray, features: np.ndarray) -> np.ndarray:
        """A copy of some rows and features, both in rising order, with stray values missing."""
        values = self.samples.take(rows, features)
        if len(self.strays[0]):
            among = np.isin(self.strays[0], rows) & np.isin(self.strays[1], features)
            i, j = (
                np.searchsorted(a, b[among])
                for a, b in zip((rows, features), self.strays, strict=True)
            )
            values[i, j] = np.nan
        return values

    def prepared(self, weighs: bool) -> Data | WorkingResponse:
        """The engine's table. Unless it `weighs` entries, they are only present or missing."""
        features = self.kept
        views = Views.of(self.assays.codes[features])
        tables = [self.values(rows, features) for rows in self.groups]
        for table, unit in zip(tables, self.units, strict=True):
            if unit != 1:
                table /= unit
        limits = self.limits
        is_plain = limits is None and not self.size_factors
        if not weighs or (is_plain and not any(np.isnan(table).any() for table in tables)):
            return prepare(tables, self.designs, views)
        precisions, least_noise = self._count_precisions(tables)
        studies = [Entries(*x, limits) for x in zip(tables, self.designs, precisions, strict=True)]
        return WorkingResponse.of(studies, views, least_noise)

    def _count_precisions(
        self, tables: list[np.ndarray]
    ) -> tuple[list[np.ndarray] | list[None], np.ndarray]:
        """Each study's precisions, and each feature's least noise: that of Poisson sampling."""
        features = self.kept
        least = np.zeros(len(features))
        if not self.size_factors:
            return [None] * len(tables), least
        filled = [Entries(*study).filled() for study in zip(tables, self.designs, strict=True)]
        products = np.array([d.T @ table for d, table in zip(self.designs, filled, strict=True)])
        regression = Regression.of(self.designs, [None] * len(tables), len(features))
        coefficients = regression.solve(products, np.ones((len(tables), len(features))))
        fitted = np.vstack([d @ own for d, own in zip(self.designs, coefficients, strict=True)])
        values, precision = np.vstack(tables), np.ones(fitted.shape, np.float32)
        for view, depths in self.size_factors.items():
            own, depths = self.assays.codes[features] == view, depths[np.concatenate(self.groups)]
            precision[:, own], least[own] = count_precision(values[:, own], depths, fitted[:, own])
        parts = np.split(precision, np.cumsum([len(table) for table in tables[:-1]], dtype=int))
        return [part / part.mean(axis=0) for part in parts], least

    def n_unmeasured(self, data: Data) -> np.ndarray:
        """For each fitted feature, the values that are missing or censored."""
        missing, limits = data.sizes.sum() - data.observed.sum(axis=0), self.assays.limits
        if limits is None:
            return missing
        return missing + (self.samples.values <= limits).sum(axis=0)[self.kept]

    def dropped_means(self) -> np.ndarray:
        """Features set aside x studies."""
        dropped = np.flatnonzero(self.reasons != "")
        if not len(dropped):
            return np.empty((0, len(self.groups)))
        limits = -np.inf if self.assays.limits is None else self.assays.limits[dropped]
        tables = (np.maximum(self.values(rows, dropped), limits) for rows in self.groups)
        return np.array([_means(table) for table in tables]).T


def _reasons_to_set_aside(training: Training) -> np.ndarray:
    """For each feature, why it cannot be fitted, or the empty text."""
    everything, limits = np.arange(len(training.reasons)), training.assays.limits
    by_study = []
    for rows in training.groups:
        table = training.values(rows, everything)
        free = (len(table) - np.isnan(table).sum(axis=0) - 1).clip(0)
        detected = np.full_like(free, 2) if limits is None else (table > limits).sum(axis=0)
        by_study.append((free, detected, np.fmax.reduce(table), np.fmin.reduce(table)))
    freedom, detections, highest, lowest = np.array(by_study).swapaxes(0, 1)
    tests = {
        "missing throughout": np.isnan(highest).all(axis=0),
        "too few values": freedom.sum(axis=0) <= training.encoded.shape[1],
        TOO_SPARSE: training.reasons != "",
        "detected in under two samples": detections.sum(axis=0) < 2,
        "constant": np.fmax.reduce(highest) == np.fmin.reduce(lowest),
        "constant within each study": ~(highest > lowest).any(axis=0),
    }
    reasons = np.array(["", *tests], object)[
        np.select(list(tests.values()), range(1, len(tests) + 1))
    ]
    if (reasons != "").all():
        raise InputError(
            f"No feature can be fitted ({name_some(sorted(set(reasons)))}). Features must vary "
            "within a study, and samples must outnumber the studies and covariates together."
        )
    return reasons


def _means(table: np.ndarray) -> np.ndarray:
    """Column means of the observed values: exact for a constant, and missing if there are none."""
    lowest = np.fmin.reduce(table)
    return lowest + np.nansum(table - lowest, axis=0) / (~np.isnan(table)).sum(axis=0).clip(1)

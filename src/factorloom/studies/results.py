"""What a fitted FactorRegression holds: the engine's solution, ordered and labelled."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from factorloom.studies.design import Design
from factorloom.studies.diagnostics import REPLICATES, Diagnostics
from factorloom.studies.engine.data import Data
from factorloom.studies.engine.least_squares import times
from factorloom.studies.engine.state import SHARED
from factorloom.studies.fitted import Fitted
from factorloom.studies.samples import Assays

SOURCES = ["covariates", "shared", "specific", "noise"]
# Empirical Bayes estimates a prior from the features, so it needs this many.
FEWEST_FEATURES = 10
# A study's shift of more standard errors than this is not shrunk with the others'.
CLEAR_SHIFT = 3.0


class Results:
    """The attributes that `fit` sets. FactorRegression's docstring describes them."""

    assays_: Assays
    covariate_effects_: pd.DataFrame
    covariate_tests_: pd.DataFrame
    notes_: list[str]
    test_notes_: list[str]
    metadata_: dict[str, Any]
    is_robust_: bool  # whether stray values are set aside in new samples too
    rescales_: bool  # whether a new study may be found to be in another unit

    @property
    def features_(self) -> pd.Index:
        return self.assays_.features

    @property
    def n_features_in_(self) -> int:
        return len(self.features_)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """As in scikit-learn, only where the features were named by text."""
        if not self.assays_.labelled or self.features_.inferred_type != "string":
            raise AttributeError("feature_names_in_")
        return self.features_.to_numpy(dtype=object)

    @property
    def likelihood_(self) -> str:
        return self.assays_.likelihood

    @property
    def views_(self) -> pd.Series:
        return pd.Series(
            np.array(self.assays_.names)[self.assays_.codes], self.features_, name="view"
        )

    @property
    def detection_limits_(self) -> pd.Series:
        limits = -np.inf if self.assays_.limits is None else self.assays_.limits
        return pd.Series(limits, self.features_, name="limit").loc[np.isfinite]

    def _label(self, fitted: Fitted, diagnostics: Diagnostics, lone: np.ndarray) -> None:
        """Factors that replicate come first, by falling variance, and then the others.

        The `lone` columns, which one sample carries, are reported as correlated noise.
        """
        self._label_noise_loadings(fitted, lone)
        if lone.any():
            kept = np.flatnonzero(~lone)
            fitted, diagnostics = fitted.take(kept), diagnostics.take(kept, fitted.solution.columns)
        by_source, by_column = _variance_shares(fitted)
        weights = fitted.data.sizes / fitted.data.sizes.sum()
        columns, variance = fitted.solution.columns, weights @ by_column.mean(axis=1)
        order = np.lexsort((-variance, ~(diagnostics.replication >= REPLICATES), columns.owner))
        fitted, diagnostics = fitted.take(order), diagnostics.take(order, columns)
        self._label_inputs(fitted)
        self._label_loadings(fitted)
        self._label_samples(fitted, diagnostics)
        self._label_variance(fitted, by_source, by_column[..., order], diagnostics)
        solution = fitted.solution
        self.converged_, self.n_iter_ = solution.converged, solution.n_steps
        self.objective_trace_ = solution.trace[:, 0]
        self.n_columns_trace_ = solution.trace[:, 1].astype(int)

    def _label_noise_loadings(self, fitted: Fitted, lone: np.ndarray) -> None:
        self.noise_loadings_: dict[Hashable, pd.DataFrame] = {}
        columns, training = fitted.solution.columns.take(lone), fitted.training
        for s, study in enumerate(training.samples.groups if lone.any() else ()):
            loadings = columns.in_study(s)[0] * (fitted.data.scale * training.units[s])
            self.noise_loadings_[study] = pd.DataFrame(loadings.T, self.features_[training.kept])

    def _label_inputs(self, fitted: Fitted) -> None:
        training = fitted.training
        self.design_: Design = training.design
        self.studies_ = list(training.samples.groups)
        studies = pd.Index(self.studies_, name="study")
        self.study_sizes_ = pd.Series(fitted.data.sizes, studies, name="samples")
        self.units_ = pd.Series(fitted.units, studies, name="unit")
        self.covariate_means_ = pd.Series(training.covariate_means, self.design_.columns)
        dropped = training.reasons != ""
        features = self.features_[dropped]
        self.dropped_features_ = pd.Series(training.reasons[dropped], features, name="reason")
        self.dropped_means_ = pd.DataFrame(training.dropped_means(), features, studies)
        copies = np.flatnonzero(fitted.copy_of != np.arange(len(fitted.copy_of)))
        copy, first = (self.features_[training.kept[x]] for x in (copies, fitted.copy_of[copies]))
        self.duplicate_features_ = pd.Series(first, copy, name="copy_of")

    def _label_loadings(self, fitted: Fitted) -> None:
        training, solution, scale = fitted.training, fitted.solution, fitted.data.scale
        columns, studies = solution.columns, self.study_sizes_.index
        features, n = self.features_[training.kept], columns.n_shared
        # Shared loadings have the size that they have, on average, in the usual unit.
        strengths, active = columns.strengths * training.units, columns.strengths > 0
        weights = active * fitted.data.sizes
        size = np.sqrt(np.average((strengths / fitted.units) ** 2, axis=1, weights=weights))
        size[n:] = strengths[n:].max(axis=1, initial=0)
        self.strengths_ = factor_table(strengths[:n].T / size[:n], studies)

        def by_owner(values: np.ndarray) -> tuple[pd.DataFrame, dict[Hashable, pd.DataFrame]]:
            own = (factor_table(values[span].T, features) for span in columns.own_spans)
            return factor_table(values[:n].T, features), dict(zip(self.studies_, own, strict=True))

        scales = size[:, None] * scale
        self.loadings_, self.specific_loadings_ = by_owner(columns.loadings * scales)
        self.loadings_sd_, self.specific_loadings_sd_ = by_owner(solution.loadings_sd * scales)
        self.inclusion_, self.specific_inclusion_ = by_owner(columns.inclusion)
        self.perturbations_: dict[Hashable, pd.DataFrame] = {}
        if len(perturbed := columns.perturbed):
            names = self.loadings_.columns[perturbed]
            for study, own in zip(
                self.studies_, columns.perturbations[:, 0].swapaxes(0, 1), strict=True
            ):
                self.perturbations_[study] = pd.DataFrame(
                    (own * scales[perturbed]).T, features, names
                )
        self.n_factors_: int = n
        self.n_specific_ = {name: own.shape[1] for name, own in self.specific_loadings_.items()}
        self.n_nonzero_loadings_ = int((columns.inclusion > 0.5).sum())

        effects = (fitted.coefficients[0, 1:] * scale).T / training.covariate_scales
        self.coef_ = pd.DataFrame(effects, features, self.covariate_means_.index)
        means = fitted.coefficients[:, 0] * scale - effects @ training.covariate_means
        shrunk = _shrunk_means(means, fitted.data, training.imbalance)
        self.study_means_ = pd.DataFrame(means.T * training.units, features, studies)
        self.removed_means_ = pd.DataFrame(shrunk.T * training.units, features, studies)
        noise = solution.noise * np.outer(training.units, scale) ** 2
        self.noise_variance_ = pd.DataFrame(noise.T, features, studies)
        self.noise_shrinkage_ = solution.prior_df

    def _label_samples(self, fitted: Fitted, diagnostics: Diagnostics) -> None:
        training, samples = fitted.training, fitted.training.samples
        scores = np.empty((len(samples.index), self.n_factors_))
        for rows, own in zip(samples.groups.values(), diagnostics.scores, strict=True):
            scores[rows] = own[:, : self.n_factors_]
        self.scores_ = factor_table(scores, samples.index)
        self.log_likelihood_ = float(diagnostics.log_likelihood[training.rows].sum())
        self.held_out_log_likelihood_ = pd.Series(
            diagnostics.held_out, samples.index, name="log_likelihood"
        )
        rows = np.array(sorted(training.set_aside), int)
        reasons = np.array([training.set_aside[row] for row in rows], object)
        self.dropped_samples_ = pd.Series(reasons, samples.index[rows], name="reason")
        i, j = training.wild
        names = np.array(self.design_.columns, object)[j]
        self.wild_covariates_ = pd.Series(training.encoded[i, j], names, name="value")
        i, j = training.strays
        self.stray_values_ = pd.DataFrame(
            {
                "sample": samples.index[i],
                "feature": self.features_[j],
                "value": training.given[i, j],
            }
        )
        depths = {self.assays_.names[view]: x for view, x in training.size_factors.items()}
        self.size_factors_: pd.Series | pd.DataFrame | None = None
        if len(depths) == 1:
            self.size_factors_ = pd.Series(*depths.values(), samples.index, name="size_factor")
        elif depths:
            self.size_factors_ = pd.DataFrame(depths, samples.index)

    def _label_variance(
        self, fitted: Fitted, by_source: np.ndarray, by_column: np.ndarray, diagnostics: Diagnostics
    ) -> None:
        """Views count alike, however many features each has."""
        columns, studies, n = fitted.solution.columns, self.study_sizes_.index, self.n_factors_
        measured = fitted.data.views.sum(fitted.data.measured)[..., None] > 0
        by_study = measured / measured.sum(axis=1, keepdims=True).clip(1)
        by_view = measured * fitted.data.sizes[:, None, None]
        by_view = by_view / by_view.sum(axis=0).clip(1)
        present = np.unique(self.assays_.codes[fitted.training.kept])
        views = pd.Index(np.array(self.assays_.names)[present], name="view")
        self.variance_explained_ = pd.DataFrame(
            (by_source * by_study).sum(axis=1), studies, SOURCES
        )
        self.view_variance_explained_ = pd.DataFrame(
            (by_source * by_view).sum(axis=0), views, SOURCES
        )
        shares = (by_column * by_study).sum(axis=1)
        self.factor_variance_ = factor_table(shares[:, :n], studies)
        self.view_factor_variance_ = factor_table((by_column * by_view).sum(axis=0)[:, :n], views)

        number = np.arange(len(columns)) - np.searchsorted(columns.owner, columns.owner)
        owners = np.array([*map(str, self.studies_), ""])[columns.owner]
        weights = np.where(columns.owner == SHARED, fitted.data.sizes[:, None], columns.strengths.T)
        self.factors_ = pd.DataFrame(
            {
                "factor": _factor_names(len(columns))[number],
                "study": owners,
                "variance": (shares * weights).sum(axis=0) / weights.sum(axis=0),
                "active_studies": np.count_nonzero(columns.strengths, axis=1),
                "replication": diagnostics.replication,
                "between_studies": diagnostics.between_studies,
                "replicates": diagnostics.replication >= REPLICATES,
            }
        )


def _variance_shares(fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
    """The variance by each of SOURCES, and by column: studies x views x either.

    Shares are found for each feature and then averaged, so they do not depend on units.
    """
    data, solution, views = fitted.data, fitted.solution, fitted.data.views
    effects, columns = fitted.coefficients[0, 1:], solution.columns
    by_source = np.empty((len(data.sizes), views.count, len(SOURCES)))
    by_column = np.zeros((len(data.sizes), views.count, len(columns)))
    for study, scatter in enumerate(data.regression.scatters):
        scatter = scatter[:, :, 0] if scatter.shape[2] == 1 else scatter
        explained = np.einsum("cj,cj->j", times(scatter, effects), effects).clip(0)
        explained /= (data.regression.counts[study] - 1).clip(1)
        power = columns.in_study(study)[0] ** 2
        shared, specific = (part.sum(axis=0) for part in np.split(power, [columns.n_shared]))
        parts = np.array([explained, shared, specific, solution.noise[study]])
        weights = views.members * (data.measured[study, :, None] + 1e-100)
        weights /= weights.sum(axis=0) * parts.sum(axis=0)[:, None]
        by_source[study] = (parts @ weights).T
        by_column[study][:, columns.of_study(study)] = (power @ weights).T
    return by_source, by_column


def _shrunk_means(means: np.ndarray, data: Data, imbalance: np.ndarray) -> np.ndarray:
    """Studies x features: what `correct` takes for the studies' means.

    Subtracting a noisy estimate would put its error into every sample of the study, where it
    passes for the effect of any covariate that is unbalanced over the studies. So each study's
    shift from the overall mean is shrunk by empirical Bayes (Johnson, Li and Rabinovic, 2007).
    """
    if len(data.sizes) == 1 or data.n_features < FEWEST_FEATURES:
        return means
    shares = data.sizes / data.sizes.sum()
    shifts = (means - shares @ means) / data.scale
    # A study's mean is that of its samples, less the covariates' effects at their mean there.
    own = (data.squares + 4) / (data.freedom + 4) / data.counts.clip(1)
    errors = own * (1 - 2 * shares[:, None]) + shares**2 @ own
    for features, inverse in data.regression.inverses(data.weights):
        errors[:, features] += np.vecdot(imbalance @ inverse, imbalance).T
    centres = shifts.mean(axis=1, keepdims=True)
    prior = (shifts.var(axis=1) - errors.mean(axis=1)).clip(0)[:, None]
    # Where few features have a large shift, the variance of all would shrink theirs too far.
    prior = np.maximum(prior, (shifts - centres) ** 2 - CLEAR_SHIFT**2 * errors)
    shrunk = centres + (shifts - centres) * prior / (prior + errors)
    return shares @ means + shrunk * data.scale


def factor_table(values: np.ndarray, index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(values, index, _factor_names(values.shape[1]).view(), copy=False)


@cache
def _factor_names(count: int) -> pd.Index:
    return pd.Index([f"factor_{k + 1}" for k in range(count)], dtype=str)

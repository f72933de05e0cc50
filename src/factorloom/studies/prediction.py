"""Applying a fitted model to a table, a study and a chunk of rows at a time.

The labelled results are the only form in which a model is kept and saved, so each study's
`StudyGaussian` is read from them.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.labels import label_text
from factorloom.studies.engine.data import TINY_STUDY
from factorloom.studies.engine.least_squares import row_chunks
from factorloom.studies.gaussian import Conditional, StudyGaussian
from factorloom.studies.outliers import find_outliers
from factorloom.studies.results import Results, factor_table
from factorloom.studies.samples import Samples

# `correct` enlarges a study's noise at most this much. Where a factor fits a feature exactly, the
# gain would otherwise be unbounded.
MOST_NOISE_GAIN = 5.0


def only_study(model: Results) -> Hashable:
    if len(model.studies_) > 1:
        raise InputError(
            f"The model was fitted to several studies ({name_some(model.studies_)}), so pass "
            "study= to say which applies. A scikit-learn pipeline passes it on after "
            "sklearn.set_config(enable_metadata_routing=True)."
        )
    return model.studies_[0]


def _feature_positions(model: Results, samples: Samples) -> np.ndarray:
    """Where each fitted feature is among the samples' columns, or -1."""
    fitted = model.loadings_.index
    positions = model.assays_.locate(samples, fitted)
    views = _of_fitted(model, model.assays_.codes)
    if not (np.bincount(views, positions >= 0) >= np.bincount(views).clip(1) / 2).any():
        raise InputError(
            f"The table lacks {(positions < 0).sum():,} of the model's {len(fitted):,} "
            f"features, such as {name_some(fitted[positions < 0], 3)}. Check its column "
            "names; if they were not measured, add them as missing values."
        )
    return positions


def _study_numbers(model: Results) -> dict[str, int]:
    return {label_text(label): number for number, label in enumerate(model.studies_)}


def _of_fitted(model: Results, values: np.ndarray) -> np.ndarray:
    """From a value for every feature, those of the features that were fitted."""
    return values[model.features_.get_indexer(model.loadings_.index)]


def _limits(model: Results) -> np.ndarray | None:
    limits = model.assays_.limits
    return None if limits is None else _of_fitted(model, limits)


def _shared_loadings(model: Results, s: int) -> np.ndarray:
    """Features x shared factors, as study number s has them."""
    loadings = model.loadings_.to_numpy()
    if model.perturbations_:
        perturbations, loadings = model.perturbations_[model.studies_[s]], loadings.copy()
        loadings[:, model.loadings_.columns.get_indexer(perturbations.columns)] += (
            perturbations.to_numpy()
        )
    return loadings * model.strengths_.to_numpy()[s]


def _known_study(model: Results, s: int) -> StudyGaussian:
    study, unit = model.studies_[s], model.units_.iloc[s]
    loadings = [_shared_loadings(model, s), model.specific_loadings_[study].to_numpy()]
    noise = model.noise_variance_.to_numpy()[:, s].copy()
    if model.noise_loadings_:
        loadings.append(model.noise_loadings_[study].to_numpy())
        noise -= (loadings[-1] ** 2).sum(axis=1)
    return StudyGaussian(
        model.study_means_.to_numpy()[:, s].copy(),
        np.ascontiguousarray(model.coef_.to_numpy().T * unit),
        np.hstack(loadings).T.copy(),
        noise,
        _limits(model),
        unit,
    )


def study_gaussian(model: Results, study: Hashable) -> StudyGaussian | None:
    s = _study_numbers(model).get(label_text(study))
    return None if s is None else _known_study(model, s)


def _average_study(model: Results) -> StudyGaussian:
    """The average study, in the usual unit and with no factors of its own."""
    weights = model.study_sizes_.to_numpy() / model.study_sizes_.sum()
    units = model.units_.to_numpy()
    in_usual_unit = weights * (units == 1)
    return StudyGaussian(
        model.study_means_.to_numpy() @ in_usual_unit / in_usual_unit.sum(),
        model.coef_.to_numpy().T.copy(),
        model.loadings_.to_numpy().T.copy(),
        model.noise_variance_.to_numpy() @ (weights / units**2),
        _limits(model),
    )


class _Part(NamedTuple):
    """A chunk of one study's rows."""

    label: Hashable
    number: int | None  # of the study, if the fit saw it
    rows: np.ndarray
    gaussian: StudyGaussian
    values: np.ndarray  # with stray ones missing
    encoded: np.ndarray

    def condition(self, bartlett: bool = False) -> Conditional:
        return self.gaussian.condition(self.values, self.encoded, bartlett)

    def floor_undetected(self, estimates: np.ndarray) -> None:
        """An undetected amount is at least zero, if its limit is positive."""
        if (limits := self.gaussian.limits) is not None:
            np.maximum(estimates, 0, out=estimates, where=(self.values <= limits) & (limits > 0))


def _parts(model: Results, samples: Samples, is_robust: bool = True) -> Iterator[_Part]:
    positions, known = _feature_positions(model, samples), _study_numbers(model)
    encoded = model.design_.encode(samples.covariates)
    for name, value in model.wild_covariates_.items() if is_robust else ():
        column = encoded[:, model.design_.columns.index(name)]
        column[column == value] = model.covariate_means_[name]
    for label, rows in samples.groups.items():
        if (s := known.get(label_text(label))) is None:
            gaussian = _unseen_study(model, label, samples.take(rows, positions), encoded[rows])
        else:
            gaussian = _known_study(model, s)
        for chunk in row_chunks(len(rows), len(positions)):
            part = rows[chunk]
            values = samples.take(part, positions)
            if s is None and gaussian.limits is not None:
                # Gaps were put at the fit's limits, and this study's may be lower.
                values = np.where(values == _limits(model), gaussian.limits, values)
            if is_robust and model.is_robust_:
                values[gaussian.strays(values, encoded[part])] = np.nan
            yield _Part(label, s, part, gaussian, values, encoded[part])


def _unseen_study(
    model: Results, label: Hashable, values: np.ndarray, encoded: np.ndarray
) -> StudyGaussian:
    if len(values) <= TINY_STUDY:
        raise InputError(
            f"Study {str(label)!r} was not in the fit ({name_some(model.studies_)}), "
            f"and {len(values)} sample(s) are too few to estimate its mean and noise. "
            f"Give at least {TINY_STUDY + 1} together, or use a known study's label."
        )
    average = _average_study(model)
    if average.limits is not None:
        declared = _of_fitted(model, model.assays_.declared)
        average = replace(
            average, limits=np.where(declared, average.limits, _own_limits(values, average))
        )
    if model.is_robust_:
        censored = None if average.limits is None else values <= average.limits
        found = find_outliers(values, [np.arange(len(values))], encoded, censored)
        values[found.stray_values] = np.nan
        values, encoded = (np.delete(x, list(found.bad_samples), 0) for x in (values, encoded))
    rescales = model.rescales_ and model.assays_.have_units
    return average.adapted(values, encoded, model.noise_shrinkage_, rescales)


def _own_limits(values: np.ndarray, average: StudyGaussian) -> np.ndarray:
    """Inferred limits move with a new study's level, and censor nothing that it measured."""
    assert average.limits is not None
    measured = pd.DataFrame(np.where((values == 0) | (values == average.limits), np.nan, values))
    shift = np.nan_to_num((measured.mean() - average.mean)[measured.notna().all()].median())
    least = measured.min().to_numpy()
    return np.fmin(average.limits + min(shift, 0), least - 1e-6 * abs(least))


def scores(model: Results, samples: Samples, bartlett: bool) -> pd.DataFrame:
    """Each row's scores on the shared factors."""
    shared = np.empty((len(samples.index), model.n_factors_))
    for part in _parts(model, samples):
        shared[part.rows] = part.condition(bartlett).scores[:, : model.n_factors_]
    return factor_table(shared, samples.index)


def log_likelihoods(model: Results, samples: Samples, is_robust: bool = False) -> pd.Series:
    """Of all of each row's values or, if it `is_robust`, of those that are not stray."""
    found = np.empty(len(samples.index))
    for part in _parts(model, samples, is_robust):
        found[part.rows] = part.condition().log_likelihood
    return pd.Series(found, samples.index, name="log_likelihood")


def specific_scores(
    model: Results, samples: Samples, bartlett: bool
) -> dict[Hashable, pd.DataFrame]:
    found: dict[Hashable, list[pd.DataFrame]] = {}
    for part in _parts(model, samples):
        count = 0 if part.number is None else model.n_specific_[model.studies_[part.number]]
        own = part.condition(bartlett).scores[:, model.n_factors_ :][:, :count]
        found.setdefault(part.label, []).append(factor_table(own, samples.index[part.rows]))
    return {label: pd.concat(chunks) for label, chunks in found.items()}


def impute(model: Results, given: Samples) -> np.ndarray:
    """From samples as given, and on their scale."""
    samples, size_factors = model.assays_.normalised(given)
    result, positions = samples.values.astype(float), _feature_positions(model, samples)
    present, unseen = positions >= 0, np.isnan(samples.values)
    for part in _parts(model, samples):
        gaussian, found = part.gaussian, part.condition()
        cells = np.ix_(part.rows, positions[present])
        filled = gaussian.expected(part.encoded) + found.scores @ gaussian.loadings + found.noise
        if gaussian.limits is not None:
            unseen[cells] |= (part.values <= gaussian.limits)[:, present]
        part.floor_undetected(filled)
        result[cells] = filled[:, present]
    for cells, means, _ in _dropped_features(model, samples):
        result[cells] = means
    for view, scale, own in model.assays_.log_views(samples):
        result[:, own] = scale.as_given(
            result[:, own], size_factors.get(view, np.ones(len(result)))
        )
    return np.where(unseen, result, given.values)


def correct(
    model: Results,
    samples: Samples,
    remove: Sequence[str],
    keep_specific: bool,
    keep_noise: bool,
) -> np.ndarray:
    sources, columns = model.design_.sources, model.design_.columns
    if unknown := [name for name in remove if name not in sources + columns]:
        raise InputError(
            f"Cannot remove {name_some(unknown)}: the model's covariates are "
            f"{name_some(model.design_.levels) or 'none'}."
        )
    removed = np.isin(sources, remove) | np.isin(columns, remove) | model.design_.involving(remove)
    average, kept = _average_study(model), slice(None if keep_specific else model.n_factors_)
    result, positions = samples.values.astype(float), _feature_positions(model, samples)
    present = positions >= 0
    if (limits := model.assays_.limits) is not None:
        # In a feature that was set aside, the limit is the best guess at a censored value.
        places = model.assays_.locate(samples, model.features_)
        given = result[:, places]
        censored = (given < limits) & (model.assays_.declared | (given == 0))
        result[:, places[places >= 0]] = np.where(censored, limits, given)[:, places >= 0]
    for part in _parts(model, samples):
        gaussian, (factors, _, rebuilt) = part.gaussian, part.condition()
        if not keep_noise:
            noise = (
                gaussian.noise
                if part.number is None
                else model.noise_variance_.to_numpy()[:, part.number]
            )
            rebuilt *= np.minimum(np.sqrt(average.noise / noise) * gaussian.unit, MOST_NOISE_GAIN)
        rebuilt += factors[:, kept] @ gaussian.loadings[kept]
        if part.number is not None:
            rebuilt += gaussian.mean - model.removed_means_.to_numpy()[:, part.number]
        rebuilt /= gaussian.unit
        rebuilt += average.expected(np.where(removed, model.covariate_means_, part.encoded))
        part.floor_undetected(rebuilt)
        if (unused := np.isnan(part.values)).any():
            # A far value that other features also take may be true, so it is only moved.
            given = samples.take(part.rows, positions)
            moved = (given - gaussian.mean) / gaussian.unit + average.mean
            rebuilt[unused] = np.where(gaussian.is_impossible(given), np.nan, moved)[unused]
        result[np.ix_(part.rows, positions[present])] = rebuilt[:, present]
    for cells, means, overall in _dropped_features(model, samples):
        result[cells] += np.nan_to_num(overall - means)
    for _, _, own in model.assays_.log_views(samples):
        result[:, own] = result[:, own].clip(0)
    return result


def _dropped_features(
    model: Results, samples: Samples
) -> Iterator[tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]]:
    """A feature that was set aside still has means. For each study: its cells in such features,
    its means, and the overall ones."""
    if model.dropped_means_.empty:
        return
    positions = model.assays_.locate(samples, model.dropped_means_.index)
    table, positions = model.dropped_means_[positions >= 0], positions[positions >= 0]
    # Measured from the lowest mean, a constant comes back exactly.
    lowest = table.min(axis=1)
    above, weights = table.sub(lowest, axis=0), model.study_sizes_.to_numpy()
    overall = lowest + (above * weights).sum(axis=1) / (above.notna() * weights).sum(axis=1)
    known = _study_numbers(model)
    for label, rows in samples.groups.items():
        cells = np.ix_(rows, positions)
        if label_text(label) in known:
            means = table.iloc[:, known[label_text(label)]]
        else:
            means = pd.DataFrame(samples.values[cells], columns=table.index).mean()
        yield cells, means.fillna(overall).to_numpy(), overall.to_numpy()

"""Applying a fitted model to a table, a study and a chunk of rows at a time."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from factorloom.errors import InputError, name_some
from factorloom.studies.design import label_text
from factorloom.studies.engine.blocks import TINY_STUDY
from factorloom.studies.engine.least_squares import row_chunks
from factorloom.studies.gaussian import StudyGaussian
from factorloom.studies.samples import Samples

if TYPE_CHECKING:
    from factorloom.studies.estimator import FactorRegression


def only_study(model: "FactorRegression") -> Any:
    if len(model.studies_) > 1:
        raise InputError(
            f"The model was fitted to several studies ({name_some(model.studies_)}), so pass "
            "study= to say which applies. A scikit-learn pipeline passes it on after "
            "sklearn.set_config(enable_metadata_routing=True)."
        )
    return model.studies_[0]


def read_samples(model: "FactorRegression", X: Any, study: Any, covariates: Any) -> Samples:
    check_is_fitted(model)
    names = list(model.design_.levels)
    return Samples.read(
        X,
        only_study(
            model,
        )
        if study is None
        else study,
        covariates,
        1,
        names,
    )


def feature_positions(model: "FactorRegression", samples: Samples) -> np.ndarray:
    """Where each fitted feature is among the samples' columns, or -1."""
    fitted = model.loadings_.index
    positions = _locate(model, samples, fitted)
    if (positions < 0).mean() > 0.5:
        raise InputError(
            f"The table lacks {(positions < 0).sum():,} of the model's {len(fitted):,} "
            f"features, such as {name_some(fitted[positions < 0], 3)}. Check its column "
            "names; if they were not measured, add them as missing values."
        )
    return positions


def _locate(model: "FactorRegression", samples: Samples, features: pd.Index) -> np.ndarray:
    if samples.labelled and model.labelled_:
        return samples.positions(features)
    if len(samples.features) != model.n_features_in_:
        raise InputError(
            f"X has {len(samples.features)} features, but FactorRegression is expecting "
            f"{model.n_features_in_} features as input."
        )
    return model.features_.get_indexer(features)


def study_gaussian(model: "FactorRegression", study: Any) -> StudyGaussian | None:
    texts = [label_text(known) for known in model.studies_]
    if label_text(study) not in texts:
        return None
    s = texts.index(label_text(study))
    own = model.specific_loadings_[model.studies_[s]]
    return StudyGaussian(
        model.study_means_.to_numpy()[:, s].copy(),
        model.coef_.to_numpy().T.copy(),
        np.vstack([model.loadings_.to_numpy().T, own.to_numpy().T]).copy(),
        model.noise_variance_.to_numpy()[:, s].copy(),
    )


def average_study(model: "FactorRegression") -> StudyGaussian:
    """The average study, with no factors of its own."""
    weights = model.study_sizes_.to_numpy() / model.study_sizes_.sum()
    return StudyGaussian(
        model.study_means_.to_numpy() @ weights,
        model.coef_.to_numpy().T.copy(),
        model.loadings_.to_numpy().T.copy(),
        model.noise_variance_.to_numpy() @ weights,
    )


def parts(
    model: "FactorRegression", samples: Samples
) -> Iterator[tuple[Any, np.ndarray, StudyGaussian, np.ndarray, np.ndarray]]:
    """Chunks of one study's rows: label, row numbers, distribution, values and covariates."""
    positions, encoded = feature_positions(model, samples), model.design_.encode(samples.covariates)
    for label, rows in samples.groups().items():
        gaussian = study_gaussian(model, label)
        if gaussian is None:
            if len(rows) <= TINY_STUDY:
                raise InputError(
                    f"Study {str(label)!r} was not in the fit ({name_some(model.studies_)}), "
                    f"and {len(rows)} sample(s) are too few to estimate its mean and noise. "
                    f"Give at least {TINY_STUDY + 1} together, or use a known study's label."
                )
            values = samples.take(rows, positions)
            gaussian = average_study(
                model,
            ).adapted(values, encoded[rows], model.noise_shrinkage_)
        for chunk in row_chunks(len(rows), len(positions)):
            part = rows[chunk]
            yield label, part, gaussian, samples.take(part, positions), encoded[part]


def condition(
    model: "FactorRegression", samples: Samples, bartlett: bool = False
) -> tuple[pd.DataFrame, pd.Series]:
    shared = np.empty((len(samples.index), model.n_factors_))
    likelihoods = np.empty(len(shared))
    for _, rows, gaussian, values, encoded in parts(model, samples):
        residual = gaussian.residual(values, encoded)
        scores, likelihoods[rows] = gaussian.condition(residual, bartlett)
        shared[rows] = scores[:, : model.n_factors_]
    named = pd.Series(likelihoods, samples.index, name="log_likelihood")
    return factor_table(shared, samples.index), named


def impute(model: "FactorRegression", samples: Samples) -> np.ndarray:
    result, positions = samples.values.astype(float), feature_positions(model, samples)
    present = positions >= 0
    for _, rows, gaussian, values, encoded in parts(model, samples):
        scores, _ = gaussian.condition(gaussian.residual(values, encoded))
        expected = gaussian.mean + encoded @ gaussian.effects + scores @ gaussian.loadings
        filled = np.where(np.isnan(values), expected, values)
        result[np.ix_(rows, positions[present])] = filled[:, present]
    for cells, means, _ in _dropped_features(model, samples):
        result[cells] = np.where(np.isnan(result[cells]), means, result[cells])
    return result


def correct(
    model: "FactorRegression",
    samples: Samples,
    removed: np.ndarray,
    keep_specific: bool,
    keep_noise: bool,
) -> np.ndarray:
    """`removed` marks the encoded covariates to take out along with the study."""
    average, kept = average_study(model), slice(None if keep_specific else model.n_factors_)
    result, positions = samples.values.astype(float), feature_positions(model, samples)
    present = positions >= 0
    for _, rows, gaussian, values, encoded in parts(model, samples):
        rebuilt = gaussian.residual(values, encoded)
        scores, _ = gaussian.condition(rebuilt)
        rebuilt -= scores @ gaussian.loadings
        if not keep_noise:
            rebuilt *= np.sqrt(average.noise / gaussian.noise)
        rebuilt += scores[:, kept] @ gaussian.loadings[kept] + average.mean
        rebuilt += np.where(removed, model.covariate_means_, encoded) @ gaussian.effects
        result[np.ix_(rows, positions[present])] = rebuilt[:, present]
    for cells, means, overall in _dropped_features(model, samples):
        result[cells] += np.nan_to_num(overall - means)
    return result


def _dropped_features(
    model: "FactorRegression", samples: Samples
) -> Iterator[tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]]:
    """A feature that was set aside still has means. For each study: its cells in such features,
    its means, and the overall ones."""
    if model.dropped_means_.empty:
        return
    positions = _locate(model, samples, model.dropped_means_.index)
    table, positions = model.dropped_means_[positions >= 0], positions[positions >= 0]
    # Measured from the lowest mean, a constant comes back exactly.
    lowest = table.min(axis=1)
    above, weights = table.sub(lowest, axis=0), model.study_sizes_.to_numpy()
    overall = lowest + (above * weights).sum(axis=1) / (above.notna() * weights).sum(axis=1)
    known = {label_text(label): s for s, label in enumerate(model.studies_)}
    for label, rows in samples.groups().items():
        cells = np.ix_(rows, positions)
        if label_text(label) in known:
            means = table.iloc[:, known[label_text(label)]]
        else:
            means = pd.DataFrame(samples.values[cells], columns=table.index).mean()
        yield cells, means.fillna(overall).to_numpy(), overall.to_numpy()


def factor_table(values: np.ndarray, index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(values, index, _factor_names(values.shape[1]).view())


@cache
def _factor_names(count: int) -> pd.Index:
    return pd.Index([f"factor_{k + 1}" for k in range(count)], dtype=str)

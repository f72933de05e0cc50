"""What the tests of covariates take from a fit."""

import numpy as np

from factorloom.studies.diagnostics import Diagnostics
from factorloom.studies.effects import Observations
from factorloom.studies.fitted import Fitted


def observations(
    fitted: Fitted, diagnostics: Diagnostics, subjects: np.ndarray | None
) -> Observations:
    """The fitted samples and features, in the usual unit, with the scores of every column."""
    training, data, columns = fitted.training, fitted.data, fitted.solution.columns
    rows, samples = training.rows, training.samples
    studies = np.empty(len(samples.index), int)
    for study, own in enumerate(samples.groups.values()):
        studies[own] = study
    if not training.encoded.size:
        return Observations(samples.values, training.design, training.encoded, studies)

    scores = np.zeros((len(studies), len(columns)))
    for study, own in enumerate(samples.groups.values()):
        places = columns.of_study(study)
        scores[np.ix_(own, places)] = diagnostics.scores[study] * columns.strengths[places, study]
    is_whole = (len(rows), len(training.kept)) == samples.values.shape and not len(
        training.strays[0]
    )
    values = samples.values if is_whole else training.values(rows, training.kept)
    if (training.units != 1).any():
        values = values / training.units[studies[rows], None]
    views = np.unique(training.assays.codes[training.kept])
    depths = [training.size_factors.get(view, np.ones(len(studies)))[rows] for view in views]
    return Observations(
        values,
        training.design,
        training.encoded[rows],
        studies[rows],
        weights=data.weights / data.coverage,
        scores=scores[rows],
        limits=training.limits,
        size_factors=np.column_stack(depths) if training.size_factors else None,
        are_counts=np.isin(views, list(training.size_factors))[data.views.codes],
        subjects=None if subjects is None else np.unique(subjects[rows], return_inverse=True)[1],
        views=data.views.codes,
    )

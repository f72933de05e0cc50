"""Tests of the covariates' effects: a function of arrays, apart from the engine.

`effect_tables` takes the `inputs`, fits each feature's `regression` (by
`least_squares` or `tobit`), tests it after `moderation`, and adjusts it for `confounding` by hidden
factors. Equations T1 to T13 are in docs/studies-tests.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from factorloom.errors import name_some
from factorloom.studies.effects.confounding import Adjusted, adjust
from factorloom.studies.effects.inputs import Hypotheses, Observations, read_contrasts
from factorloom.studies.effects.moderation import Estimates, TTests, joint_tests, q_values
from factorloom.studies.effects.regression import CHUNK, FeatureRegressions

__all__ = ["EffectTables", "Observations", "effect_tables", "read_contrasts"]

EFFECT_COLUMNS = ["effect", "standard_error", "p_value", "q_value"]
EFFECT_COLUMNS += [f"marginal_{name}" for name in EFFECT_COLUMNS]
TEST_COLUMNS = [
    "statistic", "numerator_df", "denominator_df", "p_value", "q_value", "marginal_p_value",
    "marginal_q_value",
]  # fmt: skip


@dataclass(frozen=True)
class EffectTables:
    effects: pd.DataFrame  # a row for each feature and each encoded column or contrast
    tests: pd.DataFrame  # a row for each feature and each term of several columns
    notes: list[str]


def effect_tables(
    given: Observations,
    features: pd.Index,
    contrasts: Mapping[str, np.ndarray] | None = None,
    *,
    plain: bool = False,
    estimates: np.ndarray | None = None,
    chunk_size: int = CHUNK,
) -> EffectTables:
    """Test every covariate on every feature. The FDR is held within each effect, or term.

    `contrasts` are as `read_contrasts` returns them. `plain` tests are neither moderated nor
    adjusted, and do not weigh counts. They report `estimates`, features x encoded columns, in place
    of their own, unless there are subjects or limits, which the engine's point
    estimates ignore. `chunk_size` bounds the numbers in a temporary array.
    """
    if not given.encoded.shape[1]:
        return EffectTables(
            _table(features, [], EFFECT_COLUMNS), _table(features, [], TEST_COLUMNS), []
        )
    hypotheses = Hypotheses.of(given, contrasts or {})
    regression = FeatureRegressions(given, hypotheses, not plain, chunk_size)
    terms = hypotheses.terms

    # The marginal tests.
    regressors = regression.marginal
    fits = (regression.fit(regressors, chunk) for chunk in regression.chunks(regressors))
    found = Estimates.join([fit.estimates(regressors, terms) for fit in fits])
    notes = _subject_notes(given, found, hypotheses.names)
    if plain and estimates is not None and given.by_subject is None and not given.limited.any():
        found = replace(found, effects=hypotheses.weights @ estimates.T)
    tests = marginal = TTests.of(found, None if plain else given.levels, given.view_codes)
    joint = marginal_joint = joint_tests(found, marginal, terms)

    # The adjusted tests replace them wherever the adjustment is identified.
    if not plain and given.scores is not None and given.scores.any():
        adjusted = adjust(regression, found)
        if adjusted is not None:
            inseparable = _whole_terms(adjusted.inseparable, hypotheses)
            adjusted = replace(adjusted, inseparable=inseparable)
            chosen = ~adjusted.inseparable[:, None] & ~adjusted.scarce
            tests = adjusted.tests.where(chosen, marginal)
            whole = np.reshape(
                [chosen[rows].all(axis=0) for rows in terms.values()], joint.shape[1:]
            )
            joint = np.where(whole, joint_tests(adjusted.estimates, adjusted.tests, terms), joint)
        notes += _adjustment_notes(adjusted, hypotheses.names)

    units = hypotheses.units[:, None]
    singly = []
    for each in (tests, marginal):
        errors = np.sqrt(each.variances) * units
        singly += [each.effects * units, errors, each.p_values, each.q_values]
    jointly = [*joint, _joint_q_values(joint), marginal_joint[3], _joint_q_values(marginal_joint)]
    return EffectTables(
        _table(features, hypotheses.names, EFFECT_COLUMNS, singly),
        _table(features, list(terms), TEST_COLUMNS, jointly),
        notes,
    )


def _joint_q_values(joint: np.ndarray) -> np.ndarray:
    _, ranks, _, p_values = joint
    return q_values(p_values, ranks > 0)


def _whole_terms(inseparable: np.ndarray, hypotheses: Hypotheses) -> np.ndarray:
    """If one level of a covariate is inseparable, so are its other levels and their contrasts."""
    n_columns = hypotheses.weights.shape[1]
    columns = inseparable[:n_columns].copy()
    for rows in hypotheses.terms.values():
        columns[rows] = columns[rows].any()
    return inseparable | (hypotheses.weights[:, columns] != 0).any(axis=1)


def _table(
    features: pd.Index,
    names: list[str],
    headings: list[str],
    columns: list[np.ndarray] | None = None,
) -> pd.DataFrame:
    """`columns` are each names x features."""
    if not columns or not names:
        labels = dict.fromkeys(("feature", "covariate"), np.empty(0, object))
        return pd.DataFrame(labels | dict.fromkeys(headings, np.empty(0)), copy=False)
    table = {
        "feature": features.take(np.tile(np.arange(len(features)), len(names))).array,
        "covariate": pd.Index(names).repeat(len(features)).array,
    }
    values = (each.flatten() for each in columns)
    return pd.DataFrame(table | dict(zip(headings, values, strict=True)), copy=False)


def _subject_notes(given: Observations, found: Estimates, names: list[str]) -> list[str]:
    if given.subjects is None:
        return []
    if given.by_subject is None:
        return ["No subject has more than one sample, so the samples are tested as independent."]
    between = np.median(found.parts[1] / found.unscaled, axis=1) > 0.01
    if found.df[1].any() or not between.any():
        return []
    return [
        f"The effects of {name_some(pd.Index(names)[between])} cannot be tested: there are too few "
        "subjects to tell them from the differences between subjects."
    ]


def _adjustment_notes(adjusted: Adjusted | None, names: list[str]) -> list[str]:
    if adjusted is None:
        return [
            "The covariates' effects are not adjusted for hidden factors, as there are too few "
            "samples, subjects or features to tell the two apart."
        ]
    notes = []
    if adjusted.inseparable.any():
        notes.append(
            f"The effects of {name_some(pd.Index(names)[adjusted.inseparable])} are not adjusted "
            "for hidden factors: so many features change, or follow the factors so closely, that "
            "the two cannot be told apart."
        )
    if adjusted.scarce.any() and not adjusted.inseparable.all():
        notes.append(
            f"The effects on {adjusted.scarce.sum():,} feature(s) with few values are not "
            "adjusted for hidden factors."
        )
    return notes

"""The tests from end to end, as tables and notes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from factorloom.errors import name_some
from factorloom.studies.effects.confounding import Adjusted, adjust
from factorloom.studies.effects.observations import Hypotheses, Observations
from factorloom.studies.effects.regression import (
    Estimates,
    Regression,
    Tests,
    joint_tests,
    q_values,
)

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
) -> EffectTables:
    """Test every covariate on every feature. The FDR is held within each effect, or term.

    `contrasts` are as `read_contrasts` returns them. `plain` tests are neither moderated nor
    adjusted, and do not weigh counts. They report `estimates`, features x encoded columns, in place
    of their own, unless there are subjects or limits, of which those know nothing.
    """
    if not given.encoded.shape[1]:
        return EffectTables(
            _table(features, [], EFFECT_COLUMNS), _table(features, [], TEST_COLUMNS), []
        )
    hypotheses = Hypotheses.of(given, contrasts or {})
    regression, terms = Regression(given, hypotheses, weighs_counts=not plain), hypotheses.terms
    regressors = regression.marginal
    fits = (regression.fit(regressors, chunk) for chunk in regression.chunks(regressors))
    found = Estimates.join([fit.estimates(regressors, terms) for fit in fits])
    notes = _subject_notes(given, found, hypotheses.names)
    if plain and estimates is not None and given.by_subject is None and not given.limited.any():
        found = replace(found, effects=hypotheses.weights @ estimates.T)
    tests = marginal = Tests.of(found, None if plain else given.levels, given.view_codes)
    joint = marginal_joint = joint_tests(found, marginal, terms)
    if not plain and given.scores is not None and given.scores.any():
        if adjusted := adjust(regression, found):
            adjusted = replace(adjusted, inseparable=_with_kin(adjusted.inseparable, hypotheses))
        notes += _adjustment_notes(adjusted, hypotheses.names)
        if adjusted is not None:
            chosen = ~adjusted.inseparable[:, None] & ~adjusted.scarce
            tests = adjusted.tests.where(chosen, marginal)
            whole = np.reshape(
                [chosen[rows].all(axis=0) for rows in terms.values()], joint.shape[1:]
            )
            joint = np.where(whole, joint_tests(adjusted.estimates, adjusted.tests, terms), joint)

    units = hypotheses.units[:, None]
    singly = [
        column
        for each in (tests, marginal)
        for column in (
            each.effects * units,
            np.sqrt(each.variances) * units,
            each.p_values,
            each.q_values,
        )
    ]
    jointly = [*joint, q_values(joint[3], joint[1] > 0), marginal_joint[3]]
    jointly.append(q_values(marginal_joint[3], marginal_joint[1] > 0))
    return EffectTables(
        _table(features, hypotheses.names, EFFECT_COLUMNS, singly),
        _table(features, list(terms), TEST_COLUMNS, jointly),
        notes,
    )


def _with_kin(inseparable: np.ndarray, hypotheses: Hypotheses) -> np.ndarray:
    """A covariate that acts through the factors at one level, as a subtype does, does so at all."""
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
        return _empty_table(tuple(headings)).copy()
    table = {
        "feature": features.take(np.tile(np.arange(len(features)), len(names))).array,
        "covariate": pd.Index(names).repeat(len(features)).array,
    }
    values = (each.flatten() for each in columns)
    return pd.DataFrame(table | dict(zip(headings, values, strict=True)), copy=False)


@cache
def _empty_table(headings: tuple[str, ...]) -> pd.DataFrame:
    labels = dict.fromkeys(("feature", "covariate"), np.empty(0, object))
    return pd.DataFrame(labels | dict.fromkeys(headings, np.empty(0)))


def _subject_notes(given: Observations, found: Estimates, names: list[str]) -> list[str]:
    if given.subjects is None:
        return []
    if given.by_subject is None:
        return ["No subject has more than one sample, so the samples are tested as independent."]
    between = np.median(found.parts[1] / found.unscaled, axis=1) > 0.01
    if found.freedom[1].any() or not between.any():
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

"""A FactorRegression's results in plain sentences, for the report and the terminal."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from factorloom.errors import name_some
from factorloom.io.studies.ids import MOST_LISTED
from factorloom.labels import label_text
from factorloom.report.study_plots import FDR
from factorloom.report.style import count
from factorloom.studies.estimator import FactorRegression
from factorloom.studies.validation import BASELINE, Validation

# A label as `repr` quotes it. An apostrophe follows a letter, and a setting's value follows `=`.
_LABEL = r"""(?<![\w=])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)"""
# Labels as `name_some` lists them.
_LIST = re.compile(rf"({_LABEL}(?:, {_LABEL})*)(?: and (\d[\d,]*) more)?")
# Samples this many nats a feature less likely than the model's own are on another scale.
_FAR = 5


def what_was_read(X: pd.DataFrame, n_studies: int) -> str:
    names = list(X.columns)
    listed = name_some(names[:MOST_LISTED], MOST_LISTED)
    if len(names) > MOST_LISTED:
        listed = f"{name_some(names[:6], 6)}, ..., {name_some(names[-3:])}"
    missing = np.isnan(X.to_numpy(float)).mean()
    return (
        f"Read {count(len(X), 'sample')} in {count(n_studies, 'study', 'studies')}, with "
        f"{count(len(names), 'feature')}: {listed}."
        + (f" {100 * missing:.2g}% of the values are missing." if missing else "")
    )


def findings(model: FactorRegression, validation: Validation | None = None) -> list[str]:
    shares = model.variance_explained_.mul(model.study_sizes_, axis=0).sum()
    shares /= shares.sum()
    several = len(model.studies_) > 1
    lines = [f"No factor {'is shared by the studies' if several else 'was found'}."]
    if model.n_factors_:
        by_all = (model.strengths_ > 0).all().sum()
        whom = (
            "shared by all studies"
            if by_all == model.n_factors_
            else f"of which all studies share {by_all}"
        )
        lines = [
            f"{count(model.n_factors_, 'factor')}{f', {whom},' * several} "
            f"explain{'s' * (model.n_factors_ == 1)} {shares['shared']:.0%} of the variance"
            f"{' within them' * several}.",
            *_replication(model),
        ]
    if own := {study: number for study, number in model.n_specific_.items() if number}:
        listed = ", ".join(f"{number} in {str(study)!r}" for study, number in list(own.items())[:6])
        lines.append(
            f"Factors of a single study ({listed}{', ...' * (len(own) > 6)}) explain "
            f"{shares['specific']:.0%}."
        )
    elif several:
        lines.append("No study has factors of its own.")
    if len(views := model.view_variance_explained_) > 1:
        listed = ", ".join(
            f"{x:.0%} of {name!r}" for name, x in views[["shared", "specific"]].sum(axis=1).items()
        )
        lines.append(f"By assay, the factors explain {listed}.")
    if not model.coef_.empty:
        effects = model.covariate_effects_
        found = (effects["q_value"] < FDR).groupby(effects["covariate"], sort=False).sum()
        listed = ", ".join(f"{n:,} with {name!r}" for name, n in found.nlargest(6).items())
        lines.append(
            f"The covariates explain {shares['covariates']:.0%}. Features that change, at a false "
            f"discovery rate of {FDR:.0%}: {listed}{', among others' * (len(found) > 6)}."
        )
    return lines + ([] if validation is None else _validated(validation))


def _replication(model: FactorRegression) -> list[str]:
    factors = model.factors_[: model.n_factors_]
    if factors["replication"].isna().any():
        return []
    halves = (
        "different studies" if factors["between_studies"].all() else "two halves of the samples"
    )
    if not (number := int(factors["replicates"].sum())):
        return [f"None of them replicates in {halves}, so read none by itself."]
    if number == len(factors):
        return [f"{'It replicates' if number == 1 else 'All replicate'} in {halves}."]
    return [
        f"The first{f' {number} replicate' if number > 1 else ' replicates'} in {halves}, with "
        f"{factors['variance'][:number].sum():.0%} of the variance. The others may be chance."
    ]


def _validated(validation: Validation) -> list[str]:
    priors, prior = validation.priors, validation.model.prior
    gain, error = priors.loc[prior, ["gain", "gain_se"]]
    lines = [
        f"On held-out samples the factors change the log-likelihood by {gain:+,.1f} a sample "
        f"(standard error {error:,.1f})."
    ]
    if len(priors) > 2:
        (first, best), (second, next_best) = priors["gain"].nlargest(2).items()
        lines[0] += f" The best model, {first!r}, leads {second!r} by {best - next_best:,.1f}."
    for outcome in validation.held_out:
        rows = validation.prediction[validation.prediction["outcome"] == outcome].set_index("model")
        own = rows.loc[prior]
        verdict = "no clear gain"
        if abs(own["gain"]) > 2 * own["gain_se"] + 1e-9:
            verdict = "a gain" if own["gain"] > 0 else "a loss"
        lines.append(
            f"For {outcome!r}, held-out {own['metric']} is {own['value']:.3f} with the factors and "
            f"{rows.loc[BASELINE, 'value']:.3f} without: {verdict} ({own['gain']:+.3f}, standard "
            f"error {own['gain_se']:.3f})."
        )
    return lines


def how_it_was_fitted(model: FactorRegression) -> str:
    method = {
        "variational": f"variational inference with the {model.prior} prior",
        "map": f"the posterior mode under the {model.prior} prior",
        "ml": "maximum likelihood",
    }[model.inference]
    outcome = "converged" if model.converged_ else "had not converged"
    return f"The fit, by {method}, {outcome} after {count(model.n_iter_, 'EM step')}."


def misfit(model: FactorRegression, X: pd.DataFrame, likelihoods: pd.DataFrame) -> list[str]:
    """Notice samples of a known study that are nowhere near it, as with the wrong units."""
    fitted, study = set(map(label_text, model.studies_)), likelihoods["study"]
    known = study.isin([label for label in study.unique() if label_text(label) in fitted])
    usual = model.log_likelihood_ / model.study_sizes_.sum() / len(model.loadings_)
    each = likelihoods["log_likelihood"] / X.filter(model.loadings_.index.map(str)).notna().sum(
        axis=1
    )
    if not known.any() or each[known].median() > usual - _FAR:
        return []
    return [
        "These samples are far from those that the model was fitted to. Check their units, their "
        "study, and whether they need --log or --no-log."
    ]


def strays(X: pd.DataFrame, corrected: pd.DataFrame) -> list[str]:
    rows, columns = np.nonzero(corrected.isna().to_numpy() & X.notna().to_numpy())
    some = zip(X.columns[columns[:5]], X.index[rows[:5]], strict=True)
    named = "; ".join(f"{str(feature)!r} in {str(sample)!r}" for feature, sample in some)
    return [f"{len(rows):,} stray value(s) were taken as missing, such as {named}."] * bool(named)


def without_strangers(sentences: Iterable[str], known: Iterable[object]) -> list[str]:
    """Put a number in the place of each list of quoted labels, unless all of them are `known`.

    A page may be passed on, and must not name people who were never fitted.
    """
    allowed = {repr(str(label)) for label in known}

    def counted(match: re.Match[str]) -> str:
        labels = re.findall(_LABEL, match[1])
        if allowed.issuperset(labels):
            return match[0]
        return f"{len(labels) + int((match[2] or '0').replace(',', '')):,} (not named here)"

    return [_LIST.sub(counted, sentence) for sentence in sentences]

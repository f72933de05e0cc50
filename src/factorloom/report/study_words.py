"""A FactorRegression's results in plain sentences, for the report and the terminal."""

import numpy as np
import pandas as pd

from factorloom.errors import name_some
from factorloom.io.studies.ids import MOST_LISTED
from factorloom.report.study_plots import FDR
from factorloom.report.style import count
from factorloom.studies.estimator import FactorRegression
from factorloom.studies.validation import BASELINE, Validation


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


def outlier_table(model: FactorRegression) -> pd.DataFrame:
    """A row for each sample, value and feature that did not shape the fit."""
    rows = [("sample", name, "", why) for name, why in model.dropped_samples_.items()]
    rows += [
        ("value", sample, feature, f"{value:.6g} is far from all others")
        for sample, feature, value in model.stray_values_.itertuples(index=False)
    ]
    rows += [
        ("feature", "", name, f"it duplicates {x}") for name, x in model.duplicate_features_.items()
    ]
    return pd.DataFrame(rows, columns=["kind", "sample", "feature", "reason"]).set_index("kind")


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
    return f"The fit, by {method}, {outcome} after {count(model.n_iter_, 'pass', 'passes')}."

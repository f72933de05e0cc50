"""Cross-validation: which prior fits held-out samples best, and do the factors predict outcomes?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from factorloom.errors import InputError
from factorloom.studies import outcomes as outcome_tools
from factorloom.studies.design import covariate_table
from factorloom.studies.estimator import LARGE_TABLE, FactorRegression
from factorloom.studies.folds import Cohort, assign_folds, cross_validate, gather, split_folds
from factorloom.studies.outcomes import Outcome
from factorloom.threads import count_threads

BASELINE = "covariates only"
PRIORS = ("flat", "normal", "nonlocal")
_JACKKNIFE_GROUPS = 20
# Seconds of fitting beyond which it pays to start processes, each of which imports anew.
_WORTH_PROCESSES = 15


@dataclass
class Validation:
    """What `validate_studies` found. A model is a prior's name, or "covariates only".

    Attributes
    ----------
    priors
        A row for each model: its factors and non-zero loadings on all samples, the mean
        log-likelihood of a held-out sample, and its gain over the baseline with a standard error.
    prediction
        A row for each outcome and model: held-out concordance, AUC or R2 within studies, and its
        gain over the baseline, with standard errors.
    associations
        Each factor's and covariate's effect on each outcome, under `model`, from all samples.
    held_out
        Each sample's held-out linear predictor of each outcome under `model`, a mean of repeats.
    survival
        Each sample's time, event and third of held-out risk within its study, or None.
    model
        The fit to all samples.
    notes
        How the folds were made and the outcomes coded, and what was left out.
    """

    priors: pd.DataFrame
    prediction: pd.DataFrame
    associations: pd.DataFrame
    held_out: pd.DataFrame
    survival: pd.DataFrame | None
    model: FactorRegression
    notes: list[str]


def validate_studies(
    X: Any,
    *,
    study: Any = None,
    covariates: Any = None,
    subject: Any = None,
    outcome: Any = None,
    time: Any = None,
    event: Any = None,
    model: FactorRegression | None = None,
    priors: Sequence[str] = PRIORS,
    folds: Any = 5,
    repeats: int = 2,
    n_jobs: int | None = None,
    random_state: int | None = 0,
) -> Validation:
    """Compare priors on held-out samples, and relate the shared factors to outcomes.

    The factors, their number, the scaling and the outcome model are all learned from the training
    fold alone. Each result stands beside that of a model with the covariates and no factors.

    Parameters
    ----------
    X, study, covariates, subject
        As for `FactorRegression.fit`. Random folds keep each subject's samples together.
    outcome
        One or more columns, each continuous or binary. Missing values are allowed.
    time, event
        Survival times, and whether each ended in the event (1) or was censored (0).
    model
        The settings to use; by default `FactorRegression()`. It is not changed.
    priors
        The priors to compare. The model's own is always among them.
    folds
        The number of random folds, each balanced by study; "study", to leave one study out at a
        time; or a fold label for each sample.
    repeats
        How often random folds are drawn.
    n_jobs
        The most processes to share the folds, where fits are slow. By default, one for each CPU.
    """
    samples = gather(X, study, covariates, subject)
    outcomes = _outcomes(samples, outcome, time, event)
    template = FactorRegression(random_state=random_state) if model is None else model
    priors = [priors] if isinstance(priors, str) else priors
    # Maximum likelihood has no prior to vary.
    compared = [*(() if template.inference == "ml" else priors), template.prior]
    candidates = {BASELINE: clone(template).set_params(n_factors=0, n_specific=0)}
    candidates |= {prior: clone(template).set_params(prior=prior) for prior in compared}
    rng = np.random.default_rng(random_state)
    assignments, scheme = assign_folds(samples, outcomes, folds, repeats, rng)
    began = perf_counter()
    everything = samples.take(slice(None)) | {"subject": samples.subjects}
    fits = {name: clone(c).fit(**everything) for name, c in candidates.items()}
    # An outlier's likelihood would outweigh all the others'.
    usable = ~samples.X.index.isin(fits[template.prior].dropped_samples_.index)
    splits = [
        (r, *split)
        for r, fold in enumerate(assignments)
        for split in split_folds(samples, fold, usable)
    ]
    is_slow = (perf_counter() - began) * len(splits) > _WORTH_PROCESSES
    # A large table's fit has threads already, and each process would hold copies of it.
    n_processes = count_threads(n_jobs) if is_slow and samples.X.size <= LARGE_TABLE else 1
    notes = [scheme] + [
        f"{o.name!r}, known for {o.known.sum():,} samples, is modelled as {o.description}."
        for o in outcomes
    ]
    results = cross_validate(samples, outcomes, candidates, splits, n_processes, notes)
    groups = rng.permutation(len(samples.X)) % _JACKKNIFE_GROUPS
    rows = [
        row
        for at, one in enumerate(outcomes, 1)
        for row in _prediction_rows(one, {k: v[at] for k, v in results.items()}, samples, groups)
    ]
    chosen = fits[template.prior]
    held_out = pd.DataFrame(
        {o.name: _mean_of_repeats(results[template.prior][at]) for at, o in enumerate(outcomes, 1)},
        index=samples.X.index,
    )
    encoded = pd.DataFrame(samples.encoded, chosen.scores_.index, samples.design.columns)
    effects = [outcome_tools.associate(o, chosen.scores_, encoded, samples.codes) for o in outcomes]
    return Validation(
        _table_of_priors(fits, {name: _mean_of_repeats(v[0]) for name, v in results.items()}),
        pd.DataFrame(rows),
        pd.concat(effects, ignore_index=True) if effects else pd.DataFrame(),
        held_out,
        None if time is None else _risk_groups(outcomes[0], held_out.iloc[:, 0], samples),
        chosen,
        notes,
    )


def _outcomes(samples: Cohort, outcome: Any, time: Any, event: Any) -> list[Outcome]:
    def columns(values: Any, name: str) -> list[pd.Series]:
        unnamed = np.ndim(values) == 1 and getattr(values, "name", None) is None
        if isinstance(values, str):
            raise InputError(f"{name} takes the values, such as sheet[{values!r}].")
        table = covariate_table(values, samples.X.index, by_label=samples.labelled)
        table = table.set_axis([name], axis=1) if unnamed else table
        for label in table.columns:
            if label in samples.covariates or label in samples.X:
                role = "a covariate" if label in samples.covariates else "a feature"
                raise InputError(
                    f"The outcome {label!r} is also {role}, so it would predict itself."
                )
        return [column for _, column in table.items()]

    if (time is None) != (event is None):
        raise InputError("Survival needs both a time and an event column (--time and --event).")
    found = [outcome_tools.measurement(column) for column in columns(outcome, "outcome")]
    if time is not None:
        found.insert(
            0, outcome_tools.survival(columns(time, "time")[0], columns(event, "event")[0])
        )
    return found


def _mean_of_repeats(values: np.ndarray) -> np.ndarray:
    return pd.DataFrame(values).mean().to_numpy()


def _table_of_priors(
    fits: Mapping[str, FactorRegression], held_out: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    scores = pd.DataFrame(held_out)
    gains = scores.sub(scores[BASELINE], axis=0)
    table = pd.DataFrame(
        {
            "factors": {name: fit.n_factors_ for name, fit in fits.items()},
            "specific_factors": {name: sum(fit.n_specific_.values()) for name, fit in fits.items()},
            "nonzero_loadings": {name: fit.n_nonzero_loadings_ for name, fit in fits.items()},
            "held_out_log_likelihood": scores.mean(),
            "gain": gains.mean(),
            "gain_se": gains.sem(),
        }
    )
    return table.loc[list(fits)].rename_axis("model")


def _prediction_rows(
    outcome: Outcome, predicted: Mapping[str, np.ndarray], samples: Cohort, groups: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Standard errors come from a jackknife over groups of samples, with the predictions fixed."""

    def qualities(repeats: np.ndarray) -> np.ndarray:
        subsets = [groups != group for group in range(-1, groups.max() + 1)]  # all come first
        scored = [
            [outcome_tools.quality(outcome, r, samples.codes, s) for s in subsets] for r in repeats
        ]
        return _mean_of_repeats(np.array(scored))

    def standard_error(values: np.ndarray) -> float:
        return values[1:].std() * np.sqrt(len(values) - 2)

    found = {name: qualities(repeats) for name, repeats in predicted.items()}
    for name, values in found.items():
        yield {
            "outcome": outcome.name,
            "model": name,
            "metric": outcome_tools.METRICS[outcome.kind],
            "value": values[0],
            "se": standard_error(values),
            "gain": values[0] - found[BASELINE][0],
            "gain_se": standard_error(values - found[BASELINE]),
        }


def _risk_groups(outcome: Outcome, risk: pd.Series, samples: Cohort) -> pd.DataFrame:
    by_study = risk.where(outcome.known).groupby(samples.codes)
    place = (by_study.rank() - 0.5) / by_study.transform("count")
    group = pd.cut(place, [0, 1 / 3, 2 / 3, 1], labels=["low", "middle", "high"])
    table = {"study": samples.study, "time": outcome.value, "event": outcome.event > 0}
    return pd.DataFrame({**table, "risk": risk, "risk_group": group}).dropna()

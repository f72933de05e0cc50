"""Cross-validation: which prior fits held-out samples best, and do the factors predict outcomes?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from time import perf_counter

import numpy as np
import pandas as pd
from sklearn.base import clone

from factorloom.errors import InputError
from factorloom.parallel import count_threads, limit_blas, process_map
from factorloom.progress import progress_bar
from factorloom.studies import outcomes as outcome_tools
from factorloom.studies.design import (
    Design,
    Labels,
    Table,
    covariate_table,
    distinct_labels,
    study_labels,
    subject_codes,
)
from factorloom.studies.estimator import LARGE_TABLE, FactorRegression
from factorloom.studies.outcomes import Outcome
from factorloom.studies.samples import Samples

BASELINE = "covariates only"
PRIORS = ("flat", "normal", "nonlocal")
# A jackknife over 20 groups gives a standard error to about 1 / sqrt(2 * 19), or 16%.
_JACKKNIFE_GROUPS = 20
# Seconds of fitting beyond which processes are started. Each first spends a few on its imports.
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
    X: Table,
    *,
    study: Labels | None = None,
    covariates: Table | None = None,
    subject: Labels | None = None,
    outcome: Table | None = None,
    time: Table | None = None,
    event: Table | None = None,
    model: FactorRegression | None = None,
    priors: Sequence[str] = PRIORS,
    folds: int | str | Labels = 5,
    repeats: int = 2,
    n_jobs: int | None = None,
    random_state: int | np.random.RandomState | None = 0,
) -> Validation:
    """Compare priors on held-out samples, and relate the shared factors to outcomes.

    The factors, their number, the scaling and the outcome model are all learned from the training
    fold alone. Each result stands beside that of a model with the covariates and no factors.

    Parameters
    ----------
    X, study, covariates, subject
        As for `FactorRegression.fit`. Random folds keep each subject's samples together.
    outcome : Series, DataFrame or array, samples x outcomes, optional
        Each continuous or binary. Missing values are allowed.
    time, event : a value for each sample, optional
        Survival times, and whether each ended in the event (1) or was censored (0).
    model : FactorRegression, optional
        The settings to use; by default `FactorRegression()`. It is not changed.
    priors : list of str
        The priors to compare. The model's own is always among them.
    folds : int, "study" or a label for each sample
        The number of random folds, each balanced by study; "study", to leave one study out at a
        time; or the folds themselves.
    repeats : int
        How often random folds are drawn.
    n_jobs : int, optional
        The most processes to share the folds, where fits are slow. By default, one for each CPU.
    random_state : int, RandomState or None
        Seeds the folds, and the default model.

    Returns
    -------
    Validation
        With `priors` (a row for each model), `prediction` (for each outcome and model),
        `associations`, `held_out` (samples x outcomes), `survival`, `model` and `notes`.

    Examples
    --------
    >>> import factorloom as fl
    >>> data = fl.simulate_studies((40, 40), 30, n_factors=2, n_covariates=0)
    >>> size = data.scores["factor_1"].rename("size")
    >>> found = fl.validate_studies(
    ...     data.X, study=data.study, outcome=size, priors=["nonlocal"], folds=3, repeats=1
    ... )
    >>> found.priors["held_out_log_likelihood"].idxmax()
    'nonlocal'
    >>> found.held_out.shape
    (80, 1)
    """
    samples = read_cohort(X, study, covariates, subject)
    outcomes = _outcomes(samples, outcome, time, event)
    template = FactorRegression(random_state=random_state) if model is None else model
    priors = [priors] if isinstance(priors, str) else priors
    # Maximum likelihood has no prior to vary.
    compared = [*(() if template.inference == "ml" else priors), template.prior]
    candidates = {BASELINE: clone(template).set_params(n_factors=0, n_specific=0)}
    candidates |= {prior: clone(template).set_params(prior=prior) for prior in compared}
    rng = np.random.default_rng(random_state)
    assignments, scheme = _assign_folds(samples, outcomes, folds, repeats, rng)

    began = perf_counter()
    chosen = clone(template).fit(**samples.take(slice(None)), subject=samples.subjects)
    others = {name: c for name, c in candidates.items() if name != template.prior}
    fits = _fit_without_tests(others, samples, slice(None)) | {template.prior: chosen}
    fits = {name: fits[name] for name in candidates}
    # An outlier's likelihood would outweigh all the others'.
    usable = ~samples.X.index.isin(chosen.dropped_samples_.index)
    splits = [
        (r, *split)
        for r, fold in enumerate(assignments)
        for split in _split_folds(samples, fold, usable)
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


@dataclass(frozen=True)
class Cohort:
    """The samples to validate on, with their covariates encoded and their studies numbered."""

    X: pd.DataFrame
    study: pd.Series
    covariates: pd.DataFrame
    design: Design
    encoded: np.ndarray
    codes: np.ndarray
    labelled: bool
    subjects: np.ndarray | None

    def take(self, rows: np.ndarray | slice) -> dict[str, pd.DataFrame | pd.Series]:
        """Some samples, as the arguments of a model's methods."""
        return {name: getattr(self, name).iloc[rows] for name in ("X", "study", "covariates")}


def read_cohort(
    X: Table, study: Labels | None, covariates: Table | None, subject: Labels | None
) -> Cohort:
    table = pd.DataFrame(X)
    labelled = isinstance(X, pd.DataFrame)
    labels = study_labels(study, table.index, by_label=labelled)
    facts = covariate_table(covariates, table.index, by_label=labelled)
    design = Design.learn(facts)
    codes = distinct_labels(labels)[0]
    subjects = subject_codes(subject, table.index, by_label=labelled)
    return Cohort(table, labels, facts, design, design.encode(facts), codes, labelled, subjects)


def _assign_folds(
    samples: Cohort,
    outcomes: list[Outcome],
    folds: int | str | Labels,
    repeats: int,
    rng: np.random.Generator,
) -> tuple[list[np.ndarray], str]:
    """Each sample's fold in each repeat, and a sentence that says how they were made."""
    subjects = np.arange(len(samples.X)) if samples.subjects is None else samples.subjects
    firsts = np.unique(subjects, return_index=True)[1]
    n_samples, what = len(firsts), "samples" if samples.subjects is None else "subjects"
    if isinstance(folds, str) and folds == "study":
        if samples.codes.max() == 0:
            raise InputError("Leaving one study out needs at least two studies.")
        return [samples.codes], (
            "Each study was left out in turn. Its means and noise variances were then estimated "
            "from its own features, with the loadings fixed; its outcomes were never seen."
        )
    if not np.isscalar(folds):
        codes, labels = distinct_labels(
            study_labels(folds, samples.X.index, by_label=samples.labelled)
        )
        if len(labels) < 2:
            raise InputError("The fold labels must have at least two different values.")
        return [codes], f"The {len(labels)} given folds were each held out in turn."
    if not isinstance(folds, Integral) or not 2 <= int(folds) <= n_samples or repeats < 1:
        raise InputError(
            f"folds must be 'study' or a number from 2 to the {n_samples:,} {what}, and repeats "
            f"at least 1, not {folds!r} and {repeats!r}."
        )
    # Dealing out samples sorted by study and event balances the folds, however small a study is.
    keys = [*(outcome.event[firsts] for outcome in outcomes[:1]), samples.codes[firsts]]
    orders = (np.lexsort([rng.random(n_samples), *keys]) for _ in range(repeats))
    times = {1: "once", 2: "twice"}.get(repeats, f"{repeats} times")
    scheme = f"{folds} random folds, balanced by study, were drawn {times}."
    if samples.subjects is not None:
        scheme += " Each subject's samples stayed together."
    return [np.argsort(order)[subjects] % int(folds) for order in orders], scheme


def _split_folds(
    samples: Cohort, folds: np.ndarray, usable: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each fold's training and test rows.

    A test row is left out if the training rows lack its level of a covariate. So is one of an
    unseen study, unless the whole fold is of unseen studies.
    """
    labels = [name for name, levels in samples.design.levels.items() if levels]
    for fold in np.unique(folds):
        train, test = usable & (folds != fold), usable & (folds == fold)
        for _, column in samples.covariates[labels].items():
            test &= column.isin(column[train]).to_numpy()
        in_known_study = np.isin(samples.codes, samples.codes[train])
        if in_known_study[test].any():
            test &= in_known_study
        yield np.flatnonzero(train), np.flatnonzero(test)


def cross_validate(
    samples: Cohort,
    outcomes: list[Outcome],
    candidates: Mapping[str, FactorRegression],
    splits: list[tuple[int, np.ndarray, np.ndarray]],
    n_processes: int,
    notes: list[str],
) -> dict[str, np.ndarray]:
    """For each model: (log-likelihood, then each outcome's predictor) x repeats x samples.

    A split is a repeat's number, the training rows and the test rows.
    """
    repeats, trains, tests = zip(*splits, strict=True)
    shape = 1 + len(outcomes), max(repeats) + 1, len(samples.X)
    results = {name: np.full(shape, np.nan) for name in candidates}
    refusals, unconverged = [], 0
    # Fits are many small steps, so threads would only wait for Python's lock.
    with (
        process_map(min(n_processes, len(splits))) as mapper,
        progress_bar("Cross-validating", len(splits)) as advance,
    ):
        folds = mapper(partial(_fit_fold, samples, outcomes, candidates), trains, tests)
        for repeat, test, fold in zip(repeats, tests, folds, strict=True):
            advance(1)
            if isinstance(fold, InputError):
                refusals.append(str(fold))
                continue
            for name, (values, converged) in fold.items():
                results[name][:, repeat, test] = values
                unconverged += not converged
    if len(refusals) == len(splits):
        raise InputError(f"No fold could be fitted and scored. {refusals[0]}")
    if refusals:
        notes.append(f"{len(refusals)} of {len(splits)} folds could not be used. {refusals[0]}")
    if never := np.isnan(next(iter(results.values()))[0]).all(axis=0).sum():
        notes.append(
            f"{never:,} samples were never scored: they are outliers, their fold could not be "
            "used, or the training samples lacked their study or their level of a covariate."
        )
    if unconverged:
        notes.append(f"{unconverged} of the folds' fits stopped before they converged.")
    return results


def _fit_fold(
    samples: Cohort,
    outcomes: list[Outcome],
    candidates: Mapping[str, FactorRegression],
    train: np.ndarray,
    test: np.ndarray,
) -> dict[str, tuple[np.ndarray, bool]] | InputError:
    """Each model's held-out values, and whether it converged.

    If one refuses the fold, all lose it, so that all are judged on the same samples.
    """
    try:
        fits = _fit_without_tests(candidates, samples, train)
        with limit_blas():
            return {
                name: (_held_out(fit, samples, outcomes, train, test), fit.converged_)
                for name, fit in fits.items()
            }
    except InputError as error:
        return error


def _fit_without_tests(
    candidates: Mapping[str, FactorRegression], samples: Cohort, rows: np.ndarray | slice
) -> dict[str, FactorRegression]:
    """A fit of each model that only has to score samples."""
    training = Samples.read(**samples.take(rows), least=3)
    return {name: clone(c)._fit(training, None, tests=False) for name, c in candidates.items()}


def _held_out(
    fit: FactorRegression,
    samples: Cohort,
    outcomes: list[Outcome],
    train: np.ndarray,
    test: np.ndarray,
) -> np.ndarray:
    new = samples.take(test)
    values = [np.asarray(fit._score_plausible(**new))]
    if outcomes:
        scores = np.zeros((len(samples.X), fit.n_factors_))
        scores[train], scores[test] = fit.scores_, fit.transform(**new)
        known = scores, samples.encoded, samples.codes, train, test
        values += [outcome_tools.predict(outcome, *known) for outcome in outcomes]
    return np.array(values)


def _outcomes(
    samples: Cohort, outcome: Table | None, time: Table | None, event: Table | None
) -> list[Outcome]:
    def columns(values: Table | None, name: str) -> list[pd.Series]:
        if values is None:
            return []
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
) -> Iterator[dict[str, str | float]]:
    """Standard errors come from a jackknife over groups of samples, with the predictions fixed."""

    def qualities(repeats: np.ndarray) -> np.ndarray:
        subsets = [groups != group for group in range(-1, groups.max() + 1)]  # all come first
        scored = [
            [outcome_tools.quality(outcome, r, samples.codes, s) for s in subsets] for r in repeats
        ]
        return _mean_of_repeats(np.array(scored))

    def standard_error(values: np.ndarray) -> float:
        # For g groups, sqrt(g - 1) times the deviation of the g values that each leave one out.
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

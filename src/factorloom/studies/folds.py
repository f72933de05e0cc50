"""Dealing samples into folds, and fitting and scoring each fold."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from factorloom.blas import limit_blas
from factorloom.errors import InputError
from factorloom.processes import process_map
from factorloom.progress import progress_bar
from factorloom.studies import outcomes as outcome_tools
from factorloom.studies.design import (
    Design,
    covariate_table,
    distinct_labels,
    study_labels,
    subject_codes,
)
from factorloom.studies.estimator import FactorRegression
from factorloom.studies.outcomes import Outcome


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

    def take(self, rows: np.ndarray | slice) -> dict[str, Any]:
        return {name: getattr(self, name).iloc[rows] for name in ("X", "study", "covariates")}


def gather(X: Any, study: Any, covariates: Any, subject: Any) -> Cohort:
    table = pd.DataFrame(X)
    labelled = isinstance(X, pd.DataFrame)
    labels = study_labels(study, table.index, by_label=labelled)
    facts = covariate_table(covariates, table.index, by_label=labelled)
    design = Design.learn(facts)
    codes = distinct_labels(labels)[0]
    subjects = subject_codes(subject, table.index, by_label=labelled)
    return Cohort(table, labels, facts, design, design.encode(facts), codes, labelled, subjects)


def assign_folds(
    samples: Cohort, outcomes: list[Outcome], folds: Any, repeats: int, rng: np.random.Generator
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
    scheme += " Each subject's samples stayed together." * (samples.subjects is not None)
    return [np.argsort(order)[subjects] % int(folds) for order in orders], scheme


def split_folds(
    samples: Cohort, folds: np.ndarray, usable: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Training and test rows. A test row's levels must be known, and so must a lone row's study."""
    labels = [name for name, levels in samples.design.levels.items() if levels]
    for fold in np.unique(folds):
        train, test = usable & (folds != fold), usable & (folds == fold)
        for _, column in samples.covariates[labels].items():
            test &= column.isin(column[train]).to_numpy()
        answerable = np.isin(samples.codes, samples.codes[train])
        if answerable[test].any():
            test &= answerable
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
        # The fit to all samples has given the warnings about the table.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            fits = {name: clone(c).fit(**samples.take(train)) for name, c in candidates.items()}
        with limit_blas():
            return {
                name: (_held_out(fit, samples, outcomes, train, test), fit.converged_)
                for name, fit in fits.items()
            }
    except InputError as error:
        return error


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

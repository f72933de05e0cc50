"""FactorRegression's speed against scikit-learn's FactorAnalysis, and its time and memory at scale.

python benchmarks/studies_speed.py [ratios] [shapes] [real] [wide] [tall] [many] [widest] [levels]
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from measure import best_time, public_data, time_and_memory
from sklearn.decomposition import FactorAnalysis

from factorloom import FactorRegression
from factorloom.studies.simulate import simulate_studies

MOST_RATIO = 5
# Samples in each study, features, shared factors, each study's own, and covariates.
SHAPES = [
    ([60, 60], 2_000, 5, 0, 1),
    ([100] * 3, 200, 4, 1, 2),
    ([300], 600, 8, 0, 0),
    ([250] * 2, 1_500, 15, 2, 3),
    ([1_000] * 3, 100, 6, 1, 2),
]
# The study, the covariates, and the number of features, which are the last columns.
REAL = {
    "bladder": ("batch", ["tumour"], 1_114),
    "ovarian_survival_4studies": ("study", ["debulk"], 128),
    "ovarian_survival_3studies": ("study", [], 1_720),
}
# Each case is a tenth of its size, then its size: samples in each study, and features.
CASES = {
    "wide": [([250] * 4, 2_000), ([250] * 4, 20_000)],
    "tall": [([5_000] * 4, 50), ([50_000] * 4, 50)],
    "many": [([30] * 30, 200), ([30] * 300, 200)],
    "widest": [([25] * 2, 45_000), ([25] * 2, 450_000)],
}


def read(name):
    return pd.read_csv(public_data() / "studies" / f"{name}.csv.gz", index_col=0)


def ratio(name, X, study, covariates, rank):
    """A default fit, ranks unknown, against FactorAnalysis told the rank, in alternate runs."""
    fits = (
        partial(FactorRegression().fit, X, study=study, covariates=covariates),
        partial(FactorAnalysis(rank).fit, X.to_numpy()),
    )
    ours, theirs = np.min([[best_time(fit, 3) for fit in fits] for _ in range(3)], axis=0)
    print(f"{name}: {ours:.3f} s, FactorAnalysis {theirs:.3f} s, ratio {ours / theirs:.2f}")
    return ours / theirs


def ratios():
    found = []
    for name, leading, rank in (("sim_bfr", 2, 10), ("sim_msfa", 1, 14)):
        table = read(name)
        X, study, covariates = table.iloc[:, leading:], table.iloc[:, 0], table.iloc[:, 1:leading]
        found.append(ratio(name, X, study, covariates, rank))
    return max(found) <= MOST_RATIO


def shapes():
    found = []
    for sizes, n_features, shared, specific, n_covariates in SHAPES:
        data = simulate_studies(sizes, n_features, shared, specific, n_covariates)
        name = f"{len(sizes)} x {sizes[0]:,} samples, {n_features:,} features"
        found.append(
            ratio(name, data.X, data.study, data.covariates, shared + specific * len(sizes))
        )
    return max(found) <= MOST_RATIO


def real():
    """Expression tables, whose rank no peer could be told."""
    converged = True
    for name, (study, covariates, n_features) in REAL.items():
        table, model = read(name), FactorRegression()
        X = table.iloc[:, -n_features:]
        fit = partial(model.fit, X, study=table[study], covariates=table[covariates])
        seconds = best_time(fit, 1)
        ranks = f"{model.n_factors_} + {sum(model.n_specific_.values())} factors"
        print(f"{name}, {X.shape}: {seconds:.1f} s, {model.n_iter_} EM steps, {ranks}")
        converged &= model.converged_
    return converged


def fit_once(sizes, n_features, missing):
    data = simulate_studies(sizes, n_features, n_factors=5, n_specific=1, missing=missing)
    model = FactorRegression()
    fit = partial(model.fit, data.X, study=data.study, covariates=data.covariates)
    seconds, megabytes = time_and_memory(fit)
    table = data.X.size * 8 / 1e6
    right = model.n_factors_ == 5 and set(model.n_specific_.values()) == {1}
    print(
        f"{sum(sizes):,} x {n_features:,}, {len(sizes)} studies, {missing:.0%} missing: "
        f"{seconds:.2f} s, {model.n_iter_} EM steps, {megabytes:.0f} MB beyond a table of "
        f"{table:.0f} MB, ranks {'right' if right else 'WRONG'}",
        flush=True,
    )
    return right and table + megabytes <= 4 * table + 300


def levels():
    """A covariate of 20 levels, and of ten times as many."""
    for missing, count in product((0, 0.1), (20, 200)):
        data = simulate_studies([500] * 2, 2_000, n_covariates=0, missing=missing)
        labels = (np.arange(len(data.X)) % count).astype(str)
        fit = partial(FactorRegression().fit, data.X, study=data.study, covariates=labels)
        seconds, megabytes = time_and_memory(fit)
        print(f"{count} levels, {missing:.0%} missing: {seconds:.2f} s, {megabytes:.0f} MB")
    return True


def scale(case):
    """Each fit has a process of its own, so that none inherits memory that another freed."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        runs = [pool.submit(fit_once, *shape, gaps) for gaps in (0, 0.1) for shape in CASES[case]]
        return all(run.result() for run in runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"ratios": ratios, "shapes": shapes, "real": real, "levels": levels}
    parts |= {case: partial(scale, case) for case in CASES}
    parser.add_argument("parts", nargs="*", default=list(parts))
    results = [parts[part]() for part in parser.parse_args().parts]
    sys.exit(not all(results))

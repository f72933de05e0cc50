"""FactorRegression's accuracy, over many fresh simulations and on the public tables.

python benchmarks/studies_accuracy.py [--seeds N] [simulated] [public] [moves]
"""

import argparse
import sys
from collections import Counter
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from measure import public_data
from sklearn.decomposition import FactorAnalysis
from studies_omics import read, subsets_are_right

from factorloom import FactorRegression
from factorloom.studies.engine.search import RankSearch
from factorloom.studies.simulate import covariance_error, simulate_studies

WEAK = {"loading_range": (0.25, 0.35)}
# Changes to the simulator's defaults: 3 studies of 100, 200 features, 4 shared factors and 1 each.
SHAPES = {
    "pure noise": {"n_factors": 0, "n_specific": 0},
    "loadings near 0.3": {**WEAK, "n_features": 300, "noise_range": (0.5, 1)},
    "near 0.3, more noise": {**WEAK, "n_samples": (150, 150),
                             "n_specific": 2, "noise_range": (0.8, 1.2)},
    "nothing shared": {"n_factors": 0, "n_specific": 2},
    "unequal": {"n_samples": (400, 40, 120, 25), "n_specific": (3, 0, 1, 2), "unit_spread": 3},
    "dense loadings": {"density": 1, "loading_range": None, "n_specific": (2, 1, 3)},
    "20 features": {"n_samples": (500, 500), "n_features": 20, "n_factors": 3, "density": 0.4},
    "3,000 features": {"n_samples": (20, 25), "n_features": 3000, "n_factors": 3, "density": 0.1},
    "tiny studies": {"n_samples": (1, 2, 3, 5, 80, 60), "n_specific": (0, 0, 0, 0, 1, 2)},
    "30 studies": {"n_samples": [40] * 30, "n_features": 100},
    "30% missing": {"n_features": 100, "missing": 0.3},
}  # fmt: skip
# Further shapes, on which the start is often wrong and the search has to mend it.
HARD_SHAPES = {
    "12 features": {"n_samples": (1000, 1000), "n_features": 12, "n_factors": 2, "density": 0.6},
    "small studies": {"n_samples": (15, 15), "n_features": 500, "n_factors": 1, "n_specific": 2},
    "little noise": {"n_features": 60, "noise_range": (0.001, 0.01), "n_specific": 2},
}


def has_true_ranks(model, data):
    specific = {study: own.shape[1] for study, own in data.specific_loadings.items()}
    return model.n_factors_ == data.loadings.shape[1] and model.n_specific_ == specific


def simulated(n_seeds):
    print("shape | all ranks right | coverage of 95% intervals | false discoveries at q < 0.05")
    met = True
    for name, shape in SHAPES.items():
        right, covered, false = [], [], []
        for seed in range(1000, 1000 + n_seeds):
            data = simulate_studies(**shape, random_state=seed)
            model = FactorRegression().fit(data.X, study=data.study, covariates=data.covariates)
            right.append(has_true_ranks(model, data))
            effects, truth = model.covariate_effects_, data.coef.to_numpy().T.ravel()
            covered.append((abs(effects.effect - truth) < 1.96 * effects.standard_error).mean())
            found = effects.q_value < 0.05
            false.append((found & (truth == 0)).sum() / max(found.sum(), 1))
        right, covered, false = map(np.mean, (right, covered, false))
        print(f"{name} | {right:.0%} | {covered:.1%} | {false:.1%}", flush=True)
        met &= right >= 0.9 and 0.92 <= covered <= 0.98
    return met


def table(name):
    return pd.read_csv(public_data() / "studies" / f"{name}.csv.gz", index_col=0)


def public():
    """The figures only: tests/studies/test_recovery.py holds them to their targets."""
    rng = np.random.default_rng(0)
    for name, leading, rank in (("sim_bfr", 2, 10), ("sim_msfa", 1, 4)):
        rows, truth = table(name), table(f"{name}_truth").iloc[:, :rank].to_numpy()
        X, given = (
            rows.iloc[:, leading:],
            {"study": rows.iloc[:, 0], "covariates": rows.iloc[:, 1:leading]},
        )
        for label, model, values in (
            ("", FactorRegression(), X),
            (", 10% missing", FactorRegression(), X.mask(rng.random(X.shape) < 0.1)),
            (", map", FactorRegression(100, inference="map"), X),
        ):
            error = covariance_error(model.fit(values, **given).loadings_.to_numpy(), truth)
            ranks = f"{model.n_factors_} + {list(model.n_specific_.values())}"
            print(f"{name}{label}: ranks {ranks}, error {error:.3f}")

    rows = table("ovarian_immune")
    X = rows.groupby("study").transform(lambda x: (x - x.mean()) / x.std(ddof=0))
    model = FactorRegression(3, {"GSE9891": 3, "GSE20565": 4}, inference="ml")
    print(f"ovarian_immune, ml: {model.fit(X, study=rows.study).log_likelihood_:.3f}")
    rows = table("msfr_scenario1")
    model = FactorRegression(3, 1, inference="ml")
    model.fit(rows.iloc[:, 3:], study=rows.study, covariates=rows[["b1", "b2"]])
    print(f"msfr_scenario1, ml: {model.log_likelihood_:.3f}")

    rows = table("bladder")
    X, given, total = rows.iloc[:, 5:], {"study": rows.batch, "covariates": rows.tumour}, 0
    for fold in rows.fold.unique():
        train = rows.fold != fold
        scaled = (X - X[train].mean()) / X[train].std()
        model = FactorRegression().fit(scaled[train], **given)
        total += model.score_samples(scaled[~train], **given).sum()
    print(f"bladder, held out: {total / len(X):.1f} a sample")

    X = np.log1p(table("nhanes_nutrients").iloc[:, 14:])
    ours, theirs = (
        m.fit(X.iloc[::2]).score(X.iloc[1::2]) for m in (FactorRegression(), FactorAnalysis(15))
    )
    print(f"nhanes_nutrients, held out: {ours:.2f} a sample, FactorAnalysis {theirs:.2f}")


def recovery(shape, seed, **settings):
    data = simulate_studies(**shape, random_state=seed)
    model = FactorRegression(**settings).fit(data.X, study=data.study, covariates=data.covariates)
    error = data.loading_error(model.loadings_) if data.loadings.size else 0
    return {"ranks right": has_true_ranks(model, data), "loading error": error}


def subset_recovery(seed, dense):
    return {"ranks right": subsets_are_right(seed, 60, 200, dense)}


def too_few_factors(seed):
    """Two factors for a table of five, whose likelihood has several maxima."""
    X = simulate_studies([300], 20, 5, 0, 0, density=0.4, random_state=seed).X
    return {"maximum log-likelihood": FactorRegression(2, inference="ml").fit(X).log_likelihood_}


def held_out(X, study):
    train = np.arange(len(X)) % 5 != 2
    model = FactorRegression().fit(X[train], study=study[train])
    return {
        "ELBO": model.objective_trace_[-1],
        "held-out log-likelihood": model.score(X[~train], study=study[~train]),
    }


def move_cases(n_seeds):
    for seed in range(1000, 1000 + n_seeds):
        for shape in (SHAPES | HARD_SHAPES).values():
            yield partial(recovery, shape, seed)
        yield partial(recovery, HARD_SHAPES["12 features"], seed, inference="ml")
        yield from (partial(subset_recovery, seed, dense) for dense in (False, True))
        yield partial(too_few_factors, seed)
    for name, study, n_features in (
        ("bladder", "batch", 1_114),
        ("ovarian_immune", "study", 63),
        ("ovarian_survival_4studies", "study", 128),
    ):
        rows = table(name)
        yield partial(held_out, rows.iloc[:, -n_features:], rows[study])
    X, sheet = read("stemcells")
    yield partial(held_out, X, sheet["study"])


def run_counting(case, without=None):
    """A case's measures, and how often each move but one led to a trial and was kept."""
    tried, kept = Counter(), Counter()

    class Counting(RankSearch):
        def _first_better(self, fit, move, slack=1.0):
            name, n_steps = move.__name__, self.em.n_steps
            better = None if name == without else super()._first_better(fit, move, slack)
            tried[name] += self.em.n_steps > n_steps
            kept[name] += better is not None
            return better

    with patch("factorloom.studies.engine.solve.RankSearch", Counting):
        return pd.Series(case(), dtype=float), +tried, +kept


def moves(n_seeds):
    """Each case is fitted again without each move that it kept."""
    tried, kept, changes = Counter(), Counter(), []
    for case in move_cases(n_seeds):
        measures, tried_here, kept_here = run_counting(case)
        tried += tried_here
        kept += kept_here
        changes += [(run_counting(case, move)[0] - measures).rename(move) for move in kept_here]
    counts = pd.DataFrame({"tried": tried, "kept": kept})
    print("The search's moves, and the total change in each measure without them")
    print(counts.join(pd.DataFrame(changes).groupby(level=0).sum()).fillna(0).round(2).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["simulated", "public"])
    parser.add_argument("--seeds", type=int, default=50)
    arguments = parser.parse_args()
    met = "simulated" not in arguments.parts or simulated(arguments.seeds)
    if "public" in arguments.parts:
        public()
    if "moves" in arguments.parts:
        moves(arguments.seeds)
    sys.exit(not met)

"""The tests of covariates: power and level, in simulations and in real noise, and their cost.

python benchmarks/studies_tests.py [tests] [dropout] [subjects] [tables] [cost]
"""

import sys
import time
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
from studies_omics import read

import factorloom as fl
from factorloom.studies.design import Design
from factorloom.studies.effects import Observations, effect_tables

SEEDS = range(2000, 2100)


def planted(counts, n, fold, random, depth=1.0):
    """Random donors in two groups, with a tenth of the genes thinned in one group or the other."""
    genes = random.choice(np.flatnonzero(counts.mean(axis=0) > 10), 2000, replace=False)
    X = counts[random.choice(len(counts), 2 * n, replace=False)][:, genes]
    group, changed = np.repeat([0, 1], n), np.arange(2000) < 200 * (fold > 1)
    kept = np.where(changed & (group[:, None] == np.arange(2000) % 2), 1 / fold, 1.0)
    return random.binomial(X, kept * np.where(group, depth, 1)[:, None]), group, changed


def confounded(random, r=0.6, share=0.1, n_features=2000, n_factors=3):
    """30 against 30, with factors of which the first is correlated with the group."""
    group, scores = np.repeat([0, 1], 30), random.normal(size=(60, n_factors))
    scores[:, :1] = r * (2 * group[:, None] - 1) + np.sqrt(1 - r**2) * scores[:, :1]
    changed = np.arange(n_features) < share * n_features
    X = scores @ random.normal(0, 0.7, (n_factors, n_features)) + np.outer(group, changed)
    return X + random.normal(size=X.shape), group, changed


def with_gaps(random):
    X, group, changed = confounded(random)
    return np.where(random.random(X.shape) < 0.1, np.nan, X), group, changed


def undetected(random, n=3, share=0.1, by_value=1.0, by_protein=0.0):
    """Log intensities, zero under a threshold that varies by value and by protein."""
    group, changed = np.repeat([0, 1], n), np.arange(2000) < share * 2000
    noise = random.normal(size=(2 * n, 2000)) * 0.2 * np.sqrt(5 / random.chisquare(5, 2000))
    effects = changed * random.choice([-2, 2], 2000)
    X = random.normal(16.8, 1.8, 2000) + noise + np.outer(group - 0.5, effects)
    thresholds = random.normal(15.6, by_value, X.shape) + random.normal(0, by_protein, 2000)
    return np.where(thresholds < X, X, 0), group, changed


def repeated(random, paired=True):
    """Twelve subjects, each twice, who differ more than the noise does."""
    subject, changed = np.repeat(np.arange(12), 2), np.arange(2000) < 200
    group = np.arange(24) % 2 if paired else subject % 2
    X = (random.normal(size=(12, 2000)) * random.uniform(0, 2, 2000))[subject]
    return X + random.normal(size=X.shape) + np.outer(group, 2.0 * changed), group, changed


def tally(q_values, truth, changed):
    return [[(q[truth] < 0.05).sum(), (q[~truth] < 0.05).sum(), changed.sum()] for q in q_values]


def calls(X, group, changed, **given):
    """True calls, false calls and changed features: adjusted, and then marginal."""
    effects = fl.FactorRegression().fit(X, covariates=group, **given).covariate_effects_
    truth = changed[effects["feature"].str[1:].astype(int)]
    return tally(effects[["q_value", "marginal_q_value"]].to_numpy().T, truth, changed)


def show(name, found, second="marginal"):
    for kind, (true, false, changed) in zip(
        (name, f"  {second}"), np.transpose(found, (1, 2, 0)), strict=True
    ):
        print(
            f"{kind}: power {true.sum() / max(changed.sum(), 1):.1%}, FDR "
            f"{np.mean(false / np.maximum(true + false, 1)):.3f}, no false call in "
            f"{(false == 0).sum()} of {len(false)} draws"
        )


def run(name, draw, seeds=SEEDS, **given):
    show(name, [calls(*draw(np.random.default_rng(seed)), **given) for seed in seeds])


def count_cases():
    X, sheet = read("lcl")
    counts = X[sheet["study"] == "pickrell"].to_numpy(int)
    return {
        "3 against 3, fourfold": partial(planted, counts, 3, 4),
        "20 against 20, 1.4-fold": partial(planted, counts, 20, 1.4),
        "20 against 20, 70% depth": partial(planted, counts, 20, 1, depth=0.7),
    }


def tests():
    for name, draw in count_cases().items():
        run(name, draw)
    run("a confounder with r 0.6", confounded)
    run("the same, with a tenth missing", with_gaps)
    run("no hidden factor", partial(confounded, n_factors=0))
    run("half of the features changed", partial(confounded, r=0, share=0.5))
    run("20 features", partial(confounded, r=0, n_features=20), range(2000, 2400))


def random_labels(name, model, X, labellings, **given):
    """`labellings` are tables of covariates, in which "random" has no effect."""
    found = []
    for covariates in labellings:
        effects = model.fit(X, covariates=covariates, **given).covariate_effects_
        effects = effects.query("covariate == 'random' and p_value < 1")
        found.append([(effects["q_value"] < 0.05).sum(), (effects["p_value"] < 0.05).mean()])
    called, shares = np.transpose(found)
    print(
        f"{name}, random labels: calls {called.astype(int).tolist()}; p < 0.05 for "
        f"{shares.mean():.1%} ({shares.min():.1%} to {shares.max():.1%})"
    )


def labels_of(units, seeds):
    """Half of the units, at random, in each of two groups."""
    codes, names = pd.factorize(units)
    for seed in seeds:
        labels = np.random.default_rng(seed).permutation(np.arange(len(names)) % 2)
        yield pd.DataFrame({"random": labels[codes]}, units.index)


def dropout():
    for name, shape in {
        "soft limit, 3 against 3": {},
        "the same, no change": {"share": 0},
        "each protein's own soft limit": {"by_value": 0.7, "by_protein": 0.7},
        "the same again, no change": {"by_value": 0.7, "by_protein": 0.7, "share": 0},
        "soft limit, 10 against 10": {"n": 10},
        "sharp limit, 3 against 3": {"by_value": 0},
    }.items():
        run(name, partial(undetected, **shape), SEEDS[:20])
    X, sheet = read("ubilength")
    seen, X = (X > 0).groupby(sheet["condition"]).sum().T, np.log1p(X)
    model = fl.FactorRegression(reference={"condition": "Ctrl"}).fit(X, covariates=sheet)
    effects = model.covariate_effects_
    chosen = effects[effects["feature"].isin(seen.query("Ubi6 == 3 and Ctrl == 0").index)]
    chosen = chosen.query("covariate == 'condition[Ubi6]'")
    print(
        f"ubilength: {(chosen['q_value'] < 0.05).sum()} of {len(chosen)} called, with effects of "
        f"{chosen['effect'].quantile([0, 0.5, 1]).round(1).tolist()}; in all "
        f"{effects.query('q_value < 0.05')['covariate'].value_counts().to_dict()}"
    )
    randoms = map(np.random.default_rng, SEEDS[:20])
    within = ([x for k in range(4) for x in r.permutation([0, 1, k % 2])] for r in randoms)
    random_labels("ubilength", model, X, (sheet.assign(random=each) for each in within))


def subjects():
    for name, paired in (("paired", True), ("between subjects", False)):
        draw = partial(repeated, paired=paired)
        run(f"{name}, declared", draw, SEEDS[:20], subject=np.repeat(np.arange(12), 2))
        run(f"{name}, not declared", draw, SEEDS[:20])
    X, sheet = read("mtbls79")
    sheet = sheet[sheet["Class"] != "QC"]
    X, animals = np.log(X.loc[sheet.index]), sheet["Class2"]
    # Ranks are set, as the search for them would take most of the time.
    model, labels = fl.FactorRegression(12, 0), labels_of(animals, SEEDS[:20])
    random_labels("mtbls79", model, X, labels, study=sheet["Batch"], subject=animals)


def tables():
    X, sheet = read("pasilla")
    for names in (["condition"], ["condition", "type"]):
        effects = fl.FactorRegression().fit(X, covariates=sheet[names]).covariate_effects_
        called = effects.query("covariate == 'condition[untreated]'").filter(like="q_value") < 0.05
        print(f"pasilla, {' and '.join(names)}: {called.sum().to_dict()}")
    X, sheet = read("lcl")
    model, seeds, people = fl.FactorRegression(), SEEDS[:8], sheet["individual"]
    random_labels("lcl", model, X, labels_of(X.index.to_series(), seeds), study=sheet["study"])
    labels = labels_of(people, seeds[:4])
    random_labels("lcl by person", model, X, labels, study=sheet["study"], subject=people)


def observations(n_samples, n_features, n_studies=2, n_levels=2, missing=0.0):
    random, rows = np.random.default_rng(0), np.arange(n_samples)
    table = pd.DataFrame({"group": random.permutation(rows % n_levels).astype(str)})
    design, scores = Design.learn(table), random.normal(size=(n_samples, 4))
    values = scores @ random.normal(size=(4, n_features))
    values += random.normal(size=values.shape)
    values[random.random(values.shape) < missing] = np.nan
    weights = random.uniform(0.8, 1.2, (n_studies, n_features))
    studies = rows * n_studies // n_samples
    return Observations(values, design, design.encode(table), studies, weights, scores)


def cost():
    cases = [(200, 1000), (50, 450_000), (50, 450_000, 2, 2, 0.1)]
    cases += [(2000, 1000, 2, levels, missing) for missing in (0, 0.1) for levels in (20, 200)]
    cases += [(30 * n, 1000, n, 2, missing) for missing in (0, 0.1) for n in (30, 300)]
    print("samples, features, studies, levels, share missing: the tests alone")
    for case in cases:
        given, seconds = observations(*case), []
        features = pd.RangeIndex(given.n_features)
        while sum(seconds) < 1:
            start = time.process_time()
            effect_tables(given, features)
            seconds.append(time.process_time() - start)
        tracemalloc.start()
        effect_tables(given, features)
        print(
            f"{case}: {min(seconds):.4f} CPU s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB"
        )
        tracemalloc.stop()


if __name__ == "__main__":
    for part in (tests, dropout, subjects, tables, cost):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()

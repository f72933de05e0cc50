"""The study model on real omics tables.

python benchmarks/studies_omics.py [sharing] [correction] [limits] [views] [tables]
"""

import sys
import time

import numpy as np
import pandas as pd
from measure import public_data

import factorloom as fl

DRAWS = 10


def read(name):
    folder = public_data() / "studies/omics"
    table = next(path for path in folder.glob(f"{name}*") if "samples" not in path.name)
    X = pd.read_csv(table, sep="\t" if table.suffix == ".tsv" else ",", index_col=0).T
    return X, pd.read_csv(folder / f"{name}_samples.csv", index_col=0).loc[X.index]


def contrast_kept(X, corrected, chosen):
    """The slope of a contrast after correction on the same before."""
    before, after = (table[chosen].mean() - table[~chosen].mean() for table in (X, corrected))
    return after @ before / (before @ before)


def drawn_by_subsets(seed, n_samples=60, n_features=200, dense=False):
    """Five studies, and eight factors that are each active in a known subset of them."""
    random = np.random.default_rng(seed)
    subsets = ["11111", "11111", "11011", "11100", "10011", "00110", "01001", "00001"]
    active = np.array([list(map(int, each)) for each in subsets])[:, random.permutation(5)]
    shape, study = (len(active), n_features), np.repeat(range(5), n_samples)
    loadings = random.normal(0, 0.5, shape)
    if not dense:
        loadings = np.sign(loadings) * random.uniform(0.6, 1, shape) * (random.random(shape) < 0.3)
    X = random.normal(size=(len(study), len(active))) * active.T[study] @ loadings
    X += random.normal(size=X.shape) * np.sqrt(random.uniform(0.2, 1, (5, n_features)))[study]
    return X + random.normal(size=(5, n_features))[study], study, active


def subsets_are_right(*drawing):
    X, study, active = drawn_by_subsets(*drawing)
    model = fl.FactorRegression().fit(X, study=study)
    own = np.eye(5).repeat(list(model.n_specific_.values()), axis=0)
    return sorted(np.vstack([model.strengths_.T > 0, own]).tolist()) == sorted(active.tolist())


def subtype_kept(X, study, seed, **options):
    """The share of its contrast that a subtype keeps, planted in a third of the first study."""
    first = (study == study.iloc[0]).to_numpy()
    subtype = first & (np.arange(len(X)) % 3 == 0)
    shift = np.random.default_rng(seed).normal(size=X.shape[1]) * X[first].std().to_numpy()
    X = X + np.outer(subtype, shift)
    corrected = fl.FactorRegression().fit(X, study=study).correct(X, study=study, **options)
    return contrast_kept(X[first], corrected[first], subtype[first])


def censored_errors(X, study):
    """The error of imputing each feature's lowest fifth: from the model, and by its minimum."""
    censored = X.quantile(0.2) > X
    given = X.mask(censored, 0)
    imputed = fl.FactorRegression().fit(given, study=study).impute(given, study=study)
    lowest = X.mask(censored, X.mask(censored).min(), axis=1)
    return [np.sqrt(((each - X)[censored] ** 2).mean(axis=None)) for each in (imputed, lowest)]


def sharing():
    X, sheet = read("stemcells")
    model = fl.FactorRegression().fit(X, study=sheet["study"])
    found = model.scores_.corrwith((sheet["celltype"] == "Fibroblast").astype(float)).abs()
    print(f"stemcells: {found.idxmax()} has r {found.max():.2f} with fibroblasts")
    kept = [subtype_kept(X, sheet["study"], seed) for seed in range(DRAWS)]
    print(f"a subtype of one study keeps {min(kept):.0%} to {max(kept):.0%} of its contrast")
    for dense in (False, True):
        for shape in ((60, 200), (200, 100), (30, 1000)):
            right = sum(subsets_are_right(seed, *shape, dense) for seed in range(100, 120))
            print(f"subsets of five studies, each {shape}, dense {dense}: {right} of 20 right")


def limits():
    X, sheet = read("mtbls79")
    ours, lowest = censored_errors(np.log(X.dropna(axis=1)), sheet["Batch"])
    print(f"mtbls79 censored at the 20th percentile: error {ours:.3f}; by the minimum {lowest:.3f}")


def views():
    folder = public_data() / "studies/omics"
    tables = [folder / f"brca_{name}.csv.gz" for name in ("mrna", "mirna", "protein")]
    data = fl.read_studies(tables)
    large = fl.simulate_studies([len(data.X)], 20_000, 10, 0, 0).X.set_axis(data.X.index)
    both = pd.concat([data.X, large], axis=1)
    for X in (data.X, both):
        model = fl.FactorRegression(views=data.views.reindex(X.columns).fillna("large")).fit(X)
        print(f"{X.shape}:", model.view_variance_explained_["shared"].round(2).to_dict())
    model = fl.FactorRegression().fit(both)
    shares = 1 - model.noise_variance_["all"][data.X.columns] / data.X.var()
    print("with no views declared:", shares.groupby(data.views).mean().round(2).to_dict())


def correction():
    X, sheet = read("stemcells")
    corrected = fl.FactorRegression().fit(X, study=sheet["study"]).correct(X, study=sheet["study"])
    for study, rows in sheet.groupby("study"):
        kept = contrast_kept(
            X.loc[rows.index], corrected.loc[rows.index], rows["celltype"] == "Fibroblast"
        )
        print(f"stemcells, {study}: {kept:.0%} of the fibroblasts' contrast is kept")


def tables():
    for name, study, covariates in (
        ("pasilla", None, ["condition", "type"]),
        ("lcl", "study", ["sex"]),
    ):
        X, sheet = read(name)
        given = {"study": study and sheet[study], "covariates": sheet[covariates]}
        start = time.process_time()
        model = fl.FactorRegression().fit(X, **given)
        seconds, corrected = time.process_time() - start, model.correct(X, **given)
        called = model.covariate_effects_.query("q_value < 0.05").sort_values("p_value")
        print(
            f"{name}: {seconds:.1f} CPU s; {len(model.loadings_):,} genes; {model.n_factors_} "
            f"shared factors and {list(model.n_specific_.values())}; least noise variance "
            f"{model.noise_variance_.min(axis=None):.1g}; values up to "
            f"{model.normalise(X).max(axis=None):.1f}, corrected {corrected.min(axis=None):.1f} to "
            f"{corrected.max(axis=None):.1f}; "
            f"called {called['covariate'].value_counts().to_dict()}"
            f", first {called['feature'][:4].tolist()}"
        )


if __name__ == "__main__":
    for part in (sharing, correction, limits, views, tables):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()

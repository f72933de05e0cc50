"""Repeat the experiments of the factor regression papers. See docs/reproduction-studies.md."""

import argparse
import runpy
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from measure import public_data
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning

import factorloom as fl
from factorloom.report.style import DIVERGING
from factorloom.studies.simulate import covariance_error, simulate_studies

HERE = Path(__file__).parent
PRIORS = ["flat", "normal", "nonlocal"]


def read(name, **roles):
    data = fl.read_studies(public_data() / "studies" / f"{name}.csv.gz", **roles)
    return data, {"X": data.X, "study": data.study, "covariates": data.covariates}


def table1(model, priors=PRIORS):
    """Factors, non-zero loadings and held-out log-likelihood for each prior: bladder data."""
    data, given = read("bladder", study="batch", covariates="tumour")
    folds = data.annotations["fold"]
    table = fl.validate_studies(**given, model=model, priors=priors, folds=folds).priors
    # The authors' code scores probes that are scaled by the training fold's standard deviations.
    log_scale = {fold: np.log(data.X[folds != fold].std()).sum() for fold in folds.unique()}
    table["on_scaled_probes"] = table["held_out_log_likelihood"] + folds.map(log_scale).mean()
    print(f"\n{model}\n{table.round(1).to_string()}")


def table1_em():
    """The papers' EM: with the authors' stopping rule, run to the mode, and after six steps."""
    table1(fl.FactorRegression(20, 0, inference="map"))
    table1(fl.FactorRegression(20, 0, inference="map", loading_tol=1e-3), PRIORS[1:])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        table1(fl.FactorRegression(20, 0, inference="map", max_iter=6))


def slabs():
    """Each slab's held-out gain over the other, where it is the true one. Needs no data."""
    for truth, sizes in [("normal loadings", None), ("loadings away from zero", (0.4, 0.6))]:
        gains = []
        for seed in range(10):
            data = simulate_studies([245], 1000, 8, 0, 0, loading_range=sizes, random_state=seed)
            normal, non_local = (
                fl.FactorRegression(prior=prior).fit(data.X[:45]).score(data.X[45:])
                for prior in PRIORS[1:]
            )
            gains.append(non_local - normal)
        error = np.std(gains, ddof=1) / np.sqrt(len(gains))
        print(f"{truth}: non-local less normal, {np.mean(gains):+.1f} ({error:.1f}) a sample")


def msfa():
    """The maximum likelihood of De Vito et al. on two ovarian cancer studies, and its ranks."""
    data, given = read("ovarian_immune", study="study")
    by_study = data.X.groupby(data.study)
    given["X"] = (data.X - by_study.transform("mean")) / by_study.transform("std", ddof=0)
    models = {
        "ml, ranks given": fl.FactorRegression(3, {"GSE9891": 3, "GSE20565": 4}, inference="ml"),
        "ml, BIC": fl.FactorRegression(inference="ml"),
        "ml, AIC": fl.FactorRegression(inference="ml", criterion="aic"),
        "default": fl.FactorRegression(),
    }
    report_likelihoods(models, given)
    estimates = public_data() / "studies" / "ovarian_immune_msfa_estimates.csv.gz"
    if estimates.exists():
        theirs = pd.read_csv(estimates).filter(like="phi_").to_numpy()
        error = covariance_error(models["ml, ranks given"].loadings_.to_numpy(), theirs)
        print(f"Distance of the shared covariance from that of the authors' code: {error:.4f}")


def msfr():
    """The first scenario of De Vito and Avalos-Pacheco: 3 shared factors and 1 for each study."""
    models = {
        "ml, ranks given": fl.FactorRegression(3, 1, inference="ml"),
        "ml, BIC": fl.FactorRegression(inference="ml"),
        "default": fl.FactorRegression(),
    }
    report_likelihoods(models, read("msfr_scenario1", study="study", covariates="b1,b2")[1])


def report_likelihoods(models, given):
    for name, model in models.items():
        model.fit(**given)
        print(f"{name:16} {model.log_likelihood_:10.2f}  {model.n_factors_} + {model.n_specific_}")


def banded(seed):
    """Ten factors on overlapping bands of 1,000 features, a covariate, and two batches of 100."""
    rng = np.random.default_rng(seed)
    offset = np.arange(1000)[:, None] - 100 * np.arange(10)
    loadings = ((offset >= 0) & (offset < 130)).astype(float)
    batch, covariate = np.repeat([0, 1], 100), rng.uniform(0, 3, (200, 1))
    noise = rng.normal(size=(200, 1000)) * np.sqrt(0.5 + 0.25 * batch)[:, None]
    X = rng.normal(size=(200, 10)) @ loadings.T + covariate * np.repeat([-2, 2], 500) + noise
    return {"X": X + 2 * batch[:, None], "study": batch, "covariates": covariate}, loadings


def five_studies(seed):
    data = simulate_studies([200] * 5, 500, 4, 2, 0, density=1 / 3, random_state=seed)
    return {"X": data.X.to_numpy(), "study": data.study.to_numpy()}, data.loadings.to_numpy()


def principal_components(given, rank):
    """The peer: PCA, told the rank, of what least squares on study and covariates leaves."""
    design = np.column_stack(
        [pd.get_dummies(given["study"]), *given.get("covariates", np.empty(0)).T]
    )
    pca = PCA(rank, random_state=0).fit(
        given["X"] - design @ np.linalg.lstsq(design, given["X"])[0]
    )
    return pca.components_.T * np.sqrt(pca.explained_variance_)


def simulations():
    """Recovery of the shared loadings, over five seeds of each paper's design. Needs no data."""
    papers = {f"EM, {p}": fl.FactorRegression(100, 0, prior=p, inference="map") for p in PRIORS[1:]}
    for design, models in [(banded, papers), (five_studies, {})]:
        rows = []
        for seed in range(5):
            given, truth = design(seed)
            found = {"PCA told the rank": principal_components(given, truth.shape[1])}
            for name, model in {**models, "default": fl.FactorRegression()}.items():
                found[name] = model.fit(**given).loadings_.to_numpy()
            rows += [(k, v.shape[1], covariance_error(v, truth)) for k, v in found.items()]
            if design is banded and seed == 0:
                draw_loadings({"truth": truth, **found}, truth)
        table = pd.DataFrame(rows, columns=["method", "factors", "error"])
        summary = table.groupby("method", sort=False).agg(["min", "mean", "max"])
        print(f"\n{design.__name__}\n{summary.round(3).to_string()}")


def draw_loadings(found, truth):
    figure = Figure((9, 2.8), layout="constrained")
    axes = figure.subplots(1, len(found), sharey=True)
    for ax, (name, loadings) in zip(axes, found.items(), strict=True):
        agreement = truth.T @ loadings
        rows, columns = linear_sum_assignment(-np.abs(agreement))
        matched = loadings[:, columns] * np.sign(agreement[rows, columns])
        image = ax.imshow(
            matched, DIVERGING, vmin=-1.3, vmax=1.3, aspect="auto", interpolation="nearest"
        )
        ax.set(xticks=[], xlabel="factors")
        ax.set_title(name, fontsize=10)
    axes[0].set_ylabel("features")
    figure.colorbar(image, ax=axes, label="loading")
    (HERE / "results").mkdir(exist_ok=True)
    figure.savefig(HERE / "results" / "studies-simulation.png", dpi=110)


EXPERIMENTS = {
    "simulations": simulations,
    "table1-em": table1_em,
    "table1": partial(table1, fl.FactorRegression()),
    "slabs": slabs,
    "msfa": msfa,
    "msfr": msfr,
    "survival": partial(runpy.run_path, str(HERE.parent / "examples" / "ovarian_survival.py")),
    "diet": partial(runpy.run_path, str(HERE.parent / "examples" / "nhanes_diet.py")),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    EXPERIMENTS[parser.parse_args().experiment]()

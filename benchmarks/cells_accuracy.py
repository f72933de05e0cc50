"""The accuracy of FISHFactor, over many seeds and on real cells. Arguments name the parts."""

import sys
import time

import numpy as np
import pandas as pd
from measure import public_data
from painted import patterns, stored_cells
from scipy.optimize import linear_sum_assignment
from slides import Slide

import factorloom as fl
from factorloom.cells.experiments import shuffle_genes

SHAPES = ["nucleus", "cytoplasm", "focus", "perinuclear", "edge"]


def tidy(name):
    return pd.read_parquet(public_data() / f"cells/tidy/{name}.parquet")


def timed_fit(molecules, n_factors, outlines=None, **settings):
    start = time.process_time()
    model = fl.FISHFactor(n_factors, n_jobs=1, **settings).fit(molecules, outlines=outlines)
    return model, time.process_time() - start


def painted(n_cells, n_genes, n_factors=3, intensity=100, seeds=5):
    for seed in range(seeds):
        yield fl.simulate_painted(
            n_cells, n_genes, n_factors, intensity=intensity, patterns=patterns(), random_state=seed
        )


def shaped(seeds=5, **settings):
    return (fl.simulate_cells(random_state=seed, **settings) for seed in range(seeds))


def coverage(cells, model, n_cells=3):
    """The shares of true weights and of true factor values within 1.96 standard deviations."""
    true, k = cells.weights.loc[model.weights_.index].to_numpy(), model.n_factors_
    order = linear_sum_assignment(-np.corrcoef(true.T, model.weights_.T)[:k, k:])[1]
    weights = (model.weights_.iloc[:, order] - true) / model.weights_sd_.iloc[:, order]
    chosen = cells.points["cell"].isin(model.cells_.index[:n_cells]).to_numpy()
    points, true = cells.points[chosen], pd.DataFrame(cells.factors[chosen])
    true = (true / true.groupby(points["cell"].to_numpy()).transform("mean")).to_numpy()
    fitted, sd = (ask(points).iloc[:, order] for ask in (model.factors_at, model.factors_sd_at))
    inside = fitted.sum(axis=1) > 0.1
    return [
        (errors.abs() < 1.96).mean(axis=None)
        for errors in (weights, ((fitted - true) / sd)[inside])
    ]


def recovery():
    data, sparse = public_data(), {"n_cells": 600, "molecules": 100}
    anatomy = ["nucleus", "perinuclear", "edge"]
    cases = {
        "one_100_0 to 4": (stored_cells(data, f"one_100_{i}") for i in range(5)),
        "twenty_100": [stored_cells(data, "twenty_100")],
        "1,000 painted cells": painted(1000, 100, seeds=1),
        "1,000 painted cells of 100 molecules": painted(1000, 100, intensity=2.6),
        "60 elongated cells": shaped(elongation=2.5),
        "10 factors, 60 painted cells": painted(60, 100, 10),
        "20 factors, 100 painted cells of 23,000": painted(100, 150, 20, intensity=400, seeds=2),
        "20 factors, 1,000 painted cells of 7,900": painted(1000, 200, 20, seeds=1),
        "600 cells of 100": shaped(3, patterns=anatomy, **sparse),
        "600 cells of 100, outlined": shaped(3, patterns=anatomy, **sparse),
    }
    print("case: weight r (least), factor r; coverage of weights, of factors")
    for name, simulations in cases.items():
        rows = []
        for cells in simulations:
            outlines = cells.outlines if "outlined" in name else None
            model = timed_fit(cells.molecules, cells.weights.shape[1], outlines)[0]
            rows.append([*cells.score(model), *coverage(cells, model)])
        weight_r, factor_r, weights, factors = np.mean(rows, axis=0)
        least = np.min(rows, axis=0)[0]
        print(f"{name}: {weight_r:.4f} ({least:.4f}), {factor_r:.3f}; {weights:.0%}, {factors:.0%}")


def convergence():
    """Many factors in sparse cells, where the weights oscillate unless their step backtracks."""
    for n_factors in (8, 10, 16):
        slide = Slide(200, n_genes=40, n_factors=n_factors)
        model = timed_fit(slide.piece(0).to_pandas(), n_factors, spillover="keep")[0]
        agreement = np.corrcoef(slide.weights.loc[model.weights_.index].T, model.weights_.T)
        agreement = agreement[:n_factors, n_factors:]
        weight_r = agreement[linear_sum_assignment(-agreement)].mean()
        print(
            f"{n_factors} factors: converged {model.converged_} in {model.n_iter_} iterations, "
            f"weight r {weight_r:.3f}, objective {model.objective_[-1]:.4f}"
        )


def ranks():
    cases = {f"{k} painted": painted(60, 50, k, seeds=10) for k in (1, 2, 3, 5)}
    cases |= {f"{k} shaped": shaped(10, patterns=SHAPES[:k]) for k in (1, 2, 3, 5)}
    cases["3 painted, 2,000 cells of 200"] = painted(2000, 50, intensity=10, seeds=3)
    for name, simulations in cases.items():
        found, cost = [], None
        for cells in simulations:
            model, seconds = timed_fit(cells.molecules, "auto")
            found.append(model.n_factors_)
            cost = cost or seconds / timed_fit(cells.molecules, cells.weights.shape[1])[1]
        print(f"{name}: found {found}, at the cost of {cost:.1f} fits", flush=True)


def depth():
    cells = fl.simulate_cells(patterns=["apical", "basal", "nucleus"], dimensions=3)
    weight_r = cells.score(timed_fit(cells.molecules, 3, dimensions=3)[0])[0]
    print(f"Two factors that differ only in depth: weight r {weight_r:.3f}")
    cases = {"simulated": fl.simulate_cells(dimensions=3).molecules}
    for name, molecules in (
        cases | {n: tidy(n) for n in ("merfish_mop_3d", "xenium_breast_3d")}
    ).items():
        flat, deep = (timed_fit(molecules, 3, dimensions=d) for d in (2, 3))
        chosen = [timed_fit(molecules, "auto", dimensions=d)[0].n_factors_ for d in (2, 3)]
        print(f"{name}: 3-D costs {deep[1] / flat[1]:.1f} flat fits; factors flat, deep: {chosen}")


def real():
    random = np.random.default_rng(0)
    for name in ("merfish_u2os_30cells", "seqfish_3t3_2cells_205genes", "xenium_breast_3d"):
        molecules, outlines = tidy(name), tidy(f"{name}_outlines")
        held = random.random(len(molecules)) < 0.2
        bare = molecules[~held].drop(columns="in_nucleus")
        inputs = {
            "molecules alone": (bare, None),
            "nucleus flags": (molecules[~held], None),
            "cell outlines": (bare, outlines[outlines["kind"] == "cell"]),
            "cell and nucleus outlines": (bare, outlines),
        }
        for given, (table, shapes) in inputs.items():
            density = timed_fit(table, 3, shapes, spillover="keep")[0].score(molecules[held])
            print(f"{name}, {given}: held-out log density {density:.4f}")
        chosen = [timed_fit(t, "auto")[0].n_factors_ for t in (molecules, shuffle_genes(molecules))]
        print(f"{name}: factors as given, and with genes shuffled: {chosen}")
    scores = pd.read_csv(
        public_data() / "cells/reference/xia2019_u2os_scores.csv", index_col="gene"
    )
    weights = timed_fit(tidy("merfish_u2os_30cells"), 3)[0].weights_
    er = weights.corrwith(scores["er_score"]).max()
    nucleus = weights.corrwith(scores["nucleus_score"], method="spearman").max()
    print(f"U2-OS: ER r {er:.3f}, nucleus {nucleus:.3f}, MALAT1 {weights.loc['MALAT1'].max():.3f}")


if __name__ == "__main__":
    timed_fit(fl.simulate_cells(2).molecules, 2)  # loads the compiled code
    for name in sys.argv[1:] or ["recovery", "convergence", "ranks", "depth", "real"]:
        globals()[name]()

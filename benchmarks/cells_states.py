"""The figures of docs/cell-states.md: scores of genes in cells, the embedding, and states.

Run it with any of: scores, level, states, planted, embedding. By default all.
"""

import argparse

import numpy as np
import pandas as pd
from measure import public_data
from scipy.optimize import linear_sum_assignment
from sklearn.linear_model import RidgeCV
from sklearn.metrics import adjusted_rand_score, r2_score
from sklearn.model_selection import KFold, cross_val_predict

import factorloom as fl
from factorloom.cells.experiments import (
    move_genes,
    repeat_detections,
    shuffle_genes,
    simulate_samples,
)
from factorloom.cells.simulate import draw_weights

SIZES = {"60 cells of 2,000": (60, 2000), "1,000 cells of 100": (1000, 100)}
REAL = ("merfish_u2os_30cells", "seqfish_3t3_225cells_8genes", "xenium_breast_3d")
REAL += ("merscope_mouse_brain",)


def real_cells(name):
    return pd.read_parquet(public_data() / "cells" / "tidy" / f"{name}.parquet")


def simulate(seed, size, shares=(), by=0.5, rho=0.0, types=False, gradient=False):
    """Molecules of 100 genes, each cell's state, and its weights (cells, genes, factors).

    Each of `shares` of the cells moves ten genes of its own `by` that part of the way to another
    factor. With `types`, 30% of the cells express every gene at another level.
    """
    random, (n_cells, molecules) = np.random.default_rng(seed), size
    shared, amounts = draw_weights(100, 3, random), random.lognormal(size=100)
    # Cells are drawn in 20 like groups, which is quicker, unless each has weights of its own.
    n_groups = n_cells if rho or gradient else 20
    ends = np.cumsum([1 - sum(shares), *shares])
    state = np.searchsorted(ends, (np.arange(n_groups) + 0.5) / n_groups)
    moves = [move_genes(shared, slice(10 * k, 10 * k + 10), random, by) for k in range(len(shares))]
    weights = np.array([shared, *moves])[state]
    if gradient:
        weights = shared + random.random((n_groups, 1, 1)) * (moves[0] - shared)
    if rho:
        weights = random.gamma(weights * (1 / rho - 1)) + 1e-12
        weights /= weights.sum(axis=2, keepdims=True)
    other = amounts * random.lognormal(size=100) if types else amounts
    abundance = np.where(np.arange(n_groups)[:, None] < 0.3 * n_groups, other, amounts)
    each = n_cells // n_groups
    table = simulate_samples(weights, abundance, each, molecules=molecules, random_state=seed)
    # The cells are set apart, as in a culture.
    table["x"] += 100 * table["cell"]
    truth = pd.Series(state.repeat(each), np.arange(n_cells).astype(str))
    return table.drop(columns="sample"), truth, weights.repeat(each, axis=0)


def agreement(found, truth):
    return f"{found.nunique()} ({adjusted_rand_score(truth[found.index], found):.2f})"


def scores(seeds):
    for name, size in SIZES.items():
        for rho in (0, 0.1):
            rows = [score_errors(*simulate(seed, size, rho=rho)) for seed in seeds]
            print(f"{name}, rho {rho}:", pd.DataFrame(rows).mean().round(3).to_dict())


def score_errors(molecules, _, weights):
    model = fl.FISHFactor(3).fit(molecules)
    found, factors = model.cell_variation(molecules), model.weights_.columns
    table = found.scores
    order = linear_sum_assignment(-np.corrcoef(model.weights_.T, weights.mean(axis=0).T)[:3, 3:])[1]
    truth = weights[table["cell"].astype(int), table["gene"].cat.codes][:, order]
    pairs = pd.MultiIndex.from_frame(table[["cell", "gene"]].astype(str))
    by_molecule = model.factor_probabilities(molecules)
    raw = by_molecule.groupby([molecules["cell"].astype(str), molecules["gene"].astype(str)]).mean()
    estimates = {"scores": table[factors], "raw": raw.loc[pairs]}
    estimates["shared"] = model.weights_.loc[table["gene"]]
    errors = {name: each.to_numpy() - truth for name, each in estimates.items()}
    covered = np.abs(errors["scores"]) < 1.96 * table[factors + "_sd"].to_numpy()
    return {
        **{name: np.sqrt((error**2).mean()) for name, error in errors.items()},
        "covered": covered.mean(),
        "covered, 10 molecules or more": covered[table["molecules"] >= 10].mean(),
        "rho": found.genes["variation"].median(),
        "p < 0.05": (found.genes["p_value"] < 0.05).mean(),
    }


def level(seeds):
    """Shuffled genes, under the model of the real ones and under one fitted to the shuffle."""
    for name in REAL:
        molecules = real_cells(name)
        model = fl.FISHFactor(3).fit(molecules)
        found = model.cell_states(molecules)
        varying = (model.cell_variation(molecules).genes["q_value"] < 0.05).sum()
        print(f"{name}: states {found.states.value_counts().tolist()}, {varying} genes vary")
        for refit in (False, True):
            counts, p_values = [], []
            for seed in seeds:
                shuffled = shuffle_genes(molecules, seed)
                own = fl.FISHFactor(3).fit(shuffled) if refit else model
                counts.append(own.find_states(shuffled).nunique())
                p_values.append(own.cell_variation(shuffled).genes["p_value"].dropna())
            print(f"  shuffled, refit {refit}: states {counts}, {under(p_values)}")
    p_values = []
    for seed in seeds:
        molecules = repeat_detections(simulate(seed, (60, 2000))[0], 1, 0.02, seed)
        p_values.append(fl.FISHFactor(3).fit(molecules).cell_variation(molecules).genes["p_value"])
    print("simulated, each molecule detected twice:", under(p_values))


def under(p_values):
    p_values = pd.concat(p_values)
    return ", ".join(f"{(p_values < level).mean():.2%} under {level}" for level in (0.05, 0.001))


def run_cases(cases, seeds):
    for name, size, options in cases:
        found = []
        for seed in seeds:
            molecules, truth, _ = simulate(seed, size, **options)
            found.append(agreement(fl.FISHFactor().fit(molecules).find_states(molecules), truth))
        print(f"{name}, {size}: states (adjusted Rand index)", *found, flush=True)


def states(seeds):
    cases = {
        "30% move half way": {"shares": [0.3]},
        "30% move all the way": {"shares": [0.3], "by": 1},
        "three states": {"shares": [0.3, 0.2], "by": 1},
        "5% move": {"shares": [0.05], "by": 1},
        "none": {},
        "two types": {"types": True},
        "rho 0.1": {"rho": 0.1},
        "a gradient": {"shares": [0.3], "by": 1, "gradient": True},
    }
    run_cases(
        [(n, size, options) for size in SIZES.values() for n, options in cases.items()], seeds
    )


def plant(molecules, seed):
    """In 30% of the cells, five nuclear genes swap their names with five cytoplasmic ones."""
    random = np.random.default_rng(seed)
    genes = molecules.groupby("gene", observed=True)["in_nucleus"].agg(["mean", "size"])
    ranked = genes[genes["size"] >= genes["size"].median()].sort_values("mean").index
    third = len(ranked) // 3
    outer, inner = (
        random.choice(part, 5, replace=False) for part in (ranked[:third], ranked[-third:])
    )
    cells = molecules["cell"].unique().astype(str)
    truth = pd.Series(random.permutation(len(cells)) < 0.3 * len(cells), cells)
    gene = molecules["gene"].astype(str)
    swapped = gene.replace(dict(zip([*inner, *outer], [*outer, *inner], strict=True)))
    moving = truth[molecules["cell"].astype(str)].to_numpy()
    return molecules.assign(gene=np.where(moving, swapped, gene)), truth, {*inner, *outer}


def planted(seeds):
    for seed in seeds:
        molecules, truth, genes = plant(real_cells(REAL[0]), seed)
        model = fl.FISHFactor().fit(molecules)
        found = model.cell_states(molecules)
        called = set(found.genes.index[found.genes["differs"]])
        print(
            f"U2-OS, {model.n_factors_} factors: {agreement(found.states, truth)}; "
            f"{len(called & genes)} of the ten genes differ, and {len(called - genes)} others"
        )


def explained(values, molecules):
    """The cross-validated R2 of a ridge regression on the roots of the genes' proportions."""
    counts = pd.crosstab(molecules["cell"].astype(str), molecules["gene"]).loc[values.index]
    expression = np.sqrt(counts.div(counts.sum(axis=1), axis=0)).to_numpy()
    ridge, folds = (
        RidgeCV(np.logspace(-4, 3, 15), alpha_per_target=True),
        KFold(10, shuffle=True, random_state=0),
    )
    predicted = cross_val_predict(ridge, expression, values.to_numpy(), cv=folds)
    return r2_score(values, predicted, multioutput="variance_weighted")


def embedding(seeds):
    tables = {name: real_cells(name) for name in REAL}
    tables |= {f"two types, {n}": simulate(seeds[0], s, types=True)[0] for n, s in SIZES.items()}
    for name, molecules in tables.items():
        model = fl.FISHFactor(3).fit(molecules)
        found, shares = model.cell_variation(molecules), model.cells_[model.weights_.columns]
        print(
            f"{name}: R2 of the shares {explained(shares, molecules):.2f}, of the embedding "
            f"{explained(found.embedding, molecules):.2f}; {found.n_components} components"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scores, level, states, planted, embedding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](range(arguments.seeds))

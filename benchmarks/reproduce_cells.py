"""Repeat the experiments of the FISHFactor paper. See docs/reproduction.md."""

import argparse
import os
from functools import partial
from itertools import combinations, product

import numpy as np
import painted
import pandas as pd
import paper_figures
from measure import best_time, public_data
from paper_scoring import (
    UNIT_SQUARE,
    binned_nmf,
    fitted_latents,
    flat_r,
    least_squares_projection,
    peak_one,
    scores,
    scores_by_cell,
    true_latents,
)
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import NMF
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

import factorloom as fl

INTENSITIES = (50, 100, 200, 300, 400)
SCORES = ["weight_r", "factor_r"]
HAS_DATA = "FACTORLOOM_DATA" in os.environ


def fit(molecules, n_factors=3, **settings):
    return fl.FISHFactor(n_factors, n_jobs=1, **settings).fit(molecules)


def simulator():
    return partial(fl.simulate_painted, patterns=painted.patterns())


def reference(name):
    return pd.read_csv(public_data() / "cells" / "reference" / f"{name}.csv")


def fibroblasts(subset):
    """Positions alone, as in the paper: no outlines and no nuclei."""
    path = public_data() / "cells" / "tidy" / f"seqfish_3t3_{subset}.parquet"
    return pd.read_parquet(path, columns=["x", "y", "gene", "cell"])


def beside_published(rows, keys, name):
    """Print and return the mean scores, with the paper's where they are at hand."""
    runs = pd.DataFrame(rows, columns=keys + SCORES).groupby(keys)
    table = runs.mean().join(runs.sem(), rsuffix="_se")
    if HAS_DATA:
        published = reference(name).fillna(0).set_index(keys)
        table = table.join(published, how="outer", rsuffix="_paper")
    print(table.round(3).to_string(na_rep=""))
    return table


def single():
    """Twenty single cells at each intensity, against NMF at five binnings."""
    simulate, rows = simulator(), []
    for intensity, repeat in product(INTENSITIES, range(20)):
        cell = simulate(1, intensity=intensity, random_state=intensity + repeat)
        fits = {("FISHFactor", 0): fitted_latents(fit(cell.molecules))}
        fits |= {("NMF", bins): binned_nmf(cell.molecules, bins) for bins in (5, 10, 20, 30, 40)}
        truth = true_latents(cell)
        rows += [(*method, intensity, *scores(found, truth)) for method, found in fits.items()]
    keys = ["model", "bins", "intensity_scale"]
    paper_figures.single(beside_published(rows, keys, "fishfactor_single_cell_benchmark"))


def recheck():
    """Twenty cells give a noisy mean, so score 80 more at two intensities."""
    simulate = simulator()
    for intensity in (100, 200):
        cells = (simulate(1, intensity=intensity, random_state=10_000 + i) for i in range(80))
        runs = pd.DataFrame(
            [scores(fitted_latents(fit(cell.molecules)), true_latents(cell)) for cell in cells],
            columns=SCORES,
        )
        print(f"Intensity {intensity}\n{runs.agg(['mean', 'sem']).round(3)}")


def authors():
    """The very cells that the authors' code fitted, both scored as by `SimulatedCells.score`."""
    data = public_data()
    theirs = pd.read_csv(data / "cells/simulated/authors_code_results.csv", index_col="case")
    stored = {case: painted.stored_cells(data, case) for case in theirs.index}
    ours = {case: cells.score(fit(cells.molecules)) for case, cells in stored.items()}
    print(pd.DataFrame(ours, SCORES).T.join(theirs[SCORES], rsuffix="_authors").round(3))


def together_and_alone(cells):
    truth, number = true_latents(cells), cells.molecules["cell"].cat.codes

    def score(chosen):
        found = fitted_latents(fit(cells.molecules[number.isin(chosen)]))
        return scores_by_cell(found, truth.of_cells(chosen))

    alone = [score([cell]) for cell in range(20)]
    for n_cells in (1, 2, 3, 5, 10, 15, 20):
        yield "joint", n_cells, *score(range(n_cells))
        yield "independent", n_cells, *np.mean(alone[:n_cells], axis=0)


def joint():
    """The first 1 to 20 cells of ten data sets, fitted together and one by one."""
    simulate, rows = simulator(), []
    for intensity, repeat in product((100, 300), range(10)):
        cells = simulate(20, intensity=intensity, random_state=intensity + repeat)
        rows += [(intensity, *row) for row in together_and_alone(cells)]
    keys = ["intensity_scale", "model", "cells"]
    paper_figures.joint(beside_published(rows, keys, "fishfactor_multi_cell_benchmark"))


def growth():
    """Seconds for a fit, as a mean of five data sets, up to ten times the paper's sizes."""
    simulate = simulator()
    fit(simulate(2).molecules)  # Loads the compiled code.
    for setting, sizes in {
        "intensity": (*INTENSITIES, 4000),
        "n_factors": range(2, 8),
        "n_cells": (10, 20, 30, 40, 50, 500),
    }.items():
        for size in sizes:
            runs = []
            for seed in range(5):
                cells = simulate(**{"n_cells": 1, setting: size}, random_state=seed)
                seconds = best_time(partial(fit, cells.molecules, cells.weights.shape[1]), 1)
                runs.append((len(cells.molecules), seconds))
            molecules, seconds = np.mean(runs, axis=0)
            print(f"{setting:9} {size:4} {molecules:9,.0f} molecules {seconds:6.3f} s")


def thousand():
    """One fit to 1,000 cells of 100 genes."""
    cells = simulator()(1000, 100)
    fits = {"factorloom": fitted_latents(fit(cells.molecules))}
    fits |= {f"NMF, {bins} x {bins}": binned_nmf(cells.molecules, bins) for bins in (5, 10)}
    table = {name: scores(found, true_latents(cells)) for name, found in fits.items()}
    print(pd.DataFrame({**table, "paper": (0.996, 0.852)}, SCORES).T.round(4))


def seeds():
    """Agreement between ten fits to the same twenty cells, at each intensity."""
    simulate = simulator()
    cases = {f"intensity {i}": (simulate(intensity=i).molecules, 3) for i in INTENSITIES}
    cases["7 factors"] = simulate(n_factors=7).molecules, 7
    if HAS_DATA:
        cases["3T3, 2 cells"] = papers_genes(), 3
    for name, (molecules, n_factors) in cases.items():
        grids = grids_over(molecules)
        models = (fit(molecules, n_factors, random_state=seed) for seed in range(10))
        fits = [fitted_latents(model, grids) for model in models]
        pairs = np.array([scores(*pair) for pair in combinations(fits, 2)])
        print(f"{name:14} least {pairs.min(axis=0).round(5)}, mean {pairs.mean(axis=0).round(5)}")
    print("paper          least [0.9992 0.958], mean [0.9998 0.977]  (weight r, factor r)")


def papers_genes():
    molecules = fibroblasts("2cells_205genes")
    return molecules[molecules["gene"].isin(reference("fishfactor_3t3_weights")["gene"])]


def grids_over(molecules):
    """For each cell, the pixel centres of a square around its molecules."""
    by_cell = molecules.groupby("cell", observed=True)[["x", "y"]]
    low, high = by_cell.min(), by_cell.max()
    centres, sides = (low + high) / 2, (high - low).max(axis=1)
    return {c: centres.loc[c].to_numpy() + (UNIT_SQUARE - 0.5) * sides[c] for c in low.index}


def whole_cell_nmf(molecules, genes, n_factors):
    """The control: weights from log-normalised counts, which hold no positions."""
    counts = pd.crosstab(molecules["cell"], molecules["gene"], normalize="index")
    nmf = NMF(min(n_factors, len(counts)), init="nndsvd", max_iter=50_000, random_state=0)
    return pd.DataFrame(nmf.fit(np.log1p(1e4 * counts[genes])).components_.T, genes)


def dendrogram_clusters(weights, n_clusters):
    """The paper's clustering: average linkage."""
    return pd.Series(fcluster(linkage(weights, "average"), n_clusters, "maxclust"), weights.index)


def agreement(clusters, classes):
    """Genes in the cluster matched with their class, and the adjusted Rand index (0 by chance)."""
    classes = classes[classes.index.isin(clusters.index)]
    table = pd.crosstab(clusters[classes.index], classes).to_numpy()
    right = table[linear_sum_assignment(-table)].sum()
    return f"{right}/{len(classes)}, {adjusted_rand_score(classes, clusters[classes.index]):.2f}"


def clusters():
    """Gene clusters in 3T3 cells, against the lists of Eng et al. and the paper's own fit."""
    lists = reference("eng2019_gene_lists").drop_duplicates("gene").set_index("gene")["list"]
    eng = lists.str.split("_").str[0]
    paper = reference("fishfactor_3t3_weights").set_index("gene")
    two, many = fibroblasts("2cells_205genes"), fibroblasts("225cells_8genes")
    models, rows = {}, {}
    for name, (molecules, genes, n) in {
        "2 cells, 104 genes": (two, paper.index, 3),
        "2 cells, 205 genes": (two, None, 3),
        "225 cells, 8 genes": (many, None, 2),
    }.items():
        model = models[name] = fit(molecules, n, genes=genes)
        control = whole_cell_nmf(molecules, model.weights_.index, n)
        for method, found in {
            "average linkage": dendrogram_clusters(model.weights_ / model.weights_.max(), n),
            "gene_clusters()": model.gene_clusters(),
            "whole-cell NMF": dendrogram_clusters(control, n),
        }.items():
            rows[name, method] = agreement(found, eng), agreement(found, paper["cluster"])
    print(pd.DataFrame(rows, ["Eng et al.", "the paper's clusters"]).T.to_string())

    model, theirs = models["2 cells, 104 genes"], paper.filter(regex=r"^w\d")
    r = np.corrcoef(theirs.T, model.weights_.loc[paper.index].T)[:3, 3:]
    ours = model.weights_.loc[paper.index].iloc[:, linear_sum_assignment(-r)[1]]
    print(f"\nWeight r with the paper's: {flat_r(theirs.values, peak_one(ours.values, 0)):.2f}")
    print(theirs.corrwith(ours.set_axis(theirs.columns, axis=1)).round(2).to_string())
    paper_figures.fibroblasts(model, ours, theirs, paper["eng2019"])


def projection():
    """The last fifth of the cells: projected on the others' weights, against a fit to all."""
    cases = {"simulated, 25 cells": (simulator()(25).molecules, 3)}
    if HAS_DATA:
        many = fibroblasts("225cells_8genes")
        some = many[many["cell"].isin(many["cell"].unique()[:25])]
        cases["3T3, 2 cells, 104 genes"] = papers_genes(), 3
        cases["3T3, 15 cells, 161 genes"] = fibroblasts("15cells_161genes"), 3
        cases |= {f"3T3, 25 cells, 8 genes, {n} factors": (some, n) for n in (2, 3)}
    rows = {}
    for name, (molecules, n_factors) in cases.items():
        cells = molecules["cell"].unique()
        is_new = molecules["cell"].isin(cells[len(cells) * 4 // 5 :])
        model = fit(molecules[~is_new], n_factors)
        new = molecules[is_new & molecules["gene"].isin(model.weights_.index)]
        grids = grids_over(new)
        full = fitted_latents(fit(molecules, n_factors), grids)
        for method, found in {
            "project()": fitted_latents(model.project(new), grids),
            "least squares": least_squares_projection(model.weights_, new, grids),
        }.items():
            factors, inside = found.matched_to(full).factors, full.factors > 0
            rows[name, method] = [flat_r(factors[at], full.factors[at]) for at in (..., inside)]
    print(pd.DataFrame(rows, ["factor_r", "inside the cells"]).T.round(3).to_string())
    print("The paper, by least squares on 25 3T3 cells of 104 genes: 0.72")


SIMULATIONS = (single, recheck, joint, growth, thousand, seeds, projection)
EXPERIMENTS = {run.__name__: run for run in (*SIMULATIONS, authors, clusters)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    with threadpool_limits(1):
        EXPERIMENTS[parser.parse_args().experiment]()

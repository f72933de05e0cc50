"""Calibration, power and time of the comparisons of groups.

Run it with any of: groups, halves, sparse, overall, slopes, time. By default all.
"""

import argparse
import tempfile
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from measure import best_time, public_data, time_and_memory
from slides import Slide

import factorloom as fl
from factorloom.cells.experiments import (
    move_genes,
    move_into_nucleus,
    shuffle_genes,
    simulate_samples,
)
from factorloom.cells.simulate import draw_weights

REAL = (
    "merfish_u2os_30cells",
    "seqfish_3t3_2cells_205genes",
    "seqfish_3t3_15cells_161genes",
    "merfish_mop_3d",
    "xenium_breast_3d",
    "merscope_mouse_brain",
)


def under(tables):
    p_values = pd.concat(tables)["p_value"].dropna()
    shares = (f"{(p_values < level).mean():.2%} under {level}" for level in (0.05, 0.001))
    return f"{', '.join(shares)}, of {len(p_values):,}"


def experiment(seed, n_moved=0, variation=0.0, abundance=False, new_pattern=False):
    """Four samples a side, of 25 cells of 2,000 molecules."""
    random = np.random.default_rng(seed)
    weights, amounts = draw_weights(100, 3, random), random.lognormal(size=100)
    moved = move_genes(weights, np.arange(n_moved), random)
    if new_pattern:
        weights = np.pad(draw_weights(100, 2, random), [(0, 0), (0, 1)])
        moved = weights + np.outer(np.arange(100) < n_moved, [0, 0, 1])
    by_sample = np.repeat([weights, moved], 4, axis=0)
    by_sample *= random.lognormal(0, variation, by_sample.shape)
    by_sample /= by_sample.sum(axis=2, keepdims=True)
    # Genes of one factor rise together, which changes most how well each factor is fitted.
    changed = amounts * random.lognormal(size=100) * np.where(weights[:, 2] > 0.5, 4, 1)
    amounts = [amounts] * 4 + [changed if abundance else amounts] * 4
    molecules = simulate_samples(by_sample, amounts, random_state=seed)
    return molecules.assign(condition=molecules["sample"] // 4)


def groups(seeds):
    cases = {
        "10 genes move": {"n_moved": 10},
        "10 genes move, and samples vary": {"n_moved": 10, "variation": 0.2},
        "10 genes move to a focus that controls lack": {"n_moved": 10, "new_pattern": True},
        "samples vary": {"variation": 0.3},
        "abundance changes": {"abundance": True},
    }
    for name, case in cases.items():
        n_moved, tables = case.get("n_moved", 0), []
        for seed in seeds:
            molecules = experiment(seed, **case)
            tables.append(fl.FISHFactor(3).fit(molecules).compare(molecules, "condition", "sample"))
        called = np.array([table["q_value"] < 0.05 for table in tables])
        right, wrong = called[:, :n_moved].sum(axis=1), called[:, n_moved:].sum(axis=1)
        rate = np.mean(wrong / np.maximum(right + wrong, 1))
        print(
            f"{name}: found {right.mean():.2f} (at least 9 in {(right >= 9).sum()} of {len(seeds)} "
            f"runs); {wrong.sum()} false calls, FDR {rate:.3f}"
            f"; unmoved genes: {under(table[n_moved:] for table in tables)}"
        )


def halves(seeds):
    for name in REAL:
        molecules, outlines = tidy(name)
        cell, cells = pd.factorize(molecules["cell"])
        if len(cells) >= 8:
            model = fl.FISHFactor(3).fit(molecules, outlines=outlines)
            lots = (np.random.default_rng(seed).permutation(len(cells))[cell] for seed in seeds)
            split = [molecules.assign(half=lot % 2, part=lot % 8) for lot in lots]
            for replicate in ("cell", "part"):
                tables = (
                    model.compare(each, "half", replicate, outlines=outlines) for each in split
                )
                print(f"{name}, random halves, by {replicate}:", under(tables))

    molecules = tidy("seqfish_msc_49cells")[0]
    molecules["source"] = molecules["cell"].astype(str).str[:3]
    table = fl.FISHFactor(3).fit(molecules).compare(molecules, "source")
    called = table.loc[table["q_value"] < 0.05, "gene"]
    print(
        f"stem cells of 3 sources: {table['p_value'].count()} genes tested; differ: {list(called)}"
    )


def tidy(name):
    """A set of real cells, and the path of their outlines."""
    folder = public_data() / "cells/tidy"
    return pd.read_parquet(folder / f"{name}.parquet"), folder / f"{name}_outlines.parquet"


def with_values(molecules, **by_cell):
    return molecules.join(pd.DataFrame(by_cell), on="cell")


def levels(comparisons):
    """Of comparisons in which nothing differs."""
    comparisons = list(comparisons)
    n_wrong = sum((found.table["q_value"] < 0.05).any() for found in comparisons)
    overall = pd.concat(found.overall for found in comparisons)["p_value"] < 0.05
    return (
        f"genes {under(found.table for found in comparisons)}; a call in {n_wrong} of "
        f"{len(comparisons)} runs; overall {overall.sum()} of {len(overall)} under 0.05"
    )


def sparse(seeds):
    """Cleaned tissue, in as many groups as it has cell types, and of the same unequal sizes."""
    for name in ("merscope_mouse_brain", "xenium_breast_3d"):
        molecules, outlines = tidy(name)
        model = fl.FISHFactor(3).fit(molecules, outlines=outlines)
        types, random = model.cells_["type"], np.random.default_rng(0)
        lots = [pd.Series(random.permutation(types), types.index) for _ in seeds]
        tables = (with_values(molecules, lot=lot) for lot in lots)
        found = (model.comparison(table, "lot", outlines=outlines) for table in tables)
        print(f"{name}, types shuffled among cells:", levels(found))

        # Shuffled genes would spoil the types, so these keep their spill-over.
        model = fl.FISHFactor(3, spillover="keep").fit(molecules, outlines=outlines)
        tables = (with_values(shuffle_genes(molecules, seed), lot=types) for seed in seeds)
        found = (model.compare(table, "lot", outlines=outlines) for table in tables)
        print("  true types, genes shuffled in each cell:", under(found))


def overall(seeds):
    """Random halves of real cells, in one of which molecules move or are left out."""
    for name in ("merfish_u2os_30cells", "xenium_breast_3d"):
        molecules, outlines = tidy(name)
        molecules = molecules.sample(min(len(molecules), 60_000), random_state=0)
        model = fl.FISHFactor(1, spillover="keep").fit(molecules)
        nuclear = molecules.groupby("gene", observed=True)["in_nucleus"].transform("mean")
        is_cytoplasmic = (nuclear < nuclear.median()).to_numpy(bool, na_value=False)
        cell, cells = pd.factorize(molecules["cell"])
        results = []
        for seed in seeds:
            random = np.random.default_rng(seed)
            lot = random.permutation(len(cells))[cell] % 6
            table, treated = molecules.assign(sample=lot, half=lot % 2), lot % 2 == 1
            lost = treated & (random.random(len(table)) < 0.75)
            cases = {
                "no change": table,
                "all genes fall fourfold": table[~lost],
                "cytoplasmic genes fall fourfold": table[~(lost & is_cytoplasmic)],
                "half move into the nucleus": move_into_nucleus(table, treated / 2, seed),
            }
            for (case, changed), shapes in product(cases.items(), (outlines, None)):
                found = model.comparison(changed, "half", outlines=shapes).overall
                results.append(found.assign(case=case, outlines=shapes is not None))
        results = pd.concat(results).assign(called=lambda rows: rows["p_value"] < 0.05)
        print(name)
        print(results.groupby(["case", "measure", "outlines"])[["called", "shift"]].mean().round(3))


def smooth_field(cells, random):
    """Three waves with a length of about half the slide's width."""
    places = cells[["x", "y"]] / np.ptp(cells[["x", "y"]].to_numpy(), axis=0).max()
    return np.cos(places @ random.normal(0, 9, (2, 3)) + random.uniform(0, 7, 3)).sum(axis=1)


def slopes(seeds):
    random = np.random.default_rng(0)
    for name in ("merscope_mouse_brain", "xenium_breast_3d"):
        molecules, outlines = tidy(name)
        model = fl.FISHFactor(3).fit(molecules, outlines=outlines)
        tables = (with_values(molecules, wave=smooth_field(model.cells_, random)) for _ in seeds)
        found = (model.comparison(table, "wave", outlines=outlines) for table in tables)
        print(f"{name}, a smooth random predictor:", levels(found))
        model = fl.FISHFactor(3, spillover="keep").fit(molecules, outlines=outlines)
        tables = (shuffle_genes(molecules, seed) for seed in seeds)
        found = (model.compare(table, "area", outlines=outlines) for table in tables)
        print("  area, genes shuffled in each cell:", under(found))

    by_count, by_dose = [], []
    for seed in seeds:
        # Cells keep from a twentieth to all of their molecules.
        molecules = fl.simulate_cells(100, molecules=1000, random_state=seed).molecules
        kept = np.geomspace(0.05, 1, 100)[random.permutation(100)][molecules["cell"].cat.codes]
        molecules = molecules.assign(kept=kept)[random.random(len(kept)) < kept]
        by_count.append(fl.FISHFactor(3).fit(molecules).comparison(molecules, "kept"))

        weights = draw_weights(100, 3, random)
        moved = move_genes(weights, np.arange(10), random)
        by_sample = [weights + dose * (moved - weights) for dose in np.linspace(0, 1, 8)]
        molecules = simulate_samples(by_sample, np.ones((8, 100)), 5, random_state=seed)
        molecules["dose"] = molecules["sample"] / 7
        by_dose.append(fl.FISHFactor(3).fit(molecules).compare(molecules, "dose")["q_value"] < 0.05)
    print("simulated, the predictor sets the number of molecules:", levels(by_count))
    right, wrong = np.sum(by_dose, axis=0)[:10].sum(), np.sum(by_dose, axis=0)[10:].sum()
    print(f"10 genes move with dose: found {right / len(seeds):.2f}; {wrong} false calls")


def time(seeds):
    molecules = experiment(0)
    model = fl.FISHFactor(3).fit(molecules)
    calls = {
        "fit": lambda: fl.FISHFactor(3).fit(molecules),
        "test_genes": lambda: fl.test_genes(molecules),
        "compare": lambda: model.compare(molecules, "condition", "sample"),
    }
    for name, call in calls.items():
        print(f"{name}, 400,000 molecules of 100 genes: {best_time(call, 3):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        slide, path = Slide(20_000), Path(folder) / "slide.parquet"
        slide.write(path)
        sheet = pd.DataFrame({"cell": slide.cells.to_pylist(), "part": np.arange(20_000) % 8})
        source = fl.read_molecules(path, cells=sheet.assign(half=sheet["part"] % 2))
        calls = {
            "fit": lambda: model.fit(source),
            "test_genes": lambda: fl.test_genes(source),
            "compare": lambda: model.compare(source, "half", "part"),
        }
        for n_groups in (10, 100):
            lots = fl.read_molecules(path, cells=sheet.assign(lot=sheet.index % n_groups))
            calls[f"compare {n_groups} groups"] = partial(model.compare, lots, "lot")
        for name, call in calls.items():
            seconds, megabytes = time_and_memory(call)
            print(
                f"{name}, 5 million molecules of 5,000 genes: {seconds:.1f} s, {megabytes:.0f} MB"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (groups, halves, sparse, overall, slopes, time)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Cells are the unit")
    for part in arguments.parts:
        parts[part](range(arguments.seeds))

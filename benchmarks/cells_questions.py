"""Calibration, power and time of the gene tests and the comparisons of groups.

Run it with any of: genes, groups, real, time. By default all, which takes a quarter of an hour.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from measure import best_time, public_data, time_and_memory
from slides import Slide

import factorloom as fl
from factorloom.cells.experiments import (
    move_genes,
    repeat_detections,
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


def genes(seeds):
    for n_cells, n_genes, size in ((60, 100, 2000), (2000, 300, 100), (200, 5000, 100)):
        molecules = fl.simulate_cells(n_cells, n_genes, molecules=size).molecules
        shuffled = [shuffle_genes(molecules, seed) for seed in seeds]
        print(f"{n_cells} cells of {size} molecules, {n_genes} genes")
        print("  shuffled:", under(map(fl.test_genes, shuffled)))
        twins = (repeat_detections(table, 2, 0.05, seed) for seed, table in enumerate(shuffled))
        print("  and each detected three times:", under(map(fl.test_genes, twins)))
    for pattern, share in (("nucleus", 0.15), ("edge", 0.25), ("focus", 0.3)):
        weights = np.tile([1.0, 0], (100, 1))
        weights[:10] = 1 - share, share
        truth = {"patterns": ("uniform", pattern), "weights": weights, "abundance": np.ones(100)}
        for n_cells, size in ((60, 2000), (1000, 100)):
            drawn = (
                fl.simulate_cells(n_cells, molecules=size, random_state=seed, **truth)
                for seed in seeds[:5]
            )
            called = np.array([fl.test_genes(each.molecules)["q_value"] < 0.05 for each in drawn])
            print(
                f"{share:.0%} in the {pattern}, {n_cells} cells of {size}: found "
                f"{called[:, :10].mean():.0%} of them, {called[:, 10:].mean():.1%} of the rest"
            )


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


def real(seeds):
    folder = public_data() / "cells/tidy"
    for name in REAL:
        molecules = pd.read_parquet(folder / f"{name}.parquet")
        outlines = folder / f"{name}_outlines.parquet"
        table = fl.test_genes(molecules, outlines=outlines)
        print(
            f"{name}: {(table['q_value'] < 0.05).sum()} of {len(table)} genes have a pattern, "
            f"first {', '.join(table.nsmallest(3, 'p_value')['gene'])}"
        )
        shuffled = (shuffle_genes(molecules, seed) for seed in seeds)
        print("  shuffled:", under(fl.test_genes(each, outlines=outlines) for each in shuffled))
        cell, cells = pd.factorize(molecules["cell"])
        if len(cells) >= 8:
            model = fl.FISHFactor(3).fit(molecules, outlines=outlines)
            lots = (np.random.default_rng(seed).permutation(len(cells))[cell] for seed in seeds)
            split = [molecules.assign(half=lot % 2, part=lot % 8) for lot in lots]
            for replicate in (None, "part"):
                tables = (
                    model.compare(each, "half", replicate, outlines=outlines) for each in split
                )
                print(f"  random halves, by {replicate or 'cell'}:", under(tables))

    molecules = pd.read_parquet(folder / "seqfish_msc_49cells.parquet")
    molecules["source"] = molecules["cell"].astype(str).str[:3]
    table = fl.FISHFactor(3).fit(molecules).compare(molecules, "source")
    called = table.loc[table["q_value"] < 0.05, "gene"]
    print(
        f"stem cells of 3 sources: {table['p_value'].count()} genes tested; differ: {list(called)}"
    )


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
        for name, call in calls.items():
            seconds, megabytes = time_and_memory(call)
            print(
                f"{name}, 5 million molecules of 5,000 genes: {seconds:.1f} s, {megabytes:.0f} MB"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (genes, groups, real, time)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Cells are the unit")
    for part in arguments.parts:
        parts[part](range(arguments.seeds))

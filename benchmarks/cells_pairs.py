"""Level and power of the test for pairs of genes, and the factors' words on real cells.

Run it with any of: level, power, real, words, size. By default all.
"""

import argparse
import tracemalloc

import numpy as np
import pandas as pd
from measure import public_data

import factorloom as fl
from factorloom.cells.experiments import repeat_detections, shuffle_genes
from factorloom.report.cell_words import factor_name, leading_genes

REAL = (
    "merfish_u2os_30cells",
    "seqfish_3t3_2cells_205genes",
    "seqfish_3t3_15cells_161genes",
    "seqfish_3t3_20cells_50genes",
    "seqfish_3t3_225cells_8genes",
    "seqfish_msc_49cells",
    "merfish_mop_3d",
    "xenium_breast_3d",
    "merscope_mouse_brain",
)


def real_cells(name):
    path = public_data() / "cells" / "tidy" / f"{name}.parquet"
    outlines = path.with_stem(f"{name}_outlines")
    return pd.read_parquet(path), outlines if outlines.exists() else None


def pairs_of(molecules, outlines=None, **settings):
    model = fl.FISHFactor(**settings).fit(molecules, outlines=outlines)
    return model.gene_pairs(molecules, outlines=outlines)


def show_level(name, table):
    p_values, ratio = table["p_value"], table["observed"].sum() / table["expected"].sum()
    print(
        f"{name}: {len(table):,} pairs, ratio {ratio:.3f}, {(p_values < 0.05).mean():.2%} under "
        f"0.05, {(p_values < 0.001).mean():.3%} under 0.001, "
        f"{(table['q_value'] < 0.05).sum()} called",
        flush=True,
    )


def in_foci(molecules, width, size=8):
    """Half of each gene's molecules in foci of its own, which are independent of other genes'."""
    random = np.random.default_rng(0)
    lots = random.random(len(molecules))
    seeds = molecules[lots > 1 - 0.5 / size]
    foci = seeds.loc[seeds.index.repeat(size)]
    x, y = random.normal(0, width, (2, len(foci)))
    foci = foci.assign(x=foci["x"] + x, y=foci["y"] + y)
    return pd.concat([molecules[lots < 0.5], foci], ignore_index=True)


def planted(molecules, pairs, share, error):
    """This share of each second gene's molecules moved next to the first's, in their own cell."""
    random, places = np.random.default_rng(0), molecules[["x", "y"]].to_numpy(float)
    rows = molecules.groupby(["cell", "gene"], observed=True).indices
    for cell in molecules["cell"].unique():
        for first, second in pairs:
            hosts, guests = (rows.get((cell, gene), np.empty(0, int)) for gene in (first, second))
            guests = guests[random.random(len(guests)) < share][: len(hosts)]
            hosts = random.choice(hosts, len(guests), replace=False)
            places[guests] = places[hosts] + random.normal(0, error, (len(guests), 2))
    return molecules.assign(x=places[:, 0], y=places[:, 1])


def level():
    dense = fl.simulate_cells(60, 100).molecules
    show_level("60 cells of 2,000", pairs_of(dense, n_factors=3))
    show_level("With repeats", pairs_of(repeat_detections(dense, 0.5, 0.02), n_factors=3))
    for width in (0.1, 0.4, 1.0):
        show_level(f"With foci of sd {width}", pairs_of(in_foci(dense, width), n_factors=3))
    pure = np.tile(np.eye(3), (4, 1))
    for n_cells, each in ((60, 2000), (1500, 100), (4000, 30)):
        drawn = fl.simulate_cells(n_cells, molecules=each, weights=pure).molecules
        table = pairs_of(drawn, n_factors=3)
        show_level(f"12 genes of one factor each, {each} a cell", table)
        print(f"  The highest ratio is {table['ratio'].max():.2f}")
    sparse = fl.simulate_cells(1000, 1000, molecules=200).molecules
    show_level("1,000 genes, 200 a cell", pairs_of(sparse, n_factors=3))
    deep = fl.simulate_cells(40, 50, patterns=["apical", "basal", "nucleus"], dimensions=3)
    show_level("In 3-D", pairs_of(deep.molecules, n_factors=3, dimensions=3))
    for name in REAL:
        molecules, outlines = real_cells(name)
        show_level(f"{name}, shuffled", pairs_of(shuffle_genes(molecules), outlines, n_factors=3))


def power():
    cases = [
        ("60 cells of 2,000", fl.simulate_cells(60, 100).molecules, 0.1),
        ("600 cells of 100", fl.simulate_cells(600, 100, molecules=100).molecules, 0.1),
        ("U2-OS, shuffled", shuffle_genes(real_cells(REAL[0])[0]), 2.0),
    ]
    for name, molecules, error in cases:
        genes = sorted(gene for gene in molecules["gene"].unique() if "notarget" not in gene)
        truth = set(zip(genes[:40:2], genes[1:40:2], strict=True))
        for share in (0.05, 0.2):
            table = pairs_of(planted(molecules, sorted(truth), share, error), n_factors=3)
            called = table[table["q_value"] < 0.05]
            found = set(zip(called["gene_1"], called["gene_2"], strict=True))
            right, wrong = len(found & truth), len(found - truth)
            print(f"{name}, {share:.0%} moved: {right} of 20, {wrong} false", flush=True)


def real():
    for name in REAL:
        table = pairs_of(*real_cells(name))
        show_level(f"{name}, radius {table.attrs['radius']:.3g}", table)
        for row in table.nsmallest(10, "p_value").query("q_value < 0.05").itertuples():
            print(f"  {row.gene_1} and {row.gene_2}: ratio {row.ratio:.2f}, q {row.q_value:.2g}")


def words():
    """Each word beside its leading genes' nuclear share, and that of their cells' molecules."""
    for name, spillover in [("xenium_breast_3d", "keep"), *((name, "auto") for name in REAL)]:
        molecules, outlines = real_cells(name)
        model = fl.FISHFactor(spillover=spillover).fit(molecules, outlines=outlines)
        flags = molecules.get("in_nucleus", pd.Series(np.nan, molecules.index)).astype(float)
        in_cell = flags.groupby(molecules["cell"], observed=True).transform("mean")
        print(f"{name}, spillover={spillover}")
        for factor in model.weights_:
            genes = leading_genes(model, factor)
            own = molecules["gene"].isin(genes)
            shares = f"{flags[own].mean():.2f} nuclear, against {in_cell[own].mean():.2f}"
            print(f"  {factor_name(model, factor)} ({', '.join(genes)}): {shares}", flush=True)


def size():
    molecules = fl.simulate_cells(600, 5000, molecules=1000).molecules
    model = fl.FISHFactor(3).fit(molecules)
    tracemalloc.start()
    table = model.gene_pairs(molecules)
    show_level(f"5,000 genes, {tracemalloc.get_traced_memory()[1] / 1e9:.1f} GB at most", table)
    tracemalloc.stop()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (level, power, real, words, size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        parts[part]()

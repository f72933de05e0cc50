"""The level, the words and the cost of `test_genes`: the figures of docs/genes.md.

python benchmarks/genes_accuracy.py level words real speed [--seeds N]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from genes_peers import even_spread, polygons
from measure import public_data
from slides import Slide

import factorloom as fl
from factorloom.cells.experiments import repeat_detections, shuffle_genes

REAL = (
    "merfish_u2os_30cells",
    "seqfish_3t3_2cells_205genes",
    "merfish_mop_3d",
    "xenium_breast_3d",
    "merscope_mouse_brain",
)
SIMULATED = {"dense": (15, 100, 2000), "sparse": (300, 300, 60), "rare genes": (100, 5000, 100)}


def tidy(name):
    folder = public_data() / "cells/tidy"
    return [pd.read_parquet(folder / f"{name}{end}.parquet") for end in ("", "_outlines")]


def print_level(name, tables):
    table = pd.concat(tables).dropna(subset="p_value")
    shares = ", ".join(f"{(table['p_value'] < p).mean():.2%} under {p}" for p in (0.05, 0.001))
    print(f"{name}: {shares}; {(table['q_value'] < 0.05).sum()} of {len(table)} called")


def evenly(molecules, outlines, seed):
    """The same genes in the same cells, spread evenly."""
    random, shapes = np.random.default_rng(seed), polygons(outlines)["cell"]
    parts = [
        own[["gene", "cell"]].assign(
            **dict(zip("xy", even_spread(shapes[cell], len(own), random).T, strict=True))
        )
        for cell, own in molecules.groupby("cell", observed=True)
    ]
    return pd.concat(parts, ignore_index=True)


def one_gene_a_cell(molecules, genes):
    own = np.take(genes, pd.factorize(molecules["cell"])[0] % len(genes))
    return molecules[molecules["gene"].astype(str) == own]


def with_foci(molecules, genes, seed, size=8, sd=0.1):
    """Half of these genes' molecules, gathered in foci around some of them."""
    random, table = np.random.default_rng(seed), molecules.sample(frac=1, random_state=seed)
    places = table[["x", "y"]].to_numpy(float, copy=True)
    for (_, gene), rows in table.groupby(["cell", "gene"], observed=True).indices.items():
        if gene in genes:
            foci = rows[: round(len(rows) / 2 / size) * size].reshape(-1, size)
            places[foci] = random.normal(places[foci[:, :1]], sd, (*foci.shape, 2))
    return table.assign(x=places[:, 0], y=places[:, 1])


def level(seeds):
    for name in REAL:
        molecules, outlines = tidy(name)
        shuffled = (shuffle_genes(molecules, seed) for seed in seeds)
        print_level(f"{name}, shuffled", (fl.test_genes(m, outlines=outlines) for m in shuffled))
    for name, (n_cells, n_genes, size) in SIMULATED.items():
        molecules = fl.simulate_cells(n_cells, n_genes, molecules=size).molecules
        shuffled = [shuffle_genes(molecules, seed) for seed in seeds]
        print_level(f"{name}, shuffled", map(fl.test_genes, shuffled))
        twins = (repeat_detections(each, 2, 0.05) for each in shuffled)
        print_level(f"{name}, each detected three times", map(fl.test_genes, twins))
    for name in ("merfish_u2os_30cells", "xenium_breast_3d"):
        molecules, outlines = tidy(name)
        spread = [
            evenly(molecules.iloc[:: 1 + len(molecules) // 50_000], outlines, s) for s in seeds
        ]
        for note, given in (("outlines", outlines), ("no outlines", None)):
            tables = (fl.test_genes(m, outlines=given, against="even") for m in spread)
            print_level(f"{name}, even, {note}", tables)
    # Each gene is alone in five cells.
    cells = [
        fl.simulate_cells(500, 1, molecules=100, patterns=["uniform"], random_state=s)
        for s in seeds
    ]
    for extra in (0, 2):
        alone = [
            repeat_detections(
                c.molecules.assign(gene=c.molecules["cell"].cat.codes % 100), extra, 0.05
            )
            for c in cells
        ]
        print_level(f"one gene a cell, {extra} repeats", map(fl.test_genes, alone))
    tissues = [fl.simulate_tissue(2000, 200, 5, patterns=False, random_state=s) for s in seeds]
    for by in (None, "type"):
        print_level(
            f"cleaned tissue, by {by}", (fl.test_genes(t.molecules, by=by) for t in tissues)
        )


def words(seeds):
    patterns = ("uniform", "nucleus", "perinuclear", "cytoplasm", "edge", "focus")
    truth = np.array(["uniform"] * 30 + [*patterns[1:], "foci of eight"] * 5)
    for share in (1, 0.5):
        weights = share * (truth[:, None] == patterns)
        weights[:, 0] += 1 - weights.sum(axis=1)
        options = {"patterns": patterns, "weights": weights, "abundance": np.ones(len(truth))}
        found = []
        for seed in seeds:
            cells = fl.simulate_cells(30, random_state=seed, **options)
            focal = cells.weights.index[truth == "foci of eight"]
            table = fl.test_genes(with_foci(cells.molecules, focal, seed), outlines=cells.outlines)
            found += list(table.set_index("gene")["pattern"][cells.weights.index])
        print(f"\nWith a share of {share} in the pattern")
        print(pd.crosstab(np.tile(truth, len(seeds)), np.array(found)).to_string())


def real(_):
    columns = ["gene", "pattern", "nuclear_fraction", "expected_nuclear_fraction", "q_value"]
    for name in REAL:
        molecules, outlines = tidy(name)
        table = fl.test_genes(molecules, outlines=outlines).sort_values("p_value")
        called = table[table["q_value"] < 0.05]
        first = called.set_index("gene")["pattern"].head(4).to_dict()
        print(f"{name}: {len(called)} of {len(table)} called; first {first}")
    molecules, outlines = tidy(REAL[0])
    alone = one_gene_a_cell(molecules, ["MALAT1", "TLN1", "THBS1"])
    print(fl.test_genes(alone, outlines=outlines)[columns].to_string())
    print(fl.test_genes(alone)[columns].to_string())
    lung = fl.test_genes(public_data() / "cells/vendor/cosmx_legacy_lung12")
    print(lung.loc[lung["gene"] == "NEAT1", columns])


def speed(_):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "slide.parquet"
        Slide(20_000).write(path)
        for test in (True, False, True):  # the first compiles
            start = time.process_time()
            fl.FISHFactor(1, n_jobs=1).fit(path, test_genes=test)
            print(f"A fit with test_genes={test}: {time.process_time() - start:.1f} CPU seconds")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (level, words, real, speed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    for name in given.parts:
        parts[name](range(given.seeds))

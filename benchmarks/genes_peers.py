"""The test of each gene's localisation beside ELLA and Bento, on the same cells and genes.

python benchmarks/genes_peers.py [--keep DIR]

ELLA and bento-tools are sought in the interpreters that ELLA_PYTHON and BENTO_PYTHON name, or else
in this one. With --keep, a peer's results stay in DIR and serve again for the same input.

Each set of real outlines is filled in two ways. "shuffled" deals gene labels at random to a cell's
real molecules: the null of a test against the cell's other molecules, but not of one against an
even spread, such as ELLA's. "even" spreads as many molecules evenly: a null of both. Some genes
then have a share of their molecules moved into a pattern.

The level is the share of null genes with p < 0.05. Power is taken at the threshold that 5% of the
null genes pass, whatever the level. Times are CPU seconds without imports or compilation.
"""

import argparse
import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from measure import public_data

import factorloom as fl

# The file, and the number of cells in a draw.
SAMPLES = {
    "U2-OS": ("merfish_u2os_30cells", 10),
    "3T3": ("seqfish_3t3_15cells_161genes", 10),
    "breast": ("xenium_breast_3d", 30),
}
NULLS = ("even", "shuffled")
REAL_GENES = (None, "U2-OS", 0)  # the key of the case that keeps its own genes
DRAWS = 2
MOST_MOLECULES = 2000  # taken from one cell
# Of a gene's n molecules, a share of strength / sqrt(n) moves, so that samples are about as hard.
STRENGTHS = {"nuclear": 1.5, "perinuclear": 1.5, "peripheral": 1.5, "polar": 3, "foci": 1.5}
TRUTH = pd.Series(["null"] * 100 + [*STRENGTHS] * 20).rename("gene{:03}".format)
REGION = 0.2  # the share of a cell's area that a perinuclear, peripheral or polar pattern covers
FOCUS = 0.02  # the standard deviation of a focus, over the root of the cell's area
LEVEL = 0.05

# A program defines compute(molecules, outlines), which returns a table. Each folder holds a case.
FRAME = """
import os, sys, time
import numpy as np, pandas as pd
{program}
for folder in sys.argv[1:]:
    os.chdir(folder)
    tables = [pd.read_csv(name, dtype=dict(cell=str)) for name in ("molecules.csv", "outlines.csv")]
    start = time.process_time()
    result = compute(*tables)
    result.assign(seconds=time.process_time() - start).to_csv("result.csv", index=False)
"""
ELLA = """
import shapely
from ELLA import ELLA
def compute(molecules, outlines):
    rings = {key: ring[["x", "y"]].to_numpy() for key, ring in outlines.groupby(["kind", "cell"])}
    cells, genes = sorted(set(molecules["cell"])), sorted(set(molecules["gene"]))
    centres = {cell: shapely.Polygon(rings["nucleus", cell]).centroid for cell in cells}
    expr = molecules.assign(
        type="all",
        umi=1,
        centerX=molecules["cell"].map({cell: centres[cell].x for cell in cells}),
        centerY=molecules["cell"].map({cell: centres[cell].y for cell in cells}),
        sc_total=molecules.groupby("cell")["gene"].transform("size"),
    )
    np.random.seed(0)
    ella = ELLA()
    ella.load_data(data_dict=dict(
        expr=expr, types=["all"], cells={"all": cells}, genes={"all": genes}, cells_all=cells,
        cell_poly={cell: rings["cell", cell] for cell in cells},
    ))
    ella.register_cells()
    ella.nhpp_prepare()
    ella.nhpp_fit()
    ella.weighted_density_est()
    ella.compute_pv()
    radius = np.linspace(0.001, 0.999, 100)
    density = np.array(ella.weighted_lam_est["all"]) * radius
    return pd.DataFrame(dict(
        gene=genes, p_value=ella.pv_cauchy_tl["all"], peak=ella.scores["all"],
        mean_radius=density @ radius / density.sum(axis=1),
    ))
"""
BENTO = """
import bento, dask, geopandas, shapely
from spatialdata import SpatialData, models
dask.config.set(scheduler="synchronous")  # or the work would be done, untimed, in other processes
def compute(molecules, outlines):
    # Bento finds a molecule's cell by position, so cells of different fields must not overlap.
    # Its features depend on the unit, so cells get the size in pixels of those that it ships.
    width = outlines[outlines["kind"] == "cell"].groupby("cell")["x"].agg(np.ptp).median()
    step = 2 * np.ptp(outlines["x"])
    shifts = {cell: step * n for n, cell in enumerate(outlines["cell"].unique())}
    for table in (molecules, outlines):
        table["x"] += table["cell"].map(shifts)
        table[["x", "y"]] *= 450 / width
    shapes = {}
    for kind, rings in outlines.groupby("kind"):
        polygons = {cell: shapely.Polygon(ring[["x", "y"]]) for cell, ring in rings.groupby("cell")}
        frame = geopandas.GeoDataFrame(geometry=geopandas.GeoSeries(polygons))
        shapes[kind + "_boundaries"] = models.ShapesModel.parse(frame)
    points = molecules[["x", "y"]].assign(feature_name=molecules["gene"].astype("category"))
    points = models.PointsModel.parse(points, feature_key="feature_name")
    data = bento.io.prep(SpatialData(points={"transcripts": points}, shapes=shapes))
    bento.tl.lp(data)
    found = data["table"].uns
    table = found["lpp"].merge(found["cell_boundaries_feature_name_features"])
    return table.rename(columns={"cell_boundaries": "cell", "feature_name": "gene"})
"""
PEERS = {"Bento": ("bento", BENTO), "ELLA": ("ELLA", ELLA)}
RNAFOREST = ["cell_edge", "cytoplasmic", "none", "nuclear", "nuclear_edge"]


def ours(molecules, outlines, null):
    """factorloom's table. `null` is "shuffled", "even", or None for real genes."""
    return fl.test_genes(molecules, outlines=outlines)


def here(molecules, outlines, null):
    ours(molecules, outlines, null)  # compiles
    start = time.process_time()
    table = ours(molecules, outlines, null)
    return table.assign(seconds=time.process_time() - start).set_index("gene")


def elsewhere(peer, cases, keep):
    """A peer's table for each case, or none if it has some to compute and is not installed."""
    package, program = PEERS[peer]
    folders = {}
    for key, (molecules, outlines) in cases.items():
        texts = [table.to_csv(index=False) for table in (molecules, outlines)]
        digest = hashlib.sha256("".join([program, *texts]).encode()).hexdigest()[:12]
        folder = folders[key] = keep.resolve() / f"{peer}-{digest}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "molecules.csv").write_text(texts[0])
        (folder / "outlines.csv").write_text(texts[1])
    if missing := [folder for folder in folders.values() if not (folder / "result.csv").exists()]:
        python = os.environ.get(f"{peer.upper()}_PYTHON", sys.executable)
        seek = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
        if subprocess.run([python, "-c", seek]).returncode:
            print(f"{peer}: skipped, as {python} needs {package}")
            return {}
        words = [python, "-c", FRAME.format(program=program), *missing]
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
    return {
        key: pd.read_csv(folder / "result.csv", dtype={"cell": str}, index_col="gene")
        for key, folder in folders.items()
    }


def real_cells(name, n_cells, random, most=MOST_MOLECULES):
    """Molecules inside their outlines, and the outlines, of cells that enclose a nucleus."""
    folder = public_data() / "cells/tidy"
    molecules = pd.read_parquet(folder / f"{name}.parquet", columns=["x", "y", "gene", "cell"])
    outlines = pd.read_parquet(folder / f"{name}_outlines.parquet")
    shapes = polygons(outlines).dropna()
    shapes = shapes[shapely.covers(shapes["cell"], shapes["nucleus"])]
    parts = []
    for label, cell, _ in shapes.sample(n_cells, random_state=random).itertuples():
        own = molecules[molecules["cell"] == label]
        own = own[shapely.contains_xy(cell, own["x"], own["y"])]
        parts.append(own.sample(min(most, len(own)), random_state=random))
    molecules = pd.concat(parts, ignore_index=True)
    return molecules, outlines[outlines["cell"].isin(molecules["cell"])]


def polygons(outlines):
    """A row for each cell, with its outline and that of its nucleus."""
    rings = outlines.groupby(["cell", "kind"], observed=True)[["x", "y"]]
    return rings.apply(shapely.Polygon).unstack()[["cell", "nucleus"]]


def even_spread(polygon, n, random):
    low, high = np.reshape(polygon.bounds, (2, 2))
    points = np.empty((0, 2))
    while len(points) < n:
        drawn = random.uniform(low, high, (n, 2))
        points = np.vstack([points, drawn[shapely.contains_xy(polygon, drawn)]])
    return points[:n]


def regions(cell, nucleus, random):
    """Points spread evenly over the cell, and over the region of each radial pattern."""
    places = even_spread(cell, 5000, random)
    n = int(REGION * len(places))
    inside = shapely.contains_xy(nucleus, places)
    cytoplasm = places[~inside]
    to_nucleus = shapely.distance(nucleus, shapely.points(cytoplasm))
    to_edge = shapely.distance(cell.boundary, shapely.points(places))
    return places, {
        "nuclear": places[inside],
        "perinuclear": cytoplasm[to_nucleus.argsort()[:n]],
        "peripheral": places[to_edge.argsort()[:n]],
    }


def planted(molecules, outlines, null, random):
    """As many molecules in the same cells, of genes that have the patterns in TRUTH."""
    per_gene = len(molecules) / len(TRUTH)
    parts = []
    for label, cell, nucleus in polygons(outlines).itertuples():
        points = molecules.loc[molecules["cell"] == label, ["x", "y"]].to_numpy(float)
        if null == "even":
            points = even_spread(cell, len(points), random)
        genes = random.choice(TRUTH.index, len(points))
        places, radial = regions(cell, nucleus, random)
        for gene, pattern in TRUTH[TRUTH != "null"].items():
            own = np.flatnonzero(genes == gene)
            moved = own[random.random(len(own)) < STRENGTHS[pattern] / np.sqrt(per_gene)]
            if not len(moved):
                continue
            if pattern == "foci":
                # One focus in a cell, at one of the gene's molecules.
                region = random.normal(points[own[0]], FOCUS * np.sqrt(cell.area), (1000, 2))
                region = region[shapely.contains_xy(cell, region)]
            elif pattern == "polar":
                # Each cell has its own direction.
                along = places @ random.normal(size=2)
                region = places[along > np.quantile(along, 1 - REGION)]
            else:
                region = radial[pattern]
            points[moved] = random.choice(region, len(moved), replace=False)
        parts.append(pd.DataFrame(points, columns=["x", "y"]).assign(gene=genes, cell=label))
    return pd.concat(parts, ignore_index=True)


def flagged(molecules, outlines):
    nuclei = molecules["cell"].map(polygons(outlines)["nucleus"])
    return molecules.assign(in_nucleus=shapely.contains_xy(nuclei, molecules["x"], molecules["y"]))


def classified(table):
    """RNAforest's probabilities, without the zeros that it gives for a single molecule."""
    return table.dropna()[["cell", *RNAFOREST]]


def bento_score(table, molecules):
    """The largest of a gene's z scores over the columns of a table with a row a gene and cell.

    Bento has no test. Each value is taken from the mean of its cell, and summed over cells with
    the root of the number of molecules as its weight. The null genes give the mean and the scale.
    """
    table = table.set_index("cell", append=True)
    counts = molecules.groupby(["gene", "cell"]).size().reindex(table.index)
    centred = table - table.groupby("cell").transform("mean")
    sums = centred.mul(np.sqrt(counts), axis=0).groupby("gene").sum()
    sums /= np.sqrt(table.notna().mul(counts, axis=0).groupby("gene").sum())
    null = sums[TRUTH[sums.index] == "null"]
    return ((sums - null.mean()) / null.std()).abs().max(axis=1)


def power(score):
    """Of each pattern, above the score that 5% of null genes pass. An untested gene is missed."""
    score = score.reindex(TRUTH.index).fillna(-np.inf)
    threshold = score[TRUTH == "null"].quantile(1 - LEVEL, interpolation="lower")
    found = (score > threshold).groupby(TRUTH).mean()[list(STRENGTHS)]
    return {**found, "all": found.mean()}


def rows(tool, table, molecules):
    seconds = table["seconds"].iloc[0]
    if tool == "Bento":
        parts = {
            "Bento, RNAforest": classified(table),
            "Bento, features": table.drop(columns=["seconds", *RNAFOREST]),
        }
        for name, part in parts.items():
            yield {"tool": name, **power(bento_score(part, molecules)), "seconds": seconds}
    else:
        level = (table["p_value"].reindex(TRUTH.index)[TRUTH == "null"] < LEVEL).mean()
        yield {"tool": tool, "level": level, **power(-table["p_value"]), "seconds": seconds}


def print_tests(found, cases):
    table = pd.DataFrame(
        {"null": key[0], "sample": key[1], **row}
        for key in itertools.product(NULLS, SAMPLES, range(DRAWS))
        for tool, tables in found.items()
        for row in rows(tool, tables[key], cases[key][0])
    ).set_index(["null", "sample", "tool"])
    print(f"Genes in each of {DRAWS} draws:", TRUTH.value_counts().to_dict())
    for levels in (["null", "sample", "tool"], ["null", "tool"]):
        print("\nMean level, power and CPU seconds")
        means = table.groupby(levels, sort=False).mean()
        print(means.to_string(float_format="{:.3f}".format, na_rep="-"))


def nuclear_scores(tool, table):
    if tool == "ELLA":
        return {"-peak": -table["peak"], "-mean radius": -table["mean_radius"]}
    if tool == "Bento":
        return {"mean nuclear probability": classified(table)["nuclear"].groupby("gene").mean()}
    if "nuclear_fraction" in table:
        return {"nuclear_fraction": table["nuclear_fraction"]}
    return {"-outward": -table["outward"]}


def print_agreement(tables):
    apex = pd.read_csv(public_data() / "cells/reference/fazal2019_apexseq.csv")
    apex = apex.pivot_table("weight", "target", "source")
    scores = pd.DataFrame(
        {
            f"{tool}, {name} ({table['seconds'].iloc[0]:.2f} s)": score
            for tool, table in tables.items()
            for name, score in nuclear_scores(tool, table).items()
        }
    )
    references = {
        "nucleus - cytosol": apex["Nucleus"] - apex["Cytosol"],
        "nucleus": apex["Nucleus"],
    }
    scores = scores[scores.index.isin(apex.index)].dropna()
    print(f"\nSpearman correlation with APEX-seq's enrichments, over {len(scores)} U2-OS genes")
    spearman = {name: scores.corrwith(each, method="spearman") for name, each in references.items()}
    print(pd.DataFrame(spearman).round(2).to_string())


def make_cases():
    """Molecules and outlines, by null, sample and draw."""
    # Every U2-OS cell that has a nucleus, whole.
    whole = real_cells(SAMPLES["U2-OS"][0], 28, np.random.default_rng(0), most=np.inf)
    cases = {REAL_GENES: whole}
    for draw in range(DRAWS):
        random = np.random.default_rng(draw)
        for sample, (name, n_cells) in SAMPLES.items():
            molecules, outlines = real_cells(name, n_cells, random)
            for null in NULLS:
                cases[null, sample, draw] = planted(molecules, outlines, null, random), outlines
    return {key: (flagged(*case), case[1]) for key, case in cases.items()}


def main(keep):
    cases = make_cases()
    peers = {peer: elsewhere(peer, cases, keep) for peer in PEERS}
    found = {"factorloom": {key: here(*case, null=key[0]) for key, case in cases.items()}}
    found |= {peer: tables for peer, tables in peers.items() if tables}
    for sample in SAMPLES:
        size = np.mean([len(cases["even", sample, draw][0]) for draw in range(DRAWS)])
        print(f"{sample}: {SAMPLES[sample][1]} cells and {size:,.0f} molecules in a draw")
    print_tests(found, cases)
    print_agreement({tool: tables[REAL_GENES] for tool, tables in found.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a folder for the peers' results")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().keep or Path(scratch))

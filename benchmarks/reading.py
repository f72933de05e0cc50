"""Time the molecule readers against PyArrow's and pandas' own handling of the same data.

python benchmarks/reading.py [xenium] [frames] [text] [slide] [outlines] [--scale N]
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from measure import best_time, time_and_memory

from factorloom.backend import Backend
from factorloom.cells.store import CellStore, Selection
from factorloom.io.molecules.outlines import read_outlines
from factorloom.io.molecules.reader import read_molecules
from factorloom.tissue.origins import read_whole

XENIUM_COLUMNS = [
    *("x_location", "y_location", "z_location"),
    *("feature_name", "cell_id", "qv", "overlaps_nucleus"),
]


def xenium_tables(n_rows, n_cells, n_genes, in_fields):
    """Xenium-like rows, a million at a time: field by field as written, or in random order."""
    rng = np.random.default_rng(0)
    numbers = rng.choice(1 << 32, n_cells, replace=False)
    letters = (numbers[:, None] >> np.arange(0, 32, 4) & 15).astype(np.uint8) + ord("a")
    ids = pa.array([*np.char.add(letters.view("S8")[:, 0].astype(str), "-1"), "UNASSIGNED"])
    controls = [f"NegControlProbe_{number:05}" for number in range(n_genes // 50)]
    genes = pa.array([f"GENE{number}" for number in range(n_genes)] + controls)
    for start in range(0, n_rows, 1_000_000):
        size = min(1_000_000, n_rows - start)
        cell = rng.integers(n_cells, size=size)
        if in_fields:
            field = (start + np.arange(size)) * n_cells // n_rows // 1000
            cell = np.minimum(1000 * field + cell % 1000, n_cells - 1)
        cell[rng.random(size) < 0.15] = n_cells
        x, y, z, quality = rng.random((4, size), np.float32)
        yield pa.table(
            {
                "transcript_id": np.arange(start, start + size, dtype=np.uint64),
                "cell_id": ids.take(cell),
                "overlaps_nucleus": (z < 0.4).astype(np.uint8),
                "feature_name": genes.take(rng.integers(len(genes), size=size)),
                "x_location": 10_000 * x,
                "y_location": 10_000 * y,
                "z_location": 20 * z,
                "qv": np.minimum(40, 120 * quality),
            }
        )


def write(path, tables, writer_type=pq.ParquetWriter):
    first = next(tables)
    with writer_type(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
    return path


def stream(source, **options):
    molecules = read_molecules(source, **options)
    return sum(map(len, molecules.batches())), molecules.cell_table


def xenium(folder, scale):
    for in_fields, order in ((True, "field by field"), (False, "in random order")):
        tables = xenium_tables(int(1e7 * scale), int(5e4 * scale), 5000, in_fields)
        path = write(folder / "transcripts.parquet", tables)
        bare = best_time(lambda path=path: pq.read_table(path, columns=XENIUM_COLUMNS), 3)
        ours = best_time(lambda path=path: stream(path), 3)
        print(
            f"{1e7 * scale:,.0f} Xenium rows from Parquet, {order}: {ours:.2f} s; "
            f"PyArrow alone {bare:.2f} s; ratio {ours / bare:.2f} (at most 3)"
        )
        every = Selection(genes=None, min_mean_count=0, min_molecules=10, dimensions=2)
        ours = best_time(
            lambda path=path, every=every: CellStore(
                read_whole(read_molecules(path), Backend()), every
            ),
            3,
        )
        print(f"  and grouped into blocks of cells: {ours:.2f} s; ratio {ours / bare:.2f}")


def text(folder, scale):
    tables = xenium_tables(int(3e6 * scale), int(15e3 * scale), 5000, in_fields=True)
    path = write(folder / "transcripts.csv", tables, pyarrow.csv.CSVWriter)
    options = pyarrow.csv.ConvertOptions(include_columns=XENIUM_COLUMNS)
    bare = best_time(lambda: pyarrow.csv.read_csv(path, convert_options=options), 2)
    ours = best_time(lambda: stream(path), 2)
    print(f"{3e6 * scale:,.0f} Xenium rows from CSV: {ours:.2f} s; PyArrow alone {bare:.2f} s")


def frames(folder, scale):
    rng = np.random.default_rng(0)
    size = int(3.9e6 * scale)
    gene, cell = rng.integers(100, size=size), np.sort(rng.integers(1000, size=size))
    x, y = rng.random((2, size))
    names = np.array([f"name_{number}" for number in range(1000)], object)
    forms = {
        "categoricals": lambda codes: pd.Categorical.from_codes(codes, names),
        "integers": lambda codes: codes,
        "shared Python strings": lambda codes: pd.Series(names[codes], dtype=object),
        "separate Python strings": lambda codes: pd.Series(names.astype(str)[codes], dtype=object),
        "Arrow strings": lambda codes: pd.array(pa.array(names).take(codes), "string[pyarrow]"),
    }
    for label, form in forms.items():
        frame = pd.DataFrame({"x": x, "y": y, "gene": form(gene), "cell": form(cell)})
        ours = best_time(lambda frame=frame: stream(frame))
        bare = best_time(lambda frame=frame: [pd.factorize(frame[c]) for c in ("gene", "cell")], 2)
        print(
            f"{size:,} rows of a DataFrame, {label}: {1e3 * ours:.0f} ms; "
            f"pandas.factorize of both {1e3 * bare:.0f} ms"
        )


def count_kept(path):
    return stream(path)[0]


def slide(folder, scale):
    """A million cells in random order; the same part ten times over makes the larger table."""
    n_rows = int(2.5e7 * scale)
    (store := folder / "slide.parquet").mkdir()
    first = write(store / "part.0.parquet", xenium_tables(n_rows, 10**6, 5000, in_fields=False))
    for n_parts in (1, 10):
        for number in range(1, n_parts):
            (store / f"part.{number}.parquet").hardlink_to(first)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, megabytes = time_and_memory(lambda: fresh.submit(count_kept, store).result())
        print(f"{n_parts * n_rows:,} rows in a new process: {seconds:.1f} s, {megabytes:.0f} MB")


def outline_tables(n_cells, radius):
    """Ragged rings of 25 vertices on a grid, as Xenium stores them."""
    rng = np.random.default_rng(0)
    for cell in np.array_split(np.arange(n_cells), n_cells // 40_000 + 1):
        rings = (
            radius * rng.uniform(0.7, 1, (len(cell), 24)) * np.exp(np.pi / 12 * np.arange(24) * 1j)
        )
        rows, columns = np.divmod(cell, int(np.sqrt(n_cells)) + 1)
        vertices = (10 * (rows + 1j * columns)[:, None] + rings[:, np.arange(25) % 24]).ravel()
        names = pa.array(np.char.mod("%08x-1", cell)).take(np.arange(len(vertices)) // 25)
        x, y = vertices.real.astype("f4"), vertices.imag.astype("f4")
        label = np.repeat(cell + 1, 25)
        yield pa.table({"cell_id": names, "vertex_x": x, "vertex_y": y, "label_id": label})


def outlines(folder, scale):
    n_cells = int(1e6 * scale)
    side = int(np.sqrt(n_cells)) + 1
    write(folder / "cell_boundaries.parquet", outline_tables(n_cells, 5))
    write(folder / "nucleus_boundaries.parquet", outline_tables(n_cells, 2))
    few = next(outline_tables(1, 5))
    stream(pd.DataFrame({"x": [0], "y": [0], "gene": 0}), outlines=few)  # compiles
    found = []
    seconds, megabytes = time_and_memory(lambda: found.append(read_outlines(folder)))
    print(f"{n_cells:,} cells and nuclei of 25 vertices: {seconds:.1f} s, {megabytes:.0f} MB")
    x, y = 10 * side * np.random.default_rng(0).random((2, 5_000_000))
    points = pd.DataFrame({"x": x, "y": y, "gene": 0})
    seconds = best_time(lambda: stream(points, outlines=found[0]), 1)
    print(f"{len(points):,} molecules in random order assigned to them: {seconds:.2f} s")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (xenium, frames, text, slide, outlines)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.cases:
            cases[name](Path(scratch), arguments.scale)

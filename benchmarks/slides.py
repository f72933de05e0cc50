"""A simulated slide of any size, written piece by piece. Rows are in random order."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from factorloom.cells.simulate import draw_weights

PIECE, VERTICES = 1_000_000, 25


class Slide:
    """Elliptical cells. Factor 1 is the nucleus, 2 the cytoplasm, and each other one a focus."""

    def __init__(self, n_cells, molecules=250, n_genes=5000, n_factors=3):
        random = np.random.default_rng(0)
        genes = [f"gene_{number}" for number in range(n_genes)]
        self.weights = pd.DataFrame(draw_weights(n_genes, n_factors, random), genes)
        rates = self.weights.to_numpy() * random.lognormal(size=(n_genes, 1))
        self.kinds = _lottery(rates.ravel(), 1 << 22)
        self.lots = _lottery(random.lognormal(sigma=0.3, size=n_cells), 20 * n_cells)
        self.n_rows, self.side = n_cells * molecules, int(np.ceil(np.sqrt(n_cells)))
        self.turns, self.sides = random.random((2, n_cells), np.float32) * np.float32(2 * np.pi)
        self.genes = pa.array(genes)
        self.cells = pa.array([f"c{number:07}-1" for number in range(n_cells)])

    def piece(self, start):
        random, size = np.random.default_rng(start), min(PIECE, self.n_rows - start)
        n_factors = self.weights.shape[1]
        gene, factor = np.divmod(random.choice(self.kinds, size), np.int32(n_factors))
        cell = random.choice(self.lots, size)
        area, angle = random.random((2, size), np.float32)
        radius = np.sqrt(np.where(factor == 1, 0.2 + 0.8 * area, 0.2 * area))
        radius[factor > 1] /= 2
        angle *= 2 * np.pi
        side = self.sides[cell] + (2 * np.pi * factor / max(n_factors - 2, 1)).astype(np.float32)
        away = np.float32(0.72) * (factor > 1)
        along = radius * np.cos(angle) + away * np.cos(side)
        across = radius * np.sin(angle) + away * np.sin(side)
        x, y = self.on_slide(cell, along, across)
        return pa.table(
            {"x": x, "y": y, "gene": self.genes.take(gene), "cell": self.cells.take(cell)}
        )

    def on_slide(self, cell, along, across):
        """Points of the unit disc, in their cells."""
        along, across, turn = 7 * along, 5 * across, self.turns[cell]
        cos, sin = np.cos(turn), np.sin(turn)
        row, column = (15 * index.astype(np.float32) for index in np.divmod(cell, self.side))
        return column + along * cos - across * sin, row + along * sin + across * cos

    def write_outlines(self, path):
        """Cells and nuclei, with as many vertices as Xenium gives them."""
        angle = np.linspace(0, 2 * np.pi, VERTICES, dtype=np.float32)
        cell = np.repeat(np.arange(len(self.cells)), VERTICES)
        along, across = np.tile([np.cos(angle), np.sin(angle)], len(self.cells))
        parts = []
        for kind, radius in (("cell", 1), ("nucleus", 0.2**0.5)):
            x, y = self.on_slide(cell, radius * along, radius * across)
            columns = {"cell": self.cells.take(cell), "kind": pa.repeat(kind, len(x))}
            parts.append(pa.table({**columns, "x": x, "y": y}))
        pq.write_table(pa.concat_tables(parts), path)

    def write(self, path):
        """As Parquet or CSV, by the suffix."""
        starts = range(0, self.n_rows, PIECE)
        opener = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pq.ParquetWriter
        with opener(path, self.piece(0).schema) as writer, ThreadPoolExecutor(1) as pool:
            writing = pool.submit(int)
            for piece in map(self.piece, starts):
                writing.result()
                writing = pool.submit(writer.write_table, piece)
            writing.result()


def _lottery(rates, n_lots):
    """Each index as often as its rate says, so that a draw is one look-up."""
    counts = np.rint(rates / rates.sum() * n_lots).astype(int)
    return np.repeat(np.arange(len(rates), dtype=np.int32), counts)

"""Simulated experiments of several samples, and negative controls made from any molecules."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from factorloom.cells.arrays import Floats, Integers
from factorloom.cells.simulate import simulate_cells


def simulate_samples(
    weights: Sequence[Floats],
    abundance: Sequence[Floats],
    n_cells: int = 25,
    *,
    random_state: int | None = 0,
    **options: Any,
) -> pd.DataFrame:
    """The molecules of a sample for each of `weights` and `abundance`, numbered in `sample`.

    The options are those of `simulate_cells`.
    """
    seeds = np.random.default_rng(random_state).integers(1 << 31, size=len(weights))
    tables = []
    for index, (own, amounts, seed) in enumerate(zip(weights, abundance, seeds, strict=True)):
        drawn = simulate_cells(
            n_cells, weights=own, abundance=amounts, random_state=seed, **options
        )
        cell = drawn.molecules["cell"].cat.codes.astype(int) + index * n_cells
        tables.append(drawn.molecules.assign(cell=cell, sample=index))
    return pd.concat(tables, ignore_index=True)


def move_genes(
    weights: Floats, genes: Integers | slice, random: np.random.Generator, by: float = 0.5
) -> Floats:
    """Move these rows part of the way to a factor, drawn from all but their leading one."""
    moved, n_factors = np.array(weights), weights.shape[1]
    leading = moved[genes].argmax(axis=1)
    target = (leading + random.integers(1, n_factors, len(leading))) % n_factors
    moved[genes] += by * (np.eye(n_factors)[target] - moved[genes])
    return moved


def shuffle_genes(molecules: pd.DataFrame, random_state: int | None = 0) -> pd.DataFrame:
    """Shuffle the genes within each cell, which leaves no gene a pattern of its own."""
    cell = pd.factorize(molecules["cell"])[0]
    lots = np.random.default_rng(random_state).random(len(cell))
    rows = np.empty(len(cell), int)
    rows[np.argsort(cell, kind="stable")] = np.lexsort((lots, cell))
    return molecules.assign(gene=molecules["gene"].array.take(rows))


def move_into_nucleus(
    molecules: pd.DataFrame, chance: Floats | float, random_state: int | None = 0
) -> pd.DataFrame:
    """Move each cytoplasmic molecule, with this chance, to between two nuclear ones of its cell."""
    random, cell = np.random.default_rng(random_state), pd.factorize(molecules["cell"])[0]
    is_nuclear = molecules["in_nucleus"].to_numpy(bool, na_value=False)
    nuclear = np.flatnonzero(is_nuclear)[np.argsort(cell[is_nuclear], kind="stable")]
    counts = np.bincount(cell[nuclear], minlength=cell.max() + 1)
    moves = ~is_nuclear & (counts[cell] > 1) & (random.random(len(cell)) < chance)
    first = (counts.cumsum() - counts)[cell[moves]]
    ends = nuclear[first + random.integers(counts[cell[moves]], size=(2, len(first)))]
    places = molecules[["x", "y"]].to_numpy(float, copy=True)
    places[moves] = places[ends].mean(axis=0)
    flags = molecules["in_nucleus"].mask(moves, True)
    return molecules.assign(x=places[:, 0], y=places[:, 1], in_nucleus=flags)


def repeat_detections(
    molecules: pd.DataFrame, extra: float, error: float, random_state: int | None = 0
) -> pd.DataFrame:
    """Detect each molecule `extra` more times on average, with this error in x and in y."""
    random = np.random.default_rng(random_state)
    times = 1 + random.poisson(extra, len(molecules))
    table = molecules.iloc[np.repeat(np.arange(len(molecules)), times)].reset_index(drop=True)
    x, y = random.normal(0, error, (2, len(table)))
    return table.assign(x=table["x"] + x, y=table["y"] + y)

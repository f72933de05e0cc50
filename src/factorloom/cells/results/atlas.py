"""All of a model's fitted cells, and answers for tables of points that lie in any of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.cells.passes.arrays import Floats
from factorloom.cells.results.fitted import FittedBlock, Located, Rows
from factorloom.errors import InputError, name_some
from factorloom.io.molecules.vendors import UNASSIGNED
from factorloom.io.results.records import Record
from factorloom.io.tables.labels import encode_labels
from factorloom.streaming.shelf import map_arrays
from factorloom.threads import block_threads

# Points answered at once, which bounds the memory for temporaries.
CHUNK = 1 << 15
# Bytes of fitted cells that a model holds in memory. The rest are read from disk as needed.
MOST_HELD = 32_000_000


class Atlas:
    """Finds a cell's block by its name.

    Parameters
    ----------
    blocks : the fitted blocks' trees. Each is read, and put in `factor_order`, when asked for.
    names : every cell that the fit saw.
    homes : for each of those, its block and its place in the block; -1 if it was skipped.
    """

    def __init__(
        self,
        blocks: Sequence[Record],
        factor_order: Rows,
        names: pd.Index,
        homes: NDArray[np.int32],
    ) -> None:
        self.blocks, self.factor_order, self.names, self.homes = blocks, factor_order, names, homes

    @classmethod
    def of(cls, blocks: Sequence[Record], factor_order: Rows, names: pd.Index) -> "Atlas":
        homes = np.full((len(names), 2), -1, np.int32)
        for index, block in enumerate(blocks):
            cells = np.asarray(block["cells"])
            homes[cells, 0], homes[cells, 1] = index, np.arange(len(cells))
        return cls(blocks, factor_order, names, homes)

    def block(self, index: int) -> FittedBlock:
        tree = map_arrays(np.asarray, self.blocks[index])
        return FittedBlock.from_tree(tree).reordered(self.factor_order)

    def __iter__(self) -> Iterator[FittedBlock]:
        return map(self.block, range(len(self.blocks)))

    def log_scales(self) -> tuple[pd.Index, Floats]:
        """The fitted cells in order, and their log scales (cells, factors, scales)."""
        rows = np.concatenate([block["cells"] for block in self.blocks])
        scales = np.concatenate([block["log_scales"] for block in self.blocks])
        return self.names[np.sort(rows)], scales[np.argsort(rows)][:, self.factor_order]

    def find(self, cell: object) -> tuple[FittedBlock, int]:
        """A fitted cell's block, and its place there."""
        index, place = self._homes_of(pd.Series([cell]))[0]
        if index < 0:
            raise InputError(f"Cell {str(cell)!r} was not fitted: see skipped_cells_.")
        return self.block(index), int(place)

    def evaluate(
        self,
        points: pd.DataFrame,
        dimensions: int,
        n_values: int,
        answer: Callable[[FittedBlock, Located, Rows], Floats],
        n_jobs: int | None,
    ) -> Floats:
        """Call `answer(block, located, rows)` for all points. Those of no fitted cell get NaN."""
        require_columns(points, ["cell", *"xyz"[:dimensions]])
        axes = [_finite(points[name]) for name in "xyz"[:dimensions]]
        index, place = self._homes_of(points["cell"], points.get("sample")).T
        # NumPy sorts narrow integers in linear time.
        order = np.argsort((index + 1).astype(np.min_scalar_type(len(self.blocks))), kind="stable")
        starts = np.cumsum(np.bincount(index + 1, minlength=len(self.blocks) + 1))
        values = np.full((len(points), n_values), np.nan)

        def fill(needed: int) -> None:
            block, own = self.block(needed), order[starts[needed] : starts[needed + 1]]
            for rows in np.split(own, range(CHUNK, len(own), CHUNK)):
                located = block.locate(place[rows], *(axis[rows] for axis in axes))
                values[rows] = answer(block, located, rows).reshape(len(rows), -1)

        with block_threads(n_jobs) as run:
            list(run(fill, np.flatnonzero(np.diff(starts)).tolist()))
        return values

    def _homes_of(self, cells: pd.Series, samples: pd.Series | None = None) -> NDArray[np.int32]:
        codes, labels = encode_labels(cells)
        rows = self.names.get_indexer(labels)
        if samples is not None and (rows < 0).any():
            # Where samples share ids, the fit named each cell <sample>:<id>.
            sample, sample_labels = encode_labels(samples)
            known = (codes >= 0) & (sample >= 0)
            pair, pairs = pd.factorize(codes[known].astype(np.int64) << 32 | sample[known])
            own = labels[pairs >> 32]
            named = self.names.get_indexer(sample_labels[pairs & 0xFFFFFFFF] + ":" + own)
            codes = codes.copy()
            codes[known] = len(labels) + pair
            rows = np.append(rows, np.where(named < 0, rows[pairs >> 32], named))
            labels = labels.append(own)
        used = np.bincount(codes + 1, minlength=len(labels) + 1)[1:] > 0
        unknown = used & (rows < 0) & ~labels.isin(UNASSIGNED)
        if unknown.any():
            raise InputError(
                f"The model holds no cell {name_some(labels[unknown].unique())}; its cells are "
                f"{name_some(self.names, 3)}. For other cells, use project() first."
            )
        homes = np.where(rows[:, None] < 0, -1, self.homes[rows])
        return np.vstack([homes, np.full((1, 2), -1, np.int32)]).take(codes, axis=0)


def require_columns(table: pd.DataFrame, names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in table.columns]:
        raise InputError(
            f"The points lack the column {name_some(missing)}; they have {name_some(table, 20)}."
        )


def _finite(column: pd.Series) -> NDArray[Any]:
    values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if not np.isfinite(values).all():
        row = int(np.argmin(np.isfinite(values)))
        raise InputError(
            f"Column {column.name!r} has the non-finite value {column.iloc[row]} in row "
            f"{column.index[row]}. Correct or remove such rows."
        )
    return values

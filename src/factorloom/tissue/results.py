"""Every molecule's origin, and the counts and tables that follow from those."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from scipy import sparse

from factorloom.codes import TEXT
from factorloom.compiling import compiled
from factorloom.io.output import replacing
from factorloom.streaming import Batch, HeldMolecules, map_arrays
from factorloom.tissue.cleaning import SectionModel
from factorloom.tissue.layout import UNIT, Floats, Integers, Section
from factorloom.tissue.origins import find_origins, gather_cells, given_table

AMBIENT = "ambient or false"
# The window of molecules that the report draws reaches this many cell radii from its middle.
WINDOW, MOST_IN_WINDOW = 7, 30_000
COUNTED_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class SectionOrigins:
    """The origins of all held molecules. Cells are numbered as in `held.cells`."""

    held: HeldMolecules
    model: SectionModel
    section: Section | None
    # For each held batch: `native`; `type`, -1 if ambient; `source`, -1 if no cell is clear.
    origins: list[Batch]
    cell_types: Integers
    foreign_share: Floats

    @classmethod
    def of(
        cls, held: HeldMolecules, model: SectionModel, section: Section | None
    ) -> "SectionOrigins":
        n, cells = int(held.lengths.sum()), []
        native, kind, source = np.zeros(n, "f4"), np.full(n, -1, "i1"), np.full(n, -1, "i4")
        if section is None or model.parameters is None:
            source = held.cell_numbers.take(
                np.concatenate([batch["cell"] for batch in held.batches])
            )
            native[source >= 0] = 1
        else:
            for tile in find_origins(section, model.parameters):
                native[tile.rows], kind[tile.rows] = tile.native, tile.type
                source[tile.rows] = tile.source
                cells.append(tile.cells)
        by_cell = gather_cells(cells, len(held.cells))
        spill_buffer, columns = (
            held.spill_buffer(),
            {"native": native, "type": kind, "source": source},
        )
        origins: list[Batch] = [
            {name: spill_buffer.keep(column[start:end]) for name, column in columns.items()}
            for start, end in pairwise([0, *held.lengths.cumsum().tolist()])
        ]
        return cls(held, model, section, origins, *by_cell)

    def batches(self) -> Iterator[dict[str, Any]]:
        """The held batches, with their `holder`, `native`, `type` and `source`."""
        numbers = self.held.cell_numbers
        for batch, stored in zip(self.held.batches, self.origins, strict=True):
            origins = map_arrays(np.asarray, stored)
            yield {**batch, **origins, "holder": numbers.take(batch["cell"])}

    def by_input_row(self) -> pd.DataFrame:
        """A row that was dropped on reading, or is in no cell, is native to none."""
        n_rows = self.held.source.n_rows
        native, (kind, source) = np.zeros(n_rows), np.full((2, n_rows), -1, np.int32)
        for batch in self.batches():
            rows = np.asarray(batch["row"])
            native[rows], kind[rows], source[rows] = batch["native"], batch["type"], batch["source"]
        return pd.DataFrame(
            {
                "native": native,
                "type": pd.Categorical.from_codes(kind, self.model.types.rename(None)),
                "cell": pd.Categorical.from_codes(source, self.held.cell_names.rename(None)),
            }
        )


@dataclass(frozen=True)
class Summary:
    counts: sparse.csr_array
    cells: pd.DataFrame
    flows: pd.DataFrame
    uncleaned: pd.DataFrame
    examples: pd.DataFrame


def summarise(judged: SectionOrigins) -> Summary:
    n_cells, types, genes = len(judged.held.cells), judged.model.types, judged.held.gene_names
    gene_number = judged.held.gene_numbers
    # The last row, and the last column of the flows, take the type -1.
    flows = np.zeros((len(types) + 1, len(types) + 1), np.int64)
    uncleaned = np.zeros((len(types) + 1, len(genes)), np.int64)
    removed, received = np.zeros((2, n_cells + 1), np.int64)
    named = judged.model.named(judged.cell_types)
    window, examples = _window(judged), []
    for batch in judged.batches():
        gene, moves = gene_number.take(batch["gene"]), (batch["holder"], batch["source"])
        sums = flows, uncleaned, removed, received
        _add_up(*moves, gene, batch["type"], named["type"].codes.astype(np.intp), *sums)
        examples.append(_in_window(batch, gene, window))
    before = judged.held.by_cell[judged.held.cells]
    after = before - removed[:-1] + received[:-1]
    found = {
        **named,
        "foreign_share": judged.foreign_share,
        "molecules": before,
        "removed": removed[:-1],
        "received": received[:-1],
        "cleaned": after,
    }
    if judged.section is not None:
        found |= dict(zip("xy", judged.section.layout.centres.T, strict=True))
    given = given_table(judged.held).rename(columns=lambda n: f"{n}_given" if n in found else n)
    return Summary(
        _count_matrix(judged, gene_number, after),
        given.assign(**found),
        pd.DataFrame(flows[:-1], types, pd.Index([*types, AMBIENT], name="origin")),
        pd.DataFrame(uncleaned[:-1], types, genes),
        _examples(judged, pd.concat(examples)),
    )


def _count_matrix(
    judged: SectionOrigins, gene_number: Integers, totals: Integers
) -> sparse.csr_array:
    """List each cell's genes, and then count them a few cells at a time."""
    starts, n_genes = np.append(0, totals.cumsum()), len(judged.held.genes)
    listed, cursor = np.empty(starts[-1], np.min_scalar_type(max(n_genes, 256))), starts[:-1].copy()
    for batch in judged.batches():
        gene = gene_number.take(batch["gene"])
        _list_genes(batch["holder"], batch["source"], gene, cursor, listed)

    def count(first: int, last: int) -> sparse.csr_array:
        genes = listed[starts[first] : starts[last]].astype(np.int32)
        pointers = (starts[first : last + 1] - starts[first]).astype(np.int32)
        part = sparse.csr_array((np.ones_like(genes), genes, pointers), (last - first, n_genes))
        part.sum_duplicates()
        return part

    cuts = np.searchsorted(starts, np.arange(COUNTED_AT_ONCE, starts[-1], COUNTED_AT_ONCE))
    cuts = np.unique([0, *cuts, len(totals)])
    # Room that is never written takes no memory, where stacking the parts would take twice theirs.
    values, genes = (np.empty(len(listed), np.int32) for _ in range(2))
    pointers, end = [np.zeros(1, np.int32)], 0
    for part in judged.held.backend.run(count, cuts[:-1], cuts[1:]):
        values[end : end + part.nnz], genes[end : end + part.nnz] = part.data, part.indices
        pointers.append(part.indptr[1:] + end)
        end += part.nnz
    for array in (values, genes):
        array.resize(end, refcheck=False)
    return sparse.csr_array((values, genes, np.concatenate(pointers)), (len(totals), n_genes))


def _window(judged: SectionOrigins) -> NDArray[np.bool_]:
    """By cell: whether it is near one that has much spill-over, among many molecules."""
    if judged.section is None:
        return np.zeros(len(judged.held.cells) + 1, bool)
    anchors, counts = judged.section.layout.anchors, judged.section.counts
    square = pd.factorize(anchors.astype(np.int64) // (2 * WINDOW * UNIT) @ [1 << 32, 1])[0]
    foreign = np.bincount(square, counts * (judged.foreign_share + 0.01)) * np.bincount(square)
    chosen = np.argsort(foreign, kind="stable")[int(0.95 * len(foreign))]
    return np.append(square == chosen, False)


def _in_window(batch: Batch, gene: Integers, window: NDArray[np.bool_]) -> pd.DataFrame:
    rows = np.flatnonzero(window.take(batch["holder"]))
    names = ("x", "y", "holder", "native", "type", "source") if len(rows) else ()
    return pd.DataFrame(
        {name: np.asarray(batch[name])[rows] for name in names} | {"gene": gene[rows]}
    )


def _examples(judged: SectionOrigins, table: pd.DataFrame) -> pd.DataFrame:
    table = table.reindex(columns=["x", "y", "gene", "holder", "native", "type", "source"])
    table = table.sort_values(list(table)).iloc[:: len(table) // MOST_IN_WINDOW + 1]

    def labelled(column: str, labels: pd.Index) -> pd.Categorical:
        codes = table[column].to_numpy(int)
        return pd.Categorical.from_codes(codes, labels.rename(None)).remove_unused_categories()

    columns = {
        "gene": labelled("gene", judged.held.gene_names),
        "segmented_cell": labelled("holder", judged.held.cell_names),
        "native": table["native"].to_numpy(float),
        "type": labelled("type", judged.model.types),
        "cell": labelled("source", judged.held.cell_names),
    }
    return pd.DataFrame({name: table[name].to_numpy(float) for name in "xy"} | columns)


@compiled
def _add_up(
    holder: Integers,
    source: Integers,
    gene: Integers,
    origin: Integers,
    types: Integers,
    flows: Integers,
    uncleaned: Integers,
    removed: Integers,
    received: Integers,
) -> None:
    for row in range(len(holder)):
        if holder[row] >= 0:
            uncleaned[types[holder[row]], gene[row]] += 1
            if source[row] != holder[row]:
                flows[types[holder[row]], origin[row]] += 1
                removed[holder[row]] += 1
                received[source[row]] += 1


@compiled
def _list_genes(
    holder: Integers, source: Integers, gene: Integers, cursor: Integers, listed: Integers
) -> None:
    for row in range(len(holder)):
        if holder[row] >= 0 and source[row] >= 0:
            listed[cursor[source[row]]] = gene[row]
            cursor[source[row]] += 1


def write_molecules(judged: SectionOrigins, path: str | PathLike[str]) -> None:
    """In the input's order, a batch at a time."""
    held, (fields, field_of_cell) = judged.held, judged.held.source.fields
    samples = fields["sample"].where(fields["sample"] != "", fields["input"])
    sample_of_field, sample_names = pd.factorize(samples)
    sample_of_code = sample_of_field[np.append(field_of_cell, np.arange(len(fields))[::-1])]
    genes, cells, types, names = (
        pa.array(np.asarray(labels, object), TEXT)
        for labels in (held.source.gene_names, held.cell_names, judged.model.types, sample_names)
    )
    axes = [axis for axis in "xyz" if axis in held.batches[0]]
    precision = np.result_type(*{batch[axis].dtype for batch in held.batches for axis in axes})
    tables = (
        pa.table(
            {
                "row": np.asarray(batch["row"]),
                **{axis: np.asarray(batch[axis], precision) for axis in axes},
                "gene": _labelled(np.asarray(batch["gene"]), genes),
                "sample": _labelled(sample_of_code.take(batch["cell"]), names),
                "segmented_cell": _labelled(batch["holder"], cells),
                "native": batch["native"],
                "type": _labelled(batch["type"], types),
                "cell": _labelled(batch["source"], cells),
            }
        )
        for batch in judged.batches()
    )
    first = next(tables)
    labels = [field.name for field in first.schema if pa.types.is_dictionary(field.type)]
    options = {"use_dictionary": labels, "column_encoding": {"row": "DELTA_BINARY_PACKED"}}
    with (
        replacing(path) as partial,
        pq.ParquetWriter(partial, first.schema, write_statistics=axes, **options) as writer,
    ):
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _labelled(codes: Integers, labels: pa.Array) -> pa.DictionaryArray:
    """With only the labels in use, or each batch would repeat the names of a million cells."""
    used = np.zeros(len(labels) + 1, bool)
    used[codes] = True
    indices = pa.array((used.cumsum(dtype=np.int32) - 1).take(codes), mask=codes < 0)
    return pa.DictionaryArray.from_arrays(indices, labels.filter(pa.array(used[:-1])), safe=False)

"""One study file, or a sample sheet, with its samples found and turned into rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns
from factorloom.io.studies.columns import plain_name, refuse_repeats
from factorloom.io.tables.frames import (
    ParquetTable,
    open_table,
    read_table,
    share_of_numbers,
    to_numbers,
)

MOST_VALUES = 1_000_000_000
MOST_BYTES = 16_000_000_000

Orientation = Literal["auto", "rows", "columns"]
_ACCESSION_OF_FEATURE = re.compile(r"ENS[A-Z]*[GTP]\d{6,}.*|.+_at|ILMN_\d+|cg\d{8}")
_ACCESSION_OF_SAMPLE = re.compile(r"GSM\d+.*|[SED]RR\d+.*|TCGA[-.].+")


@dataclass
class StudyFile:
    """Samples in rows. `table` is as it was written; `matrix` is known to hold numbers."""

    name: str
    samples: pd.Index | None
    table: pd.DataFrame
    matrix: pd.DataFrame | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return [*self.table.columns, *(() if self.matrix is None else self.matrix.columns)]


def check_size(n_samples: int, n_features: int, name: str) -> None:
    if n_samples * n_features > MOST_VALUES:
        raise InputError(
            f"{name} has {n_samples:,} by {n_features:,} values, and the limit is {MOST_VALUES:,}. "
            "Keep the most variable features, or sum single cells to samples."
        )


def load(source: Any, layer: str | None = None) -> pd.DataFrame | StudyFile:
    """A table as it was written, or an AnnData, whose layout leaves nothing to find."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, "The table")
    if not isinstance(source, str | PathLike):
        if not hasattr(source, "obs_names"):
            raise InputError(
                f"Give a path, a DataFrame or an AnnData, not {type(source).__name__}."
            )
        return _from_anndata(source, layer, "The AnnData")
    path = Path(source).expanduser()
    if path.suffix.lower() in (".h5ad", ".zarr") and path.exists():
        return _from_anndata(_read_anndata(path), layer, path.name)
    if layer is not None:
        raise InputError(f"--layer is for AnnData, and {path.name} is a plain table.")
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path.name} is larger than the limit of {MOST_BYTES / 1e9:g} GB.")
    if path.suffix.lower() == ".parquet" and isinstance(table := open_table(path), ParquetTable):
        n_rows = sum(pq.read_metadata(part).num_rows for part in table.parts)
        check_size(n_rows, len(table.names), path.name)
    frame = read_table(path)
    for at, kind in enumerate(frame.dtypes):
        if pa.types.is_nested(kind.pyarrow_dtype):  # Parquet's lists and records are no features
            frame.isetitem(at, frame.iloc[:, at].astype(object).map(repr).astype("string"))
    return frame


def _from_frame(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        frame = frame.reset_index(names=[n or "" for n in frame.index.names], allow_duplicates=True)
    frame = frame.astype({c: "string" for c, kind in frame.dtypes.items() if kind.kind == "O"})
    frame = frame.set_axis(frame.columns.map(str), axis=1).set_axis(range(1, len(frame) + 1))
    frame.attrs = {"source": name}
    return frame


def _read_anndata(path: Path) -> Any:
    try:
        import anndata
    except ImportError:
        raise InputError(
            f"Reading {path.name} needs anndata. Install factorloom with its scverse extra."
        ) from None
    try:
        return anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} cannot be read as AnnData: {error}") from error


def _from_anndata(data: Any, layer: str | None, name: str) -> StudyFile:
    values = data.X if layer is None else data.layers.get(layer)
    if values is None:
        raise InputError(
            f"{name} has no {'X' if layer is None else f'layer {layer!r}'}. "
            f"Its layers, for --layer, are: {name_some(data.layers, 12) or 'none'}."
        )
    check_size(data.n_obs, data.n_vars, name)
    values = values.to_memory() if hasattr(values, "to_memory") else values
    dense = np.asarray(values.toarray() if sparse.issparse(values) else values, float)
    matrix = pd.DataFrame(dense, columns=data.var_names.map(str), copy=False)
    facts = data.obs.reset_index(drop=True)
    return StudyFile(name, data.obs_names.map(str), _from_frame(facts, name), matrix)


def as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Columns as a text file would give them, so that 1 and 1.0 in Parquet are the label "1"."""
    arrays = [pa.array(column.array, from_pandas=True) for _, column in frame.items()]
    text = [pd.arrays.ArrowExtensionArray(array.cast(pa.large_string())) for array in arrays]
    result = pd.DataFrame(dict(enumerate(text)), frame.index).set_axis(frame.columns, axis=1)
    result.attrs = frame.attrs
    return result


def id_keys(ids: pd.Index | pd.Series) -> pa.Array:
    """Sample ids as they are compared when the exact ones differ: R turns `1-a` into `X1.a`."""
    text = pa.table({"id": pa.array(ids, pa.large_string())})["id"].combine_chunks()
    text = pc.replace_substring_regex(pc.utf8_lower(text), r"[^\pL\pN_]", ".")
    return pc.replace_substring_regex(text, r"^x(\d)", r"\1")


def _keys(ids: pd.Index | pd.Series) -> pa.Array:
    return id_keys(ids).drop_null().unique()


def _likeness(first: pa.Array, second: pa.Array) -> float:
    common = pc.is_in(first, second).true_count
    return common / max(len(first) + len(second) - common, 1)


def _labels_in(table: pd.DataFrame, position: int) -> pd.Series:
    return as_text(table.iloc[:, [position]]).iloc[:, 0]


def _keys_in(table: pd.DataFrame, position: int) -> pa.Array:
    return _keys(_labels_in(table, position))


def _label_column(
    table: pd.DataFrame, pattern: re.Pattern[str], named: Sequence[str]
) -> int | None:
    """The column that names the rows: one with a name for that, or else a first one of text."""
    taken = {plain_name(name) for text in named for name in (text, *re.split("[,:]", text))}
    ends = sorted({*range(table.shape[1])[:30], *range(table.shape[1])[-10:]})
    free = [at for at in ends if plain_name(table.columns[at]) not in taken]
    found = [at for at in free if pattern.fullmatch(plain_name(table.columns[at]))]
    if found:
        # Row numbers and a patient's several samples give way to a column that tells rows apart.
        def rank(at: int) -> tuple[bool, bool]:
            ids = _labels_in(table, at)
            unnamed = plain_name(table.columns[at]) in ("", "unnamed_0")
            counts = unnamed and ids.str.isdecimal().all()
            names_samples = plain_name(table.columns[at]).startswith("sample")
            return counts, not (unnamed or names_samples or ids.is_unique)

        return min(found, key=rank)
    first = plain_name(table.columns[0])
    if 0 not in free or first in columns.STUDY_NAMES:
        return None
    ids = _labels_in(table, 0).dropna()
    if share_of_numbers(table.iloc[:, :1])[0] < 0.5 or first.endswith("_id"):
        return 0 if ids.nunique() > 0.8 * len(ids) else None
    # Distinct whole numbers in front of fractions, such as hospital numbers.
    if len(ids) >= 10 and ids.is_unique and ids.str.isdecimal().all() and table.shape[1] > 1:
        last = as_text(table.iloc[:50, 1:].iloc[:, -5:]).items()
        fractional = sum(column.str.contains(r"[.,]\d*[1-9]").any() for _, column in last)
        return 0 if fractional >= 3 and not columns.SAMPLE_FACT.fullmatch(first) else None
    return None


def guess_orientation(tables: Sequence[pd.DataFrame]) -> Orientation:
    """Where the features are, from the tables' own labels."""
    if len(tables) > 1:
        # Studies share their features, and not their samples.
        across = _likeness(*(_keys(table.columns[1:]) for table in tables[:2]))
        down = _likeness(*(_keys_in(table, 0) for table in tables[:2]))
        if across > 0.3 >= down:
            return "columns"
        if down > 0.1 > across and share_of_numbers(tables[0].iloc[:, :1])[0] < 0.5:
            return "rows"
    table = tables[0]
    rows = _labels_in(table.iloc[:20], 0).fillna("")
    first = plain_name(table.columns[0])
    in_rows = (
        all(map(_ACCESSION_OF_FEATURE.fullmatch, rows))
        or rows.map(plain_name).isin(("study", "batch")).sum() == 1
        or all(map(_ACCESSION_OF_SAMPLE.fullmatch, table.columns[-2:]))
        # A nutrient called "protein" is a feature, where a column of protein names is text.
        or (columns.FEATURE_ID.fullmatch(first) and re.search("id|ref|symbol|name", first))
        or (columns.FEATURE_ID.fullmatch(first) and share_of_numbers(table.iloc[:, :1])[0] < 0.5)
    )
    return "rows" if in_rows else "columns"


def match_sheet(
    sheet: pd.DataFrame,
    source: pd.DataFrame | StudyFile,
    features_in: Orientation,
    id_column: int | None,
) -> tuple[StudyFile, Orientation, int | None]:
    """The sheet, where the source has its features, and its column of ids, from shared ids."""
    offers: dict[tuple[Orientation, int | None], pa.Array] = {}
    if isinstance(source, StudyFile):
        assert source.samples is not None
        name, offers["columns", None] = source.name, _keys(source.samples)
    else:
        name = source.attrs["source"]
        if features_in != "rows":
            usual = {0, _label_column(source, columns.SAMPLE_ID, ()) or 0}
            for at in sorted(usual, reverse=True) if id_column is None else [id_column]:
                offers["columns", at] = _keys_in(source, at)
        if features_in != "columns":
            offers["rows", id_column] = _keys(source.columns[1:])
    # A sheet saved with R's row numbers has its real ids in a named column.
    places = sorted(range(min(sheet.shape[1], 200)), key=lambda at: not sheet.columns[at])
    ids = {at: _keys_in(sheet, at) for at in places} | {-1: _keys(sheet.columns[1:])}
    ids = {at: keys for at, keys in ids.items() if at < 0 or 3 * len(keys) > len(sheet)}
    scores = {(at, way): _likeness(ids[at], keys) for at in ids for way, keys in offers.items()}
    best = max(scores.values())
    winners = [choice for choice, score in scores.items() if score == best]
    if best == 0:
        at = _label_column(sheet, columns.SAMPLE_ID, ()) or 0
        raise InputError(
            f"{sheet.attrs['source']} and {name} have no sample id in common. The sheet has "
            f"{name_some(_labels_in(sheet, at).dropna(), 3)}; the table needs the same ids in its "
            "first column or its header."
        )
    if len({way for _, (way, _) in winners}) > 1:
        raise InputError(
            f"The sheet's ids match both the rows and the columns of {name}. "
            "Say where the features are, with --features-in rows or --features-in columns."
        )

    def is_text(at: int) -> bool:
        return at >= 0 and share_of_numbers(sheet.iloc[:, [at]])[0] < 1

    at, (way, id_column) = max(winners, key=lambda choice: is_text(choice[0]))
    if at == -1:
        return (
            StudyFile(sheet.attrs["source"], sheet.columns[1:], _turned(sheet, 0)),
            way,
            id_column,
        )
    return _by_column(sheet[_labels_in(sheet, at).notna()], at), way, id_column


def _turned(table: pd.DataFrame, label_column: int) -> pd.DataFrame:
    text = as_text(table).astype(object)
    names = text.iloc[:, label_column].fillna("").tolist()
    body = np.delete(text.to_numpy(), label_column, axis=1).T
    return _from_frame(pd.DataFrame(body, columns=names), table.attrs["source"])


def _by_column(table: pd.DataFrame, position: int) -> StudyFile:
    ids, name = _labels_in(table, position), table.attrs["source"]
    if ids.isna().any():
        raise InputError(
            f"{name}, {table.index.name or 'row'} {ids.index[ids.isna()][0]}: there is no sample "
            f"id in the column {table.columns[position]!r}. Add one, or remove the row."
        )
    rest = table.iloc[:, np.delete(np.arange(table.shape[1]), position)]
    return StudyFile(
        name, pd.Index(ids.to_numpy(object), name=table.columns[position] or None), rest
    )


def samples_in_rows(table: pd.DataFrame, id_column: int | None, named: Sequence[str]) -> StudyFile:
    if id_column is None:
        id_column = _label_column(table, columns.SAMPLE_ID, named)
    if id_column is None:
        # Masses and wavelengths can name features, but those come in order.
        header = pd.to_numeric(table.columns[:20], errors="coerce")
        in_order = header.is_monotonic_increasing or header.is_monotonic_decreasing
        if header.notna().all() and (header % 1 != 0).any() and not in_order:
            raise InputError(
                f"{table.attrs['source']} starts with values. Add a row of column names."
            )
        return StudyFile(table.attrs["source"], None, table)
    part = _by_column(table, id_column)
    if not columns.SAMPLE_ID.fullmatch(plain_name(name := table.columns[id_column])):
        part.notes.append(f"The column {name!r} of {part.name} names the samples.")
    return part


def samples_in_columns(
    table: pd.DataFrame, id_column: int | None, named: Sequence[str]
) -> StudyFile:
    """Turn a table with features in rows. Rows that the user named stay text."""
    name = table.attrs["source"]
    shares = share_of_numbers(table.iloc[:: max(1, len(table) // 500)])
    if id_column is None:
        id_column = _feature_column(table, shares)
    features = _labels_in(table, id_column)
    plain = features.fillna("").map(plain_name)
    wanted = {plain_name(part) for text in named for part in (text, *text.split(","))}
    is_fact = (plain.isin(wanted | set(columns.STUDY_NAMES)) & features.notna()).to_numpy(bool)
    is_feature = features.notna().to_numpy(bool) & ~is_fact
    body = table if is_feature.all() else table[is_feature]
    is_sample = ~(shares <= 0.5) | (share_of_numbers(body.iloc[:50]) > 0.5)
    is_sample &= [not columns.FEATURE_FACT.fullmatch(plain_name(c)) for c in table.columns]
    is_sample[: id_column + 1] &= table.columns[: id_column + 1] != ""
    is_sample[id_column] = False
    notes = [f"{name} has its features in rows and its samples in columns."]
    if skipped := [c for c in table.columns[~is_sample].drop(features.name) if c]:
        notes.append(f"Columns that describe the features were not used: {name_some(skipped)}.")
    if unnamed := features.isna().sum():
        notes.append(f"Rows without a feature name were dropped: {unnamed:,}.")
    names = pd.Index(features[is_feature].tolist())
    refuse_repeats(names, "feature", name)
    matrix = pd.DataFrame(
        to_numbers(body.loc[:, is_sample]).to_numpy().T, columns=names, copy=False
    )
    facts = _turned(table[is_fact].iloc[:, [id_column, *np.flatnonzero(is_sample)]], 0)
    return StudyFile(name, table.columns[is_sample], facts, matrix, notes)


def _feature_column(table: pd.DataFrame, shares: np.ndarray) -> int:
    """The first column, unless it holds row numbers or a sample's values and another has text."""
    first = plain_name(table.columns[0])
    if not shares[0] > 0.5 or (first and columns.FEATURE_ID.fullmatch(first)) or first == "id":
        return 0
    if (shares <= 0.5).any():
        return int((shares <= 0.5).argmax())
    if first and len({re.sub(r"\d+", "", name) for name in table.columns}) == 1:
        raise InputError(f"{table.attrs['source']} has no column of feature names. Add one.")
    return 0

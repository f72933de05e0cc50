"""Which way round each table lies, and its samples turned into rows."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns
from factorloom.io.studies.columns import find_columns, names_within, plain_name, refuse_repeats
from factorloom.io.studies.files import StudyFile
from factorloom.io.studies.ids import distinct_keys, find_id_column, holds_text, likeness
from factorloom.io.studies.views import UNSETTLED, name_assays, prefixes
from factorloom.io.tables.loaded import LoadedTable

Orientation = Literal["auto", "rows", "columns"]
_ACCESSION_OF_FEATURE = re.compile(r"ENS[A-Z]*[GTP]\d{6,}.*|.+_at|ILMN_\d+|cg\d{8}")
_ACCESSION_OF_SAMPLE = re.compile(r"GSM\d+.*|[SED]RR\d+.*|TCGA[-.].+")
_HEADER = -1  # in place of a column's position
_TABLES_JUDGED = 3


def find_samples(
    loaded: dict[str, LoadedTable | StudyFile],
    listing: LoadedTable | None,
    id_column: str | None,
    features_in: Orientation,
    facts: list[str],
    features: list[str],
    views: bool | None,
) -> tuple[list[StudyFile], StudyFile | None]:
    """The tables and the sample sheet, each with a row for each sample.

    `facts` and `features` are the columns that the user named as such.
    """
    if features_in not in ("auto", "rows", "columns"):
        raise InputError(f"features_in is 'auto', 'rows' or 'columns', not {features_in!r}.")
    plain = {name: table for name, table in loaded.items() if isinstance(table, LoadedTable)}
    ways = {}
    if listing is None and features_in == "auto" and plain:
        guessed = _guess_orientations(plain, id_column, [*facts, *features], views)
        ways = dict(zip(plain, guessed, strict=True))
    parts, sheet = [], None
    for name, table in loaded.items():
        way, position = ways.get(name, features_in), None
        if id_column is not None and isinstance(table, LoadedTable):
            position = table.names.index(find_columns(id_column, table.names, "--id")[0])
        if listing is not None:
            sheet, way, position = _match_sheet(listing, table, features_in, position, facts)
        if isinstance(table, StudyFile):
            parts.append(table)
        elif way == "rows":
            parts.append(_samples_in_columns(table, position, facts))
        else:
            parts.append(_samples_in_rows(table, position, [*facts, *features]))
    for part in [*parts, *([sheet] if sheet else [])]:
        refuse_repeats(pd.Index(part.columns), "column", part.name)
        if part.samples is not None:
            refuse_repeats(part.samples, "sample", part.name)
    return parts, sheet


def _guess_orientations(
    tables: dict[str, LoadedTable], id_column: str | None, named: list[str], views: bool | None
) -> list[Orientation]:
    """Where each table has its features. Studies share those, and assays share their samples."""
    first, *others = every = list(tables.values())
    if id_column is not None:
        in_rows = bool(columns.FEATURE_ID.fullmatch(plain_name(id_column)))
        return ["rows" if in_rows else "columns"] * len(every)
    bare = distinct_keys([*named, *(name.partition(":")[2] or None for name in named)])
    if not others:
        return [_by_own_labels(first, bare) or "columns"]
    axes = _axes(first), _axes(others[0])

    def hints(table: LoadedTable) -> tuple[Orientation | None, Orientation | None]:
        return _by_own_labels(table, bare), _as_assay(_axes(table), axes[table is first])

    judged = dict(islice(tables.items(), _TABLES_JUDGED))
    told, shared = zip(*map(hints, judged.values()), strict=True)
    if views or (views is None and _look_like_assays(judged, told, shared)):
        each = ((*hints(table), table) for table in every)
        return [own or way or _by_levels(table) or "columns" for own, way, table in each]
    across, down = map(likeness, *axes)
    if across > 0.3 >= down:
        return ["columns"] * len(every)
    in_rows = told[0] == "rows" or (down > 0.1 > across and holds_text(first, 0))
    return ["rows" if in_rows else "columns"] * len(every)


def _look_like_assays(
    tables: dict[str, LoadedTable],
    told: Sequence[Orientation | None],
    shared: Sequence[Orientation | None],
) -> bool:
    """Assays with samples in rows share their labels just as studies with features in rows do."""
    ways = list(zip(tables.values(), shared, strict=True))
    fronts = [
        set(prefixes((table.labels(0).dropna() if way == "rows" else table.names)[-20:]))
        for table, way in ways
    ]
    assays = (
        (all(len(own) == 1 for own in fronts) and name_assays(set.union(*fronts)))
        or (not any(told) and name_assays(tables))
        or any(way and way == own for way, own in zip(shared, told, strict=True))
    )
    # The values overrule nothing, but they can leave it open: a corner may name the header.
    if assays or not any(told):
        for table, way in ways:
            if way and (by_values := _by_levels(table)) and (by_values == way) != assays:
                raise InputError(UNSETTLED)
    return assays


def _row_names(table: LoadedTable) -> pd.Series:
    return table.labels(find_id_column(table) or 0)


def _axes(table: LoadedTable) -> tuple[pa.Array, pa.Array]:
    return distinct_keys(table.names[1:]), distinct_keys(_row_names(table))


def _by_own_labels(table: LoadedTable, named: pa.Array) -> Orientation | None:
    """Where the features are, if the table's labels or those that the user named tell it."""
    if len(named):
        across, down = (likeness(named, distinct_keys(a)) for a in (table.names, table.labels(0)))
        if bool(across) != bool(down):
            return "rows" if down else "columns"
    rows, first = table.labels(0).iloc[:20].fillna(""), plain_name(table.names[0])
    # A nutrient called "protein" is a feature, where a column of protein names is text.
    lists_features = columns.FEATURE_ID.fullmatch(first) and (
        re.search("id|ref|symbol|name", first) or holds_text(table, 0)
    )
    if (
        lists_features
        or all(map(_ACCESSION_OF_FEATURE.fullmatch, rows))
        or rows.map(plain_name).isin(("study", "batch")).sum() == 1
        or all(map(_ACCESSION_OF_SAMPLE.fullmatch, table.names[-2:]))
    ):
        return "rows"
    in_columns = (
        columns.NAMES_SAMPLES.fullmatch(plain_name(_row_names(table).name))
        or all(map(_ACCESSION_OF_SAMPLE.fullmatch, rows))
        or all(map(_ACCESSION_OF_FEATURE.fullmatch, table.names[-2:]))
    )
    return "columns" if in_columns else None


def _as_assay(own: Sequence[pa.Array], other: Sequence[pa.Array]) -> Orientation | None:
    """Where the features are, if the labels that another table has too are the samples."""
    across, down = (max(likeness(axis, each) for each in other) for axis in own)
    return "rows" if across > 1.5 * down else "columns" if down > 1.5 * across else None


def _by_levels(table: LoadedTable) -> Orientation | None:
    """Where the features are, if the values tell it: they differ in level, and samples hardly."""
    corner = table.head(50).select(slice(1, 51))
    if min(len(corner), corner.width) < 10 or (corner.share_of_numbers() < 1).any():
        return None
    ranks = pd.Series(corner.to_measurements(0)[0].ravel()).rank()
    values = pd.DataFrame(ranks.to_numpy().reshape(len(corner), -1))
    across, down = (values.mean(axis=axis).var() for axis in (0, 1))
    if max(across, down) > max(10 * min(across, down), ranks.var() / 2):
        return "columns" if across > down else "rows"
    return None


def _match_sheet(
    sheet: LoadedTable,
    source: LoadedTable | StudyFile,
    features_in: Orientation,
    id_column: int | None,
    facts: list[str],
) -> tuple[StudyFile, Orientation, int | None]:
    """The sheet, where the source has its features, and its column of ids, from shared ids."""
    name = source.name if isinstance(source, StudyFile) else source.source
    offers = _possible_ids(source, features_in, id_column, facts)
    # A sheet saved with R's row numbers has its real ids in a named column.
    places = sorted(range(min(sheet.width, 200)), key=lambda at: not sheet.names[at])
    ids = {at: distinct_keys(sheet.labels(at)) for at in places}
    # A column with a role and with repeats, such as the subjects, does not name the samples.
    taken = names_within(facts)
    ids = {
        at: keys
        for at, keys in ids.items()
        if 3 * len(keys) > len(sheet)
        and (len(keys) == len(sheet) or plain_name(sheet.names[at]) not in taken)
    }
    ids[_HEADER] = distinct_keys(sheet.names[1:])
    scores = {(at, way): likeness(ids[at], keys) for at in ids for way, keys in offers.items()}
    best = max(scores.values())
    winners = [choice for choice, score in scores.items() if score == best]
    if best == 0:
        listed = sheet.labels(find_id_column(sheet) or 0).dropna().unique()
        raise InputError(
            f"{sheet.source} and {name} have no sample id in common. The sheet has "
            f"{name_some(listed, 3) or 'none'}; the table needs the same ids in its first column "
            "or its header."
        )
    if len({way for _, (way, _) in winners}) > 1:
        raise InputError(
            f"The sheet's ids match both the rows and the columns of {name}. "
            "Say where the features are, with --features-in rows or --features-in columns."
        )

    def has_text(at: int) -> bool:
        return at != _HEADER and sheet.select([at]).share_of_numbers()[0] < 1

    at, (way, id_column) = max(winners, key=lambda choice: has_text(choice[0]))
    if at == _HEADER:
        return StudyFile(pd.Index(sheet.names[1:]), sheet.turned(0)), way, id_column
    return _named_by(sheet.take(sheet.labels(at).notna().to_numpy()), at), way, id_column


def _possible_ids(
    source: LoadedTable | StudyFile,
    features_in: Orientation,
    id_column: int | None,
    facts: list[str],
) -> dict[tuple[Orientation, int | None], pa.Array]:
    """What the samples would be called, for each orientation and column of row names."""
    if isinstance(source, StudyFile):
        return {("columns", None): distinct_keys(source.samples)}
    offers: dict[tuple[Orientation, int | None], pa.Array] = {}
    if features_in != "rows":
        usual = sorted({0, find_id_column(source, facts) or 0}, reverse=True)
        for at in usual if id_column is None else [id_column]:
            offers["columns", at] = distinct_keys(source.labels(at))
    if features_in != "columns":
        offers["rows", id_column] = distinct_keys(source.names[1:])
    return offers


def _named_by(table: LoadedTable, position: int) -> StudyFile:
    ids, notes = table.labels(position), []
    if len(ids) > 1 and pd.isna(ids.iloc[0]) and not (table.head(1).share_of_numbers() > 0).any():
        notes.append(f"The row under the header of {table.source} was taken for units.")
        table, ids = table.take(np.arange(1, len(table))), ids.iloc[1:]
    if ids.isna().any():
        raise InputError(
            f"{table.source}, {table.rows.name or 'row'} {ids.index[ids.isna()][0]}: there is no "
            f"sample id in the column {ids.name!r}. Add one, or remove the row."
        )
    samples = pd.Index(ids.to_numpy(object), name=ids.name or None)
    return StudyFile(samples, table.without(position), notes=notes)


def _samples_in_rows(table: LoadedTable, id_column: int | None, named: Sequence[str]) -> StudyFile:
    if id_column is None:
        id_column = find_id_column(table, named)
    if id_column is None:
        # Masses and wavelengths can name features, but those come in order.
        header = pd.to_numeric(pd.Index(table.names[:20]), errors="coerce")
        in_order = header.is_monotonic_increasing or header.is_monotonic_decreasing
        if header.notna().all() and (header % 1 != 0).any() and not in_order:
            raise InputError(f"{table.source} starts with values. Add a row of column names.")
        return StudyFile(None, table)
    part = _named_by(table, id_column)
    if not columns.SAMPLE_ID.fullmatch(plain_name(name := table.names[id_column])):
        part.notes.append(f"The column {name!r} of {part.name} names the samples.")
    return part


def _samples_in_columns(
    table: LoadedTable, id_column: int | None, named: Sequence[str]
) -> StudyFile:
    """Turn a table with features in rows. Rows that the user named stay text."""
    shares = table.take(np.arange(0, len(table), max(1, len(table) // 500))).share_of_numbers()
    if id_column is None:
        id_column = _feature_column(table, shares)
    features, header = table.labels(id_column), pd.Index(table.names)
    wanted = names_within(named)
    has_name = features.notna().to_numpy()
    is_fact = features.fillna("").map(plain_name).isin({*wanted, *columns.STUDY_NAMES}).to_numpy()
    is_fact, is_feature = has_name & is_fact, has_name & ~is_fact
    body = table if is_feature.all() else table.take(is_feature)
    is_sample = ~(shares <= 0.5) | (body.head(50).share_of_numbers() > 0.5)
    is_sample &= [not columns.FEATURE_FACT.fullmatch(plain_name(name)) for name in header]
    is_sample[:id_column] &= header[:id_column] != ""
    is_sample[id_column] = False
    notes = [f"{table.source} has its features in rows and its samples in columns."]
    if skipped := [name for name in header[~is_sample] if name and name != features.name]:
        notes.append(f"Columns that describe the features were not used: {name_some(skipped)}.")
    if not has_name.all():
        notes.append(f"Rows without a feature name were dropped: {(~has_name).sum():,}.")
    if not is_feature.any():
        raise InputError(f"{table.source} has no feature names in the column {features.name!r}.")
    names = pd.Index(features[is_feature].tolist())
    refuse_repeats(names, "feature", table.source)
    values, limits = body.select(is_sample).to_measurements(1)
    matrix = pd.DataFrame(values.T, columns=names, copy=False)
    facts = table.select([id_column, *np.flatnonzero(is_sample)]).take(is_fact).turned(0)
    return StudyFile(header[is_sample], facts, matrix, notes, limits)


def _feature_column(table: LoadedTable, shares: np.ndarray) -> int:
    """The first column, unless it holds row numbers or a sample's values and another has text."""
    first = plain_name(table.names[0])
    if not shares[0] > 0.5 or columns.FEATURE_ID.fullmatch(first) or first == "id":
        return 0
    if (shares <= 0.5).any():
        return int((shares <= 0.5).argmax())
    if first and len({re.sub(r"\d+", "", name) for name in table.names}) == 1:
        raise InputError(f"{table.source} has no column of feature names. Add one.")
    return 0

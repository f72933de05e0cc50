"""Which way round each table lies, and the table with a row for each sample.

The option, a known tool or the sheet settles it. Failing those, the labels do, or what several
tables share. The values never settle it alone: where they speak against samples in rows, the
table is refused.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.numbers import NUMBER
from factorloom.io.studies import columns
from factorloom.io.studies.columns import matches, plain_name, stems
from factorloom.io.studies.features import outside_the_series
from factorloom.io.studies.files import LoadedTable, Orientation, Reading, StudyFile
from factorloom.io.studies.ids import SAY_WHICH_WAY, Ids, distinct_text, find_id_column, match_sheet
from factorloom.io.studies.joining import UNSETTLED, name_assays, prefixes

# Labels that settle which side they are on.
_FEATURE = re.compile(r"ENS[A-Z]*[GTP]\d{6,}.*|.+_at|ILMN_\d+|cg\d{8}|(?i:gene|feature)[\W_]?\d+")
_SAMPLE = re.compile(r"GSM\d+.*|[SED]RR\d+.*|TCGA[-.].+|(?i:sample|patient|subject)[\W_]?\d+")
_ROW_OF_FACTS = re.compile("study|batch|label|class|group")
# Labels that only raise a doubt: P1 may be a protein.
_LIKE_SAMPLE = re.compile(
    r"(?i:[sp]_?\d{1,3}|.+\.(bam|cel|raw|mzx?ml)\b.*|(lfq.)?intensity.+"
    r"|(.*[\W_])?(ctrl|control|case|trt|treated|wt|ko|tumou?r|normal|rep|run)[\W_]?\d+)"
)
# The `stems` of the names that people and programs make up.
_MADE_UP_FEATURES = {"x0", "v0", "g0", "f0"}
_MADE_UP_SAMPLES = {"0", "s0", "id0", "p0"}


def find_samples(files: dict[str, StudyFile], sheet: LoadedTable | None, reading: Reading) -> None:
    """Give each file a row for each sample, and find those in the sheet."""
    for file in files.values():
        names = file.table.names
        if file.features_in == "auto":
            file.features_in = reading.features_in
        if reading.id_column is not None and file.samples is None:
            file.ids_at = names.index(columns.find_columns([reading.id_column], names, "--id")[0])
        if sheet is not None:
            match_sheet(file, sheet, reading)
        elif file.lacks_header:
            raise file.no_header()
    if any(file.features_in == "auto" for file in files.values()):
        for file, way in zip(files.values(), _orientations(files, reading), strict=True):
            if file.features_in == "auto":
                file.features_in = way
    for file in files.values():
        if file.features_in == "rows":
            _turn(file, reading, is_alone=len(files) == 1)
        elif file.samples is None:
            _name_rows(file, reading)
        _refuse_repeated_rows(file, reading)


def _orientations(files: dict[str, StudyFile], reading: Reading) -> list[Orientation]:
    """Where each table has its features. Studies share those, and assays share their samples."""
    every = list(files.values())
    if reading.id_column is not None:
        in_rows = columns.FEATURE_ID.fullmatch(plain_name(reading.id_column))
        return ["rows" if in_rows else "columns"] * len(every)
    told = [_by_labels(file, reading) for file in every]
    if len(every) == 1:
        return [told[0] or _by_convention(every[0].table)]
    axes = [(Ids(file.table.names[1:]), Ids(_row_names(file))) for file in every]
    shared = [_as_assay(own, axes[1 if at == 0 else 0]) for at, own in enumerate(axes)]
    if reading.views or (reading.views is None and _look_like_assays(files, told, shared)):
        each = zip(told, shared, every, strict=True)
        return [own or way or _by_levels(file.table) or "columns" for own, way, file in each]
    across, down = map(Ids.likeness, axes[0], axes[1])
    return [_as_studies(every[0].table, told[0], across, down)] * len(every)


def _by_labels(file: StudyFile, reading: Reading) -> Orientation | None:
    """Where the features are, if the table's labels or those that the user named tell it."""
    if file.features_in != "auto":
        return file.features_in
    table = file.table
    if way := _by_named_columns(table, [*reading.facts, *reading.features]):
        return way
    corner = plain_name(_row_names(file).name)
    names_samples = bool(columns.NAMES_SAMPLES.fullmatch(corner))
    if _has_feature_column(table, only_first=names_samples):
        return "rows"
    if way := _by_accessions(table):
        return way
    # MetaboAnalyst and others call the header "Sample", so that name alone may not settle it.
    in_doubt = corner in ("sample", "samples") and _may_be_turned(table, says_sample=True)
    return "columns" if names_samples and not in_doubt else None


def _by_named_columns(table: LoadedTable, named: list[str]) -> Orientation | None:
    """The covariates or features that the user named are on the side of the features."""
    if not named:
        return None
    bare = Ids([*named, *(part for name in named for part in re.split("[,:]", name))])
    across = bare.likeness(Ids(table.names[1:])) > 0
    down = bare.likeness(Ids(table.labels(0))) > 0
    if across == down:
        return None
    return "rows" if down else "columns"


def _has_feature_column(table: LoadedTable, only_first: bool) -> bool:
    """Whether the first column, or the first of distinct text, has a name such as gene."""
    at = None if only_first else distinct_text(table)
    if at and table.labels(at)[:20].is_unique and _names_features(table.names[at]):
        return True
    # A nutrient called "protein" is a feature, where a column of protein names is text.
    is_text = table.select([0]).share_of_numbers()[0] < 0.5
    is_id = re.search("id|ref|symbol", plain_name(table.names[0])) is not None
    return _names_features(table.names[0]) and (is_text or is_id)


def _names_features(name: str) -> bool:
    return columns.FEATURE_ID.fullmatch(plain_name(name)) is not None


def _by_accessions(table: LoadedTable) -> Orientation | None:
    rows, header = table.take(slice(20)).labels(0).fillna(""), table.names[-2:]
    if matches(map(plain_name, rows), _ROW_OF_FACTS).sum() == 1:
        return "rows"
    in_rows = matches(rows, _FEATURE).all() or matches(header, _SAMPLE).all()
    in_columns = matches(rows, _SAMPLE).all() or matches(header, _FEATURE).all()
    if in_rows == in_columns:
        return None
    return "rows" if in_rows else "columns"


def _by_convention(table: LoadedTable) -> Orientation:
    if _may_be_turned(table):
        raise InputError(
            f"{table.source} has rows such as {name_some(table.labels(0)[:3])} and columns such as "
            f"{name_some(table.names[-3:])}, and either may be the samples. {SAY_WHICH_WAY}"
        )
    return "columns"


def _may_be_turned(table: LoadedTable, says_sample: bool = False) -> bool:
    """Whether the table could as well be a matrix of features by samples.

    It takes more to doubt a table whose corner `says_sample`, and a DataFrame, whose rows are
    samples by a firm convention.
    """
    if matches(map(plain_name, table.names[1:30]), columns.DESIGN).any():
        return False
    is_file, is_tall = table.cells.rows.name is not None, len(table) >= table.width
    if says_sample and not is_tall:
        return False
    at = find_id_column(table)
    if levels := _by_levels(table):
        return levels == "rows" and (is_file or at is not None)
    if not is_file:
        return False
    header_like_samples = matches(table.names[1:], _LIKE_SAMPLE).sum() > table.width / 2
    if at is None:
        return header_like_samples
    # Samples are mostly numbered, as in P1, P2. Where both sides are, only the letters can tell.
    down, across = set(stems(table.labels(at)[:200].dropna())), set(stems(table.names[1:]))
    if down <= _MADE_UP_FEATURES or across == {"s0"}:
        return down != across
    if across <= _MADE_UP_FEATURES or down <= _MADE_UP_SAMPLES:
        return False
    rows_numbered = len(down) <= 3 and not any("0.0" in stem for stem in down)
    header_numbered = len(across) <= 3 and 3 * len(across) < table.width
    if not is_tall:
        return header_like_samples
    if says_sample:
        return header_numbered and not rows_numbered
    return header_numbered or not rows_numbered


def _by_levels(table: LoadedTable) -> Orientation | None:
    """Where the features are, if the values tell it: they differ in level, and samples hardly."""
    corner = table.take(slice(100)).select(slice(1, 101))
    values = corner.select(corner.share_of_numbers() == 1).values
    if min(values.shape) < 3 or values.size < 12:
        return None
    ranks = pd.Series(values.ravel()).rank()
    ranked = pd.DataFrame(ranks.to_numpy().reshape(values.shape))
    across, down = (ranked.mean(axis=axis).var(ddof=0) for axis in (0, 1))
    # Means of k values explain 1/k of the variance by chance, so those of a few must show more.
    k = values.shape[0 if across > down else 1]
    least = ranks.var(ddof=0) * (0.5 if k >= 6 else 0.8)
    if max(across, down) > max(5 * min(across, down), least):
        return "columns" if across > down else "rows"
    return None


def _as_studies(
    first: LoadedTable, told: Orientation | None, across: float, down: float
) -> Orientation:
    """Where studies have their features, given the likeness of two headers and two row names."""
    if across > 0.3 >= down:
        return "columns"
    if down > 0.1 > across and first.share_of_numbers()[0] < 0.5:
        return "rows"
    are_measures = across == 1 and not re.search(r"\d", "".join(first.names[1:]))
    if are_measures and (told == "rows" or (told is None and _may_be_turned(first))):
        raise InputError(
            f"The tables all have the columns {name_some(first.names[1:])}. If each file "
            "is one sample, name its column with --values; if not, add --features-in."
        )
    return told or _by_convention(first)


def _as_assay(own: Sequence[Ids], other: Sequence[Ids]) -> Orientation | None:
    """Where the features are, if the labels that another table has too are the samples."""
    across, down = (max(axis.likeness(each) for each in other) for axis in own)
    return "rows" if across > 1.5 * down else "columns" if down > 1.5 * across else None


def _look_like_assays(
    files: dict[str, StudyFile],
    told: Sequence[Orientation | None],
    shared: Sequence[Orientation | None],
) -> bool:
    """Assays with samples in rows share their labels just as studies with features in rows do."""
    first_few = [(file.table, way) for file, way in zip(files.values(), shared, strict=True)][:3]
    fronts = [
        set(prefixes((table.labels(0).dropna() if way == "rows" else table.names)[-20:]))
        for table, way in first_few
    ]
    by_features = all(len(own) == 1 for own in fronts) and name_assays(set.union(*fronts))
    by_files = not any(told) and name_assays(files)
    share_samples = any(way and way == own for way, own in zip(shared, told, strict=True))
    assays = by_features or by_files or share_samples
    # The values overrule nothing, but they can leave it open: a corner may name the header.
    if assays or not any(told):
        for table, way in first_few:
            if way and (by_values := _by_levels(table)) and (by_values == way) != assays:
                raise InputError(UNSETTLED)
    return assays


def _row_names(file: StudyFile) -> pd.Series:
    if file.samples is not None:
        return file.samples.to_series()
    return file.table.labels(find_id_column(file.table) or 0)


def _name_rows(file: StudyFile, reading: Reading) -> None:
    table, at = file.table, file.ids_at
    at = find_id_column(table, [*reading.facts, *reading.features]) if at is None else at
    if at is None:
        return
    ids = table.labels(at)
    if not columns.SAMPLE_ID.fullmatch(plain_name(ids.name)):
        reading.notes.append(f"The column {ids.name!r} of {file.name} names the samples.")
    if len(ids) > 1 and pd.isna(ids.iloc[0]) and not (table.take([0]).kinds == NUMBER).any():
        reading.notes.append(f"The row under the header of {file.name} was taken for units.")
        table, ids = table.take(slice(1, None)), ids.iloc[1:]
        file.listed = None if file.listed is None else file.listed[1:]
    if ids.isna().any():
        raise InputError(
            f"{file.name}, {table.rows.name or 'row'} {ids.index[ids.isna()][0]}: there is no "
            f"sample id in the column {ids.name!r}. Add one, or remove the row."
        )
    file.samples = pd.Index(ids.to_numpy(object), name=ids.name or None)
    file.table = table.without(at)


def _turn(file: StudyFile, reading: Reading, is_alone: bool) -> None:
    table, header = file.table, pd.Index(file.table.names, dtype=object)
    reading.notes.append(f"{file.name} has its features in rows and its samples in columns.")
    at = _feature_column(file) if file.ids_at is None else file.ids_at
    if at is not None:
        features = table.labels(at)
    elif is_alone:
        features = pd.Series(range(1, len(table) + 1)).astype(str)
        reading.notes.append("Its features have no names, and were numbered from 1.")
    else:  # tables are never matched by the order of their rows
        raise InputError(f"{file.name} has no column of feature names. Add one.")
    is_sample = _sample_columns(file, at, reading)
    if skipped := [name for name in header[~is_sample] if name and name != features.name]:
        reading.notes.append(f"Columns that were not used as samples: {name_some(skipped, 20)}.")
    has_name = features.notna().to_numpy()
    if not (has_name.any() and is_sample.any()):
        raise InputError(f"{file.name} needs a column of feature names, and columns of samples.")
    if not has_name.all():
        reading.notes.append(f"Rows without a feature name were dropped: {(~has_name).sum():,}.")
    values = table.take(has_name).select(is_sample)
    if file.listed is not None:
        file.listed = file.listed[is_sample]
    else:
        _check_unlisted_samples(values, file.usual_samples is not None, reading.warnings)
    file.samples, file.unused = header[is_sample], skipped
    file.table = values.turned(features[has_name].tolist())


def _feature_column(file: StudyFile) -> int | None:
    """The first column, unless it holds row numbers, a class or a sample's values."""
    table, first = file.table, file.table.names[0]
    if _names_features(first) or plain_name(first) == "id":
        return 0
    if (at := distinct_text(table)) is not None:
        return at
    if (is_text := table.share_of_numbers() <= 0.5).any():
        return int(is_text.argmax())
    series = stems(table.names)
    is_listed = file.listed is not None and file.listed[0] >= 0
    is_sample = is_listed or series[0] in series[1:] or not table.labels(0).is_unique
    return None if first and is_sample else 0


def _sample_columns(file: StudyFile, features_at: int | None, reading: Reading) -> np.ndarray:
    """The sheet says which columns are samples; failing that the tool, or else the values do."""
    header = pd.Index(file.table.names, dtype=object)
    plain = header.map(plain_name)
    is_text = file.table.share_of_numbers() <= 0.5
    allowed = (np.arange(len(header)) != features_at) & ~plain.isin(
        columns.names_within(reading.exclude)
    )
    is_sample = allowed & ~is_text & (header != "") & ~matches(plain, columns.FEATURE_FACT)
    if file.usual_samples is not None:
        is_sample &= file.usual_samples
    if file.listed is None:
        return is_sample
    # A column that is named like the listed ones is a sample that the sheet lacks.
    listed = file.listed >= 0
    alike = stems(header).isin(stems(header[listed])) | header.str.startswith("TCGA")
    if file.lacks_listed and len(left := header[is_sample & ~listed & ~alike]):
        reading.warnings.append(
            f"The sheet does not list the columns {name_some(left)}, so they were not used. "
            "If they are samples, give them the sheet's ids."
        )
    return (listed & allowed) | (is_sample & alike)


def _check_unlisted_samples(table: LoadedTable, is_described: bool, warnings: list[str]) -> None:
    """Without a sheet, columns such as p-values show by their range and their names."""
    if not is_described and len(table) >= 10:
        values = table.take(slice(None, None, 1 + len(table) // 200)).values
        low, high = pd.DataFrame(values).quantile([0.1, 0.9]).to_numpy()
        is_lower = high < np.fmax.reduce(low)
        header = pd.Index(table.names, dtype=object)
        fewer, more = sorted((header[is_lower], header[~is_lower]), key=len)
        if len(fewer) > 1 and not stems(fewer).isin(stems(more)).any():
            raise InputError(
                f"In {table.source}, the columns {name_some(fewer, 8)} have another range of "
                f"values than {name_some(more, 3)}, and may be no samples. Leave them out with "
                "--exclude, name the measurement with --values, or list the samples in a sheet."
            )
    if odd := outside_the_series(table.names):
        warnings.append(
            f"These columns were used as samples, but may describe the features: {name_some(odd)}. "
            "If so, leave them out with --exclude."
        )


def _refuse_repeated_rows(file: StudyFile, reading: Reading) -> None:
    if file.samples is None:
        return
    rows = file.samples if file.features_in == "columns" else pd.Index(file.table.names)
    if len(rows) > 10 and 2 * len(rows.unique()) <= len(rows) and not reading.duplicates:
        raise InputError(
            f"{file.name} repeats most names of its rows, such as {rows[0]!r}. If it has a row "
            "for each value, add --long SAMPLE,FEATURE,VALUE. If not, name the column of ids "
            "with --id, or merge the features with --duplicates."
        )
    columns.refuse_repeats(file.samples, "sample", file.name)

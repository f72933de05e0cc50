"""Which way round each table lies, and where its samples are in the sheet."""

import re
from collections.abc import Sequence

import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.numbers import NUMBER
from factorloom.io.studies import columns
from factorloom.io.studies.columns import find_columns, names_within, plain_name, refuse_repeats
from factorloom.io.studies.ids import Ids, count_found, find_id_column, outside_the_series, stems
from factorloom.io.studies.joining import UNSETTLED, name_assays, prefixes
from factorloom.io.studies.table import SAY_WHICH_WAY, LoadedTable, Orientation, Reading, StudyFile


def upright(sheet: LoadedTable, file: StudyFile) -> LoadedTable:
    """The sheet with a row for each sample, if it has the table's ids in its header."""
    if sheet.width <= len(sheet):
        return sheet
    rows = file.table.labels(0).dropna() if file.samples is None else file.samples
    offered = Ids([*file.table.names[1:], *rows])
    across, down = (Ids(own).find_in(offered) >= 0 for own in (sheet.names[1:], sheet.labels(0)))
    if not (2 * across.sum() > len(across) and across.sum() > 2 * down.sum() + 1):
        return sheet
    text = sheet.without(0).turned(sheet.labels(0).fillna("").tolist()).to_text()
    return LoadedTable.from_frame(text.reset_index(names="", allow_duplicates=True), sheet.source)


def match_sheet(file: StudyFile, sheet: LoadedTable, reading: Reading) -> None:
    """Settle the file's orientation, and each sample's row in the sheet, by the ids they share."""
    offers, lists = _possible_ids(file, reading), _id_columns(sheet, reading)
    pairs = [(k, way) for k in lists for way in offers]
    found = {(k, way): offers[way].find_in(lists[k]) for k, way in pairs}
    if 2 * max(map(count_found, found.values()), default=0) < len(sheet):
        usual = file.usual_samples  # among Intensity P1 and LFQ intensity P1, the tool's choice
        for k, way in pairs:
            ids = (
                offers[way]
                if usual is None
                else Ids(pd.Series(file.table.names).where(usual, None))
            )
            found[k, way] = max(found[k, way], ids.find_in(lists[k], loosely=True), key=count_found)
    scores = {}
    for (k, way), rows in found.items():
        if hits := count_found(rows):  # the header's first name is that of the row names
            scores[k, way] = hits / (len(sheet) + len(rows) - (way[0] == "rows") - hits)
    # Some numbers of any column are among the row numbers or the counts of a table.
    is_number = sheet.share_of_numbers() == 1
    named = (0, find_id_column(sheet))
    scores = {p: s for p, s in scores.items() if s > 0.5 or p[0] in named or not is_number[p[0]]}
    best = max(scores.values(), default=0)
    winners = [pair for pair, score in scores.items() if score == best]
    if file.lacks_header and not (best > 0.5 and winners[0][1][0] == "rows"):
        raise file.no_header()
    if not winners:
        has = " and ".join(name_some(ids.written[-3:].to_pylist()) for ids in offers.values())
        raise InputError(
            f"{sheet.source} and {file.name} have no sample id in common. The sheet has "
            f"{name_some(sheet.labels(find_id_column(sheet) or 0).dropna()[-3:])}; the table has "
            f"{has}. Give the samples the same ids in both."
        )
    if len({way for _, (way, _) in winners}) > 1:
        raise InputError(
            f"The sheet's ids match the rows and the columns of {file.name}. {SAY_WHICH_WAY}"
        )
    file.sheet_column, way = winners[0]
    (file.features_in, file.ids_at), file.listed = way, found[winners[0]]
    listed = sheet.labels(file.sheet_column)
    file.lacks_listed = count_found(file.listed) < listed.count()
    refuse_repeats(pd.Index(listed.dropna()), "sample", sheet.source)
    own = pd.arrays.ArrowExtensionArray(offers[way].written.filter(file.listed >= 0))
    matches = listed.iloc[file.listed[file.listed >= 0]].set_axis(own)
    if (other := matches[matches.array != own]).empty:
        return
    reading.notes.append(f"Ids were matched as {other.index[0]!r} is to {other.iloc[0]!r}.")
    # A patient of TCGA has several samples. Elsewhere these are rather one sample's two measures.
    again = matches.index[matches.duplicated(keep=False) & ~matches.str.match("TCGA")].unique()
    if len(again) > 1:
        raise InputError(
            f"{name_some(again, 4)} in {file.name} match the same rows of {sheet.source}. "
            "Give the sheet the table's ids in full."
        )


def _possible_ids(file: StudyFile, reading: Reading) -> dict[tuple[Orientation, int | None], Ids]:
    """What the samples would be called, for each orientation and column of row names."""
    table, at, offers = file.table, file.ids_at, dict[tuple[Orientation, int | None], Ids]()
    if file.samples is not None:
        return {("columns", None): Ids(file.samples)}
    if file.features_in != "rows":
        usual = sorted({0, find_id_column(table, reading.facts) or 0}, reverse=True)
        offers = {("columns", k): Ids(table.labels(k)) for k in (usual if at is None else [at])}
    if file.features_in != "columns":
        offers["rows", at] = Ids(table.names)
    return offers


def _id_columns(sheet: LoadedTable, reading: Reading) -> dict[int, Ids]:
    """The columns that may name the samples. Text is first, as R also saves row numbers."""
    is_number, taken = sheet.share_of_numbers() == 1, names_within(reading.facts)
    lists = {}
    for at in sorted(
        range(min(sheet.width, 200)), key=lambda k: (is_number[k], not sheet.names[k])
    ):
        ids = sheet.labels(at).dropna()
        # A column with a role and with repeats, such as the subjects, does not name the samples.
        if 3 * ids.nunique() > len(sheet) and (ids.is_unique or plain_name(ids.name) not in taken):
            lists[at] = Ids(sheet.labels(at))
    return lists


_FEATURE = re.compile(r"ENS[A-Z]*[GTP]\d{6,}.*|.+_at|ILMN_\d+|cg\d{8}|(?i:gene|feature)[\W_]?\d+")
_SAMPLE = re.compile(r"GSM\d+.*|[SED]RR\d+.*|TCGA[-.].+|(?i:sample|patient|subject)[\W_]?\d+")


def find_samples(files: dict[str, StudyFile], sheet: LoadedTable | None, reading: Reading) -> None:
    """Give each file a row for each sample, and find those in the sheet."""
    for file in files.values():
        names = file.table.names
        if file.features_in == "auto":
            file.features_in = reading.features_in
        if reading.id_column is not None and file.samples is None:
            file.ids_at = names.index(find_columns([reading.id_column], names, "--id")[0])
        if sheet is not None:
            match_sheet(file, sheet, reading)
        elif file.lacks_header:
            raise file.no_header()
    if any(file.features_in == "auto" for file in files.values()):
        for file, way in zip(files.values(), _guess(files, reading), strict=True):
            file.features_in = way if file.features_in == "auto" else file.features_in
    for file in files.values():
        if file.samples is None:
            (_turn if file.features_in == "rows" else _name_rows)(file, reading)
        rows = file.samples if file.features_in == "columns" else pd.Index(file.table.names)
        if rows is not None and 2 * rows.nunique() <= len(rows) > 10 and not reading.duplicates:
            raise InputError(
                f"{file.name} repeats most names of its rows, such as {rows[0]!r}. If it has a row "
                "for each value, add --long SAMPLE,FEATURE,VALUE. If not, name the column of ids "
                "with --id, or merge the features with --duplicates."
            )
        if file.samples is not None:
            refuse_repeats(file.samples, "sample", file.name)


def _guess(files: dict[str, StudyFile], reading: Reading) -> list[Orientation]:
    """Where each table has its features. Studies share those, and assays share their samples."""
    every = list(files.values())
    if reading.id_column is not None:
        in_rows = columns.FEATURE_ID.fullmatch(plain_name(reading.id_column))
        return ["rows" if in_rows else "columns"] * len(every)
    told = [_by_labels(file, reading) for file in every]
    if len(every) == 1:
        return [told[0] or _by_convention(every[0].table)]
    axes = [(Ids(file.table.names[1:]), Ids(_row_names(file))) for file in every]
    shared = [_as_assay(own, axes[at == 0]) for at, own in enumerate(axes)]
    if reading.views or (reading.views is None and _look_like_assays(files, told, shared)):
        each = zip(told, shared, every, strict=True)
        return [own or way or _by_levels(file.table) or "columns" for own, way, file in each]
    across, down = map(Ids.likeness, axes[0], axes[1])
    if across > 0.3 >= down:
        return ["columns"] * len(every)
    if down > 0.1 > across and every[0].table.share_of_numbers()[0] < 0.5:
        return ["rows"] * len(every)
    first = every[0].table
    measures = across == 1 and not re.search(r"\d", "".join(first.names[1:]))
    if measures and (told[0] == "rows" or (not told[0] and _may_be_turned(first, named=False))):
        raise InputError(
            f"The tables all have the columns {name_some(first.names[1:])}. If each file "
            "is one sample, name its column with --values; if not, add --features-in."
        )
    return [told[0] or _by_convention(first)] * len(every)


def _look_like_assays(
    files: dict[str, StudyFile],
    told: Sequence[Orientation | None],
    shared: Sequence[Orientation | None],
) -> bool:
    """Assays with samples in rows share their labels just as studies with features in rows do."""
    ways = [(file.table, way) for file, way in zip(files.values(), shared, strict=True)][:3]
    fronts = [
        set(prefixes((table.labels(0).dropna() if way == "rows" else table.names)[-20:]))
        for table, way in ways
    ]
    assays = (
        (all(len(own) == 1 for own in fronts) and name_assays(set.union(*fronts)))
        or (not any(told) and name_assays(files))
        or any(way and way == own for way, own in zip(shared, told, strict=True))
    )
    # The values overrule nothing, but they can leave it open: a corner may name the header.
    if assays or not any(told):
        for table, way in ways:
            if way and (by_values := _by_levels(table)) and (by_values == way) != assays:
                raise InputError(UNSETTLED)
    return assays


def _row_names(file: StudyFile) -> pd.Series:
    if file.samples is not None:
        return file.samples.to_series()
    return file.table.labels(find_id_column(file.table) or 0)


def _by_labels(file: StudyFile, reading: Reading) -> Orientation | None:
    """Where the features are, if the table's labels or those that the user named tell it."""
    if file.features_in != "auto":
        return file.features_in
    table, named = file.table, [*reading.facts, *reading.features]
    if named:
        bare = Ids([*named, *(part for name in named for part in re.split("[,:]", name))])
        across, down = (bare.likeness(Ids(own)) for own in (table.names[1:], table.labels(0)))
        if bool(across) != bool(down):
            return "rows" if down else "columns"
    corner = plain_name(_row_names(file).name)
    is_text = table.share_of_numbers() < 0.5
    at = int(is_text.argmax())
    distinct = table.labels(at)[:20].is_unique and not columns.NAMES_SAMPLES.fullmatch(corner)
    # A nutrient called "protein" is a feature, where a column of protein names is text.
    for k in (0, at) if distinct else (0,):
        name = plain_name(table.names[k])
        if columns.FEATURE_ID.fullmatch(name) and (is_text[k] or re.search("id|ref|symbol", name)):
            return "rows"
    rows = table.labels(0).iloc[:20].fillna("")

    def are(pattern: re.Pattern[str], labels: Sequence[str]) -> bool:
        return all(map(pattern.fullmatch, labels))

    has_facts = rows.map(plain_name).isin(("study", "batch", "label", "class", "group")).sum() == 1
    in_rows = are(_FEATURE, rows) or are(_SAMPLE, table.names[-2:])
    in_columns = are(_SAMPLE, rows) or are(_FEATURE, table.names[-2:])
    if has_facts or in_rows != in_columns:
        return "rows" if has_facts or in_rows else "columns"
    # MetaboAnalyst and others call the header "Sample", so that name alone may not settle it.
    doubt = corner in ("sample", "samples") and _may_be_turned(table, named=True)
    return "columns" if columns.NAMES_SAMPLES.fullmatch(corner) and not doubt else None


def _may_be_turned(table: LoadedTable, named: bool) -> bool:
    """Whether the table could as well be a matrix of features by samples."""
    at, levels = find_id_column(table), _by_levels(table)
    if any(columns.SAMPLE_FACT.fullmatch(plain_name(n)) for n in table.names[1:30]):
        return False
    tall = len(table) >= table.width
    if at is None:
        return levels == "rows" and tall and table.cells.rows.name is not None
    if levels:
        return levels == "rows" and (tall or not named)
    if not tall or table.cells.rows.name is None:  # a DataFrame has its samples in rows
        return False
    # Samples are mostly numbered, as in P1, P2. Where both sides are, only the letters can tell.
    down, across = (set(stems(own)) for own in (table.labels(at)[:200].dropna(), table.names[1:]))
    numbered = len(down) <= 3 and not any("0.0" in stem for stem in down)
    numbered_header = 3 * len(across) < table.width and len(across) <= 3
    if across <= {"x0", "v0", "g0", "f0"} or down <= {"0", "s0", "id0", "p0"}:
        return False
    return (not numbered and numbered_header) if named else (not numbered or numbered_header)


def _by_convention(table: LoadedTable) -> Orientation:
    if _may_be_turned(table, named=False):
        raise InputError(
            f"{table.source} has rows such as {name_some(table.labels(0)[:3])} and columns such as "
            f"{name_some(table.names[-3:])}, and either may be the samples. {SAY_WHICH_WAY}"
        )
    return "columns"


def _as_assay(own: Sequence[Ids], other: Sequence[Ids]) -> Orientation | None:
    """Where the features are, if the labels that another table has too are the samples."""
    across, down = (max(axis.likeness(each) for each in other) for axis in own)
    return "rows" if across > 1.5 * down else "columns" if down > 1.5 * across else None


def _by_levels(table: LoadedTable) -> Orientation | None:
    """Where the features are, if the values tell it: they differ in level, and samples hardly."""
    corner = table.take(slice(100)).select(slice(1, 101))
    values = corner.select(corner.share_of_numbers() == 1).values
    if min(values.shape) < 6:
        return None
    ranks = pd.Series(values.ravel()).rank()
    ranked = pd.DataFrame(ranks.to_numpy().reshape(values.shape))
    across, down = (ranked.mean(axis=axis).var() for axis in (0, 1))
    if max(across, down) > max(5 * min(across, down), ranks.var() / 2):
        return "columns" if across > down else "rows"
    return None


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


def _turn(file: StudyFile, reading: Reading) -> None:
    """The sheet says which columns are samples; failing that the tool, or else the values do."""
    table, header = file.table, pd.Index(file.table.names, dtype=object)
    is_text, first = table.share_of_numbers() <= 0.5, plain_name(header[0])
    if (at := file.ids_at) is None:
        # The first column, unless it holds row numbers or a sample's values and another has text.
        named = columns.FEATURE_ID.fullmatch(first) or first == "id"
        at = 0 if named else int(is_text.argmax())
        if not (named or is_text.any()) and first and stems(header).nunique() == 1:
            raise InputError(f"{file.name} has no column of feature names. Add one.")
    plain = header.map(plain_name)
    is_sample = ~is_text & (header != "") & ~plain.str.fullmatch(columns.FEATURE_FACT.pattern)
    is_sample[at] = False
    if file.usual_samples is not None:
        is_sample &= file.usual_samples
    if file.listed is not None:
        # A column that is named like the listed ones is a sample that the sheet lacks.
        listed = file.listed >= 0
        alike = stems(header).isin(stems(header[listed])) | header.str.startswith("TCGA")
        if file.lacks_listed and len(left := header[is_sample & ~listed & ~alike]):
            reading.warnings.append(
                f"The sheet does not list the columns {name_some(left)}, so they were not used. "
                "If they are samples, give them the sheet's ids."
            )
        is_sample = listed | (is_sample & alike)
    is_sample &= ~plain.isin(names_within(reading.exclude))
    is_sample[at] = False
    reading.notes.append(f"{file.name} has its features in rows and its samples in columns.")
    if skipped := [name for name in header[~is_sample] if name and name != header[at]]:
        reading.notes.append(f"Columns that were not used as samples: {name_some(skipped, 20)}.")
    if file.listed is None and (odd := outside_the_series(header[is_sample])):
        reading.warnings.append(
            f"These columns were used as samples, but may describe the features: {name_some(odd)}. "
            "If so, leave them out with --exclude."
        )
    features = table.labels(at)
    has_name = features.notna().to_numpy()
    if not (has_name.any() and is_sample.any()):
        raise InputError(f"{file.name} needs feature names in {features.name!r}, and samples.")
    if not has_name.all():
        reading.notes.append(f"Rows without a feature name were dropped: {(~has_name).sum():,}.")
    file.samples, file.unused = header[is_sample], tuple(skipped)
    file.table = table.take(has_name).select(is_sample).turned(features[has_name].tolist())
    file.listed = None if file.listed is None else file.listed[is_sample]

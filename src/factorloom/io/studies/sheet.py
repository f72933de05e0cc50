"""A sample sheet, and where its ids are in a table."""

import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies.columns import names_within, plain_name, refuse_repeats
from factorloom.io.studies.ids import Ids, count_found, find_id_column
from factorloom.io.studies.options import SAY_WHICH_WAY, Orientation, Reading, StudyFile
from factorloom.io.tables.loaded import LoadedTable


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

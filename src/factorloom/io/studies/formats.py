"""Tables as programs write them: known tools, long tables, and a file for each sample."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns
from factorloom.io.studies.columns import find_columns, plain_name, refuse_repeats
from factorloom.io.studies.files import (
    Cells,
    LoadedTable,
    Reading,
    Source,
    StudyFile,
    check_size,
    load,
)
from factorloom.io.studies.ids import Ids, find_id_column

Sources: TypeAlias = "Source | Sequence[Source] | Mapping[str, Source]"

_WIDEST = 30  # of a long table, or a sample's file, that no tool or option describes
_LONG = "--long SAMPLE,FEATURE,VALUE"
_AROUND_A_NAME = re.compile(
    r"(?i)^.*\.(xls\w?|ods)#"
    r"|(\.(csv|tsv|txt|tab|gct|sf|parquet|xls\w?|ods|h5ad|zarr|gz|bz2|xz|zst|zip))+$"
)


@dataclass(frozen=True)
class _Tool:
    """A table with a row for each feature or, if it is long, for each feature and sample."""

    name: str
    has: str  # the columns that it is known by, between bars. The first names the features.
    samples: tuple[str, ...] = (".+",)  # patterns for the samples' columns, the best first
    others: str = ""  # a pattern for further columns of numbers that describe the features
    value: str = ""  # the measurement, where a file is one sample or the table is long
    sample: str = ""  # the samples of a long table
    detail: str = ""  # what tells apart a long table's features of one name
    drop: Mapping[str, str] = field(default_factory=dict)  # rows to leave out: a column's pattern
    missing: tuple[str, ...] = ()
    zero_is_missing: bool = False
    estimates_counts: bool = False


# Rows that HTSeq and STAR add to the counts.
_TOTALS = "__[a-z]|N_(?:unmapped|multimapping|noFeature|ambiguous)$"
_DECOYS = dict.fromkeys(
    ("Reverse", "Decoy", "Potential contaminant", "Contaminant", "Only identified by site"), r"\+"
) | {"Protein IDs": "REV__|CON__", "Majority protein IDs": "REV__|CON__"}
_MAXQUANT = (
    r"LFQ.intensity.+",
    r"Reporter.intensity.corrected.\d+\D.+",
    r"Reporter.intensity.corrected.+",
    r"Intensity.+",
    r"iBAQ.(?!peptides).+",
)
_FRAGPIPE = (".+ MaxLFQ Intensity", ".+(?<!Unique)(?<!Total) Intensity")
_DIANN = r"N\.(Proteotypic\.)?Sequences|Proteotypic|Precursor\.Charge"
_PEAKS = (".+ Peak area", ".+ Peak height", "datafile:.+:area")
_PG = (r".+\.PG\.Quantity",)
_DISCOVERER = (r"Abundances..Normalized...F\d+.+", r"Abundance..F\d+.+")
_OLINK_CONTROLS = (
    "(?i:control[_ ]sample|(?:neg(?:ative)?|plate)[_ ]?(?:control|ctrl))|IPC(?:$|[^a-zA-Z])"
)
_OLINK = {"SampleType": ".*CONTROL", "AssayType": ".*_ctrl", "SampleID": _OLINK_CONTROLS}
_OLINK_FOOTER = (
    "(?:Max|Plate)? ?LOD$|Missing Data|Normalization|[LU]LOQ|Lowest quant|Assay warn|Unit$"
)

# A new tool needs a line here, and no code. The first that fits a table is taken.
# fmt: off
_TOOLS = (
    _Tool("MaxQuant", "Protein IDs", _MAXQUANT, drop=_DECOYS, zero_is_missing=True),
    _Tool("MaxQuant", "Majority protein IDs", _MAXQUANT, drop=_DECOYS, zero_is_missing=True),
    _Tool("MaxQuant", "id|Positions within proteins", _MAXQUANT, ".+___\\d", drop=_DECOYS,
          zero_is_missing=True),
    _Tool("MaxQuant", "Sequence|Proteins|PEP", _MAXQUANT, drop=_DECOYS, zero_is_missing=True),
    _Tool("FragPipe", "Peptide Sequence|Protein ID", _FRAGPIPE, drop={"Protein": "rev_|contam_"},
          zero_is_missing=True),
    _Tool("FragPipe", "Protein|Protein ID", _FRAGPIPE, drop={"Protein": "rev_|contam_"},
          zero_is_missing=True),
    _Tool("TMT-Integrator", "Index|ReferenceIntensity", others="NumberPSM|MaxPepProb"),
    _Tool("Proteome Discoverer", "Accession|# PSMs", _DISCOVERER,
          drop={"Contaminant": "True|TRUE"}),
    _Tool("DIA-NN", "Protein.Group|Run|PG.MaxLFQ", value="PG.MaxLFQ", sample="Run",
          zero_is_missing=True),
    _Tool("DIA-NN", "Precursor.Id|Protein.Group", others=_DIANN, zero_is_missing=True),
    _Tool("DIA-NN", "Protein.Group", others=_DIANN, zero_is_missing=True),
    _Tool("Spectronaut", "PG.ProteinGroups|R.FileName", value="PG.Quantity", sample="R.FileName",
          missing=("Filtered",)),
    _Tool("Spectronaut", "PG.ProteinGroups", _PG, missing=("Filtered",)),
    _Tool("Spectronaut", "PG.ProteinAccessions", _PG, missing=("Filtered",)),
    _Tool("Olink", "Assay|OlinkID|SampleID", value="NPX", sample="SampleID", detail="OlinkID",
          drop=_OLINK),
    _Tool("MZmine", "row ID|row m/z", _PEAKS, zero_is_missing=True),
    _Tool("MZmine", "id|mz|rt", _PEAKS, zero_is_missing=True),
    _Tool("featureCounts", "Geneid|Chr|Start|End|Strand|Length"),
    _Tool("salmon", "Name|EffectiveLength|NumReads", value="NumReads", estimates_counts=True),
    _Tool("kallisto", "target_id|eff_length|est_counts", value="est_counts", estimates_counts=True),
    _Tool("RSEM", "transcript_id|IsoPct", value="expected_count", estimates_counts=True),
    _Tool("RSEM", "gene_id|expected_count", value="expected_count", estimates_counts=True),
    _Tool("StringTie", "Gene ID|Coverage|FPKM|TPM", value="TPM"),
    _Tool("STAR", "gene_id|unstranded|stranded_first", value="unstranded"),
    _Tool("GISTIC", "Gene Symbol|Cytoband", others="Locus.ID|Gene.ID"),
    _Tool("cBioPortal", "Hugo_Symbol|Entrez_Gene_Id"),
)
# fmt: on


def load_studies(sources: Sources, reading: Reading) -> dict[str, StudyFile]:
    """Each table as a matrix, either way round, under its study's name."""
    named, files = _name_sources(sources), {}
    for name, source in named.items():
        found = [_as_matrix(file, reading) for file in load(source, reading)]
        if len(found) == 1:
            files[name] = found[0]
            continue
        _check_sheets(found)
        book = f"{name}/" if len(named) > 1 else ""
        files |= {book + _AROUND_A_NAME.sub("", file.name): file for file in found}
    return _gather_samples(files, reading)


def _name_sources(sources: Sources) -> dict[str, Source]:
    """Each source under the shortest part of its path that tells them apart."""
    if isinstance(sources, Mapping):
        named = {str(name): source for name, source in sources.items()}
    else:
        if isinstance(sources, str) or not isinstance(sources, Sequence):
            sources = [sources]
        paths = [
            Path(source if isinstance(source, str | PathLike) else f"study_{number}").resolve()
            for number, source in enumerate(sources, 1)
        ]
        refuse_repeats(pd.Index(paths), "file", "The list of tables")
        # salmon and kallisto name the folder after the sample.
        own = [p.parent if p.name in ("quant.sf", "abundance.tsv") else p for p in paths]
        bare, folders = [_AROUND_A_NAME.sub("", p.name) for p in own], [p.parent.name for p in own]
        options: list[list] = [bare, folders, [p.name for p in paths], paths]
        names = next(names for names in options if len(set(names)) == len(paths))
        named = dict(zip(map(str, names), sources, strict=True))
    if not named:
        raise InputError("No table was given.")
    return named


def _check_sheets(sheets: list[StudyFile]) -> None:
    """Sheets are studies if they have much the same columns, and name different samples.

    Otherwise they may as well be a table and its sample sheet, or raw and normalised values.
    """
    ids = []
    for sheet in (file.table for file in sheets):
        at = find_id_column(sheet)
        name = "" if at is None else plain_name(sheet.names[at])
        alike = Ids(sheet.names).likeness(Ids(sheets[0].table.names)) > 0.5
        if at is not None and name and columns.SAMPLE_ID.fullmatch(name) and alike:
            ids.append(sheet.labels(at))
    if len(ids) == len(sheets) and pd.concat(ids).dropna().is_unique:
        return
    book, names = sheets[0].name.partition("#")[0], [sheet.name for sheet in sheets]
    raise InputError(
        f"{book} has tables in the sheets {name_some(name.partition('#')[2] for name in names)}. "
        f"Name the one to use, as in {names[0]!r}, or one for each study or assay, as in "
        f"{names[0]!r} {names[1]!r}. A sample sheet is named in the same way, after --samples."
    )


def _as_matrix(file: StudyFile, reading: Reading) -> StudyFile:
    """Follow --long, a known tool's description, or the look of a long table, in this order."""
    if file.features_in != "auto":
        return file
    if reading.long:
        if len(roles := find_columns(reading.long, file.table.names, "--long")) != 3:
            raise InputError(f"Name three columns, as in {_LONG}.")
        return _widen(file, roles, reading)
    if (olink := _wide_olink(file.table, reading)) is not None:
        return olink
    if reading.features_in == "columns":
        return file
    if (tool := _recognise(file, reading)) is not None:
        return _as_described(file, tool, reading)
    if reading.features_in == "auto" and (found := _long_columns(file.table, reading)):
        return _widen(file, found, reading)
    if reading.values and (asked := _columns_like(file.table, _measure(reading.values))).sum() > 1:
        return replace(file, usual_samples=asked)
    return file


def _recognise(file: StudyFile, reading: Reading) -> _Tool | None:
    """The tool that wrote the table. Marks the columns of its features and its samples."""
    table = file.table
    pointed = [name.replace(" ", ".").replace("/", ".") for name in table.names]  # as R writes them
    present = set(pointed)
    for tool in _TOOLS:
        if not present.issuperset(has := re.sub("[ /]", ".", tool.has).split("|")):
            continue
        others = _columns_like(table, f"{tool.has}|{tool.others}")
        asked = [_measure(reading.values)] if reading.values and not tool.value else tool.samples
        for pattern in asked:
            if (usual := _columns_like(table, pattern) & ~others).any() or tool.value:
                file.ids_at, file.usual_samples = pointed.index(has[0]), usual
                return tool
    return _Tool("HTSeq", "") if _rows_like(table, 0, _TOTALS).any() else None


def _as_described(file: StudyFile, tool: _Tool, reading: Reading) -> StudyFile:
    table, ids_at = file.table, file.ids_at or 0
    reading.notes.append(f"{file.name} was read as {tool.name} writes it.")
    dropped = _rows_like(table, ids_at, _TOTALS)
    for at, name in enumerate(table.names):
        if pattern := tool.drop.get(name) or tool.drop.get(name.replace(".", " ")):
            dropped = dropped | _rows_like(table, at, pattern)
    file.table = _without_rows(table, dropped, ids_at, reading.notes).blanked(tool.missing)
    file.zero_is_missing = tool.zero_is_missing
    file.estimates_counts = tool.estimates_counts and reading.values in (None, tool.value)
    if tool.value:
        value = find_columns([reading.values or tool.value], table.names, "--values")[0]
        if tool.sample:
            return _widen(file, [tool.sample, table.names[ids_at], value], reading, tool.detail)
        file.usual_samples = np.isin(table.names, value)
    return replace(file, features_in="rows")


def _wide_olink(table: LoadedTable, reading: Reading) -> StudyFile | None:
    """Olink's wide export describes the assays in rows above and below the samples."""
    top = [table.names[0], *table.take(slice(5)).labels(0).fillna("")]
    if not ("Assay" in top and "OlinkID" in top):
        return None
    n_above = max(top.index("Assay"), top.index("OlinkID"))
    above = [table.names, *table.take(slice(n_above)).to_text().fillna("").to_numpy().tolist()]
    names, ids = (pd.Series(above[top.index(row)], dtype=object) for row in ("Assay", "OlinkID"))
    is_assay = ids.str.match(r"OID\d")  # the others hold plates, controls and quality checks
    names = names.mask(is_assay & names.duplicated(keep=False), names + "_" + ids)
    body = replace(table, names=["SampleID", *names[1:]]).take(slice(n_above, None))
    reading.notes.append(f"{table.source} was read as Olink writes it.")
    dropped = _rows_like(body, 0, f"{_OLINK_CONTROLS}|{_OLINK_FOOTER}")
    body = _without_rows(body, dropped, 0, reading.notes).blanked(["No Data"])
    return StudyFile(body, "columns", ids_at=0, facts=names[~is_assay].tolist())


def _measure(word: str) -> str:
    """A pattern for the columns of one measurement, as in `iBAQ P1` or `P1_tpm`."""
    return rf"{re.escape(word)}[\W_].+|.+[\W_]{re.escape(word)}"


def _columns_like(table: LoadedTable, pattern: str) -> np.ndarray:
    return np.array([bool(re.fullmatch(pattern, name)) for name in table.names])


def _rows_like(table: LoadedTable, at: int, pattern: str) -> np.ndarray:
    return table.labels(at).str.match(f"(?:{pattern})").fillna(False).to_numpy(bool)


def _without_rows(
    table: LoadedTable, dropped: np.ndarray, ids_at: int, notes: list[str]
) -> LoadedTable:
    if dropped.any():
        gone = name_some(table.labels(ids_at)[dropped].unique())
        notes.append(f"Rows of decoys, contaminants, controls or totals were dropped: {gone}.")
    return table.take(~dropped)


def _long_columns(table: LoadedTable, reading: Reading) -> list[str] | None:
    """The samples, features and values, if only a pair of labels tells the rows apart."""
    if not 3 <= table.width <= _WIDEST:
        return None
    sizes, numbers = {}, []
    for at, (name, share) in enumerate(zip(table.names, table.share_of_numbers(), strict=True)):
        if share <= 0.5 or (name and columns.SAMPLE_ID.fullmatch(plain_name(name))):
            sizes[name] = table.labels(at).nunique()
        elif name and share > 0.5:
            numbers.append(name)
    labels = sorted((name for name in sizes if sizes[name] > 1), key=lambda name: -sizes[name])
    samples = [name for name in labels if columns.SAMPLE_ID.fullmatch(plain_name(name))]
    features = [name for name in labels if columns.FEATURE_ID.fullmatch(plain_name(name))]
    repeated = len(labels) > 1 and sizes[labels[0]] <= 0.7 * len(table)
    crossed = math.prod(sizes[name] for name in labels) >= len(table)
    if not (repeated and crossed and 1 <= len(numbers) <= (10 if features else 3)):
        return None
    if len(others := [name for name in labels if name not in (*samples, *features)]) == 1:
        samples, features = samples or others, features or others
    asked = plain_name(reading.values or "value")
    values = [name for name in numbers if plain_name(name) == asked] or numbers
    if not (samples and features and len(values) == 1):
        raise InputError(
            f"{table.source} looks like a long table, with a row for each value. Name its columns "
            f"with {_LONG}; it has {name_some(table.names, _WIDEST)}. If each row is a sample, "
            "add --features-in columns."
        )
    return [samples[0], features[0], values[0]]


def _widen(file: StudyFile, roles: list[str], reading: Reading, detail: str = "") -> StudyFile:
    """A row for each sample. Columns that are constant within samples describe them."""
    table, place = file.table, {name: at for at, name in enumerate(file.table.names)}

    def text(name: str) -> pd.Series:
        return table.labels(place[name]).astype("string[pyarrow]")

    if (blank := (text(roles[0]).isna() | text(roles[1]).isna()).to_numpy()).all():
        raise InputError(f"{file.name} has no row with both {name_some(roles[:2])}.")
    if blank.any():
        reading.notes.append(f"Rows without a sample or a feature were dropped: {blank.sum():,}.")
        table = table.take(~blank)
    ids, names, written = map(text, roles)
    if detail:
        several = text(detail).groupby(names).transform("nunique") > 1
        names = names.mask(several, names + "_" + text(detail))
    if "view" in place and "view" not in roles:
        views = columns.one_spelling(text("view").fillna(""), reading.notes, reading.warnings)
        file.has_views = views.nunique() > 1
        names = views + ":" + names if file.has_views else names

    down, samples = ids.factorize()
    across, features = names.factorize()
    check_size(len(samples), len(features), file.name)
    row_of = np.full((len(features), len(samples)), -1)
    row_of[across, down] = np.arange(len(table))
    codes = written.factorize()[0]
    if (differs := codes != codes[row_of[across, down]]).any():
        raise InputError(
            f"{file.name} has several values for the sample {ids[differs].iloc[0]!r} and the "
            f"feature {names[differs].iloc[0]!r}. Keep one, or name other columns with {_LONG}."
        )

    first = np.unique(down, return_index=True)[1]
    others = ((n, text(n).factorize()[0]) for n in place if n not in roles and n not in features)
    facts = [name for name, own in others if (own == own[first][down]).all()]
    arrays = [table.take(first).column(place[name]) for name in facts]
    values = table.column(place[roles[2]])
    arrays += [values.take(pa.array(rows, mask=rows < 0)) for rows in row_of]
    index = pd.Index(samples.tolist(), name=roles[0])
    wide = LoadedTable.of(file.name, Cells([*facts, *features], arrays, index, table.cells.mark))
    reading.notes.append(
        f"{file.name} is long: its samples, features and values are {name_some(roles)}."
    )
    file.ids_at = file.usual_samples = None
    return replace(
        file, table=wide, features_in="columns", samples=index, facts=facts, lacks_header=False
    )


def _gather_samples(files: dict[str, StudyFile], reading: Reading) -> dict[str, StudyFile]:
    """One table from files that each hold one sample's value of much the same features."""
    every, samples = list(files.values()), []
    for file in every:
        if (own := _one_sample(file, reading)) is None:
            return files
        samples.append(own)
    alike = len(samples) > 1 and samples[0].index.isin(samples[1].index).mean() > 0.5
    if not (alike or all(file.features_in == "rows" for file in every)):
        return files
    if not all(own.index.equals(samples[0].index) for own in samples):
        for file, own in zip(every, samples, strict=True):
            refuse_repeats(own.index, "feature", file.name)
    joined, first = pd.concat(samples, axis=1), every[0]
    is_measure = joined.columns[0] in [tool.value for tool in _TOOLS] + [reading.values]
    if is_measure or first.lacks_header or not joined.columns.is_unique:
        joined.columns = list(files)
    reading.notes.append(
        f"Each file is one sample, with its values in {name_some({own.name for own in samples})}."
    )
    if n_partial := len(joined) - min(map(len, samples)):
        reading.notes.append(f"A file lacks up to {n_partial:,} features, which count as missing.")
    table = LoadedTable.from_frame(joined.rename_axis("feature").reset_index(), "The joined table")
    table = replace(table, cells=replace(table.cells, rows=joined.index))
    file = StudyFile(table, "rows", ids_at=0, usual_samples=np.arange(table.width) > 0)
    file.zero_is_missing, file.estimates_counts = first.zero_is_missing, first.estimates_counts
    return {"samples": file}


def _one_sample(file: StudyFile, reading: Reading) -> pd.Series | None:
    """The file's one column of values by feature, if that is what it holds."""
    table, at = file.table, file.ids_at or 0
    is_upright = "columns" in (file.features_in, reading.features_in)
    if is_upright or reading.views or table.width > _WIDEST:
        return None
    is_value = (table.share_of_numbers() > 0.5) & (np.arange(table.width) != at)
    is_value &= ~columns.matches(map(plain_name, table.names), columns.FEATURE_FACT)
    if file.usual_samples is not None:
        is_value &= file.usual_samples
    elif reading.values:
        is_value = np.isin(table.names, find_columns([reading.values], table.names, "--values"))
    if is_value.sum() != 1 or columns.NAMES_SAMPLES.fullmatch(plain_name(table.names[at])):
        return None
    return table.select(is_value).to_text().iloc[:, 0].set_axis(pd.Index(table.labels(at)))

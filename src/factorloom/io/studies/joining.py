"""Tables joined to their sheet, to other studies, and to other assays of the same samples."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies.columns import SAMPLE_FACT, plain_name
from factorloom.io.studies.features import StudyData
from factorloom.io.studies.files import LoadedTable, StudyFile, check_size
from factorloom.io.studies.ids import id_keys
from factorloom.labels import label_text

UNSETTLED = (
    "The tables may be assays of the same samples, or separate studies. "
    "Say which, with --views or --no-views."
)
_VERSION = re.compile(r"^(ens[a-z]*\d{6,}|[nx][mrp]_\d{6,})\.\d+")
# A group for each kind of molecule, since RNA-seq and arrays are rather two studies.
_ASSAY = re.compile(
    r"(?:^|_)(?:(mi_?rna|micro_?rna)|(m?rna(?:seq)?|gex|expr(?:ession)?|transcriptom\w+)"
    r"|(prot(?:eins?|eom\w+)?|rppa|adt)|(phospho\w*)|(meth(?:yl\w*)?)|(cn[av])|(mut(?:ations?)?)"
    r"|(atac)|(metab(?:ol\w+)?)|(lipid\w*)|(cytokines?)|(microbio\w+)|(drugs?))(?:_|$)"
)
_FEWEST_FEATURES = 3  # protein_g and lipid_g are two nutrients


def respell(files: list[StudyFile], expected: Sequence[str], notes: list[str]) -> None:
    """Give a name that differs only in letter case or version the spelling that was seen first."""

    def keys(names: Iterable[str]) -> pd.Index:
        folded = (label_text(name).casefold() for name in names)
        return pd.Index([_VERSION.sub(r"\1", key) if "." in key else key for key in folded])

    seen = dict.fromkeys(expected if len(expected) else files[0].columns)
    for file in files:
        names = file.columns
        if seen.keys() >= set(names):
            continue
        spelling, own = dict(zip(keys(seen), seen, strict=True)), keys(names)
        is_clear = ~own.duplicated(keep=False) & ~pd.Index(names).isin(seen)
        each = zip(own, names, is_clear, strict=True)
        new = [spelling.get(key, name) if clear else name for key, name, clear in each]
        if changed := [f"{a!r} as {b!r}" for a, b in zip(names, new, strict=True) if a != b]:
            notes.append(f"{len(changed):,} names in {file.name} were read like {changed[0]}.")
        file.rename(new)
        seen |= dict.fromkeys(new)


def name_as_fitted(part: StudyFile, name: str, fitted: pd.Index, notes: list[str]) -> None:
    """Put the assay in front of a table's features, where a model has them as `mrna:TP53`."""
    if not all(":" in feature for feature in fitted) or fitted.isin(part.columns).any():
        return
    own, known = {column.casefold() for column in part.columns}, dict[str, dict[str, str]]()
    for feature in fitted:
        view, _, rest = feature.partition(":")
        known.setdefault(view, {})[rest.casefold()] = feature
    alike = {view: len(own & set(has)) / len(own | set(has)) for view, has in known.items()}
    least, words = max(alike.values(), default=0) / 2, set(plain_name(name).split("_"))
    if not least:
        return
    # Names such as study_1 were made up for tables in memory, and tell nothing.
    words = set() if re.fullmatch(r"study_\d+", name) else words
    ranks = {
        view: (len(words.intersection(plain_name(view).split("_"))), alike[view] > least)
        for view in known
        if alike[view]
    }
    view, *others = (view for view in ranks if ranks[view] == max(ranks.values()))
    if others:
        raise InputError(
            f"{part.name} may be any of the model's assays {name_some([view, *others])}. "
            "Name the table after its assay."
        )
    part.rename([known[view].get(column.casefold(), column) for column in part.columns])
    notes.append(f"{part.name} was read as the model's assay {view!r}.")


def add_sheet(
    parts: list[StudyData],
    files: list[StudyFile],
    sheet: LoadedTable,
    claimed: list[str],
    notes: list[str],
) -> None:
    """Put the sheet's facts in front of those from the samples' own tables."""
    unused = np.ones(len(sheet), bool)
    for part, file in zip(parts, files, strict=True):
        rows = np.asarray(file.rows_in_sheet(part.X.index))
        unused[rows] = False
        listed = sheet.without(file.sheet_column).take(rows).to_text().set_axis(part.X.index)
        _refuse_differences(part.annotations, listed, claimed, f"{sheet.source} and the table")
        others = part.annotations.drop(columns=listed.columns, errors="ignore")
        part.annotations = pd.concat([listed, others], axis=1)
    if len(ids := sheet.labels(files[0].sheet_column)[unused].dropna()):
        notes.append(f"Samples in {sheet.source} that have no data: {name_some(ids)}.")


def _refuse_differences(
    first: pd.DataFrame, second: pd.DataFrame, claimed: list[str], both: str
) -> None:
    for name in first.columns.intersection(second.columns).intersection(claimed):
        if (differs := (first[name] != second[name]).fillna(False).to_numpy(bool)).any():
            raise InputError(
                f"{both} both have a column {name!r}, and they differ for "
                f"{name_some(first.index[differs])}. Remove one of the two."
            )


def stack(parts: list[StudyData], files: list[StudyFile], notes: list[str]) -> StudyData:
    """The studies' samples, one table under the other."""
    if len(parts) == 1:
        return parts[0]
    X = _match_features(files, [part.X for part in parts], notes)
    facts = pd.concat(part.annotations for part in parts)
    source = pd.concat(part.source for part in parts)
    ids = source.index
    if not ids.is_unique:
        _refuse_copies(X, ids)
        if files[0].listed is not None:
            raise InputError(
                f"The sheet cannot tell apart the samples {name_some(ids[ids.duplicated()])} of "
                "several tables. Give them ids of their own or, for assays, add --views."
            )
        ids = pd.Index(source.to_numpy(object) + ":" + ids.to_numpy(object), name="sample")
        if any(file.samples is not None for file in files):
            notes.append(
                "The tables share sample ids, so each id now starts with its table's name. "
                "If they are assays of the same samples, add --views."
            )
    X.index = facts.index = source.index = ids
    limits = pd.concat(part.limits for part in parts).groupby(level=0).max()
    return StudyData(X, facts, source, limits=limits)


def _match_features(
    parts: list[StudyFile], numbers: Sequence[pd.DataFrame], notes: list[str]
) -> pd.DataFrame:
    counts = pd.Index(np.concatenate([table.columns for table in numbers])).value_counts()
    check_size(sum(map(len, numbers)), len(counts), "The joined table")
    for part, table in zip(parts, numbers, strict=True):
        if not (counts[table.columns] > 1).any():
            raise InputError(
                f"{part.name} has no feature in common with the other tables: it has "
                f"{name_some(table.columns, 3) or 'none'}. Name the features alike in every "
                "table; if they are in rows, add --features-in rows. Assays of the same samples "
                "need the same sample ids, and --views."
            )
    if len(partial := counts.index[counts < len(parts)]):
        notes.append(
            f"Features that only some tables have count as missing in the others: "
            f"{name_some(partial)}."
        )
    return pd.concat(numbers, ignore_index=True)


def _refuse_copies(X: pd.DataFrame, ids: pd.Index) -> None:
    again = ids.duplicated(keep=False)
    rows = [row.tobytes() for row in X.to_numpy()[again]]
    if (copies := pd.MultiIndex.from_arrays([ids[again], rows]).duplicated()).any():
        raise InputError(
            f"The samples {name_some(ids[again][copies].unique())} are in two tables, with the "
            "same values. Give each sample once."
        )


def are_assays(parts: list[StudyFile], features: set[str], views: bool | None) -> bool:
    """Assays share their samples and hardly their features; studies at most their numbering."""
    if len(parts) == 1 or views is False:
        return False
    if any(part.samples is None for part in parts):
        # Only the user can vouch for the rows' order.
        return bool(views) and len({(len(p.table), p.samples is None) for p in parts}) == 1
    named: list[tuple[pd.Index, np.ndarray | None]] = [(p.samples, p.listed) for p in parts]
    ids = [id_keys(own).to_pylist() for own, _ in named]
    samples = _shares_in_others(_keys(named))
    if views or max(samples) <= 0.5:
        return bool(views) and max(samples) > 0
    features = {name for name in features if not SAMPLE_FACT.fullmatch(plain_name(name))}
    shared = _shares_in_others([features.intersection(part.columns) for part in parts])
    # Any study may count its samples 1, 2, 3 or S1, S2, S3, and may measure a part of the features.
    counted, numbered = (all(_count_up(own, stem) for own in ids) for stem in ("", r"\D*"))
    if min(shared) > 0.5 or (counted and min(shared) > 0 and max(shared) > 0.5):
        return False
    by_chance = (numbered and max(shared) > 0.5) or (counted and min(samples) < 1)
    if by_chance or min(shared) > 1 / 3 or min(samples) == 0:
        raise InputError(UNSETTLED)
    return True


def _keys(tables: Sequence[tuple[pd.Index, np.ndarray | None]]) -> list[pd.Index]:
    """What the same sample has in every assay: its row in the sheet, or else its id.

    TCGA's barcodes go on to name the aliquot, which is another for each assay.
    """
    loose = [pd.Index(id_keys(ids).to_pylist(), dtype=object) for ids, _ in tables]
    options = (
        [None if rows is None else pd.Index(np.where(rows < 0, ids, rows)) for ids, rows in tables],
        [own.str.replace(r"^(tcga\.\w+\.\w+\.\d\d).*", r"\1", regex=True) for own in loose],
        loose,
        [ids for ids, _ in tables],
    )
    return next(keys for keys in options if all(own is not None and own.is_unique for own in keys))


def _shares_in_others(labels: Sequence[Collection[str]]) -> list[float]:
    """For each table, the share of its labels that another has too."""
    counts = Counter(label for own in labels for label in set(own))
    return [sum(counts[label] > 1 for label in own) / max(len(own), 1) for own in labels]


def _count_up(ids: list[str], stem: str) -> bool:
    numbers = (re.fullmatch(rf"{stem}(\d+)", sample) for sample in ids)
    return all(number and int(number[1]) <= 2 * len(ids) for number in numbers)


def side_by_side(
    assays: dict[str, StudyData], files: list[StudyFile], claimed: list[str], notes: list[str]
) -> StudyData:
    """The assays' features, with one row for each sample under the id that it had first."""
    parts = list(assays.values())
    own_ids = [part.X.index for part in parts]
    keys = _keys([(ids, file.rows_in_sheet(ids)) for ids, file in zip(own_ids, files, strict=True)])
    first = pd.concat(map(pd.Series, own_ids, keys))
    first = first[~first.index.duplicated()]
    ids, widths = pd.Index(first, name="sample"), [part.X.shape[1] for part in parts]
    check_size(len(ids), sum(widths), "The joined table")

    blocks, limits, facts = [], [], pd.DataFrame(index=ids)
    for (name, part), own in zip(assays.items(), keys, strict=True):
        blocks.append(part.X.set_axis(first[own]).reindex(ids))
        limits.extend(pd.Series(part.limits).groupby(level=0).max().reindex(part.X.columns))
        text = part.annotations.set_axis(first[own]).reindex(ids)
        _refuse_differences(facts, text, claimed, f"{name} and another table")
        filled = {n: facts[n].fillna(text[n]) if n in facts else text[n] for n in text}
        facts = facts.assign(**filled)
        if len(own) < len(ids):
            notes.append(f"Samples without the assay {name!r}: {name_some(first.drop(own))}.")
    notes.append(
        f"The tables {name_some(assays, 10)} were joined as assays of the same {len(ids):,} "
        "samples. If they are separate studies, add --no-views."
    )

    X, views = pd.concat(blocks, axis=1), np.repeat(np.array(list(assays), object), widths)
    if not X.columns.is_unique:
        X.columns = pd.Index(views + ":" + X.columns.to_numpy(object), dtype=str)
        notes.append("The assays share feature names, so each now starts with its assay's name.")
    source = pd.Series("+".join(assays), ids, name="study")
    data = StudyData(X, facts, source, limits=pd.Series(limits, X.columns, float))
    data.views = pd.Series(views, X.columns, name="view") if len(set(views)) > 1 else None
    return data


def views_by_prefix(features: pd.Index, asked: bool, notes: list[str]) -> pd.Series | None:
    """Unless the user asked, only names of assays count: PC_34 and TG_52 are of one assay."""
    if not asked and not _ASSAY.search(plain_name(features[0])):
        return None
    views = pd.Series(prefixes(features), features, name="view")
    sizes = views.value_counts(sort=False)
    is_plain = sizes.min() >= _FEWEST_FEATURES and name_assays(sizes.index)
    if "" in sizes or len(sizes) == 1 or not (asked or is_plain):
        return None
    notes.append(f"The features' names give the assays {name_some(sizes.index, 10)}.")
    return views


def prefixes(features: Collection[str]) -> list[str]:
    """What stands in front of each name, as mrna does in `mrna_TP53`; empty where nothing does."""
    front = re.compile(r"[^:]+(?=:)" if all(":" in n for n in features) else r"[^\W_]+(?=[\W_])")
    return [found[0] if found else "" for found in map(front.match, features)]


def name_assays(names: Iterable[str]) -> bool:
    """Whether the names are those of different kinds of assay, such as mrna and protein."""
    kinds = {found and found.lastindex for found in map(_ASSAY.search, map(plain_name, names))}
    return None not in kinds and len(kinds) > 1

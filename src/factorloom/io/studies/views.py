"""Several assays of the same samples: telling them from studies, and joining them side by side."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies.columns import SAMPLE_FACT, plain_name
from factorloom.io.studies.ids import id_keys
from factorloom.io.studies.joining import Joined, refuse_differences, rename
from factorloom.io.studies.options import StudyFile, check_size

UNSETTLED = (
    "The tables may be assays of the same samples, or separate studies. "
    "Say which, with --views or --no-views."
)
# A group for each kind of molecule, since RNA-seq and arrays are rather two studies.
_ASSAY = re.compile(
    r"(?:^|_)(?:(mi_?rna|micro_?rna)|(m?rna(?:seq)?|gex|expr(?:ession)?|transcriptom\w+)"
    r"|(prot(?:eins?|eom\w+)?|rppa|adt)|(phospho\w*)|(meth(?:yl\w*)?)|(cn[av])|(mut(?:ations?)?)"
    r"|(atac)|(metab(?:ol\w+)?)|(lipid\w*)|(cytokines?)|(microbio\w+)|(drugs?))(?:_|$)"
)
_FEWEST_FEATURES = 3  # protein_g and lipid_g are two nutrients


def name_assays(names: Iterable[str]) -> bool:
    """Whether the names are those of different kinds of assay, such as mrna and protein."""
    kinds = {found and found.lastindex for found in map(_ASSAY.search, map(plain_name, names))}
    return None not in kinds and len(kinds) > 1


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


def side_by_side(assays: dict[str, Joined], claimed: list[str], notes: list[str]) -> Joined:
    """One row for each sample, under the id that it had first."""
    tables = list(assays.values())
    keys = _keys([(table.X.index, table.listed) for table in tables])
    first = pd.concat(pd.Series(t.X.index, own) for t, own in zip(tables, keys, strict=True))
    first = first[~first.index.duplicated()]
    ids, widths = pd.Index(first, name="sample"), [table.X.shape[1] for table in tables]
    check_size(len(ids), sum(widths), "The joined table")
    blocks, facts = [], pd.DataFrame(index=ids)
    for (name, table), own in zip(assays.items(), keys, strict=True):
        numbers, text = (t.set_axis(first[own]).reindex(ids) for t in (table.X, table.facts))
        refuse_differences(facts, text, claimed, f"{name} and another table")
        blocks.append(numbers)
        facts = facts.assign(
            **{n: facts[n].fillna(text[n]) if n in facts else text[n] for n in text}
        )
        if len(own) < len(ids):
            notes.append(f"Samples without the assay {name!r}: {name_some(first.drop(own))}.")
    notes.append(
        f"The tables {name_some(assays, 10)} were joined as assays of the same {len(ids):,} "
        "samples. If they are separate studies, add --no-views."
    )
    X, views = pd.concat(blocks, axis=1), np.repeat(np.array(list(assays), object), widths)
    limits = np.concatenate([t.limits.groupby(level=0).max().reindex(t.X.columns) for t in tables])
    if not X.columns.is_unique:
        X.columns = pd.Index(views + ":" + X.columns.to_numpy(object), dtype=str)
        notes.append("The assays share feature names, so each now starts with its assay's name.")
    source = pd.Series("+".join(assays), ids, name="study")
    by_feature = pd.Series(views, X.columns, name="view") if len(set(views)) > 1 else None
    return Joined(X, facts, source, pd.Series(limits, X.columns), views=by_feature)


def prefixes(features: Collection[str]) -> list[str]:
    """What stands in front of each name, as mrna does in `mrna_TP53`; empty where nothing does."""
    front = re.compile(r"[^:]+(?=:)" if all(":" in n for n in features) else r"[^\W_]+(?=[\W_])")
    return [found[0] if found else "" for found in map(front.match, features)]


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
    rename(part, [known[view].get(column.casefold(), column) for column in part.columns])
    notes.append(f"{part.name} was read as the model's assay {view!r}.")

"""The genes and cells that --genes and --where choose."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

from factorloom.cli.common import split_names
from factorloom.errors import InputError, name_some
from factorloom.io.numbers import parse_numbers
from factorloom.io.studies.columns import find_columns
from factorloom.io.tables import open_table
from factorloom.labels import encode_labels, label_text

_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_GENE_HEADINGS = ("gene", "genes", "symbol", "gene_symbol", "gene_name", "name", "x")


def chosen_genes(given: Sequence[str] | None) -> list[str] | None:
    if not given:
        return None
    genes = []
    for text in given:
        is_file = re.search(r"(?i)\.(csv|tsv|txt|xlsx?|parquet|gz)$", text) or _exists(text)
        genes += _genes_in(Path(text)) if is_file else split_names([text])
    return list(dict.fromkeys(genes))


def _exists(text: str) -> bool:
    return "," not in text and Path(text).is_file()


def _genes_in(path: Path) -> list[str]:
    """A table's column of genes, or else its first column, which may have no heading."""
    table = open_table(path)
    names = [name.lower() for name in table.names]
    headed = [names.index(name) for name in _GENE_HEADINGS if name in names]
    position = headed[0] if headed else 0
    listed = [gene for rows in table.batches([position]) for gene in rows.columns[0].to_pylist()]
    if not headed:
        listed = [*(table.names[:1] if listed else table.names), *listed]
    return [label_text(gene) for gene in listed if gene and str(gene).strip()]


def chosen_cells(cells: pd.DataFrame, rules: Sequence[str]) -> pd.Index:
    """The cells that meet every rule."""
    table = cells.assign(cell=cells.index)
    for rule in rules:
        parts = re.fullmatch(r"(.+?)(!=|<=|>=|==?|<|>)(.*)", rule)
        if parts is None:
            raise InputError(f"--where takes a rule such as type=T,B or 'size>50', not {rule!r}.")
        name = find_columns([parts[1].strip()], list(table), "--where")[0]
        if parts[2] in _COMPARISONS:
            table = table[_compare(table[name], parts[2], parts[3])]
        else:
            known = cells.index.to_series() if name == "cell" else cells[name]
            table = table[_is_among(known, parts[3])[table.index] != (parts[2] == "!=")]
        if table.empty:
            raise InputError(f"No cell is left after --where {rule}.")
    return table.index


def _compare(values: pd.Series, sign: str, text: str) -> pd.Series:
    rule = f"--where {values.name}{sign}{text}"
    limit = parse_numbers(pa.array([text]), lambda _: rule)[0]
    written = pa.array(values.astype("string").replace({"True": "1", "False": "0"}))
    numbers = parse_numbers(written, lambda at: f"{rule} needs numbers. Cell {values.index[at]!r}")
    return getattr(pd.Series(numbers, values.index), _COMPARISONS[sign])(limit)


def _is_among(values: pd.Series, text: str) -> pd.Series:
    codes, labels = encode_labels(values)
    # A label may itself hold a comma, as in "T cell, CD4".
    wanted = [text.strip()] if text.strip() in labels else split_names([text])
    if unknown := [label for label in wanted if label not in labels]:
        raise InputError(
            f"No cell has {name_some(unknown)} as its {values.name}. "
            f"There are {name_some(labels, 12)}."
        )
    return pd.Series(codes, values.index).isin(labels.get_indexer(wanted))

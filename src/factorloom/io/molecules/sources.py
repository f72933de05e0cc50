"""What a path or object holds: tables of molecules, their format, and outlines beside them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.molecules import stores, vendors
from factorloom.io.molecules.columns import as_table
from factorloom.io.molecules.outlines import Outlines, vendor_outlines
from factorloom.io.tables.files import Table, open_table, parquet_parts, reading


@dataclass(frozen=True)
class Filters:
    """Which molecules to keep; see `read_molecules`."""

    min_quality: float | None = 20
    keep_controls: bool = False
    unassigned: tuple[str, ...] = ()
    trust_outlines: bool = False


@dataclass(frozen=True)
class Source:
    """One input. Its tables have the same columns; there are several only in some stores."""

    name: str
    tables: list[Table]
    format: vendors.Format
    columns: dict[str, int]
    outlines: Any = None  # whatever read_outlines takes, or a function that gives it
    own_outlines: bool = True  # whether they came with the molecules
    path: Path | None = None
    named_by_user: bool = False
    in_store: bool = False
    store: stores.Points | None = None  # unless the user chose other cells than the store's
    ids_are_global: bool = False  # whether the format or the user vouches for that
    filters: Filters = field(default_factory=Filters)

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.tables[0].name

    @property
    def extras(self) -> dict[str, int]:
        """The columns that have no role, and so may describe the cells."""
        usual = [*self.format.others.split(), "x", "y", "z", "gene", "cell", "sample"]
        known = {"", *map(vendors.simplify, usual)}
        return {
            name: at
            for at, name in enumerate(self.tables[0].names)
            if at not in self.columns.values() and vendors.simplify(name) not in known
        }


def find_sources(given: Any, chosen: Mapping[str, str | None]) -> list[Source]:
    """Look at names and headers only. A folder may hold several samples."""
    if stores.is_spatialdata(given):
        return [_from_points("sample", stores.object_points(given), chosen)]
    if not isinstance(given, str | PathLike):
        keys = stores.column_keys(getattr(given, "attrs", {}))
        return [_describe("sample", [as_table(given)], chosen, keys)]
    path = Path(given).expanduser().absolute()
    if not path.is_dir():
        return [_from_file(path, chosen)]
    with reading(path.name):
        if store := stores.store_of(path):
            return [_from_points(store.stem, stores.store_points(store, path), chosen, path)]
        files = _vendor_files(path)
        if not files and parquet_parts(path):
            return [_from_file(path, chosen)]
        folders = [] if files else sorted(filter(Path.is_dir, path.iterdir()))
        files += [file for folder in folders for file in _vendor_files(folder)]
    if not files:
        stems = dict.fromkeys(kind.stem for kind in vendors.FORMATS if kind.stem)
        raise InputError(
            f"{path} holds no table of molecules under a known name ({', '.join(stems)}), and is "
            "no SpatialData store. Name the file itself, or list the files."
        )
    return [_from_file(file, chosen, in_folder=True) for file in files]


def with_distinct_names(sources: list[Source]) -> list[Source]:
    """Tell inputs of one name apart by their folders or, failing that, by their order."""

    def by_folder(source: Source, number: int) -> str:
        parents = source.path.parent.parts if source.path else ()
        folders = [part for part in parents if part != source.name]
        return f"{folders[-1]}/{source.name}" if folders else source.name

    for rename in (by_folder, lambda source, number: f"{source.name}_{number}"):
        times = Counter(source.name for source in sources)
        sources = [
            replace(source, name=rename(source, number)) if times[source.name] > 1 else source
            for number, source in enumerate(sources, 1)
        ]
    return sources


def attach_outlines(sources: list[Source], outlines: Any) -> list[Source]:
    """Give each input its own outlines, or all of them the same."""
    names = [source.name for source in sources]
    by_sample = isinstance(outlines, Mapping) and all(
        isinstance(value, str | PathLike | pd.DataFrame | pd.Series | Mapping | Outlines)
        for value in outlines.values()
    )
    if by_sample and "features" not in outlines:
        outlines = {str(name): value for name, value in outlines.items()}
        if unknown := set(outlines) - set(names):
            raise InputError(
                f"Outlines were given for {name_some(unknown)}; the inputs are {name_some(names)}."
            )
        each = [outlines.get(name) for name in names]
    elif isinstance(outlines, list | tuple):
        if len(outlines) != len(sources):
            raise InputError(f"Outlines were given for {len(outlines)} of {len(sources)} inputs.")
        each = list(outlines)
    else:
        each = [outlines] * len(sources)
    return [
        source
        if given is None
        else replace(source, outlines=_in_store(source, given), own_outlines=False)
        for source, given in zip(sources, each, strict=True)
    ]


def _in_store(source: Source, outlines: Any) -> Any:
    return None if outlines is False else source.store.named(outlines) if source.store else outlines


def _vendor_files(folder: Path) -> list[Path]:
    found: dict[Path, str] = {}
    for kind in vendors.FORMATS:
        for path in vendors.find_files(folder, kind.stem).values() if kind.stem else ():
            found.setdefault(path, kind.name)
    if len(set(found.values())) > 1:
        raise InputError(
            f"{folder} holds molecules from several programs: "
            f"{name_some(path.name for path in found)}. Name the file to use."
        )
    return sorted(found)


def _from_file(path: Path, chosen: Mapping[str, str | None], in_folder: bool = False) -> Source:
    table = open_table(path)
    kind = vendors.recognise(table.names)
    prefix = vendors.split_name(path, kind.stem) if kind.stem else None
    folder = path.parent.parent if path.parent.name == "outs" else path.parent
    if prefix is not None:
        outlines = vendor_outlines(path.parent, prefix, kind)
        return _describe(prefix or folder.name, [table], chosen, path=path, outlines=outlines)
    name = re.sub(r"(?i)(\.(csv|tsv|txt|parquet|xls\w?|gz|bz2|zst|xz|zip))+$", "", path.name)
    says_nothing = in_folder and name in {other.stem for other in vendors.FORMATS}
    return _describe(folder.name if says_nothing else name, [table], chosen, path=path)


def _from_points(
    name: str, points: stores.Points, chosen: Mapping[str, str | None], path: Path | None = None
) -> Source:
    details = {"path": path, "outlines": points.outlines, "in_store": True, "store": points}
    return _describe(name, points.tables, chosen, points.keys, **details)


def _describe(
    name: str,
    tables: list[Table],
    chosen: Mapping[str, str | None],
    stored: Mapping[str, str] | None = None,
    **details: Any,
) -> Source:
    table = tables[0]
    kind = vendors.recognise(table.names)
    # A store names its gene and cell columns, but CosMx's cells take more than one to tell.
    usual = {role: name for role, name in (stored or {}).items() if name in table.names}
    usual = {r: n for r, n in usual.items() if r in ("x", "y") or "assigned" not in kind.roles}
    columns = vendors.find_columns(table.names, kind.roles, table.name, usual | dict(chosen))
    if absent := [role for role in ("x", "y", "gene") if role not in columns]:
        raise InputError(
            f"{table.name} lacks the column {name_some(absent)}; it has "
            f"{name_some(filter(None, table.names), 20) or 'none'}. Rename the columns, or say "
            f"which is which, as in columns={{{absent[0]!r}: NAME}}."
        )
    if "cell" in chosen:
        own = vendors.find_columns(table.names, kind.roles, table.name, usual).get("cell")
        if columns.get("cell") != own:  # another segmentation than the vendor's
            for role in {"assigned", "field"} - set(chosen):
                columns.pop(role, None)
            if own is not None and "cell" in columns:
                details["outlines"] = details["store"] = None
    vouched = "field" in chosen or kind is not vendors.PLAIN
    return Source(name, tables, kind, columns, ids_are_global=vouched, **details)

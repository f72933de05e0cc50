"""What a path or object holds: tables of molecules, their format, and outlines beside them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.molecules import columns as vendors
from factorloom.io.molecules import spatialdata
from factorloom.io.molecules.cell_ids import FIELD_NAME
from factorloom.io.molecules.columns import Batch, as_table, read_batches
from factorloom.io.molecules.outlines import Outlines, OutlinesLike, vendor_outlines
from factorloom.io.molecules.spatialdata import LazyOutlines
from factorloom.io.tables import Table, open_table, parquet_parts, reading

Chosen = Mapping[str, str | None]
# False does without those that came with the molecules.
GivenOutlines: TypeAlias = OutlinesLike | Sequence[OutlinesLike] | bool
_SUFFIXES = r"(?i)(\.(csv|tsv|txt|parquet|xls\w?|gz|bz2|zst|xz|zip))+$"


@dataclass(frozen=True)
class Source:
    """One input. Its tables have the same columns; several are a store's, or one for each gene."""

    name: str
    tables: list[Table]
    format: vendors.Format
    columns: dict[str, int]
    outlines: LazyOutlines | None = None
    own_outlines: bool = True  # whether they came with the molecules
    path: Path | None = None
    named_by_user: bool = False
    in_store: bool = False
    store: spatialdata.Points | None = None  # unless the user chose other cells than the store's
    chosen: Chosen = field(default_factory=dict)  # the columns that the user named
    genes: tuple[str, ...] = ()  # each table's, where no column has them
    notes: tuple[str, ...] = ()
    min_quality: float | None = 20  # this and the rest are as in `read_molecules`
    keep_controls: bool = False
    unassigned: tuple[str, ...] = ()
    trust_outlines: bool = False
    encoding: str | None = None

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.tables[0].name + (" and the other files" if len(set(self.genes)) > 1 else "")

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

    @property
    def field_role(self) -> str | None:
        """The role of the column of fields of view, which the user or its name may point out."""
        named = (f"extra {n}" for n in self.extras if re.fullmatch(FIELD_NAME, vendors.simplify(n)))
        return "field" if "field" in self.columns else next(named, None)

    def batches(self, positions: Mapping[str, int]) -> Iterator[Batch]:
        """The rows of every table, whose columns may stand in another order than the first's."""
        first = self.tables[0].names
        for table, gene in zip(self.tables, self.genes or [""] * len(self.tables), strict=True):
            here = {role: table.names.index(first[at]) for role, at in positions.items()}
            here = dict(positions) if table.names == first else here  # names may repeat
            for batch in read_batches(table, here):
                if gene:
                    codes = np.zeros(len(batch), np.int8)
                    batch.columns["gene"] = pd.Categorical.from_codes(codes, [gene])
                yield batch

    def lacks(self, what: str, remedy: str) -> InputError:
        names = name_some(filter(None, self.tables[0].names), 20) or "none"
        return InputError(f"{self.label} lacks the column {what}; it has {names}. {remedy}")


def find_sources(given: object, chosen: Chosen, encoding: str | None = None) -> list[Source]:
    """Look at names and first rows only. A folder may hold several samples."""
    if spatialdata.is_spatialdata(given):
        return [_from_points("sample", spatialdata.object_points(given), chosen)]
    if not isinstance(given, str | PathLike):
        keys = spatialdata.column_keys(getattr(given, "attrs", {}))
        return [_describe("sample", [as_table(given)], chosen, keys)]
    path = Path(given).expanduser().absolute()
    with reading(path.name):
        if path.is_dir() and (store := spatialdata.store_of(path)):
            return [_from_points(store.stem, spatialdata.store_points(store, path), chosen, path)]
        files = _vendor_files(path) if path.is_dir() else [path]
        files = files or ([path] if parquet_parts(path) else [])
        folders = [] if files else sorted(filter(Path.is_dir, path.iterdir()))
        files += [file for folder in folders for file in _vendor_files(folder)]
    if not files:
        stems = dict.fromkeys(kind.stem for kind in vendors.FORMATS if kind.stem)
        raise InputError(
            f"{path} holds no table of molecules under a known name ({', '.join(stems)}), and is "
            "no SpatialData store. Name the file itself, or list the files."
        )
    return [_from_file(file, chosen, encoding, file != path) for file in files]


def join_files(
    sources: list[Source], pattern: str | None, outlines: GivenOutlines | None
) -> list[Source]:
    """Take genes and samples from the files' names, and join the files of each sample."""
    if not (pattern or any(s.genes or "gene" in s.columns for s in sources)):
        pattern = "{gene}" if _are_genes(sources, outlines) else None
    samples: dict[object, Source] = {}
    for number, source in enumerate(sources):
        key: object = number
        if pattern and source.path:
            folder, told = _match(pattern, source.path)
            if not source.named_by_user:
                source = replace(source, name=told.get("sample") or Path(folder).name or "sample")
            if "gene" in told:
                columns = {role: at for role, at in source.columns.items() if role != "gene"}
                notes = (*source.notes, "Each file's name was taken for its gene.")
                source = replace(source, columns=columns, genes=(told["gene"],), notes=notes)
            key = folder, source.name
        if not (source.genes or "gene" in source.columns):
            raise source.lacks(
                "'gene'",
                "Name it, as in columns={'gene': NAME}; or pass file_names='{gene}' if each file "
                "holds the gene that it is named for, or columns={'gene': None} if all hold one.",
            )
        if (other := samples.setdefault(key, source)) is not source:
            if set(other.tables[0].names) != set(source.tables[0].names):
                raise InputError(f"{other.label} and {source.label} need the same columns.")
            joined = other.tables + source.tables
            samples[key] = replace(other, tables=joined, genes=other.genes + source.genes)
    return list(samples.values())


def _are_genes(files: list[Source], outlines: GivenOutlines | None) -> bool:
    """Whether these tables without a gene column can be nothing but a file for each gene."""
    first = files[0]
    if not first.path or first.in_store or "t" in _kinds(first.tables[0], first.extras.values()):
        return False  # a column of text may be the gene, under an unusual name
    if len(files) == 1:
        return first.format is not vendors.PLAIN or not first.extras
    # Images have cells or outlines of their own, or names that differ only in a number.
    own = isinstance(outlines, list | tuple | Mapping) and len(outlines) == len(files)
    names = {(s.path.parent, re.sub(r"\d+", "", s.path.name)) for s in files if s.path}
    return not own and "cell" not in first.columns and len(names) == len(files)


def _match(pattern: str, path: Path) -> tuple[str, dict[str, str]]:
    """The folder above what the pattern covers, and what stands for {gene} and {sample}."""
    text = re.escape(re.sub(_SUFFIXES, "", pattern)).replace(r"\*", "[^/]*")
    for part in ("gene", "sample"):
        text = text.replace(rf"\{{{part}\}}", f"(?P<{part}>[^/]+)", 1)
    if not (found := re.fullmatch(f"(.*)/{text}", re.sub(_SUFFIXES, "", path.as_posix()))):
        raise InputError(f"{path} does not end like {pattern!r}, made of {{gene}}, {{sample}}, *.")
    return found[1], found.groupdict()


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


def attach_outlines(sources: list[Source], outlines: GivenOutlines) -> list[Source]:
    """Give each input its own outlines, or all of them the same."""
    names = [source.name for source in sources]
    each: list[Any] = [outlines] * len(sources)
    if isinstance(outlines, list | tuple):
        if len(outlines) != len(sources):
            raise InputError(f"Outlines were given for {len(outlines)} of {len(sources)} inputs.")
        each = list(outlines)
    elif isinstance(outlines, Mapping) and _is_by_sample(outlines):
        by_sample = {str(name): value for name, value in outlines.items()}
        if unknown := set(by_sample) - set(names):
            raise InputError(
                f"Outlines were given for {name_some(unknown)}; the inputs are {name_some(names)}."
            )
        each = [by_sample.get(name) for name in names]
    attached = []
    for source, given in zip(sources, each, strict=True):
        if given is not None:
            given = source.store.named(given) if source.store else given
            source = replace(source, outlines=None if given is False else given, own_outlines=False)
        attached.append(source)
    return attached


def _is_by_sample(outlines: Mapping) -> bool:
    """And not GeoJSON, nor by cell. A cell's array of vertices is narrower than any mask."""
    forms = str | PathLike | pd.DataFrame | pd.Series | Mapping | Outlines
    return "features" not in outlines and all(
        isinstance(each, forms) or min(getattr(each, "shape", (0,))[-2:]) > 4
        for each in outlines.values()
    )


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


def _from_file(path: Path, chosen: Chosen, encoding: str | None, in_folder: bool) -> Source:
    table, name, outlines = open_table(path, encoding), re.sub(_SUFFIXES, "", path.name), None
    kind = vendors.recognise(table.names)
    folder = path.parent.parent if path.parent.name == "outs" else path.parent
    if kind.stem and (prefix := vendors.split_name(path, kind.stem)) is not None:
        name, outlines = prefix or folder.name, vendor_outlines(path.parent, prefix, kind)
    elif in_folder and name in {other.stem for other in vendors.FORMATS}:
        name = folder.name
    return _describe(name, [table], chosen, path=path, outlines=outlines)


def _from_points(
    name: str, points: spatialdata.Points, chosen: Chosen, path: Path | None = None
) -> Source:
    return _describe(name, points.tables, chosen, points.keys, path, points.outlines, points)


def _describe(
    name: str,
    tables: list[Table],
    chosen: Chosen,
    stored: Chosen | None = None,
    path: Path | None = None,
    outlines: LazyOutlines | None = None,
    store: spatialdata.Points | None = None,
) -> Source:
    """Find the tables' format and columns. `stored` are the columns that a store names."""
    table, kind = tables[0], vendors.recognise(tables[0].names)
    in_store, notes = store is not None, list[str]()
    # pandas numbers the columns of a bare array from 0.
    if headless := table.lacks_header and table.names[:2] != ["0", "1"]:
        table = table.without_header()
        layout = getattr(table, "delimiter", "") + _kinds(table, range(len(table.names)))
        known = (f for pattern, f in vendors.HEADERLESS.items() if re.fullmatch(pattern, layout))
        tables, kind = [table], vendors.PLAIN if "x" in chosen else next(known, vendors.PLAIN)
    elif skipped := table.further_headers:
        table = table.skipping(skipped)
        tables, notes = [table], [f"Rows of words under the header were skipped: {skipped}."]
    # A store names its gene and cell columns, but CosMx's cells take more than one to tell.
    usual = {role: name for role, name in (stored or {}).items() if name in table.names}
    usual = {r: n for r, n in usual.items() if r in ("x", "y") or "assigned" not in kind.roles}
    columns = vendors.find_columns(table.names, kind.roles, table.name, usual | dict(chosen))
    is_umi = "count" in columns and table.names[columns["count"]].lower() == "umi"
    if is_umi and _kinds(table, [columns["count"]]) == "t":  # the barcode itself, and no count
        del columns["count"]
    if "cell" in chosen:
        own = vendors.find_columns(table.names, kind.roles, table.name, usual).get("cell")
        if columns.get("cell") != own:  # another segmentation than the vendor's
            for role in {"assigned", "field"} - set(chosen):
                columns.pop(role, None)
            if own is not None and "cell" in columns:
                outlines = store = None
    genes = ("spots",) * len(tables) if chosen.get("gene", "") is None else ()
    source = Source(
        name, tables, kind, columns, outlines, path=path, in_store=in_store,
        store=store, chosen=chosen, genes=genes, notes=tuple(notes),
    )  # fmt: skip
    if absent := [role for role in "xy" if role not in columns]:
        advice = f"Say which is which, as in columns={{{absent[0]!r}: NAME}}."
        if headless:
            advice = "It has no header, so say which is which by number, "
            advice += "as in columns={'x': 1, 'y': 2, 'gene': 3}."
        raise source.lacks(name_some(absent), advice)
    return source


def _kinds(table: Table, positions: Collection[int]) -> str:
    """A letter for each column's first rows: t for text, n for numbers, z for the least numbers."""
    largest, roles = [], {str(at): at for at in positions}
    for batch in islice(read_batches(table, roles), min(len(roles), 1)):
        for role in roles:
            try:
                largest.append(np.fmax.reduce(batch.numbers(role), initial=-np.inf))
            except (InputError, NotImplementedError):
                largest.append(np.nan)
    least = min((value for value in largest[:3] if np.isfinite(value)), default=None)
    return "".join("t" if np.isnan(value) else "z" if value == least else "n" for value in largest)

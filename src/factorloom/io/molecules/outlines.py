"""Outlines of cells and nuclei: `read_outlines`, and which outline each molecule lies in."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import shapely
from numpy.typing import ArrayLike

from factorloom.errors import InputError, name_some
from factorloom.io.molecules import columns, drawings
from factorloom.io.molecules.drawings import Drawing, read_shapes
from factorloom.polygons import IN_SEVERAL, OUTSIDE, Grid, in_turns, pack, unite, unpack

# In tissue, under half of all molecules may lie in cells, but they lie more densely there. Outlines
# in the wrong place hold as many as their area does by chance: an enrichment of 1.
_LEAST_SHARE_INSIDE = 0.25
_LEAST_ENRICHMENT = 1.2
_MOST_SHARE_IN_SEVERAL = 0.5


@dataclass(frozen=True, eq=False)
class Outlines:
    """Valid Shapely polygons and multipolygons, indexed by the cells' names.

    Attributes
    ----------
    cells, nuclei : Series
        One shape for each cell that has one: the union of its pieces and planes.
    packed_cells, packed_nuclei : Series
        The same as they are kept. `polygons.unpack` makes Shapely shapes of any few.
    planes : DataFrame or None
        Where the cells were outlined in several planes, each packed `shape` with its `plane`.
    n_repaired, n_unusable : int
        How many outlines crossed themselves, and how many enclosed nothing and were left out.
    notes : tuple of str
        How they were read, in sentences.
    images : tuple of str
        For a folder with a file for each image, those files. Cells are then named <image>:<label>.
    """

    packed_cells: pd.Series
    packed_nuclei: pd.Series
    planes: pd.DataFrame | None = None
    n_repaired: int = 0
    n_unusable: int = 0
    notes: tuple[str, ...] = ()
    images: tuple[str, ...] = ()

    @cached_property
    def cells(self) -> pd.Series:
        return pd.Series(unpack(self.packed_cells.to_numpy()), self.packed_cells.index, object)

    @cached_property
    def nuclei(self) -> pd.Series:
        return pd.Series(unpack(self.packed_nuclei.to_numpy()), self.packed_nuclei.index, object)

    @cached_property
    def names(self) -> pd.Index:
        return self.packed_cells.index.append(self.packed_nuclei.index).unique()

    def renamed(self, old: pd.Index, new: pd.Index) -> "Outlines":
        """The outlines of the cells in `old`, under the names in `new`."""

        def rename(shapes: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
            positions = old.get_indexer(shapes.index)
            return shapes[positions >= 0].set_axis(new[positions[positions >= 0]].rename("cell"))

        cells, nuclei = rename(self.packed_cells), rename(self.packed_nuclei)
        planes = None if self.planes is None else rename(self.planes)
        return replace(self, packed_cells=cells, packed_nuclei=nuclei, planes=planes, images=())

    def of_sample(self, name: str) -> "Outlines":
        """Those named <name>:<label>, or of the image that is named like it, under their labels."""
        prefix = f"{self.find_images([name])[0] if self.images else name}:"
        own = self.names[self.names.str.startswith(prefix)]
        return self.renamed(own, own.str.removeprefix(prefix))

    def find_images(self, names: Iterable[str], taken: Collection[str] = ()) -> list[str]:
        """The image that each sample or field is named like. None may serve twice."""
        found = _match_files(names, self.images)
        if len({*found, *taken}) < len(found) + len(taken):
            raise InputError(
                f"Several images are named like one of the files {name_some(self.images)}. Name a "
                "file of outlines for each image."
            )
        return found


@dataclass(frozen=True)
class OutlineFiles:
    """Outlines of cells and of nuclei that are kept apart under the same ids, as vendors do."""

    cell: Path | None = None
    nucleus: Path | None = None


OutlinesLike: TypeAlias = Drawing | Outlines | OutlineFiles


def read_outlines(
    source: OutlinesLike,
    *,
    nuclei: Drawing | None = None,
    pixel_size: ArrayLike | None = None,
    encoding: str | None = None,
) -> Outlines:
    """Read and repair the outlines of cells and nuclei.

    Parameters
    ----------
    source : path, array, DataFrame, Series or dict
        A path to a label mask, ImageJ ROIs, Cellpose's outlines, a vertex table, GeoJSON,
        GeoParquet, a vendor's folder or a folder with a file for each image; an array of labels,
        (y, x) or (z, y, x); a DataFrame of vertices (`cell`, `x`, `y`, and optionally `kind`,
        "cell" or "nucleus"); a GeoDataFrame; or a dict or Series from each cell to its Shapely
        geometry or array of vertices, (vertices, 2).
    nuclei : optional
        Nuclei in any of these forms. Each goes to the cell that it lies in, whatever its label.
    pixel_size : number or (x, y, z), optional
        The size of a pixel in the molecules' units. One number leaves z as a plane's number.
    encoding : str, optional
        Of a text file, such as "cp1250". By default it is detected.

    Returns
    -------
    Outlines
        Its `cells` and `nuclei` are Series of Shapely shapes, (cells,), under the cells' names.

    Examples
    --------
    >>> import factorloom as fl
    >>> import numpy as np
    >>> mask = np.zeros((20, 30), int)
    >>> mask[2:8, 3:13], mask[10:18, 15:20] = 1, 2
    >>> outlines = fl.read_outlines(mask, pixel_size=0.5)
    >>> {cell: shape.area for cell, shape in outlines.cells.items()}
    {'1': 15.0, '2': 10.0}
    """
    if isinstance(source, Outlines):
        if nuclei is not None or pixel_size is not None:
            raise InputError("Give nuclei and pixel_size when the outlines are first read.")
        return source
    scale = None if pixel_size is None else _scale(pixel_size)
    if folder := _as_folder(source):
        source = _vendors_in(folder) or folder
    notes, images = list[str](), dict[str, Path]()
    if isinstance(source, OutlineFiles):
        parts = _read_cells(source.cell, nuclei, encoding, notes) if source.cell else []
        if source.nucleus:
            parts.append(read_shapes(source.nucleus, notes, encoding).assign(nucleus=True))
    elif folder and (images := drawings.image_files(folder)):
        parts = _read_images(images, nuclei, encoding, notes)
    else:
        parts = _read_cells(source, nuclei, encoding, notes)
    if scale is not None:
        parts = [moved(part, scale) for part in parts]
    return replace(assemble(parts, notes), images=tuple(images))


def _scale(pixel_size: ArrayLike) -> np.ndarray:
    size = pd.to_numeric(np.ravel(pixel_size), errors="coerce")
    if len(size) not in (1, 3) or not (np.isfinite(size) & (size > 0)).all():
        raise InputError("A pixel's size is one positive number, or three for x, y and z.")
    return np.diag([*size, 1] if len(size) == 3 else [*size, *size, 1, 1])


def _as_folder(source: object) -> Path | None:
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    return path if path and path.is_dir() else None


def _read_cells(
    cells: Drawing, nuclei: Drawing | None, encoding: str | None, notes: list[str]
) -> list[pd.DataFrame]:
    rows = read_shapes(cells, notes, encoding)
    if nuclei is None:
        return [rows]
    return [rows, in_cells(read_shapes(nuclei, notes, encoding), rows, notes)]


def _read_images(
    images: Mapping[str, Path], nuclei: Drawing | None, encoding: str | None, notes: list[str]
) -> list[pd.DataFrame]:
    of_nuclei: list[Path | None] = [None] * len(images)
    if nuclei is not None:
        folder = _as_folder(nuclei)
        if not folder or not (files := drawings.image_files(folder, of_nuclei=True)):
            raise InputError("The cells have a file for each image. Give such a folder of nuclei.")
        of_nuclei = [files[name] for name in _match_files(images, files)]
    return [
        rows.set_axis(f"{image}:" + rows.index)
        for (image, path), inner in zip(images.items(), of_nuclei, strict=True)
        for rows in _read_cells(path, inner, encoding, notes)
    ]


def _match_files(names: Iterable[str], files: Collection[str]) -> list[str]:
    """For each name, the file whose own words and numbers it has: fov_007_mask is for "7"."""
    words = {file: _words(file) for file in files}
    n_before = _n_shared(words.values())
    n_after = _n_shared(each[::-1] for each in words.values())
    common = set.intersection(*({w for w in each if w.isalpha()} for each in words.values()))
    by_first_word: dict[str, dict[str, list[str]]] = {}
    for file, each in words.items():
        own = [word for word in each[n_before : len(each) - n_after] if word not in common]
        by_first_word.setdefault(own[0] if own else "", {})[file] = own

    found = []
    for name in names:
        given, scores = _words(name), {}
        for word in {"", *given}:
            for file, own in by_first_word.get(word, {}).items():
                rest = iter(given)
                if all(word in rest for word in own):  # in the same order
                    run = SequenceMatcher(None, given, words[file]).find_longest_match()
                    scores[file] = len(own), run.size
        best = [file for file, score in scores.items() if score == max(scores.values())]
        if len(best) != 1:
            raise InputError(
                f"No single file of outlines is named like {name.strip()!r}; there are "
                f"{name_some(files)}. Name a file for each image; and if another column tells the "
                "images apart, pass columns={'field': NAME}."
            )
        found += best
    return found


def _n_shared(names: Iterable[list[str]]) -> int:
    """With how many words all these names start alike."""
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*names, strict=False))))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|[1-9]\d*|0(?!\d)", name.casefold())


def combine_outlines(parts: list[Outlines]) -> Outlines:
    """The outlines of several samples, whose cells have different names."""
    if len(parts) == 1:
        return parts[0]
    return Outlines(
        pd.concat([part.packed_cells for part in parts]),
        pd.concat([part.packed_nuclei for part in parts]),
        n_repaired=sum(part.n_repaired for part in parts),
        n_unusable=sum(part.n_unusable for part in parts),
    )


def vendor_outlines(folder: Path, prefix: str, kind: columns.Format) -> OutlineFiles | None:
    """The files of outlines that a vendor puts beside its molecules."""
    files = {
        role: columns.find_files(folder, stem).get(prefix)
        or columns.find_files(folder, stem.removesuffix("_2d")).get(prefix)  # Baysor before 0.7
        for role, stem in kind.outline_stems.items()
    }
    fields = folder / kind.outline_stems.get("cell", "")
    if files and not files["cell"] and any(fields.glob(columns.FIELD_OUTLINES)):
        files["cell"] = fields
    return OutlineFiles(**files) if any(files.values()) else None


def _vendors_in(folder: Path) -> OutlineFiles | None:
    for kind in sorted(columns.FORMATS, key=lambda kind: -len(kind.outline_stems)):
        if stem := kind.outline_stems.get("cell"):
            # Proseg also writes the union of its layers.
            prefixes = [p for p in columns.find_files(folder, stem) if not p.endswith("union")]
            if len(prefixes) == 1:
                return vendor_outlines(folder, prefixes[0], kind)
    return None


def moved(rows: pd.DataFrame, matrix: np.ndarray) -> pd.DataFrame:
    """The same rows after an affine map of x, y and z, in which planes stay level."""
    if np.allclose(matrix, np.eye(4), 0, 1e-12):
        return rows
    shapes = rows["shape"].to_numpy(copy=True)
    turned, shift = matrix[:2, :2].T, matrix[:2, 3]
    for turn in in_turns(len(shapes)):
        shapes[turn] = pack(shapely.transform(unpack(shapes[turn]), lambda xy: xy @ turned + shift))
    return rows.assign(shape=shapes, plane=rows["plane"].to_numpy() * matrix[2, 2] + matrix[2, 3])


def in_cells(nuclei: pd.DataFrame, cells: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Nuclei that were segmented apart, each named after the cell that holds most of its planes."""
    nuclei, cells = nuclei.dropna(subset="shape"), cells[~cells["nucleus"]]
    middles = shapely.point_on_surface(unpack(nuclei["shape"].to_numpy()))
    one, cell = shapely.STRtree(unpack(cells["shape"].to_numpy())).query(middles, "intersects")
    pairs = pd.DataFrame({"nucleus": nuclei.index[one], "cell": cells.index[cell]})
    if min(nuclei["plane"].nunique(), cells["plane"].nunique()) > 1:
        pairs = pairs[nuclei["plane"].to_numpy()[one] == cells["plane"].to_numpy()[cell]]
    if pairs.empty:
        raise InputError("No nucleus lies in a cell. Both must be outlined in the same image.")
    best = pairs.value_counts().reset_index().drop_duplicates("nucleus").set_index("nucleus")
    if n_lost := nuclei.index.nunique() - len(best):
        notes.append(f"Nuclei left out, as they lie in no cell: {n_lost:,}.")
    nuclei = nuclei[nuclei.index.isin(best.index)].assign(nucleus=True)
    return nuclei.set_axis(pd.Index(best["cell"][nuclei.index]))


def assemble(parts: list[pd.DataFrame], notes: list[str]) -> Outlines:
    """Unite the rows of `read_shapes` into one shape for each cell, and one for its nuclei."""
    found = pd.concat(parts)
    codes, names = pd.factorize(found.index)
    usable = found["shape"].notna().to_numpy() & (codes >= 0)

    def united(rows: np.ndarray) -> pd.Series:
        present, group = np.unique(codes[rows], return_inverse=True)
        shapes = unite(found["shape"].to_numpy()[rows], group)
        return pd.Series(shapes, names[present].rename("cell"), object)

    is_cell = usable & ~found["nucleus"].to_numpy()
    cells, nuclei = united(is_cell), united(usable & ~is_cell)
    # One height for each cell is no stack.
    stacked = len(cells) < is_cell.sum() and found["plane"][is_cell].nunique() > 1
    planes = found.loc[is_cell, ["shape", "plane"]].rename_axis("cell") if stacked else None
    counts = int(found["mended"].sum()), int((~usable).sum())
    return Outlines(cells, nuclei, planes, *counts, tuple(dict.fromkeys(notes)))


class Assigner:
    """Finds molecules' cells, and keeps count of how well the outlines fit."""

    def __init__(self, outlines: Outlines, by_plane: bool) -> None:
        self.outlines, self.names = outlines, outlines.packed_cells.index
        if not len(self.names):
            raise InputError("Molecules cannot be assigned: no outline of a cell encloses an area.")
        shapes, cell = outlines.packed_cells.to_numpy(), np.arange(len(self.names))
        self.planes, layer = None, np.zeros(len(shapes), np.intp)
        if by_plane and outlines.planes is not None:
            shapes = outlines.planes["shape"].to_numpy()
            cell = self.names.get_indexer(outlines.planes.index)
            self.planes, layer = np.unique(
                outlines.planes["plane"].to_numpy(float), return_inverse=True
            )
        self._n_planes = layer.max() + 1
        if outlines.images:
            image = pd.Index(outlines.images).get_indexer(self.names.str.split(":").str[0])
            layer = layer + self._n_planes * image[cell]
        self._grid = Grid(shapes, cell, layer)
        self.n_seen = self.n_inside = self.n_in_several = 0
        self.low, self.high = np.full(2, np.inf), np.full(2, -np.inf)

    def assign(
        self,
        x: np.ndarray,
        y: np.ndarray,
        z: np.ndarray | None = None,
        image: np.ndarray | None = None,
    ) -> np.ndarray:
        """Each molecule's position in `names`, or OUTSIDE, or IN_SEVERAL."""
        layer = np.zeros(len(x), np.intp) if image is None else self._n_planes * image
        if self.planes is not None and z is not None:
            plane = np.searchsorted((self.planes[1:] + self.planes[:-1]) / 2, z, "right")
            is_near = np.abs(z - self.planes[plane]) <= np.diff(self.planes).min() / 2
            layer = np.where(is_near, layer + plane, -1)
        cells = self._grid.locate(np.column_stack([x, y]).astype(float, copy=False), layer)
        self.n_seen += len(x)
        self.n_inside += int(np.count_nonzero(cells != OUTSIDE))
        self.n_in_several += int(np.count_nonzero(cells == IN_SEVERAL))
        self.low = np.minimum(self.low, [x.min(initial=np.inf), y.min(initial=np.inf)])
        self.high = np.maximum(self.high, [x.max(initial=-np.inf), y.max(initial=-np.inf)])
        return cells

    def check(self, source: str, trusted: bool) -> None:
        """Refuse outlines that caught no more molecules than misplaced ones would."""
        if not trusted and self.n_in_several > _MOST_SHARE_IN_SEVERAL * self.n_inside:
            raise InputError(
                f"The outlines overlap: {self.n_in_several:,} molecules of {source} are in two. "
                "If they are of different fields or samples, give each as an input of its own. "
                "To drop those molecules and go on, pass trust_outlines=True."
            )
        share = self.n_inside / max(self.n_seen, 1)
        if share >= 0.5 or not self.n_seen or (trusted and share > 0):
            return
        grid = self._grid
        low, high = grid.bounds[:, :2], grid.bounds[:, 2:]
        area = grid.areas[((low <= self.high) & (high >= self.low)).all(axis=1)].sum()
        covered = area / grid.n_layers / max((self.high - self.low).prod(), 1e-300)
        if share < max(_LEAST_SHARE_INSIDE, _LEAST_ENRICHMENT * covered):
            spans = [
                f"x {start[0]:.5g} to {end[0]:.5g} and y {start[1]:.5g} to {end[1]:.5g}"
                for start, end in [(self.low, self.high), (grid.low, grid.high)]
            ]
            raise InputError(
                f"Most molecules of {source} lie outside the outlines ({1 - share:.0%}), which may "
                f"be mirrored, shifted or in other units. The molecules span {spans[0]}; the "
                f"outlines {spans[1]}. If they are in pixels, give read_outlines a pixel_size. If "
                "they are right, as when only some cells were outlined, pass trust_outlines=True."
            )

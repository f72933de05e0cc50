"""Maps of a FISHFactor's cells and tissue. Each plot takes Matplotlib axes and returns them."""

from typing import Any

import numpy as np
import pandas as pd
from contourpy import contour_generator
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection, LineCollection
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize, to_rgb
from matplotlib.patches import Circle
from scipy.ndimage import gaussian_filter

from factorloom.cells.estimator import FISHFactor
from factorloom.cells.fitted.anatomy import FactorImages
from factorloom.codes import normalise_labels
from factorloom.errors import InputError, name_some
from factorloom.io.molecules.reader import Molecules, MoleculesLike, read_molecules
from factorloom.io.molecules.scan import MoleculeBatch
from factorloom.report.cell_words import factor_name
from factorloom.report.style import GREY, INK, SEQUENTIAL, axes_or_new, colour, label

PIXELS = 140
MOST_GREY_DOTS, MOST_DISCS, TISSUE_BINS = 3000, 5000, 240
# A pooled plot reads cells of about this many molecules, which is more than it can show.
MOST_POOLED = 1_000_000
_NUCLEUS = 0.5  # its radius in the drawn standard cell


def plot_factor(
    model: FISHFactor,
    factor: str | int,
    cell: object = None,
    *,
    side: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """One factor over a cell's outline and nucleus, by default in a typical cell.

    `factor` is a name or a number from 1. For a fit in 3-D, `side` shows x against z.
    """
    position = factor_position(model, factor)
    cell = typical_cells(model)[0] if cell is None else cell
    ax = draw_factor(model.factor_images(cell, PIXELS), position, side=side, ax=axes_or_new(ax))
    name = factor_name(model, model.weights_.columns[position])
    ax.set_title(f"{name}, in {label(cell)}")
    return ax


def plot_gene(
    model: FISHFactor,
    gene: str,
    cell: object = None,
    *,
    molecules: "MoleculesLike | None" = None,
    side: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """A gene's molecules in one cell, over the other genes' in grey.

    `molecules` is whatever `read_molecules` takes, and by default the model's `examples_`. The
    default cell is the one richest in the gene. For a fit in 3-D, `side` shows x against z.
    """
    gene = str(gene)
    shade, source = gene_colour(model, gene), _source(model, molecules)
    counts = _count_in_cells(model, source, gene)
    cell = counts["own"].idxmax() if cell is None else normalise_labels([cell])[0]
    images = model.factor_images(cell, PIXELS)
    if cell not in counts.index:
        raise InputError(f"No molecules of cell {cell!r} are at hand. Pass molecules=.")
    own = _read_cells(source, counts.loc[[cell], "code"])
    return draw_gene(own, gene, shade, images, side=side, ax=axes_or_new(ax))


def plot_pooled_gene(
    model: FISHFactor,
    gene: str,
    *,
    molecules: "MoleculesLike | None" = None,
    side: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """A gene's molecules from many cells, laid over one round cell. This suits sparse cells.

    `molecules` is as in `plot_gene`. Of a slide, an even sample of the gene's cells is drawn.
    """
    gene = str(gene)
    shade, source = gene_colour(model, gene), _source(model, molecules)
    counts = _count_in_cells(model, source, gene)
    if counts["own"].any():
        counts = counts[counts["own"] > 0]
    stride = -(-counts["all"].sum() // MOST_POOLED)
    pooled = pool_cells(model, _read_cells(source, counts["code"].iloc[::stride]))
    return draw_gene(pooled, gene, shade, None, side=side, ax=axes_or_new(ax))


def plot_tissue(
    model: FISHFactor, factor: str | int, sample: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """The cells of a sample, by default the largest, coloured by one factor's share of each."""
    name, samples = model.weights_.columns[factor_position(model, factor)], model.cells_["sample"]
    chosen = samples == (samples.value_counts().idxmax() if sample is None else sample)
    if not chosen.any():
        raise InputError(f"There is no sample {sample!r}, only {name_some(samples.unique())}.")
    return draw_tissue(model.cells_[chosen], name, share_range(model, name), axes_or_new(ax))


def draw_factor(
    images: FactorImages, position: int, *, side: bool = False, top: float | None = None, ax: Axes
) -> Axes:
    top = top or brightest([images], position)
    style: dict[str, Any] = {"cmap": _ramp(position), "vmin": 0, "vmax": top}
    if side:
        if images.slices is None or images.z is None:
            raise InputError("A view from the side needs a fit with dimensions=3.")
        values = np.ma.masked_invalid(images.slices[position]).mean(axis=1)
        half = np.ptp(images.z) / max(2 * len(images.z) - 2, 1) or 0.5
        extent = (*images.extent[:2], images.z[0] - half, images.z[-1] + half)
        ax.imshow(
            values, extent=extent, origin="lower", aspect="auto", interpolation="bilinear", **style
        )
        ax.set_box_aspect(0.45)
    else:
        ax.imshow(
            images.values[position],
            extent=images.extent,
            origin="lower",
            interpolation="nearest",
            **style,
        )
        _outline(images, ax)
    ax.set_axis_off()
    return ax


def draw_gene(
    molecules: pd.DataFrame,
    gene: str,
    shade: str,
    images: FactorImages | None,
    *,
    side: bool = False,
    ax: Axes,
) -> Axes:
    """Without `images`, the molecules are those of `pool_cells`."""
    if side and "z" not in molecules:
        raise InputError("A view from the side needs a fit with dimensions=3.")
    places = molecules[["x", "z" if side else "y"]].to_numpy()
    own = (molecules["gene"] == gene).to_numpy()
    others = places[:: len(places) // MOST_GREY_DOTS + 1]
    ax.plot(*others.T, ".", color=GREY, markersize=1.6, markeredgewidth=0, zorder=1)
    size = np.clip(60 / np.sqrt(own.sum() + 1), 2.8, 7)
    ax.plot(*places[own].T, ".", color=shade, markersize=size, markeredgewidth=0, zorder=3)
    if side:
        ax.set_box_aspect(0.45)
    elif images is not None:
        _outline(images, ax)
    else:
        ax.add_patch(Circle((0, 0), 1, fill=False, color=INK, linewidth=0.8))
        if molecules.attrs["has_nucleus"]:
            ax.add_patch(Circle((0, 0), _NUCLEUS, fill=False, color=INK, linewidth=0.6, ls="--"))
        ax.set_aspect("equal")
    ax.set_title(f"{label(gene, 16)} ({own.sum():,})", loc="center", y=1, fontsize=9)
    ax.set_axis_off()
    return ax


def draw_tissue(cells: pd.DataFrame, factor: str, limits: tuple[float, float], ax: Axes) -> Axes:
    x, y, area, share = (cells[name].to_numpy() for name in ("x", "y", "area", factor))
    width, norm = 2 * np.sqrt(area / np.pi), Normalize(*limits)
    if len(cells) <= MOST_DISCS:
        # Cells far apart on a slide would vanish at their true size.
        width = np.maximum(width, max(np.ptp(x), np.ptp(y)) / 150)
        discs = EllipseCollection(
            width, width, 0, units="xy", offsets=np.c_[x, y], offset_transform=ax.transData
        )
        discs.set(array=share, cmap=SEQUENTIAL, norm=norm)
        ax.add_collection(discs, autolim=False)
        ax.update_datalim(np.r_[np.c_[x - width, y - width], np.c_[x + width, y + width]])
        ax.set_aspect("equal")
        ax.autoscale_view()
    else:
        step = max(np.ptp(x) / TISSUE_BINS, np.ptp(y) / TISSUE_BINS, np.median(width))
        column, row = (((axis - axis.min()) / step).astype(np.intp) for axis in (x, y))
        rows, columns = row.max() + 1, column.max() + 1
        total, number = (
            np.bincount(row * columns + column, v, rows * columns) for v in (share, None)
        )
        mean = (total / np.where(number, number, np.nan)).reshape(rows, columns)
        extent = x.min(), x.min() + step * columns, y.min(), y.min() + step * rows
        ax.imshow(mean, SEQUENTIAL, norm, extent=extent, origin="lower", interpolation="nearest")
    ax.set_axis_off()
    return ax


def pool_cells(model: FISHFactor, molecules: pd.DataFrame) -> pd.DataFrame:
    """Each molecule in one round cell, at its own direction, radius and relative depth."""
    radius = model.radii_at(molecules)
    table, radius = molecules[radius.notna()], radius.dropna()
    if has_nucleus := model.profiles_.index[0] < 0:
        radius = np.interp(radius, [-1, 0, 1], [0, _NUCLEUS, 1])
    by_cell = table.groupby("cell", observed=True)
    x, y = (table[name] - by_cell[name].transform("mean") for name in "xy")
    angle = np.arctan2(y, x)
    pooled = table.assign(x=radius * np.cos(angle), y=radius * np.sin(angle))
    if "z" in table:
        low, high = (by_cell["z"].transform(end) for end in ("min", "max"))
        pooled["z"] = (table["z"] - low) / (high - low)
    pooled.attrs = {"has_nucleus": has_nucleus}
    return pooled


def typical_cells(model: FISHFactor) -> pd.Index:
    return model.examples_["cell"].cat.categories


def brightest(images: list[FactorImages], position: int) -> float:
    """The top of a factor's colour scale. At least 2, so that an even factor looks it."""
    values = np.concatenate([each.values[position].ravel() for each in images])
    return max(float(np.nanquantile(values, 0.99)), 2.0)


def share_range(model: FISHFactor, factor: str) -> tuple[float, float]:
    """The ends of the colour scale: far enough apart that small differences look small."""
    shares = model.cells_[factor].to_numpy()
    low, high = np.quantile(shares[:: len(shares) // 50_000 + 1], [0.02, 0.98])
    pad = max(0.1 - (high - low), 0) / 2
    return max(low - pad, 0), min(high + pad, 1)


def factor_position(model: FISHFactor, factor: str | int) -> int:
    name = factor if isinstance(factor, str) else f"factor_{factor}"
    if name not in model.weights_:
        raise InputError(f"There is no {name!r}. The factors are {name_some(model.weights_, 12)}.")
    return model.weights_.columns.get_loc(name)


def gene_colour(model: FISHFactor, gene: str) -> str:
    if gene not in model.weights_.index:
        raise InputError(f"The model has no gene {gene!r}, only {name_some(model.weights_.index)}.")
    return colour(int(model.weights_.loc[gene].argmax()))


def _source(model: FISHFactor, molecules: "MoleculesLike | None") -> Molecules:
    if molecules is None:
        # These were chosen by the fit, so no label of theirs means a control or "in no cell".
        return read_molecules(model.examples_, keep_controls=True, unassigned=[-1])
    # A table may come from a reading that kept the controls, which are then genes of the model.
    return read_molecules(molecules, keep_controls=isinstance(molecules, pd.DataFrame) or None)


def _count_in_cells(model: FISHFactor, source: Molecules, gene: str) -> pd.DataFrame:
    """For each fitted cell in the source: its `code` there, `all` its molecules, and the gene's."""
    names, wanted = source.cell_names, source.gene_names == gene
    every, own = np.zeros((2, len(names)), np.int64)
    for batch in source.batches():
        every += np.bincount(batch.cell, minlength=len(names))
        own += np.bincount(batch.cell[wanted[batch.gene]], minlength=len(names))
    # Where samples share ids, the fit named each cell <sample>:<id>.
    in_sample = source.cell_table["sample"].to_numpy(object) + ":" + names.to_numpy(object)
    labels = names.where(names.isin(model.cells_.index), in_sample)
    counts = pd.DataFrame({"code": np.arange(len(names)), "all": every, "own": own}, labels)
    counts = counts[labels.isin(model.cells_.index) & (every > 0)]
    if counts.empty:
        raise InputError(
            f"The molecules are of cells {name_some(names, 3)}, and the model's are "
            f"{name_some(model.cells_.index, 3)}. For other cells, use project() first."
        )
    return counts.sort_index()


def _read_cells(source: Molecules, codes: pd.Series) -> pd.DataFrame:
    """Rows of x, y, [z], gene and cell, for the cells with these codes, named by their index."""
    place = pd.Index(codes).get_indexer(np.arange(len(source.cell_names)))
    kept = MoleculeBatch.join(
        [batch.take(np.flatnonzero(place[batch.cell] >= 0)) for batch in source.batches()]
    )
    table = pd.DataFrame({"x": kept.x, "y": kept.y} | ({} if kept.z is None else {"z": kept.z}))
    return table.assign(
        gene=pd.Categorical.from_codes(kept.gene, source.gene_names),
        cell=pd.Categorical.from_codes(place[kept.cell], codes.index),
    )


def _ramp(position: int) -> Colormap:
    pure = np.array(to_rgb(colour(position)))
    stops: Any = [(0, "#FAFAFA"), (0.65, pure), (1, 0.45 * pure)]
    return LinearSegmentedColormap.from_list("", stops)


def _outline(images: FactorImages, ax: Axes) -> None:
    step = images.x[1] - images.x[0]
    x, y = (axis[0] + step * np.arange(-3, len(axis) + 3) for axis in (images.x, images.y))
    regions = (np.isfinite(images.values[0]), 0.8, "-"), (images.radius < 0, 0.6, "--")
    for inside, width, dashes in regions:
        smooth = gaussian_filter(np.pad(inside, 3).astype(float), 1)
        lines: Any = contour_generator(x, y, smooth).lines(0.5)
        ax.add_collection(LineCollection(lines, colors=INK, linewidths=width, linestyles=dashes))
    ax.set(xlim=x[[0, -1]], ylim=y[[0, -1]], aspect="equal")
